//! Records in a program how its matrices and its cache are quantized. Model families never deal with encodings.

use std::mem;
use std::ops::Range;

use baton_quant::{Encoding, KvEncoding};

use super::*;
use crate::ModelError;

/// What a matrix is for. Quantization hurts some roles more than others, so they may get different encodings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MatrixRole {
    /// An embedding, or the output head.
    Vocabulary,
    /// A narrow layer whose outputs choose experts, gate a layer or set a scan's decay.
    Gate,
    /// Any other linear layer.
    Linear,
}

impl Program {
    /// Gives each matrix of the whole model the encoding that `encoding_of` returns for its parts, where `None` is
    /// bf16. A matmul whose parts have different encodings is split into several matmuls.
    pub(crate) fn encode_weights(
        &mut self,
        encoding_of: impl Fn(&TensorPart, MatrixRole) -> Option<Encoding>,
    ) -> Result<(), ModelError> {
        for matrix in self.vocab_matrices() {
            self[matrix].encoding = encoding_of(&self[matrix].parts[0], MatrixRole::Vocabulary);
        }
        let gates = self.gates();
        for op in mem::take(&mut self.ops) {
            let Some(product) = Product::of(&op) else {
                self.ops.push(op);
                continue;
            };
            let role = |output| if gates.contains(output) { MatrixRole::Gate } else { MatrixRole::Linear };
            let roles: Vec<MatrixRole> = product.outputs.iter().map(role).collect();
            let encodings =
                self.common_encodings(&product.matrices, |linear, part| encoding_of(part, roles[linear]))?;
            for (linears, encoding) in stackable_runs(&encodings) {
                let piece = self.take_linears(&product, linears);
                for &matrix in &piece.matrices {
                    self[matrix].encoding = encoding;
                }
                self.ops.push(piece.in_place_of(&op));
            }
        }
        Ok(())
    }

    pub(crate) fn encode_cache(&mut self, encoding: KvEncoding) {
        for layer in &mut self.cache.layers {
            layer.encoding = encoding;
        }
        self.lay_out_cache();
    }

    /// The encoding of each part, which must be the same in all `matrices`. There are several matrices only for a
    /// layer's experts. `encoding_of` gets a part's index and the part.
    fn common_encodings(
        &self,
        matrices: &[MatrixId],
        encoding_of: impl Fn(usize, &TensorPart) -> Option<Encoding>,
    ) -> Result<Vec<Option<Encoding>>, ModelError> {
        let first_parts = &self[matrices[0]].parts;
        let common: Vec<_> =
            first_parts.iter().enumerate().map(|(index, part)| encoding_of(index, part)).collect();
        let mut parts = matrices.iter().flat_map(|&matrix| self[matrix].parts.iter().enumerate());
        match parts.find(|&(index, part)| encoding_of(index, part) != common[index]) {
            None => Ok(common),
            Some((index, part)) => Err(ModelError::Unsupported(format!(
                "{} is quantized otherwise than {}, but Baton needs one scheme for all experts of a layer; \
                 choose another quantization of this model",
                part.name, first_parts[index].name
            ))),
        }
    }

    /// Splits the layers `linears` off `product`, into a product of their own. Ranges must be taken in order. The last
    /// range keeps what is left of the original matrices and biases.
    fn take_linears(&mut self, product: &Product, linears: Range<usize>) -> Product {
        let is_last = linears.end == product.outputs.len();
        let outputs = product.outputs[linears].to_vec();
        if is_last {
            return Product { outputs, ..product.clone() };
        }
        let rows: usize = outputs.iter().map(|&output| self[output].width).sum();
        let mut piece = Product { matrices: Vec::new(), biases: Vec::new(), outputs };
        for &id in &product.matrices {
            let parts = self[id].parts.drain(..piece.outputs.len()).collect();
            self[id].outputs -= rows;
            piece.matrices.push(MatrixId(self.matrices.len()));
            self.matrices.push(Matrix { outputs: rows, parts, ..self[id] });
        }
        for &id in &product.biases {
            let parts = self[id].parts.drain(..piece.outputs.len()).collect();
            self[id].length -= rows;
            piece.biases.push(self.add_vector(Vector { length: rows, parts, ..self[id] }));
        }
        piece
    }
}

/// The runs of neighbouring parts that can share a matrix. A part with reordered columns shares with none, since each
/// such part has its own order.
fn stackable_runs(encodings: &[Option<Encoding>]) -> Vec<(Range<usize>, Option<Encoding>)> {
    let mut runs = Vec::new();
    let mut start = 0;
    for run in encodings.chunk_by(|a, b| a == b && !a.is_some_and(|encoding| encoding.reordered)) {
        runs.push((start..start + run.len(), run[0]));
        start += run.len();
    }
    runs
}

/// What a [`MatMul`] and an [`ExpertMatMul`] have in common. Each matrix and bias has a part for each output.
#[derive(Clone)]
struct Product {
    matrices: Vec<MatrixId>,
    biases: Vec<VectorId>,
    outputs: Vec<BufferId>,
}

impl Product {
    fn of(op: &Op) -> Option<Self> {
        match op.clone() {
            Op::MatMul(MatMul { matrix, bias, outputs, .. }) => {
                Some(Self { matrices: vec![matrix], biases: bias.into_iter().collect(), outputs })
            }
            Op::ExpertMatMul(ExpertMatMul { matrices, biases, outputs, .. }) => {
                Some(Self { matrices, biases, outputs })
            }
            _ => None,
        }
    }

    /// The operation that computes this product from the inputs of `original`.
    fn in_place_of(self, original: &Op) -> Op {
        let Self { matrices, biases, outputs } = self;
        match original {
            Op::MatMul(matmul) => {
                Op::MatMul(MatMul { matrix: matrices[0], bias: biases.first().copied(), outputs, ..*matmul })
            }
            Op::ExpertMatMul(matmul) => {
                Op::ExpertMatMul(ExpertMatMul { matrices, biases, outputs, ..*matmul })
            }
            _ => unreachable!("only products are cut"),
        }
    }
}
