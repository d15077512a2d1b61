//! What the scheduler remembers of a step until its results are in.

use std::ops::Range;

use baton_core::{SlotId, StepCost, StepShape};

use crate::cost::AdapterWork;

/// The host's record of a step, from its planning until its results are committed. The device gets the
/// [`Step`](crate::Step).
#[derive(Default)]
pub(crate) struct StepPlan {
    pub(super) rows: Vec<PlannedRow>,
    pub(crate) shape: StepShape,
    pub(crate) adapter_work: AdapterWork,
    /// The rates that the step was planned with. Their windows decide how much a row adds to `shape`.
    pub(super) cost: StepCost,
    /// Whether the next step's shape depends on this one's results.
    pub(crate) blocks_next: bool,
    pub(crate) drafts: u64,
    pub(crate) accepted_drafts: u64,
    /// The number of outputs whose raw logits are read back.
    pub(super) raw_outputs: usize,
    /// The runners whose saved logits are sampled in this step. They take the outputs after the step's own.
    pub(super) restored: Vec<SlotId>,
    /// Raw logits to report, by the index of their pick.
    pub(super) logits: Vec<(usize, Vec<f32>)>,
}

pub(super) struct PlannedRow {
    pub(super) slot: SlotId,
    /// One past the last position that counts as computed. If this lies inside a bidirectional range, the row itself
    /// goes on to the end of that range.
    pub(super) end: usize,
    /// The row's part of [`Step::outputs`](crate::Step::outputs) that has not been picked yet.
    pub(super) outputs: Range<u32>,
    /// The row's part of [`Step::hidden`](crate::Step::hidden).
    pub(super) hidden: Range<usize>,
    /// The row's part of the newest picks.
    pub(super) picks: Range<usize>,
}

impl StepPlan {
    /// Whether any row has results yet to come.
    pub(crate) fn has_pending_rows(&self) -> bool {
        !self.rows.is_empty()
    }

    /// Empties the plan for a step that is planned with `cost`, keeping its buffers.
    pub(super) fn reset(&mut self, cost: StepCost) {
        self.rows.clear();
        self.shape = StepShape::default();
        self.adapter_work = AdapterWork::default();
        self.cost = cost;
        self.blocks_next = false;
        self.drafts = 0;
        self.accepted_drafts = 0;
        self.raw_outputs = 0;
        self.restored.clear();
        self.logits.clear();
    }
}
