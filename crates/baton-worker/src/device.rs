//! Chooses the device, gives it this worker's share of the machine, and loads the model on it.

use std::time::Duration;

use anyhow::{Result, ensure};
use baton_core::{CacheKind, Paging};
use baton_cpu::{Cpu, CpuOptions, KernelSet};
use baton_cuda::Cuda;
use baton_engine::Executor;
use baton_model::{Checkpoint, ModelExecutor, PAGE_TOKENS};
use sysinfo::{MemoryRefreshKind, Process, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use crate::pages::TierSizes;
use crate::{DeviceKind, WorkerConfig};

/// What a worker holds beside its device and its callers' memory: the tokenizer, the grammar compiler and links.
const HOST_BYTES: usize = 64 << 20;
/// The defaults of `caller-memory-mib`. GPUs run more choices at once, and their hosts have memory to spare.
const CPU_CALLER_MIB: usize = 192;
const GPU_CALLER_MIB: usize = 1024;
/// The host memory for pages on their way to or from the disk and other workers.
const CPU_TRANSIT_BYTES: usize = 64 << 20;
const GPU_TRANSIT_BYTES: usize = 512 << 20;
/// With GPUs the host tier is by default this many pools, within one part in so many of the worker's memory.
const DEFAULT_HOST_POOLS: usize = 2;
const DEFAULT_HOST_SHARE: usize = 4;

pub(crate) struct Started {
    pub(crate) executor: ModelExecutor,
    /// For people.
    pub(crate) description: String,
    /// All of the device that decides its bits; `None` if it cannot promise batch invariance.
    pub(crate) numerics: Option<String>,
    /// The host memory that the worker may hold for callers.
    pub(crate) caller_bytes: usize,
    pub(crate) tier_sizes: TierSizes,
}

/// The pages that `kv-host-tokens` asks for, if it is set.
fn chosen_host_pages(config: &WorkerConfig, checkpoint: &Checkpoint) -> Result<Option<usize>> {
    // A text encoder publishes no page, so a host tier would stay empty.
    let tokens = if checkpoint.is_encoder() { Some(0) } else { config.kv_host_tokens };
    let Some(tokens) = tokens else { return Ok(None) };
    let cache = &checkpoint.program().cache;
    let state = Some(CacheKind::State { pages: cache.state.pages() }).filter(|kind| kind.state_pages() > 0);
    let kinds: Vec<_> = cache.groups.iter().copied().map(CacheKind::from).chain(state).collect();
    let pages = Paging::new(PAGE_TOKENS as u32, &kinds).tier_pages(tokens);
    let (needed, usable) = (pages.saturating_mul(cache.page_bytes), own_memory(config).unwrap_or(usize::MAX));
    ensure!(
        needed < usable,
        "kv-host-tokens is {tokens}, which takes {} MiB, and this worker may use {} MiB in all; lower it",
        needed >> 20,
        usable >> 20
    );
    Ok(Some(pages))
}

fn caller_bytes(config: &WorkerConfig, default_mib: usize) -> usize {
    config.caller_memory_mib.map_or(default_mib, usize::from).saturating_mul(1 << 20)
}

/// Loads `checkpoint` on the first `ranks` of the worker's ranks, and leaves `other_bytes` of host memory to adapters and
/// images, where the device is the CPU.
pub(crate) fn start(
    config: &WorkerConfig,
    checkpoint: &Checkpoint,
    ranks: usize,
    other_bytes: usize,
) -> Result<Started> {
    match config.device {
        DeviceKind::Auto if baton_cuda::sees_a_card() => start_cuda(config, checkpoint, ranks),
        DeviceKind::Auto | DeviceKind::Cpu => start_cpu(config, checkpoint, ranks, other_bytes),
        DeviceKind::Cuda => start_cuda(config, checkpoint, ranks),
    }
}

fn start_cuda(config: &WorkerConfig, checkpoint: &Checkpoint, ranks: usize) -> Result<Started> {
    let host_pages = chosen_host_pages(config, checkpoint)?;
    let cuda = Cuda::open(baton_cuda::Options {
        first_card: config.share.index * config.tensor_parallel.get(),
        ranks,
        graphs: config.cuda_graphs,
        stuck_after: Duration::from_secs(config.stuck_seconds.into()),
    })?;
    let cards = cuda.clone();
    let executor =
        ModelExecutor::start(checkpoint, ranks, config.kv_tokens.map(usize::from), move |program| {
            cards.device(program)
        })?;
    let host_pages = host_pages.unwrap_or_else(|| {
        let affordable =
            own_memory(config).unwrap_or(0) / DEFAULT_HOST_SHARE / executor.page_layout().most_bytes();
        affordable.min(DEFAULT_HOST_POOLS * executor.capacity().pages as usize)
    });
    Ok(Started {
        tier_sizes: TierSizes::new(config, &executor, host_pages, GPU_TRANSIT_BYTES),
        executor,
        description: cuda.description(),
        numerics: cuda.fingerprint(),
        caller_bytes: caller_bytes(config, GPU_CALLER_MIB),
    })
}

fn start_cpu(
    config: &WorkerConfig,
    checkpoint: &Checkpoint,
    ranks: usize,
    other_bytes: usize,
) -> Result<Started> {
    let (all, parts) = (CpuOptions::default(), config.share.count.get());
    let own_threads = all.threads / parts + usize::from(config.share.index < all.threads % parts);
    let caller_bytes = caller_bytes(config, CPU_CALLER_MIB);
    let host_pages = chosen_host_pages(config, checkpoint)?.unwrap_or(0);
    let tier_bytes = host_pages * checkpoint.program().cache.page_bytes;
    let host_bytes =
        [caller_bytes, tier_bytes, other_bytes].into_iter().fold(HOST_BYTES, usize::saturating_add);
    let cpu = Cpu::new(CpuOptions {
        threads: config.threads.map_or(own_threads.max(1), usize::from),
        ranks,
        kernels: config.cpu_kernels.as_deref().map_or(Ok(all.kernels), str::parse::<KernelSet>)?,
        memory: own_memory(config).map_or(all.memory, |bytes| bytes.saturating_sub(host_bytes)),
    })?;
    if let Some(warning) = cpu.warning() {
        tracing::warn!("{warning}");
    }
    let (description, numerics) = (cpu.description(), Some(cpu.fingerprint()));
    let executor =
        ModelExecutor::start(checkpoint, ranks, config.kv_tokens.map(usize::from), move |program| {
            cpu.device(program)
        })?;
    let tier_sizes = TierSizes::new(config, &executor, host_pages, CPU_TRANSIT_BYTES);
    Ok(Started { executor, description, numerics, caller_bytes, tier_sizes })
}

/// This worker's part of the host's memory, in bytes.
pub(crate) fn own_memory(config: &WorkerConfig) -> Option<usize> {
    Some(usable_memory()? as usize / config.share.count.get())
}

/// One of so many equal `parts` of [`own_memory`]. Where that is unknown, it is too large to limit anything.
pub(crate) fn memory_share(config: &WorkerConfig, parts: usize) -> usize {
    own_memory(config).unwrap_or(usize::MAX) / parts
}

/// The machine's memory, or the lowest limit of this process's cgroup and its ancestors. It is the total
/// rather than what is free now, so that a restarted worker gets the pool that it had.
fn usable_memory() -> Option<u64> {
    let mut system = System::new_with_specifics(
        RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()),
    )
    .ok()?;
    let pid = sysinfo::get_current_pid().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    // The root's limit is the container's, and can be read even where the process's cgroup cannot be found.
    let cgroups = [system.process(pid).and_then(Process::cgroup_limits), system.cgroup_limits()];
    let limits = cgroups.into_iter().flatten().map(|limits| limits.total_memory);
    Some(limits.fold(system.total_memory(), u64::min)).filter(|&bytes| bytes > 0)
}
