//! Attention from a span of tokens to one KV head, with all the query heads that share it.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use baton_model::program::Op;
use baton_model::{PAGE_TOKENS, Program};

use super::cache::KvCache;
use super::heads::HeadScratch;
use super::prefetch::Prefetcher;
use super::products::{Block, Scores, Values};
use super::softmax::Softmax;
use super::spans::Span;
use super::{Attention, BLOCK_KEYS, SPAN_QUERIES};
use crate::CpuError;
use crate::curves::soft_cap;
use crate::lanes::{LANES, Lanes, TILE_ROWS, lines, lines_mut};
use crate::memory::Buffer;
use crate::rows::Writer;
use crate::tile::{Strided, cover, row_tiles};

/// One thread's working space. A row is one query head of one token.
pub(crate) struct AttentionScratch {
    queries: Buffer,
    sums: Buffer,
    softmaxes: Vec<Softmax>,
    /// The keys that each row sees. Neither end falls from one row to the next.
    visible: Vec<Range<usize>>,
    scores: Buffer,
    weights: Buffer,
    /// A tile's weighted values of one block of keys, and their softmaxes, until they are folded.
    block_sums: Buffer,
    block_softmaxes: [Softmax; TILE_ROWS],
    /// The address of the first keys of the block that this thread has begun to prefetch.
    foreseen: usize,
}

impl AttentionScratch {
    pub(crate) fn new(program: &Program) -> Result<Self, CpuError> {
        let (mut rows, mut head_size) = (SPAN_QUERIES, 0);
        for op in &program.ops {
            if let Op::Attend(attend) = op {
                let layer = program[attend.layer];
                rows = rows.max(program[attend.queries].width / layer.head_size / layer.kv_heads);
                head_size = head_size.max(layer.head_size);
            }
        }
        Ok(Self {
            queries: Buffer::new(rows * head_size)?,
            sums: Buffer::new(rows * head_size)?,
            softmaxes: vec![Softmax::EMPTY; rows],
            visible: Vec::with_capacity(rows),
            scores: Buffer::new(TILE_ROWS * BLOCK_KEYS)?,
            weights: Buffer::new(TILE_ROWS * BLOCK_KEYS)?,
            block_sums: Buffer::new(TILE_ROWS * head_size)?,
            block_softmaxes: [Softmax::EMPTY; TILE_ROWS],
            foreseen: 0,
        })
    }
}

/// The sinks are scored apart from the other keys, since a query may be rotated differently for them.
#[derive(Clone, Copy, PartialEq)]
enum Keys {
    Sinks,
    Recent,
}

pub(super) struct Task<'a> {
    pub(super) attention: &'a Attention<'a>,
    pub(super) span: &'a Span,
    pub(super) kv_head: usize,
    /// The span and KV head that this thread is likely to take next.
    pub(super) next: Option<(&'a Span, usize)>,
    pub(super) scratch: &'a mut AttentionScratch,
    pub(super) head_scratch: &'a mut HeadScratch,
}

