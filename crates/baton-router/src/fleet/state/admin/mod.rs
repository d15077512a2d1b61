//! Changes to what the workers serve: adapters, and new weights. Each change spans many link events.

mod adapters;
mod catch_up;
mod holds;
mod source_check;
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
use catch_up::LatestUpdate;
use holds::SwitchHolds;
use switch::Switch;
pub(in crate::fleet) use update::UpdateEvent;
use update::{ProgressSender, WeightsUpdate};

pub(in crate::fleet) enum AdminOrder {
    AddAdapter(AddAdapterRequest, oneshot::Sender<Result<AddAdapterResponse>>),
    RemoveAdapter(String, oneshot::Sender<Result<()>>),
    UpdateWeights(UpdateWeightsRequest, ProgressSender),
}

/// The changes that are under way.
#[derive(Default)]
pub(super) struct Admin {
    additions: Vec<Addition>,
    registrations: Vec<Registration>,
    /// At most one for each model.
    updates: Vec<WeightsUpdate>,
    /// The switches that this router has asked for, in an update or for a late worker.
    switches: BTreeMap<SocketAddr, Switch>,
    /// The latest update of each model, by the model's name.
    latest_updates: BTreeMap<String, LatestUpdate>,
    /// Set when the workers should be checked for any that has missed an update.
    pub(super) needs_review: bool,
    pub(super) holds: SwitchHolds,
}

impl Admin {
    pub(super) fn next_wakeup(&self) -> Option<Instant> {
        let given_up = self.switches.values().filter_map(|switch| switch.given_up_at);
        given_up.chain(self.holds.next_wakeup()).min()
    }

    fn is_idle(&self) -> bool {
        self.additions.is_empty()
            && self.registrations.is_empty()
            && self.updates.is_empty()
            && self.switches.is_empty()
            && !self.needs_review
    }
}

impl FleetState {
    /// Starts an admin call that arrived at `unix_micros`.
    pub(super) fn begin_admin(&mut self, now: Instant, order: AdminOrder, unix_micros: u64) {
        match order {
            AdminOrder::AddAdapter(request, reply) => self.begin_addition(request, reply, unix_micros),
            AdminOrder::RemoveAdapter(name, reply) => self.remove_adapter(now, &name, reply, unix_micros),
            AdminOrder::UpdateWeights(request, progress) => self.begin_update(request, progress, unix_micros),
        }
    }

    /// Whether no change to adapters or weights is under way.
    pub(in crate::fleet) fn is_admin_idle(&self) -> bool {
        self.admin.is_idle()
    }

    /// Advances each change as far as the workers' answers allow.
    pub(super) fn advance_admin(&mut self, now: Instant) {
        if self.is_admin_idle() {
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
