//! How a device exposes each kernel's results to a [`Trial`](super::Trial).

use baton_engine::{DeviceError, Step};
use baton_model::Device;
use baton_model::program::BufferId;

/// One kernel of a traced step.
pub struct KernelTrace {
    /// The kernel's name, for messages.
    pub name: String,
    /// The program's buffers that the kernel stored, each with a row for every token of the step. A buffer that fusion
    /// removed is left out, and is checked through the buffers that depend on it.
    pub results: Vec<(BufferId, Vec<f32>)>,
}

/// A device whose kernels a [`Trial`](super::Trial) can check one by one.
pub trait Inspect: Device {
    /// The name of the kernel that draws tokens, for messages.
    const SAMPLER: &'static str;

    /// Whether its traces show keys and values as they were cached, so that the interpreter must not quantize them
    /// again.
    const SHOWS_CACHE: bool = false;

    /// Whether it rounds a matmul's inputs to 8 bits when the weights are quantized to integers.
    const ROUNDS_TO_BYTES: bool = false;

    /// Runs `step` with the kernels that [`Device::run`] uses, and copies out what each one stores. The step asks for
    /// every token's hidden state. The traces must include the results of `Embed`, `Attend`, `AttendLatent` and `Scan`,
    /// and the logits of a [`Route`](baton_model::program::Route). An error names the kernel that failed.
    fn trace(&mut self, step: &Step) -> Result<Vec<KernelTrace>, DeviceError>;
}
