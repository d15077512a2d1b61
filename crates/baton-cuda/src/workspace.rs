//! All the memory that steps use.

use std::sync::Arc;

use baton_core::Capacity;
use baton_engine::Transfer;
use baton_model::Program;

use crate::adapters::Slots;
use crate::driver::{Address, Buffer, Gpu};
use crate::grid::launch_on_rows;
use crate::kernels::Kernels;
use crate::kv_cache::KvCache;
use crate::page_copies::PageCopies;
use crate::plan::{Block, Plan, Plans};
use crate::readback::Readbacks;
use crate::sampler::Sampler;
use crate::shared_sampling::SharedSampling;
use crate::step::{StepUpload, bucket};
use crate::{Result, arguments};

pub(crate) struct Workspace {
    /// The largest bucket of tokens. `max_outputs` is the largest bucket of rows of logits.
    pub(crate) max_tokens: usize,
    pub(crate) max_outputs: usize,
    pub(crate) step: StepUpload,
    pub(crate) sampler: Sampler,
    /// `None` with one rank, or without logits.
    pub(crate) shared_sampling: Option<SharedSampling>,
    pub(crate) readbacks: Readbacks,
    /// `None` if the program has no adapter slots.
    pub(crate) adapter_slots: Option<Slots>,
    /// The plan's blocks. The rows that pad a step to its bucket may hold anything, and affect no other row.
    pub(crate) blocks: Buffer<u8>,
    /// The results of attention's splits, until they are merged.
    pub(crate) partials: Buffer<f32>,
    /// The hidden states that the step wants read back.
    pub(crate) hidden_states: Buffer<f32>,
    /// This rank's slice of each output's logits.
    pub(crate) logits: Buffer<f32>,
    /// A row for each slot, for logits that are sampled in a later step.
    kept_logits: Buffer<f32>,
    vocab_stride: usize,
    /// Declared before `kv_cache`, because dropping it waits for the copies that use those pages.
    pub(crate) page_copies: PageCopies,
    pub(crate) kv_cache: KvCache,
}

impl Workspace {
    pub(crate) fn new(
        gpu: &Arc<Gpu>,
        kernels: &Kernels,
        program: &Program,
        plans: &Plans,
        capacity: Capacity,
    ) -> Result<Self> {
        let Program { rank, hidden, vocab, .. } = *program;
        let tokens = bucket(capacity.step_tokens as usize);
        let slots = capacity.slots as usize;
        let vocab_stride = if program.has_logits() { program.vocab_stride() } else { 0 };
        let step = StepUpload::new(gpu, kernels, program, &plans.base.attention_kinds, capacity)?;
        let shared_sampling = (rank.count > 1 && program.has_logits())
            .then(|| SharedSampling::new(gpu, rank, vocab_stride, slots));
        Ok(Self {
            max_tokens: tokens,
            max_outputs: bucket(slots),
            sampler: Sampler::new(gpu, vocab, rank.count, slots)?,
            shared_sampling: shared_sampling.transpose()?,
            readbacks: Readbacks::new(gpu, slots, tokens * hidden * usize::from(rank.index == 0))?,
            adapter_slots: (program.adapter_slots.count > 0).then(|| Slots::new(gpu, program)).transpose()?,
            blocks: Buffer::new(gpu, tokens * plans.token_bytes())?,
            partials: Buffer::new(gpu, step.partial_floats())?,
            hidden_states: Buffer::new(gpu, tokens * hidden)?,
            logits: Buffer::new(gpu, bucket(slots) * vocab_stride)?,
            kept_logits: Buffer::new(gpu, slots * vocab_stride)?,
            vocab_stride,
            page_copies: PageCopies::new(gpu, &program.cache, capacity.pages as usize)?,
            kv_cache: KvCache::new(gpu, &program.cache, capacity.pages as usize)?,
            step,
        })
    }

    pub(crate) fn address(&self, plan: &Plan, block: Block) -> Address {
        self.blocks.at(plan.offset(block, self.max_tokens))
    }

    /// Queues the copy that `transfer` describes, as one launch.
    pub(crate) fn transfer(&self, kernels: &Kernels, transfer: Transfer) -> Result<()> {
        let copy = |from: Address, to: Address, words: usize| {
            let output = arguments::Target::new(to, Address::NULL, words);
            let input = arguments::Source::new(from, words, 0);
            let arguments = arguments::CopyRows { input, output, wanted: Address::NULL };
            launch_on_rows(&kernels.copy_rows, 1, output, arguments)
        };
        let row = |rows: &Buffer<f32>, index: u32| rows.at(index as usize * self.vocab_stride);
        match transfer {
            Transfer::Page { from, to } => copy(
                self.kv_cache.page(from),
                self.kv_cache.page(to),
                self.kv_cache.page_bytes / size_of::<f32>(),
            ),
            Transfer::KeepLogits { output, slot } => {
                copy(row(&self.logits, output), row(&self.kept_logits, slot.0), self.vocab_stride)
            }
            Transfer::RestoreLogits { slot, output } => {
                copy(row(&self.kept_logits, slot.0), row(&self.logits, output), self.vocab_stride)
            }
        }
    }
}
