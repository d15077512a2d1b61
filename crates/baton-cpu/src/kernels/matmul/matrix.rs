//! A weight matrix in the CPU's layout, either in bf16 or quantized.

use super::packed::{self, PackedMatrix};
use super::panels::Bf16Matrix;
use super::tiling::{TaskLimits, Tiling};
use super::{TASK_PANELS, TASK_ROWS, UNIT_PANELS};
use crate::lanes::{Lanes, TILE_ROWS};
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

    /// Cuts the product of this matrix and `rows` rows of inputs into tasks for `threads` threads.
    pub(super) fn tiling(&self, rows: usize, threads: usize) -> Tiling {
        let limits = match self {
            Self::Bf16(_) => {
                TaskLimits { max_rows: TASK_ROWS, tile_rows: TILE_ROWS, max_units: TASK_PANELS / UNIT_PANELS }
            }
            Self::Packed(_) => {
                TaskLimits { max_rows: packed::BAND_ROWS, tile_rows: packed::TILE_ROWS, max_units: 1 }
            }
        };
        Tiling::new(limits, self.outputs(), rows, threads)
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
