//! The memory whose size depends on a device's capacity: the KV pool, and the working space of a step.

use baton_core::{Capacity, TokenId};
use baton_model::Program;
use baton_model::program::Op;

use crate::CpuError;
use crate::kernels::attention::KvCache;
use crate::kernels::logits::Logits;
use crate::kernels::matmul::{GroupedInputs, LowRankSpace, QuantizedInputs};
use crate::kernels::matmul_inputs::Inputs;
use crate::kernels::recurrent::ScanSpace;
use crate::plan::Layout;
use crate::workspace::Workspace;

pub(super) struct ReservedMemory {
    pub(super) capacity: Capacity,
    pub(super) cache: KvCache,
    pub(super) workspace: Workspace,
    /// Holds a matmul's input while it is converted from f32 rows to the layout of matmul inputs.
    pub(super) staged: Inputs,
    pub(super) quantized: QuantizedInputs,
    /// Holds the inputs of an expert or head matmul, sorted by the matrix that multiplies them.
    pub(super) grouped: GroupedInputs,
    pub(super) low_rank: LowRankSpace,
    pub(super) scan: ScanSpace,
    pub(super) logits: Logits,
    /// The token that was last drawn into each slot.
    pub(super) slots: Vec<TokenId>,
}

impl ReservedMemory {
    pub(super) fn new(program: &Program, layout: &Layout, capacity: Capacity) -> Result<Self, CpuError> {
        let tokens = capacity.step_tokens as usize;
        let slots = capacity.slots as usize;
        let grouped = GroupedSize::largest(program);
        Ok(Self {
            capacity,
            cache: KvCache::new(&program.cache, capacity.pages as usize)?,
            workspace: Workspace::new(layout, tokens)?,
            staged: Inputs::new(tokens, layout.staged_width)?,
            quantized: QuantizedInputs::new(tokens, widest_quantized(program))?,
            grouped: GroupedInputs::new(tokens * grouped.rows_per_token, grouped.width)?,
            low_rank: LowRankSpace::new(program, tokens)?,
            scan: ScanSpace::new(tokens * ScanSpace::token_words(program))?,
            logits: Logits::new(program, slots)?,
            slots: vec![TokenId(0); slots],
        })
    }

    /// An estimate of the memory that the largest step makes resident, without the KV pool.
    pub(super) fn bytes(program: &Program, layout: &Layout, capacity: Capacity) -> usize {
        let tokens = capacity.step_tokens as usize;
        let slots = capacity.slots as usize;
        let grouped = GroupedSize::largest(program);
        let widths = layout.staged_width + widest_quantized(program) + grouped.rows_per_token * grouped.width;
        let staged =
            4 * tokens * (widths + LowRankSpace::token_words(program) + ScanSpace::token_words(program));
        let messages = 2 * 4 * message_words(program, capacity);
        Workspace::bytes(layout, tokens) + staged + Logits::bytes(program, slots) + messages
    }
}

/// The most inputs that a quantized matrix has, or 0.
fn widest_quantized(program: &Program) -> usize {
    let quantized = program.matrices.iter().filter(|matrix| matrix.encoding.is_some());
    quantized.map(|matrix| matrix.inputs).max().unwrap_or(0)
}

/// The largest input of any expert or head matmul in a program.
#[derive(Default)]
struct GroupedSize {
    rows_per_token: usize,
    width: usize,
}

impl GroupedSize {
    fn largest(program: &Program) -> Self {
        let mut largest = Self::default();
        for op in &program.ops {
            let (rows_per_token, width) = match op {
                Op::ExpertMatMul(matmul) => {
                    (program[matmul.outputs[0]].rows_per_token, program[matmul.input].width)
                }
                Op::HeadMatMul(matmul) => {
                    let width = program[matmul.matrix].inputs;
                    (program[matmul.input].width / width, width)
                }
                _ => continue,
            };
            largest.rows_per_token = largest.rows_per_token.max(rows_per_token);
            largest.width = largest.width.max(width);
        }
        largest
    }
}

/// The size of the largest message that a rank sends to the others: embeddings, its part of a gather, or logits.
pub(super) fn message_words(program: &Program, capacity: Capacity) -> usize {
    let tokens = capacity.step_tokens as usize;
    let slots = capacity.slots as usize;
    let is_split = program.rank.count > 1;
    let words = |op: &Op| match op {
        Op::Gather(gather) => tokens * program[gather.input].rows_per_token * program[gather.input].width,
        Op::Embed(embed) if is_split => tokens * program[embed.output].width,
        Op::Logits(_) if is_split => slots * program.vocab_stride(),
        _ => 0,
    };
    program.ops.iter().map(words).max().unwrap_or(0)
}
