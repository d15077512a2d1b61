//! New weights for a fleet that serves, and which revision a request gets while it has several.

use baton_core::{Error, Reason, Role};
use baton_proto::link::Version;
use baton_proto::v1::{GenerateRequest, UpdateWeightsRequest, UpdateWeightsResponse};
use tonic::{Code, Streaming};

use crate::support::{FakeWorker, State, TestRouter, check_error, config, request, soon, until};

fn revision(worker: &FakeWorker) -> String {
    worker.state().card.revision.clone()
}

async fn served(router: &TestRouter) -> String {
    router.generate(request(1)).await.started().revision.clone()
}

/// In the order in which an update takes them.
fn in_order<const N: usize>(set_up: impl Fn(&mut State)) -> [FakeWorker; N] {
    let mut workers = [(); N].map(|()| FakeWorker::with(&set_up));
    workers.sort_by_key(|worker| worker.address);
    workers
}

/// Returns once the checkpoint has been checked.
async fn begin_update(router: &TestRouter, source: &str) -> Streaming<UpdateWeightsResponse> {
    let request = UpdateWeightsRequest { source: source.into(), ..Default::default() };
    let mut progress = router.admin().update_weights(request).await.unwrap().into_inner();
    soon(progress.message()).await.unwrap();
    progress
}

#[tokio::test]
async fn an_update_moves_one_worker_after_another_and_can_be_undone() {
    let workers = in_order::<3>(|_| {});
    let router = TestRouter::start(&workers.each_ref()).await;
    router.add_adapter("sql", "/sql").await.unwrap();
    for new in ["two", "one"] {
        let progress = router.update(&format!("/checkpoints/{new}")).await.unwrap();
        let moved =
            [String::new()].into_iter().chain(workers.iter().map(|worker| worker.address.to_string()));
        let expected = (0..).zip(moved).map(|(updated_workers, worker)| UpdateWeightsResponse {
            revision: new.into(),
            worker,
            updated_workers,
            total_workers: 3,
        });
        assert_eq!(progress, Vec::from_iter(expected));
        assert_eq!(served(&router).await, new);
        let adapted = router.generate(GenerateRequest { model: "sql".into(), ..request(1) }).await;
        assert!(adapted.started().revision.starts_with(&format!("{new}+")));
    }
    let again = router.update("/checkpoints/one").await.unwrap();
    assert_eq!(Vec::from_iter(again.iter().map(|progress| progress.updated_workers)), [3]);
}

#[tokio::test]
async fn workers_that_cannot_switch_are_named_before_any_moves() {
    type SetUp = fn(&mut State);
    let cases: [(SetUp, &str); 2] = [
        (|state| state.version = Version::PEER_FETCH, "without an upgrade"),
        (|state| state.unreadable = vec!["/checkpoints/two"], "cannot read"),
    ];
    for (set_up, words) in cases {
        let [able, unable] = [FakeWorker::start(), FakeWorker::with(set_up)];
        let router = TestRouter::start(&[&able, &unable]).await;
        let error = router.update("/checkpoints/two").await.unwrap_err();
        check_error(&error, Code::FailedPrecondition, "BAD_SOURCE", words);
        assert!(error.message().starts_with(&format!("the worker at {}", unable.address)), "{error:?}");
        assert_eq!(served(&router).await, "one");
        assert_eq!(able.state().switches, 0);
    }
}

#[tokio::test]
async fn an_update_stops_at_a_failure_or_a_death_and_can_be_called_again() {
    for dies in [false, true] {
        let [first, mut second, third] = in_order(|_| {});
        second.state().delays_switch = dies;
        second.state().switch_failure = Some(Error::new(Reason::Unavailable, "the disk failed"));
        let router = TestRouter::start(&[&first, &second, &third]).await;
        let mut progress = begin_update(&router, "/checkpoints/two").await;
        assert_eq!(soon(progress.message()).await.unwrap().unwrap().updated_workers, 1);
        if dies {
            until(async || second.state().draining).await;
            second.restart(|_| {});
        }
        let error = soon(progress.message()).await.unwrap_err();
        check_error(
            &error,
            Code::Unavailable,
            "UNAVAILABLE",
            if dies { "has died" } else { "the disk failed" },
        );
        assert!(
            error.message().contains(&second.address.to_string()) && error.message().contains("call again")
        );
        assert_eq!((served(&router).await, third.state().switches), ("two".into(), 0));

        router.update("/checkpoints/two").await.unwrap();
        assert_eq!([&first, &second, &third].map(revision), ["two"; 3]);
    }
}

#[tokio::test]
async fn one_update_runs_at_a_time_and_a_cancelled_one_moves_no_more_workers() {
    let [first, second] = in_order(|state| state.delays_switch = true);
    let router = TestRouter::start(&[&first, &second]).await;
    let progress = begin_update(&router, "/checkpoints/two").await;
    let error = router.update("/checkpoints/three").await.unwrap_err();
    check_error(&error, Code::Unavailable, "UNAVAILABLE", "is under way");

    // An update is refused for its source only once the router has seen the other one go.
    drop(progress);
    until(async || router.update("").await.unwrap_err().code() == Code::InvalidArgument).await;
    first.state().delays_switch = false;
    until(async || served(&router).await == "two").await;
    assert_eq!(second.state().switches, 0);

    second.state().delays_switch = false;
    router.update("/checkpoints/three").await.unwrap();
    assert_eq!([&first, &second].map(revision), ["three"; 2]);
}

