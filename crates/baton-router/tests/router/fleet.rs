use baton_proto::v1::{self, GenerateRequest, WorkerState};
use tonic::Code;

use crate::support::{FakeWorker, TestRouter, check_error, config, request, until};

fn long_prompt() -> GenerateRequest {
    GenerateRequest { prompt: Some("q".repeat(100)), explain: true, ..request(1) }
}

/// The worker that a request goes to, what the router expected it to have cached, and what it had.
async fn placed(router: &TestRouter, request: GenerateRequest) -> (String, u32, u32) {
    let transcript = router.generate(request).await;
    let chosen = &transcript.started().candidates[0];
    assert!(chosen.cost.is_some() && chosen.predicted_first_token.is_some());
    (chosen.worker.clone(), chosen.cached_tokens, transcript.summary().cached_tokens)
}

#[tokio::test]
async fn a_prefix_goes_back_to_its_worker_through_any_router_and_only_for_its_tenant() {
    let workers = [FakeWorker::start(), FakeWorker::start(), FakeWorker::start()];
    let workers = workers.each_ref();
    let router = TestRouter::start(&workers).await;
    let beside = TestRouter::start(&workers).await;
    let (home, ..) = placed(&router, long_prompt()).await;
    until(async || beside.fleet().await.workers.iter().any(|worker| worker.cached_pages == 6)).await;
    for router in [&router, &beside, &TestRouter::start(&workers).await] {
        assert_eq!(placed(router, long_prompt()).await, (home.clone(), 96, 96));
    }
    assert_eq!(router.generate(long_prompt()).await.started().candidates.len(), 3);
    for other in [
        GenerateRequest { tenant: "other".into(), ..long_prompt() },
        GenerateRequest { cache_salt: "other".into(), ..long_prompt() },
    ] {
        assert!(matches!(placed(&router, other).await, (_, 0, 0)));
    }
    assert_eq!(workers.iter().map(|worker| worker.state().fetches).sum::<usize>(), 3, "one for each router");
}

#[tokio::test]
async fn a_restarted_worker_leaves_nothing_in_the_index() {
    let mut worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    router.generate(long_prompt()).await;
    worker.restart(|_| {});
    until(async || worker.state().links == 1).await;
    assert!(matches!(placed(&router, long_prompt()).await, (_, 0, 0)));
    assert_eq!(worker.state().fetches, 0);
}

#[tokio::test]
async fn each_model_is_served_by_its_own_workers() {
    let tiny = FakeWorker::start();
    let mut other =
        FakeWorker::with(|state| (state.card.name, state.card.revision) = ("other".into(), "two".into()));
    let router = TestRouter::with(changed!(config(&[&tiny, &other]), worker_wait_seconds: 0.1)).await;
    let of = |model: &str| GenerateRequest { model: model.into(), ..request(1) };
    assert_eq!(router.generate(of("other")).await.started().model, "other");
    assert_eq!((tiny.state().starts.len(), other.state().starts.len()), (0, 1));
    let both = r#"["other", "tiny"]"#;
    check_error(&router.refusal(of("")).await, Code::InvalidArgument, "INVALID_REQUEST", both);
    check_error(&router.refusal(of("huge")).await, Code::NotFound, "MODEL_NOT_FOUND", both);

    other.crash();
    router.until_linked(1).await;
    check_error(&router.refusal(of("other")).await, Code::Unavailable, "UNAVAILABLE", "no worker");
    assert_eq!(router.generate(of("")).await.started().model, "tiny");
    let models = router.client().list_models(v1::ListModelsRequest {}).await.unwrap().into_inner().models;
    let ready: Vec<_> = models.iter().map(|model| (&*model.name, model.ready_workers)).collect();
    assert_eq!(ready, [("other", 0), ("tiny", 1)]);
}

#[tokio::test]
async fn a_long_request_goes_to_the_pool_that_holds_it() {
    let small = FakeWorker::with(|state| state.pool_tokens = 64);
    let large = FakeWorker::with(|state| state.pool_tokens = 128);
    let router = TestRouter::start(&[&small, &large]).await;
    let transcript = router.generate(GenerateRequest { max_tokens: None, ..long_prompt() }).await;
    assert_eq!(
        (transcript.choices[0].tokens.len(), transcript.choices[0].reason()),
        (28, v1::FinishReason::ContextFull)
    );
    assert_eq!(small.state().starts.len(), 0);
}

#[tokio::test]
async fn a_worker_is_found_by_name_and_listed_once() {
    let worker = FakeWorker::start();
    let mut config = config(&[&worker]);
    config.workers = vec![format!("localhost:{}", worker.address.port()); 2];
    let router = TestRouter::unlinked(config).await;
    router.until_linked(1).await;
    let expected = v1::WorkerStatus {
        address: worker.address.to_string(),
        state: WorkerState::Ready.into(),
        model: "tiny".into(),
        device: "fake".into(),
        tensor_parallel: 1,
        fingerprint: "same".into(),
        page_tokens: 16,
        total_pages: 1 << 16,
        role: v1::WorkerRole::Both.into(),
        revision: "one".into(),
        adapter_slots: 8,
        ..Default::default()
    };
    assert_eq!(router.fleet().await.workers, [expected]);
    assert_eq!(worker.state().links, 1);
}

#[tokio::test]
async fn one_process_under_two_addresses_is_one_worker() {
    let workers = [(); 2].map(|()| FakeWorker::with(|state| state.instance = 7));
    let router = TestRouter::unlinked(config(&workers.each_ref())).await;
    until(async || {
        workers.iter().all(|worker| worker.state().links > 0) && router.fleet().await.workers.len() == 1
    })
    .await;
    assert_eq!(router.fleet().await.workers[0].state(), WorkerState::Ready);
}

#[tokio::test]
async fn only_a_linked_worker_can_be_drained() {
    let worker = FakeWorker::with(|state| state.frozen = true);
    let router = TestRouter::unlinked(config(&[&worker])).await;
    until(async || router.fleet().await.workers.len() == 1).await;
    assert_eq!(router.fleet().await.workers[0].state(), WorkerState::Connecting);
    check_error(
        &router.drain(worker.address, false).await.unwrap_err(),
        Code::Unavailable,
        "UNAVAILABLE",
        "no link",
    );
    check_error(
        &router.drain("nowhere", false).await.unwrap_err(),
        Code::NotFound,
        "WORKER_NOT_FOUND",
        "\"nowhere\"",
    );
}
