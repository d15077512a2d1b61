//! The launches of a plan, with their operands as places in the workspace. Most fields are documented on the
//! program's operation of the same name.

use baton_model::program::{
    self, Activation, Factor, KvLayerId, LayerNorm, MatrixId, Rope, RotationId, Route, VectorId,
};

/// A part of the workspace, with the same room for each token. Blocks that are never needed together share memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block(pub(super) usize);

/// Where a kernel reads a buffer in f32. Sizes are in values. A buffer that is wider than `pitch` is the result of
/// an all-gather, and is laid out as `[rank][row][pitch]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub(crate) block: Block,
    /// The column of the block at which the buffer starts. The outputs of a stacked matmul lie side by side in one
    /// block.
    pub(crate) column: usize,
    /// The width of a row of the block.
    pub(crate) pitch: usize,
}

impl Source {
    /// All of a block whose rows are `width` wide.
    pub(crate) fn whole(block: Block, width: usize) -> Self {
        Self { block, column: 0, pitch: width }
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
    pub(crate) rows_per_token: usize,
}

impl Target {
    /// In f32 alone.
    pub(crate) fn exact(block: Block, width: usize, rows_per_token: usize) -> Self {
        Self { exact: Some(block), rounded: None, width, rows_per_token }
    }

    /// In bf16 alone.
    pub(crate) fn rounded(block: Block, width: usize, rows_per_token: usize) -> Self {
        Self { exact: None, rounded: Some(block), width, rows_per_token }
    }
}

/// Where a kernel stores its result, if it may be the last kernel before the output head.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Output {
    Rows(Target),
    /// Only the rows that the step wants. The hidden states go to the readback buffer, and the head's bf16 inputs
    /// to this block.
    Wanted(Block),
    /// Only the hidden states that the step wants, in a program with no head.
    Hidden {
        width: usize,
    },
}

#[derive(Debug)]
pub(crate) enum Launch {
    /// Looks up embeddings. A token whose row another rank holds gets zeros.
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
        scale: f32,
        sum: Target,
    },
    Scale {
        input: Source,
        factor: Factor,
        /// The gates of a [`Factor::Sigmoid`].
        gates: Option<Source>,
        output: Target,
    },
    AddNorm(AddNorm),
    Activate {
        function: Activation,
        gate: Source,
        up: Source,
        product: Target,
    },
    LayerNorm {
        norm: LayerNorm,
        input: Source,
        output: Target,
    },
    Gelu {
        input: Source,
        is_exact: bool,
        output: Target,
    },
    Feed(Feed),
    /// A cuBLASLt matmul, from bf16 inputs to f32 results.
    MatMul {
        input: Block,
        matrix: MatrixId,
        product: Block,
    },
    /// Adds a bias to a matmul's results, in place.
    AddBias {
        product: Block,
        bias: VectorId,
    },
    /// The matmul that gives the logits.
    Head {
        input: Block,
        matrix: MatrixId,
    },
    ReorderInputs(ReorderInputs),
    PackedMatMul(PackedMatMul),
    /// Divides and soft-caps the logits, in place.
    CapLogits {
        divisor: f32,
        soft_cap: Option<f32>,
    },
    AllGather(AllGather),
    NormHeads {
        input: Source,
        weight: VectorId,
        epsilon: f32,
        output: Target,
    },
    Rope {
        rope: Rope,
        input: Source,
        output: Target,
    },
    WriteKv {
        keys: Source,
        values: Source,
        layer: KvLayerId,
    },
    Rotate(Rotate),
    WriteLatent {
        latents: Source,
        rotated_keys: Source,
        layer: KvLayerId,
    },
    Attend(Attend),
    /// A matmul with a matrix for each head, which runs on the expert kernels.
    HeadMatMul {
        input: Block,
        matrix: MatrixId,
        heads: usize,
        output: Target,
    },
    Convolve(Vec<Conv>),
    Scan(Scan),
    Route {
        route: Route,
        logits: Source,
        choices: Target,
    },
    SortChoices {
        choices: Source,
        sorted: SortedChoices,
    },
    ExpertMatMul(ExpertMatMul),
    Combine {
        input: Source,
        choices: Source,
        per_token: usize,
        output: Target,
    },
    /// Sorts the choices of the tokens that have adapters, into [`AdapterTile`](crate::arguments::AdapterTile)s.
    SortAdaptedChoices {
        choices: Source,
        sorted: SortedChoices,
    },
    /// Multiplies a product's inputs by the adapters' `lora_A`.
    AdapterShrink(AdapterProduct),
    /// Multiplies that result by `lora_B`, and adds it to the product's outputs in place.
    AdapterExpand(AdapterProduct),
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
    pub(crate) update_scale: f32,
    /// Where the sum of the input and the update goes. It stores nothing if there is no update.
    pub(crate) sum: Target,
    pub(crate) weight: VectorId,
    pub(crate) epsilon: f32,
    pub(crate) output: Output,
}

#[derive(Debug)]
pub(crate) struct Feed {
    pub(crate) base: Option<Source>,
    /// Whether the features are added to the base, rather than take its place.
    pub(crate) is_added: bool,
    pub(crate) start: usize,
    pub(crate) output: Target,
}

