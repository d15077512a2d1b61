use std::time::Duration;

use baton_core::Priority::Standard;
use baton_core::{Reason, Report};
use baton_dispatch::{Config, LinkEnd, Request, Ticket, WorkerId, WorkerSpec};

use crate::fleet::{Fleet, STEP, busy, request, spec, token};

/// A fleet of one worker, on which one generation has had a token.
fn streaming(config: Config) -> (Fleet, WorkerId, Ticket) {
    let (mut fleet, [worker]) = Fleet::of(config);
    let ticket = fleet.submit(Request { max_length: 10_000, ..request(1, 100) });
    fleet.run(1);
    (fleet, worker, ticket)
}

#[test]
fn a_hand_off_goes_ahead_of_new_work_and_is_never_shed() {
    let (mut fleet, [first]) = Fleet::of(Config { max_queued_requests: 2, ..Config::default() });
    let ticket = fleet.submit(Request { tenant: "served".into(), ..request(1, 1000) });
    fleet.run(1);
    let second = fleet.link(WorkerSpec { load: busy(Standard, 5.0), ..spec() }, &[]);
    for own in 2..4 {
        fleet.submit(request(own, 1000));
    }
    fleet.crash(first);
    assert!(fleet.try_submit(request(4, 1000)).is_err());
    fleet.set_load(second, spec().load);
    assert_eq!((fleet.starts[1].ticket, fleet.starts[1].worker), (ticket, second));
    assert!(fleet.failures.is_empty());
}

#[test]
fn a_hand_off_prefers_the_same_fingerprint_and_settles_for_another() {
    let (mut fleet, first, ticket) = streaming(Config::default());
    let unlike = fleet.link(WorkerSpec { fingerprint: "g".into(), ..spec() }, &request(1, 100).pages);
    let alike = fleet.link(spec(), &[]);
    fleet.crash(first);
    assert_eq!(fleet.worker_of(ticket), Some(alike));
    fleet.run(1);
    fleet.crash(alike);
    assert_eq!(fleet.worker_of(ticket), Some(unlike));
}

#[test]
fn a_hand_off_waits_a_bounded_time_for_its_revision() {
    for (wait, comes_in_time) in [(29, true), (30, false)] {
        let (mut fleet, worker, ticket) = streaming(Config::default());
        fleet.link(WorkerSpec { revision: "newer".into(), ..spec() }, &[]);
        fleet.crash(worker);
        fleet.wait(Duration::from_secs(wait));
        let back = fleet.link(spec(), &[]);
        assert_eq!(fleet.worker_of(ticket) == Some(back), comes_in_time);
        assert_eq!(
            fleet.failures.first().map(|(_, error)| error.reason),
            (!comes_in_time).then_some(Reason::Unavailable)
        );
    }
}

#[test]
fn the_wait_for_a_busy_worker_is_not_bounded() {
    let (mut fleet, worker, _) = streaming(Config::default());
    fleet.crash(worker);
    fleet.link(WorkerSpec { load: busy(Standard, 5.0), ..spec() }, &[]);
    fleet.wait(Duration::from_secs(60));
    assert!(fleet.failures.is_empty());
}

#[test]
fn two_crashes_with_no_token_between_fail_the_request() {
    let (mut fleet, mut worker, ticket) = streaming(Config::default());
    for _ in 0..3 {
        fleet.crash(worker);
        worker = fleet.link(spec(), &[]);
        fleet.run(1);
    }
    fleet.crash(worker);
    assert!(fleet.failures.is_empty());
    worker = fleet.link(spec(), &[]);
    fleet.dispatcher.report(fleet.now, worker, fleet.start_of(ticket).unwrap().id, &Report::Accepted);
    fleet.crash(worker);
    let spared = fleet.link(spec(), &[]);
    fleet.wait(Duration::from_secs(3));
    assert_eq!((fleet.failures[0].0, fleet.failures[0].1.reason), (ticket, Reason::Internal));
    assert_ne!(fleet.worker_of(ticket), Some(spared));
}

