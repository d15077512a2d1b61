//! How kernels read their inputs and write their results.

use std::ops::Range;

use crate::kernels::matmul_inputs::InputWriter;
use crate::kernels::{Scratch, Threads};
use crate::lanes::{LANES, Lanes, Line, lines, lines_mut, prefetch_far};
use crate::memory::SharedSlice;

/// The rows that a thread takes at once in work that is light for each row.
pub(crate) const ROW_GRAIN: usize = 8;

/// A buffer's values in f32, with a row for each live token, or for each of their choices of an expert.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub(crate) values: &'a [f32],
    pub(crate) count: usize,
    pub(crate) width: usize,
    pub(crate) stride: usize,
}

impl<'a> Rows<'a> {
    #[inline(always)]
    pub(crate) fn row(&self, index: usize) -> &'a [f32] {
        &self.values[index * self.stride..][..self.width]
    }

    #[inline(always)]
    pub(crate) fn lines(&self, index: usize) -> &'a [Line] {
        lines(self.row(index))
    }

    /// The address of a value, for a prefetch. It may lie past the end.
    #[inline(always)]
    pub(crate) fn address(&self, row: usize, column: usize) -> *const f32 {
        self.values.as_ptr().wrapping_add(row * self.stride + column)
    }
}

/// Where a kernel writes its results. A writer can also add them to a residual, or convert them to a matmul's
/// inputs, so every kernel can be fused with those steps without knowing of it.
pub(crate) enum Writer<'a> {
    /// Stores them in f32, in rows that are `stride` apart.
    Store { to: SharedSlice<'a, f32>, stride: usize },
    /// Multiplies them by `scale`, and adds that to the f32 rows that are already there.
    Add { to: SharedSlice<'a, f32>, stride: usize, scale: f32 },
    /// Stores them as the inputs of a matmul.
    Inputs(InputWriter<'a>),
}

impl<'a> Writer<'a> {
    pub(crate) fn store(to: &'a mut [f32], stride: usize) -> Self {
        Self::Store { to: SharedSlice::new(to), stride }
    }

    /// Writes the sixteen results of `row` from `column`, a multiple of sixteen.
    ///
    /// # Safety
    /// No other thread writes the same results.
    #[inline(always)]
    pub(crate) unsafe fn write<L: Lanes>(&self, lanes: L, row: usize, column: usize, values: L::Vector) {
        // SAFETY: guaranteed by the caller.
        unsafe {
            match self {
                Self::Store { to, stride } => {
                    lanes.store(&mut lines_mut(to.part(row * stride + column, LANES))[0], values);
                }
                Self::Add { to, stride, scale } => {
                    let line = &mut lines_mut(to.part(row * stride + column, LANES))[0];
                    let sum = lanes.mul_then_add(values, lanes.splat(*scale), lanes.load(line));
                    lanes.store(line, sum);
                }
                Self::Inputs(to) => to.write(lanes, row, column, values),
            }
        }
    }

    /// Prefetches the line to which the results of `row` from `column` will be written.
    #[inline(always)]
    pub(crate) fn prefetch<L: Lanes>(&self, row: usize, column: usize) {
        prefetch_far(match self {
            Self::Store { to, stride } | Self::Add { to, stride, .. } => to.address(row * stride + column),
            Self::Inputs(to) => to.address::<L>(row, column),
        });
    }

    /// Writes `values` as the results of `row` from `column`.
    ///
    /// # Safety
    /// As for [`Self::write`].
    #[inline(always)]
    pub(crate) unsafe fn write_all<L: Lanes>(&self, lanes: L, row: usize, column: usize, values: &[f32]) {
        for (index, line) in lines(values).iter().enumerate() {
            // SAFETY: guaranteed by the caller.
            unsafe { self.write(lanes, row, column + index * LANES, lanes.load(line)) };
        }
    }
}

/// Shares `count` rows among the threads. Mark `work` `#[inline(always)]`, so that it is compiled for `lanes`.
#[inline(always)]
pub(crate) fn for_rows<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    count: usize,
    work: impl Fn(&mut Scratch, Range<usize>) + Sync,
) {
    threads.run(count, ROW_GRAIN, &|scratch, rows| {
        lanes.enter(
            #[inline(always)]
            || work(scratch, rows),
        );
    });
}

/// Writes `count` rows to `to`. `row` gives the values of each.
pub(crate) fn copy_rows<'a, L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    count: usize,
    row: impl Fn(usize) -> &'a [f32] + Sync,
    to: &Writer<'_>,
) {
    for_rows(
        lanes,
        threads,
        count,
        #[inline(always)]
        |_, rows| {
            for index in rows {
                // SAFETY: only this task writes this row.
                unsafe { to.write_all(lanes, index, 0, row(index)) };
            }
        },
    );
}
