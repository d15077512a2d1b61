//! A worker that starts after an update has the checkpoint of its settings. Any router that sees it switches it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use baton_dispatch::WorkerId;
use baton_proto::link::{Checkpoint, Hello, Version};
use tokio::time::Instant;

use super::Admin;
use crate::fleet::{FleetState, Worker};

/// A worker is asked once on each link, and no more than this often in a row, as the switch may be what kills it.
const MOST_ATTEMPTS: usize = 3;

/// The latest update of a model that any of its workers has shown.
#[derive(Default)]
pub(super) struct Target {
    checkpoint: Checkpoint,
    /// The revisions that the switched workers started with.
    origins: BTreeSet<String>,
    /// Whether this router has taken the update to its end.
    is_complete: bool,
    /// The links on which each late worker has been asked.
    attempts: BTreeMap<SocketAddr, Vec<WorkerId>>,
}

impl Target {
    /// A worker that was there before an update which did not end well stays as it is, for the operator to decide.
    fn is_late(&self, worker: &Worker) -> bool {
        let Hello { version, card, first_revision, started_at, .. } = &worker.hello;
        *version >= Version::ADAPTERS
            && card.revision != self.checkpoint.revision
            && self.origins.contains(first_revision)
            && (self.is_complete || *started_at > self.checkpoint.stamp)
    }

    /// Not so once the workers that took the update are gone, and one has been given another checkpoint.
    fn still_holds(&self, workers: &[(WorkerId, &Worker)]) -> bool {
        let agrees =
            |worker: &Worker| worker.hello.card.revision == self.checkpoint.revision || self.is_late(worker);
        workers.iter().any(|(_, worker)| worker.switched_at() == self.checkpoint.stamp)
            || workers.iter().all(|(_, worker)| agrees(worker))
    }

    /// Whether to ask this worker now.
    fn attempt(&mut self, id: WorkerId, worker: &Worker) -> bool {
        let attempts = self.attempts.entry(worker.address).or_default();
        let may_try = attempts.len() < MOST_ATTEMPTS && !attempts.contains(&id);
        attempts.extend(may_try.then_some(id));
        may_try
    }
}

impl Admin {
    /// The checkpoint of the model's latest update.
    pub(super) fn target(&self, model: &str) -> Option<&Checkpoint> {
        Some(&self.targets.get(model)?.checkpoint)
    }

    pub(super) fn complete_target(&mut self, model: &str) {
        if let Some(target) = self.targets.get_mut(model) {
            target.is_complete = true;
        }
    }

    /// Takes what a worker's hello says of its latest switch.
    pub(in crate::fleet) fn note_switch(&mut self, hello: &Hello) {
        let Some(checkpoint) = &hello.switched_to else { return };
        let target = self.targets.entry(hello.card.name.clone()).or_default();
        target.origins.insert(hello.first_revision.clone());
        if checkpoint.stamp > target.checkpoint.stamp {
            let origins = std::mem::take(&mut target.origins);
            *target = Target { checkpoint: checkpoint.clone(), origins, ..Target::default() };
        }
    }

    pub(super) fn forget_attempts(&mut self, model: &str, address: SocketAddr) {
        if let Some(target) = self.targets.get_mut(model) {
            target.attempts.remove(&address);
        }
    }
}

impl FleetState {
    pub(super) fn catch_up_late_workers(&mut self, now: Instant) {
        let Admin { targets, updates, switches, .. } = &mut self.admin;
        let mut late = Vec::new();
        targets.retain(|model, target| {
            // An update moves every worker that it finds.
            if updates.iter().any(|update| update.model == *model) {
                return true;
            }
            let workers: Vec<_> = self.workers.of_model(model).collect();
            if !target.still_holds(&workers) {
                return false;
            }
            for (id, worker) in workers {
                if target.is_late(worker) && !switches.contains_key(&worker.address) && target.attempt(id, worker) {
                    tracing::info!(%model, "switching the late worker at {} to {}", worker.address, target.checkpoint.source);
                    late.push((id, target.checkpoint.clone()));
                }
            }
            true
        });
        for (id, checkpoint) in late {
            self.begin_switch(now, id, checkpoint);
        }
    }
}
