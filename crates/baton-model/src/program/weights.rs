//! A program's weights, and the values of the checkpoint's tensors that each is made of.

use std::ops::Range;
use std::sync::Arc;

use baton_quant::Encoding;

use super::Program;

/// `outputs` rows of `inputs` values, as transformers stores a linear layer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Matrix {
    /// The number of rows on this rank.
    pub outputs: usize,
    /// The length of a row. A multiple of 16.
    pub inputs: usize,
    /// `None` for bf16. All experts of one matmul have the same encoding.
    pub encoding: Option<Encoding>,
    /// The rows come from these parts, in order. A probe's weights are made up, so they have no parts.
    pub(crate) parts: Vec<TensorPart>,
}

/// A norm's weights, a bias or the like, in f32.
#[derive(Clone, Debug, PartialEq)]
pub struct Vector {
    /// The number of values on this rank.
    pub length: usize,
    /// The values come from these parts, in order. With no parts, every stored value counts as zero.
    pub(crate) parts: Vec<TensorPart>,
    pub(crate) adjustment: Adjustment,
}

/// Turns a stored value `x` into `(x + offset) × factor` as it loads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Adjustment {
    pub(crate) offset: f32,
    pub(crate) factor: f32,
}

impl Adjustment {
    pub(crate) const NONE: Self = Self { offset: 0.0, factor: 1.0 };
}

/// A strided view of one of the checkpoint's tensors: some consecutive rows of a matrix that lies within that tensor.
/// Each value of a vector counts as a row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TensorPart {
    /// The tensor's name in transformers, without the leading `model.`.
    pub(crate) name: String,
    /// The dimensions of the whole tensor.
    pub(crate) dimensions: Vec<usize>,
    /// The index of row 0's first value among all values of the tensor.
    pub(crate) origin: usize,
    /// The distance from a value to the same one in the next row, or in the next run of rows under a `pattern`.
    pub(crate) row_stride: usize,
    /// Set if the rows are not evenly spaced, but come in repeating runs. It has the offset of each row within a run.
    pub(crate) pattern: Option<Arc<[usize]>>,
    /// The distance between two neighbours in a row.
    pub(crate) column_stride: usize,
    pub(crate) row_length: usize,
    pub(crate) rows: Range<usize>,
    /// The number of rows of zeros after `rows`. They round a width up to 16, or give all ranks the same number of
    /// rows.
    pub(crate) padding: usize,
    /// Zeros that are inserted among the rows. Only image encoders have them, and those are neither quantized nor split
    /// among ranks.
    pub(crate) row_widening: Widening,
    /// Zeros that are inserted among the columns, with the same limits.
    pub(crate) column_widening: Widening,
}

/// Pads each run of `from` rows or columns with zeros to a length of `to`, since kernels take only multiples of 16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Widening {
    pub(crate) from: usize,
    pub(crate) to: usize,
}

impl Widening {
    pub(crate) const NONE: Self = Self { from: 1, to: 1 };

    /// The index that row or column `index` has after padding. Given the length of some whole runs, it returns their
    /// padded length.
    pub(crate) fn place(self, index: usize) -> usize {
        index / self.from * self.to + index % self.from
    }
}

impl TensorPart {
    /// All of a vector, or of a matrix that is stored row by row.
    pub(crate) fn whole(name: String, dimensions: &[usize]) -> Self {
        let row_length = dimensions[1..].iter().product();
        Self {
            name,
            dimensions: dimensions.to_vec(),
            origin: 0,
            row_stride: row_length,
            pattern: None,
            column_stride: 1,
            row_length,
            rows: 0..dimensions[0],
            padding: 0,
            row_widening: Widening::NONE,
            column_widening: Widening::NONE,
        }
    }

    /// Indexes the tensor's first dimension, as for one expert of a stack. The result is a vector or a matrix.
    pub(crate) fn entry(self, index: usize) -> Self {
        let inner = Self::whole(String::new(), &self.dimensions[1..]);
        Self { name: self.name, dimensions: self.dimensions, origin: index * self.row_stride, ..inner }
    }

    pub(crate) fn with_rows(self, rows: Range<usize>) -> Self {
        Self { origin: self.origin + rows.start * self.row_stride, rows: 0..rows.len(), ..self }
    }

    /// Every second row, from row `first` on.
    ///
    /// [`Self::rows_of_each`] could select the same rows. But this sets no `pattern`, and that is how a transposed
    /// quantized tensor is recognized. It also moves `origin`, which gives each half its own random weights.
    pub(crate) fn alternate_rows(self, first: usize) -> Self {
        let origin = self.origin + first * self.row_stride;
        Self { origin, row_stride: 2 * self.row_stride, rows: 0..self.rows.len() / 2, ..self }
    }