impl Feed {
    /// Whether the output is the base itself. Such a launch has nothing to do in a step without features.
    pub(crate) fn is_in_place(&self) -> bool {
        self.base.is_some_and(|base| self.output.exact == Some(base.block))
    }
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
    /// The bias of the matmul that made the queries, keys and values. The part for each starts at its
    /// [`Source::column`].
    pub(crate) bias: Option<VectorId>,
    pub(crate) query_norm: Option<VectorId>,
    pub(crate) key_norm: Option<VectorId>,
    pub(crate) epsilon: f32,
    pub(crate) rotation: RotationId,
    pub(crate) rotated_queries: Target,
    /// The queries that score the attention sinks. It stores nothing in a layer without sinks.
    pub(crate) sink_queries: Target,
    pub(crate) last_sink_position: Option<usize>,
    pub(crate) layer: KvLayerId,
}

/// One layer's attention. It launches each attention kernel for which the step has tasks.
#[derive(Debug)]
pub(crate) struct Attend {
    pub(crate) queries: Block,
    pub(crate) sink_queries: Block,
    /// Set in latent attention.
    pub(crate) rotated_queries: Option<Block>,
    pub(crate) layer: KvLayerId,
    /// Its index among the plan's attention kinds.
    pub(crate) kind: usize,
    pub(crate) score_divisor: f32,
    pub(crate) soft_cap: Option<f32>,
    pub(crate) null_logits: Option<VectorId>,
    pub(crate) output: Target,
}

#[derive(Debug)]
pub(crate) struct Conv {
    pub(crate) op: program::Conv,
    pub(crate) input: Source,
    pub(crate) output: Target,
}

#[derive(Debug)]
pub(crate) struct Scan {
    pub(crate) op: program::Scan,
    pub(crate) queries: Source,
    pub(crate) keys: Source,
    pub(crate) values: Source,
    pub(crate) time_steps: Source,
    /// Set for the delta rule.
    pub(crate) strengths: Option<Source>,
    pub(crate) output: Target,
}

/// A step's choices of experts in the order of the experts, and the tiles that this list is cut into.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SortedChoices {
    pub(crate) list: Block,
    pub(crate) tiles: Block,
    pub(crate) experts: usize,
    pub(crate) per_token: usize,
}

/// A matmul with a matrix for each expert, from bf16 inputs to f32 results. It also adds the bias.
#[derive(Debug)]
pub(crate) struct ExpertMatMul {
    pub(crate) input: Block,
    /// How many choices share a row of the input.
    pub(crate) choices_per_input: usize,
    pub(crate) sorted: SortedChoices,
    /// The first expert's matrix. The other experts' matrices follow it on the card, and their biases follow
    /// `first_bias`.
    pub(crate) first_matrix: MatrixId,
    pub(crate) first_bias: Option<VectorId>,
    pub(crate) product: Block,
}

/// The rows of inputs that quantized matrices multiply.
#[derive(Clone, Copy, Debug)]
pub(crate) enum PackedRows {
    Tokens,
    /// Only the rows that get logits.
    Outputs,
    /// The choices of experts, each of which is multiplied by its expert's matrix. `per_input` choices share one
    /// row of the input.
    Choices {
        sorted: SortedChoices,
        per_input: usize,
    },
}

/// Copies bf16 inputs in the order of the columns of each target's matrix.
#[derive(Debug)]
pub(crate) struct ReorderInputs {
    pub(crate) input: Block,
    pub(crate) rows: PackedRows,
    /// The router's choices, if the matrices are experts'.
    pub(crate) choices: Option<Source>,
    pub(crate) targets: Vec<Reordering>,
}

/// A matrix with reordered columns, and the block that takes the inputs in its order.
#[derive(Debug)]
pub(crate) struct Reordering {
    pub(crate) matrix: MatrixId,
    pub(crate) reordered: Block,
}

/// Products with matrices of one encoding.
#[derive(Debug)]
pub(crate) struct PackedMatMul {
    pub(crate) products: Vec<PackedProduct>,
    pub(crate) rows: PackedRows,
}

/// One product with a quantized matrix, from bf16 inputs to f32 results. It also adds the bias. With experts,
/// `matrix` and `bias` are the first expert's, and the others follow on the card.
#[derive(Debug)]
pub(crate) struct PackedProduct {
    pub(crate) input: Block,
    pub(crate) matrix: MatrixId,
    pub(crate) bias: Option<VectorId>,
    /// Where the results go, or `None` if they are the logits.
    pub(crate) results: Option<Block>,
}

/// The updates of a product's outputs, for the rows that have adapters.
#[derive(Clone, Debug)]
pub(crate) struct AdapterProduct {
    pub(crate) input: Block,
    /// The length of a row of the input, or of one head's part of it.
    pub(crate) inputs: usize,
    /// 1 unless each head has a matrix of its own.
    pub(crate) heads: usize,
    /// `None` without experts.
    pub(crate) sorted: Option<SortedChoices>,
    /// How many choices share a row of the input.
    pub(crate) choices_per_input: usize,
    /// The narrow rows, which `adapter_shrink` writes and `adapter_expand` reads.
    pub(crate) partials: Block,
    pub(crate) outputs: Vec<AdaptedOutput>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AdaptedOutput {
    pub(crate) results: Source,
    pub(crate) width: usize,
    /// The index of its entry in a slot's table. The entries of the other experts or heads follow.
    pub(crate) first_target: usize,
}

/// Where a trace finds a buffer, right after the launch that stored it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stored {
    Exact(Source),
    Rounded(Block),
    HiddenStates,
    /// In the cache, as a layer's keys. In latent attention, these are the rotated keys.
    Keys(KvLayerId),
    /// In the cache, as a layer's values. In latent attention, these are the latents.
    Values(KvLayerId),
}
