//! Placement's part in a worker's switch to new weights. The worker drains first, like any worker that leaves.

use std::time::Duration;

use super::Dispatcher;
use crate::WorkerId;
use crate::revision::RequestEntry;

impl Dispatcher {
    /// Records whether a worker is switching its weights. Meanwhile, requests that have no other worker wait for it
    /// however long it takes.
    pub fn set_switching(&mut self, now: Duration, id: WorkerId, is_switching: bool) {
        let Some(revision) = self.revisions.get_mut(&id.revision_id) else { return };
        let Some(worker) = revision.worker_mut(id) else { return };
        worker.details.is_switching = is_switching;
        revision.waits_from = now;
        revision.fleet_changed(now);
    }

    /// Whether any job of this router is on the worker.
    pub fn has_jobs_on(&self, id: WorkerId) -> bool {
        let worker = self.revisions.get(&id.revision_id).and_then(|revision| revision.worker(id));
        worker.is_some_and(|worker| !worker.details.jobs.is_empty())
    }

    /// Whether a request that has begun may still need this draining worker: the request has just left the worker, or
    /// it is between workers and none is ready. The time that this takes grows with the number of requests.
    pub fn may_fall_back_on(&self, id: WorkerId) -> bool {
        let Some(revision) = self.revisions.get(&id.revision_id) else { return false };
        let Some(worker) = revision.worker(id) else { return false };
        let is_between_workers =
            |entry: &&RequestEntry| entry.has_begun() && entry.job.is_none_or(|job| !job.has_begun);
        let needs_it = |entry: &RequestEntry| {
            entry.left == Some(id) || (entry.can_run_on(worker) && !revision.has_ready_worker_for(entry))
        };
        revision.entries.values().filter(is_between_workers).any(needs_it)
    }
}
