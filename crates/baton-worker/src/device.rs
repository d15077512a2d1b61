//! Chooses the device, gives it this worker's share of the machine, and loads the model on it.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};
use baton_core::Paging;
use baton_cpu::{Cpu, CpuOptions, KernelSet};
use baton_cuda::Cuda;
use baton_engine::Executor;
use baton_model::program::costs;
use baton_model::{Checkpoint, ModelExecutor, PAGE_TOKENS};

use crate::host_memory::own_memory;
use crate::pages::TierSizes;
use crate::{DeviceKind, WorkerConfig};

/// The host memory that is set aside for the tokenizer, the grammar compiler and the links.
const OVERHEAD_BYTES: usize = 64 << 20;
/// The defaults of `caller-memory-mib`. GPUs run more choices at once, and their hosts have memory to spare.
const CPU_CALLER_MIB: usize = 192;
const GPU_CALLER_MIB: usize = 1024;
/// The host memory for pages on their way to or from the disk and other workers.
const CPU_TRANSIT_BYTES: usize = 64 << 20;
const GPU_TRANSIT_BYTES: usize = 512 << 20;
/// With GPUs, the host tier is by default this many times the size of the KV pool.
const DEFAULT_HOST_POOLS: usize = 2;
/// The default host tier takes at most the worker's memory divided by this.
const HOST_TIER_MEMORY_DIVISOR: usize = 4;

pub(crate) struct StartedDevice {
    pub(crate) executor: ModelExecutor,
    /// Describes the device in logs and in `baton status`.
    pub(crate) description: String,
    /// Names everything about the device that affects the bits of its results, and goes into the worker's
    /// fingerprint. `None` if the device cannot promise batch invariance.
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
    let program = checkpoint.program();
    let groups = costs::cache_groups(std::slice::from_ref(program));
    let kinds: Vec<_> = groups.iter().map(|group| group.kind).collect();
    let pages = Paging::new(PAGE_TOKENS as u32, &kinds).tier_pages(tokens);
    let needed = pages.saturating_mul(program.cache.page_bytes);
    let usable = own_memory(config).unwrap_or(usize::MAX);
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

/// Loads a model that helps the served one, such as a draft model, on the worker's first rank. It gets a KV pool of
/// `kv_tokens`, and no host tier.
pub(crate) fn start_auxiliary(
    config: &WorkerConfig,
    checkpoint: &Checkpoint,
    kv_tokens: usize,
) -> Result<StartedDevice> {
    let config =
        WorkerConfig { kv_tokens: NonZeroUsize::new(kv_tokens), kv_host_tokens: Some(0), ..config.clone() };
    start_on_ranks(&config, checkpoint, 1, 0)
}

/// Loads the served model on all ranks. On the CPU, its KV pool leaves `other_bytes` of memory to adapters and images.
pub(crate) fn start(
    config: &WorkerConfig,
    checkpoint: &Checkpoint,
    other_bytes: usize,
) -> Result<StartedDevice> {
    start_on_ranks(config, checkpoint, config.tensor_parallel.get(), other_bytes)
}

fn start_on_ranks(
    config: &WorkerConfig,
    checkpoint: &Checkpoint,
    ranks: usize,
    other_bytes: usize,
) -> Result<StartedDevice> {
    match config.device {
        DeviceKind::Auto if baton_cuda::sees_a_card() => start_cuda(config, checkpoint, ranks),
        DeviceKind::Auto | DeviceKind::Cpu => start_cpu(config, checkpoint, ranks, other_bytes),
        DeviceKind::Cuda => start_cuda(config, checkpoint, ranks),
    }
}

fn start_cuda(config: &WorkerConfig, checkpoint: &Checkpoint, ranks: usize) -> Result<StartedDevice> {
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
            own_memory(config).unwrap_or(0) / HOST_TIER_MEMORY_DIVISOR / executor.page_layout().most_bytes();
        affordable.min(DEFAULT_HOST_POOLS * executor.capacity().pages as usize)
    });
    Ok(StartedDevice {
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
) -> Result<StartedDevice> {
    let machine = CpuOptions::default();
    let workers = config.share.count.get();
    let own_threads = machine.threads / workers + usize::from(config.share.index < machine.threads % workers);
    let caller_bytes = caller_bytes(config, CPU_CALLER_MIB);
    let host_pages = chosen_host_pages(config, checkpoint)?.unwrap_or(0);
    let tier_bytes = host_pages * checkpoint.program().cache.page_bytes;
    let host_bytes =
        [caller_bytes, tier_bytes, other_bytes].into_iter().fold(OVERHEAD_BYTES, usize::saturating_add);
    let cpu = Cpu::new(CpuOptions {
        threads: config.threads.map_or(own_threads.max(1), usize::from),
        ranks,
        kernels: config.cpu_kernels.as_deref().map_or(Ok(machine.kernels), str::parse::<KernelSet>)?,
        memory: own_memory(config).map_or(machine.memory, |bytes| bytes.saturating_sub(host_bytes)),
    })?;
    if let Some(warning) = cpu.warning() {
        tracing::warn!("{warning}");
    }
    let description = cpu.description();
    let numerics = Some(cpu.fingerprint());
    let executor =
        ModelExecutor::start(checkpoint, ranks, config.kv_tokens.map(usize::from), move |program| {
            cpu.device(program)
        })?;
    let tier_sizes = TierSizes::new(config, &executor, host_pages, CPU_TRANSIT_BYTES);
    Ok(StartedDevice { executor, description, numerics, caller_bytes, tier_sizes })
}
