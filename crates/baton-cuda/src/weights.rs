//! One rank's weights on its card, by their ids in the program.

use std::sync::Arc;

use baton_model::Program;
use baton_model::program::{MatrixId, RotationId, VectorId};
use half::bf16;

use crate::Result;
use crate::driver::{Address, Buffer, Gpu};
use crate::kernels::Kernels;
use crate::matmul::{CudaMatrix, Invariance, Matmuls, Size};

pub(crate) struct Weights {
    matmuls: Matmuls,
    matrices: Vec<CudaMatrix>,
    vectors: Vec<Buffer<f32>>,
    /// The inverse frequencies of each.
    rotations: Vec<Buffer<f32>>,
}

impl Weights {
    /// Makes room for all of the program's weights.
    pub(crate) fn new(gpu: &Arc<Gpu>, program: &Program) -> Result<Self> {
        let vocab_matrices = program.vocab_matrices();
        let matrix = |id: MatrixId| {
            // Rows of zeros give every rank's head the same size, and keep the rows of logits aligned.
            let is_head = vocab_matrices.contains(&id);
            let outputs = if is_head { program.vocab_stride() } else { program[id].outputs };
            CudaMatrix::zeroed(gpu, Size { outputs, inputs: program[id].inputs }, is_head)
        };
        let vectors = program.vectors.iter().map(|vector| Buffer::new(gpu, vector.length));
        let rotations = program.rotations.iter().map(|each| Buffer::holding(gpu, &each.inverse_frequencies));
        Ok(Self {
            matmuls: Matmuls::new(gpu)?,
            matrices: (0..program.matrices.len()).map(MatrixId).map(matrix).collect::<Result<_>>()?,
            vectors: vectors.collect::<Result<_>>()?,
            rotations: rotations.collect::<Result<_>>()?,
        })
    }

    pub(crate) fn load_matrix(&mut self, id: MatrixId, values: &[bf16]) -> Result<()> {
        self.matmuls.load(&self.matrices[id.0], values)
    }

    pub(crate) fn load_vector(&self, id: VectorId, values: &[f32]) -> Result<()> {
        self.vectors[id.0].write(values)
    }

    /// Chooses the algorithms of all matmuls, for steps of up to this many tokens and outputs.
    pub(crate) fn tune(&mut self, kernels: &Kernels, tokens: usize, outputs: usize) -> Result<Invariance> {
        self.matmuls.tune(kernels, &self.matrices, tokens, outputs)
    }

    /// `rows` is a bucket that was tuned, or 0.
    pub(crate) fn multiply(
        &self,
        id: MatrixId,
        inputs: Address,
        outputs: Address,
        rows: usize,
    ) -> Result<()> {
        self.matmuls.multiply(&self.matrices[id.0], inputs, outputs, rows)
    }

    pub(crate) fn matrix(&self, id: MatrixId) -> Address {
        self.matrices[id.0].values.address()
    }

    pub(crate) fn vector(&self, id: VectorId) -> Address {
        self.vectors[id.0].address()
    }

    pub(crate) fn rotation(&self, id: RotationId) -> Address {
        self.rotations[id.0].address()
    }
}
