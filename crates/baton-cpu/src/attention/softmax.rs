//! One query's softmax, in powers of two.
//!
//! Each block of keys has a softmax of its own, which depends on no other block. Folding them in order of
//! position gives that of all the keys, whichever thread computed each.

use std::ops::Range;

use crate::lanes::{LANES, Lanes, Line, lines, lines_mut};

/// What is known of the weights of some keys. It goes with the sums of their weighted values.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    /// The highest score, whose weight is 1.
    peak: f32,
    /// The sum of the weights, by each key's place in its page.
    totals: Line,
}

impl Softmax {
    pub(super) const EMPTY: Self = Self { peak: f32::NEG_INFINITY, totals: [0.0; LANES] };

    /// That of a single key.
    #[inline(always)]
    pub(super) fn of_key(score: f32) -> Self {
        let mut totals = [0.0; LANES];
        totals[0] = 1.0;
        Self { peak: score, totals }
    }

    /// The highest of a block's `scores` of `keys`. Those of the other keys in the same pages are set to minus
    /// infinity, whatever they were.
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

    /// Turns masked `scores` into weights, which it gives to `keep` with the index of their line.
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

    /// Adds the next `block` to this softmax, and its `block_sums` to this one's `sums`.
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

    /// What turns the sums into the attention's output.
    #[inline(always)]
    pub(super) fn normalizer<L: Lanes>(&self, lanes: L) -> L::Vector {
        lanes.splat(1.0 / lanes.total(lanes.load(&self.totals)))
    }
}
