//! The memory whose size follows from a device's capacity.

use baton_core::{Capacity, TokenId};
use baton_model::Program;
use baton_model::program::Op;

use crate::CpuError;
use crate::attention::KvCache;
use crate::logits::Logits;
use crate::matmul::Inputs;
use crate::plan::Layout;
use crate::workspace::Workspace;

pub(super) struct Reserved {
    pub(super) capacity: Capacity,
    pub(super) cache: KvCache,
    pub(super) workspace: Workspace,
    /// Where a matmul converts an input that is stored as rows.
    pub(super) staged: Inputs,
    pub(super) logits: Logits,
    /// The token that was last drawn into each slot.
    pub(super) slots: Vec<TokenId>,
}

impl Reserved {
    pub(super) fn new(program: &Program, layout: &Layout, capacity: Capacity) -> Result<Self, CpuError> {
        let (tokens, slots) = (capacity.step_tokens as usize, capacity.slots as usize);
        Ok(Self {
            capacity,
            cache: KvCache::new(&program.cache, capacity.pages as usize)?,
            workspace: Workspace::new(layout, tokens)?,
            staged: Inputs::new(tokens, layout.staged_width)?,
            logits: Logits::new(program, slots)?,
            slots: vec![TokenId(0); slots],
        })
    }

    /// About what the fullest step makes resident, apart from the KV pool.
    pub(super) fn bytes(program: &Program, layout: &Layout, capacity: Capacity) -> usize {
        let (tokens, slots) = (capacity.step_tokens as usize, capacity.slots as usize);
        let staged = 4 * tokens * layout.staged_width;
        let posts = 2 * 4 * post_words(program, capacity);
        Workspace::bytes(layout, tokens) + staged + Logits::bytes(program, slots) + posts
    }
}

/// The most words that a rank posts to the others at once: embeddings, its part of a gather, or logits.
pub(super) fn post_words(program: &Program, capacity: Capacity) -> usize {
    let (tokens, slots) = (capacity.step_tokens as usize, capacity.slots as usize);
    let is_split = program.rank.count > 1;
    let words = |op: &Op| match op {
        Op::Gather(gather) => tokens * program[gather.input].width,
        Op::Embed(_) if is_split => tokens * program.hidden,
        Op::Logits(_) if is_split => slots * program.vocab_stride(),
        _ => 0,
    };
    program.ops.iter().map(words).max().unwrap_or(0)
}
