//! The inputs of a matmul: rows of activations, rounded to bf16 and laid out in the order in which its kernels read
//! them.

use crate::CpuError;
use crate::kernels::tile::Strided;
use crate::lanes::{LANES, Lanes, line_of, lines, lines_mut, operand};
use crate::memory::{Buffer, SharedSlice};

/// The number of inputs whose weights the matmul's `staged` kernel decodes at once.
pub(super) const CHUNK_INPUTS: usize = 192;

/// Up to this many rows, the matmul's `direct` kernel is faster than the `staged` one.
pub(super) const DIRECT_ROWS: usize = 4;

/// A buffer of matmul inputs, which is reused from one operation to the next.
pub(crate) struct Inputs {
    words: Buffer,
    layout: InputLayout,
}

/// Where each input lies. Up to [`DIRECT_ROWS`] rows are stored whole, one after another. More rows are stored in
/// chunks of [`CHUNK_INPUTS`] columns: the first chunk of every row, then the second, and so on.
#[derive(Clone, Copy, Default)]
pub(super) struct InputLayout {
    /// The first word.
    start: usize,
    rows: usize,
    width: usize,
    row_stride: usize,
    chunk_stride: usize,
}

impl InputLayout {
    /// The most words that rows of `width` take, in any kernel set.
    pub(super) fn room(rows: usize, width: usize) -> usize {
        rows * width.next_multiple_of(CHUNK_INPUTS)
    }

    pub(super) fn new<L: Lanes>(start: usize, rows: usize, width: usize) -> Self {
        let chunk = L::words(CHUNK_INPUTS);
        let (row_stride, chunk_stride) =
            if rows <= DIRECT_ROWS { (L::words(width), chunk) } else { (chunk, rows * chunk) };
        Self { start, rows, width, row_stride, chunk_stride }
    }

    /// The word that holds one input.
    #[inline(always)]
    pub(super) fn word<L: Lanes>(&self, row: usize, column: usize) -> usize {
        let chunk_start = self.start + column / CHUNK_INPUTS * self.chunk_stride;
        chunk_start + row * self.row_stride + L::words(column % CHUNK_INPUTS)
    }
}

impl Inputs {
    pub(crate) fn new(max_rows: usize, max_width: usize) -> Result<Self, CpuError> {
        Ok(Self {
            words: Buffer::new(InputLayout::room(max_rows, max_width))?,
            layout: InputLayout::default(),
        })
    }

    /// Discards the contents, and returns a writer for `rows` rows of `width` inputs. The caller must write them
    /// all.
    pub(crate) fn rewrite<L: Lanes>(&mut self, _: L, rows: usize, width: usize) -> InputWriter<'_> {
        assert!(InputLayout::room(rows, width) <= self.words.len());
        self.layout = InputLayout::new::<L>(0, rows, width);
        InputWriter { words: SharedSlice::new(&mut self.words), layout: self.layout }
    }

    pub(crate) fn rows(&self) -> usize {
        self.layout.rows
    }

    /// The rows one after another, for checks.
    pub(crate) fn to_vec<L: Lanes>(&self, _: L) -> Vec<f32> {
        let InputLayout { rows, width, .. } = self.layout;
        let mut values = vec![0.0; rows * width];
        for row in 0..rows {
            self.view().read_row::<L>(row, &mut values[row * width..][..width]);
        }
        values
    }

    pub(super) fn view(&self) -> InputView<'_> {
        InputView { words: &self.words, layout: self.layout }
    }
}

/// The rows of one product, as its kernels read them.
#[derive(Clone, Copy)]
pub(super) struct InputView<'a> {
    pub(super) words: &'a [f32],
    pub(super) layout: InputLayout,
}

impl InputView<'_> {
    pub(super) fn rows(&self) -> usize {
        self.layout.rows
    }

    pub(super) fn width(&self) -> usize {
        self.layout.width
    }

    /// Writes one row to `values`, which has its width.
    #[inline(always)]
    pub(super) fn read_row<L: Lanes>(&self, row: usize, values: &mut [f32]) {
        for (chunk, values) in values.chunks_mut(CHUNK_INPUTS).enumerate() {
            let words = &self.words[self.layout.word::<L>(row, chunk * CHUNK_INPUTS)..];
            for (line, words) in lines_mut(values).iter_mut().zip(words.chunks_exact(L::words(LANES))) {
                *line = if L::PAIRED {
                    let halves: [u16; LANES] = bytemuck::cast(words.as_chunks::<{ LANES / 2 }>().0[0]);
                    line_of(halves, operand::widen)
                } else {
                    lines(words)[0]
                };
            }
        }
    }

    /// Copies the stored words of one row to `to`, which must have exactly their length.
    pub(super) fn copy_row<L: Lanes>(&self, row: usize, to: &mut [f32]) {
        for (chunk, to) in to.chunks_mut(L::words(CHUNK_INPUTS)).enumerate() {
            to.copy_from_slice(&self.words[self.layout.word::<L>(row, chunk * CHUNK_INPUTS)..][..to.len()]);
        }
    }

    /// Every row's part of one chunk, for reading only.
    #[inline(always)]
    pub(super) fn chunk(&self, chunk: usize) -> Strided {
        let start = self.words[self.layout.start + chunk * self.layout.chunk_stride..].as_ptr().cast_mut();
        Strided { start, stride: self.layout.row_stride }
    }
}

pub(crate) struct InputWriter<'a> {
    words: SharedSlice<'a, f32>,
    layout: InputLayout,
}

impl<'a> InputWriter<'a> {
    /// Writes the sixteen inputs of `row` from `column`, a multiple of sixteen.
    ///
    /// # Safety
    /// No other thread writes the same ones.
    #[inline(always)]
    pub(crate) unsafe fn write<L: Lanes>(&self, lanes: L, row: usize, column: usize, values: L::Vector) {
        // SAFETY: guaranteed by the caller.
        lanes.store_inputs(unsafe { self.words::<L>(row, column) }, values);
    }

    /// Where an input will be written.
    #[inline(always)]
    pub(crate) fn address<L: Lanes>(&self, row: usize, column: usize) -> *const f32 {
        self.words.address(self.layout.word::<L>(row, column))
    }

    /// The words that hold the sixteen inputs of `row` from `column`, as [`Lanes::store_inputs`] writes them.
    ///
    /// # Safety
    /// No other thread has the same ones.
    #[inline(always)]
    pub(crate) unsafe fn words<L: Lanes>(&self, row: usize, column: usize) -> &'a mut [f32] {
        // SAFETY: guaranteed by the caller.
        unsafe { self.words.part(self.layout.word::<L>(row, column), L::words(LANES)) }
    }
}