impl Task<'_> {
    /// # Safety
    /// No other thread writes this span's columns for this KV head to `output`.
    #[inline(always)]
    pub(super) unsafe fn run<L: Lanes>(&mut self, lanes: L, output: &Writer<'_>) {
        let (head_size, group) = (self.attention.layer.head_size, self.attention.queries_per_kv_head());
        let rows = self.span.rows.len() * group;
        self.scratch.sums[..rows * head_size].fill(0.0);
        for (row, softmax) in self.scratch.softmaxes[..rows].iter_mut().enumerate() {
            *softmax = match self.attention.null_logits {
                Some(logits) => Softmax::of_key(LOG2_E * logits[self.kv_head * group + row % group]),
                None => Softmax::EMPTY,
            };
        }
        let has_sinks = self.attention.layer.window.is_some_and(|window| window.sinks > 0);
        for keys in &[Keys::Sinks, Keys::Recent][usize::from(!has_sinks)..] {
            self.prepare_queries(lanes, *keys);
            self.walk_blocks(lanes);
        }
        for (row, sums) in self.scratch.sums.chunks_exact(head_size).take(rows).enumerate() {
            let normalizer = self.scratch.softmaxes[row].normalizer(lanes);
            let (token, column) =
                (self.span.rows.start + row / group, (self.kv_head * group + row % group) * head_size);
            for (line, sums) in lines(sums).iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe {
                    output.write(lanes, token, column + line * LANES, lanes.mul(lanes.load(sums), normalizer))
                };
            }
        }
    }

    /// Scales the queries that score `keys`, and notes which of those each sees.
    #[inline(always)]
    fn prepare_queries<L: Lanes>(&mut self, lanes: L, keys: Keys) {
        let (attention, scratch) = (self.attention, &mut *self.scratch);
        let (head_size, group) = (attention.layer.head_size, attention.queries_per_kv_head());
        let (sinks, window) =
            attention.layer.window.map_or((0, usize::MAX), |window| (window.sinks, window.span));
        let scale = lanes.splat(LOG2_E / attention.score_divisor);
        scratch.visible.clear();
        for (row, position) in self.span.rows.clone().zip(self.span.position..) {
            let end = (position + 1).next_multiple_of(self.span.block);
            let slid = (position + 1).saturating_sub(window);
            let (visible, queries) = match keys {
                Keys::Sinks => (0..sinks.min(end), &attention.sink_queries),
                Keys::Recent => (slid.max(sinks).min(end)..end, &attention.queries),
            };
            for head in self.kv_head * group..(self.kv_head + 1) * group {
                let query = queries.read(lanes, row, head, self.head_scratch);
                let to = &mut scratch.queries[scratch.visible.len() * head_size..];
                for (line, to) in lines(query).iter().zip(to.chunks_exact_mut(L::words(LANES))) {
                    lanes.store_inputs(to, lanes.mul(lanes.load(line), scale));
                }
                scratch.visible.push(visible.clone());
            }
        }
    }

    #[inline(always)]
    fn walk_blocks<L: Lanes>(&mut self, lanes: L) {
        let rows = self.scratch.visible.len();
        let all = self.scratch.visible[0].start..self.scratch.visible[rows - 1].end;
        if all.is_empty() {
            return;
        }
        let (attention, head_size) = (self.attention, self.attention.layer.head_size);
        let first = all.start / BLOCK_KEYS * BLOCK_KEYS;
        let locate =
            |start| attention.locate((self.span, self.kv_head), start, pages_of(&within(&all, start)));
        let mut next = locate(first);
        for start in (first..all.end).step_by(BLOCK_KEYS) {
            let (pages, seen) = next;
            next = match self.next {
                Some(task) if start + BLOCK_KEYS >= all.end => {
                    attention.locate(task, 0, pages_of(&within(&(0..task.0.position + 1), 0)))
                }
                _ => locate(start + BLOCK_KEYS),
            };
            let blocks = [&pages[seen.clone()], &next.0[next.1.clone()]];
            let halves =
                blocks.into_iter().flat_map(|pages| [(pages, 0), (pages, KvCache::half_words(head_size))]);
            let pieces = halves
                .flat_map(|(pages, skip)| pages.iter().map(move |keys| keys.cast_const().wrapping_add(skip)));
            let foreseen =
                std::mem::replace(&mut self.scratch.foreseen, next.0[0].addr()) == pages[seen.start].addr();
            let block =
                Block { pages, head_size, prefetcher: Prefetcher::new(pieces, head_size / 2, foreseen) };
            for tile in row_tiles(rows) {
                self.scratch.attend_block(lanes, &block, start, tile.clone(), attention.soft_cap);
                self.scratch.fold_block(lanes, head_size, start, tile);
            }
        }
    }
}

