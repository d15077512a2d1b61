//! Warm hand-offs: a request goes on generating while its next worker prefetches.

use std::time::Duration;

use baton_core::Load;
use baton_dispatch::{Config, Peer, Request, Ticket, WorkerId, WorkerSpec};

use crate::fleet::{Fleet, PAGE, request, sharing};

struct Draining {
    fleet: Fleet,
    old: WorkerId,
    new: WorkerId,
    ticket: Ticket,
}

/// A generation with a prompt of 6 pages and 20 tokens of output, whose worker has just begun to drain.
fn draining_to(spec: WorkerSpec) -> Draining {
    let mut fleet = Fleet::new(Config::default());
    let old = fleet.link(sharing(), &[]);
    let ticket = fleet.submit(Request { max_length: 10_000, ..request(1, 6 * PAGE) });
    fleet.run(20);
    let new = fleet.link(spec, &[]);
    fleet.drain(old, true);
    Draining { fleet, old, new, ticket }
}

#[test]
fn a_draining_worker_generates_until_the_next_has_the_pages() {
    let Draining { mut fleet, old, new, ticket } = draining_to(sharing());
    let [prefetch] = &fleet.prefetches[..] else { panic!("{:?}", fleet.prefetches) };
    assert_eq!((prefetch.worker, prefetch.ticket), (new, Some(ticket)));
    assert_eq!(prefetch.peer, Peer { worker: old, tokens: 7 * PAGE });
    let left = fleet.live[&ticket].1;
    fleet.run(15);
    assert_eq!((fleet.live[&ticket].1, fleet.cancels.len(), fleet.prefetches.len()), (left - 15, 0, 1));

    // A worker that has come meanwhile does not lure it away from its pages.
    fleet.link(sharing(), &request(1, 6 * PAGE).pages);
    fleet.set_load(new, Load { used_pages: 100, ..sharing().load });
    fleet.end_prefetch(true);
    let start = fleet.start_of(ticket).expect("a start");
    assert_eq!((start.worker, start.peer), (new, Some(Peer { worker: old, tokens: 8 * PAGE })));
    assert_eq!((fleet.cancels.len(), fleet.prefetches.len()), (1, 0));
}

#[test]
fn a_prefetch_that_fails_or_never_ends_only_delays_the_move() {
    for is_answered in [true, false] {
        let Draining { mut fleet, old, new, ticket } = draining_to(sharing());
        if is_answered {
            fleet.end_prefetch(false);
        } else {
            fleet.wait(Duration::from_secs(2));
            assert_eq!(fleet.worker_of(ticket), Some(old));
            fleet.wait(Duration::from_secs(1));
            // An answer that comes after all is ignored.
            fleet.end_prefetch(true);
        }
        assert_eq!((fleet.worker_of(ticket), fleet.starts.len(), fleet.prefetches.len()), (Some(new), 2, 0));
    }
}

#[test]
fn a_move_outlives_the_death_of_either_end() {
    let Draining { mut fleet, old, new, ticket } = draining_to(sharing());
    fleet.crash(old);
    let start = fleet.start_of(ticket).expect("a start");
    assert_eq!((start.worker, start.peer, fleet.dispatcher.counts().prefetching), (new, None, 0));

    let Draining { mut fleet, old, new, ticket } = draining_to(sharing());
    fleet.crash(new);
    fleet.run(1);
    assert_eq!((fleet.worker_of(ticket), fleet.dispatcher.counts().prefetching), (Some(old), 0));
    fleet.prefetches.clear();
    let third = fleet.link(sharing(), &[]);
    fleet.end_prefetch(true);
    assert_eq!(fleet.worker_of(ticket), Some(third));
}

#[test]
fn a_drain_that_is_undone_during_the_prefetch_moves_nothing() {
    let Draining { mut fleet, old, .. } = draining_to(sharing());
    fleet.drain(old, false);
    fleet.end_prefetch(true);
    fleet.run(30);
    assert_eq!((fleet.starts.len(), fleet.dispatcher.next_wakeup()), (1, None));
}

#[test]
fn a_prefetch_holds_its_room_until_the_request_moves_or_ends() {
    let mut one_slot = sharing();
    one_slot.capacity.slots = 1;
    let Draining { mut fleet, new, ticket, .. } = draining_to(one_slot);
    let later = fleet.submit(request(2, 50));
    assert_eq!(fleet.worker_of(later), None);
    fleet.cancel(ticket);
    assert_eq!(fleet.worker_of(later), Some(new));
}

#[test]
fn a_move_to_a_worker_that_cannot_fetch_happens_at_once() {
    let Draining { fleet, new, ticket, .. } = draining_to(WorkerSpec { shares_pages: false, ..sharing() });
    assert_eq!((fleet.worker_of(ticket), fleet.prefetches.len()), (Some(new), 0));
}
