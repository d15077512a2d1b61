//! A router and its workers, as a caller sees them.

use baton_proto::v1::*;
use rustix::process::Signal;
use tonic::Code;

use crate::caller::{ask, continue_ids};
use crate::process::{Server, eventually, pair, real_model, router_command, tiny, worker_command};

/// The worker that served a prompt of this family, and how much of it was cached.
async fn place(router: &Server, family: u32) -> (String, u32) {
    let prompt = (0..1500).map(|at| 10 + (family + at * 7) % 400);
    let reply = router.complete(GenerateRequest { explain: true, ..continue_ids(prompt, 1) }).await.unwrap();
    (reply.started.unwrap().candidates.remove(0).worker, reply.summary.unwrap().cached_tokens)
}

#[tokio::test]
async fn a_repeated_prefix_goes_back_to_its_worker_even_through_a_new_router() {
    // Their fingerprints differ. Else a worker that was timed as faster could rightly fetch the other's prefix.
    let model = tiny("llama");
    let workers = [Server::worker(&model, &[]).await, Server::worker(&model, &["--kv-bits=8"]).await];
    let router = Server::router(&[&workers[0], &workers[1]], &[]).await;
    // Each worker gets a prefix of its own from a router that knows no other.
    for (family, worker) in (0..).zip(&workers) {
        assert_eq!(place(&Server::router(&[worker], &[]).await, family).await, (worker.address.clone(), 0));
    }
    let indexed = async || router.workers().await.iter().all(|worker| worker.cached_pages == 93);
    eventually("the page events", async || indexed().await.then_some(())).await;
    let restarted = Server::router(&[&workers[0], &workers[1]], &[]).await;
    for router in [&router, &restarted] {
        for family in [1, 1, 0, 0, 1] {
            assert_eq!(place(router, family).await, (workers[family as usize].address.clone(), 1488));
        }
    }
}

#[tokio::test]
async fn a_restarted_worker_leaves_nothing_stale() {
    let (router, mut worker) = pair(&tiny("llama"), &[]).await;
    place(&router, 0).await;
    worker.signal(Signal::KILL);
    worker.exit().await;
    router.await_ready_workers(0).await;
    let _restarted = Server::worker(&tiny("llama"), &["--listen", &worker.address]).await;
    router.await_ready_workers(1).await;
    let prompt = (0..1500).map(|at| 10 + at * 7 % 400);
    let reply = router.complete(GenerateRequest { explain: true, ..continue_ids(prompt, 1) }).await.unwrap();
    assert_eq!(
        (reply.started.unwrap().candidates[0].cached_tokens, reply.summary.unwrap().cached_tokens),
        (0, 0)
    );
}

#[tokio::test]
async fn a_disconnect_frees_every_page() {
    // This generation would run for hours, so only the disconnect can end it.
    let (router, worker) = pair(&tiny("llama"), &["--sliding-window=2000", "--prefill-tokens=1"]).await;
    let second_router = Server::router(&[&worker], &[]).await;
    let endless = |prompt_tokens| GenerateRequest {
        n: Some(8),
        ..continue_ids((10..400).cycle().take(prompt_tokens), 100_000)
    };
    let await_pages = async || {
        eventually("pages in use", async || (router.workers().await[0].used_pages > 0).then_some(())).await
    };

    for (prompt_tokens, tokens_read) in [(50_000, 0), (20, 40)] {
        let mut call = router.open(endless(prompt_tokens)).await;
        if tokens_read > 0 {
            call.read_tokens(tokens_read).await;
        }
        await_pages().await;
        drop(call);
        router.await_idle().await;
    }

    let _call = second_router.open(endless(20)).await;
    await_pages().await;
    second_router.signal(Signal::KILL);
    router.await_idle().await;
}

#[tokio::test]
async fn a_router_may_start_before_its_worker() {
    let mut worker = Server::worker(&tiny("llama"), &[]).await;
    worker.signal(Signal::TERM);
    assert!(worker.exit().await.success());
    let router = Server::spawn(&mut router_command(&[&worker], &[])).await;
    let listed = eventually("the worker's address", async || router.workers().await.pop()).await;
    assert_eq!(listed.state(), WorkerState::Connecting);
    let _worker = Server::spawn(&mut worker_command(&tiny("llama"), &["--listen", &worker.address])).await;
    router.await_ready_workers(1).await;
    assert_eq!(router.complete(continue_ids([5], 3)).await.unwrap().choices[0].token_ids.len(), 3);
}

