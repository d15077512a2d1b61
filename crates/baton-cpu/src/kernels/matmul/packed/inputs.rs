//! The rows that a quantized matrix multiplies, cut into blocks.
//!
//! Each block of each row becomes a [record](super::records). Records lie in the order in which the kernel reads
//! them: by band, then by block, then by row.

use std::ops::Range;

use super::codes::Method;
use super::matrix::PackedMatrix;
use super::records::{Records, SUMMARY_WORDS};
use super::rounding::{keep_as_bf16, round_to_bytes};
use crate::CpuError;
use crate::kernels::Threads;
use crate::kernels::matmul::tiling::Tiling;
use crate::kernels::matmul_inputs::InputView;
use crate::kernels::rows::for_rows;
use crate::lanes::{LANES, Lanes, lines};
use crate::memory::{Buffer, SharedSlice};

/// A buffer for the records of one matmul's inputs. It is reused from one operation to the next.
pub(crate) struct QuantizedInputs {
    words: Buffer,
}

impl QuantizedInputs {
    pub(crate) fn new(max_rows: usize, max_width: usize) -> Result<Self, CpuError> {
        Ok(Self { words: Buffer::new(RecordLayout::room(max_rows, max_width))? })
    }

    /// Replaces the contents with the records of `inputs`. A few rows are converted on the calling thread alone, so
    /// a small decode step waits for no other thread.
    pub(in crate::kernels::matmul) fn fill<L: Lanes>(
        &mut self,
        lanes: L,
        threads: &mut Threads,
        matrix: &PackedMatrix,
        inputs: InputView<'_>,
        tiling: Tiling,
    ) -> RecordView<'_> {
        assert_eq!(inputs.width(), matrix.inputs());
        let layout = RecordLayout::new::<L>(matrix, 0, tiling);
        let words = SharedSlice::new(&mut self.words);
        for_rows(
            lanes,
            threads,
            inputs.rows(),
            #[inline(always)]
            |scratch, rows| {
                let values = &mut scratch.row[..inputs.width()];
                for row in rows {
                    inputs.read_row::<L>(row, values);
                    // SAFETY: only this task writes this row.
                    unsafe { layout.write_row(lanes, matrix, row, values, &words) };
                }
            },
        );
        RecordView { words: &self.words, layout }
    }
}

/// Where the records of one product lie.
#[derive(Clone, Copy, Default)]
pub(in crate::kernels::matmul) struct RecordLayout {
    /// The first word.
    start: usize,
    rows: usize,
    band_rows: usize,
    blocks: usize,
    record_words: usize,
}

impl RecordLayout {
    /// The most words that rows of `width` take, for any matrix and kernel set.
    pub(in crate::kernels::matmul) fn room(rows: usize, width: usize) -> usize {
        rows * width.div_ceil(LANES) * (LANES + SUMMARY_WORDS)
    }

    pub(in crate::kernels::matmul) fn new<L: Lanes>(
        matrix: &PackedMatrix,
        start: usize,
        tiling: Tiling,
    ) -> Self {
        let Tiling { rows, band_rows, .. } = tiling;
        let block = matrix.layout.block;
        let words = if matrix.form.method == Method::Bf16 { L::words(block) } else { block / 4 };
        Self { start, rows, band_rows, blocks: matrix.layout.blocks(), record_words: words + SUMMARY_WORDS }
    }

    /// The index of the word after the last record.
    pub(in crate::kernels::matmul) fn end(&self) -> usize {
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
    pub(in crate::kernels::matmul) unsafe fn write_row<L: Lanes>(
        &self,
        lanes: L,
        matrix: &PackedMatrix,
        row: usize,
        values: &[f32],
        words: &SharedSlice<'_, f32>,
    ) {
        let band_start = row - row % self.band_rows;
        let first = self.row_start(band_start) + (row - band_start) * self.record_words;
        let stride = self.band_rows.min(self.rows - band_start) * self.record_words;
        let size = matrix.layout.block;
        for first_block in (0..self.blocks).step_by(LANES) {
            let columns = first_block * size..values.len().min((first_block + LANES) * size);
            let mut reordered;
            let values = if matrix.order.is_empty() {
                &values[columns]
            } else {
                reordered = [0.0; 32 * LANES];
                for (to, &input) in reordered.iter_mut().zip(&matrix.order[columns.clone()]) {
                    *to = values[input as usize];
                }
                &reordered[..columns.len()]
            };
            let start = first + first_block * stride;
            // SAFETY: guaranteed by the caller.
            let records = unsafe { Records::new(words, start, stride, self.record_words) };
            match (matrix.form.method, size) {
                (Method::Bf16, _) => keep_as_bf16(lanes, lines(values), records),
                (Method::Bytes(_), 32) => round_to_bytes::<L, 2>(lanes, matrix, lines(values), records),
                (Method::Bytes(_), _) => round_to_bytes::<L, 1>(lanes, matrix, lines(values), records),
            }
        }
    }
}

/// The records of one product, as its kernel reads them.
#[derive(Clone, Copy)]
pub(in crate::kernels::matmul) struct RecordView<'a> {
    pub(in crate::kernels::matmul) words: &'a [f32],
    pub(in crate::kernels::matmul) layout: RecordLayout,
}

impl<'a> RecordView<'a> {
    /// The records of the band that has these `rows`.
    pub(in crate::kernels::matmul) fn band(&self, rows: Range<usize>) -> &'a [f32] {
        &self.words[self.layout.row_start(rows.start)..self.layout.row_start(rows.end)]
    }
}
