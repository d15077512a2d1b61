//! A request as workers run it: tokens, validated once at the edge.

use std::ops::Deref;

use crate::error::require;
use crate::{
    AdapterSpec, Diffusion, Error, Filters, Generation, Media, ModelCard, ModelKind, PageHash, PageNamer,
    Pooling, Reason, Result, TokenId,
};

/// The most alternatives reported at one token.
pub const MAX_TOP_LOGPROBS: u32 = 20;

/// A priority class. Greater classes are served first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Work that nobody waits for.
    Batch,
    /// The default.
    #[default]
    Standard,
    /// Work that a person waits for.
    Interactive,
}

impl Priority {
    /// Every class, lowest first. `class as usize` is its index here.
    pub const ALL: [Self; 3] = [Self::Batch, Self::Standard, Self::Interactive];
}

/// What to compute for a prompt.
#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    /// New tokens.
    Generate(Box<Generation>),
    /// What the model predicted at each position.
    Score(Scoring),
    /// The pooled final hidden state.
    Embed(Pooling),
    /// A cross-encoder's score for the query and the document that the prompt joins.
    Rerank {
        /// The first position that has the second token type, which marks the document. If no token has that type,
        /// this is the prompt's length.
        second_segment: u32,
    },
}

/// What to report at the positions of a prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scoring {
    /// The first position to report. Positions run from 1 to the prompt's length.
    pub first_position: u32,
    /// How many of the likeliest tokens to report.
    pub top_logprobs: u32,
    /// Whether to report every logit.
    pub raw_logits: bool,
    /// If set, the job reports [processed log-probs](crate::Draw::processed_logprobs): the same bits that a
    /// generation reports when these are its only sampling settings.
    pub processed: Option<Filters>,
}

/// The fields of a [`Job`], not yet checked.
#[derive(Clone, Debug, PartialEq)]
pub struct JobSpec {
    /// The prompt's tokens.
    pub prompt: Vec<TokenId>,
    /// The images that its placeholder tokens stand for, in their order.
    pub media: Vec<Media>,
    /// The hash of the tenant and the cache salt. Jobs share pages only if they have the same root.
    pub cache_root: PageHash,
    /// The adapter to compute with, if not the base model alone.
    pub adapter: Option<AdapterSpec>,
    /// The priority class.
    pub priority: Priority,
    /// What to compute.
    pub task: Task,
}

/// A [`JobSpec`] that has been checked against its model. Code that takes a `Job` need not check it again.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    spec: JobSpec,
    /// See [`ModelCard::is_encoder`].
    is_for_encoder: bool,
}

impl Job {
    /// Checks `spec` against the model. The error names the field at fault.
    pub fn new(spec: JobSpec, card: &ModelCard) -> Result<Self> {
        let length = spec.prompt.len();
        require!(length > 0, "the prompt is empty; it needs at least one token");
        card.check_tokens("the prompt", spec.prompt.iter().copied())?;
        crate::validate::check_media(&spec.media, &spec.prompt, card)?;
        match spec.task {
            Task::Generate(_) => card.require_kind("Generate", &[ModelKind::Generator])?,
            Task::Score(_) => card.require_kind("Score", &[ModelKind::Generator])?,
            Task::Embed(_) => card.require_kind("Embed", &[ModelKind::Generator, ModelKind::Embedder])?,
            Task::Rerank { .. } => card.require_kind("Rerank", &[ModelKind::Reranker])?,
        }
        match &spec.task {
            Task::Score(_) | Task::Embed(_) if card.diffusion.is_some() => {
                return Err(Error::invalid(
                    "Score and Embed need a model that reads from left to right; this is a block-diffusion model",
                ));
            }
            Task::Generate(generation) => {
                generation.check(card)?;
                check_top_logprobs(generation.logprobs.unwrap_or(0))?;
                let limit = generation.stopping.context_limit;
                if length >= limit as usize {
                    return Err(too_long(length, limit, card, ", and one must be left for the output"));
                }
            }
            Task::Score(Scoring { first_position, top_logprobs, processed, .. }) => {
                processed.map_or(Ok(()), Filters::check)?;
                check_top_logprobs(*top_logprobs)?;
                require!(
                    *first_position as usize <= length,
                    "first_position is {first_position}; it must be at most the prompt's length, {length}"
                );
            }
            Task::Rerank { second_segment } => {
                require!(*second_segment as usize <= length, "the document starts past the prompt's end");
            }
            Task::Embed(_) => {}
        }
        if length > card.context_length as usize {
            return Err(too_long(length, card.context_length, card, ""));
        }
        Ok(Self { spec, is_for_encoder: card.is_encoder })
    }

    /// The most tokens that one sequence of this job can come to. A worker's pool must hold them.
    pub fn max_length(&self) -> usize {
        match &self.task {
            Task::Generate(generation) => generation.stopping.max_length(self.prompt.len()),
            Task::Score(_) | Task::Embed(_) | Task::Rerank { .. } => self.prompt.len(),
        }
    }

    /// The most prompt tokens that may come from the prefix cache, as the rest must be computed.
    pub fn cacheable_tokens(&self) -> usize {
        if let Some(diffusion) = self.diffusion() {
            return self.prompt.len() - self.prompt.len() % diffusion.block_length as usize;
        }
        match &self.task {
            _ if self.is_for_encoder => 0,
            Task::Generate(_) | Task::Embed(Pooling::Last) => self.prompt.len() - 1,
            Task::Score(scoring) => (scoring.first_position as usize).saturating_sub(1),
            Task::Embed(Pooling::Mean | Pooling::First) | Task::Rerank { .. } => 0,
        }
    }

    /// Whether the model is a [text encoder](ModelCard::is_encoder). The pages of such a job are never shared.
    pub fn is_for_encoder(&self) -> bool {
        self.is_for_encoder
    }

    /// The hasher for this job's pages. The adapter and the block length go into the hashes, because each changes
    /// every key and value.
    pub fn page_namer(&self) -> PageNamer {
        let mut root = self.cache_root;
        if let Some(adapter) = &self.adapter {
            root = root.with_adapter(adapter.digest);
        }
        if let Some(diffusion) = self.diffusion() {
            root = root.in_blocks(diffusion.block_length);
        }
        PageNamer::new(root, &self.media)
    }

    /// Set for a generation by block diffusion.
    pub fn diffusion(&self) -> Option<&Diffusion> {
        let Task::Generate(generation) = &self.task else { return None };
        generation.diffusion.as_ref()
    }

    /// Returns the fields, so that they can be changed and checked again.
    pub fn into_spec(self) -> JobSpec {
        self.spec
    }
}

impl Deref for Job {
    type Target = JobSpec;

    fn deref(&self) -> &JobSpec {
        &self.spec
    }
}

fn check_top_logprobs(count: u32) -> Result<()> {
    require!(count <= MAX_TOP_LOGPROBS, "top_logprobs is {count}; it must be at most {MAX_TOP_LOGPROBS}");
    Ok(())
}

fn too_long(length: usize, limit: u32, card: &ModelCard, rest: &str) -> Error {
    let holder = if limit < card.context_length {
        "a worker's KV pool or --max-model-len"
    } else {
        "the model's context"
    };
    Error::new(
        Reason::ContextTooLong,
        format!("the prompt has {length} tokens; {holder} holds {limit}{rest}"),
    )
}
