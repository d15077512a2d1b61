//! Baton's CPU device: kernels, threads and shared-memory tensor parallelism.
//!
//! [`Cpu::new`] takes the options, and [`Cpu::device`] makes each rank's [`baton_model::Device`].
//! A token's results have the same bits whatever the batch, the chunking, the page layout, the
//! [`KernelSet`] and the numbers of threads and ranks.
//!
//! A device turns its program into a list of kernel calls once (`plan`), and runs that list for every step
//! (`device`). The kernels (`kernels`) are written once over a SIMD trait, which each instruction set implements
//! (`lanes`).
#![allow(unsafe_code, reason = "kernels use intrinsics, and threads write disjoint parts of one buffer")]

mod batch;
mod capacity;
mod check;
mod cpu;
mod device;
mod error;
mod kernels;
mod lanes;
mod limits;
mod memory;
#[cfg(target_os = "linux")]
mod numa;
mod plan;
mod rank_group;
mod signal;
mod stopwatch;
#[cfg(test)]
mod tests;
mod thread_pool;
mod weights;
mod workspace;

pub use cpu::{Cpu, CpuOptions};
pub use device::{CpuDevice, CpuReceipt};
pub use error::CpuError;
pub use lanes::KernelSet;
pub use limits::MachineLimits;

#[cfg(target_endian = "big")]
compile_error!("the CPU kernels read pairs of bf16 as little-endian words");
