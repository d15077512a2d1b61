//! Paged attention.
//!
//! A query walks its keys in blocks that are fixed by absolute position, and folds their results in order.
//! What it computes depends on its own position alone, so prefill and decode give the same bits.

mod cache;
mod heads;
mod prefetch;
mod products;
mod rope;
mod softmax;
mod spans;
mod task;
mod write;

use std::ops::Range;

use baton_model::PAGE_TOKENS;
use baton_model::program::KvLayer;

pub(crate) use self::cache::KvCache;
pub(crate) use self::heads::{HeadNorm, HeadScratch, Heads};
pub(crate) use self::rope::Angles;
use self::spans::Span;
pub(crate) use self::spans::Spans;
pub(crate) use self::task::AttentionScratch;
use self::task::Task;
pub(crate) use self::write::KvWrite;
use crate::batch::Batch;
use crate::lanes::Lanes;
use crate::rows::Writer;
use crate::scratch::Threads;

/// Changing it changes the bits of the results.
const BLOCK_KEYS: usize = 256;
const BLOCK_PAGES: usize = BLOCK_KEYS / PAGE_TOKENS;
/// The most queries that share one pass over the keys, unless a single token has more.
const SPAN_QUERIES: usize = 96;

/// One layer's attention in one step.
pub(crate) struct Attention<'a> {
    pub(crate) batch: &'a Batch,
    pub(crate) cache: &'a KvCache,
    pub(crate) layer: KvLayer,
    pub(crate) queries: Heads<'a>,
    /// The queries that score the sinks, if the layer's window has any.
    pub(crate) sink_queries: Heads<'a>,
    pub(crate) score_divisor: f32,
    pub(crate) soft_cap: Option<f32>,
    /// For each query head, the score of a key whose value is zero.
    pub(crate) null_logits: Option<&'a [f32]>,
}

impl Attention<'_> {
    /// Writes the attention of every live token to `output`. `spans` is only working space.
    pub(crate) fn run<L: Lanes>(
        &self,
        lanes: L,
        threads: &mut Threads,
        spans: &mut Spans,
        output: &Writer<'_>,
    ) {
        let spans = spans.cut(self, threads.threads());
        // A thread's neighbouring tasks have the same head, and so find its keys in the cache.
        let tasks = self.layer.kv_heads * spans.len();
        // With only a few tasks each, the next one is likely to be another thread's.
        let foreseeable = if tasks >= 4 * threads.threads() { tasks } else { 0 };
        let task = |index: usize| (&spans[index % spans.len()], index / spans.len());
        threads.run(tasks, 1, &|scratch, claim| {
            let ((span, kv_head), next) =
                (task(claim.start), (claim.end < foreseeable).then(|| task(claim.end)));
            let (scratch, head_scratch) = (&mut scratch.attention, &mut scratch.head);
            let mut task = Task { attention: self, span, kv_head, next, scratch, head_scratch };
            lanes.enter(
                #[inline(always)]
                // SAFETY: spans have rows of their own, and each has one task for each KV head.
                || unsafe { task.run(lanes, output) },
            );
        });
    }

    #[inline(always)]
    fn queries_per_kv_head(&self) -> usize {
        self.queries.count() / self.layer.kv_heads
    }

    /// Where a KV head's keys are in `pages` of a span's block that begins at position `start`.
    #[inline(always)]
    fn locate(
        &self,
        (span, kv_head): (&Span, usize),
        start: usize,
        pages: Range<usize>,
    ) -> ([*mut f32; BLOCK_PAGES], Range<usize>) {
        let (table, mut keys) = (&self.batch.pages[span.pages.clone()], [std::ptr::null_mut(); BLOCK_PAGES]);
        for page in pages.clone() {
            keys[page] = self.cache.keys(table[start / PAGE_TOKENS + page], &self.layer, kv_head);
        }
        (keys, pages)
    }
}
