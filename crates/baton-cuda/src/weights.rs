//! One rank's weights on its card, by their ids in the program.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_model::Program;
use baton_model::program::{Matrix, MatrixId, Op, Rotation, RotationId, VectorId};
use baton_quant::Packed;
use bytemuck::Pod;
use half::bf16;

use crate::driver::{Address, Buffer, Gpu};
use crate::kernels::Kernels;
use crate::matmul::{CudaMatrix, Invariance, Matmuls, MatrixSize};
use crate::packed::{PackedMatrix, PackedShape};
use crate::{Result, arguments};

/// Where one matrix or vector lies. The weights of a layer's experts share a buffer, so that a kernel can find each
/// by its number.
struct Place<T> {
    buffer: Arc<Buffer<T>>,
    start: usize,
}

/// Allocates weights with these `lengths`, and returns the place of each. Each of `runs` lists the ids of weights
/// that must follow one another in one buffer.
fn allocate<T: Pod>(gpu: &Arc<Gpu>, lengths: &[usize], runs: Vec<Vec<usize>>) -> Result<Vec<Place<T>>> {
    let mut places = BTreeMap::new();
    for run in runs.into_iter().chain((0..lengths.len()).map(|id| vec![id])) {
        if run.iter().all(|id| places.contains_key(id)) {
            continue;
        }
        let buffer = Arc::new(Buffer::zeroed(gpu, run.iter().map(|&id| lengths[id]).sum())?);
        let mut start = 0;
        for id in run {
            places.insert(id, Place { buffer: buffer.clone(), start });
            start += lengths[id];
        }
    }
    Ok(places.into_values().collect())
}

/// How one matrix is stored on the card.
struct MatrixFormat {
    size: MatrixSize,
    /// Set if the matrix is quantized.
    packed: Option<PackedShape>,
}

impl MatrixFormat {
    fn bytes(&self) -> usize {
        self.packed.map_or(self.size.outputs * self.size.inputs * size_of::<bf16>(), PackedShape::bytes)
    }
}

fn matrix_formats(program: &Program) -> Vec<MatrixFormat> {
    let of_vocabulary = program.vocab_matrices();
    let format = |(index, matrix): (usize, &Matrix)| {
        // Rows of zeros give every rank's head the same size, and keep the rows of logits aligned.
        let outputs =
            if of_vocabulary.contains(&MatrixId(index)) { program.vocab_stride() } else { matrix.outputs };
        let inputs = matrix.inputs;
        let packed = matrix.encoding.map(|encoding| PackedShape { encoding, outputs, inputs });
        MatrixFormat { size: MatrixSize { outputs, inputs }, packed }
    };
    program.matrices.iter().enumerate().map(format).collect()
}

/// The memory that the weights of `program` take on a card.
pub(crate) fn bytes(program: &Program) -> usize {
    let in_vectors: usize = program.vectors.iter().map(|vector| vector.length * size_of::<f32>()).sum();
    in_vectors + matrix_formats(program).iter().map(MatrixFormat::bytes).sum::<usize>()
}

pub(crate) struct Weights {
    matmuls: Matmuls,
    /// Indexed by matrix. A quantized matrix's bytes are here too, typed as bf16.
    matrices: Vec<Place<bf16>>,
    /// Indexed by matrix: its shape if it is quantized.
    shapes: Vec<Option<PackedShape>>,
    /// The matrices that cuBLASLt multiplies by.
    dense: BTreeMap<MatrixId, CudaMatrix>,
    vectors: Vec<Place<f32>>,
    rotations: Vec<CudaRotation>,
}

struct CudaRotation {
    inverse_frequencies: Buffer<f32>,
    /// Which of a token's rotary positions turns each pair. `None` if the rotation has only one axis.
    axes: Option<Buffer<u32>>,
    scale: f32,
}

impl CudaRotation {
    fn new(gpu: &Arc<Gpu>, rotation: &Rotation) -> Result<Self> {
        let axes: Vec<u32> = rotation.axes.iter().copied().map(u32::from).collect();
        Ok(Self {
            inverse_frequencies: Buffer::holding(gpu, &rotation.inverse_frequencies)?,
            axes: (!axes.is_empty()).then(|| Buffer::holding(gpu, &axes)).transpose()?,
            scale: rotation.scale,
        })
    }
}

