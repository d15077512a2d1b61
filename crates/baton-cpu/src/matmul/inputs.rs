//! The rows that a matrix multiplies.

use super::{CHUNK_INPUTS, DIRECT_ROWS};
use crate::CpuError;
use crate::lanes::{LANES, Lanes};
use crate::memory::{Buffer, Parts};
use crate::tile::Strided;

/// Many rows are stored a chunk of columns at a time, in the order that they are read. A few are
/// stored whole.
pub(crate) struct Inputs {
    words: Buffer,
    layout: Layout,
}

#[derive(Clone, Copy, Default)]
struct Layout {
    rows: usize,
    width: usize,
    row_stride: usize,
    chunk_stride: usize,
}

impl Inputs {
    pub(crate) fn new(most_rows: usize, most_width: usize) -> Result<Self, CpuError> {
        Ok(Self {
            words: Buffer::new(most_rows * most_width.next_multiple_of(CHUNK_INPUTS))?,
            layout: Layout::default(),
        })
    }

    /// Starts over with `rows` rows of `width` inputs, all of which are to be written.
    pub(crate) fn rewrite<L: Lanes>(&mut self, _: L, rows: usize, width: usize) -> InputWriter<'_> {
        assert!(rows * width.next_multiple_of(CHUNK_INPUTS) <= self.words.len());
        let chunk = L::words(CHUNK_INPUTS);
        let (row_stride, chunk_stride) =
            if rows <= DIRECT_ROWS { (L::words(width), chunk) } else { (chunk, rows * chunk) };
        self.layout = Layout { rows, width, row_stride, chunk_stride };
        InputWriter { words: Parts::new(&mut self.words), layout: self.layout }
    }

    pub(crate) fn rows(&self) -> usize {
        self.layout.rows
    }

    /// The rows one after another, for checks.
    pub(crate) fn to_vec<L: Lanes>(&self, _: L) -> Vec<f32> {
        let Layout { rows, width, row_stride, chunk_stride } = self.layout;
        let value = |index: usize| {
            let (row, column) = (index / width, index % width);
            let word =
                column / CHUNK_INPUTS * chunk_stride + row * row_stride + L::words(column % CHUNK_INPUTS);
            let bits = self.words[word].to_bits();
            f32::from_bits(if L::PAIRED { bits >> (16 * (column % 2)) << 16 } else { bits })
        };
        (0..rows * width).map(value).collect()
    }

    pub(super) fn width(&self) -> usize {
        self.layout.width
    }

    /// Every row's part of one chunk, for reading only.
    #[inline(always)]
    pub(super) fn chunk(&self, chunk: usize) -> Strided {
        let start = self.words[chunk * self.layout.chunk_stride..].as_ptr().cast_mut();
        Strided { start, stride: self.layout.row_stride }
    }
}

pub(crate) struct InputWriter<'a> {
    words: Parts<'a, f32>,
    layout: Layout,
}

impl<'a> InputWriter<'a> {
    /// Writes the sixteen inputs of `row` from `column`, a multiple of sixteen.
    ///
    /// # Safety
    /// No other thread writes the same ones.
    #[inline(always)]
    pub(crate) unsafe fn write<L: Lanes>(&self, lanes: L, row: usize, column: usize, values: L::Vector) {
        // SAFETY: the caller's promise.
        lanes.store_inputs(unsafe { self.words::<L>(row, column) }, values);
    }

    /// The words that hold the sixteen inputs of `row` from `column`, as [`Lanes::store_inputs`] writes them.
    ///
    /// # Safety
    /// No other thread has the same ones.
    #[inline(always)]
    pub(crate) unsafe fn words<L: Lanes>(&self, row: usize, column: usize) -> &'a mut [f32] {
        let Layout { row_stride, chunk_stride, .. } = self.layout;
        let start = column / CHUNK_INPUTS * chunk_stride + row * row_stride + L::words(column % CHUNK_INPUTS);
        // SAFETY: the caller's promise.
        unsafe { self.words.part(start, L::words(LANES)) }
    }
}
