//! The device under test, behind the few calls that the stages make of it.

use std::time::Duration;

use anyhow::{Result, ensure};
use baton_check::{Baseline, Driver, Finding, Trial};
use baton_cpu::{Cpu, CpuOptions, KernelSet, MachineLimits};
use baton_cuda::{Cuda, Options};
use baton_model::{Checkpoint, ModelExecutor, Profile, Program};
use serde::Serialize;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// About what steps need beside the weights and the pool, at the largest batches of a large model.
const WORKSPACE_BYTES: usize = 4 << 30;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum DeviceChoice {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Device {
    Cpu(KernelSet),
    /// On the cards from the first on. The number of ranks is set for each use.
    Cuda(Options),
}

/// A model on its ranks.
pub(super) struct Loaded {
    pub(super) executor: ModelExecutor,
    pub(super) profile: Profile,
    /// Where a GPU's matmuls depend on the batch, if they do.
    pub(super) variance: Option<String>,
    /// Two loads that have the same one promise the same bits.
    pub(super) fingerprint: Option<String>,
}

/// The most that the device can do.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Limits {
    pub(super) bytes_per_second: f64,
    pub(super) flops_per_second: f64,
    /// Set for a CPU, which multiplies integer codes as integers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) integer_ops_per_second: Option<f64>,
}

impl Device {
    /// Chooses as a worker does. One wait for a card may last `stuck_after`.
    pub(super) fn new(choice: DeviceChoice, stuck_after: Duration) -> Self {
        let is_cuda =
            choice == DeviceChoice::Cuda || choice == DeviceChoice::Auto && baton_cuda::sees_a_card();
        if is_cuda {
            Self::Cuda(Options { stuck_after, ..Options::default() })
        } else {
            Self::Cpu(KernelSet::best())
        }
    }

    pub(super) fn without_graphs(self) -> Self {
        if let Self::Cuda(options) = self { Self::Cuda(Options { graphs: false, ..options }) } else { self }
    }

    /// What a worker takes as `--device`.
    pub(super) fn flag(self) -> &'static str {
        if let Self::Cpu(_) = self { "cpu" } else { "cuda" }
    }

    /// Fails if a worker of this many ranks could not start here.
    pub(super) fn require(self, ranks: usize) -> Result<()> {
        match self {
            Self::Cpu(kernels) => drop(cpu(kernels, ranks)?),
            Self::Cuda(options) => drop(cuda(options, ranks)?),
        }
        Ok(())
    }

    /// Fails unless there is memory for `copies` of a model with its pool, each cut into `ranks`.
    pub(super) fn require_room(
        self,
        model: &Checkpoint,
        ranks: usize,
        kv_tokens: usize,
        copies: usize,
    ) -> Result<()> {
        let shard = &model.program().shards(ranks)?[0];
        let weights = shard.weight_bytes();
        let pool = shard.cache.pool_pages(kv_tokens) * shard.cache.page_bytes;
        let of_rank = weights + pool + weights.min(WORKSPACE_BYTES);
        let (needed, free) = match self {
            Self::Cpu(_) => (copies * ranks * of_rank, free_host_bytes()?),
            // A worker leaves a twenty-fourth of the card free.
            Self::Cuda(options) => (copies * of_rank, cuda(options, 1)?.free_bytes()? / 24 * 23),
        };
        let [needs, has] = [needed, free].map(|bytes| bytes as f64 / f64::from(1 << 30));
        ensure!(needed <= free, "it needs about {needs:.1} GiB of memory, and {has:.1} GiB are free");
        Ok(())
    }

    pub(super) fn load(self, model: &Checkpoint, ranks: usize, kv_tokens: usize) -> Result<Loaded> {
        match self {
            Self::Cpu(kernels) => {
                let cpu = cpu(kernels, ranks)?;
                let (profile, fingerprint) = (cpu.profile().clone(), Some(cpu.fingerprint()));
                let executor =
                    ModelExecutor::start(model, ranks, Some(kv_tokens), move |program| cpu.device(program))?;
                Ok(Loaded { executor, profile, variance: None, fingerprint })
            }
            Self::Cuda(options) => {
                let cuda = cuda(options, ranks)?;
                let cards = cuda.clone();
                let executor = ModelExecutor::start(model, ranks, Some(kv_tokens), move |program| {
                    cards.device(program)
                })?;
                Ok(Loaded {
                    executor,
                    profile: cuda.profile().clone(),
                    variance: cuda.variance().map(Into::into),
                    fingerprint: cuda.fingerprint(),
                })
            }
        }
    }

    /// Loads a model for the checks that a [`Driver`] runs.
    pub(super) fn driver(self, model: &Checkpoint, ranks: usize) -> Result<Driver> {
        Ok(Driver::new(self.load(model, ranks, Baseline::KV_TOKENS)?.executor, model.program()))
    }

    /// Checks each kernel that one of a model's probes needs.
    pub(super) fn check_kernels(self, probe: &Program) -> Result<Vec<Finding>> {
        Ok(match self {
            Self::Cpu(kernels) => {
                let cpu = cpu(kernels, 1)?;
                Trial::new(probe, |program| cpu.device(program))?.check_kernels()
            }
            Self::Cuda(options) => cuda(options, 1)?.check_kernels(probe)?,
        })
    }

    /// The sizes of step up to `most` that take paths of their own: a GPU's buckets, and on a CPU also
    /// every height of tile.
    pub(super) fn step_sizes(self, most: u32) -> Vec<usize> {
        let smallest = if let Self::Cpu(_) = self { 1..=16 } else { 1..=1 };
        let mut sizes: Vec<usize> = smallest.chain(baton_cuda::buckets(most as usize)).collect();
        sizes.iter_mut().for_each(|size| *size = (*size).min(most as usize));
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }

    /// Those of all `ranks` together.
    pub(super) fn measure_limits(self, ranks: usize) -> Result<Limits> {
        Ok(match self {
            Self::Cpu(kernels) => {
                let MachineLimits { bytes_per_second, flops_per_second, integer_ops_per_second } =
                    MachineLimits::measure(kernels, CpuOptions::default().threads)?;
                Limits {
                    bytes_per_second,
                    flops_per_second,
                    integer_ops_per_second: Some(integer_ops_per_second),
                }
            }
            Self::Cuda(options) => {
                let (card, cards) = (cuda(options, 1)?.measure_peaks()?, ranks as f64);
                Limits {
                    bytes_per_second: cards * card.bytes_per_second,
                    flops_per_second: cards * card.flops_per_second,
                    integer_ops_per_second: None,
                }
            }
        })
    }
}

fn cpu(kernels: KernelSet, ranks: usize) -> Result<Cpu> {
    Ok(Cpu::new(CpuOptions { kernels, ranks, ..CpuOptions::default() })?)
}

fn cuda(options: Options, ranks: usize) -> Result<Cuda> {
    Ok(Cuda::open(Options { ranks, ..options })?)
}

fn free_host_bytes() -> Result<usize> {
    let system = System::new_with_specifics(
        RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()),
    )?;
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    Ok(system.available_memory().min(container) as usize)
}
