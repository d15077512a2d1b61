//! A rank's weights, by their ids in the program.

use std::ops::Index;

use baton_model::Program;
use baton_model::program::{MatrixId, VectorId};
use baton_quant::Packed;

use crate::CpuError;
use crate::kernels::Threads;
use crate::kernels::matmul::{Bf16Matrix, HostMatrix, Matrix, PackedMatrix, RowOrder};
use crate::lanes::{Kernels, with_lanes};
use crate::memory::Arena;

/// An entry is empty until it is loaded. A matrix that is loaded again reuses the old one's memory, if it packs to
/// the same size.
pub(crate) struct Weights {
    arena: Arena,
    /// The matrix of a `HeadMatMul` has a part for each head, and any other has one part.
    matrices: Vec<Vec<Matrix>>,
    vectors: Vec<Option<Vec<f32>>>,
    /// The memory that the matrices take.
    bytes: usize,
}

impl Weights {
    pub(crate) fn new(program: &Program) -> Self {
        Self {
            arena: Arena::default(),
            matrices: program.matrices.iter().map(|_| Vec::new()).collect(),
            vectors: vec![None; program.vectors.len()],
            bytes: 0,
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The part of [`Self::bytes`] that one matrix takes.
    pub(crate) fn bytes_of(&self, id: MatrixId) -> usize {
        self.matrices[id.0].iter().map(Matrix::bytes).sum()
    }

    /// The matrix of each head of a `HeadMatMul`.
    pub(crate) fn heads(&self, id: MatrixId) -> &[Matrix] {
        &self.matrices[id.0]
    }

    /// Cuts the rows of `source` into equal `parts`, and packs each.
    pub(crate) fn set_bf16(
        &mut self,
        kernels: Kernels,
        threads: &mut Threads,
        id: MatrixId,
        source: HostMatrix<'_>,
        parts: usize,
    ) -> Result<(), CpuError> {
        self.unload(id);
        let arena = &mut self.arena;
        let may_code = kernels.decodes_quickly();
        let mut packed = Vec::new();
        let length = source.values.len() / parts;
        for part in 0..parts {
            let source = HostMatrix { values: &source.values[part * length..][..length], ..source };
            let matrix =
                with_lanes!(kernels, |lanes| Bf16Matrix::pack(lanes, threads, arena, source, may_code))?;
            packed.push(Matrix::Bf16(matrix));
        }
        self.set_matrix(id, packed);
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
        self.unload(id);
        let arena = &mut self.arena;
        let matrix = with_lanes!(kernels, |lanes| PackedMatrix::pack(lanes, threads, arena, source, order))?;
        self.set_matrix(id, vec![Matrix::Packed(matrix)]);
        Ok(())
    }

    fn unload(&mut self, id: MatrixId) {
        self.bytes -= self.bytes_of(id);
        for part in self.matrices[id.0].drain(..) {
            self.arena.give_back(part.into_buffer());
        }
    }

    fn set_matrix(&mut self, id: MatrixId, parts: Vec<Matrix>) {
        self.matrices[id.0] = parts;
        self.bytes += self.bytes_of(id);
        // A spare is left over if the new weights packed to a different size than the old ones.
        self.arena.free_spares();
    }

    pub(crate) fn set_vector(&mut self, id: VectorId, values: &[f32]) {
        self.vectors[id.0] = Some(values.to_vec());
    }
}

impl Index<MatrixId> for Weights {
    type Output = Matrix;

    fn index(&self, id: MatrixId) -> &Matrix {
        self.matrices[id.0].first().expect("every matrix is loaded before the first step")
    }
}

impl Index<VectorId> for Weights {
    type Output = [f32];

    fn index(&self, id: VectorId) -> &[f32] {
        self.vectors[id.0].as_ref().expect("every vector is loaded before the first step")
    }
}

#[cfg(test)]
mod tests {
    use baton_model::Checkpoint;
    use half::bf16;

    use super::*;
    use crate::kernels::start_threads;
    use crate::tests::best;

    #[test]
    fn a_matrix_that_is_loaded_again_takes_the_place_of_the_old_one() {
        let checkpoint = Checkpoint::self_test();
        let id = MatrixId(0);
        let mut weights = Weights::new(checkpoint.program());
        let mut threads = start_threads(1, checkpoint.program()).unwrap();
        let mut load = |values: &[bf16]| {
            let source = HostMatrix { values, inputs: 64, order: RowOrder::Plain };
            weights.set_bf16(best(), &mut threads, id, source, 1).unwrap();
            let mut row = [0.0; 64];
            with_lanes!(best(), |lanes| weights[id].read_row(lanes, 63, &mut row));
            assert_eq!(row[63], values[64 * 64 - 1].to_f32());
            assert_eq!(weights.bytes(), weights[id].bytes());
            weights[id].start()
        };
        let first = load(&[bf16::ONE; 64 * 64]);
        assert_eq!(load(&[bf16::PI; 64 * 64]), first);
        // These have too many exponents for the 12-bit code, so they may need more room.
        load(&Vec::from_iter((0..64 * 64).map(|index| bf16::from_bits(0x3000 + 4 * index))));
    }
}
