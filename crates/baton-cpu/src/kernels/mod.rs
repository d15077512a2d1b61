//! The kernels, with one module for each kind of operation, and the threads that run them.
//!
//! A kernel is generic over [`Lanes`](crate::lanes::Lanes). It reads [`Rows`](rows::Rows), cuts its work into tasks
//! for the rank's [`Threads`], and writes through a [`Writer`](rows::Writer). [`elementwise`] has the simplest ones.
//!
//! The kernels share a few terms. A *word* is 32 bits. A [`Line`](crate::lanes::Line) is sixteen words, which is
//! one vector and one cache line. A *panel* is the sixteen output columns that one vector computes, and a *tile* is
//! the rows and panels whose sums stay in registers together. A *claim* is the range of tasks that a thread has
//! taken from the pool.

pub(crate) mod activations;
pub(crate) mod attention;
pub(crate) mod elementwise;
pub(crate) mod embed;
pub(crate) mod experts;
pub(crate) mod gather;
pub(crate) mod logits;
pub(crate) mod matmul;
pub(crate) mod matmul_inputs;
pub(crate) mod norm;
pub(crate) mod recurrent;
pub(crate) mod rows;
pub(crate) mod sampler;
mod tile;

use baton_model::Program;

use self::attention::{AttentionScratch, HeadScratch};
use self::experts::RouteScratch;
use self::matmul::MatmulScratch;
use self::recurrent::ScanScratch;
use self::sampler::Sampler;
use crate::CpuError;
use crate::memory::Buffer;
use crate::thread_pool::ThreadPool;

/// The working space that each thread keeps between tasks, so that a step allocates nothing.
pub(crate) struct Scratch {
    pub(crate) matmul: MatmulScratch,
    pub(crate) attention: AttentionScratch,
    pub(crate) head: HeadScratch,
    pub(crate) route: RouteScratch,
    pub(crate) scan: ScanScratch,
    /// Room for a row of any matrix, or of its inputs.
    pub(crate) row: Buffer,
    pub(crate) sampler: Sampler,
}

pub(crate) type Threads = ThreadPool<Scratch>;

/// Starts the `count` threads of a rank, the caller's included.
pub(crate) fn start_threads(count: usize, program: &Program) -> Result<Threads, CpuError> {
    let widest = program.matrices.iter().map(|matrix| matrix.inputs).max().unwrap_or(0);
    ThreadPool::new(count, || {
        Ok(Scratch {
            matmul: MatmulScratch::new(widest)?,
            attention: AttentionScratch::new(program)?,
            head: HeadScratch::new(program)?,
            route: RouteScratch::new(program),
            scan: ScanScratch::new()?,
            row: Buffer::new(widest)?,
            sampler: Sampler::default(),
        })
    })
}
