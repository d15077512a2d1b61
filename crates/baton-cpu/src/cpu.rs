//! The processor that a worker runs on, and its division among ranks.

use std::num::NonZero;
use std::sync::Arc;

use baton_engine::DeviceError;
use baton_model::{Profile, Program};

use crate::check::{CheckOutcome, check};
use crate::device::RankResources;
use crate::lanes::Kernels;
use crate::plan::Fusion;
use crate::rank_group::RankGroup;
use crate::stopwatch::Stopwatch;
use crate::{CpuDevice, CpuError, KernelSet};

/// Raise this with every change to a kernel, the sampler or a model's program that can change a bit of a result.
pub(crate) const NUMERICS_VERSION: u32 = 2;

/// What a worker may use.
#[derive(Clone, Copy, Debug)]
pub struct CpuOptions {
    /// The compute threads of all ranks together. Each rank gets at least one. The default is every core that the
    /// process may use, within its container's quota.
    pub threads: usize,
    /// The number of tensor-parallel ranks.
    pub ranks: usize,
    /// The default is [`KernelSet::best`].
    pub kernels: KernelSet,
    /// The bytes for weights, KV pages and activations, over all ranks. The default is no limit.
    pub memory: usize,
}

impl Default for CpuOptions {
    fn default() -> Self {
        let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self { threads, ranks: 1, kernels: KernelSet::best(), memory: usize::MAX }
    }
}

/// Makes a [`CpuDevice`] for each rank of one model. Clones share the memory through which those ranks communicate.
#[derive(Clone)]
pub struct Cpu {
    options: CpuOptions,
    kernels: Kernels,
    /// What the start-up check found.
    bits: CheckOutcome,
    pub(crate) fusion: Fusion,
    group: Arc<RankGroup>,
    profile: Profile,
}

impl Cpu {
    /// Checks the options, and checks the kernel set against golden bits on a tiny model.
    pub fn new(options: CpuOptions) -> Result<Self, CpuError> {
        Self::checked(options, options.kernels.kernels()?)
    }

    pub(crate) fn checked(options: CpuOptions, kernels: Kernels) -> Result<Self, CpuError> {
        let bits = check(kernels)
            .map_err(|fault| CpuError::Check { set: options.kernels.to_string(), fault: fault.0 })?;
        Ok(Self { bits, ..Self::with_kernels(options, kernels)? })
    }

    pub(crate) fn with_kernels(options: CpuOptions, kernels: Kernels) -> Result<Self, CpuError> {
        match options {
            CpuOptions { threads: 0, .. } => Err(CpuError::Zero { name: "the number of threads" }),
            CpuOptions { ranks: 0, .. } => Err(CpuError::Zero { name: "the number of ranks" }),
            _ => Ok(Self {
                options,
                kernels,
                bits: CheckOutcome::Golden,
                fusion: Fusion::On,
                group: RankGroup::new(options.ranks)?,
                profile: Profile::default(),
            }),
        }
    }

    /// Makes the device of one rank, and starts its threads. Call it once for each rank, on the thread
    /// that will use the device.
    pub fn device(&self, program: &Program) -> Result<CpuDevice, DeviceError> {
        let CpuOptions { threads, ranks, memory, .. } = self.options;
        let rank = program.rank.index;
        let member = self.group.join(rank).filter(|_| program.rank.count == ranks);
        let member = member.ok_or(CpuError::Misuse("a `Cpu` makes one device for each of its ranks"))?;
        let threads = (threads / ranks + usize::from(rank < threads % ranks)).max(1);
        #[cfg(target_os = "linux")]
        crate::numa::bind(program.rank, threads);
        let resources = RankResources { kernels: self.kernels, threads, memory: memory / ranks };
        let stopwatch = Stopwatch::new((rank == 0).then(|| self.profile.clone()));
        Ok(CpuDevice::new(program, resources, self.fusion, member, stopwatch)?)
    }

    /// The timings of the first rank's kernels, which are taken only while the profile is recording.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// A description for logs: `cpu avx2 x2` is two threads, and `cpu avx2 x8, 2 ranks` is four on each rank.
    pub fn description(&self) -> String {
        let CpuOptions { threads, ranks, kernels, .. } = self.options;
        let description = format!("cpu {kernels} x{}", threads.max(ranks));
        if ranks == 1 { description } else { format!("{description}, {ranks} ranks") }
    }

    /// This device's part of the worker's fingerprint: everything that decides the bits of its results. The numbers
    /// of threads and ranks are left out, and so is the kernel set if it gave the golden bits.
    pub fn fingerprint(&self) -> String {
        match &self.bits {
            CheckOutcome::Golden => format!("cpu/{NUMERICS_VERSION}"),
            CheckOutcome::Other { digest } => {
                format!("cpu/{NUMERICS_VERSION}/{}/{digest}", self.options.kernels)
            }
        }
    }

    /// What to tell the operator if the kernel set did not give the golden bits.
    pub fn warning(&self) -> Option<String> {
        (self.bits != CheckOutcome::Golden).then(|| {
            format!(
                "the {} kernels round differently on this processor than on others, so they get a fingerprint \
                 of their own, and a hand-off to another processor may change tokens; try another --cpu-kernels",
                self.options.kernels
            )
        })
    }
}
