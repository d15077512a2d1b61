//! What the engine keeps of a sequence wherever it is: its tokens, and what is wanted of them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use baton_core::{
    Draw, Job, PageHash, PageNamer, Pooling, Priority, Rules, Scoring, SequenceId, Task, TokenId,
};

use crate::JobKey;
use crate::adapters::Adapter;
use crate::denoising::Denoising;
use crate::drafts::Guesses;
use crate::images::PromptImages;

/// The host memory of one token of a sequence: its id, and its part of its page's name.
pub const BYTES_PER_TOKEN: usize = 5;

/// One choice of a generation, or a prompt to score or embed.
pub(crate) struct Sequence {
    pub(crate) id: SequenceId,
    pub(crate) job: JobKey,
    pub(crate) priority: Priority,
    pub(crate) adapter: Option<Adapter>,
    pub(crate) prompt_tokens: usize,
    /// The positions that it may copy from another choice of its job, which end inside a page. 0 if that is not worth a wait.
    pub(crate) common_tokens: usize,
    /// How many of its loads from the lower tiers have lacked a page since it was last preempted.
    pub(crate) failed_loads: u32,
    pub(crate) text: Tokens,
    pub(crate) layout: Layout,
    pub(crate) work: Work,
}

/// What the rows of a sequence need to know of its prompt, beside the tokens.
#[derive(Clone)]
pub(crate) enum Layout {
    Text,
    /// It is a text encoder's input, and so one span. See [`Task::Rerank`] for the second segment.
    Whole {
        length: usize,
        second_segment: usize,
    },
    Images(Arc<PromptImages>),
}

impl Layout {
    pub(crate) fn images(&self) -> Option<&PromptImages> {
        let Self::Images(images) = self else { return None };
        Some(images)
    }

    /// The spans that attend both ways and have a token at `position` or after it, in order.
    pub(crate) fn spans_from(&self, position: usize) -> impl Iterator<Item = Range<usize>> {
        let (whole, tiles) = match self {
            &Self::Whole { length, .. } if position < length => (Some(0..length), &[][..]),
            Self::Images(images) if images.family.attends_both_ways() => (None, images.tiles_from(position)),
            _ => (None, &[][..]),
        };
        tiles.iter().map(|tile| tile.span.positions()).chain(whole)
    }

    /// The one of those spans that a row would cut if it stopped before `end`.
    pub(crate) fn span_across(&self, end: usize) -> Option<Range<usize>> {
        self.spans_from(end).next().filter(|span| span.start < end)
    }

    /// The tokens of the longest of those spans, if there is one.
    pub(crate) fn longest_span_from(&self, position: usize) -> Option<usize> {
        self.spans_from(position).map(|span| span.len()).max()
    }
}

/// Tokens, with the names of their whole pages. Clones share them until one is extended.
#[derive(Clone)]
pub(crate) struct Tokens {
    pub(crate) tokens: Arc<Vec<TokenId>>,
    pub(crate) names: Arc<Vec<PageHash>>,
    /// `None` for a text encoder's input. Its pages are scratch, and without names they never enter a cache.
    namer: Option<PageNamer>,
    page_tokens: usize,
}

impl Tokens {
    pub(crate) fn new(job: &Job, page_tokens: usize) -> Self {
        let namer = (!job.is_for_encoder()).then(|| job.page_namer());
        let mut text = Self { tokens: Arc::default(), names: Arc::default(), namer, page_tokens };
        text.extend(&job.prompt);
        text
    }

    pub(crate) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(crate) fn extend(&mut self, tokens: &[TokenId]) {
        if tokens.is_empty() {
            return;
        }
        Arc::make_mut(&mut self.tokens).extend_from_slice(tokens);
        let unnamed = &self.tokens[self.names.len() * self.page_tokens..];
        if let Some(namer) = self.namer.as_ref().filter(|_| unnamed.len() >= self.page_tokens) {
            namer.extend(Arc::make_mut(&mut self.names), unnamed, self.page_tokens);
        }
    }
}

pub(crate) enum Work {
    Generate(Choice),
    Denoise(Denoising),
    Score {
        /// Its `first_position` moves on as positions are reported.
        scoring: Scoring,
        /// See [`Engine::add_scoring`](crate::Engine::add_scoring).
        draws: BTreeMap<usize, Draw>,
    },
    Embed(Pooled),
}

