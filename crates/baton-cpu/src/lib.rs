//! Baton's CPU device: kernels, threads and shared-memory tensor parallelism.
//!
//! [`Cpu::new`] takes the options, and [`Cpu::device`] makes each rank's [`baton_model::Device`].
//! A token's results have the same bits whatever the batch, the chunking, the page layout, the
//! [`KernelSet`] and the numbers of threads and ranks.
#![allow(unsafe_code, reason = "kernels use intrinsics, and threads write disjoint parts of one buffer")]

#[cfg(test)]
mod adapter_tests;
mod adapters;
mod attention;
mod batch;
mod capacity;
mod check;
mod cpu;
mod curves;
mod device;
mod elementwise;
mod embed;
#[cfg(test)]
mod encoder_tests;
mod error;
mod experts;
mod gather;
#[cfg(test)]
mod golden_tests;
mod group;
#[cfg(test)]
mod hybrid_tests;
mod lanes;
mod limits;
mod logits;
mod matmul;
mod memory;
mod norm;
#[cfg(target_os = "linux")]
mod numa;
#[cfg(test)]
mod packed_tests;
#[cfg(test)]
mod page_tests;
mod plan;
mod pool;
mod recurrent;
mod rows;
mod sampler;
mod scratch;
mod signal;
mod stopwatch;
#[cfg(test)]
mod tests;
mod tile;
mod weights;
mod workspace;

pub use cpu::{Cpu, CpuOptions};
pub use device::{CpuDevice, CpuReceipt};
pub use error::CpuError;
pub use lanes::KernelSet;
pub use limits::MachineLimits;

#[cfg(target_endian = "big")]
compile_error!("the CPU kernels read pairs of bf16 as little-endian words");
