//! Operations in which each result depends on one value of each input.

use std::f32::consts::LOG2_E;

use crate::lanes::{LANES, Lanes};
use crate::rows::{Rows, Writer, for_rows};
use crate::scratch::Threads;

/// SiLU(gate) × up.
#[inline(always)]
pub(crate) fn swiglu<L: Lanes>(lanes: L, gate: L::Vector, up: L::Vector) -> L::Vector {
    let exponent = lanes.min(lanes.splat(64.0), lanes.mul(gate, lanes.splat(-LOG2_E)));
    let silu = lanes.div(gate, lanes.add(lanes.splat(1.0), lanes.exp2(exponent)));
    lanes.mul(silu, up)
}

pub(crate) fn activate<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    gate: Rows<'_>,
    up: Rows<'_>,
    to: &Writer<'_>,
) {
    combine(
        lanes,
        threads,
        [gate, up],
        to,
        #[inline(always)]
        |gate, up| swiglu(lanes, gate, up),
    );
}

pub(crate) fn add<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    residual: Rows<'_>,
    update: Rows<'_>,
    to: &Writer<'_>,
) {
    combine(
        lanes,
        threads,
        [residual, update],
        to,
        #[inline(always)]
        |residual, update| lanes.add(residual, update),
    );
}

/// Writes `join` of each pair of vectors of two buffers that are equally wide.
fn combine<L: Lanes>(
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
                    // SAFETY: each row is one task's.
                    unsafe { to.write(lanes, row, line * LANES, joined) };
                }
            }
        },
    );
}