/// The hidden states of an input that is embedded or reranked.
pub(crate) struct Pooled {
    /// The positions whose states are still to be added.
    pub(crate) left: Range<usize>,
    /// How many positions are pooled in all.
    pub(crate) count: usize,
    pub(crate) sum: Vec<f64>,
}

pub(crate) struct Choice {
    pub(crate) index: u32,
    pub(crate) seed: u64,
    pub(crate) rules: Box<dyn Rules>,
    pub(crate) max_length: usize,
    pub(crate) guesses: Guesses,
}

impl Work {
    /// The work of a job that does not generate.
    pub(crate) fn of_prompt(job: &Job, draws: BTreeMap<usize, Draw>) -> Option<Self> {
        let length = job.prompt.len();
        match job.task {
            Task::Generate(_) => None,
            Task::Score(scoring) => {
                let scoring = Scoring { first_position: scoring.first_position.max(1), ..scoring };
                Some(Self::Score { scoring, draws })
            }
            Task::Embed(Pooling::Last) => Some(Self::pooling(length - 1..length)),
            Task::Embed(Pooling::Mean) => Some(Self::pooling(0..length)),
            Task::Embed(Pooling::First) | Task::Rerank { .. } => Some(Self::pooling(0..1)),
        }
    }

    fn pooling(positions: Range<usize>) -> Self {
        Self::Embed(Pooled { count: positions.len(), left: positions, sum: Vec::new() })
    }
}

impl Sequence {
    /// The rules of a choice that draws its tokens in order. Only those can have a grammar.
    pub(crate) fn rules(&self) -> Option<&dyn Rules> {
        let Work::Generate(choice) = &self.work else { return None };
        Some(choice.rules.as_ref())
    }

    pub(crate) fn rules_mut(&mut self) -> Option<&mut (dyn Rules + 'static)> {
        let Work::Generate(choice) = &mut self.work else { return None };
        Some(choice.rules.as_mut())
    }

    /// The host memory that it takes while it runs.
    pub(crate) fn running_bytes(&self) -> usize {
        let rules = match &self.work {
            Work::Generate(choice) => &choice.rules,
            Work::Denoise(choice) => &choice.rules,
            Work::Score { .. } | Work::Embed(_) => return 0,
        };
        self.prompt_copy_bytes() + rules.running_bytes()
    }

    /// Each choice but the first is charged the copy of the prompt that it makes with its first token.
    pub(crate) fn prompt_copy_bytes(&self) -> usize {
        match self.work {
            Work::Generate(Choice { index: 1.., .. }) | Work::Denoise(Denoising { index: 1.., .. }) => {
                self.prompt_tokens * BYTES_PER_TOKEN
            }
            _ => 0,
        }
    }

    pub(crate) fn has_output(&self) -> bool {
        self.first_wanted() >= self.prompt_tokens
    }

    /// The first position whose result is still wanted. Only those before it may come from the cache.
    pub(crate) fn first_wanted(&self) -> usize {
        match &self.work {
            Work::Generate(_) => self.text.len() - 1,
            Work::Denoise(choice) => choice.block().start,
            Work::Score { scoring, .. } => scoring.first_position as usize - 1,
            Work::Embed(pooled) => pooled.left.start,
        }
    }

    /// The positions that must be computed for its next result.
    pub(crate) fn extent(&self) -> usize {
        if let Work::Denoise(choice) = &self.work { choice.block().end } else { self.text.len() }
    }

    /// The most tokens that it can come to.
    pub(crate) fn max_length(&self) -> usize {
        match &self.work {
            Work::Generate(choice) => choice.max_length,
            Work::Denoise(choice) => choice.max_length,
            Work::Score { .. } | Work::Embed(_) => self.text.len(),
        }
    }

    /// Where the positions end that it may copy from another choice, if they end inside a page.
    pub(crate) fn tail_end(&self) -> Option<usize> {
        Some(self.common_tokens).filter(|end| !end.is_multiple_of(self.text.page_tokens))
    }

    /// The hash of the whole page that ends at `position`, which is also that of a snapshot there.
    pub(crate) fn hash_at(&self, position: usize) -> PageHash {
        self.text.names[position / self.text.page_tokens - 1]
    }

    /// The names of the pages that it could take from the cache.
    pub(crate) fn cacheable(&self) -> &[PageHash] {
        self.text.names.get(..self.first_wanted() / self.text.page_tokens).unwrap_or_default()
    }
}
