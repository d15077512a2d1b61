//! RMS norm and layer norm.

use crate::kernels::Threads;
use crate::kernels::rows::{Rows, Writer, for_rows};
use crate::lanes::{LANES, Lanes, lines, lines_mut};

#[inline(always)]
pub(crate) fn sum_of_squares<L: Lanes>(lanes: L, values: &[f32]) -> f32 {
    let mut squares = lanes.splat(0.0);
    for line in lines(values) {
        let value = lanes.load(line);
        squares = lanes.mul_then_add(value, value, squares);
    }
    lanes.total(squares)
}

/// One over the root of the mean square of `values` plus `epsilon`.
#[inline(always)]
fn scale<L: Lanes>(lanes: L, values: &[f32], epsilon: f32) -> L::Vector {
    lanes.splat(1.0 / (sum_of_squares(lanes, values) / values.len() as f32 + epsilon).sqrt())
}

#[inline(always)]
pub(crate) fn norm_in_place<L: Lanes>(lanes: L, values: &mut [f32], weights: &[f32], epsilon: f32) {
    let scale = scale(lanes, values, epsilon);
    for (line, weight) in lines_mut(values).iter_mut().zip(lines(weights)) {
        let normed = lanes.mul(lanes.mul(lanes.load(line), scale), lanes.load(weight));
        lanes.store(line, normed);
    }
}

/// Applies RMS norm to each slice of a row that is as long as `weights`: the whole row, one head, or a group of
/// heads.
pub(crate) fn norm_rows<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    from: Rows<'_>,
    weights: &[f32],
    epsilon: f32,
    to: &Writer<'_>,
) {
    for_rows(
        lanes,
        threads,
        from.count,
        #[inline(always)]
        |_, rows| {
            for row in rows {
                for (run, values) in from.row(row).chunks_exact(weights.len()).enumerate() {
                    let scale = scale(lanes, values, epsilon);
                    for (line, (value, weight)) in lines(values).iter().zip(lines(weights)).enumerate() {
                        let normed = lanes.mul(lanes.mul(lanes.load(value), scale), lanes.load(weight));
                        // SAFETY: only this task writes this row.
                        unsafe { to.write(lanes, row, run * weights.len() + line * LANES, normed) };
                    }
                }
            }
        },
    );
}

/// Gives each row a mean of 0 and a variance of 1, and then multiplies it by `weights` and adds `biases`.
pub(crate) fn layer_norm_rows<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    from: Rows<'_>,
    weights: &[f32],
    biases: &[f32],
    epsilon: f32,
    to: &Writer<'_>,
) {
    for_rows(
        lanes,
        threads,
        from.count,
        #[inline(always)]
        |_, rows| {
            for row in rows {
                let values = from.lines(row);
                let width = from.width as f32;
                let mut sums = lanes.splat(0.0);
                let mut squares = lanes.splat(0.0);
                for value in values {
                    sums = lanes.add(sums, lanes.load(value));
                }
                // The mean is subtracted before squaring, so that a large mean costs the variance no precision.
                let mean = lanes.splat(lanes.total(sums) / width);
                for value in values {
                    let centred = lanes.sub(lanes.load(value), mean);
                    squares = lanes.mul_then_add(centred, centred, squares);
                }
                let scale = lanes.splat(1.0 / (lanes.total(squares) / width + epsilon).sqrt());
                for (line, ((value, weight), bias)) in
                    values.iter().zip(lines(weights)).zip(lines(biases)).enumerate()
                {
                    let normed = lanes.mul(lanes.sub(lanes.load(value), mean), scale);
                    let result = lanes.mul_then_add(normed, lanes.load(weight), lanes.load(bias));
                    // SAFETY: only this task writes this row.
                    unsafe { to.write(lanes, row, line * LANES, result) };
                }
            }
        },
    );
}
