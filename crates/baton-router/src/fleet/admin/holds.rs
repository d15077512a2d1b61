//! Keeps a worker from switching while a request that has begun on its revision may still need it.
//!
//! A worker knows only its own jobs, and a request is on no worker while it moves, or between two of its jobs. So
//! each router holds the switch of every ready worker, and lets a draining one go when it can do without it.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_dispatch::WorkerId;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::fleet::{FleetState, Order};

/// How long leases hold an idle worker, so that a caller that stops reading cannot stop an update.
const LEASE_WAIT: Duration = Duration::from_secs(10);

/// Says that a request has more jobs to come on its revision.
pub(crate) struct Lease {
    orders: mpsc::UnboundedSender<Order>,
    revision: String,
}

impl Lease {
    pub(in crate::fleet) fn new(orders: mpsc::UnboundedSender<Order>, revision: String) -> Self {
        orders.send(Order::BeginLease(revision.clone())).ok();
        Self { orders, revision }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.orders.send(Order::EndLease(std::mem::take(&mut self.revision))).ok();
    }
}

#[derive(Default)]
pub(in crate::fleet) struct Holds {
    /// The workers that drain, each with when leases cease to hold it, while nothing else does.
    draining: BTreeMap<WorkerId, Option<Instant>>,
    /// How many there are, by revision.
    leases: BTreeMap<String, usize>,
}

impl Holds {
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
            _ => _ = self.leases.remove(revision),
        }
    }

    pub(super) fn next_wakeup(&self) -> Option<Instant> {
        self.draining.values().flatten().copied().min()
    }
}

impl FleetState {
    /// Lets go of the draining workers that are no longer needed, and holds those again that have got a job.
    pub(in crate::fleet) fn review_holds(&mut self, now: Instant) {
        let Holds { draining, leases } = &mut self.admin.holds;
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
