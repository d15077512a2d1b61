//! A weight matrix in the CPU's layout, either in bf16 or quantized.

use super::packed::PackedMatrix;
use super::panels::Bf16Matrix;
use crate::lanes::{LANES, Lanes};
use crate::memory::Buffer;

pub(crate) enum Matrix {
    Bf16(Bf16Matrix),
    Packed(PackedMatrix),
}

impl Matrix {
    pub(crate) fn outputs(&self) -> usize {
        match self {
            Self::Bf16(matrix) => matrix.outputs,
            Self::Packed(matrix) => matrix.outputs,
        }
    }

    pub(crate) fn inputs(&self) -> usize {
        match self {
            Self::Bf16(matrix) => matrix.inputs,
            Self::Packed(matrix) => matrix.inputs(),
        }
    }

    /// The memory that the matrix takes. A matmul reads all of it.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Bf16(matrix) => matrix.bytes(),
            Self::Packed(matrix) => matrix.bytes(),
        }
    }

    /// The address of the weights.
    #[cfg(test)]
    pub(crate) fn start(&self) -> *const f32 {
        match self {
            Self::Bf16(matrix) => matrix.blocks.as_ptr(),
            Self::Packed(matrix) => matrix.units.as_ptr(),
        }
    }

    /// Gives up the memory that the matrix took from its arena.
    pub(crate) fn into_buffer(self) -> Buffer {
        match self {
            Self::Bf16(matrix) => matrix.blocks,
            Self::Packed(matrix) => matrix.units,
        }
    }

    /// Writes the weights of one output to `row`. This is how a tied head serves as the embedding.
    pub(crate) fn read_row<L: Lanes>(&self, lanes: L, output: usize, row: &mut [f32]) {
        match self {
            Self::Bf16(matrix) => matrix.read_row(output, row),
            Self::Packed(matrix) => matrix.read_row(lanes, output, row),
        }
    }
}

/// The order in which a matrix's panels are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowOrder {
    Plain,
    /// The matrix stacks a gate and an up projection, and their panels alternate. One task then has both factors of
    /// its outputs, and can apply the activation itself.
    Gated,
}

impl RowOrder {
    /// The first output of a `panel`, in a matrix of that many `outputs`.
    pub(super) fn first_output(self, panel: usize, outputs: usize) -> usize {
        match self {
            Self::Plain => panel * LANES,
            Self::Gated => panel / 2 * LANES + panel % 2 * outputs / 2,
        }
    }
}
