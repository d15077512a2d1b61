//! Keeps the catalog current, and decides how long it remembers a model whose workers are gone.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::registry::Registry;
use super::workers::Workers;
use super::{Catalog, Model, Worker};
use crate::telemetry::Metrics;

/// A model with no worker stays listed, and keeps its tokenizer, for this long or `worker-wait-seconds`.
const STAYS_LISTED: Duration = Duration::from_secs(60);
/// For this much longer it is unavailable rather than unknown, since an outage looks just like a removal.
const STAYS_KNOWN: Duration = Duration::from_secs(600);

/// A worker whose link has ended.
struct Awaited {
    /// Set if it was lost without draining, and so is likely to come back as it was.
    revision: Option<String>,
    until: Instant,
}

pub(super) struct Publisher {
    catalog: watch::Sender<Catalog>,
    metrics: Arc<Metrics>,
    worker_wait: Duration,
    awaited: BTreeMap<SocketAddr, Awaited>,
    /// By the name of a model that has no worker: when it stops, or stopped, being listed.
    absent: BTreeMap<String, Instant>,
    /// The ready revisions of each model that has several.
    pub(super) alternatives: Vec<Vec<Arc<Model>>>,
    /// When the catalog changes next if nothing happens before.
    pub(super) next_change: Option<Instant>,
}

impl Publisher {
    pub(super) fn new(catalog: watch::Sender<Catalog>, metrics: Arc<Metrics>, worker_wait: Duration) -> Self {
        let (awaited, absent, alternatives) = Default::default();
        Self { catalog, metrics, worker_wait, awaited, absent, alternatives, next_change: None }
    }

    pub(super) fn linked(&mut self, worker: &Worker) {
        self.awaited.remove(&worker.address);
    }

    pub(super) fn unlinked(&mut self, now: Instant, worker: &Worker) {
        let revision = (!worker.hello.draining).then(|| worker.hello.card.revision.clone());
        self.awaited.insert(worker.address, Awaited { revision, until: now + self.worker_wait });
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

    /// Whether a revision has no ready worker and none is expected: another has taken its name, or it is
    /// no longer listed.
    pub(super) fn is_retired(&self, revision: &str) -> bool {
        let catalog = self.catalog.borrow();
        let models = catalog.models();
        let is_replaced = |model: &Model| {
            let ready_namesake =
                |other: &Arc<Model>| other.card.name == model.card.name && other.ready_workers > 0;
            model.ready_workers == 0 && models.iter().any(ready_namesake)
        };
        let mut own = models.iter().filter(|model| model.card.revision == revision);
        !self.awaits(revision) && own.all(|model| is_replaced(model))
    }

    pub(super) fn publish(&mut self, now: Instant, workers: &Workers, registry: &mut Registry) {
        let mut models = Model::all_of(workers.linked.values(), &self.metrics);
        let served: BTreeSet<String> = models.iter().map(|model| model.card.name.clone()).collect();
        self.awaited.retain(|_, awaited| now < awaited.until);
        self.absent.retain(|name, _| !served.contains(name));
        // An adapter of a worker's settings stays listed while that worker switches or restarts.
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
        // Any address with no link may be a worker of a model that is absent.
        if workers.addresses.unlinked().next().is_none() {
            for (name, _) in self.absent.extract_if(.., |_, unlisted| *unlisted + STAYS_KNOWN <= now) {
                self.metrics.forget_model(&name);
            }
        }

        let awaited = self.awaited.values().map(|awaited| awaited.until);
        let absent = self.absent.values().flat_map(|&unlisted| [unlisted, unlisted + STAYS_KNOWN]);
        self.next_change = awaited.chain(absent).filter(|&at| at > now).min();

        let mut upcoming = workers.addresses.upcoming();
        upcoming.names.extend(self.absent.keys().cloned());
        let has_started = workers.addresses.first_round_is_over();
        let catalog = Catalog::new(models, registry.by_model.clone(), upcoming, has_started);
        let ready = |revisions: &[Arc<Model>]| {
            revisions.iter().filter(|model| model.ready_workers > 0).cloned().collect::<Vec<_>>()
        };
        self.alternatives = catalog.by_name().map(ready).filter(|ready| ready.len() > 1).collect();
        self.catalog.send_replace(catalog);
    }

    /// Whether a revision with no worker stays, so that its requests wait for one.
    fn keeps_listed(&mut self, now: Instant, model: &Model, served: &BTreeSet<String>) -> bool {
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
