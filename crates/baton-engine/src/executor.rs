//! The engine's view of a device: a queue of forward passes and draws.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use baton_core::{
    AdapterSlot, CacheKind, Capacity, Draw, Drawn, OtherExperts, PageId, PooledHead, SlotId, TokenId,
};

/// One token that enters a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// A token that the host knows.
    Token(TokenId),
    /// The token that an earlier [`Pick`] left in this slot.
    Slot(SlotId),
}

/// Consecutive tokens of one sequence: a prefill chunk, a decode, or a check of drafts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// The position of the first token. The keys and values of all earlier ones are in `pages`.
    pub position: u32,
    /// The row's part of [`Step::inputs`]; never empty. Rows follow one another with no gap.
    pub inputs: Range<u32>,
    /// The row's part of [`Step::pages`]: the first cache group's page table, from position 0 to its
    /// last token. The other groups' tables follow; see [`Self::page_table`].
    /// Entries that no token of the row can see through the group's window name some other valid page.
    pub pages: Range<u32>,
    /// Position i sees j when `j / block <= i / block`, so 1 is the causal mask. It divides the page
    /// size, the position and the token count.
    pub block: u32,
}

impl Row {
    /// The part of [`Step::pages`] that is this row's page table in a cache group. The groups' tables
    /// have one length, and follow one another in the order of [`Executor::cache_groups`].
    pub fn page_table(&self, group: usize) -> Range<usize> {
        let start = self.pages.start as usize + group * self.pages.len();
        start..start + self.pages.len()
    }
}

/// The most states that one row may write.
pub const MAX_STATE_WRITES: usize = 4;

/// Where one row finds its recurrent state, and where it leaves it.
///
/// A state is named by where its pages start in [`Step::state_pages`]. It has as many as its
/// [`CacheKind::State`] says. Several rows may read one state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowState {
    /// The state before the row's first token. `None` stands for zeros, and is given at position 0 alone.
    pub read: Option<u32>,
    /// The row's part of [`Step::state_writes`]: at most [`MAX_STATE_WRITES`], by rising `tokens`, and maybe none.
    pub writes: Range<u32>,
}

/// A point in a row at which its state is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateWrite {
    /// How many of the row's tokens the state has taken in by then. At least 1.
    pub tokens: u32,
    /// The state to overwrite. For one of a row's writes, it may have the pages of the state that the row reads.
    pub state: u32,
}

/// One forward pass. No row reads a page that another row of the same step writes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// At least one, and at most [`Capacity::slots`].
    pub rows: Vec<Row>,
    /// The tokens of all rows; at most [`Capacity::step_tokens`].
    pub inputs: Vec<Input>,
    /// The page tables of all rows, one for each cache group but that of a recurrent state.
    pub pages: Vec<PageId>,
    /// One for each row if the model has recurrent layers, and otherwise none.
    pub states: Vec<RowState>,
    /// Those of all rows.
    pub state_writes: Vec<StateWrite>,
    /// The pages of the states that the rows read and write.
    pub state_pages: Vec<PageId>,
    /// For each row, the slot of the adapter that it is computed with. Empty if no row has one.
    pub adapters: Vec<Option<AdapterSlot>>,
    /// Runs of inputs that attend both ways: a token in one also sees those after it, up to the run's end. They rise,
    /// and each lies within one row whose `block` is 1. A window still starts where it does for the token's position.
    pub spans: Vec<Range<u32>>,
    /// For each input, the position by which it is rotated on each of three axes. Empty if every token has its own
    /// position on all of them.
    pub rotary_positions: Vec<[u32; 3]>,
    /// The inputs that the host gives features for, in rising order.
    pub fed: Vec<u32>,
    /// A row for each of `fed`, all of one length.
    pub features: Vec<f32>,
    /// Runs of inputs that have a cross-encoder's second token type. Devices never read it.
    pub second_segments: Vec<Range<u32>>,
    /// Which of the program's stages to run, if not all. See `Op::Pause`.
    pub stages: Option<Range<u32>>,
    /// The inputs that want logits, in rising order; at most [`Capacity::slots`], and maybe none.
    pub outputs: Vec<u32>,
    /// The inputs whose final, normed hidden state is read back, in rising order.
    pub hidden: Vec<u32>,
}

impl Step {
    /// The points at which the row with this state stores it.
    pub fn writes_of(&self, state: &RowState) -> &[StateWrite] {
        &self.state_writes[state.writes.start as usize..state.writes.end as usize]
    }

    /// Makes the newest row use the adapter in `slot`, or none. Once any row has one, every later row must be told.
    pub fn set_adapter(&mut self, slot: Option<AdapterSlot>) {
        if slot.is_some() || !self.adapters.is_empty() {
            self.adapters.resize(self.rows.len() - 1, None);
            self.adapters.push(slot);
        }
    }

    /// The length of a row of [`Self::features`]. 0 if there is none.
    pub fn feature_width(&self) -> usize {
        self.features.len().checked_div(self.fed.len()).unwrap_or(0)
    }

    /// Empties the step, keeping its buffers.
    pub fn clear(&mut self) {
        self.rows.clear();
        self.inputs.clear();
        self.pages.clear();
        self.states.clear();
        self.state_writes.clear();
        self.state_pages.clear();
        self.adapters.clear();
        self.spans.clear();
        self.rotary_positions.clear();
        self.fed.clear();
        self.features.clear();
        self.second_segments.clear();
        self.stages = None;
        self.outputs.clear();
        self.hidden.clear();
    }

