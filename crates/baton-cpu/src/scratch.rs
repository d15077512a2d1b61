//! What each thread keeps between tasks, so that a step allocates nothing.

use baton_model::Program;

use crate::CpuError;
use crate::attention::{AttentionScratch, HeadScratch};
use crate::experts::RouteScratch;
use crate::matmul::MatmulScratch;
use crate::memory::Buffer;
use crate::pool::Pool;
use crate::recurrent::ScanScratch;
use crate::sampler::Sampler;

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

pub(crate) type Threads = Pool<Scratch>;

/// Starts the `count` threads of a rank, the caller's included.
pub(crate) fn start_threads(count: usize, program: &Program) -> Result<Threads, CpuError> {
    let widest = program.matrices.iter().map(|matrix| matrix.inputs).max().unwrap_or(0);
    Pool::new(count, || {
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
