//! The random weights of a trial.
//!
//! Embeddings are powers of two, and norms and matrices lie on coarse grids. So the first norm and the matmul after it
//! are exact in any order of addition, and attention gets the same inputs in every step, even on a device whose matmuls
//! vary with the batch. Quantized matrices need no such care, since only Baton's own kernels multiply them.

use std::iter::repeat_n;

use baton_model::program::{Matrix, MatrixId, Op, VectorId};
use baton_model::{Device, Program};
use baton_quant::Packed;
use half::bf16;

use crate::interpreter::Interpreter;
use crate::{Outcome, SeededRng};

/// Makes up the weights of a probe, and gives the same ones to the device and to the interpreter.
pub(super) fn load(probe: &Program, device: &mut impl Device, interpreter: &mut Interpreter) -> Outcome {
    let rng = &mut SeededRng::new(1);
    let vocab_matrices = probe.vocab_matrices();
    for id in (0..probe.matrices.len()).map(MatrixId) {
        let matrix = &probe[id];
        if let Some(encoding) = matrix.encoding {
            let inputs = matrix.inputs;
            let seed = (id.0 as u64) << 32;
            let size = if vocab_matrices.contains(&id) { 1.0 } else { 1.2 / (inputs as f32).sqrt() };
            let mut bytes = vec![0; matrix.bytes()];
            encoding.fill_random(inputs, size, seed, &mut bytes);
            let packed =
                Packed { encoding, inputs, bytes: &bytes, order: &encoding.random_order(inputs, seed) };
            device.load_packed(id, packed)?;
            interpreter.set_matrix(id, packed.unpack())?;
            continue;
        }
        let values = if vocab_matrices.contains(&id) { embedding(rng, matrix) } else { linear(rng, matrix) };
        device.load_matrix(id, &values)?;
        interpreter.set_matrix(id, values)?;
    }
    for id in (0..probe.vectors.len()).map(VectorId) {
        let is_log_rates = probe.ops.iter().any(|op| matches!(op, Op::Scan(scan) if scan.log_rates == id));
        let mut values = rng.floats(probe[id].length, 64.0);
        let size = vector_size(probe, id);
        values.iter_mut().for_each(|value| *value = value.round() / 64.0 * size);
        if is_log_rates {
            // Slow decays, so that an error in a state shows many tokens later.
            values.iter_mut().for_each(|value| *value = 2.0 * *value - 3.0);
        }
        device.load_vector(id, &values)?;
        interpreter.set_vector(id, values)?;
    }
    Ok(())
}

/// A random embedding whose rows have different magnitudes, so that a first norm that fails to divide is noticed.
fn embedding(rng: &mut SeededRng, matrix: &Matrix) -> Vec<bf16> {
    let sizes = (0..matrix.outputs).flat_map(|token| repeat_n([0.5, 1.0, 2.0][token % 3], matrix.inputs));
    sizes.map(|size: f32| bf16::from_f32(rng.choose(&[-size, size]))).collect()
}

/// Whole multiples of a power of two, which make outputs one to two times as large as inputs. Larger queries
/// and keys would make attention so sharp that rounding them to bf16 looks like a fault.
fn linear(rng: &mut SeededRng, matrix: &Matrix) -> Vec<bf16> {
    let unit = 0.5f32.powi(2 + matrix.inputs.ilog2() as i32 / 2);
    (0..matrix.size()).map(|_| bf16::from_f32((rng.below(17) as f32 - 8.0) * unit)).collect()
}

/// The largest value in a vector.
fn vector_size(probe: &Program, id: VectorId) -> f32 {
    for (index, op) in probe.ops.iter().enumerate() {
        let Op::Norm(norm) = op else { continue };
        if norm.weight != id {
            continue;
        }
        // These sizes give the logits a spread that suits a sampler, and make attention far from uniform.
        if matches!(probe.ops[index + 1], Op::Logits(_)) {
            return 3.0 / (probe.hidden as f32).sqrt();
        } else if probe[norm.input].head_size.is_some() {
            return 2.0;
        }
    }
    1.0
}
