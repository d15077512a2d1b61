//! The rows that a quantized matrix multiplies, cut into blocks.
//!
//! A block of a row is a record: its inputs as bytes or as bf16, and then a [`Summary`]. Nothing in it
//! depends on another row. Records lie in the order in which they are read: by band, by block, and by row.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_slice_mut};

use super::codes::Method;
use super::matrix::PackedMatrix;
use crate::CpuError;
use crate::lanes::{LANES, Lanes, lines};
use crate::matmul::inputs::InputView;
use crate::matmul::product::Tiling;
use crate::memory::{Buffer, Parts};
use crate::rows::for_rows;
use crate::scratch::Threads;

/// Where a product with a quantized matrix makes its own copy of its inputs.
pub(crate) struct Blocks {
    words: Buffer,
}

impl Blocks {
    pub(crate) fn new(most_rows: usize, most_width: usize) -> Result<Self, CpuError> {
        Ok(Self { words: Buffer::new(BlockLayout::room(most_rows, most_width))? })
    }

    /// Starts over with `inputs`. The calling thread does a few rows alone, so a decode waits for no other.
    pub(in crate::matmul) fn fill<L: Lanes>(
        &mut self,
        lanes: L,
        threads: &mut Threads,
        matrix: &PackedMatrix,
        inputs: InputView<'_>,
        tiling: Tiling,
    ) -> BlockView<'_> {
        assert_eq!(inputs.width(), matrix.inputs());
        let (layout, words) = (BlockLayout::new::<L>(matrix, 0, tiling), Parts::new(&mut self.words));
        for_rows(
            lanes,
            threads,
            inputs.rows(),
            #[inline(always)]
            |scratch, rows| {
                let values = &mut scratch.row[..inputs.width()];
                for row in rows {
                    inputs.read_row::<L>(row, values);
                    // SAFETY: each row is one task's.
                    unsafe { layout.write_row(lanes, matrix, row, values, &words) };
                }
            },
        );
        BlockView { words: &self.words, layout }
    }
}

/// What a product needs to know of a block besides its inputs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Summary {
    /// The bits of the integer that a dot product starts from, which cancels the bias of the weights. With a
    /// zero point, the start differs among outputs, and these are two i16: that point, and the sum of the steps.
    pub(super) start: f32,
    /// What the bytes are multiplied by.
    pub(super) scale: f32,
    /// The sum of the inputs, which the weights' offset multiplies.
    pub(super) total: f32,
}

pub(super) const SUMMARY_WORDS: usize = size_of::<Summary>() / 4;

/// Where the records of one product lie.
#[derive(Clone, Copy, Default)]
pub(in crate::matmul) struct BlockLayout {
    /// The first word.
    start: usize,
    rows: usize,
    band_rows: usize,
    blocks: usize,
    record_words: usize,
}

impl BlockLayout {
    /// The most words that rows of `width` take, for any matrix and kernel set.
    pub(in crate::matmul) fn room(rows: usize, width: usize) -> usize {
        rows * width.div_ceil(LANES) * (LANES + SUMMARY_WORDS)
    }

    pub(in crate::matmul) fn new<L: Lanes>(matrix: &PackedMatrix, start: usize, tiling: Tiling) -> Self {
        let Tiling { rows, band_rows, .. } = tiling;
        let block = matrix.layout.block;
        let words = if matrix.form.method == Method::Bf16 { L::words(block) } else { block / 4 };
        Self { start, rows, band_rows, blocks: matrix.layout.blocks(), record_words: words + SUMMARY_WORDS }
    }

    /// The word after the last.
    pub(in crate::matmul) fn end(&self) -> usize {
        self.row_start(self.rows)
    }

    fn row_start(&self, row: usize) -> usize {
        self.start + row * self.blocks * self.record_words
    }

