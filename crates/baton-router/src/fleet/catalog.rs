//! The models that the router has learnt from its workers.

use std::collections::BTreeSet;
use std::sync::Arc;

use baton_core::{Error, ModelCard, Reason, Result};
use baton_proto::link::Version;
use baton_text::TextModel;
use rand::seq::IndexedRandom;

use super::Worker;
use super::addresses::Upcoming;
use crate::telemetry::{Metrics, ModelMetrics};

/// One revision of a model, as its workers stood at one moment.
#[derive(Clone)]
pub(crate) struct Model {
    pub(crate) card: ModelCard,
    pub(crate) text: Arc<TextModel>,
    /// The model's context or what its workers take, whichever is smaller.
    pub(crate) context_limit: u32,
    pub(crate) page_tokens: u32,
    pub(crate) ready_workers: u32,
    /// The newest version of the link that one of its workers knows.
    pub(crate) link_version: Version,
    /// Those of its name, whatever the revision.
    pub(crate) metrics: Arc<ModelMetrics>,
    has_workers: bool,
}

impl Model {
    /// The models of these workers.
    pub(super) fn all_of<'a>(workers: impl Iterator<Item = &'a Worker>, metrics: &Metrics) -> Vec<Self> {
        let mut workers: Vec<_> = workers.collect();
        workers.sort_by_key(|worker| key(&worker.hello.card));
        let by_model = workers.chunk_by(|one, other| key(&one.hello.card) == key(&other.hello.card));
        by_model.filter_map(|workers| Self::new(workers, metrics)).collect()
    }

    pub(super) fn without_workers(&self) -> Self {
        Self { ready_workers: 0, has_workers: false, ..self.clone() }
    }

    /// Its name and revision.
    pub(super) fn key(&self) -> (&str, &str) {
        key(&self.card)
    }

    /// `workers` all serve this model.
    fn new(workers: &[&Worker], metrics: &Metrics) -> Option<Self> {
        let largest =
            workers.iter().max_by_key(|worker| (!worker.hello.draining, worker.longest_sequence))?;
        let (card, capacity) = (&largest.hello.card, largest.hello.capacity);
        // Pools that are sized from memory differ a little. With the smallest of those as the limit,
        // a request with no `max_tokens` can run on any of them.
        let holds = |worker: &Worker| worker.longest_sequence.min(card.context_length as usize);
        let peers = workers.iter().filter(|worker| worker.hello.draining == largest.hello.draining);
        let context_limit =
            peers.map(|worker| holds(worker)).filter(|tokens| 4 * tokens >= 3 * holds(largest)).min()?;
        Some(Self {
            card: card.clone(),
            text: Arc::clone(&largest.text),
            context_limit: context_limit as u32,
            page_tokens: capacity.page_tokens,
            ready_workers: workers.iter().filter(|worker| !worker.hello.draining).count() as u32,
            link_version: workers.iter().map(|worker| worker.hello.version).max()?,
            metrics: Arc::new(metrics.model(&card.name)),
            has_workers: true,
        })
    }
}

fn key(card: &ModelCard) -> (&str, &str) {
    (&card.name, &card.revision)
}

/// The models at one moment.
#[derive(Default)]
pub(crate) struct Catalog {
    /// In order of name and revision.
    models: Vec<Arc<Model>>,
    upcoming: Upcoming,
    /// Whether the router has tried every worker that it found at its start.
    has_started: bool,
}

impl Catalog {
    pub(super) fn new(mut models: Vec<Model>, upcoming: Upcoming, has_started: bool) -> Self {
        models.sort_by(|one, other| one.key().cmp(&other.key()));
        for revisions in models.chunk_by(|one, other| one.card.name == other.card.name) {
            let ready_workers = revisions.iter().map(|model| i64::from(model.ready_workers)).sum();
            revisions[0].metrics.ready_workers.set(ready_workers);
        }
        Self { models: models.into_iter().map(Arc::new).collect(), upcoming, has_started }
    }

    pub(crate) fn models(&self) -> &[Arc<Model>] {
        &self.models
    }

    pub(crate) fn has_started(&self) -> bool {
        self.has_started
    }

    /// Whether the router has started, and a worker takes new requests.
    pub(crate) fn is_ready(&self) -> bool {
        self.has_started && self.models.iter().any(|model| model.ready_workers > 0)
    }

    /// The model for a new request. During a rolling upgrade, each revision gets requests in
    /// proportion to its ready workers.
    pub(crate) fn find(&self, name: &str) -> Result<Arc<Model>> {
        let revisions = self.revisions(name)?;
        let drawn = revisions.choose_weighted(&mut rand::rng(), |model| model.ready_workers);
        Ok(Arc::clone(drawn.unwrap_or(&revisions[0])))
    }

    /// The model that a resumed request began on.
    pub(crate) fn find_revision(&self, name: &str, revision: &str) -> Result<Arc<Model>> {
        let any_name = name.is_empty() && !self.models.is_empty();
        let revisions = if any_name { &self.models } else { self.revisions(name)? };
        if let Some(model) = revisions.iter().find(|model| model.card.revision == revision) {
            return Ok(Arc::clone(model));
        }
        self.check_started()?;
        let message = format!(
            "resume is for the model revision {revision:?}, which the fleet does not serve under this name; \
             send the request again without resume"
        );
        Err(Error::new(Reason::ResumeMismatch, message))
    }

    /// At least one.
    fn revisions(&self, name: &str) -> Result<&[Arc<Model>]> {
        if self.models.is_empty() {
            return Err(Error::new(Reason::Unavailable, "no worker is ready yet; retry shortly"));
        }
        let name = if name.is_empty() { self.only_name()? } else { name };
        let mut by_name = self.models.chunk_by(|one, other| one.card.name == other.card.name);
        if let Some(revisions) = by_name.find(|revisions| revisions[0].card.name == name) {
            return Ok(revisions);
        }
        self.check_started()?;
        let served = self.served_names();
        let (reason, message) = if self.upcoming.names.contains(name) {
            (Reason::Unavailable, format!("no worker of the model {name:?} is ready; retry once one is"))
        } else if self.upcoming.any_name {
            let known = format!("the fleet serves {served:?} so far, and some workers have not answered yet");
            (Reason::Unavailable, format!("model is {name:?}; {known}; check the name, or retry shortly"))
        } else {
            (Reason::ModelNotFound, format!("model is {name:?}; the fleet serves {served:?}"))
        };
        Err(Error::new(reason, message))
    }

    /// Before that, what the catalog lacks proves nothing.
    fn check_started(&self) -> Result<()> {
        if self.has_started {
            return Ok(());
        }
        Err(Error::new(Reason::Unavailable, "the router is still finding its workers; retry shortly"))
    }

    fn only_name(&self) -> Result<&str> {
        self.check_started()?;
        match *self.served_names() {
            [name] => Ok(name),
            ref names => Err(Error::invalid(format!("model is empty; it must be one of {names:?}"))),
        }
    }

    /// The names that have workers or, if none has, all that are listed.
    fn served_names(&self) -> Vec<&str> {
        let any = self.models.iter().any(|model| model.has_workers);
        let served = self.models.iter().filter(|model| model.has_workers == any);
        served.map(|model| model.card.name.as_str()).collect::<BTreeSet<_>>().into_iter().collect()
    }
}
