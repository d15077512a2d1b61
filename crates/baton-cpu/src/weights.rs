//! A rank's weights, by their ids in the program.

use std::ops::Index;

use baton_model::Program;
use baton_model::program::{MatrixId, VectorId};
use baton_quant::Packed;

use crate::CpuError;
use crate::lanes::{Kernels, with_lanes};
use crate::matmul::{Bf16Matrix, HostMatrix, Matrix, PackedMatrix, RowOrder};
use crate::memory::Arena;
use crate::scratch::Threads;

/// Each entry is `None` until it is loaded.
pub(crate) struct Weights {
    arena: Arena,
    matrices: Vec<Option<Matrix>>,
    vectors: Vec<Option<Vec<f32>>>,
    /// The memory that the matrices take.
    bytes: usize,
}

impl Weights {
    pub(crate) fn new(program: &Program) -> Self {
        Self {
            arena: Arena::default(),
            matrices: program.matrices.iter().map(|_| None).collect(),
            vectors: vec![None; program.vectors.len()],
            bytes: 0,
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn set_bf16(
        &mut self,
        kernels: Kernels,
        threads: &mut Threads,
        id: MatrixId,
        source: HostMatrix<'_>,
    ) -> Result<(), CpuError> {
        let (arena, may_code) = (&mut self.arena, kernels.decodes_quickly());
        let matrix = with_lanes!(kernels, |lanes| Bf16Matrix::pack(lanes, threads, arena, source, may_code))?;
        self.set_matrix(id, Matrix::Bf16(matrix));
        Ok(())
    }

    pub(crate) fn set_packed(
        &mut self,
        kernels: Kernels,
        threads: &mut Threads,
        id: MatrixId,
        source: Packed<'_>,
        order: RowOrder,
    ) -> Result<(), CpuError> {
        let arena = &mut self.arena;
        let matrix = with_lanes!(kernels, |lanes| PackedMatrix::pack(lanes, threads, arena, source, order))?;
        self.set_matrix(id, Matrix::Packed(matrix));
        Ok(())
    }

    fn set_matrix(&mut self, id: MatrixId, matrix: Matrix) {
        self.bytes += matrix.bytes();
        self.matrices[id.0] = Some(matrix);
    }

    pub(crate) fn set_vector(&mut self, id: VectorId, values: &[f32]) {
        self.vectors[id.0] = Some(values.to_vec());
    }
}

impl Index<MatrixId> for Weights {
    type Output = Matrix;

    fn index(&self, id: MatrixId) -> &Matrix {
        self.matrices[id.0].as_ref().expect("every matrix is loaded before the first step")
    }
}

impl Index<VectorId> for Weights {
    type Output = [f32];

    fn index(&self, id: VectorId) -> &[f32] {
        self.vectors[id.0].as_ref().expect("every vector is loaded before the first step")
    }
}
