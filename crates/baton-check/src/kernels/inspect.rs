//! What a device shows of its work to a trial.

use baton_engine::{DeviceError, Step};
use baton_model::Device;

/// A result within the forward pass, in the order of computing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// The residual after `embed`.
    Embedded,
    /// The input of the QKV product.
    Normed,
    /// That product, before its bias.
    Qkv,
    /// The queries as attention takes them, then the keys and values as this layer's pages hold them.
    Rotated(usize),
    /// The output of `attend` on this layer.
    Attended(usize),
    /// The residual after the attention's projection.
    AfterAttention,
    /// The input of the gate and up product.
    MlpNormed,
    /// That product.
    GateUp,
    /// SiLU(gate) × up.
    Gated,
    /// The residual after the down projection.
    AfterMlp,
    /// The final, normed hidden state.
    Hidden,
    /// The logits.
    Logits,
    /// The tokens drawn from them.
    Drawn,
}

impl Activation {
    pub(super) fn description(self) -> &'static str {
        match self {
            Self::Embedded => "embedding",
            Self::Normed => "attention's norm",
            Self::Qkv => "QKV",
            Self::Rotated(0) => "RoPE and the KV write",
            Self::Rotated(_) => "RoPE and the KV write, windowed",
            Self::Attended(0) => "causal and block masks",
            Self::Attended(_) => "a window with sinks",
            Self::AfterAttention => "attention's output",
            Self::MlpNormed => "the MLP's norm",
            Self::GateUp => "gate and up",
            Self::Gated => "SiLU(gate) × up",
            Self::AfterMlp => "down",
            Self::Hidden => "final norm",
            Self::Logits => "logits",
            Self::Drawn => "draws",
        }
    }
}

/// A device whose kernels a [`Trial`](super::Trial) can check one by one.
pub trait Inspect: Device {
    /// The kernels that compute `activation` in the newest step, for messages.
    fn kernel_name(&self, activation: Activation) -> String;

    /// Waits for the operation that was just called, and returns one of its results, a row for each
    /// token of `step`. `None` if the device does not keep that one, which is then checked through the next.
    fn read(&mut self, activation: Activation, step: &Step) -> Result<Option<Vec<f32>>, DeviceError>;
}
