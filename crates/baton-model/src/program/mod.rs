//! A model as plain data: a list of operations on named buffers, with the weights and the cache that they use.
//!
//! A family in `models/` builds the program of the whole model. Everything else is derived from that program: each
//! rank's shard, the tensors to load, the cache groups, the costs of a step, and the one-layer probes that check a
//! device's kernels.

mod adapters;
mod builder;
mod cache;
pub mod costs;
mod encoder;
mod experts;
mod latent;
mod modules;
mod ops;
mod page_layout;
mod placement;
mod probe;
mod quantize;
mod recurrent;
mod shard;
mod stages;
mod state;
#[cfg(test)]
mod tests;
mod weights;

use std::collections::HashSet;
use std::ops::{Index, IndexMut, Range};
use std::{fmt, mem};

pub use self::adapters::{
    AdapterShard, AdapterSlots, LowRank, MAX_ADAPTER_RANK, RANK_UNIT, Target, TargetShape,
};
pub(crate) use self::builder::{Builder, ConvWeights, LatentInputs};
pub use self::cache::{Cache, KvLayer, PAGE_TOKENS};
pub use self::encoder::{Feed, FeedBase, Gelu, LayerNorm, Output};
pub use self::experts::{Combine, ExpertGroups, ExpertMatMul, Route, Scoring};
pub use self::latent::{AttendLatent, HeadMatMul, WriteLatent};
pub(crate) use self::modules::{Linear, RmsNorm, Scope};
pub use self::ops::{
    Activate, Activation, Add, Attend, Embed, Factor, Gather, Logits, MatMul, Norm, Op, Rope, Scale, Slice,
    WriteKv,
};
pub(crate) use self::page_layout::RankStrips;
pub use self::page_layout::{PageLayout, Strip};
pub use self::placement::{Lifetime, Placement};
pub use self::probe::{PROBE_ADAPTER_RANK, ProbeWidths};
pub(crate) use self::quantize::MatrixRole;
pub use self::recurrent::{CONV_TAPS, Conv, Rule, Scan};
pub use self::state::{BLOCK_BYTES, BlockPlace, State, StateLayer};
pub(crate) use self::weights::{Adjustment, TensorPart, Widening};
pub use self::weights::{Matrix, Vector};

/// What one rank computes in a step.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// The rank that runs this program.
    pub rank: Rank,
    /// The number of logits, over all ranks. It need not be a multiple of anything, and is 0 for an image encoder.
    pub vocab: usize,
    /// The width of the embeddings and of the final hidden states. In a program without logits, it is the width of the
    /// widest [`Output`].
    pub hidden: usize,
    /// The most tokens that a sequence may have.
    pub context: usize,
    /// The most tokens in one bidirectional range, a run of tokens that all attend to each other. It is 0 if attention
    /// is always causal. A step must have room for a whole range, and for one token of every other slot.
    pub longest_bidirectional: usize,
    /// The operations, in the order in which they run. The first is an [`Embed`] or a [`Feed`], and the last is
    /// [`Logits`] or an [`Output`].
    pub ops: Vec<Op>,
    /// Indexed by [`BufferId`].
    pub buffers: Vec<Buffer>,
    /// Indexed by [`MatrixId`].
    pub matrices: Vec<Matrix>,
    /// Indexed by [`VectorId`].
    pub vectors: Vec<Vector>,
    /// Indexed by [`RotationId`].
    pub rotations: Vec<Rotation>,
    /// The keys, values and recurrent state that are kept between steps.
    pub cache: Cache,
    /// The memory that the device keeps for LoRA adapters.
    pub adapter_slots: AdapterSlots,
    /// The residual before each layer, and after the last one.
    layer_bounds: Vec<BufferId>,
}

/// One of the devices that compute a model together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// This rank's number, from 0.
    pub index: usize,
    /// The number of ranks.
    pub count: usize,
}

impl Rank {
    /// The rank of a model that is not split.
    pub const ONLY: Self = Self { index: 0, count: 1 };
}

