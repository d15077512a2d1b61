//! The input of one forward pass: its rows, their tokens and their pages.

use std::ops::Range;

use baton_core::{AdapterSlot, PageId, SlotId, TokenId};

/// One token that enters a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// A token that the host knows.
    Token(TokenId),
    /// The token that an earlier [`Pick`](crate::Pick) left in this slot.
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
    /// The block length of the attention mask. Position i sees position j when `j / block <= i / block`, so 1 gives
    /// the causal mask. It divides the page size, the row's position and its token count.
    pub block: u32,
}

impl Row {
    /// The part of [`Step::pages`] that is this row's page table in a cache group. The groups' tables have the same
    /// length, and follow one another in the order of [`Executor::cache_groups`](crate::Executor::cache_groups).
    pub fn page_table(&self, group: usize) -> Range<usize> {
        let start = self.pages.start as usize + group * self.pages.len();
        start..start + self.pages.len()
    }
}

/// The most states that one row may write.
pub const MAX_STATE_WRITES: usize = 4;

/// Where one row finds its recurrent state, and where it leaves it.
///
/// A state is identified by the index of its first page in [`Step::state_pages`].
/// [`CacheKind::State`](baton_core::CacheKind::State) gives its number of pages. Several rows may read one state.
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
    /// The state to overwrite. One of a row's writes may go to the state that the row reads.
    pub state: u32,
}

/// One forward pass. No row reads a page that another row of the same step writes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// The rows: at least one, and at most [`Capacity::slots`](baton_core::Capacity::slots).
    pub rows: Vec<Row>,
    /// The tokens of all rows; at most [`Capacity::step_tokens`](baton_core::Capacity::step_tokens).
    pub inputs: Vec<Input>,
    /// The page tables of all rows, one for each cache group but that of a recurrent state.
    pub pages: Vec<PageId>,
    /// One for each row if the model has recurrent layers, and otherwise none.
    pub states: Vec<RowState>,
    /// The state writes of all rows.
    pub state_writes: Vec<StateWrite>,
    /// The pages of the states that the rows read and write.
    pub state_pages: Vec<PageId>,
    /// For each row, the slot of the adapter that it is computed with. Empty if no row has one.
    pub adapters: Vec<Option<AdapterSlot>>,
    /// Ranges of inputs that attend both ways: a token in such a range also sees the later tokens of the range.
    ///
    /// The ranges are in order, and each lies within one row whose `block` is 1. A sliding window still starts where
    /// it would for the token's own position.
    pub bidirectional: Vec<Range<u32>>,
    /// For each input, the position by which it is rotated on each of three axes. Empty if every token has its own
    /// position on all of them.
    pub rotary_positions: Vec<[u32; 3]>,
    /// The indices of the inputs whose embeddings come from `features`, in rising order.
    pub fed: Vec<u32>,
    /// Image features, one row of equal length for each entry of `fed`.
    pub features: Vec<f32>,
    /// Runs of inputs that have a cross-encoder's second token type. Devices never read it.
    pub second_segments: Vec<Range<u32>>,
    /// Which of the program's stages to run, if not all. See `Op::Pause`.
    pub stages: Option<Range<u32>>,
    /// The indices of the inputs that need logits, in rising order. There are at most
    /// [`Capacity::slots`](baton_core::Capacity::slots), and may be none.
    pub outputs: Vec<u32>,
    /// The inputs whose final, normed hidden state is read back, in rising order.
    pub hidden: Vec<u32>,
}

impl Step {
    /// The points at which the row with this state stores it.
    pub fn writes_of(&self, state: &RowState) -> &[StateWrite] {
        &self.state_writes[state.writes.start as usize..state.writes.end as usize]
    }

    /// Sets the adapter of the newest row. Once any row of the step has an adapter, this must be called for every
    /// later row.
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
        self.bidirectional.clear();
        self.rotary_positions.clear();
        self.fed.clear();
        self.features.clear();
        self.second_segments.clear();
        self.stages = None;
        self.outputs.clear();
        self.hidden.clear();
    }

    /// Copies `other` into the existing buffers.
    pub fn copy_from(&mut self, other: &Self) {
        self.rows.clone_from(&other.rows);
        self.inputs.clone_from(&other.inputs);
        self.pages.clone_from(&other.pages);
        self.states.clone_from(&other.states);
        self.state_writes.clone_from(&other.state_writes);
        self.state_pages.clone_from(&other.state_pages);
        self.adapters.clone_from(&other.adapters);
        self.bidirectional.clone_from(&other.bidirectional);
        self.rotary_positions.clone_from(&other.rotary_positions);
        self.fed.clone_from(&other.fed);
        self.features.clone_from(&other.features);
        self.second_segments.clone_from(&other.second_segments);
        self.stages.clone_from(&other.stages);
        self.outputs.clone_from(&other.outputs);
        self.hidden.clone_from(&other.hidden);
    }
}