#[test]
fn a_stream_is_not_blamed_for_workers_that_died_together() {
    for workers in 2..=4 {
        let (mut fleet, _, ticket) = streaming(Config::default());
        for _ in 1..workers {
            fleet.link(spec(), &[]);
        }
        // The router sees the links end one by one, and each time tries a worker that is dead too.
        for _ in 0..workers {
            fleet.crash(fleet.worker_of(ticket).unwrap());
        }
        let restarted = fleet.link(spec(), &[]);
        fleet.wait(Duration::from_secs(4));
        assert_eq!(
            (fleet.failures.len(), fleet.worker_of(ticket)),
            (0, Some(restarted)),
            "{workers} workers"
        );
    }
}

#[test]
fn cuts_are_no_deaths_and_only_five_in_a_row_end_a_request() {
    for end in [LinkEnd::Closed, LinkEnd::GivenUp] {
        for cuts in [4, 5] {
            let (mut fleet, _) = Fleet::of::<2>(Config::default());
            let ticket = fleet.submit(request(1, 1000));
            // Each comes back only after the request has lost the other too.
            let mut away = None;
            for _ in 0..cuts {
                let cut = fleet.unlink(fleet.worker_of(ticket).unwrap(), end);
                fleet.wait(Duration::from_secs(1));
                if let Some(spec) = away.replace(cut) {
                    fleet.link_again(spec, &[]);
                }
            }
            fleet.run(100);
            let reasons: Vec<_> = fleet.failures.iter().map(|(_, error)| error.reason).collect();
            assert_eq!(reasons, [Reason::Unavailable][..cuts - 4], "{end:?}");
            assert_eq!(fleet.completed.len(), 5 - cuts, "{end:?}");
        }
    }
}

#[test]
fn only_the_request_that_kills_workers_is_blamed_whoever_is_beside_it() {
    for killer in 0..4 {
        let (mut fleet, [mut worker]) = Fleet::of(Config::default());
        let tickets: Vec<_> = (0..4).map(|own| fleet.submit(request(own, 20))).collect();
        let mut deaths = 0;
        while !fleet.live.is_empty() {
            fleet.wait(STEP);
            if fleet.unanswered().iter().any(|start| start.ticket == tickets[killer]) {
                deaths += 1;
                fleet.crash(worker);
                worker = fleet.link(spec(), &[]);
            } else {
                fleet.step(worker);
            }
        }
        let failures: Vec<_> = fleet.failures.iter().map(|(ticket, error)| (*ticket, error.reason)).collect();
        assert_eq!(
            (failures, fleet.completed.len(), deaths),
            (vec![(tickets[killer], Reason::Internal)], 3, 3)
        );
    }
}

#[test]
fn a_request_goes_only_to_a_worker_that_knows_its_link_version() {
    let mut fleet = Fleet::new(Config::default());
    let needing = |link_version| Request { link_version, ..request(1, 100) };
    let old = fleet.link(WorkerSpec { link_version: 1, ..spec() }, &needing(1).pages);
    fleet.submit(needing(2));
    fleet.wait(Duration::from_secs(30));
    assert!(fleet.starts.is_empty() && fleet.failures[0].1.message.ends_with("upgrade the workers"));
    let new = fleet.link(WorkerSpec { link_version: 2, ..spec() }, &[]);
    let placed = [1, 2].map(|version| fleet.submit(needing(version))).map(|ticket| fleet.worker_of(ticket));
    assert_eq!(placed, [Some(old), Some(new)]);
}

#[test]
fn a_stream_that_nobody_takes_over_goes_back_to_a_draining_worker_and_new_work_does_not() {
    let mut fleet = Fleet::new(Config::default());
    let first = fleet.link(WorkerSpec { accepts_while_draining: true, ..spec() }, &[]);
    let ticket = fleet.submit(Request { max_length: 10_000, ..request(1, 100) });
    fleet.run(1);
    let second = fleet.link(spec(), &[]);
    fleet.drain(first, true);
    // The second has begun to drain as well by the time that the start reaches it.
    let moved = fleet.start_of(ticket).cloned().unwrap();
    fleet.refuse(&moved);
    fleet.drain(second, true);
    let new = fleet.submit(request(2, 100));
    fleet.run(400);
    assert_eq!((moved.worker, fleet.worker_of(ticket), fleet.worker_of(new)), (second, Some(first), None));
    assert_eq!(fleet.failures.iter().map(|(ticket, _)| *ticket).collect::<Vec<_>>(), [new]);
    let ready = fleet.link(spec(), &[]);
    assert_eq!(fleet.worker_of(ticket), Some(ready));
}

