//! What the CPU device shows to the check of its kernels.

use baton_check::{Activation, Inspect};
use baton_engine::Step;

use super::{CpuDevice, Result};
use crate::lanes::with_lanes;

impl Inspect for CpuDevice {
    fn kernel_name(&self, activation: Activation) -> String {
        use Activation::*;
        let name = match activation {
            Embedded => "embed",
            Normed | MlpNormed | Hidden => "norm",
            Qkv | AfterAttention | GateUp | AfterMlp | Logits => "matmul",
            Rotated(_) => "rope",
            Attended(_) => "attention",
            Gated => "gate",
            Drawn => "sampler",
        };
        name.to_owned()
    }

    fn read(&mut self, activation: Activation, step: &Step) -> Result<Option<Vec<f32>>> {
        use Activation::*;
        let work = &self.work;
        Ok(match activation {
            Embedded | AfterAttention | AfterMlp => {
                Some(work.residual[..step.inputs.len() * self.shape.hidden].to_vec())
            }
            Normed | MlpNormed => Some(with_lanes!(self.kernels, |lanes| work.normed.to_vec(lanes))),
            Attended(_) | Gated => Some(with_lanes!(self.kernels, |lanes| work.kept.to_vec(lanes))),
            _ => None,
        })
    }
}
