//! Moving a request that is still running, because its worker drains or only prefills.
//!
//! The move is *warm* where pages can travel: the new worker prefetches them while the old one goes on
//! generating, and only then is the job cancelled and started again. A prefetch that fails or never ends
//! costs only time, as the start fetches or computes whatever is missing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::cost::Estimate;
use crate::decision::duration;
use crate::entry::Entry;
use crate::pool::Pool;
use crate::queue::Turn;
use crate::{Peer, Prefetch, WorkerId};

/// A prefetch is given up after this long, plus [`PATIENCE`] times what it should take.
const LEAST_WAIT: Duration = Duration::from_secs(2);
const PATIENCE: f64 = 4.0;
/// How long a request waits for room on the worker that has prefetched it, before it considers others.
const LOYALTY: Duration = Duration::from_secs(1);
/// After this many prefetches for one move, it goes ahead without another.
const MOST_PREFETCHES: u32 = 3;

/// How far the move of a running job has come.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Move {
    /// The id of the prefetch that it waits for. It is not in the queue meanwhile.
    pub(crate) awaited: Option<u64>,
    prefetches: u32,
    /// Where the latest prefetch went, once that has ended.
    prefetched_to: Option<WorkerId>,
    /// Until then it goes to no other worker.
    loyal_until: Duration,
}

impl Move {
    /// The one worker that it may go to now, if there is one.
    pub(crate) fn bound_to(&self, now: Duration) -> Option<WorkerId> {
        self.prefetched_to.filter(|_| now < self.loyal_until)
    }

    pub(crate) fn wants_prefetch_to(&self, worker: WorkerId) -> bool {
        self.prefetched_to != Some(worker) && self.prefetches < MOST_PREFETCHES
    }
}

/// The prefetches that moves wait for.
#[derive(Debug, Default)]
pub(crate) struct Prefetches {
    by_id: BTreeMap<u64, Pending>,
    /// When each is given up, with its id.
    deadlines: BTreeSet<(Duration, u64)>,
}

#[derive(Clone, Copy, Debug)]
struct Pending {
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

impl Pool {
    /// Whether a request runs on a worker that it should leave.
    pub(crate) fn should_move(&self, entry: &Entry) -> bool {
        let Some(run) = entry.run.filter(|run| !run.stays) else { return false };
        let Some(worker) = &self.workers[usize::from(run.slot)] else { return false };
        worker.draining || (worker.hands_off && run.has_token)
    }

    /// Queues a running request to move, or takes it out of the queue, as its worker's state now asks.
    pub(crate) fn review_move(&mut self, now: Duration, serial: u64) {
        let Some(entry) = self.entries.get(&serial) else { return };
        let Some(run) = entry.run else { return };
        // The end of its prefetch brings it here again.
        if run.moving.awaited.is_some() {
            return;
        }
        if self.should_move(entry) { self.enqueue(now, serial, true) } else { self.dequeue(serial) }
    }

    /// Takes a running request out of the queue until `to` has copied its pages. It counts in the load of `to`
    /// meanwhile, so that its room is still there afterwards.
    pub(crate) fn begin_prefetch(
        &mut self,
        now: Duration,
        turn: Turn,
        route: Route,
        estimate: &Estimate,
        id: u64,
    ) -> Option<Prefetch> {
        let (Turn { serial, priority, .. }, Route { peer, to }) = (turn, route);
        self.dequeue(serial);
        let ticket = self.ticket(serial);
        let entry = self.entries.get_mut(&serial)?;
        let moving = &mut entry.run.as_mut()?.moving;
        moving.awaited = Some(id);
        moving.prefetches += 1;
        entry.search = None;
        let pages = entry.request.hashes.to_vec();
        self.worker_mut(to)?.expect(id, priority, estimate.claim);

        // Copies that share either end share its bandwidth.
        let rivals =
            self.prefetches.by_id.values().filter(|other| other.from == peer.worker || other.to == to);
        let seconds = estimate.copy.seconds;
        let deadline = now
            + LEAST_WAIT
            + duration(PATIENCE * (seconds + rivals.map(|other| other.seconds).sum::<f64>()));
        self.prefetches.by_id.insert(id, Pending { serial, from: peer.worker, to, seconds, deadline });
        self.prefetches.deadlines.insert((deadline, id));
        Some(Prefetch { worker: to, id, peer, pages, ticket: Some(ticket) })
    }

    /// Takes a worker's word that a prefetch has ended. One that no move waits for is ignored.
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
        let Some(&Pending { serial, to, .. }) = self.prefetches.by_id.get(&id) else { return };
        self.forget_prefetch(id);
        if let Some(run) = self.entries.get_mut(&serial).and_then(|entry| entry.run.as_mut()) {
            run.moving =
                Move { awaited: None, prefetched_to: Some(to), loyal_until: now + LOYALTY, ..run.moving };
        }
        self.review_move(now, serial);
    }
}

/// The two ends of a prefetch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) peer: Peer,
    pub(crate) to: WorkerId,
}
