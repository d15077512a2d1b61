use std::time::Duration;

use baton_proto::v1::{self, GenerateRequest, WorkerState};
use tonic::Code;

use crate::support::model::{letters, logprob};
use crate::support::{FakeWorker, Reader, State, TestRouter, check_error, request, until};

/// Choice 1 stops at its fourth token. Choice 0 holds "def" back across a hand-off after five.
fn tricky() -> GenerateRequest {
    GenerateRequest { n: Some(2), logprobs: true, stop: vec!["jk".into(), "defz".into()], ..request(40) }
}

/// A router with a generation that is five steps in on the first worker, and a second that stands by.
async fn midway(second: impl FnOnce(&mut State)) -> (FakeWorker, FakeWorker, TestRouter, Reader) {
    let first = FakeWorker::paused();
    let second = FakeWorker::with(second);
    let router = TestRouter::start(&[&first, &second]).await;
    router.drain(second.address, false).await.unwrap();
    let mut reader = router.open(tricky()).await.unwrap();
    router.drain(second.address, true).await.unwrap();
    first.allow(5);
    reader.read(9).await;
    assert_eq!(reader.transcript.choices[0].text, "abc");
    (first, second, router, reader)
}

async fn check_unbroken(router: &TestRouter, reader: Reader, handoffs: u32, fingerprint: &str) {
    let transcript = reader.finish().await;
    let summary = transcript.summary();
    assert_eq!(
        (summary.handoffs, summary.completion_tokens, &*summary.fingerprint),
        (handoffs, 15, fingerprint)
    );
    assert_eq!(transcript.choices[0].tokens, letters(0, 0, 11));
    assert_eq!(transcript.choices, router.generate(tricky()).await.choices);
}

#[tokio::test]
async fn a_stream_goes_on_unbroken_after_a_crash() {
    let (mut first, _second, router, reader) = midway(|_| {}).await;
    first.crash();
    check_unbroken(&router, reader, 1, "same").await;
}

#[tokio::test]
async fn a_silent_worker_is_left_and_linked_again_when_it_wakes() {
    let (first, _second, router, reader) = midway(|_| {}).await;
    first.state().frozen = true;
    check_unbroken(&router, reader, 1, "same").await;
    first.state().frozen = false;
    router.until_linked(2).await;
    until(async || first.jobs() == 0).await;
}

#[tokio::test]
async fn the_routers_own_stall_is_not_taken_for_silence() {
    let worker = FakeWorker::paused();
    let router = TestRouter::start(&[&worker]).await;
    let reader = router.open(tricky()).await.unwrap();
    worker.state().frozen = true;
    tokio::time::sleep(Duration::from_millis(20)).await;
    // The router runs on this thread, and wakes before the worker, as when a whole machine was paused.
    std::thread::sleep(Duration::from_millis(2200));
    tokio::time::sleep(Duration::from_millis(20)).await;
    worker.state().frozen = false;
    worker.run_freely();
    check_unbroken(&router, reader, 0, "same").await;
}

#[tokio::test]
async fn a_drain_through_any_router_moves_the_streams_of_all() {
    let (first, second, router, reader) = midway(|_| {}).await;
    let other = TestRouter::start(&[&first, &second]).await;
    other.drain(first.address, false).await.unwrap();
    check_unbroken(&router, reader, 1, "same").await;
    until(async || first.jobs() == 0).await;
    for router in [router, other] {
        let drained =
            router.fleet().await.workers.into_iter().filter(|worker| worker.state() == WorkerState::Draining);
        assert_eq!(drained.map(|worker| worker.address).collect::<Vec<_>>(), [first.address.to_string()]);
    }
}

#[tokio::test]
async fn a_draining_worker_keeps_what_no_other_can_take() {
    let worker = FakeWorker::paused();
    let router = TestRouter::start(&[&worker]).await;
    let reader = router.open(request(8)).await.unwrap();
    router.drain(worker.address, false).await.unwrap();
    worker.run_freely();
    let transcript = reader.finish().await;
    assert_eq!((&*transcript.choices[0].text, transcript.summary().handoffs), ("abcdefgh", 0));
}

#[tokio::test]
async fn the_summary_has_no_fingerprint_after_a_move_to_a_worker_that_computes_differently() {
    let (mut first, _second, router, reader) = midway(|state| state.fingerprint = "other".into()).await;
    first.crash();
    check_unbroken(&router, reader, 1, "").await;
}

#[tokio::test]
async fn a_stream_waits_for_its_only_worker_to_come_back_again_and_again() {
    let mut worker = FakeWorker::paused();
    let router = TestRouter::start(&[&worker]).await;
    let mut reader = router.open(tricky()).await.unwrap();
    for tokens in [2, 4, 6] {
        worker.allow(1);
        reader.read(tokens).await;
        worker.restart(|state| state.steps = Some(0));
    }
    worker.run_freely();
    check_unbroken(&router, reader, 3, "same").await;
}

#[tokio::test]
async fn a_stream_never_moves_to_another_revision() {
    let mut worker = FakeWorker::paused();
    let router = TestRouter::start(&[&worker]).await;
    let mut reader = router.open(request(8)).await.unwrap();
    worker.restart(|state| state.card.revision = "two".into());
    check_error(&reader.read_all().await.unwrap_err(), Code::Unavailable, "UNAVAILABLE", "without resume");
    assert_eq!(worker.state().starts.len(), 0);
}

#[tokio::test]
async fn a_request_that_kills_two_workers_fails_before_it_reaches_a_third() {
    let workers = [(); 3].map(|()| FakeWorker::with(|state| state.fragile = true));
    let router = TestRouter::start(&workers.each_ref()).await;
    check_error(&router.refusal(request(8)).await, Code::Internal, "INTERNAL", "do not retry");
    router.until_linked(3).await;
    assert_eq!(workers.iter().map(|worker| worker.state().links).sum::<u64>(), 3 + 2);
}

#[tokio::test]
async fn a_refused_start_is_tried_again_and_is_no_hand_off() {
    let worker = FakeWorker::with(|state| state.refusals = 3);
    let router = TestRouter::start(&[&worker]).await;
    check_unbroken(&router, router.open(tricky()).await.unwrap(), 0, "same").await;
    assert_eq!(worker.state().refusals, 0);
}

#[tokio::test]
async fn a_score_goes_on_from_its_next_position_after_a_crash() {
    let mut worker = FakeWorker::with(|state| state.steps = Some(1));
    let router = TestRouter::start(&[&worker]).await;
    let request = v1::ScoreRequest { prompt_token_ids: vec![9; 20], ..Default::default() };
    let mut scores = router.client().score(request).await.unwrap().into_inner();
    for position in 1..=20 {
        let score = scores.message().await.unwrap().unwrap();
        let expected = (position < 20).then(|| logprob(9, position));
        assert_eq!((score.position as usize, score.token.map(|token| token.logprob)), (position, expected));
        if position == 8 {
            worker.restart(|_| {});
        }
    }
    assert_eq!(scores.message().await.unwrap(), None);
}
