//! Keeps the catalog current, and decides how long it remembers a model whose workers are gone.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::registry::AdapterRegistry;
use super::workers::Workers;
use super::{Catalog, ServedModel, Worker};
use crate::telemetry::Metrics;

/// A model with no worker stays listed, and keeps its tokenizer, for this long or for `worker-wait-seconds`,
/// whichever is longer.
const STAYS_LISTED: Duration = Duration::from_secs(60);
/// For this much longer, the model's name gives UNAVAILABLE instead of MODEL_NOT_FOUND, since the router
/// cannot tell an outage from a removal.
const STAYS_KNOWN: Duration = Duration::from_secs(600);

/// A worker whose link has ended.
struct LostWorker {
    /// The worker's revision, if it was lost without draining. Such a worker is likely to come back with the
    /// same one.
    revision: Option<String>,
    until: Instant,
}

pub(super) struct CatalogPublisher {
    catalog: watch::Sender<Catalog>,
    metrics: Arc<Metrics>,
    worker_wait: Duration,
    awaited: BTreeMap<SocketAddr, LostWorker>,
    /// The models that have no worker, each with the time at which it stops, or stopped, being listed.
    absent: BTreeMap<String, Instant>,
    /// The ready revisions of each model that has several.
    pub(super) alternatives: Vec<Vec<Arc<ServedModel>>>,
    /// When the catalog changes next if nothing happens before.
    pub(super) next_change: Option<Instant>,
}

impl CatalogPublisher {
    pub(super) fn new(catalog: watch::Sender<Catalog>, metrics: Arc<Metrics>, worker_wait: Duration) -> Self {
        Self {
            catalog,
            metrics,
            worker_wait,
            awaited: BTreeMap::new(),
            absent: BTreeMap::new(),
            alternatives: Vec::new(),
            next_change: None,
        }
    }

    pub(super) fn linked(&mut self, worker: &Worker) {
        self.awaited.remove(&worker.address);
    }

    pub(super) fn unlinked(&mut self, now: Instant, worker: &Worker) {
        let revision = (!worker.hello.draining).then(|| worker.hello.card.revision.clone());
        self.awaited.insert(worker.address, LostWorker { revision, until: now + self.worker_wait });
    }

    pub(super) fn catalog(&self) -> watch::Ref<'_, Catalog> {
        self.catalog.borrow()
    }

    /// Whether a revision has a ready worker.
    pub(super) fn is_ready(&self, revision: &str) -> bool {
        self.catalog().models().iter().any(|model| model.card.revision == revision && model.ready_workers > 0)
    }

    /// Whether this is one of several ready revisions of a model.
    pub(super) fn has_alternative(&self, revision: &str) -> bool {
        self.alternatives.iter().flatten().any(|model| model.card.revision == revision)
    }

    /// Whether a revision has no ready worker and none is expected, because another revision has taken over
    /// its name or it is no longer listed.
    pub(super) fn is_retired(&self, revision: &str) -> bool {
        let catalog = self.catalog.borrow();
        let models = catalog.models();
        let is_replaced = |model: &ServedModel| {
            let ready_namesake =
                |other: &Arc<ServedModel>| other.card.name == model.card.name && other.ready_workers > 0;
            model.ready_workers == 0 && models.iter().any(ready_namesake)
        };
        let mut own = models.iter().filter(|model| model.card.revision == revision);
        !self.awaits(revision) && own.all(|model| is_replaced(model))
    }

    pub(super) fn publish(&mut self, now: Instant, workers: &Workers, registry: &mut AdapterRegistry) {
        let mut models = ServedModel::all_of(workers.linked.values(), &self.metrics);
        let served: BTreeSet<String> = models.iter().map(|model| model.card.name.clone()).collect();
        self.awaited.retain(|_, awaited| now < awaited.until);
        self.absent.retain(|name, _| !served.contains(name));
        // An adapter that a worker's settings name stays listed while that worker switches its weights or
        // restarts.
        let linked: BTreeSet<_> = workers.linked.values().map(|worker| worker.address).collect();
        registry.retain_settings(|address, model| {
            linked.contains(&address) || self.awaited.contains_key(&address) || !served.contains(model)
        });

        let before = self.catalog.borrow().models().to_vec();
        for old in before {
            if models.iter().all(|model| model.key() != old.key()) && self.keeps_listed(now, &old, &served) {
                models.push(old.without_workers());
            }
        }
        // Absent models are forgotten only while every address is linked, since any other address may be one
        // of their workers.
        if workers.addresses.unlinked().next().is_none() {
            for (name, _) in self.absent.extract_if(.., |_, unlisted| *unlisted + STAYS_KNOWN <= now) {
                self.metrics.forget_model(&name);
            }
        }

        let awaited = self.awaited.values().map(|awaited| awaited.until);
        let absent = self.absent.values().flat_map(|&unlisted| [unlisted, unlisted + STAYS_KNOWN]);
        self.next_change = awaited.chain(absent).filter(|&at| at > now).min();

        let mut expected = workers.addresses.expected();
        expected.names.extend(self.absent.keys().cloned());
        let has_started = workers.addresses.first_round_is_over();
        let catalog = Catalog::new(models, registry.by_model.clone(), expected, has_started);
        let ready = |revisions: &[Arc<ServedModel>]| {
            revisions.iter().filter(|model| model.ready_workers > 0).cloned().collect::<Vec<_>>()
        };
        self.alternatives = catalog.by_name().map(ready).filter(|ready| ready.len() > 1).collect();
        self.catalog.send_replace(catalog);
    }

    /// Whether a revision that has no worker stays in the catalog, so that its requests wait for one.
    fn keeps_listed(&mut self, now: Instant, model: &ServedModel, served: &BTreeSet<String>) -> bool {
        if served.contains(&model.card.name) {
            return self.awaits(&model.card.revision);
        }
        model.metrics.ready_workers.set(0);
        let unlisted = now + STAYS_LISTED.max(self.worker_wait);
        now < *self.absent.entry(model.card.name.clone()).or_insert(unlisted)
    }

    fn awaits(&self, revision: &str) -> bool {
        self.awaited.values().any(|awaited| awaited.revision.as_deref() == Some(revision))
    }
}

#[cfg(test)]
mod tests;
