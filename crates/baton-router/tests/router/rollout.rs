//! Routers and workers that start, drain and are replaced.

use baton_proto::link::Version;
use baton_proto::v1::{EmbedRequest, GenerateRequest, ScoreRequest};
use futures::TryStreamExt;
use tonic::Code;

use crate::support::{FakeWorker, State, TestRouter, check_error, config, request, soon, until};

fn of(model: &str) -> GenerateRequest {
    GenerateRequest { model: model.into(), ..request(1) }
}

fn other_model(state: &mut State) {
    state.card.name = "other".into();
    state.card.revision = "two".into();
}

/// A router that would keep a request waiting for longer than a test may take.
async fn patient_router(workers: &[&FakeWorker]) -> TestRouter {
    TestRouter::with(changed!(config(workers), worker_wait_seconds: 3600.0)).await
}

#[tokio::test]
async fn a_starting_router_is_unready_and_denies_no_model_until_it_has_tried_every_worker() {
    let quick = FakeWorker::start();
    let slow = FakeWorker::with(|state| {
        other_model(state);
        state.withholds_text = true;
    });
    let router = TestRouter::unlinked(config(&[&quick, &slow])).await;
    router.until_linked(1).await;
    assert_eq!(router.get("/readyz").await.0, 503);
    for model in ["other", "typo", ""] {
        check_error(&router.refusal(of(model)).await, Code::Unavailable, "UNAVAILABLE", "still finding");
    }
    assert_eq!(router.generate(of("tiny")).await.started().model, "tiny");

    slow.state().withholds_text = false;
    router.until_linked(2).await;
    assert_eq!(router.get("/readyz").await.0, 200);
    check_error(&router.refusal(of("typo")).await, Code::NotFound, "MODEL_NOT_FOUND", "typo");
}

#[tokio::test]
async fn a_model_that_may_still_come_is_unavailable_rather_than_unknown() {
    let ready = FakeWorker::start();
    let late = FakeWorker::with(|state| {
        other_model(state);
        state.frozen = true;
    });
    let router = TestRouter::unlinked(config(&[&ready, &late])).await;
    until(async || router.get("/readyz").await.0 == 200).await;
    check_error(
        &router.refusal(of("other")).await,
        Code::Unavailable,
        "UNAVAILABLE",
        "have not answered yet",
    );

    late.state().loading = true;
    until(async || router.refusal(of("typo")).await.code() == Code::NotFound).await;
    check_error(&router.refusal(of("other")).await, Code::Unavailable, "UNAVAILABLE", "retry once one is");
}

#[tokio::test]
async fn a_stream_whose_revision_is_replaced_is_told_at_once_to_start_again() {
    let mut old = FakeWorker::paused();
    let new = FakeWorker::with(|state| (state.card.revision, state.draining) = ("two".into(), true));
    let router = patient_router(&[&old, &new]).await;
    let mut reader = router.open(request(8)).await.unwrap();
    old.state().full = true;
    let queued = tokio::spawn(router.open(request(8)));
    until(async || router.fleet().await.queued == 1).await;
    router.drain(new.address, true).await.unwrap();
    router.drain(old.address, false).await.unwrap();
    assert_eq!(queued.await.unwrap().unwrap().finish().await.started().revision, "two");

    old.allow(3);
    reader.read(3).await;
    old.crash();
    check_error(&reader.read_all().await.unwrap_err(), Code::Unavailable, "UNAVAILABLE", "without resume");
    assert_eq!(router.generate(request(8)).await.choices[0].text, "abcdefgh");
}

#[tokio::test]
async fn a_revision_whose_worker_crashed_is_awaited_beside_a_newer_one() {
    let mut old = FakeWorker::paused();
    let new = FakeWorker::with(|state| (state.card.revision, state.draining) = ("two".into(), true));
    let router = patient_router(&[&old, &new]).await;
    let reader = router.open(request(8)).await.unwrap();
    router.drain(new.address, true).await.unwrap();
    old.crash();
    router.until_linked(1).await;
    old.restart(|_| {});
    assert_eq!(reader.finish().await.choices[0].text, "abcdefgh");
}

#[tokio::test]
async fn a_stream_resumes_on_the_last_worker_while_that_drains_if_its_link_version_allows() {
    for version in [Version::FIRST, Version::NEWEST] {
        let worker = FakeWorker::with(|state| (state.steps, state.version) = (Some(3), version));
        let router = TestRouter::with(changed!(config(&[&worker]), worker_wait_seconds: 0.1)).await;
        // Its received tokens are scored again first, which is a job of its own.
        let request = GenerateRequest { logprobs: true, ..request(8) };
        let mut reader = router.open(request.clone()).await.unwrap();
        reader.read(3).await;
        router.drain(worker.address, false).await.unwrap();
        drop(reader.stream);
        until(async || worker.jobs() == 0).await;
        worker.run_freely();

        let versions = || worker.state().starts.iter().map(|(start, _)| start.version).collect::<Vec<_>>();
        if version == Version::FIRST {
            let (again, _) = reader.transcript.resumed(&request);
            check_error(&router.refusal(again).await, Code::Unavailable, "UNAVAILABLE", "no worker");
            assert_eq!(versions(), [1]);
        } else {
            let resumed = router.resume(&request, reader.transcript).await.finish().await;
            assert_eq!((&*resumed.choices[0].text, versions()), ("abcdefgh", vec![1, 2, 2]));
        }
    }
}

/// A router that soon fails what no worker takes.
async fn impatient_router(worker: &FakeWorker) -> TestRouter {
    TestRouter::with(changed!(config(&[worker]), worker_wait_seconds: 0.1)).await
}

/// Drains the worker once it holds a job, and then lets it work.
async fn drain_midway(router: &TestRouter, worker: &FakeWorker) {
    until(async || worker.jobs() > 0).await;
    router.drain(worker.address, false).await.unwrap();
    worker.run_freely();
}

#[tokio::test]
async fn the_last_worker_scores_the_later_windows_of_a_prompt_while_it_drains() {
    let worker = FakeWorker::with(|state| (state.card.vocab_size, state.steps) = (1 << 17, Some(0)));
    let router = impatient_router(&worker).await;
    let request = ScoreRequest { prompt_token_ids: vec![9; 33], raw_logits: true, ..Default::default() };
    let scoring = async {
        let scores = router.client().score(request).await?.into_inner();
        scores.map_ok(|score| score.position).try_collect::<Vec<_>>().await
    };
    let (positions, ()) = tokio::join!(soon(scoring), drain_midway(&router, &worker));
    assert_eq!((positions.unwrap(), worker.state().starts.len()), ((1..=33).collect(), 2));
}

#[tokio::test]
async fn the_last_worker_embeds_the_waiting_and_later_inputs_of_a_request_while_it_drains() {
    // Its pool is so small that most inputs wait in the router.
    let worker = FakeWorker::with(|state| (state.pool_tokens, state.steps) = (256, Some(0)));
    let router = impatient_router(&worker).await;
    let request = EmbedRequest { inputs: vec!["qqqq".into(); 100], ..Default::default() };
    let embed = async || soon(router.client().embed(request.clone())).await;
    let (reply, ()) = tokio::join!(embed(), drain_midway(&router, &worker));
    assert_eq!(reply.unwrap().into_inner().embeddings.len(), 100);
    check_error(&embed().await.unwrap_err(), Code::Unavailable, "UNAVAILABLE", "no worker");
}
