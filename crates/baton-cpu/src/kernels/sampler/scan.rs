//! Vector passes over a row of logits, which is padded with minus infinity to whole lines.

use std::f32::consts::LOG2_E;

use crate::lanes::{LANES, Lanes, Line, line_of, lines};

/// The highest value, or minus infinity if there is none above that.
#[inline(always)]
pub(super) fn peak<L: Lanes>(lanes: L, row: &[f32]) -> f32 {
    let mut peaks = lanes.splat(f32::NEG_INFINITY);
    for line in lines(row) {
        peaks = lanes.max(lanes.load(line), peaks);
    }
    lanes.greatest(peaks)
}

/// The highest of `values`, which need not be whole lines, if all are finite.
#[inline(always)]
pub(super) fn finite_peak<L: Lanes>(lanes: L, values: &[f32]) -> Option<f32> {
    let (whole, rest) = values.as_chunks();
    let mut peaks = lanes.splat(f32::NEG_INFINITY);
    let mut zeros = lanes.splat(0.0);
    for line in whole {
        let value = lanes.load(line);
        peaks = lanes.max(value, peaks);
        // A value minus itself is NaN unless it is finite.
        zeros = lanes.add(zeros, lanes.sub(value, value));
    }
    let finite = lanes.total(zeros) == 0.0 && rest.iter().all(|value| value.is_finite());
    finite.then_some(rest.iter().fold(lanes.greatest(peaks), |peak, value| peak.max(*value)))
}

/// The unnormalized probabilities of a line of logits: e to the power of each value minus `peak`.
#[inline(always)]
pub(super) fn weights<L: Lanes>(lanes: L, line: &Line, peak: f32) -> L::Vector {
    lanes.exp2(lanes.mul(lanes.sub(lanes.load(line), lanes.splat(peak)), lanes.splat(LOG2_E)))
}

/// The sum of the row's [`weights`]. Each 1,024 values are summed in f32 and those sums in f64, so that small terms
/// are not lost.
#[inline(always)]
pub(super) fn total_weight<L: Lanes>(lanes: L, row: &[f32], peak: f32) -> f64 {
    let mut total = 0.0;
    for chunk in lines(row).chunks(64) {
        let mut sums = lanes.splat(0.0);
        for line in chunk {
            sums = lanes.add(sums, weights(lanes, line, peak));
        }
        total += f64::from(lanes.total(sums));
    }
    total
}

/// The sum of the [`weights`] of the values that reach `floor`.
#[inline(always)]
pub(super) fn weight_from<L: Lanes>(lanes: L, row: &[f32], floor: f32, peak: f32) -> f64 {
    let mut total = 0.0;
    for line in lines(row) {
        if lanes.at_least(lanes.load(line), lanes.splat(floor)) != 0 {
            let kept = line_of(*line, |value| if value >= floor { value } else { f32::NEG_INFINITY });
            total += f64::from(lanes.total(weights(lanes, &kept, peak)));
        }
    }
    total
}

/// The sum of each weight times its value's distance below `peak`.
#[inline(always)]
pub(super) fn weighted_depth<L: Lanes>(lanes: L, row: &[f32], peak: f32) -> f64 {
    let mut total = 0.0;
    for chunk in lines(row).chunks(64) {
        let mut sums = lanes.splat(0.0);
        for line in chunk {
            // A masked token's weight is zero, and its depth must not be infinite.
            let depth = lanes.min(lanes.sub(lanes.splat(peak), lanes.load(line)), lanes.splat(1e3));
            sums = lanes.mul_then_add(weights(lanes, line, peak), depth, sums);
        }
        total += f64::from(lanes.total(sums));
    }
    total
}

/// Calls `visit` with the token id and value of each entry that is at least `floor`, in order of id. `visit`
/// returns the new floor, which must not be lower. The new floor applies from the next line of sixteen, so `visit`
/// may still get lower values from the current line.
#[inline(always)]
pub(super) fn each_from<L: Lanes>(
    lanes: L,
    row: &[f32],
    mut floor: f32,
    mut visit: impl FnMut(usize, f32) -> f32,
) {
    for (index, line) in lines(row).iter().enumerate() {
        let mut hits = lanes.at_least(lanes.load(line), lanes.splat(floor));
        while hits != 0 {
            let lane = hits.trailing_zeros() as usize;
            hits &= hits - 1;
            floor = visit(index * LANES + lane, line[lane]);
        }
    }
}

/// The lowest id whose value reaches `floor`; 0 if none does.
#[inline(always)]
pub(super) fn first_from<L: Lanes>(lanes: L, row: &[f32], floor: f32) -> usize {
    for (index, line) in lines(row).iter().enumerate() {
        let hits = lanes.at_least(lanes.load(line), lanes.splat(floor));
        if hits != 0 {
            return index * LANES + hits.trailing_zeros() as usize;
        }
    }
    0
}
