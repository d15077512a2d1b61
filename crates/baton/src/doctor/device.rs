//! The device under test, behind the few calls that the stages make of it.

use std::time::Duration;

use anyhow::{Result, ensure};
use baton_bench::planning::{DeviceKind, ModelCosts, gibibytes, usable_card_bytes};
use baton_check::{Baseline, Driver, Finding, Trial};
use baton_cpu::{Cpu, CpuOptions, KernelSet, MachineLimits};
use baton_cuda::{Cuda, Options};
use baton_model::{Checkpoint, ModelExecutor, Profile, Program};
use serde::Serialize;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum DeviceChoice {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Device {
    Cpu(KernelSet),
    /// The machine's first cards. Each call says how many ranks it needs.
    Cuda(Options),
}

/// What decides a model's memory, apart from the model itself.
#[derive(Clone, Copy)]
pub(super) struct MemoryNeed {
    /// The ranks that each copy is cut into.
    pub(super) ranks: usize,
    /// The size of each copy's KV pool.
    pub(super) kv_tokens: usize,
    pub(super) copies: usize,
}

/// A model on its ranks.
pub(super) struct Loaded {
    pub(super) executor: ModelExecutor,
    pub(super) profile: Profile,
    /// Set if a GPU's matmul gives a row other bits in another batch. It says which matmul.
    pub(super) variance: Option<String>,
    /// Two loaded models with the same fingerprint promise the same bits.
    pub(super) fingerprint: Option<String>,
}

/// The device's measured peak rates.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Limits {
    pub(super) bytes_per_second: f64,
    pub(super) flops_per_second: f64,
    /// Set for a CPU, which multiplies integer codes as integers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) integer_ops_per_second: Option<f64>,
}

impl Device {
    /// Chooses the device as a worker does. A wait for a card fails after `stuck_after`.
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

    pub(super) fn kind(self) -> DeviceKind {
        if let Self::Cpu(_) = self { DeviceKind::Cpu } else { DeviceKind::Cuda }
    }

    /// The free memory of the first GPU, or of the host.
    pub(super) fn free_bytes(self) -> Result<usize> {
        match self {
            Self::Cpu(_) => free_host_bytes(),
            Self::Cuda(options) => Ok(cuda(options, 1)?.free_bytes()?),
        }
    }

    /// Fails if a worker of this many ranks could not start here.
    pub(super) fn require(self, ranks: usize) -> Result<()> {
        match self {
            Self::Cpu(kernels) => drop(cpu(kernels, ranks)?),
            Self::Cuda(options) => drop(cuda(options, ranks)?),
        }
        Ok(())
    }

    /// Fails unless there is memory for every copy of the model and its pool.
    pub(super) fn require_room(self, model: &Checkpoint, need: MemoryNeed) -> Result<()> {
        let MemoryNeed { ranks, kv_tokens, copies } = need;
        let costs = ModelCosts::new(model, ranks)?;
        let rank_bytes = costs.rank_fixed_bytes() + costs.rank_pool_bytes(kv_tokens);
        let free = self.free_bytes()? as u64;
        let (needed, usable) = match self {
            Self::Cpu(_) => ((copies * ranks) as u64 * rank_bytes, free),
            Self::Cuda(_) => (copies as u64 * rank_bytes, usable_card_bytes(free)),
        };
        ensure!(
            needed <= usable,
            "it needs about {:.1} GiB of memory, and {:.1} GiB are free",
            gibibytes(needed),
            gibibytes(usable)
        );
        Ok(())
    }

    pub(super) fn load(self, model: &Checkpoint, ranks: usize, kv_tokens: usize) -> Result<Loaded> {
        match self {
            Self::Cpu(kernels) => {
                let cpu = cpu(kernels, ranks)?;
                let profile = cpu.profile().clone();
                let fingerprint = Some(cpu.fingerprint());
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

    /// Checks each kernel of `probe`, which is a one-layer program cut from a model.
    pub(super) fn check_kernels(self, probe: &Program) -> Result<Vec<Finding>> {
        Ok(match self {
            Self::Cpu(kernels) => {
                let cpu = cpu(kernels, 1)?;
                Trial::new(probe, |program| cpu.device(program))?.check_kernels()
            }
            Self::Cuda(options) => cuda(options, 1)?.check_kernels(probe)?,
        })
    }

    /// The sizes of step, up to `most`, that each run different code: a GPU's batch buckets, and on a CPU also
    /// every number of rows in a tile.
    pub(super) fn step_sizes(self, most: u32) -> Vec<usize> {
        let smallest = if let Self::Cpu(_) = self { 1..=16 } else { 1..=1 };
        let mut sizes: Vec<usize> = smallest.chain(baton_cuda::buckets(most as usize)).collect();
        for size in &mut sizes {
            *size = (*size).min(most as usize);
        }
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }

    /// Measures the peak rates of all `ranks` together.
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
                let card = cuda(options, 1)?.measure_peaks()?;
                let cards = ranks as f64;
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
