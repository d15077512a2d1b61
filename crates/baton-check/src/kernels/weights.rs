//! The random weights of a trial: one layer, and an embedding that is also the head.
//!
//! Embeddings are powers of two, and norms and matrices lie on coarse grids. So the first norm and the
//! QKV product are exact in any order of addition, and attention gets the same inputs in every step even
//! on a device whose matmuls vary with the batch.

use baton_engine::DeviceError;
use baton_model::{Device, QkvWeights, Role, Shape};
use half::bf16;

use super::plain::{HeadWeights, Matrix};
use crate::Dice;

pub(super) struct HostWeights {
    pub(super) embedding: Matrix,
    /// Of both the attention and the MLP.
    pub(super) norm: Vec<f32>,
    pub(super) qkv: Matrix,
    pub(super) heads: HeadWeights,
    pub(super) output: Matrix,
    pub(super) gate_up: Matrix,
    pub(super) down: Matrix,
    pub(super) final_norm: Vec<f32>,
}

pub(super) struct DeviceWeights<D: Device> {
    pub(super) embedding: D::Matrix,
    pub(super) qkv: QkvWeights<D>,
    pub(super) output: D::Matrix,
    pub(super) gate_up: D::Matrix,
    pub(super) down: D::Matrix,
    pub(super) final_norm: D::Vector,
}

impl HostWeights {
    pub(super) fn new(shape: &Shape) -> Self {
        let Shape { hidden, head_size, intermediate, .. } = *shape;
        let qkv_width = (shape.heads + 2 * shape.kv_heads) * head_size;
        let dice = &mut Dice::new(1);
        // Rows of different sizes show whether the norm divides by them.
        let sizes =
            (0..shape.vocab).flat_map(|token| std::iter::repeat_n([0.5, 1.0, 2.0][token % 3], hidden));
        let embedding = sizes.map(|size: f32| bf16::from_f32(dice.choose(&[-size, size]))).collect();
        Self {
            embedding: Matrix { values: embedding, inputs: hidden },
            norm: dice.floats(hidden, 64.0).iter().map(|value| value.round() / 64.0).collect(),
            qkv: matrix(dice, qkv_width, hidden),
            heads: HeadWeights {
                bias: dice.floats(qkv_width, 0.5),
                query_norm: dice.floats(head_size, 2.0),
                key_norm: dice.floats(head_size, 2.0),
            },
            output: matrix(dice, hidden, shape.heads * head_size),
            gate_up: matrix(dice, 2 * intermediate, hidden),
            down: matrix(dice, hidden, intermediate),
            final_norm: dice.floats(hidden, 3.0 / (hidden as f32).sqrt()),
        }
    }

    pub(super) fn load<D: Device>(&self, device: &mut D) -> Result<DeviceWeights<D>, DeviceError> {
        let HeadWeights { bias, query_norm, key_norm } = &self.heads;
        Ok(DeviceWeights {
            embedding: device.load_matrix(Role::Vocabulary, self.embedding.as_host())?,
            qkv: QkvWeights {
                norm: device.load_vector(&self.norm)?,
                matrix: device.load_matrix(Role::Qkv, self.qkv.as_host())?,
                bias: Some(device.load_vector(bias)?),
                head_norms: Some((device.load_vector(query_norm)?, device.load_vector(key_norm)?)),
            },
            output: device.load_matrix(Role::Projection, self.output.as_host())?,
            gate_up: device.load_matrix(Role::GateUp, self.gate_up.as_host())?,
            down: device.load_matrix(Role::Projection, self.down.as_host())?,
            final_norm: device.load_vector(&self.final_norm)?,
        })
    }
}

/// Whole multiples of a power of two, which make outputs about twice as large as inputs.
fn matrix(dice: &mut Dice, outputs: usize, inputs: usize) -> Matrix {
    let unit = 0.5f32.powi(1 + inputs.ilog2() as i32 / 2);
    let values = (0..outputs * inputs).map(|_| bf16::from_f32((dice.below(17) as f32 - 8.0) * unit));
    Matrix { values: values.collect(), inputs }
}
