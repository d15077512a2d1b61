//! One query's softmax. Scores are already multiplied by log₂(e), so the weights are powers of two.
//!
//! Each block of keys has a softmax of its own, which depends on no other block. Folding the blocks in order of
//! position gives the softmax over all keys, whichever thread computed each block.

use std::ops::Range;

use crate::lanes::{LANES, Lanes, Line, lines, lines_mut};

/// The running maximum and sum of a softmax over some keys. The caller keeps the matching sums of weighted values.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    /// The highest score, whose weight is 1.
    peak: f32,
    /// The sum of the weights, kept in sixteen parts: one for each place that a key can have in its page.
    totals: Line,
}

impl Softmax {
    pub(super) const EMPTY: Self = Self { peak: f32::NEG_INFINITY, totals: [0.0; LANES] };

    /// The softmax over a single key with this `score`.
    #[inline(always)]
    pub(super) fn of_key(score: f32) -> Self {
        let mut totals = [0.0; LANES];
        totals[0] = 1.0;
        Self { peak: score, totals }
    }

    /// Returns the highest of a block's `scores` among `keys`. It also masks the other keys in the same pages, by
    /// setting their scores to minus infinity.
    #[inline(always)]
    pub(super) fn mask_and_peak<L: Lanes>(lanes: L, keys: &Range<usize>, scores: &mut [f32]) -> f32 {
        let whole = keys.start / LANES * LANES..keys.end.next_multiple_of(LANES);
        scores[whole.start..keys.start].fill(f32::NEG_INFINITY);
        scores[keys.end..whole.end].fill(f32::NEG_INFINITY);
        let mut peaks = lanes.splat(f32::NEG_INFINITY);
        for line in lines(&scores[whole]) {
            peaks = lanes.max(lanes.load(line), peaks);
        }
        lanes.greatest(peaks)
    }

    /// Computes the softmax over one block's masked `scores`. It passes each line of weights, with its index, to
    /// `keep`.
    #[inline(always)]
    pub(super) fn of_block<L: Lanes>(
        lanes: L,
        scores: &[Line],
        peak: f32,
        mut keep: impl FnMut(usize, L::Vector),
    ) -> Self {
        let mut totals = lanes.splat(0.0);
        for (index, line) in scores.iter().enumerate() {
            let weight = lanes.exp2(lanes.sub(lanes.load(line), lanes.splat(peak)));
            totals = lanes.add(totals, weight);
            keep(index, weight);
        }
        Self { peak, totals: lanes.to_line(totals) }
    }

    /// Folds the next `block` into this softmax, and the block's `block_sums` into the running `sums`.
    #[inline(always)]
    pub(super) fn fold<L: Lanes>(&mut self, lanes: L, sums: &mut [f32], block: &Self, block_sums: &[f32]) {
        // The side with the lower peak is scaled down to the other's.
        let lower = lanes.exp2(lanes.splat(-(self.peak - block.peak).abs()));
        let (own_scale, block_scale) = if block.peak > self.peak {
            self.peak = block.peak;
            (lower, lanes.splat(1.0))
        } else {
            (lanes.splat(1.0), lower)
        };
        let totals = (&mut self.totals, &block.totals);
        for (own, added) in lines_mut(sums).iter_mut().zip(lines(block_sums)).chain([totals]) {
            let kept = lanes.mul(lanes.load(own), own_scale);
            lanes.store(own, lanes.mul_then_add(lanes.load(added), block_scale, kept));
        }
    }

    /// The factor that turns the sums of weighted values into the attention's output.
    #[inline(always)]
    pub(super) fn normalizer<L: Lanes>(&self, lanes: L) -> L::Vector {
        lanes.splat(1.0 / lanes.total(lanes.load(&self.totals)))
    }
}
