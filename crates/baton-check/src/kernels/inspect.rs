//! What a device shows of its work to a trial.

use baton_engine::{DeviceError, Step};
use baton_model::Device;
use baton_model::program::BufferId;

/// One kernel of a traced step.
pub struct KernelTrace {
    /// For messages.
    pub name: String,
    /// The program's buffers that it stored, each with its rows for every token of the step. A buffer that
    /// was fused away is left out, and is checked through those that depend on it.
    pub results: Vec<(BufferId, Vec<f32>)>,
}

/// A device whose kernels a [`Trial`](super::Trial) can check one by one.
pub trait Inspect: Device {
    /// The name of the kernel that draws tokens, for messages.
    const SAMPLER: &'static str;

    /// Whether it shows keys and values as it has cached them, so that they must not be quantized again.
    const SHOWS_CACHE: bool = false;

    /// Whether it rounds to bytes the inputs that it multiplies by integer codes.
    const ROUNDS_TO_BYTES: bool = false;

    /// Runs `step` with the kernels that [`Device::run`] uses, and copies out what each one stores. The step
    /// wants every token's hidden state. The results of `Embed`, `Attend`, `AttendLatent` and `Scan`
    /// must be among them, and so must the logits
    /// of a [`Route`](baton_model::program::Route). An error names the kernel that failed.
    fn trace(&mut self, step: &Step) -> Result<Vec<KernelTrace>, DeviceError>;
}
