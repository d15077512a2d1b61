//! The card's measured limits, against which the doctor states its speed.

use std::sync::Arc;
use std::time::Duration;

use half::bf16;

use crate::Result;
use crate::arguments::FillRandom;
use crate::driver::{Buffer, Cublas, Gpu, Operands, Problem};
use crate::kernels::Kernels;
use crate::timing::{BLOCK_BYTES, read_all, time_once};

const RUNS: usize = 20;
/// How many of cuBLASLt's suggestions are tried.
const ALGORITHMS: usize = 8;

/// What one card delivers at best, on random data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peaks {
    /// The memory bandwidth of a kernel that only reads.
    pub bytes_per_second: f64,
    /// The arithmetic rate of a large square bf16 matmul.
    pub flops_per_second: f64,
}

impl Peaks {
    pub(crate) fn measure(gpu: &Arc<Gpu>) -> Result<Self> {
        let kernels = Kernels::general(gpu)?;
        Ok(Self { bytes_per_second: bandwidth(gpu, &kernels)?, flops_per_second: arithmetic(gpu, &kernels)? })
    }
}

fn bandwidth(gpu: &Arc<Gpu>, kernels: &Kernels) -> Result<f64> {
    // About 1 GB on an H100, twenty times its L2 cache.
    let blocks = 512 * gpu.card.multiprocessors;
    let data = random_values(gpu, kernels, blocks * BLOCK_BYTES / size_of::<bf16>())?;
    let time = median(gpu, kernels, || read_all(kernels, &data))?;
    Ok((blocks * BLOCK_BYTES) as f64 / time.as_secs_f64())
}

fn arithmetic(gpu: &Arc<Gpu>, kernels: &Kernels) -> Result<f64> {
    let side = 64 << gpu.card.multiprocessors.max(1).ilog2();
    let values = random_values(gpu, kernels, 2 * side * side)?;
    let product = Buffer::<f32>::new(gpu, side * side)?;
    let operands =
        Operands { weight: values.address(), inputs: values.at(side * side), outputs: product.address() };
    let cublas = Cublas::new(gpu)?;
    let problem = Problem::new(side, side, side)?;
    let mut best = Duration::MAX;
    for algorithm in cublas.suggest(&problem, ALGORITHMS)? {
        best = best.min(median(gpu, kernels, || cublas.multiply(&problem, &algorithm, operands))?);
    }
    Ok(2.0 * (side as f64).powi(3) / best.as_secs_f64())
}

fn random_values(gpu: &Arc<Gpu>, kernels: &Kernels, len: usize) -> Result<Buffer<bf16>> {
    let values = Buffer::new(gpu, len)?;
    let fill = FillRandom { pairs: values.address(), count: len as u64 / 2 };
    kernels.fill_random.launch([8 * gpu.card.multiprocessors, 1, 1], 256, fill)?;
    Ok(values)
}

/// The median time of `work`. The fastest run would mislead, since it comes before the card's clock has settled
/// under the load.
fn median(gpu: &Arc<Gpu>, kernels: &Kernels, work: impl Fn() -> Result<()>) -> Result<Duration> {
    let mut times = (0..RUNS).map(|_| time_once(gpu, kernels, &work)).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[RUNS / 2])
}
