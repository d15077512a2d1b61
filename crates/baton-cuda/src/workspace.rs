//! All the memory that steps use, and how much of it a card can afford.

use std::sync::Arc;

use baton_core::Capacity;
use baton_engine::{DeviceError, Transfer};
use baton_model::{PAGE_TOKENS, Shape};
use half::bf16;

use crate::collective::Collective;
use crate::driver::{Address, Buffer, Gpu};
use crate::kernels::{CopyRuns, Kernels};
use crate::readback::Trays;
use crate::sampler::Sampler;
use crate::step::{StepUpload, bucket};
use crate::{Result, gibibytes};

/// Bounds the engine's tables when a model is tiny.
const MOST_PAGES: usize = 1 << 20;

pub(crate) struct Workspace {
    /// The largest bucket of tokens, and of logits.
    pub(crate) most_tokens: usize,
    pub(crate) most_outputs: usize,
    pub(crate) step: StepUpload,
    pub(crate) sampler: Sampler,
    pub(crate) trays: Trays,
    pub(crate) residual: Buffer<f32>,
    /// What the next norm adds to the residual.
    pub(crate) update: Buffer<f32>,
    /// The ranks' terms of a sum.
    pub(crate) parts: Buffer<f32>,
    /// The input of the next matmul: a norm's output, attention's, or SiLU(gate) × up.
    pub(crate) inputs: Buffer<bf16>,
    /// The output of a fused matmul.
    pub(crate) fused: Buffer<f32>,
    pub(crate) queries: Buffer<bf16>,
    pub(crate) sink_queries: Buffer<bf16>,
    pub(crate) partials: Buffer<f32>,
    pub(crate) states: Buffer<f32>,
    /// The ranks' logits, one rank after another. Empty with one rank.
    pub(crate) logit_slices: Buffer<f32>,
    pub(crate) logits: Buffer<f32>,
    /// A row for each slot, for logits that are sampled in a later step.
    kept_logits: Buffer<f32>,
    pool: Buffer<bf16>,
    layers: usize,
}

impl Workspace {
    pub(crate) fn new(gpu: &Arc<Gpu>, shape: &Shape, capacity: Capacity) -> Result<Self> {
        let Shape { rank, hidden, head_size, intermediate, .. } = *shape;
        let (tokens, slots) = (bucket(capacity.step_tokens as usize), capacity.slots as usize);
        let (queries, qkv) = (shape.heads * head_size, (shape.heads + 2 * shape.kv_heads) * head_size);
        let logits = bucket(slots) * rank.count * shape.vocab_stride();
        let (sums, shared) = (Collective::room(rank, hidden, tokens), usize::from(rank.count > 1));
        let has_sinks = shape.windows.iter().flatten().any(|window| window.sinks > 0);
        let step = StepUpload::new(gpu, shape, capacity)?;
        Ok(Self {
            most_tokens: tokens,
            most_outputs: bucket(slots),
            sampler: Sampler::new(gpu, shape.vocab, slots)?,
            trays: Trays::new(gpu, slots, tokens * hidden * usize::from(rank.index == 0))?,
            residual: Buffer::new(gpu, tokens * hidden)?,
            update: Buffer::new(gpu, sums)?,
            parts: Buffer::new(gpu, sums * shared)?,
            inputs: Buffer::new(gpu, tokens * hidden.max(queries).max(intermediate))?,
            fused: Buffer::new(gpu, tokens * qkv.max(2 * intermediate))?,
            queries: Buffer::new(gpu, tokens * queries)?,
            sink_queries: Buffer::new(gpu, tokens * queries * usize::from(has_sinks))?,
            partials: Buffer::new(gpu, step.planner().partials() * (head_size + 2))?,
            states: Buffer::new(gpu, tokens * hidden)?,
            logit_slices: Buffer::new(gpu, logits * shared)?,
            logits: Buffer::new(gpu, logits)?,
            kept_logits: Buffer::new(gpu, slots * rank.count * shape.vocab_stride())?,
            pool: Buffer::new(gpu, capacity.pages as usize * shape.page_bytes() / size_of::<bf16>())?,
            layers: shape.layers(),
            step,
        })
    }

