//! The memory that steps work in.

use baton_core::{Capacity, TokenId};
use baton_model::Shape;

use crate::CpuError;
use crate::attention::{KvCache, qkv_width};
use crate::matmul::Inputs;
use crate::memory::Buffer;

pub(crate) struct Workspace {
    pub(crate) cache: KvCache,
    pub(crate) slots: Vec<TokenId>,
    /// A row for each live token.
    pub(crate) residual: Buffer,
    pub(crate) normed: Inputs,
    pub(crate) qkv: Buffer,
    /// The output of the attention, or of the gate.
    pub(crate) kept: Inputs,
    /// On rank 0, a row of [`logits_stride`] for each output.
    pub(crate) logits: Buffer,
    /// On rank 0, such a row for each slot. Only those of sequences that were late become resident.
    pub(crate) kept_logits: Buffer,
}

pub(crate) fn logits_stride(shape: &Shape) -> usize {
    shape.vocab_stride() * shape.rank.count
}

impl Workspace {
    pub(crate) fn new(shape: &Shape, capacity: Capacity) -> Result<Self, CpuError> {
        let (tokens, slots) = (capacity.step_tokens as usize, capacity.slots as usize);
        let logits = if shape.rank.index == 0 { slots * logits_stride(shape) } else { 0 };
        Ok(Self {
            cache: KvCache::new(shape, capacity.pages as usize)?,
            slots: vec![TokenId(0); slots],
            residual: Buffer::new(tokens * shape.hidden)?,
            normed: Inputs::new(tokens, shape.hidden)?,
            qkv: Buffer::new(tokens * qkv_width(shape))?,
            kept: Inputs::new(tokens, kept_width(shape))?,
            logits: Buffer::new(logits)?,
            kept_logits: Buffer::new(logits)?,
        })
    }

    /// The most words that a rank posts to the others at once.
    pub(crate) fn post_words(shape: &Shape, capacity: Capacity) -> usize {
        let most = (capacity.step_tokens as usize * shape.hidden)
            .max(capacity.slots as usize * shape.vocab_stride());
        if shape.rank.count == 1 { 0 } else { most }
    }

    /// About what the fullest step makes resident, apart from the KV pool.
    pub(crate) fn bytes(shape: &Shape, capacity: Capacity) -> usize {
        let token_words = 2 * shape.hidden + qkv_width(shape) + kept_width(shape);
        let logits = 2 * capacity.slots as usize * shape.vocab_stride();
        4 * (capacity.step_tokens as usize * token_words + logits + 2 * Self::post_words(shape, capacity))
    }
}

fn kept_width(shape: &Shape) -> usize {
    shape.intermediate.max(shape.heads * shape.head_size)
}
