//! All the memory that steps use.

use std::sync::Arc;

use baton_core::Capacity;
use baton_engine::Transfer;
use baton_model::Shape;
use half::bf16;

use crate::Result;
use crate::collective::Collective;
use crate::driver::{Address, Buffer, Gpu};
use crate::kernels::{CopyRuns, Kernels, LOAD_BYTES};
use crate::readback::Trays;
use crate::sampler::Sampler;
use crate::shared_sampling::SharedSampling;
use crate::step::{StepUpload, bucket};

pub(crate) struct Workspace {
    /// The largest bucket of tokens, and of logits.
    pub(crate) most_tokens: usize,
    pub(crate) most_outputs: usize,
    pub(crate) step: StepUpload,
    pub(crate) sampler: Sampler,
    /// `None` with one rank.
    pub(crate) shared_sampling: Option<SharedSampling>,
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
    /// This rank's slice of each output's logits.
    pub(crate) logits: Buffer<f32>,
    /// A row for each slot, for logits that are sampled in a later step.
    kept_logits: Buffer<f32>,
    pool: Buffer<bf16>,
    layers: usize,
}

impl Workspace {
    pub(crate) fn new(gpu: &Arc<Gpu>, kernels: &Kernels, shape: &Shape, capacity: Capacity) -> Result<Self> {
        let Shape { rank, hidden, head_size, intermediate, .. } = *shape;
        let (tokens, slots) = (bucket(capacity.step_tokens as usize), capacity.slots as usize);
        let (queries, qkv) = (shape.heads * head_size, (shape.heads + 2 * shape.kv_heads) * head_size);
        let logits = bucket(slots) * shape.vocab_stride();
        let (sums, shared) = (Collective::room(rank, hidden, tokens), usize::from(rank.count > 1));
        let has_sinks = shape.windows.iter().flatten().any(|window| window.sinks > 0);
        let step = StepUpload::new(gpu, kernels, shape, capacity)?;
        Ok(Self {
            most_tokens: tokens,
            most_outputs: bucket(slots),
            sampler: Sampler::new(gpu, shape, slots)?,
            shared_sampling: (rank.count > 1).then(|| SharedSampling::new(gpu, shape, slots)).transpose()?,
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
            logits: Buffer::new(gpu, logits)?,
            kept_logits: Buffer::new(gpu, slots * shape.vocab_stride())?,
            pool: Buffer::new(gpu, capacity.pages as usize * shape.page_bytes() / size_of::<bf16>())?,
            layers: shape.layers(),
            step,
        })
    }

    /// One layer of the pool.
    pub(crate) fn pages(&self, layer: usize) -> Address {
        self.pool.at(self.pool.len() / self.layers * layer)
    }

    /// Waits for the card, and returns one layer of the pool.
    pub(crate) fn read_pages(&self, layer: usize) -> Result<Vec<bf16>> {
        let len = self.pool.len() / self.layers;
        self.pool.to_vec(layer * len..(layer + 1) * len)
    }

    /// Queues a copy, as one launch however many layers it covers.
    pub(crate) fn transfer(&self, kernels: &Kernels, shape: &Shape, transfer: Transfer) -> Result<()> {
        const THREADS: usize = 256;
        let copy = |from: Address, to: Address, runs: usize, run_bytes: usize| {
            let (pitch, width) =
                (self.pool.len() / self.layers * size_of::<bf16>() / LOAD_BYTES, run_bytes / LOAD_BYTES);
            let arguments = CopyRuns { from, to, pitch: pitch as u64, width: width as u64 };
            kernels.copy_runs.launch([width.div_ceil(THREADS), runs, 1], THREADS, arguments)
        };
        let stride = shape.vocab_stride();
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
