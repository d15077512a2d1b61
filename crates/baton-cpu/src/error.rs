//! What can go wrong with the CPU device.

use std::io;

use baton_engine::DeviceError;

/// A failure to set up or run the CPU device.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum CpuError {
    #[error("there is no CPU kernel set `{name}`; choose one of {known}")]
    UnknownSet { name: String, known: String },
    #[error("this processor cannot run the {set} kernels; choose one of {supported}")]
    Unsupported { set: String, supported: String },
    #[error(
        "the {set} kernels failed their start-up check: {fault}; choose another kernel set, and report this"
    )]
    Check { set: String, fault: String },
    #[error("{name} is 0; it must be at least 1")]
    Zero { name: &'static str },
    #[error("cannot start {threads} CPU threads ({source}); ask for fewer")]
    Spawn { threads: usize, source: io::Error },
    #[error("cannot map {} MiB of memory ({source}); use a smaller model or KV pool", bytes >> 20)]
    Map { bytes: usize, source: io::Error },
    #[error(
        "{what} need {} MiB, but {} MiB of memory is available; {advice}", needed.div_ceil(1 << 20), available >> 20
    )]
    Memory { what: String, needed: usize, available: usize, advice: &'static str },
    #[error("another rank has failed or was stopped")]
    Aborted,
    #[error("the CPU device was misused: {0}")]
    Misuse(&'static str),
}

impl From<CpuError> for DeviceError {
    fn from(error: CpuError) -> Self {
        Self(error.to_string())
    }
}
