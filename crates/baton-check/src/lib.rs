//! The checks that every device must pass. A worker's start-up, `baton doctor` and the tests share them.
//!
//! - A [`Trial`] compares a device's kernels, one by one, with a plain interpreter.
//! - A [`Driver`] runs a whole model through the engine's `Executor`, and checks that its bits depend on nothing else.
//! - `Conformance`, for tests only, compares whole models with the recorded results of transformers.
//!
//! Each check's error describes the first difference, so a test can also assert that a planted fault is caught.

mod adapters;
mod batches;
mod compare;
#[cfg(any(test, feature = "conformance"))]
mod conformance;
mod driver;
mod encoders;
mod images;
mod interpreter;
mod jobs;
mod kernels;
mod page_copies;
mod plain_sampler;
mod rng;
mod sampling;
mod sequence;
mod slots;
mod states;
mod transfers;
mod workload;

pub use adapters::AdapterCheck;
pub use batches::Baseline;
pub use compare::{digest_bits, require_close, require_same_bits};
#[cfg(any(test, feature = "conformance"))]
pub use conformance::{Agreement, Conformance, GoldenCases, GoldenFile, Scenario, mixed_layers};
pub use driver::Driver;
pub use encoders::check_slices;
pub use jobs::mixed_jobs;
pub use kernels::{Inspect, KernelTrace, Trial};
pub use page_copies::ExportedPages;
pub use plain_sampler::plain_draw;
pub use rng::SeededRng;
pub use workload::{Measurement, Workload};

/// The result of a check. The error says what differed, and where.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// One line of a report: something that was looked for or checked, and the result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// Such as "NVRTC", or a kernel's name.
    pub subject: String,
    /// What was found, or what is wrong.
    pub outcome: Result<String, String>,
}

impl Finding {
    /// Keeps an error as its message.
    pub fn new(subject: impl Into<String>, outcome: Result<String, impl ToString>) -> Self {
        Self { subject: subject.into(), outcome: outcome.map_err(|error| error.to_string()) }
    }
}

/// Returns an error with this message unless the condition holds. A comparison with NaN does not hold, so it fails.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)*).into());
        }
    };
}
use ensure;