#[test]
fn a_stream_that_a_ready_worker_has_no_memory_for_goes_back_to_its_draining_worker_and_stays() {
    let mut fleet = Fleet::new(Config::default());
    let old = fleet.link(WorkerSpec { accepts_while_draining: true, ..spec() }, &[]);
    let ticket = fleet.submit(Request { max_length: 200, ..request(1, 100) });
    fleet.run(1);
    let new = fleet.link(spec(), &[]);
    fleet.drain(old, true);
    let moved = fleet.start_of(ticket).cloned().unwrap();
    fleet.refuse_with_room(&moved);
    fleet.run(100);
    assert_eq!(fleet.starts.iter().map(|start| start.worker).collect::<Vec<_>>(), [old, new, old]);
    assert_eq!(fleet.completed.len(), 1);
}

#[test]
fn nothing_waits_for_a_retired_revision_and_what_runs_goes_on() {
    let (mut fleet, worker, running) = streaming(Config::default());
    fleet.drain(worker, true);
    let waiting = fleet.submit(request(2, 100));
    fleet.dispatcher.mark_retired(fleet.now, |_| true);
    fleet.poll();
    assert_eq!(fleet.failures.len(), 1);
    fleet.crash(worker);
    assert_eq!(fleet.failures.iter().map(|(ticket, _)| *ticket).collect::<Vec<_>>(), [waiting, running]);
    assert_eq!(fleet.failures[0].1.reason, Reason::RevisionNotFound);
    assert!(fleet.failures[1].1.message.contains("without resume"));
}

#[test]
fn a_draining_worker_keeps_a_job_until_another_can_take_it() {
    let (mut fleet, old, ticket) = streaming(Config::default());
    let old_id = fleet.starts[0].id;
    fleet.drain(old, true);
    fleet.run(400);
    assert!(fleet.cancels.is_empty() && fleet.failures.is_empty());
    let new = fleet.link(spec(), &[]);
    assert_eq!((fleet.cancels.as_slice(), fleet.worker_of(ticket)), ([(old, old_id)].as_slice(), Some(new)));
    assert_eq!(fleet.dispatcher.report(fleet.now, old, old_id, &token()), None);
}

#[test]
fn undoing_a_drain_leaves_its_jobs_in_place() {
    let (mut fleet, worker, _) = streaming(Config::default());
    fleet.drain(worker, true);
    fleet.drain(worker, false);
    fleet.link(spec(), &[]);
    assert_eq!((fleet.starts.len(), fleet.dispatcher.counts().queued), (1, [0; 3]));
}

#[test]
fn the_exit_of_a_draining_worker_is_no_crash() {
    let (mut fleet, mut worker, ticket) = streaming(Config::default());
    for _ in 0..3 {
        fleet.drain(worker, true);
        fleet.crash(worker);
        worker = fleet.link(spec(), &[]);
    }
    assert_eq!(fleet.worker_of(ticket), Some(worker));
}

#[test]
fn a_request_that_silences_two_workers_is_blamed_only_if_both_took_it_and_neither_links_again() {
    for (second_accepts, first_returns) in [(true, false), (true, true), (false, false)] {
        let (mut fleet, first, ticket) = streaming(Config::default());
        let second = fleet.link(spec(), &[]);
        let away = fleet.unlink(first, LinkEnd::GivenUp);
        if second_accepts {
            fleet.dispatcher.report(fleet.now, second, fleet.start_of(ticket).unwrap().id, &Report::Accepted);
        }
        fleet.unlink(second, LinkEnd::GivenUp);
        fleet.link(spec(), &[]);
        fleet.wait(Duration::from_secs(2));
        if first_returns {
            fleet.link_again(away, &[]);
        }
        fleet.wait(Duration::from_secs(2));
        let reasons: Vec<_> = fleet.failures.iter().map(|(_, error)| error.reason).collect();
        let expected =
            if second_accepts && !first_returns { (vec![Reason::Internal], 2) } else { (vec![], 3) };
        assert_eq!((reasons, fleet.starts.len()), expected);
    }
}
