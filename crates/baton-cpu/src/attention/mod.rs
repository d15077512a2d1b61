//! Paged attention.
//!
//! A query walks its keys in blocks that are fixed by absolute position, with a running softmax. What
//! it computes depends on its own position alone, so prefill and decode give the same bits.

mod cache;
mod prefetch;
mod products;
mod rope;
mod softmax;
mod task;

use std::ops::Range;

use baton_model::{PAGE_TOKENS, Shape};

pub(crate) use self::cache::KvCache;
pub(crate) use self::rope::fill_angles;
pub(crate) use self::task::AttentionScratch;
use self::task::Task;
use crate::batch::{Batch, Span};
use crate::lanes::Lanes;
use crate::matmul::Inputs;
use crate::memory::Parts;
use crate::norm::{ROW_GRAIN, norm_in_place};
use crate::scratch::Threads;

/// Changing it changes the bits of the results.
const BLOCK_KEYS: usize = 256;
const BLOCK_PAGES: usize = BLOCK_KEYS / PAGE_TOKENS;
/// The most queries that share one pass over the keys, unless a single token has more.
pub(crate) const SPAN_QUERIES: usize = 96;

/// The length of a token's queries, keys and values together.
pub(crate) fn qkv_width(shape: &Shape) -> usize {
    (shape.heads + 2 * shape.kv_heads) * shape.head_size
}

/// One layer's attention in one step.
#[derive(Clone, Copy)]
pub(crate) struct Attention<'a> {
    pub(crate) shape: &'a Shape,
    pub(crate) batch: &'a Batch,
    pub(crate) cache: &'a KvCache,
    pub(crate) layer: usize,
}

impl Attention<'_> {
    /// Norms the query and key heads of `qkv` in place, and writes its rotated keys and its values to
    /// their pages.
    pub(crate) fn store<L: Lanes>(
        &self,
        lanes: L,
        threads: &mut Threads,
        qkv: &mut [f32],
        head_norms: Option<(&[f32], &[f32])>,
    ) {
        let Shape { heads, kv_heads, head_size, norm_epsilon, .. } = *self.shape;
        let (qkv, width) = (Parts::new(qkv), qkv_width(self.shape));
        threads.run(self.batch.tokens.len(), ROW_GRAIN, &|scratch, claim| {
            let rotated = &mut scratch.attention.rotated;
            lanes.enter(
                #[inline(always)]
                || {
                    for index in claim {
                        // SAFETY: each token is one task's.
                        let (queries, rest) =
                            unsafe { qkv.part(index * width, width) }.split_at_mut(heads * head_size);
                        let (keys, values) = rest.split_at_mut(kv_heads * head_size);
                        if let Some((query_norm, key_norm)) = head_norms {
                            for (all, weights) in [(queries, query_norm), (&mut *keys, key_norm)] {
                                for head in all.chunks_exact_mut(head_size) {
                                    norm_in_place(lanes, head, weights, norm_epsilon);
                                }
                            }
                        }
                        let token = self.batch.tokens[index];
                        for (head, (key, value)) in
                            keys.chunks_exact(head_size).zip(values.chunks_exact(head_size)).enumerate()
                        {
                            rope::rotate(key, self.batch.angles(index), rotated);
                            // SAFETY: `Batch::begin` has checked that no two tokens share a place, and
                            // nothing reads until this job ends.
                            unsafe {
                                self.cache.write(
                                    (token.page, token.position),
                                    (self.layer, head),
                                    rotated,
                                    value,
                                )
                            };
                        }
                    }
                },
            );
        });
    }

    /// Makes `output` the attention of the batch's spans, whose queries are in `qkv`.
    pub(crate) fn attend<L: Lanes>(&self, lanes: L, threads: &mut Threads, qkv: &[f32], output: &mut Inputs) {
        let spans = &self.batch.spans;
        let output = &output.rewrite(lanes, self.batch.live.len(), self.shape.heads * self.shape.head_size);
        // A thread's neighbouring tasks have the same head, and so find its keys in the cache.
        let tasks = self.shape.kv_heads * spans.len();
        // With only a few tasks each, the next one is likely to be another thread's.
        let foreseeable = if tasks >= 4 * threads.threads() { tasks } else { 0 };
        let task = |index: usize| (&spans[index % spans.len()], index / spans.len());
        threads.run(tasks, 1, &|scratch, claim| {
            let ((span, kv_head), next) =
                (task(claim.start), (claim.end < foreseeable).then(|| task(claim.end)));
            let mut task =
                Task { attention: self, qkv, span, kv_head, next, scratch: &mut scratch.attention };
            lanes.enter(
                #[inline(always)]
                // SAFETY: spans have rows of their own, and each has one task for each KV head.
                || unsafe { task.run(lanes, output) },
            );
        });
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
            keys[page] = self.cache.keys(table[start / PAGE_TOKENS + page], self.layer, kv_head);
        }
        (keys, pages)
    }
}
