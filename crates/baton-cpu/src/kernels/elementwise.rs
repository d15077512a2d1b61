//! Operations in which each result depends on one value of each input.

use baton_model::program::Activation;

use crate::kernels::Threads;
use crate::kernels::activations::{activation, exact_gelu};
use crate::kernels::rows::{Rows, Writer, for_rows};
use crate::lanes::{LANES, Lanes, lines};

pub(crate) fn activate<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    function: Activation,
    gate: Rows<'_>,
    up: Rows<'_>,
    to: &Writer<'_>,
) {
    join_rows(
        lanes,
        threads,
        [gate, up],
        to,
        #[inline(always)]
        |gate, up| activation(lanes, function, gate, up),
    );
}

pub(crate) fn gelu<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    is_exact: bool,
    from: Rows<'_>,
    to: &Writer<'_>,
) {
    join_rows(
        lanes,
        threads,
        [from, from],
        to,
        #[inline(always)]
        |x, _| {
            if is_exact {
                exact_gelu(lanes, x)
            } else {
                activation(lanes, Activation::Gelu, x, lanes.splat(1.0))
            }
        },
    );
}

/// Copies `base`, and adds to each row what `addend` gives for it, if anything.
pub(crate) fn add_to_some<'a, L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    base: Rows<'_>,
    addend: impl Fn(usize) -> Option<&'a [f32]> + Sync,
    to: &Writer<'_>,
) {
    for_rows(
        lanes,
        threads,
        base.count,
        #[inline(always)]
        |_, rows| {
            for row in rows {
                let addend = addend(row).map(lines);
                for (line, values) in base.lines(row).iter().enumerate() {
                    let sum = match addend {
                        Some(addend) => lanes.add(lanes.load(values), lanes.load(&addend[line])),
                        None => lanes.load(values),
                    };
                    // SAFETY: only this task writes this row.
                    unsafe { to.write(lanes, row, line * LANES, sum) };
                }
            }
        },
    );
}

/// `residual` + `update` × `scale`.
pub(crate) fn add<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    residual: Rows<'_>,
    update: Rows<'_>,
    scale: f32,
    to: &Writer<'_>,
) {
    join_rows(
        lanes,
        threads,
        [residual, update],
        to,
        #[inline(always)]
        |residual, update| lanes.mul_then_add(update, lanes.splat(scale), residual),
    );
}

/// Multiplies each row by what `factor` gives for it.
pub(crate) fn scale<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    from: Rows<'_>,
    factor: impl Fn(usize) -> f32 + Sync,
    to: &Writer<'_>,
) {
    for_rows(
        lanes,
        threads,
        from.count,
        #[inline(always)]
        |_, rows| {
            for row in rows {
                let factor = lanes.splat(factor(row));
                for (line, values) in from.lines(row).iter().enumerate() {
                    // SAFETY: only this task writes this row.
                    unsafe { to.write(lanes, row, line * LANES, lanes.mul(lanes.load(values), factor)) };
                }
            }
        },
    );
}

/// Multiplies each column by its weight.
pub(crate) fn scale_columns<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    from: Rows<'_>,
    weights: &[f32],
    to: &Writer<'_>,
) {
    let weights = Rows { values: weights, stride: 0, ..from };
    join_rows(
        lanes,
        threads,
        [from, weights],
        to,
        #[inline(always)]
        |values, weights| lanes.mul(values, weights),
    );
}

/// Applies `join` to each pair of matching vectors in two equally wide buffers, and writes the results.
fn join_rows<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    [first, second]: [Rows<'_>; 2],
    to: &Writer<'_>,
    join: impl Fn(L::Vector, L::Vector) -> L::Vector + Sync,
) {
    for_rows(
        lanes,
        threads,
        first.count,
        #[inline(always)]
        |_, rows| {
            for row in rows {
                for (line, (a, b)) in first.lines(row).iter().zip(second.lines(row)).enumerate() {
                    let joined = join(lanes.load(a), lanes.load(b));
                    // SAFETY: only this task writes this row.
                    unsafe { to.write(lanes, row, line * LANES, joined) };
                }
            }
        },
    );
}