/// An intermediate result, with one row of f32 values for each token of a step.
///
/// Exactly one operation writes it, and none changes it afterwards. A device decides where it lies and
/// in what form, or never stores it at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// Names the buffer in listings and messages. Each layer uses the same names.
    pub name: String,
    /// The length of a row on this rank. A multiple of 16, and the same on every rank.
    pub width: usize,
    /// The length of a row in the whole model.
    pub whole_width: usize,
    /// The size of a head, if a row consists of attention heads. Ranks never split a head.
    pub head_size: Option<usize>,
    /// 1, unless a token has a row for each expert that it chose. A token's rows are consecutive.
    pub rows_per_token: usize,
}

impl Buffer {
    fn new(name: impl Into<String>, width: usize) -> Self {
        Self { name: name.into(), width, whole_width: width, head_size: None, rows_per_token: 1 }
    }

    /// The number of heads in a row on this rank. A row without heads counts as one.
    pub fn heads(&self) -> usize {
        self.head_size.map_or(1, |head_size| self.width / head_size)
    }
}

/// The frequencies of a rotary position embedding. With `n` of them, element `i` of a head pairs with element
/// `i + n`. Elements from `2 × n` on are neither rotated nor scaled.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotation {
    /// One frequency for each pair. The angle is the f32 product of the frequency and the token's position.
    pub inverse_frequencies: Vec<f32>,
    /// For multimodal RoPE, which of a token's three rotary positions rotates each pair. Empty if tokens have only one
    /// position.
    pub axes: Vec<u8>,
    /// Multiplies the cosine and the sine.
    pub scale: f32,
}

impl Rotation {
    /// The base of the frequencies, unless a config gives one.
    pub(crate) const DEFAULT_THETA: f64 = 10_000.0;

    /// RoPE with no scaling. It rounds to f32 where transformers does, and uses `libm` to get the same bits on every
    /// worker.
    pub(crate) fn plain(theta: f64, head_size: usize) -> Self {
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / head_size as f32;
            1.0 / libm::pow(theta, exponent.into()) as f32
        };
        Self {
            inverse_frequencies: (0..head_size / 2).map(frequency).collect(),
            axes: Vec::new(),
            scale: 1.0,
        }
    }
}

/// Declares an index into one of the program's lists, so that `program[id]` finds the item.
macro_rules! id {
    ($id:ident, $item:ident, $($list:ident).+) => {
        #[doc = concat!("Names one [`", stringify!($item), "`] of a [`Program`].")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $id(pub usize);

        impl Index<$id> for Program {
            type Output = $item;

            fn index(&self, id: $id) -> &$item {
                &self.$($list).+[id.0]
            }
        }

        impl IndexMut<$id> for Program {
            fn index_mut(&mut self, id: $id) -> &mut $item {
                &mut self.$($list).+[id.0]
            }
        }
    };
}

id!(BufferId, Buffer, buffers);
id!(MatrixId, Matrix, matrices);
id!(VectorId, Vector, vectors);
id!(RotationId, Rotation, rotations);
id!(KvLayerId, KvLayer, cache.layers);
id!(StateLayerId, StateLayer, cache.state.layers);

impl Program {
    fn empty(vocab: usize, hidden: usize, context: usize) -> Self {
        Self {
            rank: Rank::ONLY,
            vocab,
            hidden,
            context,
            longest_bidirectional: 0,
            ops: Vec::new(),
            buffers: Vec::new(),
            matrices: Vec::new(),
            vectors: Vec::new(),
            rotations: Vec::new(),
            cache: Cache::default(),
            adapter_slots: AdapterSlots::default(),
            layer_bounds: Vec::new(),
        }
    }

    /// The number of the model's layers.
    pub fn layers(&self) -> usize {
        self.layer_bounds.len() - 1
    }

    /// How far apart the [`Self::vocab_slice`]s of neighbouring ranks start. A multiple of 64.
    pub fn vocab_stride(&self) -> usize {
        vocab_stride(self.vocab, self.rank.count)
    }