impl AttentionScratch {
    /// Folds what [`Self::attend_block`] left into the rows of `tile` that see any of that block.
    #[inline(always)]
    fn fold_block<L: Lanes>(&mut self, lanes: L, head_size: usize, start: usize, tile: Range<usize>) {
        for (index, row) in tile.enumerate() {
            if !within(&self.visible[row], start).is_empty() {
                let sums = &mut self.sums[row * head_size..][..head_size];
                let block_sums = &self.block_sums[index * head_size..][..head_size];
                self.softmaxes[row].fold(lanes, sums, &self.block_softmaxes[index], block_sums);
            }
        }
    }

    /// Attends from the rows of `tile` to the block of keys that starts at position `start`, and to no other.
    #[inline(always)]
    fn attend_block<L: Lanes>(
        &mut self,
        lanes: L,
        block: &Block,
        start: usize,
        tile: Range<usize>,
        cap: Option<f32>,
    ) {
        let (head_size, rows) = (block.head_size, tile.len());
        let visible = &self.visible[tile.clone()];
        let (first, last) = (within(&visible[0], start), within(&visible[rows - 1], start));
        if first.start >= last.end {
            return;
        }
        let strided = |buffer: &mut [f32], stride| Strided { start: buffer.as_mut_ptr(), stride };
        let queries = strided(&mut self.queries[tile.start * head_size..tile.end * head_size], head_size);
        let (scores, pages) = (strided(&mut self.scores, BLOCK_KEYS), pages_of(&(first.start..last.end)));
        // SAFETY: the buffers hold a tile's rows of a block, and the block's pages are readable.
        unsafe {
            cover(lanes, &Scores { block, queries, scores }, rows, pages);
        }

        // The pairs of keys that all rows see go through the tile. Each row does its own before and after.
        let shared = last.start.div_ceil(2)..first.end / 2;
        let sums = &mut self.block_sums[..rows * head_size];
        sums.fill(0.0);
        for (row, sums) in sums.chunks_exact_mut(head_size).enumerate() {
            let keys = within(&visible[row], start);
            if !keys.is_empty() {
                let (scores, weights) =
                    (&mut self.scores[row * BLOCK_KEYS..], &mut self.weights[row * BLOCK_KEYS..]);
                if let Some(cap) = cap {
                    for line in &mut lines_mut(scores)[pages_of(&keys)] {
                        // The scores are in powers of two, and so the cap must be.
                        let capped = soft_cap(lanes, LOG2_E * cap, lanes.load(line));
                        lanes.store(line, capped);
                    }
                }
                self.block_softmaxes[row] = Softmax::of_block(lanes, keys.clone(), scores, weights);
                let before = if shared.is_empty() { keys } else { keys.start..2 * shared.start };
                // SAFETY: as above.
                unsafe { block.add_edge(lanes, before, strided(weights, 0), lines_mut(sums)) };
            }
        }
        if shared.is_empty() {
            return;
        }
        let (weights, pairs, panels) =
            (strided(&mut self.weights, BLOCK_KEYS), shared.clone(), 0..head_size / LANES);
        // SAFETY: as above.
        unsafe {
            let tile_sums = strided(sums, head_size);
            cover(lanes, &Values { block, pairs, weights, sums: tile_sums }, rows, panels);
            for (row, sums) in sums.chunks_exact_mut(head_size).enumerate() {
                let after = 2 * shared.end..within(&visible[row], start).end;
                block.add_edge(lanes, after, weights.skip(row, 0), lines_mut(sums));
            }
        }
    }
}

/// The part of `keys` in the block that begins at `start`, counted from there.
#[inline(always)]
fn within(keys: &Range<usize>, start: usize) -> Range<usize> {
    keys.start.saturating_sub(start).min(BLOCK_KEYS)..keys.end.saturating_sub(start).min(BLOCK_KEYS)
}

#[inline(always)]
fn pages_of(keys: &Range<usize>) -> Range<usize> {
    keys.start / PAGE_TOKENS..keys.end.div_ceil(PAGE_TOKENS)
}
