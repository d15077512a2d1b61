//! Attention from one tile of query rows to one block of keys.
//!
//! With an int8 cache, the codes go into the dot products unscaled, since every int8 is exact as a bf16. A key's
//! scale is applied to its score afterwards, and a value's scale to its softmax weight.

mod products;

use std::f32::consts::LOG2_E;
use std::ops::Range;

use baton_quant::KvEncoding;

use self::products::{PAGE_PAIRS, Scores, Values, add_edge};
use super::cache::HeadPage;
use super::partials::BlockResults;
use super::prefetch::{Prefetcher, STREAMS};
use super::softmax::Softmax;
use super::{BLOCK_KEYS, BLOCK_PAGES, pages_of, within};
use crate::CpuError;
use crate::kernels::activations::soft_cap;
use crate::kernels::tile::{Strided, for_each_tile};
use crate::lanes::{LANES, Lanes, Line, TILE_ROWS, lines, lines_mut};
use crate::memory::Buffer;

/// One thread's scores and softmax weights for one block of keys. Each buffer has a row for every row of a tile.
pub(super) struct BlockScratch {
    scores: Buffer,
    weights: Buffer,
}

impl BlockScratch {
    pub(super) fn new() -> Result<Self, CpuError> {
        Ok(Self {
            scores: Buffer::new(TILE_ROWS * BLOCK_KEYS)?,
            weights: Buffer::new(TILE_ROWS * BLOCK_KEYS)?,
        })
    }
}

/// The query rows of one tile.
pub(super) struct Queries<'a> {
    /// The scaled queries, one after another, in the form that [`Lanes::store_inputs`] writes.
    pub(super) values: &'a [f32],
    /// The key positions that each row sees. The starts and the ends of these ranges never decrease from row to
    /// row.
    pub(super) visible: &'a [Range<usize>],
}

/// One KV head's part of a block of keys.
pub(super) struct Block<'a> {
    /// The position of the block's first key.
    pub(super) start: usize,
    /// The pages of the keys. Only the pages that the task's tokens see are filled in.
    pub(super) pages: &'a [HeadPage; BLOCK_PAGES],
    /// The pages of the values. They are the same as `pages`, except in latent attention.
    pub(super) value_pages: &'a [HeadPage; BLOCK_PAGES],
    pub(super) prefetcher: &'a Prefetcher<'a>,
    pub(super) key_size: usize,
    pub(super) head_size: usize,
    pub(super) encoding: KvEncoding,
    pub(super) soft_cap: Option<f32>,
}

