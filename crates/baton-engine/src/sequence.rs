//! The part of a sequence that lasts while it waits or runs: its tokens, and the work to do on them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use baton_core::{Draw, Job, PageHash, Pooling, Priority, Rules, Scoring, SequenceId, Task};

use crate::JobKey;
use crate::adapters::Adapter;
use crate::denoising::Denoising;
use crate::images::PromptImages;
use crate::lookup::LookupDrafts;
use crate::tokens::Tokens;

/// The host memory of one token of a sequence: its id, and its share of its page's hash.
pub const BYTES_PER_TOKEN: usize = 5;

/// One choice of a generation, or a prompt to score or embed.
pub(crate) struct Sequence {
    pub(crate) id: SequenceId,
    pub(crate) job: JobKey,
    pub(crate) priority: Priority,
    pub(crate) adapter: Option<Adapter>,
    pub(crate) prompt_tokens: usize,
    /// The number of prompt tokens that the sequence may copy from another choice of its job, including a partial
    /// last page. 0 if copying is not worthwhile.
    pub(crate) common_tokens: usize,
    /// How many of its loads from the lower tiers have lacked a page since it was last preempted.
    pub(crate) failed_loads: u32,
    pub(crate) text: Tokens,
    pub(crate) layout: PromptLayout,
    pub(crate) work: Work,
}

/// What the rows of a sequence need to know of its prompt, beside the tokens.
#[derive(Clone)]
pub(crate) enum PromptLayout {
    Text,
    /// A text encoder's input, all of which attends both ways. See [`Task::Rerank`] for the second segment.
    Whole {
        length: usize,
        second_segment: usize,
    },
    Images(Arc<PromptImages>),
}

impl PromptLayout {
    pub(crate) fn images(&self) -> Option<&PromptImages> {
        let Self::Images(images) = self else { return None };
        Some(images)
    }

    /// The ranges of positions that attend both ways and reach `position` or beyond, in order.
    pub(crate) fn bidirectional_from(&self, position: usize) -> impl Iterator<Item = Range<usize>> {
        let (whole, tiles) = match self {
            &Self::Whole { length, .. } if position < length => (Some(0..length), &[][..]),
            Self::Images(images) if images.family.attends_both_ways() => (None, images.tiles_from(position)),
            _ => (None, &[][..]),
        };
        tiles.iter().map(|tile| tile.span.positions()).chain(whole)
    }

    /// The bidirectional range that a row would cut in two by ending at `end`, if there is one.
    pub(crate) fn bidirectional_across(&self, end: usize) -> Option<Range<usize>> {
        self.bidirectional_from(end).next().filter(|range| range.start < end)
    }

    /// The length of the longest of [`Self::bidirectional_from`], if there is any.
    pub(crate) fn longest_bidirectional_from(&self, position: usize) -> Option<usize> {
        self.bidirectional_from(position).map(|range| range.len()).max()
    }
}

/// What is to be computed for a sequence, and how far that has come.
pub(crate) enum Work {
    Generate(Choice),
    Denoise(Denoising),
    Score {
        /// Its `first_position` moves on as positions are reported.
        scoring: Scoring,
        /// See [`Engine::add_scoring`](crate::Engine::add_scoring).
        draws: BTreeMap<usize, Draw>,
    },
    Embed(PooledSum),
}

/// The running sum of the hidden states of an input that is embedded or reranked.
pub(crate) struct PooledSum {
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
    pub(crate) lookups: LookupDrafts,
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
        Self::Embed(PooledSum { count: positions.len(), left: positions, sum: Vec::new() })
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

    /// The bytes of the sequence's own copy of the prompt. A job's choices share the prompt until they add their first
    /// token, and each choice but the first is charged for a copy.
    pub(crate) fn prompt_copy_bytes(&self) -> usize {
        match self.work {
            Work::Generate(Choice { index: 1.., .. }) | Work::Denoise(Denoising { index: 1.., .. }) => {
                self.prompt_tokens * BYTES_PER_TOKEN
            }
            _ => 0,
        }
    }

    pub(crate) fn wants_raw_logits(&self) -> bool {
        matches!(self.work, Work::Score { scoring, .. } if scoring.raw_logits)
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

    /// How many positions must be computed before the sequence has its next result.
    pub(crate) fn needed_positions(&self) -> usize {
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

    /// The end of the prompt tokens that the sequence may copy from another choice, if that lies inside a page.
    pub(crate) fn tail_end(&self) -> Option<usize> {
        Some(self.common_tokens).filter(|end| !end.is_multiple_of(self.text.page_tokens))
    }

    /// The hash of the whole page that ends at `position`, which is also that of a snapshot there.
    pub(crate) fn hash_at(&self, position: usize) -> PageHash {
        self.text.hashes[position / self.text.page_tokens - 1]
    }

    /// The hashes of the pages that the sequence could take from the cache.
    pub(crate) fn cacheable(&self) -> &[PageHash] {
        self.text.hashes.get(..self.first_wanted() / self.text.page_tokens).unwrap_or_default()
    }
}
