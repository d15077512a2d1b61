//! One launch, with its operands as places in the workspace. The program's operations explain the fields.

use baton_model::program::{KvLayerId, MatrixId, RotationId, VectorId};

/// A part of the workspace, with a row for each token. Blocks that are never needed together share memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block(pub(super) usize);

/// A buffer in f32. Sizes are counted in values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub(crate) block: Block,
    /// Where it starts in a row of the block. A matmul's outputs lie side by side in one.
    pub(crate) column: usize,
    /// The width of a row of the block.
    pub(crate) pitch: usize,
    /// Its width, unless an all-gather left it as `[rank][token][slice]`. Then that of a slice.
    pub(crate) slice: usize,
}

impl Source {
    /// All of a block whose rows are `width` wide.
    pub(crate) fn whole(block: Block, width: usize) -> Self {
        Self { block, column: 0, pitch: width, slice: width }
    }
}

/// Where a kernel stores a buffer, in each form that something reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Target {
    /// In f32.
    pub(crate) exact: Option<Block>,
    /// In bf16, for matmuls and for attention.
    pub(crate) rounded: Option<Block>,
    pub(crate) width: usize,
}

/// The result of a kernel that may be the last before the head.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Output {
    Rows(Target),
    /// Only the rows that the step wants: its hidden states, and in this block the bf16 inputs of the head.
    Wanted(Block),
}

#[derive(Debug)]
pub(crate) enum Launch {
    /// A token whose row another rank holds gets zeros.
    Embed {
        table: MatrixId,
        output: Target,
    },
    /// Takes each token's row out of what all ranks embedded.
    PickEmbeddings {
        gathered: Block,
        output: Target,
    },
    Copy {
        input: Source,
        output: Output,
    },
    Add {
        first: Source,
        second: Source,
        sum: Target,
    },
    AddNorm(AddNorm),
    SiluMultiply {
        gate: Source,
        up: Source,
        product: Target,
    },
    /// From bf16 to f32.
    MatMul {
        input: Block,
        matrix: MatrixId,
        product: Block,
    },
    /// In place.
    AddBias {
        product: Block,
        bias: VectorId,
    },
    /// The matmul that gives the logits.
    Head {
        input: Block,
        matrix: MatrixId,
    },
    AllGather(AllGather),
    NormHeads {
        input: Source,
        weight: VectorId,
        epsilon: f32,
        output: Target,
    },
    Rope {
        input: Source,
        rotation: RotationId,
        last_position: Option<usize>,
        output: Target,
    },
    WriteKv {
        keys: Source,
        values: Source,
        layer: KvLayerId,
    },
    Rotate(Rotate),
    Attend(Attend),
}

impl Launch {
    pub(crate) fn as_all_gather(&self) -> Option<&AllGather> {
        if let Self::AllGather(gather) = self { Some(gather) } else { None }
    }
}

/// A norm over anything but heads, which may first add an update to its input.
#[derive(Debug)]
pub(crate) struct AddNorm {
    pub(crate) input: Source,
    pub(crate) update: Option<Source>,
    /// Stores nothing if there is no update.
    pub(crate) sum: Target,
    pub(crate) weight: VectorId,
    pub(crate) epsilon: f32,
    pub(crate) output: Output,
}

/// Puts all ranks' `own` blocks one after another in `all`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AllGather {
    pub(crate) own: Block,
    pub(crate) all: Block,
    /// What one rank sends for each token.
    pub(crate) row_bytes: usize,
}

impl AllGather {
    /// The 32-bit words that one rank sends in a step of `tokens`.
    pub(crate) fn words(&self, tokens: usize) -> usize {
        tokens * self.row_bytes / size_of::<u32>()
    }
}

/// The bias, the head norms, RoPE and the write to the cache, as one kernel.
#[derive(Debug)]
pub(crate) struct Rotate {
    pub(crate) queries: Source,
    pub(crate) keys: Source,
    pub(crate) values: Source,
    /// That of the matmul which made all three. Each one's part starts at its [`Source::column`].
    pub(crate) bias: Option<VectorId>,
    pub(crate) query_norm: Option<VectorId>,
    pub(crate) key_norm: Option<VectorId>,
    pub(crate) epsilon: f32,
    pub(crate) rotation: RotationId,
    pub(crate) rotated_queries: Target,
    /// Stores nothing in a layer without sinks.
    pub(crate) sink_queries: Target,
    pub(crate) last_sink_position: Option<usize>,
    pub(crate) layer: KvLayerId,
}

/// Those of the attention kernels for which the step has tasks.
#[derive(Debug)]
pub(crate) struct Attend {
    pub(crate) queries: Block,
    pub(crate) sink_queries: Block,
    pub(crate) layer: KvLayerId,
    /// Its index among the plan's attention kinds.
    pub(crate) kind: usize,
    pub(crate) score_divisor: f32,
    pub(crate) output: Target,
}

/// Where a trace finds a buffer, right after the launch that stored it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stored {
    Exact(Source),
    Rounded(Block),
    HiddenStates,
    Keys(KvLayerId),
    Values(KvLayerId),
}