impl Block<'_> {
    /// Writes each row's softmax and weighted values over this block to `results`. The `queries` must belong to the
    /// task that filled in the block's pages.
    #[inline(always)]
    pub(super) fn attend<L: Lanes>(
        &self,
        lanes: L,
        queries: Queries<'_>,
        scratch: &mut BlockScratch,
        results: &mut BlockResults<'_>,
    ) {
        let visible = queries.visible;
        let rows = queries.visible.len();
        let seen = within(&(visible[0].start..visible[rows - 1].end), self.start);
        if seen.is_empty() {
            results.softmaxes.fill(None);
            return;
        }
        let queries = Strided { start: queries.values.as_ptr().cast_mut(), stride: self.key_size };
        let scores = Strided { start: scratch.scores.as_mut_ptr(), stride: BLOCK_KEYS };
        // SAFETY: the buffers hold a tile's rows of a block, and the pages that they see are filled in.
        unsafe {
            let pages = pages_of(&seen);
            match self.encoding {
                KvEncoding::Bf16 => {
                    for_each_tile(lanes, &Scores::<false> { block: self, queries, scores }, rows, pages)
                }
                KvEncoding::Int8 => {
                    for_each_tile(lanes, &Scores::<true> { block: self, queries, scores }, rows, pages)
                }
            }
        }
        // The maxima of all rows are found before any row's weights, so that the processor can overlap the rows.
        let mut peaks = [None; TILE_ROWS];
        for (row, peak) in peaks[..rows].iter_mut().enumerate() {
            let keys = within(&visible[row], self.start);
            if !keys.is_empty() {
                let scores = &mut scratch.scores[row * BLOCK_KEYS..];
                self.cap(lanes, &mut lines_mut(scores)[pages_of(&keys)]);
                *peak = Some(Softmax::mask_and_peak(lanes, &keys, scores));
            }
        }
        for (row, softmax) in results.softmaxes.iter_mut().enumerate() {
            *softmax = None;
            if let Some(peak) = peaks[row] {
                let pages = pages_of(&within(&visible[row], self.start));
                let scores = lines(&scratch.scores[row * BLOCK_KEYS..]);
                *softmax =
                    Some(self.weigh(lanes, pages, scores, peak, &mut scratch.weights[row * BLOCK_KEYS..]));
            }
        }
        self.add_values(lanes, visible, &mut scratch.weights, results.sums);
    }

    #[inline(always)]
    fn cap<L: Lanes>(&self, lanes: L, scores: &mut [Line]) {
        let Some(cap) = self.soft_cap else { return };
        for line in scores {
            // The scores have been multiplied by log₂(e), so the cap is too.
            let capped = soft_cap(lanes, LOG2_E * cap, lanes.load(line));
            lanes.store(line, capped);
        }
    }

    /// Turns one row's `scores` in `pages` into the `weights` of their values.
    #[inline(always)]
    fn weigh<L: Lanes>(
        &self,
        lanes: L,
        pages: Range<usize>,
        scores: &[Line],
        peak: f32,
        weights: &mut [f32],
    ) -> Softmax {
        let scores = &scores[pages.clone()];
        let weights = &mut weights[L::words(pages.start * LANES)..];
        let pages = &self.pages[pages];
        let is_scaled = self.encoding == KvEncoding::Int8;
        Softmax::of_block(
            lanes,
            scores,
            peak,
            #[inline(always)]
            |index, mut weight| {
                if is_scaled {
                    // SAFETY: the row sees this page.
                    let scales = lanes.load(unsafe { &*pages[index].scales(self.head_size) });
                    weight = lanes.mul(weight, lanes.second_of_pair(scales));
                }
                lanes.store_inputs(&mut weights[L::words(index * LANES)..], weight);
            },
        )
    }

    /// Sets each row's `sums` to its weighted values.
    #[inline(always)]
    fn add_values<L: Lanes>(
        &self,
        lanes: L,
        visible: &[Range<usize>],
        weights: &mut [f32],
        sums: &mut [f32],
    ) {
        let rows = visible.len();
        let panels = self.head_size / LANES;
        assert!(sums.len() == rows * self.head_size);
        sums.fill(0.0);
        let weights = Strided { start: weights.as_mut_ptr(), stride: BLOCK_KEYS };
        let sums = Strided { start: sums.as_mut_ptr(), stride: self.head_size };
        let keys = |row: usize| within(&visible[row], self.start);
        // The pairs of keys that every row sees are multiplied as one tile. The keys before and after that range
        // differ from row to row, so `add_edge` adds them for each row alone.
        let pairs = keys(rows - 1).start.div_ceil(2)..keys(0).end / 2;
        let shared = 2 * pairs.start..2 * pairs.end;
        // SAFETY: the buffers hold a tile's rows, and the pages that they see are filled in.
        unsafe {
            for row in 0..rows {
                let before = if shared.is_empty() { keys(row) } else { keys(row).start..shared.start };
                add_edge(lanes, self, before, weights.skip(row, 0), sums.skip(row, 0));
            }
            if shared.is_empty() {
                return;
            }
            // A tile that is narrower than the head needs several passes over the pages, and each pass prefetches
            // only its share. Taking a few pages at a time keeps the first pass from reading pages that are not
            // prefetched yet.
            let is_paced = panels > L::TILE_PANELS[rows - 1] && !self.prefetcher.is_done();
            let max_pairs = if is_paced { STREAMS } else { BLOCK_PAGES } * PAGE_PAIRS;
            let mut first = pairs.start;
            while first < pairs.end {
                let end = pairs.end.min(first - first % PAGE_PAIRS + max_pairs);
                let block = self;
                let pairs = first..end;
                first = end;
                match self.encoding {
                    KvEncoding::Bf16 => for_each_tile(
                        lanes,
                        &Values::<false> { block, pairs, weights, sums },
                        rows,
                        0..panels,
                    ),
                    KvEncoding::Int8 => {
                        for_each_tile(lanes, &Values::<true> { block, pairs, weights, sums }, rows, 0..panels)
                    }
                }
            }
            for row in 0..rows {
                add_edge(lanes, self, shared.end..keys(row).end, weights.skip(row, 0), sums.skip(row, 0));
            }
        }
    }
}