    /// Writes the records of one `row`, whose `values` are bf16 and in the order of the inputs.
    ///
    /// # Safety
    /// No other thread writes the same row of `words`.
    #[inline(always)]
    pub(in crate::matmul) unsafe fn write_row<L: Lanes>(
        &self,
        lanes: L,
        matrix: &PackedMatrix,
        row: usize,
        values: &[f32],
        words: &Parts<'_, f32>,
    ) {
        let band_start = row - row % self.band_rows;
        let first = self.row_start(band_start) + (row - band_start) * self.record_words;
        let stride = self.band_rows.min(self.rows - band_start) * self.record_words;
        let (size, form) = (matrix.layout.block, matrix.form);
        let mut reordered = [0.0; 32];
        for block in 0..self.blocks {
            let values = if matrix.order.is_empty() {
                &values[block * size..][..size]
            } else {
                for (to, &input) in reordered.iter_mut().zip(&matrix.order[block * size..][..size]) {
                    *to = values[input as usize];
                }
                &reordered[..size]
            };
            // SAFETY: the caller's promise.
            let record = unsafe { words.part(first + block * stride, self.record_words) };
            let (inputs, summary) = record.split_last_chunk_mut().expect("a record ends in a summary");
            *summary = cast::<Summary, [f32; SUMMARY_WORDS]>(match (form.method, size) {
                (Method::Bf16, _) => keep_as_bf16(lanes, values, inputs),
                (Method::Bytes(_), 32) => round_to_bytes::<32>(values, matrix, inputs),
                (Method::Bytes(_), _) => round_to_bytes::<16>(values, matrix, inputs),
            });
        }
    }
}

#[inline(always)]
fn keep_as_bf16<L: Lanes>(lanes: L, values: &[f32], to: &mut [f32]) -> Summary {
    let values = lanes.load(&lines(values)[0]);
    lanes.store_inputs(to, values);
    Summary { start: 0.0, scale: 1.0, total: lanes.total(values) }
}

/// Rounds each value to a whole number of steps, and stores that number less the zero point.
#[inline(always)]
fn round_to_bytes<const N: usize>(values: &[f32], matrix: &PackedMatrix, to: &mut [f32]) -> Summary {
    let (values, bytes) = (&values[..N], &mut cast_slice_mut::<f32, i8>(to)[..N]);
    // Compared by their bits, a NaN is the largest of all, so it reaches the scale and all of the row's results.
    let (range, middle, steps) = if matrix.takes_zero_points() {
        let (mut highest, mut lowest) = (0, (-0.0f32).to_bits());
        for value in values {
            highest = value.to_bits().cast_signed().max(highest);
            lowest = value.to_bits().max(lowest);
        }
        let (highest, lowest) = (f32::from_bits(highest.cast_unsigned()), f32::from_bits(lowest));
        // One step is spare, since the zero point is rounded too.
        (highest - lowest, 0.5 * (highest + lowest), 253.0)
    } else {
        let mut largest = 0;
        for value in values {
            largest = value.abs().to_bits().max(largest);
        }
        (f32::from_bits(largest), 0.0, 127.0)
    };
    let scale = if range.is_finite() { range * (1.0 / steps) } else { f32::NAN };
    // A value that is not zero is at least `operand::LEAST`, so this is finite.
    let inverse = if range == 0.0 { 0.0 } else { steps / range };
    let (zero_point, mut sum) = (round(middle * inverse), 0i32);
    for (byte, value) in bytes.iter_mut().zip(values) {
        let whole = round(value * inverse);
        *byte = whole.wrapping_sub(zero_point) as i8;
        sum = sum.wrapping_add(whole);
    }
    let start = if matrix.takes_zero_points() {
        zero_point & 0xffff | sum << 16
    } else {
        sum.wrapping_mul(-matrix.form.bias)
    };
    Summary { start: f32::from_bits(start.cast_unsigned()), scale, total: sum as f32 * scale }
}

/// The nearest whole number to a small `value`, in instructions that every processor has for vectors.
#[inline(always)]
fn round(value: f32) -> i32 {
    /// Adding this leaves no bits for a fraction.
    const ROUNDER: f32 = 12_582_912.0;
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed()
}

/// The records of one product, as its kernel reads them.
#[derive(Clone, Copy)]
pub(in crate::matmul) struct BlockView<'a> {
    pub(in crate::matmul) words: &'a [f32],
    pub(in crate::matmul) layout: BlockLayout,
}

impl<'a> BlockView<'a> {
    /// The records of the band that has these `rows`.
    pub(in crate::matmul) fn band(&self, rows: Range<usize>) -> &'a [f32] {
        &self.words[self.layout.row_start(rows.start)..self.layout.row_start(rows.end)]
    }
}
