//! Baton's CUDA device: kernels, graphs and NCCL.
//!
//! The driver, NVRTC, cuBLASLt and NCCL are loaded at run time, so this builds without a CUDA toolkit
//! and a machine without them pays nothing. [`Cuda`] finds the cards, and makes a [`CudaDevice`] for
//! each rank. A device turns its program into a plan of launches once, and runs that for every step. The
//! kernels are in `kernels/`.
//!
//! A step passes through `device` (the entry), `step` (its upload), `launcher` (its launches, as `plan` has
//! listed them), `sampler` and `readback`. `driver` wraps the libraries.

mod adapters;
mod arguments;
mod attention;
mod capacity;
mod check;
mod collective;
mod cuda;
mod detect;
mod device;
mod disk_cache;
mod doctor;
mod driver;
mod exchange;
mod experts;
mod fingerprint;
mod grid;
mod inspect;
mod kernels;
mod kv_cache;
mod launcher;
mod matmul;
mod packed;
mod page_copies;
mod peaks;
mod plan;
mod readback;
mod recording;
mod recurrent;
mod sampler;
mod shared_sampling;
mod source;
mod staging;
mod step;
mod timing;
mod watchdog;
mod weights;
mod workspace;

pub use cuda::{Cuda, Options, card_count};
pub use detect::sees_a_card;
pub use device::CudaDevice;
pub use doctor::{link_check, nccl_check, self_checks, survey};
pub use driver::driver_present;
pub use peaks::Peaks;
pub use readback::CudaReceipt;
pub use step::buckets;

type Result<T> = std::result::Result<T, baton_engine::DeviceError>;

fn gibibytes(bytes: usize) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}
