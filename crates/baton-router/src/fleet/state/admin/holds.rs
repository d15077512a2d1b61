//! Keeps a worker from switching its weights while a request that has begun on its revision may still need
//! it.
//!
//! A worker knows only its own jobs, and a request is on no worker during a hand-off or between two of its
//! jobs. So each router puts a hold on every ready worker, and releases a draining worker once it can do
//! without it.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_dispatch::WorkerId;
use tokio::time::Instant;

use crate::fleet::FleetState;

/// The longest that leases hold an idle worker, so that a caller that stops reading cannot block an update.
const LEASE_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(in crate::fleet) struct SwitchHolds {
    /// The draining workers. For one that only leases hold, the value is when that hold expires.
    draining: BTreeMap<WorkerId, Option<Instant>>,
    /// The number of live leases on each revision.
    leases: BTreeMap<String, usize>,
}

impl SwitchHolds {
    pub(in crate::fleet) fn set_draining(&mut self, id: WorkerId, draining: bool) {
        if draining {
            self.draining.insert(id, None)
        } else {
            self.draining.remove(&id)
        };
    }

    pub(in crate::fleet) fn begin_lease(&mut self, revision: String) {
        *self.leases.entry(revision).or_default() += 1;
    }

    pub(in crate::fleet) fn end_lease(&mut self, revision: &str) {
        match self.leases.get_mut(revision) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                self.leases.remove(revision);
            }
        }
    }

    pub(super) fn next_wakeup(&self) -> Option<Instant> {
        self.draining.values().flatten().copied().min()
    }
}

impl FleetState {
    /// Releases the draining workers that are no longer needed, and holds again those that have been given a
    /// job.
    pub(in crate::fleet) fn review_holds(&mut self, now: Instant) {
        let SwitchHolds { draining, leases } = &mut self.admin.holds;
        for (&id, leased_until) in draining {
            let Some(worker) = self.workers.linked.get_mut(&id) else { continue };
            let is_held = worker.is_switch_held();
            let is_needed =
                self.dispatcher.has_jobs_on(id) || (is_held && self.dispatcher.may_fall_back_on(id));
            let revision = &worker.hello.card.revision;
            let is_leased = is_held && leases.contains_key(revision) && !self.publisher.is_ready(revision);
            let until = leased_until.unwrap_or(now + LEASE_WAIT);
            *leased_until = (is_leased && !is_needed && now < until).then_some(until);
            worker.hold_switch(is_needed || leased_until.is_some());
        }
    }
}