impl Weights {
    /// Makes room for all of the program's weights.
    pub(crate) fn new(gpu: &Arc<Gpu>, program: &Program) -> Result<Self> {
        let formats = matrix_formats(program);
        let mut dense = Vec::new();
        let mut expert_matrices = Vec::new();
        let mut expert_biases = Vec::new();
        let mut head = None;
        for op in &program.ops {
            match op {
                Op::MatMul(matmul) => dense.push(matmul.matrix),
                Op::ExpertMatMul(matmul) => {
                    expert_matrices.push(matmul.matrices.iter().map(|id| id.0).collect());
                    expert_biases.push(matmul.biases.iter().map(|id| id.0).collect());
                }
                Op::Logits(logits) => head = Some(logits.head),
                _ => {}
            }
        }

        let matrix_lengths: Vec<usize> =
            formats.iter().map(|format| format.bytes() / size_of::<bf16>()).collect();
        let matrices = allocate(gpu, &matrix_lengths, expert_matrices)?;
        let for_cublas = |id: MatrixId| {
            let values = matrices[id.0].buffer.clone();
            (id, CudaMatrix { values, size: formats[id.0].size, is_head: head == Some(id) })
        };
        let vector_lengths: Vec<usize> = program.vectors.iter().map(|vector| vector.length).collect();
        let rotations = program.rotations.iter().map(|rotation| CudaRotation::new(gpu, rotation));
        Ok(Self {
            matmuls: Matmuls::new(gpu)?,
            dense: dense
                .into_iter()
                .chain(head)
                .filter(|&id| program[id].encoding.is_none())
                .map(for_cublas)
                .collect(),
            matrices,
            shapes: formats.iter().map(|format| format.packed).collect(),
            vectors: allocate(gpu, &vector_lengths, expert_biases)?,
            rotations: rotations.collect::<Result<_>>()?,
        })
    }

    pub(crate) fn load_matrix(&mut self, id: MatrixId, values: &[bf16]) -> Result<()> {
        if let Some(matrix) = self.dense.get(&id) {
            self.matmuls.add(matrix, values);
        }
        let Place { buffer, start } = &self.matrices[id.0];
        buffer.write_at(*start, values)
    }

    pub(crate) fn load_packed(&self, id: MatrixId, matrix: Packed<'_>) -> Result<()> {
        let Place { buffer, start } = &self.matrices[id.0];
        buffer.write_at(*start, &self.packed(id).shape.arrange(matrix))
    }

    pub(crate) fn load_vector(&self, id: VectorId, values: &[f32]) -> Result<()> {
        let Place { buffer, start } = &self.vectors[id.0];
        buffer.write_at(*start, values)
    }

    /// Chooses the algorithms of all matmuls, for steps of up to this many tokens and outputs.
    pub(crate) fn tune(&mut self, kernels: &Kernels, tokens: usize, outputs: usize) -> Result<Invariance> {
        let sizes: Vec<MatrixSize> = self.dense.values().map(|matrix| matrix.size).collect();
        self.matmuls.tune(kernels, &sizes, tokens, outputs)
    }

    /// Queues a cuBLASLt matmul. `rows` must be a bucket that was tuned, or 0.
    pub(crate) fn multiply(
        &self,
        id: MatrixId,
        inputs: Address,
        outputs: Address,
        rows: usize,
    ) -> Result<()> {
        self.matmuls.multiply(&self.dense[&id], inputs, outputs, rows)
    }

    pub(crate) fn matrix(&self, id: MatrixId) -> Address {
        let Place { buffer, start } = &self.matrices[id.0];
        buffer.at(*start)
    }

    pub(crate) fn packed(&self, id: MatrixId) -> PackedMatrix {
        PackedMatrix { start: self.matrix(id), shape: self.shapes[id.0].expect("the matrix is quantized") }
    }

    pub(crate) fn vector(&self, id: VectorId) -> Address {
        let Place { buffer, start } = &self.vectors[id.0];
        buffer.at(*start)
    }

    pub(crate) fn rotation(&self, id: RotationId) -> arguments::Rotation {
        let CudaRotation { inverse_frequencies, axes, scale } = &self.rotations[id.0];
        arguments::Rotation {
            inverse_frequencies: inverse_frequencies.address(),
            axes: axes.as_ref().map_or(Address::NULL, Buffer::address),
            scale: *scale,
        }
    }
}