    /// One layer of the pool.
    pub(crate) fn pages(&self, layer: usize) -> Address {
        self.pool.at(self.pool.len() / self.layers * layer)
    }

    /// Queues a copy, as one launch however many layers it covers.
    pub(crate) fn transfer(&self, kernels: &Kernels, shape: &Shape, transfer: Transfer) -> Result<()> {
        const THREADS: usize = 256;
        /// The bytes that one thread copies.
        const UNIT: usize = 16;
        let copy = |from: Address, to: Address, runs: usize, run_bytes: usize| {
            let (pitch, width) = (self.pool.len() / self.layers * size_of::<bf16>() / UNIT, run_bytes / UNIT);
            let arguments = CopyRuns { from, to, pitch: pitch as u64, width: width as u64 };
            kernels.copy_runs.launch([width.div_ceil(THREADS), runs, 1], THREADS, arguments)
        };
        let stride = shape.rank.count * shape.vocab_stride();
        let row = |rows: &Buffer<f32>, index: u32| rows.at(index as usize * stride);
        let row_bytes = stride * size_of::<f32>();
        match transfer {
            Transfer::Page { from, to } => {
                let layer_bytes = shape.page_bytes() / self.layers;
                let [from, to] =
                    [from, to].map(|page| self.pool.at(page.index() * layer_bytes / size_of::<bf16>()));
                copy(from, to, self.layers, layer_bytes)
            }
            Transfer::KeepLogits { output, slot } => {
                copy(row(&self.logits, output), row(&self.kept_logits, slot.0), 1, row_bytes)
            }
            Transfer::RestoreLogits { slot, output } => {
                copy(row(&self.kept_logits, slot.0), row(&self.logits, output), 1, row_bytes)
            }
        }
    }
}

/// Batches in proportion to the card, and a pool of `kv_tokens` or else of the memory that is left.
pub(crate) fn propose_capacity(gpu: &Arc<Gpu>, shape: &Shape, kv_tokens: Option<usize>) -> Result<Capacity> {
    let scale = 1u32 << gpu.card.multiprocessors.max(1).ilog2();
    let (slots, step_tokens) = ((4 * scale).clamp(64, 512), (32 * scale).clamp(256, 4096));
    let without_pool = Capacity { page_tokens: PAGE_TOKENS as u32, pages: 0, slots, step_tokens };
    // Allocating the rest for a moment is the one exact way to learn its size.
    let free = Workspace::new(gpu, shape, without_pool).and_then(|_rest| gpu.free_bytes())?;
    // For graphs, and for what cuBLASLt and NCCL load on first use.
    let headroom = gpu.card.bytes / 24;
    let room = free.saturating_sub(headroom);
    let affordable = room / shape.page_bytes();
    let pages = kv_tokens.map_or(affordable.min(MOST_PAGES), |tokens| tokens.div_ceil(PAGE_TOKENS)).max(1);
    if pages > affordable {
        let advice = if affordable == 0 { "use a smaller model" } else { "lower --kv-tokens" };
        return Err(DeviceError(format!(
            "GPU {} has {} left after the weights, which holds {} tokens of KV and not {}; {advice}, or raise --tensor-parallel",
            gpu.card.index,
            gibibytes(room),
            affordable * PAGE_TOKENS,
            pages * PAGE_TOKENS
        )));
    }
    Ok(Capacity { pages: pages as u32, ..without_pool })
}

/// Refuses a model that cannot fit, before any time goes into loading it.
pub(crate) fn require_room_for_weights(gpu: &Gpu, shape: &Shape) -> Result<()> {
    let attention = 2 * (shape.heads + shape.kv_heads) * shape.head_size;
    let rows = shape.layers() * (attention + 3 * shape.intermediate) + shape.vocab_stride();
    let (needed, free) = (rows * shape.hidden * size_of::<bf16>(), gpu.free_bytes()?);
    if needed <= free {
        return Ok(());
    }
    Err(DeviceError(format!(
        "the weights need {} on GPU {}, which has {} free; use a smaller model or a higher --tensor-parallel",
        gibibytes(needed),
        gpu.card.index,
        gibibytes(free)
    )))
}
