//! Adapters: on every RPC, across hand-offs, and as they come and go.

use baton_fixtures::{Expected, adapter_path, expected};
use baton_proto::v1::*;
use futures::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};
use tonic::Code;

use super::{Sources, request};
use crate::caller::Call;
use crate::handoff::{drain, resume};
use crate::process::{Server, eventually, serve_command, tiny};

/// Enough tokens that a stream is still running when its worker is signalled after the first.
const LONG: u32 = 1500;

async fn worker(flags: &[&str]) -> Server {
    // Drafts would shorten a stream that is to be moved.
    Server::worker(&tiny("llama"), &[flags, &["--speculate=off", "--threads=1"]].concat()).await
}

async fn host_adapters(router: &Server, worker: &Server) -> u32 {
    router.workers().await.iter().find(|status| status.address == worker.address).unwrap().host_adapters
}

/// Starts a long stream on `first`, and pauses that worker. The `others` are then ready to take the stream.
async fn open_and_pause(router: &Server, model: &str, first: &Server, others: &[&Server]) -> Call {
    join_all(others.iter().map(|other| drain(router, other, false))).await;
    let mut call = router.open(request(model, LONG)).await;
    call.read_tokens(2).await;
    first.signal(Signal::STOP);
    join_all(others.iter().map(|other| drain(router, other, true))).await;
    call
}

#[tokio::test]
async fn every_rpc_takes_an_adapter_and_no_prefix_crosses_to_another() {
    let [all, rs] = ["lora-llama", "lora-llama+rs"].map(|name| adapter_path(name).display().to_string());
    let flags = ["--model", &tiny("llama"), &format!("--adapter=all={all}"), &format!("--adapter=rs={rs}")];
    let mut server = Server::start(serve_command(&flags).arg("--adapter-slots=1")).await;
    let models = server.models().await;
    let listed: Vec<_> = models.iter().map(|model| (&*model.name, &*model.base_model)).collect();
    assert_eq!(listed, [("llama", ""), ("all", "llama"), ("rs", "llama")]);
    let revision = &models[1].revision;
    assert!(revision.starts_with(&format!("{}+", models[0].revision)), "{revision}");

    let mut alone = Vec::new();
    for model in &models {
        assert_eq!(server.cached_tokens(request(&model.name, 1)).await, 0, "{}", model.name);
        assert_eq!(server.cached_tokens(request(&model.name, 1)).await, 32, "{}", model.name);
        let answer = server.answer(request(&model.name, 24)).await;
        assert_eq!(answer.revision, model.revision);
        assert!(alone.iter().all(|other: &super::Answer| other.choices != answer.choices));
        alone.push(answer);
    }
    // The two adapters take turns in the one slot.
    assert_eq!(join_all(models.iter().map(|model| server.answer(request(&model.name, 24)))).await, alone);
    assert_eq!(server.answer(request("", 24)).await, alone[0]);

    let mut call = server.open(request("all", 24)).await;
    call.finish().await;
    assert_eq!((&*call.started.model, &call.choices), ("all", &alone[1].choices));

    let mut client = server.inference().await;
    let action = Some(session_request::Action::Generate(request("all", 24)));
    let session = client.session(tokio_stream::once(SessionRequest { id: "one".into(), action })).await;
    let mut session = session.unwrap().into_inner();
    let mut tokens = Vec::new();
    while let Some(response) = session.message().await.unwrap() {
        if let Some(session_response::Outcome::Response(response)) = response.outcome
            && let Some(generate_response::Event::Delta(delta)) = response.event
        {
            tokens.extend(delta.token_ids);
        }
    }
    assert_eq!(tokens, alone[1].choices[0].token_ids);

    let peft = expected::<Expected>("lora-llama").unwrap().remove(0);
    let prompt_token_ids = peft.tokens.iter().map(|token| token.0).collect();
    let scores =
        server.score(ScoreRequest { model: "all".into(), prompt_token_ids, ..Default::default() }).await;
    assert_eq!(&scores[0].revision, revision);
    let logprobs = scores.iter().filter_map(|score| Some(score.token.as_ref()?.logprob));
    let error: f32 = logprobs.zip(&peft.logprobs).map(|(served, exact)| (served - exact).abs()).sum();
    assert!(f64::from(error) / (peft.logprobs.len() as f64) < 1.5 * peft.bf16_error.unwrap(), "{error}");

    let embed =
        |model: &str| EmbedRequest { model: model.into(), inputs: vec!["Hi".into()], ..Default::default() };
    let of_base = client.embed(embed("llama")).await.unwrap().into_inner();
    let of_adapter = client.embed(embed("all")).await.unwrap().into_inner();
    assert_eq!(&of_adapter.revision, revision);
    assert_ne!(of_adapter.embeddings, of_base.embeddings);

    let tokenize = TokenizeRequest { model: "all".into(), prompt: Some("Hi".into()), ..Default::default() };
    let token_ids = client.tokenize(tokenize).await.unwrap().into_inner().token_ids;
    let text = client.detokenize(DetokenizeRequest { model: "all".into(), token_ids, ..Default::default() });
    assert_eq!(
        text.await.unwrap().into_inner(),
        DetokenizeResponse { text: "Hi".into(), revision: revision.clone() }
    );

    let prompt = request("all", 24).prompt_token_ids;
    let body = json!({"model": "all", "prompt": prompt, "max_tokens": 24, "ignore_eos": true, "seed": 1, "temperature": 1});
    let url = format!("http://{}/v1/completions", server.line("HTTP on ").await);
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let reply = http.post(url).body(body.to_string()).send().await.unwrap();
    assert_eq!(reply.headers()["baton-revision"], revision);
    let reply: Value = serde_json::from_str(&reply.text().await.unwrap()).unwrap();
    assert_eq!(reply["choices"][0]["text"], alone[1].choices[0].text);
}

