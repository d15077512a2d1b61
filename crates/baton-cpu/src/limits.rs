//! Measuring the limits on a step's speed: memory bandwidth and arithmetic.

use std::hint::black_box;
use std::time::{Duration, Instant};

use crate::lanes::{Dot, LANES, Lanes, Line, lines, prefetch_near, with_lanes};
use crate::memory::{Buffer, SharedSlice};
use crate::thread_pool::ThreadPool;
use crate::{CpuError, KernelSet};

/// The memory that the bandwidth test reads. It is well beyond most last-level caches.
const BUFFER_BYTES: usize = 512 << 20;
const TASK_WORDS: usize = 256 << 10;
const STREAMS: usize = 4;
/// How long each measurement is repeated for. The quickest repetition counts.
const MEASURING_TIME: Duration = Duration::from_millis(250);

/// The peak memory bandwidth and arithmetic of some threads of this machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MachineLimits {
    /// Bytes read from memory each second.
    pub bytes_per_second: f64,
    /// Operations each second with the kernel set's floating-point multiply-add, which counts as two.
    pub flops_per_second: f64,
    /// Operations each second with its quickest multiply-add of bytes, which quantized weights use unless they are
    /// FP8.
    pub integer_ops_per_second: f64,
}

impl MachineLimits {
    /// Measures the limits of `threads` threads, which takes about a second and 512 MiB.
    pub fn measure(kernels: KernelSet, threads: usize) -> Result<Self, CpuError> {
        let kernels = kernels.kernels()?;
        let mut pool = ThreadPool::new(threads, || Ok(()))?;
        let mut buffer = Buffer::new(BUFFER_BYTES / 4)?;
        let tasks = buffer.len() / TASK_WORDS;
        let parts = SharedSlice::new(&mut buffer);
        // The buffer is written first, because untouched pages would all map to the same page of zeros.
        pool.run(tasks, 1, &|(), claim| {
            // SAFETY: each task writes its own part of the buffer.
            unsafe { parts.part(claim.start * TASK_WORDS, TASK_WORDS) }.fill(1.0);
        });
        let reading = quickest(|| {
            pool.run(tasks, 1, &|(), claim| {
                with_lanes!(kernels, |lanes| read(lanes, &buffer[claim.start * TASK_WORDS..][..TASK_WORDS]))
            });
        });
        let mut peak = |operands| {
            let work = || with_lanes!(kernels, |lanes| multiply(lanes, operands));
            let tasks = 64 * pool.threads();
            (tasks * work()) as f64 / quickest(|| pool.run(tasks, 1, &|(), _| _ = work()))
        };
        Ok(Self {
            bytes_per_second: BUFFER_BYTES as f64 / reading,
            flops_per_second: peak(Operands::Bf16),
            integer_ops_per_second: peak(Operands::Bytes),
        })
    }
}

#[derive(Clone, Copy)]
enum Operands {
    Bf16,
    Bytes,
}

/// Calls `trial` repeatedly, and returns the seconds that the quickest call took.
fn quickest(mut trial: impl FnMut()) -> f64 {
    let start = Instant::now();
    let mut best = f64::INFINITY;
    while best.is_infinite() || start.elapsed() < MEASURING_TIME {
        let began = Instant::now();
        trial();
        best = best.min(began.elapsed().as_secs_f64());
    }
    best
}

fn read<L: Lanes>(lanes: L, words: &[f32]) {
    lanes.enter(
        #[inline(always)]
        || {
            let lines = lines(words);
            let mut sums = [lanes.splat(0.0); STREAMS];
            let length = lines.len() / STREAMS;
            for index in 0..length {
                for (stream, sum) in sums.iter_mut().enumerate() {
                    // Each stream is shifted by a few lines, since streams that are a whole number of memory pages
                    // apart would compete for the same cache sets.
                    let line =
                        &lines[stream * length + (index + 17 * stream) % (TASK_WORDS / LANES / STREAMS)];
                    prefetch_near(std::ptr::from_ref::<Line>(line).wrapping_add(12));
                    *sum = lanes.add(*sum, lanes.load(line));
                }
            }
            black_box(sums);
        },
    );
}

/// Runs independent chains of multiply-adds in registers, and returns the number of operations.
fn multiply<L: Lanes>(lanes: L, operands: Operands) -> usize {
    macro_rules! bytes {
        ($dot:expr) => {{
            8 * repeat(
                lanes,
                #[inline(always)]
                // SAFETY: the processor has this dot product. The sum is also a factor, so the compiler cannot move
                // the product out of the loop.
                |sum, factor| unsafe { lanes.dot_bytes($dot, sum, sum, factor) },
            )
        }};
    }
    match (operands, L::DOTS.iter().find(|dot| lanes.has_dot(**dot))) {
        (Operands::Bf16, _) => {
            4 / L::PAIR_WORDS
                * repeat(
                    lanes,
                    #[inline(always)]
                    |sum, factor| lanes.dot(sum, factor, factor),
                )
        }
        (Operands::Bytes, Some(Dot::Unsigned)) => bytes!(Dot::Unsigned),
        (Operands::Bytes, Some(Dot::Small)) => bytes!(Dot::Small),
        (Operands::Bytes, _) => bytes!(Dot::Signed),
    }
}

/// Applies `step` many times, in as many independent chains as the registers hold. Returns the number of words
/// processed.
fn repeat<L: Lanes>(lanes: L, step: impl Fn(L::Vector, L::Vector) -> L::Vector) -> usize {
    match L::TILE_PANELS[5] {
        1 => chains::<L, 6>(lanes, step),
        _ => chains::<L, 24>(lanes, step),
    }
}

fn chains<L: Lanes, const CHAINS: usize>(
    lanes: L,
    step: impl Fn(L::Vector, L::Vector) -> L::Vector,
) -> usize {
    const ROUNDS: usize = 40_000;
    lanes.enter(
        #[inline(always)]
        || {
            // A normal number both as an f32 and as a pair of bf16.
            let factor = lanes.splat(black_box(f32::from_bits(0x3c00_3c00)));
            let mut sums = black_box([lanes.splat(0.0); CHAINS]);
            for _ in 0..ROUNDS {
                for sum in &mut sums {
                    *sum = step(*sum, factor);
                }
            }
            black_box(sums);
        },
    );
    ROUNDS * CHAINS * LANES
}