#[tokio::test]
async fn one_fleet_serves_several_models() {
    let workers = [
        Server::worker(&tiny("llama"), &[]).await,
        Server::worker(&tiny("qwen3"), &["--model-name=other"]).await,
    ];
    let router = Server::router(&[&workers[0], &workers[1]], &[]).await;
    let models =
        router.inference().await.list_models(ListModelsRequest {}).await.unwrap().into_inner().models;
    let listed: Vec<_> =
        models.iter().map(|model| (&*model.name, &*model.architecture, model.ready_workers)).collect();
    assert_eq!(listed, [("llama", "llama", 1), ("other", "qwen3", 1)]);

    let of = async |model: &str| {
        router.complete(GenerateRequest { model: model.into(), explain: true, ..ask("Hi", 4) }).await
    };
    for (model, worker) in ["llama", "other"].into_iter().zip(&workers) {
        assert_eq!(of(model).await.unwrap().started.unwrap().candidates[0].worker, worker.address);
    }
    assert_eq!(of("third").await.unwrap_err().code(), Code::NotFound);
    assert_eq!(of("").await.unwrap_err().code(), Code::InvalidArgument);
}

#[tokio::test]
async fn bad_requests_are_named_and_harm_no_other() {
    let (router, _worker) = pair(&tiny("llama"), &["--kv-tokens=1024"]).await;
    let expected = router.complete(continue_ids([5], 500)).await.unwrap().choices;
    let mut bystander = router.open(continue_ids([5], 500)).await;
    let with = |sampling| GenerateRequest { sampling: Some(sampling), ..ask("Hi", 4) };
    let schema = Constraint { kind: Some(constraint::Kind::JsonSchema(r#"{"uniqueItems": true}"#.into())) };
    for (request, words) in [
        (
            GenerateRequest { prompt: Some(String::new()), omit_bos: true, ..continue_ids([], 4) },
            "the prompt is empty",
        ),
        (continue_ids([512], 4), "the token id 512; this model's ids are below 512"),
        (
            GenerateRequest { stop_token_ids: vec![512], ..ask("Hi", 4) },
            "stop_token_ids holds the token id 512",
        ),
        (
            with(Sampling { logit_bias: [(512, 1.0)].into(), ..Sampling::default() }),
            "logit_bias holds the token id 512",
        ),
        (with(Sampling { top_p: Some(1.5), ..Sampling::default() }), "top_p is 1.5; it must be from 0 to 1"),
        (with(Sampling { temperature: Some(f32::NAN), ..Sampling::default() }), "temperature is NaN"),
        (
            continue_ids([5; 1024], 4),
            "the prompt has 1024 tokens; a worker's KV pool or --max-model-len holds 1024",
        ),
        (GenerateRequest { constraint: Some(schema), ..ask("Hi", 4) }, "uniqueItems"),
        (GenerateRequest { diffusion: Some(Diffusion::default()), ..ask("Hi", 4) }, "diffusion"),
    ] {
        let status = router.complete(request).await.unwrap_err();
        assert!(
            status.code() == Code::InvalidArgument && status.message().contains(words),
            "{status:?} lacks {words:?}"
        );
    }
    bystander.finish().await;
    assert_eq!(bystander.choices, expected);

    let last_id = with(Sampling { logit_bias: [(511, 100.0)].into(), ..Sampling::default() });
    assert_eq!(router.complete(last_id).await.unwrap().choices[0].token_ids, [511; 4]);
    let full = router.complete(continue_ids([5; 1020], 100)).await.unwrap().choices.remove(0);
    assert_eq!((full.token_ids.len(), full.finished.unwrap().reason()), (4, FinishReason::ContextFull));
}

#[tokio::test]
async fn the_real_model_answers_and_stops() {
    let (model, _turn) = real_model().await;
    let (router, _worker) = pair(model, &[]).await;
    let greedy = Some(Sampling { temperature: Some(0.0), ..Sampling::default() });
    let request = GenerateRequest { sampling: greedy, ..ask("What is the capital of France?", 40) };
    let mut call = router.open(request.clone()).await;
    let summary = call.finish().await;
    let whole = call.choices.remove(0);
    assert!(whole.text.starts_with("The capital of France is Paris"), "{}", whole.text);

    let mut client = router.inference().await;
    let prompt =
        client.tokenize(TokenizeRequest { messages: request.messages.clone(), ..TokenizeRequest::default() });
    assert_eq!(prompt.await.unwrap().into_inner().token_ids.len() as u32, summary.prompt_tokens);
    let text =
        client.detokenize(DetokenizeRequest { token_ids: whole.token_ids, ..DetokenizeRequest::default() });
    assert_eq!(text.await.unwrap().into_inner().text, whole.text);

    let cut = router
        .complete(GenerateRequest { stop: vec!["ce is P".into()], ..request })
        .await
        .unwrap()
        .choices
        .remove(0);
    assert_eq!(
        (&*cut.text, cut.finished.unwrap().matched),
        ("The capital of Fran", Some(finished::Matched::Stop("ce is P".into())))
    );
}
