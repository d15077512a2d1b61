//! The engine's view of a device: a queue of forward passes and draws.

use std::fmt;

use std::time::Duration;

use baton_core::{CacheKind, Capacity, Draw, Drawn, OtherExperts, PageId, PooledHead, SlotId};

use crate::Step;

/// A draw from one row of the newest step's logits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pick {
    /// An index into [`Step::outputs`]. Each is picked at most once, so a device may edit it in place.
    pub output: u32,
    /// The slot in which the device keeps the token as input to the next step. A draw that fails leaves token 0
    /// there.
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
    /// Saves a row of logits where later forward passes do not overwrite it. The row is then not picked in this step.
    KeepLogits {
        /// An output of the newest step.
        output: u32,
        /// Where to keep the row. Each slot has room for one.
        slot: SlotId,
    },
    /// Makes kept logits an output of the newest step, to be read or picked like any other.
    RestoreLogits {
        /// Where they were kept.
        slot: SlotId,
        /// The output that they become. It is below [`Capacity::slots`], and may lie past the step's own outputs.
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
    /// How long the device waited for the host since the last readback.
    pub idle: Duration,
}

/// The work in a model outside attention, over all its ranks. Measured step times turn it into seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ModelSize {
    /// The bytes of weights that a step of one token reads.
    pub weight_bytes: f64,
    /// The bytes of the other experts, if the model is a mixture of experts.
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

/// Layers that keep the same part of a sequence, and so share one page table for each sequence.
///
/// A group keeps *entries*: one token's keys and values, or a sequence's whole recurrent state. A page has the same
/// size in every group, so any group may take any page of the one pool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheGroup {
    /// What its layers keep. Several groups may be of the same kind.
    pub kind: CacheKind,
    /// The memory traffic of a row for each entry that it sees, over all the group's layers and ranks. Keys and
    /// values are read, and a recurrent state is both read and written.
    pub bytes_per_entry: f64,
    /// The arithmetic of one token for each entry that it sees, over all the group's layers and heads.
    pub flops_per_entry: f64,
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

    /// Whether the model is a text encoder. Each row must then be a whole input, which attends both ways.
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
