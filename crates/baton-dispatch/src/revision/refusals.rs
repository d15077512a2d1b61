//! Backing off from a worker that refuses a request although its load shows room, as when it lacks the host memory
//! for that request. The requests behind the refused one go on.

use std::time::Duration;

use baton_core::Load;

use super::{REPLAN_INTERVAL, RevisionState};
use crate::WorkerId;
use crate::worker::Worker;

/// The pause before a worker is asked again doubles from [`REPLAN_INTERVAL`] to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The refusals that a request has had since a worker last accepted it.
#[derive(Debug, Default)]
pub(crate) struct Refusals {
    backoffs: Vec<Backoff>,
    /// Whether any came from a worker that was not draining.
    pub(crate) by_ready_worker: bool,
}

#[derive(Debug)]
struct Backoff {
    worker: WorkerId,
    pause: Duration,
    until: Duration,
}

impl Refusals {
    /// Whether the request may be sent to this worker now.
    pub(crate) fn allow(&self, now: Duration, worker: &Worker) -> bool {
        let backoff = self.backoffs.iter().find(|backoff| backoff.worker == worker.id);
        backoff.is_none_or(|backoff| now >= backoff.until.max(worker.details.retries_at))
    }

    fn add(&mut self, now: Duration, worker: &Worker) {
        let last = self.backoffs.extract_if(.., |backoff| backoff.worker == worker.id).next();
        let pause = last.map_or(REPLAN_INTERVAL, |last| LONGEST_PAUSE.min(2 * last.pause));
        self.backoffs.push(Backoff { worker: worker.id, pause, until: now + pause });
        self.by_ready_worker |= !worker.draining;
    }
}

impl RevisionState {
    /// Handles the refusals in a worker's update, whose load is `load`. If the load shows that the worker was full,
    /// the request needs no pause.
    pub(crate) fn back_off(&mut self, now: Duration, id: WorkerId, load: &Load) {
        let worker = self.workers.get_mut(usize::from(id.number)).and_then(Option::as_mut);
        let Some(worker) = worker.filter(|worker| worker.id == id) else { return };
        for refused in std::mem::take(&mut worker.details.refused) {
            if load.has_room(refused.priority)
                && let Some(entry) = self.entries.get_mut(&refused.serial)
            {
                entry.refusals.add(now, worker);
                worker.details.retries_at = now + REPLAN_INTERVAL;
            }
        }
    }
}