#[tokio::test]
async fn a_stream_keeps_its_adapter_through_a_drain_a_kill_and_a_resume() {
    let (sources, elsewhere) = (Sources::new(), Sources::new());
    // Routers do not pass on the adapters of a worker's own settings, so only a start can bring them to the spare.
    let own = ["drained", "killed"].iter().zip(0..);
    let own: Vec<_> =
        own.map(|(name, variant)| format!("--adapter={name}={}", sources.adapter(variant))).collect();
    let first = worker(&[&own[0], &own[1]]).await;
    let (barred, spare) = (worker(&[&elsewhere.allow()]).await, worker(&[&sources.allow()]).await);
    let reference = Server::router(&[&first], &[]).await;
    let (drained, killed) =
        tokio::join!(reference.answer(request("drained", LONG)), reference.answer(request("killed", LONG)));
    let router = Server::router(&[&first, &barred, &spare], &[]).await;
    assert_eq!(host_adapters(&router, &spare).await, 0);

    let mut call = open_and_pause(&router, "drained", &first, &[&barred, &spare]).await;
    first.signal(Signal::CONT);
    drain(&router, &first, false).await;
    assert!(call.finish().await.handoffs >= 1);
    assert!(call.choices == drained.choices, "after a drain");
    assert_eq!(host_adapters(&router, &spare).await, 1);
    drain(&router, &first, true).await;

    let mut broken = reference.open(request("killed", LONG)).await;
    broken.read_tokens(2).await;
    reference.signal(Signal::KILL);
    assert!(resume(broken, &router, &request("killed", LONG)).await == killed.choices, "after a resume");

    let mut call = open_and_pause(&router, "killed", &first, &[&barred, &spare]).await;
    first.signal(Signal::KILL);
    assert!(call.finish().await.handoffs >= 1);
    assert!(call.choices == killed.choices, "after a kill");
    assert_eq!(host_adapters(&router, &barred).await, 0);
}

#[tokio::test]
async fn streams_outlive_the_removal_and_the_replacement_of_their_adapters_and_a_late_worker_gets_the_rest() {
    let sources = Sources::new();
    let (first, second) = (worker(&[&sources.allow()]).await, worker(&[&sources.allow()]).await);
    let router = Server::router(&[&first, &second], &[]).await;
    let mut expected = Vec::new();
    for (variant, name) in ["removed", "replaced"].into_iter().enumerate() {
        let added = router.add_adapter(name, &sources.adapter(variant)).await.unwrap();
        let answer = router.answer(request(name, LONG)).await;
        assert_eq!((added.workers, &added.revision), (2, &answer.revision));
        expected.push(answer);
    }
    // This router does not know the worker that will be paused, so nothing that it does waits for that one.
    let other_router = Server::router(&[&second], &[]).await;

    drain(&router, &second, false).await;
    let mut calls = join_all(["removed", "replaced"].map(|name| router.open(request(name, LONG)))).await;
    first.signal(Signal::STOP);
    drain(&router, &second, true).await;
    let removal = RemoveAdapterRequest { name: "removed".into() };
    other_router.admin().await.remove_adapter(removal).await.unwrap();
    let revision = other_router.add_adapter("replaced", &sources.adapter(2)).await.unwrap().revision;
    router.await_listing("removed", None).await;
    router.await_listing("replaced", Some(&revision)).await;
    assert_eq!(router.complete(request("removed", 1)).await.unwrap_err().code(), Code::NotFound);
    first.signal(Signal::KILL);
    for (call, expected) in calls.iter_mut().zip(&expected) {
        assert_eq!(call.finish().await.handoffs, 1);
        assert!(call.choices == expected.choices, "{}", call.started.model);
    }
    let replaced = router.answer(request("replaced", 24)).await;
    assert_eq!(replaced.revision, revision);
    assert_ne!(replaced.choices[0].logprobs, expected[1].choices[0].logprobs[..24]);

    let late = worker(&[&sources.allow(), "--listen", &first.address]).await;
    router.await_ready_workers(2).await;
    eventually("the adapter", async || (host_adapters(&router, &late).await == 1).then_some(())).await;
    // Only the late worker can tell this router of the adapters.
    let late_router = Server::router(&[&late], &[]).await;
    assert_eq!(late_router.answer(request("replaced", 24)).await, replaced);
    assert_eq!(late_router.complete(request("removed", 1)).await.unwrap_err().code(), Code::NotFound);
}