    /// The tokens whose embedding and logits this rank holds. Later ranks may hold fewer.
    pub fn vocab_slice(&self) -> Range<usize> {
        let edge = |rank: usize| (rank * self.vocab_stride()).min(self.vocab);
        edge(self.rank.index)..edge(self.rank.index + 1)
    }

    /// The matrices that have one row for each token of [`Self::vocab_slice`]: embeddings and the head.
    pub fn vocab_matrices(&self) -> Vec<MatrixId> {
        let matrix = |op: &Op| match op {
            Op::Embed(embed) => Some(embed.table),
            Op::Logits(logits) => Some(logits.head),
            _ => None,
        };
        let mut matrices: Vec<MatrixId> = self.ops.iter().filter_map(matrix).collect();
        matrices.sort_unstable();
        matrices.dedup();
        matrices
    }

    /// Whether any layer is a mixture of experts.
    pub fn has_experts(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::Route(_)))
    }

    /// For each buffer, the indices of the operations that read it, in rising order. They tell a device whether fusing
    /// can avoid storing the buffer, and otherwise how long to keep it.
    pub fn readers(&self) -> Vec<Vec<usize>> {
        let mut readers = vec![Vec::new(); self.buffers.len()];
        for (index, op) in self.ops.iter().enumerate() {
            for input in op.inputs() {
                readers[input.0].push(index);
            }
        }
        readers
    }

    /// The outputs of the narrow matmuls that choose experts, gate a layer or set a scan's decay. Every rank computes
    /// all their columns, which saves a gather.
    fn gates(&self) -> HashSet<BufferId> {
        let of_op = |op: &Op| match op {
            Op::Route(route) => vec![route.logits],
            Op::Scale(Scale { factor: Factor::Sigmoid(gates), .. }) => vec![*gates],
            Op::Scan(Scan { time_steps, rule: Rule::Delta { strengths }, .. }) => {
                vec![*time_steps, *strengths]
            }
            Op::Scan(scan) => vec![scan.time_steps],
            _ => Vec::new(),
        };
        self.ops.iter().flat_map(of_op).collect()
    }

    fn add_buffer(&mut self, buffer: Buffer) -> BufferId {
        self.buffers.push(buffer);
        BufferId(self.buffers.len() - 1)
    }

    fn add_vector(&mut self, vector: Vector) -> VectorId {
        self.vectors.push(vector);
        VectorId(self.vectors.len() - 1)
    }

    /// Adds a layer with no blocks yet. [`Self::lay_out_cache`] assigns them.
    fn add_state_layer(&mut self) -> StateLayerId {
        self.cache.state.layers.push(StateLayer { blocks: 0..0 });
        StateLayerId(self.cache.state.layers.len() - 1)
    }

    /// Lays out the cache for the operations of a program that is not split among ranks.
    fn lay_out_cache(&mut self) {
        self.cache = Cache::new(mem::take(&mut self.cache.layers), State::of(self));
    }

    /// Inserts [`Op::KeepWanted`] just after the last write to the cache. From there on, no token affects another, so a
    /// device may skip the tokens whose results are not wanted.
    fn insert_keep_wanted(&mut self) {
        let writes = |op: &Op| matches!(op, Op::WriteKv(_) | Op::WriteLatent(_) | Op::Conv(_) | Op::Scan(_));
        let last_write = self.ops.iter().rposition(writes);
        self.ops.insert(last_write.unwrap_or(0) + 1, Op::KeepWanted);
    }
}

fn vocab_stride(vocab: usize, ranks: usize) -> usize {
    vocab.div_ceil(ranks).next_multiple_of(64)
}

/// A listing with one line for each operation.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for op in &self.ops {
            let output = |id: &BufferId| format!("{}[{}]", self[*id].name, self[*id].width);
            let outputs: Vec<String> = op.outputs().iter().map(output).collect();
            let inputs: Vec<&str> = op.inputs().iter().map(|id| self[*id].name.as_str()).collect();
            if !outputs.is_empty() {
                write!(f, "{} = ", outputs.join(", "))?;
            }
            writeln!(f, "{}({})", op.name(), inputs.join(", "))?;
        }
        Ok(())
    }
}