#[tokio::test]
async fn a_stream_moves_ahead_of_an_update_and_ends_on_the_last_worker_of_its_revision() {
    for roles in [[Role::Both; 3], [Role::Prefill, Role::Decode, Role::Prefill]] {
        let workers = in_order::<3>(|state| (state.steps, state.page_bytes) = (Some(0), 1000));
        workers.iter().zip(roles).for_each(|(worker, role)| worker.state().role = role);
        let router = TestRouter::start(&workers.each_ref()).await;
        // The stream's router is not the one that updates.
        let beside = TestRouter::start(&workers.each_ref()).await;
        let reader = beside.open(request(8)).await.unwrap();
        let mut progress = begin_update(&router, "/checkpoints/two").await;
        let last = &workers[2];
        until(async || last.state().draining && last.jobs() == 1).await;
        assert_eq!(workers.each_ref().map(revision), ["two", "two", "one"]);

        last.run_freely();
        let transcript = reader.finish().await;
        assert_eq!((&*transcript.started().revision, &*transcript.choices[0].text), ("one", "abcdefgh"));
        while soon(progress.message()).await.unwrap().is_some() {}
        assert_eq!(revision(last), "two");
    }
}

#[tokio::test]
async fn a_stream_that_the_next_worker_cannot_take_comes_back_to_the_one_that_is_to_switch() {
    let [first, second] = in_order(|state| state.steps = Some(0));
    first.state().configure_adapter("sql", "/sql");
    second.state().unreadable = vec!["/sql"];
    let router = TestRouter::start(&[&first, &second]).await;
    let reader = router.open(GenerateRequest { model: "sql".into(), ..request(8) }).await.unwrap();
    let mut progress = begin_update(&router, "/checkpoints/two").await;
    until(async || first.state().starts.len() == 2).await;
    first.run_freely();
    assert_eq!(reader.finish().await.choices[0].text, "abcdefgh");
    while soon(progress.message()).await.unwrap().is_some() {}
}

#[tokio::test]
async fn any_router_switches_a_worker_that_starts_after_an_update_and_tries_that_once_for_each_link() {
    let first = FakeWorker::start();
    TestRouter::start(&[&first]).await.update("/checkpoints/two").await.unwrap();
    let [late, unable, other] = [(); 3].map(|()| FakeWorker::with(|state| state.started_at = u64::MAX));
    unable.state().unreadable = vec!["/checkpoints/two"];
    other.state().card.revision = "other".into();
    let router = TestRouter::unlinked(config(&[&first, &late, &unable, &other])).await;
    until(async || revision(&late) == "two").await;
    router.until_linked(4).await;
    until(async || unable.state().switches > 0).await;
    for _ in 0..10 {
        assert_eq!(served(&router).await, "two");
    }
    assert_eq!((unable.state().switches, other.state().switches), (1, 0));
}

#[tokio::test]
async fn a_router_switches_its_only_worker_again_after_a_restart() {
    let mut worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    router.update("/checkpoints/two").await.unwrap();
    worker.restart(|_| {});
    until(async || revision(&worker) == "two").await;
}

#[tokio::test]
async fn a_router_forgets_an_update_once_its_workers_are_replaced_with_another_checkpoint() {
    let mut worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    router.update("/checkpoints/two").await.unwrap();
    for started_with in ["three", "one"] {
        worker.restart(|state| state.card.revision = started_with.into());
        until(async || router.fleet().await.workers[0].revision == started_with).await;
        assert_eq!((served(&router).await, worker.state().switches), (started_with.into(), 0));
    }
}

#[tokio::test]
async fn unpinned_requests_get_the_revision_whose_first_worker_started_last() {
    // Each worker's revision and start. The first release gives no start, and then the most workers decide.
    for (workers, expected) in [
        ([("a", 1), ("a", 9), ("b", 5)], "b"),
        ([("b", 1), ("b", 9), ("a", 5)], "a"),
        ([("a", 0), ("a", 0), ("b", 1)], "b"),
        ([("a", 0), ("b", 0), ("b", 0)], "b"),
    ] {
        let workers = workers.map(|(revision, started_at)| {
            FakeWorker::with(|state| (state.card.revision, state.started_at) = (revision.into(), started_at))
        });
        let router = TestRouter::start(&workers.each_ref()).await;
        for _ in 0..12 {
            assert_eq!(served(&router).await, expected);
        }
    }
}

#[tokio::test]
async fn unpinned_requests_spill_from_a_full_revision_and_pinned_ones_wait() {
    let old = FakeWorker::with(|state| state.started_at = 1);
    let new = FakeWorker::with(|state| (state.card.revision, state.full) = ("two".into(), true));
    let router = TestRouter::with(changed!(config(&[&old, &new]), max_queued_requests: 1)).await;
    assert_eq!(served(&router).await, "one");
    let pinned = tokio::spawn(router.open(GenerateRequest { revision: "two".into(), ..request(1) }));
    until(async || router.fleet().await.queued == 1).await;
    assert_eq!(served(&router).await, "one");

    new.state().full = false;
    assert_eq!(pinned.await.unwrap().unwrap().finish().await.started().revision, "two");
    until(async || served(&router).await == "two").await;
}