    /// Becomes a copy of `other`, keeping its buffers.
    pub fn copy_from(&mut self, other: &Self) {
        self.rows.clone_from(&other.rows);
        self.inputs.clone_from(&other.inputs);
        self.pages.clone_from(&other.pages);
        self.states.clone_from(&other.states);
        self.state_writes.clone_from(&other.state_writes);
        self.state_pages.clone_from(&other.state_pages);
        self.adapters.clone_from(&other.adapters);
        self.spans.clone_from(&other.spans);
        self.rotary_positions.clone_from(&other.rotary_positions);
        self.fed.clone_from(&other.fed);
        self.features.clone_from(&other.features);
        self.second_segments.clone_from(&other.second_segments);
        self.stages.clone_from(&other.stages);
        self.outputs.clone_from(&other.outputs);
        self.hidden.clone_from(&other.hidden);
    }
}

/// A draw from one row of the newest step's logits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pick {
    /// An index into [`Step::outputs`]. Each is picked at most once, so a device may edit it in place.
    pub output: u32,
    /// Where the token stays for the next step. A draw that fails leaves token 0 there.
    pub slot: Option<SlotId>,
    /// How to draw.
    pub draw: Draw,
}

/// A copy within the device's own memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// Copies a whole page, whichever cache group holds it.
    Page {
        /// The page to read.
        from: PageId,
        /// Another page, which is overwritten.
        to: PageId,
    },
    /// Sets logits aside, where later forward passes leave them alone. It comes in place of their pick.
    KeepLogits {
        /// An output of the newest step.
        output: u32,
        /// Each slot has room for one row.
        slot: SlotId,
    },
    /// Makes kept logits an output of the newest step, to be read or picked like any other.
    RestoreLogits {
        /// Where they were kept.
        slot: SlotId,
        /// Below [`Capacity::slots`]. It may lie past the step's own outputs.
        output: u32,
    },
}

/// What comes back from one [`Executor::sample`].
#[derive(Clone, Debug, Default)]
pub struct Readback {
    /// One for each pick: `None` if a raw logit was not finite, or if every token was masked.
    pub drawn: Vec<Option<Drawn>>,
    /// The states of [`Step::hidden`], one after another. Only a step's first readback has them.
    pub hidden: Vec<f32>,
    /// How long the device worked since the last readback.
    pub busy: Duration,
    /// How long it waited for the host since the last readback.
    pub idle: Duration,
}

/// The work in a model outside attention, over all its ranks. Measured step times turn it into seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ModelSize {
    /// The bytes of weights that a step of one token reads.
    pub weight_bytes: f64,
    /// The bytes of the rest, if the model is a mixture of experts.
    pub other_experts: Option<OtherExperts>,
    /// The arithmetic of one token in the layers' matmuls.
    pub flops_per_token: f64,
    /// The arithmetic of one row of logits.
    pub flops_per_output: f64,
}

impl ModelSize {
    /// Whether the model has an output head. One that has none only embeds or reranks.
    pub fn has_logits(&self) -> bool {
        self.flops_per_output > 0.0
    }

    /// The bytes of weights that a step of `tokens` tokens is expected to read.
    pub fn step_bytes(&self, tokens: usize) -> f64 {
        self.weight_bytes + self.other_experts.map_or(0.0, |experts| experts.read_by(tokens as f64))
    }
}

/// Layers that keep alike, and so share one page table for each sequence.
///
/// A page has the same bytes in every group, so any group may take any page of the one pool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheGroup {
    /// What its layers keep. Several groups may be of the same kind.
    pub kind: CacheKind,
    /// The bytes of keys and values that its layers keep of one token, over all ranks. For a recurrent state, the
    /// bytes that a row reads and writes of it.
    pub kv_bytes_per_token: f64,
    /// The arithmetic of one query and one key, over its layers and all heads. For a recurrent state, that of one token.
    pub flops_per_pair: f64,
}

/// A failure of the device, in one sentence. It ends the worker, so that routers hand its work off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceError(pub String);

impl fmt::Display for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for DeviceError {}

/// Runs steps in the order that they are queued, while the host goes on.
///
/// Each `forward` is followed by at least one `sample`, maybe of no picks, and each `sample` by one
/// `wait` before the next `sample`. The next `forward` may come before that `wait`:
///
/// ```text
/// forward(1) sample(1) forward(2) wait(1) sample(2) forward(3) wait(2) …    step-ahead
/// forward(1) sample(1) wait(1) sample(1) wait(1) forward(2) …               drafts, one at a time
/// ```
pub trait Executor {
    /// The sizes that steps must stay within.
    fn capacity(&self) -> Capacity;

    /// The work in the model.
    fn model_size(&self) -> ModelSize;

    /// The model's cache groups: at least one, and always the same.
    fn cache_groups(&self) -> &[CacheGroup];

    /// How many adapters the device holds at once. Whoever owns the executor loads them.
    fn adapter_slots(&self) -> usize {
        0
    }

    /// Whether the model is a text encoder, each of whose rows must be a whole input and one span.
    fn is_encoder(&self) -> bool {
        false
    }

    /// What turns a pooled hidden state into an embedding or a score.
    fn pooled_head(&self) -> &PooledHead {
        &PooledHead::Normalize
    }

    /// Queues a forward pass, and returns at once.
    fn forward(&mut self, step: &Step) -> Result<(), DeviceError>;

    /// Queues copies, which run in this order, and returns at once.
    fn transfer(&mut self, transfers: &[Transfer]) -> Result<(), DeviceError>;

    /// Waits for the newest forward pass, and replaces `logits` with the raw logits of one of its
    /// outputs. It comes before that output's pick, and never between a `sample` and its `wait`.
    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<(), DeviceError>;

    /// Queues draws from the newest forward pass, and returns at once.
    fn sample(&mut self, picks: &[Pick]) -> Result<(), DeviceError>;

    /// Waits for the newest `sample`, but not for a forward pass queued after it.
    fn wait(&mut self, readback: &mut Readback) -> Result<(), DeviceError>;
}
