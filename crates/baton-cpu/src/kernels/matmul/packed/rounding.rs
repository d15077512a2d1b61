//! Converts up to sixteen blocks of one row into their records. The blocks' ranges, scales and sums are computed
//! together, with one lane for each block.

use bytemuck::cast_slice_mut;

use super::matrix::PackedMatrix;
use super::records::{BlockSummary, Records};
use crate::lanes::{LANES, Lanes, Line, ROUNDER, operand};

/// Reduces each of sixteen `$vectors` with `$join`, and returns the sixteen results as one vector. It overwrites
/// `$vectors`.
macro_rules! join_each {
    ($lanes:ident, $join:ident, $vectors:ident) => {{
        for index in 0..LANES - 1 {
            // The array serves as a queue: each result overwrites an entry that has been read, and is read in a
            // later round.
            let [even, odd] = unzip($lanes, $vectors[2 * index % LANES], $vectors[(2 * index + 1) % LANES]);
            $vectors[index] = $lanes.$join(even, odd);
        }
        $vectors[LANES - 2]
    }};
}

#[inline(always)]
pub(super) fn keep_as_bf16<L: Lanes>(lanes: L, blocks: &[Line], mut records: Records<'_>) {
    for (index, block) in blocks.iter().enumerate() {
        let values = lanes.load(block);
        let (inputs, summary) = records.of(index);
        lanes.store_inputs(inputs, values);
        *summary = BlockSummary { start: 0.0, scale: 1.0, total: lanes.total(values) };
    }
}

/// Rounds each block to bytes. A value becomes a whole number of its block's scale, minus the block's zero point. A
/// block is `N` lines.
#[inline(always)]
pub(super) fn round_to_bytes<L: Lanes, const N: usize>(
    lanes: L,
    matrix: &PackedMatrix,
    lines: &[Line],
    mut records: Records<'_>,
) {
    let blocks = lines.as_chunks::<N>().0;
    let zero = lanes.splat(0.0);
    let rounder = lanes.splat(ROUNDER);
    let Rounding { scales, inverses, zero_points } = Rounding::fit(lanes, blocks, matrix.takes_zero_points());
    let inverses = lanes.to_line(inverses);
    let zero_point_line = lanes.to_line(zero_points);
    let mut sums = [zero; LANES];
    for (index, (block, sum)) in blocks.iter().zip(&mut sums).enumerate() {
        let bytes = &mut cast_slice_mut::<f32, [u8; LANES]>(&mut records.of(index).0[..4 * N])[..N];
        let inverse = lanes.splat(inverses[index]);
        let zero_point = lanes.splat(zero_point_line[index]);
        let mut total = zero;
        for (line, bytes) in block.iter().zip(bytes) {
            let rounded = lanes.mul_then_add(lanes.load(line), inverse, rounder);
            total = lanes.add(total, lanes.sub(rounded, rounder));
            *bytes = lanes.low_bytes(lanes.sub(rounded, zero_point));
        }
        *sum = total;
    }
    let sums = join_each!(lanes, add, sums);
    let short_sums = lanes.keep_bits(lanes.add(sums, rounder), 0xffff);
    let starts = if matrix.takes_zero_points() {
        lanes.xor(lanes.keep_bits(lanes.add(zero_points, rounder), 0xffff), lanes.shift_left(short_sums, 16))
    } else {
        lanes.dot_halves(short_sums, lanes.splat(f32::from_bits((-matrix.form.bias).cast_unsigned())))
    };
    // A NaN or an infinity in a block has made its sum NaN. Adding zero times the sum passes that NaN to the scale,
    // and so to all of the row's results.
    let scales = lanes.mul_then_add(sums, zero, scales);
    let starts = lanes.to_line(starts);
    let totals = lanes.to_line(lanes.mul(sums, scales));
    let scales = lanes.to_line(scales);
    for index in 0..blocks.len().min(LANES) {
        *records.of(index).1 =
            BlockSummary { start: starts[index], scale: scales[index], total: totals[index] };
    }
}

/// The scale, its inverse and the zero point of each block, with one lane for each block.
struct Rounding<L: Lanes> {
    scales: L::Vector,
    inverses: L::Vector,
    zero_points: L::Vector,
}

impl<L: Lanes> Rounding<L> {
    #[inline(always)]
    fn fit<const N: usize>(lanes: L, blocks: &[[Line; N]], has_zero_points: bool) -> Self {
        let zero = lanes.splat(0.0);
        let rounder = lanes.splat(ROUNDER);
        let mut highest = [zero; LANES];
        let mut lowest = [zero; LANES];
        for (block, (highest, lowest)) in blocks.iter().zip(highest.iter_mut().zip(&mut lowest)) {
            let first = lanes.load(&block[0]);
            let last = lanes.load(&block[N - 1]);
            (*highest, *lowest) = (lanes.max(first, last), lanes.min(first, last));
        }
        let highest = lanes.max(join_each!(lanes, max, highest), zero);
        let lowest = lanes.min(join_each!(lanes, min, lowest), zero);
        let (ranges, middles, steps) = if has_zero_points {
            // The codes from −127 to 127 span 254 steps. The range is given only 253, because rounding the zero
            // point can shift it by half a step either way.
            (lanes.sub(highest, lowest), lanes.mul(lanes.add(highest, lowest), lanes.splat(0.5)), 253.0)
        } else {
            (lanes.max(highest, lanes.sub(zero, lowest)), zero, 127.0)
        };
        // Only a block of zeros has a range under `operand::LEAST`.
        let inverses = lanes.div(lanes.splat(steps), lanes.max(ranges, lanes.splat(operand::LEAST)));
        let zero_points = lanes.sub(lanes.mul_then_add(middles, inverses, rounder), rounder);
        Self { scales: lanes.mul(ranges, lanes.splat(1.0 / steps)), inverses, zero_points }
    }
}

/// Returns the even lanes of `a` and `b` as one vector, and their odd lanes as another. The compiler turns this
/// into shuffles.
#[inline(always)]
fn unzip<L: Lanes>(lanes: L, a: L::Vector, b: L::Vector) -> [L::Vector; 2] {
    let both = [lanes.to_line(a), lanes.to_line(b)];
    let mut even = [0.0; LANES];
    let mut odd = [0.0; LANES];
    for (lane, pair) in both.as_flattened().as_chunks().0.iter().enumerate() {
        [even[lane], odd[lane]] = *pair;
    }
    [lanes.load(&even), lanes.load(&odd)]
}
