//! Paged attention.
//!
//! Keys are cut into blocks at fixed absolute positions. A query computes a softmax for each block, and *folds*
//! those together in order of position. The arithmetic thus depends only on the query's own position. Prefill and
//! decode give the same bits, even when several threads share the blocks of one sequence.

mod block;
mod cache;
mod heads;
mod latent;
mod partials;
mod prefetch;

mod rope;
mod schedule;
mod softmax;
mod task;
#[cfg(test)]
mod tests;
mod write;

use std::ops::Range;

use baton_model::PAGE_TOKENS;
use baton_model::program::KvLayer;

pub(crate) use self::cache::KvCache;
pub(crate) use self::heads::{HeadNorm, HeadScratch, Heads};
pub(crate) use self::latent::LatentWrite;
use self::partials::Partials;
pub(crate) use self::rope::Angles;
use self::schedule::{Keys, Schedule, TokenRun};
use self::task::AttentionJob;
pub(crate) use self::task::AttentionScratch;
pub(crate) use self::write::KvWrite;
use crate::batch::Batch;
use crate::kernels::Threads;
use crate::kernels::rows::{Rows, Writer};
use crate::lanes::Lanes;

/// The keys in a block. Changing this number changes the bits of the results.
const BLOCK_KEYS: usize = 256;
const BLOCK_PAGES: usize = BLOCK_KEYS / PAGE_TOKENS;
/// The most query rows in one task, unless the heads of a single token are more than this.
const TASK_QUERIES: usize = 96;

/// One layer's attention in one step.
pub(crate) struct Attention<'a> {
    pub(crate) batch: &'a Batch,
    pub(crate) cache: &'a KvCache,
    pub(crate) layer: KvLayer,
    pub(crate) queries: Heads<'a>,
    /// The queries that score the attention sinks, if the layer's window has any.
    pub(crate) sink_queries: Heads<'a>,
    /// Set in latent attention: the part of each head's query that scores the rotated key.
    pub(crate) rotated_queries: Option<Rows<'a>>,
    pub(crate) score_divisor: f32,
    pub(crate) soft_cap: Option<f32>,
    /// For each query head, the score of a key whose value is zero.
    pub(crate) null_logits: Option<&'a [f32]>,
}

/// The working space that a rank's threads share. It keeps its memory from one layer to the next.
#[derive(Default)]
pub(crate) struct AttentionSpace {
    schedule: Schedule,
    partials: Partials,
}

impl Attention<'_> {
    /// Writes the attention of every live token to `output`.
    pub(crate) fn run<L: Lanes>(
        &self,
        lanes: L,
        threads: &mut Threads,
        space: &mut AttentionSpace,
        output: &Writer<'_>,
    ) {
        let AttentionSpace { schedule, partials } = space;
        schedule.cut(self, threads.threads());
        let partials = partials.share(schedule.partial_rows, self.layer.head_size);
        let job = AttentionJob { attention: self, schedule, partials, output };
        threads.run(schedule.tasks.len(), 1, &|scratch, claim| {
            lanes.enter(
                #[inline(always)]
                // SAFETY: the pool gives each task to one thread.
                || unsafe { job.run_task(lanes, claim.start, scratch) },
            );
        });
        threads.run(schedule.splits.len(), schedule.fold_grain(), &|scratch, claim| {
            lanes.enter(
                #[inline(always)]
                || {
                    for split in &schedule.splits[claim] {
                        // SAFETY: all tasks are done, and the pool gives each split to one thread.
                        unsafe { job.fold_split(lanes, split, &mut scratch.attention) };
                    }
                },
            );
        });
    }

    #[inline(always)]
    fn queries_per_kv_head(&self) -> usize {
        self.queries.count() / self.layer.kv_heads
    }

    /// The positions among `keys` that the token at `position` of `token_run` sees. Neither end of the range
    /// decreases as `position` increases.
    #[inline(always)]
    fn visible(&self, token_run: &TokenRun, keys: Keys, position: usize) -> Range<usize> {
        let sinks = self.layer.window.map_or(0, |window| window.sinks);
        let window_length = self.layer.window.map_or(usize::MAX, |window| window.size);
        let end = (position + 1).next_multiple_of(token_run.mask_block).max(token_run.bidirectional_end);
        match keys {
            Keys::Sinks => 0..sinks.min(end),
            Keys::Recent => (position + 1).saturating_sub(window_length).max(sinks).min(end)..end,
        }
    }
}

/// The number of elements in a query or a key. It exceeds the size of a value only in latent attention.
#[inline(always)]
fn key_size(layer: &KvLayer) -> usize {
    layer.head_size + layer.rotated_size.unwrap_or(0)
}

/// The part of `keys` that falls in the block which begins at position `start`, as offsets into that block.
#[inline(always)]
fn within(keys: &Range<usize>, start: usize) -> Range<usize> {
    keys.start.saturating_sub(start).min(BLOCK_KEYS)..keys.end.saturating_sub(start).min(BLOCK_KEYS)
}

#[inline(always)]
fn pages_of(keys: &Range<usize>) -> Range<usize> {
    keys.start / PAGE_TOKENS..keys.end.div_ceil(PAGE_TOKENS)
}
