//! A model with several revisions, and workers that switch from one to another.

use std::time::Duration;

use baton_core::Priority::Standard;
use baton_core::{Reason, Report};
use baton_dispatch::{Config, Request, WorkerId, WorkerSpec, spilled};

use crate::fleet::{Fleet, busy, request, spec};

/// A worker of the revision that requests ask for, and one of another.
fn two_revisions() -> (Fleet, [WorkerId; 2]) {
    let (mut fleet, [own]) = Fleet::of(Config::default());
    let other = fleet.link(WorkerSpec { revision: "s".into(), link_version: 9, ..spec() }, &[]);
    (fleet, [own, other])
}

fn unpinned(own: u64) -> Request {
    Request { may_spill: true, ..request(own, 20) }
}

fn review(fleet: &mut Fleet, after_millis: u64) -> Vec<bool> {
    fleet.wait(Duration::from_millis(after_millis));
    let full = fleet.dispatcher.spill(fleet.now, &["r", "s"]);
    fleet.poll();
    full
}

#[test]
fn an_unpinned_request_spills_after_a_short_wait_if_another_revision_has_room() {
    let (mut fleet, workers) = two_revisions();
    workers.into_iter().for_each(|worker| fleet.set_load(worker, busy(Standard, 5.0)));
    let ticket = fleet.submit(unpinned(1));
    fleet.submit(request(2, 20));
    assert_eq!([0, 249, 1].map(|after| review(&mut fleet, after)), [[false; 2], [false; 2], [true; 2]]);
    assert!(fleet.failures.is_empty());

    fleet.set_load(workers[1], spec().load);
    assert_eq!(review(&mut fleet, 0), [true, false]);
    assert_eq!(fleet.failures, [(ticket, spilled())]);
    fleet.set_load(workers[0], spec().load);
    assert_eq!(review(&mut fleet, 0), [false; 2]);
}

#[test]
fn an_unpinned_request_that_only_another_revision_can_run_spills_at_once() {
    let (mut fleet, _) = two_revisions();
    let ticket = fleet.submit(Request { link_version: 9, ..unpinned(1) });
    fleet.submit(Request { link_version: 10, ..unpinned(2) });
    assert_eq!(review(&mut fleet, 0), [false; 2]);
    assert_eq!(fleet.failures, [(ticket, spilled())]);
}

#[test]
fn a_revision_with_room_is_full_once_its_workers_are_much_busier_than_another_revisions() {
    for (running, is_full) in [([31, 0], false), ([32, 16], true), ([40, 21], false)] {
        let (mut fleet, workers) = two_revisions();
        for (worker, running) in workers.into_iter().zip(running) {
            let mut load = spec().load;
            load.classes[Standard as usize].running = running;
            fleet.set_load(worker, load);
        }
        assert_eq!(review(&mut fleet, 0), [is_full, false], "{running:?}");
    }
}

#[test]
fn requests_outwait_a_switch_and_then_hear_that_their_revision_is_gone() {
    let (mut fleet, [worker]) = Fleet::of(Config::default());
    fleet.dispatcher.set_switching(fleet.now, worker, true);
    fleet.drain(worker, true);
    fleet.submit(request(1, 20));
    fleet.submit(Request { is_continuation: true, ..request(2, 20) });
    fleet.wait(Duration::from_secs(600));
    fleet.crash(worker);
    fleet.wait(Duration::from_secs(29));
    assert!(fleet.failures.is_empty());

    fleet.dispatcher.mark_retired(fleet.now, |_| true);
    fleet.poll();
    let reasons = Vec::from_iter(fleet.failures.iter().map(|(_, error)| error.reason));
    assert_eq!(reasons, [Reason::RevisionNotFound, Reason::Unavailable]);
}

#[test]
fn a_stream_may_fall_back_on_the_worker_that_it_left_until_another_has_begun_it() {
    let (mut fleet, [old]) = Fleet::of(Config::default());
    let ticket = fleet.submit(request(1, 20));
    fleet.run(1);
    let new = fleet.link(spec(), &[]);
    fleet.drain(old, true);
    assert!(!fleet.dispatcher.has_jobs_on(old) && fleet.dispatcher.may_fall_back_on(old));

    let id = fleet.start_of(ticket).unwrap().id;
    fleet.dispatcher.report(fleet.now, new, id, &Report::Began { cached_tokens: 0 });
    assert!(!fleet.dispatcher.may_fall_back_on(old));
}
