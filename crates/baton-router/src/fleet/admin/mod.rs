//! Changes to what the workers serve: adapters, and new weights. Each goes on over many link events.

mod adapters;
mod catch_up;
mod holds;
mod reading;
mod switch;
mod update;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use baton_core::Result;
use baton_proto::v1::{AddAdapterRequest, AddAdapterResponse, UpdateWeightsRequest};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::FleetState;
use adapters::{Addition, Registration};
use catch_up::Target;
use holds::Holds;
pub(crate) use holds::Lease;
use switch::Switch;
pub(super) use update::UpdateEvent;
use update::{ProgressSender, Update};

pub(super) enum AdminOrder {
    AddAdapter(AddAdapterRequest, oneshot::Sender<Result<AddAdapterResponse>>),
    RemoveAdapter(String, oneshot::Sender<Result<()>>),
    UpdateWeights(UpdateWeightsRequest, ProgressSender),
}

/// What is under way.
#[derive(Default)]
pub(super) struct Admin {
    additions: Vec<Addition>,
    registrations: Vec<Registration>,
    /// One at most for each model.
    updates: Vec<Update>,
    /// Those that this router has asked for, for an update or a late worker.
    switches: BTreeMap<SocketAddr, Switch>,
    /// By the name of the model.
    targets: BTreeMap<String, Target>,
    /// Set when a worker may have become late.
    pub(super) needs_review: bool,
    pub(super) holds: Holds,
}

impl Admin {
    pub(super) fn next_wakeup(&self) -> Option<Instant> {
        let given_up = self.switches.values().filter_map(|switch| switch.given_up_at);
        given_up.chain(self.holds.next_wakeup()).min()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.additions.is_empty()
            && self.registrations.is_empty()
            && self.updates.is_empty()
            && self.switches.is_empty()
            && !self.needs_review
    }
}

impl FleetState {
    /// `unix_micros` is when the call came.
    pub(super) fn begin_admin(&mut self, now: Instant, order: AdminOrder, unix_micros: u64) {
        match order {
            AdminOrder::AddAdapter(request, reply) => self.begin_addition(request, reply, unix_micros),
            AdminOrder::RemoveAdapter(name, reply) => self.remove_adapter(now, &name, reply, unix_micros),
            AdminOrder::UpdateWeights(request, progress) => self.begin_update(request, progress, unix_micros),
        }
    }

    /// Takes each change as far as what the workers have said allows.
    pub(super) fn advance_admin(&mut self, now: Instant) {
        if self.admin.is_idle() {
            return;
        }
        self.advance_additions(now);
        self.finish_registrations();
        self.advance_switches(now);
        self.advance_updates(now);
        if std::mem::take(&mut self.admin.needs_review) {
            self.catch_up_late_workers(now);
        }
    }
}
