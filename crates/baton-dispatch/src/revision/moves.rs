//! Moving a request that is still running, because its worker drains or only prefills.
//!
//! The move is *warm* where pages can travel: the new worker prefetches them while the old one goes on
//! generating, and only then is the job cancelled and started again. A prefetch that fails or never ends
//! costs only time, as the start fetches or computes whatever is missing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::RevisionState;
use super::entry::{Move, RequestEntry};
use crate::cost::Estimate;
use crate::decision::duration;
use crate::queue::Turn;
use crate::{Peer, Prefetch, WorkerId};

/// A prefetch is given up after this long, plus [`WAIT_FACTOR`] times its predicted duration.
const LEAST_WAIT: Duration = Duration::from_secs(2);
const WAIT_FACTOR: f64 = 4.0;
/// How long a request waits for room on the worker that has prefetched it, before it considers others.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(1);

/// The prefetches that moves wait for.
#[derive(Debug, Default)]
pub(crate) struct Prefetches {
    by_id: BTreeMap<u64, PendingPrefetch>,
    /// The time at which each prefetch is given up, with its id.
    deadlines: BTreeSet<(Duration, u64)>,
}

#[derive(Clone, Copy, Debug)]
struct PendingPrefetch {
    serial: u64,
    from: WorkerId,
    to: WorkerId,
    seconds: f64,
    deadline: Duration,
}

impl Prefetches {
    pub(crate) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        Some(self.deadlines.first()?.0)
    }
}

impl RevisionState {
    /// Whether a request runs on a worker that it should leave.
    pub(crate) fn should_move(&self, entry: &RequestEntry) -> bool {
        let Some(job) = entry.job.filter(|job| !job.stays) else { return false };
        let Some(worker) = &self.workers[usize::from(job.worker_number)] else { return false };
        worker.draining || (worker.hands_off && job.has_token)
    }

    /// Queues a running request if it should now leave its worker, and otherwise takes it out of the queue.
    pub(crate) fn review_move(&mut self, now: Duration, serial: u64) {
        let Some(entry) = self.entries.get(&serial) else { return };
        let Some(job) = entry.job else { return };
        // This is called again when the prefetch ends.
        if job.moving.awaited.is_some() {
            return;
        }
        if self.should_move(entry) { self.enqueue(now, serial, true) } else { self.dequeue(serial) }
    }

    /// Takes a running request out of the queue until `route.to` has copied its pages. Meanwhile the request counts
    /// in that worker's load, so that there is still room for it afterwards.
    pub(crate) fn begin_prefetch(
        &mut self,
        now: Duration,
        turn: Turn,
        route: PrefetchRoute,
        estimate: &Estimate,
        id: u64,
    ) -> Option<Prefetch> {
        let Turn { serial, priority, .. } = turn;
        let PrefetchRoute { peer, to } = route;
        self.dequeue(serial);
        let ticket = self.ticket(serial);
        let entry = self.entries.get_mut(&serial)?;
        let moving = &mut entry.job.as_mut()?.moving;
        moving.awaited = Some(id);
        moving.prefetches += 1;
        entry.search = None;
        let pages = entry.request.hashes.to_vec();
        self.worker_mut(to)?.expect(id, priority, estimate.claim);

        // Copies that share either end share its bandwidth.
        let competing =
            self.prefetches.by_id.values().filter(|other| other.from == peer.worker || other.to == to);
        let competing_seconds: f64 = competing.map(|other| other.seconds).sum();
        let seconds = estimate.copy.seconds;
        let deadline = now + LEAST_WAIT + duration(WAIT_FACTOR * (seconds + competing_seconds));
        self.prefetches
            .by_id
            .insert(id, PendingPrefetch { serial, from: peer.worker, to, seconds, deadline });
        self.prefetches.deadlines.insert((deadline, id));
        Some(Prefetch { worker: to, id, peer, pages, ticket: Some(ticket) })
    }

    /// Records that a prefetch has ended. It is ignored unless a move waits for it.
    pub(crate) fn prefetched(&mut self, now: Duration, worker: WorkerId, id: u64) {
        if self.prefetches.by_id.get(&id).is_some_and(|pending| pending.to == worker) {
            self.end_prefetch(now, id);
        }
    }

    pub(crate) fn give_up_late_prefetches(&mut self, now: Duration) {
        while let Some(&(_, id)) = self.prefetches.deadlines.first().filter(|(deadline, _)| *deadline <= now)
        {
            self.end_prefetch(now, id);
        }
    }

    pub(crate) fn give_up_prefetches_to(&mut self, now: Duration, worker: WorkerId) {
        let lost = self.prefetches.by_id.iter().filter(|(_, pending)| pending.to == worker);
        for id in lost.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end_prefetch(now, id);
        }
    }

    /// Stops waiting for a prefetch, and gives back the room that it held.
    pub(crate) fn forget_prefetch(&mut self, id: u64) {
        let Some(pending) = self.prefetches.by_id.remove(&id) else { return };
        self.prefetches.deadlines.remove(&(pending.deadline, id));
        if let Some(worker) = self.worker_mut(pending.to) {
            worker.no_longer_expect(id);
        }
        self.plan_soon();
    }

    fn end_prefetch(&mut self, now: Duration, id: u64) {
        let Some(&PendingPrefetch { serial, to, .. }) = self.prefetches.by_id.get(&id) else { return };
        self.forget_prefetch(id);
        if let Some(job) = self.entries.get_mut(&serial).and_then(|entry| entry.job.as_mut()) {
            job.moving = Move {
                awaited: None,
                prefetched_to: Some(to),
                bound_until: now + WAIT_FOR_ROOM,
                ..job.moving
            };
        }
        self.review_move(now, serial);
    }
}

/// The two ends of a prefetch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PrefetchRoute {
    pub(crate) peer: Peer,
    pub(crate) to: WorkerId,
}
