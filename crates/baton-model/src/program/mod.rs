//! A model as plain data: a list of operations on named buffers, with the weights and the cache that they use.
//!
//! A family in `models/` builds the program of the whole model. Everything else is derived from that: each
//! rank's share, the tensors to load, the cache groups, the step costs and the probes that check a device.

mod adapters;
mod builder;
mod cache;
pub mod costs;
mod encode;
mod encoder;
mod experts;
mod latent;
mod modules;
mod ops;
mod page_layout;
mod placement;
mod probe;
mod recurrent;
mod shard;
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
pub(crate) use self::encode::Role;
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
pub use self::recurrent::{CONV_TAPS, Conv, Rule, Scan};
pub use self::state::{BLOCK_BYTES, BlockPlace, State, StateLayer};
pub(crate) use self::weights::{Adjustment, Part, Widening};
pub use self::weights::{Matrix, Vector};

/// What one rank computes in a step.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// Which rank this is.
    pub rank: Rank,
    /// The number of logits, over all ranks. Any number, and 0 for an encoder of images.
    pub vocab: usize,
    /// The width of the embeddings and of the final hidden states, or that of the widest [`Output`].
    pub hidden: usize,
    /// The longest sequence.
    pub context: usize,
    /// The most tokens that attend both ways, or 0. A step must have room for so many, beside a token in every other slot.
    pub longest_span: usize,
    /// In order. The first is an [`Embed`] or a [`Feed`], and the last is [`Logits`] or an [`Output`].
    pub ops: Vec<Op>,
    /// By [`BufferId`].
    pub buffers: Vec<Buffer>,
    /// By [`MatrixId`].
    pub matrices: Vec<Matrix>,
    /// By [`VectorId`].
    pub vectors: Vec<Vector>,
    /// By [`RotationId`].
    pub rotations: Vec<Rotation>,
    /// The keys, values and recurrent state that are kept between steps.
    pub cache: Cache,
    /// The room for adapters, which the products then apply.
    pub adapter_slots: AdapterSlots,
    /// The residual before each layer, and after the last one.
    layer_bounds: Vec<BufferId>,
}

/// One of the devices that compute a model together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// From 0.
    pub index: usize,
    /// How many there are.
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
    /// For people. It repeats from layer to layer.
    pub name: String,
    /// The length of a row on this rank. A multiple of 16, and the same on every rank.
    pub width: usize,
    /// The length of a row in the whole model.
    pub whole_width: usize,
    /// Set if a row is a run of attention heads. Ranks never split a head.
    pub head_size: Option<usize>,
    /// More than 1 if a token has a row for each of its experts. A token's rows follow one another.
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
    /// One for each pair. The angle is the f32 product of this and the position.
    pub inverse_frequencies: Vec<f32>,
    /// For each pair, which of a token's three rotary positions turns it. Empty if no step has those.
    pub axes: Vec<u8>,
    /// Multiplies the cosine and the sine.
    pub scale: f32,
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
            longest_span: 0,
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

    /// The distance between the first tokens of two ranks' [`Self::vocab_slice`]s. A multiple of 64.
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

    /// For each buffer, the indices of the operations that read it, in rising order. A device needs them
    /// to know whether it may fuse a buffer away, and for how long it must keep one.
    pub fn readers(&self) -> Vec<Vec<usize>> {
        let mut readers = vec![Vec::new(); self.buffers.len()];
        for (index, op) in self.ops.iter().enumerate() {
            for input in op.inputs() {
                readers[input.0].push(index);
            }
        }
        readers
    }

    /// The narrow products that choose experts, gate a layer or set its decay. Every rank computes them whole,
    /// which saves a gather.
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

    /// [`Self::lay_out_cache`] gives it its blocks.
    fn add_state_layer(&mut self) -> StateLayerId {
        self.cache.state.layers.push(StateLayer { blocks: 0..0 });
        StateLayerId(self.cache.state.layers.len() - 1)
    }

    /// Lays out the cache for the operations of a program that is not split among ranks.
    fn lay_out_cache(&mut self) {
        self.cache = Cache::new(mem::take(&mut self.cache.layers), State::of(self));
    }

    /// Puts [`Op::KeepWanted`] as early as it can go. After the last write to the cache, a token affects only its
    /// own results.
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
