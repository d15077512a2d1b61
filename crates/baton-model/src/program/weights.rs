//! A program's weights, and the rows of the checkpoint's tensors that each is made of.

use std::ops::Range;

use super::Program;

/// `outputs` rows of `inputs` bf16 values, as transformers stores a linear layer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Matrix {
    /// The number of rows on this rank.
    pub outputs: usize,
    /// The length of a row. A multiple of 16.
    pub inputs: usize,
    /// Stacked in this order. A probe's weights are made up, and have none.
    pub(crate) parts: Vec<Part>,
}

/// A norm's weights or a bias, in f32.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vector {
    /// The number of values on this rank.
    pub length: usize,
    /// Joined in this order. A probe's weights are made up, and have none.
    pub(crate) parts: Vec<Part>,
}

/// Consecutive rows of one tensor. Each value of a vector counts as a row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    /// As transformers names it, without the leading `model.`.
    pub(crate) name: String,
    /// Those of the whole tensor.
    pub(crate) dimensions: Vec<usize>,
    pub(crate) rows: Range<usize>,
    /// Rows of zeros that follow, so that all ranks have the same number of rows.
    pub(crate) padding: usize,
}

impl Part {
    pub(super) fn whole(name: String, dimensions: &[usize]) -> Self {
        Self { name, dimensions: dimensions.to_vec(), rows: 0..dimensions[0], padding: 0 }
    }

    /// The number of values in a row.
    pub(crate) fn row_length(&self) -> usize {
        self.dimensions[1..].iter().product()
    }

    /// Its values among those of the whole tensor.
    pub(crate) fn values(&self) -> Range<usize> {
        self.rows.start * self.row_length()..self.rows.end * self.row_length()
    }
}

impl Matrix {
    /// The number of values.
    pub fn size(&self) -> usize {
        self.outputs * self.inputs
    }
}

impl Program {
    /// The bytes of the weights that this rank loads.
    pub fn weight_bytes(&self) -> usize {
        let in_matrices: usize = self.matrices.iter().map(Matrix::size).sum();
        let in_vectors: usize = self.vectors.iter().map(|vector| vector.length).sum();
        2 * in_matrices + 4 * in_vectors
    }

    /// All that this rank reads from the checkpoint.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &Part> {
        let of_matrices = self.matrices.iter().flat_map(|matrix| &matrix.parts);
        of_matrices.chain(self.vectors.iter().flat_map(|vector| &vector.parts))
    }
}
