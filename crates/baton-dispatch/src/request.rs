//! What the dispatcher knows of a request.

use std::sync::Arc;
use std::time::Duration;

use baton_core::{Job, MediaSpan, PageHash, Priority, Task};

use crate::AdapterNeed;

/// A request's size and terms, without its tokens.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Only workers with this model revision serve it.
    pub revision: String,
    /// Whether any other revision would do as well. See [`Dispatcher::spill`](crate::Dispatcher::spill).
    pub may_spill: bool,
    /// The request's adapter. Only workers with adapter slots serve a request that has one.
    pub adapter: Option<AdapterNeed>,
    /// Whose share and quota it counts against.
    pub tenant: String,
    /// Its priority class.
    pub priority: Priority,
    /// The hash of each whole page of the prompt, by which workers fetch it. An encoder's job has none, as
    /// no worker keeps its pages.
    pub hashes: Arc<[PageHash]>,
    /// The [`PageHash::short`] of each of `hashes`, which is what the prefix index uses.
    pub pages: Arc<[u64]>,
    /// The span of each tile of its images, in order. A worker encodes those that its prefix hit does not cover.
    pub tiles: Arc<[MediaSpan]>,
    /// The prompt's length.
    pub prompt_tokens: u32,
    /// The prompt tokens that an earlier job of the same call has already counted against the tenant's rate.
    pub paid_tokens: u32,
    /// See [`Job::cacheable_tokens`].
    pub cacheable_tokens: u32,
    /// The choices that run and share the prompt; 1 for any job but a generation.
    pub sequences: u32,
    /// The output tokens that those choices start from, summed.
    pub resumed_tokens: u32,
    /// Whether it continues earlier work: a stream of an earlier call, or a call that has several jobs.
    pub is_continuation: bool,
    /// Only workers that know this version of the link serve it.
    pub link_version: u32,
    /// See [`Job::max_length`]. Only workers whose pool holds this many tokens serve it.
    pub max_length: u32,
    /// When the caller gives up, on the dispatcher's clock.
    pub deadline: Option<Duration>,
    /// The fingerprint of the worker that made the resumed tokens, or empty.
    pub fingerprint: String,
    /// Whether its starts are to list their candidates.
    pub explain: bool,
}

impl Request {
    /// Describes `job` for workers with this revision and page size. It hashes the whole prompt, so do not call it on
    /// the task that owns the dispatcher.
    pub fn new(job: &Job, revision: &str, page_tokens: u32) -> Self {
        let mut sequences = 1;
        let mut resumed_tokens = 0;
        if let Task::Generate(generation) = &job.task {
            sequences = generation.running_choices().count() as u32;
            resumed_tokens = generation.running_choices().map(|(_, given)| given.len() as u32).sum();
        }
        let mut hashes = Vec::new();
        if !job.is_for_encoder() {
            job.page_namer().extend(&mut hashes, &job.prompt, page_tokens as usize);
        }
        Self {
            revision: revision.to_owned(),
            adapter: job.adapter.as_ref().map(|spec| AdapterNeed { digest: spec.digest, bytes: spec.bytes }),
            priority: job.priority,
            pages: hashes.iter().map(|page| page.short()).collect(),
            hashes: hashes.into(),
            tiles: job.media.iter().flat_map(|media| &media.spans).copied().collect(),
            prompt_tokens: job.prompt.len() as u32,
            cacheable_tokens: job.cacheable_tokens() as u32,
            sequences,
            resumed_tokens,
            is_continuation: resumed_tokens > 0,
            max_length: job.max_length() as u32,
            ..Self::default()
        }
    }

    /// Its prompt and resumed tokens, which count against the queue's bound.
    pub(crate) fn tokens(&self) -> u64 {
        u64::from(self.prompt_tokens) + u64::from(self.resumed_tokens)
    }

    /// The tokens that count against the tenant's rate.
    pub(crate) fn billed_tokens(&self) -> u64 {
        self.tokens().saturating_sub(self.paid_tokens.into())
    }
}
