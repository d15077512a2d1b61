//! Requests that pin a revision, and those that leave it to the router.

use baton_proto::v1::{self, GenerateRequest};
use futures::{FutureExt, TryStreamExt};
use serde_json::{Value, json};
use tonic::Code;

use crate::openai::{CHAT, EMBED, Reply, TEXT_ROUTE, call, merged, open};
use crate::support::{FakeWorker, TestRouter, adapter, check_error, config, request, soon, until};

fn pinned(revision: &str) -> GenerateRequest {
    GenerateRequest { revision: revision.into(), ..request(4) }
}

/// Workers of the revisions `one` and `two`. The second started later, so it is preferred.
fn old_and_new() -> [FakeWorker; 2] {
    [("one", 1), ("two", 2)].map(|(revision, started_at)| {
        FakeWorker::with(|state| (state.card.revision, state.started_at) = (revision.into(), started_at))
    })
}

/// A call of each POST route, in each of its ways of running jobs, with these fields too.
pub(crate) fn calls_of_every_route(fields: Value) -> Vec<(&'static str, Value)> {
    let chat = json!({ "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 2 });
    let prompts = json!({ "prompt": ["Hi", "Ho"], "max_tokens": 2 });
    let generations = [
        (CHAT, chat.clone()),
        (TEXT_ROUTE, prompts.clone()),
        (TEXT_ROUTE, merged(prompts.clone(), json!({ "echo": true, "logprobs": 1 }))),
        ("POST /v1/responses", json!({ "input": "Hi", "max_output_tokens": 2 })),
        ("POST /v1/messages", chat.clone()),
    ];
    let streams = generations.clone().map(|(route, body)| (route, merged(body, json!({ "stream": true }))));
    let others = [
        (CHAT, merged(chat.clone(), json!({ "prompt_logprobs": 1 }))),
        (TEXT_ROUTE, merged(prompts, json!({ "echo": true, "max_tokens": 0 }))),
        (EMBED, json!({ "input": ["a", "b"] })),
        ("POST /v1/messages/count_tokens", json!({ "messages": chat["messages"] })),
        ("POST /tokenize", json!({ "prompt": "Hi", "return_token_strs": true })),
        ("POST /detokenize", json!({ "tokens": [70] })),
    ];
    let calls = generations.into_iter().chain(streams).chain(others);
    calls.map(|(route, body)| (route, merged(body, fields.clone()))).collect()
}

/// The object of a reply that names its revision, which must be that of the reply's header.
#[track_caller]
pub(crate) fn served_by(reply: &Reply) -> Value {
    assert_eq!(reply.status, 200, "{}", reply.body);
    let json = reply.body.lines().find_map(|line| line.strip_prefix("data: ")).unwrap_or(&reply.body);
    let first: Value = serde_json::from_str(json).unwrap();
    let object = first.get("response").or(first.get("message")).unwrap_or(&first).clone();
    let header = reply.head.lines().find_map(|line| line.strip_prefix("baton-revision: "));
    assert_eq!(Some(object["revision"].as_str().unwrap()), header);
    object
}

#[tokio::test]
async fn every_rpc_keeps_to_its_pin_or_lists_the_served_revisions() {
    let [old, new] = old_and_new();
    let router = TestRouter::start(&[&old, &new]).await;
    let revisions = async |pin: &str| {
        let mut client = router.client();
        let revision = || pin.to_owned();
        let prompt = || Some("Hi".to_owned());
        let score = v1::ScoreRequest { revision: revision(), prompt: prompt(), ..Default::default() };
        let embed =
            v1::EmbedRequest { revision: revision(), inputs: vec!["a".into(); 3], ..Default::default() };
        let tokenize = v1::TokenizeRequest { revision: revision(), prompt: prompt(), ..Default::default() };
        let detokenize = v1::DetokenizeRequest { revision: revision(), ..Default::default() };
        [
            client.complete(pinned(pin)).await.map(|reply| reply.into_inner().started.unwrap().revision),
            async { Ok(client.score(score).await?.into_inner().message().await?.unwrap().revision) }.await,
            client.embed(embed).await.map(|reply| reply.into_inner().revision),
            client.tokenize(tokenize).await.map(|reply| reply.into_inner().revision),
            client.detokenize(detokenize).await.map(|reply| reply.into_inner().revision),
        ]
    };
    assert_eq!(revisions("one").await.map(Result::unwrap), ["one"; 5]);
    assert_eq!((old.state().starts.len(), new.state().starts.len()), (5, 0));
    assert_eq!(revisions("").await.map(Result::unwrap), ["two"; 5]);
    for refusal in revisions("three").await {
        check_error(
            &refusal.unwrap_err(),
            Code::FailedPrecondition,
            "REVISION_NOT_FOUND",
            r#"["two", "one"]"#,
        );
    }
    for refusal in revisions(&"x".repeat(257)).await {
        check_error(
            &refusal.unwrap_err(),
            Code::InvalidArgument,
            "INVALID_REQUEST",
            "revision has 257 bytes",
        );
    }
}

#[tokio::test]
async fn every_route_takes_a_pin_in_its_body_or_in_a_header() {
    let [old, new] = old_and_new();
    let router = TestRouter::start(&[&old, &new]).await;
    let with_header = async |route: &str, revision: &str, body: &Value| {
        let body = body.to_string();
        let headers = format!("baton-revision: {revision}\r\ncontent-length: {}", body.len());
        Reply::read(open(&router, route, &headers, &body).await).await
    };
    for (route, body) in calls_of_every_route(json!({})) {
        let in_body = merged(body.clone(), json!({ "revision": "one" }));
        assert_eq!(served_by(&call(&router, route, &in_body).await)["revision"], "one", "{route} {body}");
        assert_eq!(served_by(&with_header(route, "one", &body).await)["revision"], "one", "{route} {body}");
        assert_eq!(with_header(route, "three", &body).await.status, 404, "{route} {body}");
    }
    assert!(new.state().starts.is_empty());

    let body = json!({ "prompt": "Hi", "revision": "three" });
    assert_eq!(call(&router, TEXT_ROUTE, &body).await.json(404)["error"]["code"], "revision_not_found");
    assert_eq!(with_header(TEXT_ROUTE, "one", &body).await.json(400)["error"]["param"], "revision");
    assert_eq!(call(&router, "GET /v1/models", "").await.json(200)["data"][0]["revision"], "two");
}

#[tokio::test]
async fn a_pin_may_name_an_adapters_weights_or_only_its_base() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let first = router.add_adapter("tuned", "/adapters/first").await.unwrap().revision;
    let tuned = |revision: &str| GenerateRequest { model: "tuned".into(), ..pinned(revision) };
    assert_eq!(router.generate(tuned(&first)).await.started().revision, first);

    let second = router.add_adapter("tuned", "/adapters/second").await.unwrap().revision;
    assert_eq!(router.generate(tuned("one")).await.started().revision, second);
    check_error(
        &router.refusal(tuned(&first)).await,
        Code::FailedPrecondition,
        "REVISION_NOT_FOUND",
        &second,
    );
    check_error(
        &router.refusal(pinned(&second)).await,
        Code::FailedPrecondition,
        "REVISION_NOT_FOUND",
        "tiny",
    );
}

#[tokio::test]
async fn a_resume_may_add_or_drop_a_pin_but_not_change_the_revision() {
    let [old, new] = old_and_new();
    let router = TestRouter::start(&[&old, &new]).await;
    for (first, second, served) in [("", "two", "two"), ("one", "", "one"), ("one", "one", "one")] {
        let transcript = router.generate(pinned(first)).await;
        let resumed = router.resume(&pinned(second), transcript).await.finish().await;
        assert_eq!(resumed.started().revision, served);
    }
    let (again, _) = router.generate(pinned("one")).await.resumed(&pinned("two"));
    check_error(
        &router.refusal(again).await,
        Code::FailedPrecondition,
        "RESUME_MISMATCH",
        "began on \"one\"",
    );
}

#[tokio::test]
async fn the_later_jobs_of_a_call_keep_the_adapter_of_the_first() {
    let worker = FakeWorker::paused();
    let router = TestRouter::start(&[&worker]).await;
    let revision = router.add_adapter("tuned", "/adapters/first").await.unwrap().revision;
    let body =
        json!({ "model": "tuned", "prompt": ["Hi", "Ho"], "echo": true, "logprobs": 0, "max_tokens": 2 });
    let replace = async {
        until(async || worker.jobs() == 1).await;
        router.add_adapter("tuned", "/adapters/second").await.unwrap();
        worker.run_freely();
    };
    let (reply, ()) = tokio::join!(call(&router, TEXT_ROUTE, &body), replace);
    assert_eq!(served_by(&reply)["revision"], revision);
    let adapters: Vec<_> = worker.state().starts.iter().map(|(_, job)| job.adapter.clone()).collect();
    assert_eq!(adapters, vec![Some(adapter("/adapters/first")); 4]);
}

#[tokio::test]
async fn requests_that_wait_while_the_only_worker_switches_get_the_new_revision_unless_they_are_pinned() {
    let worker = FakeWorker::with(|state| state.delays_switch = true);
    let router = TestRouter::with(changed!(config(&[&worker]), worker_wait_seconds: 3600.0)).await;
    let over_http = async |route: &str, body: Value| {
        served_by(&call(&router, route, body).await)["revision"].as_str().unwrap().to_owned()
    };
    let score = async {
        let request = v1::ScoreRequest { prompt: Some("Hi".into()), ..Default::default() };
        router.client().score(request).await.unwrap().into_inner().try_next().await.unwrap().unwrap().revision
    };
    let unpinned = [
        async { router.generate(request(4)).await.started.unwrap().revision }.boxed_local(),
        score.boxed_local(),
        over_http(EMBED, json!({ "input": "a" })).boxed_local(),
        over_http(TEXT_ROUTE, json!({ "prompt": ["a", "b"], "stream": true })).boxed_local(),
        over_http(TEXT_ROUTE, json!({ "prompt": ["a", "b"], "echo": true })).boxed_local(),
        over_http(TEXT_ROUTE, json!({ "prompt": ["a", "b"], "echo": true, "logprobs": 0 })).boxed_local(),
    ];
    let requests = async {
        until(async || router.fleet().await.workers[0].state() == v1::WorkerState::Draining).await;
        tokio::join!(futures::future::join_all(unpinned), router.refusal(pinned("one")))
    };
    let release = async {
        until(async || router.fleet().await.queued == 7).await;
        worker.state().delays_switch = false;
    };
    let (updated, (revisions, refusal), ()) =
        soon(async { tokio::join!(router.update("/checkpoints/two"), requests, release) }).await;
    updated.unwrap();
    assert_eq!(revisions, ["two"; 6]);
    check_error(&refusal, Code::FailedPrecondition, "REVISION_NOT_FOUND", r#"["two"]"#);
    let metrics = router.get("/metrics").await.1;
    assert!(metrics.contains(r#"requests_total{model="tiny",outcome="error"} 0"#), "{metrics}");
}

#[tokio::test]
async fn the_only_worker_switches_after_the_last_job_of_a_call_that_has_begun() {
    // With so large a vocabulary, the Score has two windows.
    let worker = FakeWorker::with(|state| (state.card.vocab_size, state.steps) = (1 << 17, Some(0)));
    let router = TestRouter::start(&[&worker]).await;
    let request = v1::ScoreRequest { prompt_token_ids: vec![9; 33], raw_logits: true, ..Default::default() };
    let scores = router.client().score(request).await.unwrap().into_inner();
    let scored = scores.map_ok(|score| score.revision).try_collect::<Vec<_>>();
    let body = json!({ "prompt": ["Hi", "Ho"], "echo": true, "logprobs": 0, "prompt_logprobs": 0 });
    let update = async {
        until(async || worker.jobs() == 2).await;
        let release = async {
            until(async || router.fleet().await.workers[0].state() == v1::WorkerState::Draining).await;
            worker.run_freely();
        };
        tokio::join!(router.update("/checkpoints/two"), release).0.unwrap();
    };
    let (revisions, reply, ()) = tokio::join!(soon(scored), call(&router, TEXT_ROUTE, &body), update);
    assert_eq!(revisions.unwrap(), ["one"; 33]);
    assert_eq!(served_by(&reply)["revision"], "one");
}

/// A router whose requests go to the paused `old` worker, as the `new` one drains.
async fn router_before_an_upgrade(old: &FakeWorker, new: &FakeWorker) -> TestRouter {
    old.allow(0);
    let router = TestRouter::with(changed!(config(&[old, new]), worker_wait_seconds: 3600.0)).await;
    router.drain(new.address, false).await.unwrap();
    router
}

#[tokio::test]
async fn an_embed_whose_revision_goes_midway_begins_again_with_all_its_inputs() {
    let [mut old, new] = old_and_new();
    let router = router_before_an_upgrade(&old, &new).await;
    let request = v1::EmbedRequest { inputs: vec!["a".into(); 3], ..Default::default() };
    let upgrade = async {
        until(async || old.jobs() == 3).await;
        router.drain(new.address, true).await.unwrap();
        router.drain(old.address, false).await.unwrap();
        old.crash();
    };
    let mut client = router.client();
    let (reply, ()) = tokio::join!(soon(client.embed(request)), upgrade);
    assert_eq!(reply.unwrap().into_inner().revision, "two");
    assert_eq!(new.state().starts.len(), 3);
}

#[tokio::test]
async fn a_resume_that_waits_while_its_revision_goes_is_a_mismatch() {
    let [old, new] = old_and_new();
    let router = router_before_an_upgrade(&old, &new).await;
    let mut reader = router.open(request(4)).await.unwrap();
    reader.read(0).await;
    drop(reader.stream);
    until(async || old.jobs() == 0).await;
    router.drain(old.address, false).await.unwrap();
    let upgrade = async {
        until(async || router.fleet().await.queued == 1).await;
        router.drain(new.address, true).await.unwrap();
    };
    let (refusal, ()) = tokio::join!(router.refusal(reader.transcript.resumed(&request(4)).0), upgrade);
    check_error(&refusal, Code::FailedPrecondition, "RESUME_MISMATCH", "without resume");
}
