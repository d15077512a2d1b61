//! Brings late workers up to date. A worker that starts after an update loads the old checkpoint from its
//! settings, and any router that sees this switches it to the new one.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use baton_dispatch::WorkerId;
use baton_proto::link::{Checkpoint, Hello, Version};
use tokio::time::Instant;

use super::Admin;
use crate::fleet::{FleetState, Worker};

/// A late worker is asked once on each link, and at most this many times in a row, since the switch may be
/// what crashes it.
const MAX_ATTEMPTS: usize = 3;

/// The latest update of a model that any of its workers has reported.
#[derive(Default)]
pub(super) struct LatestUpdate {
    checkpoint: Checkpoint,
    /// The revisions that the switched workers started with.
    origins: BTreeSet<String>,
    /// Whether this router has run the update to its end.
    is_complete: bool,
    /// The links on which each late worker has been asked.
    attempts: BTreeMap<SocketAddr, Vec<WorkerId>>,
}

impl LatestUpdate {
    /// Whether a worker has missed the update and should be switched. A worker that was already there during
    /// a failed update is left alone, for the operator to decide.
    fn is_late(&self, worker: &Worker) -> bool {
        let Hello { version, card, first_revision, started_at, .. } = &worker.hello;
        *version >= Version::ADAPTERS
            && card.revision != self.checkpoint.revision
            && self.origins.contains(first_revision)
            && (self.is_complete || *started_at > self.checkpoint.stamp)
    }

    /// Whether the update still says what the model should be. It does not once the updated workers are gone
    /// and a new worker has been configured with yet another checkpoint.
    fn still_holds(&self, workers: &[(WorkerId, &Worker)]) -> bool {
        let agrees =
            |worker: &Worker| worker.hello.card.revision == self.checkpoint.revision || self.is_late(worker);
        workers.iter().any(|(_, worker)| worker.switched_at() == self.checkpoint.stamp)
            || workers.iter().all(|(_, worker)| agrees(worker))
    }

    /// Returns whether to ask this worker to switch now, and counts the attempt if so.
    fn attempt(&mut self, id: WorkerId, worker: &Worker) -> bool {
        let attempts = self.attempts.entry(worker.address).or_default();
        let may_try = attempts.len() < MAX_ATTEMPTS && !attempts.contains(&id);
        attempts.extend(may_try.then_some(id));
        may_try
    }
}

impl Admin {
    /// The checkpoint of the model's latest update.
    pub(super) fn latest_checkpoint(&self, model: &str) -> Option<&Checkpoint> {
        Some(&self.latest_updates.get(model)?.checkpoint)
    }

    pub(super) fn mark_update_complete(&mut self, model: &str) {
        if let Some(latest) = self.latest_updates.get_mut(model) {
            latest.is_complete = true;
        }
    }

    /// Notes what a worker's hello says of its latest switch.
    pub(in crate::fleet) fn note_switch(&mut self, hello: &Hello) {
        let Some(checkpoint) = &hello.switched_to else { return };
        let latest = self.latest_updates.entry(hello.card.name.clone()).or_default();
        latest.origins.insert(hello.first_revision.clone());
        if checkpoint.stamp > latest.checkpoint.stamp {
            let origins = std::mem::take(&mut latest.origins);
            *latest = LatestUpdate { checkpoint: checkpoint.clone(), origins, ..LatestUpdate::default() };
        }
    }

    pub(super) fn forget_attempts(&mut self, model: &str, address: SocketAddr) {
        if let Some(latest) = self.latest_updates.get_mut(model) {
            latest.attempts.remove(&address);
        }
    }
}

impl FleetState {
    pub(super) fn catch_up_late_workers(&mut self, now: Instant) {
        let Admin { latest_updates, updates, switches, .. } = &mut self.admin;
        let mut late = Vec::new();
        latest_updates.retain(|model, latest| {
            // A running update switches every worker of its model itself.
            if updates.iter().any(|update| update.model == *model) {
                return true;
            }
            let workers: Vec<_> = self.workers.of_model(model).collect();
            if !latest.still_holds(&workers) {
                return false;
            }
            for (id, worker) in workers {
                if latest.is_late(worker) && !switches.contains_key(&worker.address) && latest.attempt(id, worker) {
                    tracing::info!(%model, "switching the late worker at {} to {}", worker.address, latest.checkpoint.source);
                    late.push((id, latest.checkpoint.clone()));
                }
            }
            true
        });
        for (id, checkpoint) in late {
            self.begin_switch(now, id, checkpoint);
        }
    }
}
