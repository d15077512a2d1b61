//! Attention's two products over one block of keys: queries by keys, and weights by values.

use std::ops::Range;

use baton_model::PAGE_TOKENS;
use baton_quant::KvEncoding;

use super::Block;
use crate::kernels::attention::BLOCK_KEYS;
use crate::kernels::attention::cache::HeadPage;
use crate::kernels::tile::{Strided, Tile, Tiled};
use crate::lanes::{LANES, Lanes};

pub(super) const PAGE_PAIRS: usize = PAGE_TOKENS / 2;

/// Adds to `tile` the products of each row's input pair number `pair` and one vector for each panel. `locate` gives
/// a panel's vector as a page and an index in it.
///
/// # Safety
/// The vectors are readable, and `inputs` has `R` readable rows that reach that pair.
#[inline(always)]
unsafe fn add_vectors<L: Lanes, const R: usize, const P: usize, const INT8: bool>(
    tile: &mut Tile<L, R, P>,
    locate: impl Fn(usize) -> (HeadPage, usize),
    inputs: Strided,
    pair: usize,
) {
    let codes = |(page, index): (HeadPage, usize)| page.int8_vector(index).cast_const();
    let line = |(page, index): (HeadPage, usize)| page.bf16_vector(index);
    // SAFETY: guaranteed by the caller.
    unsafe {
        if INT8 {
            tile.add_int8(|panel| codes(locate(panel)), inputs, pair);
        } else {
            tile.add_lines::<false>(|panel| line(locate(panel)), inputs, pair);
        }
    }
}

/// Multiplies queries by keys. Each panel of the tile is one page of keys.
pub(super) struct Scores<'a, 'b, const INT8: bool> {
    pub(super) block: &'a Block<'b>,
    pub(super) queries: Strided,
    pub(super) scores: Strided,
}

impl<const INT8: bool> Tiled for Scores<'_, '_, INT8> {
    #[inline(always)]
    unsafe fn tile<L: Lanes, const R: usize, const P: usize>(&self, lanes: L, first: usize) {
        let Self { block, queries, scores } = *self;
        let pages: [_; P] = std::array::from_fn(|panel| block.pages[first + panel]);
        let mut tile = Tile::<L, R, P>::zero(lanes);
        // SAFETY: guaranteed by the caller.
        unsafe {
            for run in 0..block.key_size / LANES {
                block.prefetcher.advance::<P, INT8>();
                let queries = queries.skip(0, L::words(LANES * run));
                for pair in 0..8 {
                    add_vectors::<L, R, P, INT8>(
                        &mut tile,
                        |panel| (pages[panel].skip::<INT8>(8 * run), pair),
                        queries,
                        pair,
                    );
                }
            }
            if INT8 {
                for (panel, page) in pages.iter().enumerate() {
                    tile.scale(panel, lanes.first_of_pair(lanes.load(&*page.scales(block.head_size))));
                }
            }
            tile.store(scores.with_stride(BLOCK_KEYS).skip(0, first * LANES));
        }
    }
}

/// Multiplies softmax weights by values. Each panel of the tile is sixteen elements of the head.
pub(super) struct Values<'a, 'b, const INT8: bool> {
    pub(super) block: &'a Block<'b>,
    pub(super) pairs: Range<usize>,
    pub(super) weights: Strided,
    pub(super) sums: Strided,
}

impl<const INT8: bool> Tiled for Values<'_, '_, INT8> {
    #[inline(always)]
    unsafe fn tile<L: Lanes, const R: usize, const P: usize>(&self, lanes: L, first: usize) {
        let block = self.block;
        let pairs = self.pairs.clone();
        let head_size = self.block.head_size;
        let weights = self.weights.with_stride(BLOCK_KEYS);
        let sums = self.sums.skip(0, first * LANES);
        // SAFETY: guaranteed by the caller.
        unsafe {
            let mut tile = Tile::<L, R, P>::load(lanes, sums);
            for index in pairs.start / PAGE_PAIRS..pairs.end.div_ceil(PAGE_PAIRS) {
                block.prefetcher.advance::<P, INT8>();
                let page = block.value_pages[index];
                let start = index * PAGE_PAIRS;
                let weights = weights.skip(0, L::words(index * PAGE_TOKENS));
                for pair in pairs.start.saturating_sub(start)..(pairs.end - start).min(PAGE_PAIRS) {
                    let locate = |panel| (page, HeadPage::value_index(head_size, pair, first) + panel);
                    add_vectors::<L, R, P, INT8>(&mut tile, locate, weights, pair);
                }
            }
            tile.store(sums);
        }
    }
}

/// Adds one row's weighted values of `keys` to its `sums`. Tokens are multiplied in pairs. If `keys` has only one
/// token of a pair, both the weight and the value of the other are replaced by zero: they may hold anything, and
/// zero times NaN is NaN.
///
/// # Safety
/// The pages of `keys` and a row of `weights` are readable, and `sums` is a head that nothing else is using.
#[inline(always)]
pub(super) unsafe fn add_edge<L: Lanes>(
    lanes: L,
    block: &Block<'_>,
    keys: Range<usize>,
    weights: Strided,
    sums: Strided,
) {
    if keys.is_empty() {
        return;
    }
    for pair in keys.start / 2..keys.end.div_ceil(2) {
        let first = if 2 * pair >= keys.start { u32::MAX } else { 0 };
        let second = if 2 * pair + 1 < keys.end { u32::MAX } else { 0 };
        let pair_mask = first & 0x0000_ffff | second & 0xffff_0000;
        let word_masks = if L::PAIRED { [pair_mask; 2] } else { [first, second] };
        let mut kept = [0.0; 2];
        for word in 0..L::PAIR_WORDS {
            // SAFETY: guaranteed by the caller.
            let weight = unsafe { *weights.skip(0, pair * L::PAIR_WORDS + word).start };
            kept[word] = f32::from_bits(weight.to_bits() & word_masks[word]);
        }
        let page = block.value_pages[pair / PAGE_PAIRS];
        let kept = Strided { start: kept.as_mut_ptr(), stride: 0 };
        for panel in 0..block.head_size / LANES {
            let index = HeadPage::value_index(block.head_size, pair % PAGE_PAIRS, panel);
            let sums = sums.skip(0, panel * LANES);
            // SAFETY: `kept` is one pair; the rest is guaranteed by the caller.
            unsafe {
                let mut tile = Tile::<L, 1, 1>::load(lanes, sums);
                match block.encoding {
                    KvEncoding::Bf16 => {
                        let values = lanes.keep_bits(lanes.load(&*page.bf16_vector(index)), pair_mask);
                        tile.add_pairs(0, values, kept, 0);
                    }
                    // An int8 code cannot be NaN, so a zero weight is enough.
                    KvEncoding::Int8 => tile.add_int8(|_| page.int8_vector(index), kept, 0),
                }
                tile.store(sums);
            }
        }
    }
}
