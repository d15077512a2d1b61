//! What serves a request: one revision of a base model, with or without an adapter.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use baton_core::{AdapterDigest, AdapterSpec, ModelCard};
use baton_media::ImagePreprocessor;
use baton_proto::link::Version;
use baton_text::TextModel;

use super::Worker;
use crate::telemetry::{Metrics, ModelLabels, ModelMetrics};

/// Separates the base model's revision from the adapter's digest.
const REVISION_SEPARATOR: char = '+';

/// One revision of a model, with a snapshot of what its workers offer.
#[derive(Clone)]
pub(crate) struct ServedModel {
    /// The card of the base model.
    pub(crate) card: ModelCard,
    pub(crate) adapter: Option<NamedAdapter>,
    pub(crate) text: Arc<TextModel>,
    /// Set if the model takes images.
    pub(crate) image_preprocessor: Option<ImagePreprocessor>,
    /// The model's context length or the longest sequence that its workers hold, whichever is smaller.
    pub(crate) context_limit: u32,
    pub(crate) page_tokens: u32,
    /// The most tokens that the ready workers together compute in one step.
    pub(crate) step_tokens: usize,
    /// For an adapter, this counts only the workers that have adapter slots.
    pub(crate) ready_workers: u32,
    /// The newest link version among the model's workers.
    pub(crate) link_version: Version,
    /// The series of the base model's name, which all its revisions and adapters share.
    pub(crate) metrics: Arc<ModelMetrics>,
    pub(super) has_workers: bool,
    /// Whether any worker has adapter slots. `ready_adapter_workers` counts the ready ones among those.
    pub(super) takes_adapters: bool,
    pub(super) ready_adapter_workers: u32,
    pub(super) preference: Preference,
    /// Updated in place while the model has several revisions. It changes too often to publish a new catalog
    /// each time.
    is_full: Arc<AtomicBool>,
}

/// An adapter, with the name that callers use for it.
#[derive(Clone, Debug)]
pub(crate) struct NamedAdapter {
    pub(crate) name: String,
    pub(crate) spec: AdapterSpec,
}

/// Orders the revisions of a model: unpinned requests get the greatest. It follows from the workers' hellos
/// alone, so all routers agree on it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Preference {
    /// The timestamp of the latest update to this revision, or 0.
    switched_at: u64,
    /// When the revision's first worker started. Workers of earlier releases do not say, and count as the
    /// oldest.
    started_at: u64,
    ready_workers: u32,
}

impl ServedModel {
    /// What callers put in `model`.
    pub(crate) fn name(&self) -> &str {
        self.adapter.as_ref().map_or(&self.card.name, |adapter| &adapter.name)
    }

    /// What callers see and pin: `BASE`, or `BASE+DIGEST` for an adapter.
    pub(crate) fn revision(&self) -> String {
        match &self.adapter {
            Some(adapter) => format!("{}{REVISION_SEPARATOR}{}", self.card.revision, adapter.spec.digest),
            None => self.card.revision.clone(),
        }
    }

    pub(crate) fn labels(&self) -> ModelLabels {
        ModelLabels {
            base_model: self.card.name.clone(),
            adapter: self.adapter.as_ref().map(|adapter| adapter.name.clone()),
            revision: self.revision(),
        }
    }

    /// The most tokens of one input of Embed or Rerank.
    pub(crate) fn input_limit(&self) -> u32 {
        let own_limit = self.card.embedding.as_ref().map_or(u32::MAX, |card| card.max_tokens);
        own_limit.min(self.context_limit)
    }

    /// One entry for each revision of each base model that these workers serve.
    pub(super) fn all_of<'a>(workers: impl Iterator<Item = &'a Worker>, metrics: &Metrics) -> Vec<Self> {
        let mut workers: Vec<_> = workers.collect();
        workers.sort_by_key(|worker| key(&worker.hello.card));
        let by_model = workers.chunk_by(|one, other| key(&one.hello.card) == key(&other.hello.card));
        by_model.filter_map(|workers| Self::new(workers, metrics)).collect()
    }

    pub(super) fn without_workers(&self) -> Self {
        Self { ready_workers: 0, ready_adapter_workers: 0, has_workers: false, ..self.clone() }
    }

    pub(super) fn with_adapter(&self, adapter: NamedAdapter) -> Self {
        Self { adapter: Some(adapter), ready_workers: self.ready_adapter_workers, ..self.clone() }
    }

    /// The base model's name and revision.
    pub(super) fn key(&self) -> (&str, &str) {
        key(&self.card)
    }

    /// Whether unpinned requests should go to another revision, if that has room.
    pub(super) fn is_full(&self) -> bool {
        self.is_full.load(Ordering::Relaxed)
    }

    pub(super) fn set_full(&self, is_full: bool) {
        self.is_full.store(is_full, Ordering::Relaxed);
    }

    /// Summarizes `workers`, which all serve the same revision.
    fn new(workers: &[&Worker], metrics: &Metrics) -> Option<Self> {
        let largest =
            workers.iter().max_by_key(|worker| (!worker.hello.draining, worker.longest_sequence))?;
        let card = &largest.hello.card;
        let capacity = largest.hello.capacity;
        // KV pools that are sized from free memory differ a little between workers. The limit is the smallest
        // pool with at least three quarters of the largest, so a request with no `max_tokens` can run on any
        // of those workers.
        let holds = |worker: &Worker| worker.longest_sequence.min(card.context_length as usize);
        let peers = workers.iter().filter(|worker| worker.hello.draining == largest.hello.draining);
        let context_limit =
            peers.map(|worker| holds(worker)).filter(|tokens| 4 * tokens >= 3 * holds(largest)).min()?;
        let ready = workers.iter().filter(|worker| !worker.hello.draining);
        let ready_workers = ready.clone().count() as u32;
        let preference = Preference {
            switched_at: workers.iter().map(|worker| worker.switched_at()).max()?,
            started_at: workers.iter().map(|worker| worker.hello.started_at).min()?,
            ready_workers,
        };
        Some(Self {
            card: card.clone(),
            adapter: None,
            text: Arc::clone(&largest.text),
            image_preprocessor: largest.image_preprocessor.clone(),
            context_limit: context_limit as u32,
            page_tokens: capacity.page_tokens,
            step_tokens: ready.clone().map(|worker| worker.hello.capacity.step_tokens as usize).sum(),
            ready_workers,
            link_version: workers.iter().map(|worker| worker.hello.version).max()?,
            metrics: Arc::new(metrics.model(&card.name)),
            has_workers: true,
            takes_adapters: workers.iter().any(|worker| worker.takes_adapters()),
            ready_adapter_workers: ready.filter(|worker| worker.takes_adapters()).count() as u32,
            preference,
            is_full: Arc::default(),
        })
    }
}

fn key(card: &ModelCard) -> (&str, &str) {
    (&card.name, &card.revision)
}

/// The parts of a [`ServedModel::revision`].
#[derive(Clone, Copy)]
pub(super) struct Revision<'a> {
    pub(super) base: &'a str,
    pub(super) adapter: Option<AdapterDigest>,
}

impl<'a> Revision<'a> {
    /// Text that does not end in a valid digest is taken whole as the base revision, which then matches
    /// nothing.
    pub(super) fn parse(text: &'a str) -> Self {
        let parts = text.split_once(REVISION_SEPARATOR);
        let with_adapter =
            parts.and_then(|(base, digest)| Some(Self { base, adapter: Some(digest.parse().ok()?) }));
        with_adapter.unwrap_or(Self { base: text, adapter: None })
    }
}
