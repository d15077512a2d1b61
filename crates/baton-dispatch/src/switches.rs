//! What placement has to do with a worker that switches its weights. It drains first, like any worker that leaves.

use std::time::Duration;

use crate::entry::Entry;
use crate::{Dispatcher, WorkerId};

impl Dispatcher {
    /// While a worker switches, requests that have no other wait for it however long it takes.
    pub fn set_switching(&mut self, now: Duration, id: WorkerId, is_switching: bool) {
        let Some(pool) = self.pools.get_mut(&id.pool) else { return };
        let Some(worker) = pool.worker_mut(id) else { return };
        worker.books.is_switching = is_switching;
        pool.waits_from = now;
        pool.fleet_changed(now);
    }

    /// Whether any job of this router is on the worker.
    pub fn has_jobs_on(&self, id: WorkerId) -> bool {
        let worker = self.pools.get(&id.pool).and_then(|pool| pool.worker(id));
        worker.is_some_and(|worker| !worker.books.jobs.is_empty())
    }

    /// Whether a request that has begun may yet have to go to this draining worker: it has just left it, or it is
    /// between workers and none is ready. The time that this takes grows with the requests.
    pub fn may_fall_back_on(&self, id: WorkerId) -> bool {
        let Some(pool) = self.pools.get(&id.pool) else { return false };
        let Some(worker) = pool.worker(id) else { return false };
        let is_between_workers =
            |entry: &&Entry| entry.has_begun() && entry.run.is_none_or(|run| !run.has_begun);
        let needs_it = |entry: &Entry| {
            entry.left == Some(id) || (entry.can_run_on(worker) && !pool.has_ready_worker_for(entry))
        };
        pool.entries.values().filter(is_between_workers).any(needs_it)
    }
}