    /// The rows at the offsets `within` in every run of `period` rows, such as some rows of each head.
    pub(crate) fn rows_of_each(self, period: usize, within: impl Iterator<Item = usize>) -> Self {
        let pattern: Arc<[usize]> = within.map(|row| row * self.row_stride).collect();
        let rows = 0..self.rows.len() / period * pattern.len();
        Self { row_stride: period * self.row_stride, pattern: Some(pattern), rows, ..self }
    }

    /// The first `length` rows of every run of `period` rows, with each such run transposed.
    pub(crate) fn each_transposed(self, period: usize, length: usize) -> Self {
        Self {
            row_stride: period * self.row_stride,
            pattern: Some((0..self.row_length).map(|column| column * self.column_stride).collect()),
            column_stride: self.row_stride,
            row_length: length,
            rows: 0..self.rows.len() / period * self.row_length,
            ..self
        }
    }

    /// One value of each row, as a vector.
    pub(crate) fn column(self, index: usize) -> Self {
        Self { origin: self.origin + index * self.column_stride, row_length: 1, ..self }
    }

    /// The whole tensor that this is a view of.
    pub(crate) fn tensor(&self) -> Self {
        Self::whole(self.name.clone(), &self.dimensions)
    }

    pub(crate) fn transposed(self) -> Self {
        Self {
            row_stride: self.column_stride,
            column_stride: self.row_stride,
            row_length: self.rows.len(),
            rows: 0..self.row_length,
            ..self
        }
    }

    /// The number of rows that the part takes in a matrix, including rows of zeros.
    pub(crate) fn height(&self) -> usize {
        self.row_widening.place(self.rows.len()) + self.padding
    }

    /// The length of a row in that matrix, including columns of zeros.
    pub(crate) fn width(&self) -> usize {
        self.column_widening.place(self.row_length)
    }

    /// The number of values that come from the tensor.
    pub(crate) fn len(&self) -> usize {
        self.rows.len() * self.row_length
    }

    /// The index in the tensor of the part's value number `index`.
    pub(crate) fn place(&self, index: usize) -> usize {
        let (row, column) = (self.rows.start + index / self.row_length, index % self.row_length);
        let row_start = match &self.pattern {
            None => row * self.row_stride,
            Some(pattern) => row / pattern.len() * self.row_stride + pattern[row % pattern.len()],
        };
        self.origin + row_start + column * self.column_stride
    }

    /// The smallest range of the tensor that holds all the part's values. The part must not be empty.
    pub(crate) fn span(&self) -> Range<usize> {
        let starts = || (0..self.rows.len()).map(|row| self.place(row * self.row_length));
        let row_span = (self.row_length - 1) * self.column_stride + 1;
        starts().min().unwrap_or(0)..starts().max().unwrap_or(0) + row_span
    }

    /// Copies the part's values into `into`. `stored` holds the tensor's values from index `first` on.
    pub(crate) fn pick<T: Copy>(&self, stored: &[T], first: usize, into: &mut [T]) {
        for (row, values) in into.chunks_exact_mut(self.row_length).enumerate() {
            let start = self.place(row * self.row_length) - first;
            for (value, stored) in values.iter_mut().zip(stored[start..].iter().step_by(self.column_stride)) {
                *value = *stored;
            }
        }
    }

    /// Whether the part's values are consecutive in the tensor.
    pub(crate) fn is_contiguous(&self) -> bool {
        self.column_stride == 1 && self.row_stride == self.row_length && self.pattern.is_none()
    }
}

impl Matrix {
    /// The number of values.
    pub fn size(&self) -> usize {
        self.outputs * self.inputs
    }

    /// The size of the matrix as it is loaded, before a device lays it out.
    pub fn bytes(&self) -> usize {
        self.outputs * self.encoding.map_or(2 * self.inputs, |encoding| encoding.row_bytes(self.inputs))
    }
}

impl Program {
    /// The bytes of the weights that this rank loads.
    pub fn weight_bytes(&self) -> usize {
        let in_matrices: usize = self.matrices.iter().map(Matrix::bytes).sum();
        let in_vectors: usize = self.vectors.iter().map(|vector| vector.length).sum();
        in_matrices + 4 * in_vectors
    }

    /// Every part that this rank reads from the checkpoint.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &TensorPart> {
        let of_matrices = self.matrices.iter().flat_map(|matrix| &matrix.parts);
        of_matrices.chain(self.vectors.iter().flat_map(|vector| &vector.parts))
    }
}
