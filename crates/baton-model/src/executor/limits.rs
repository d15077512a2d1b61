//! Checks each step and pick once, on the host, so that kernels can trust their indices.

use std::sync::Arc;

use baton_core::{AdapterSlot, Capacity, SlotId, TokenId};
use baton_engine::{DeviceError, Input, MAX_STATE_WRITES, Pick, Row, RowState, Step, Transfer};

use super::require;
use super::stages::StageLimits;
use crate::PAGE_TOKENS;

/// The limits that every step, pick and transfer must keep to.
pub(super) struct StepLimits {
    pub(super) capacity: Capacity,
    pub(super) vocab: usize,
    pub(super) context: usize,
    /// The number of cache groups that have page tables.
    pub(super) groups: usize,
    /// The pages of one recurrent state, or 0.
    pub(super) state_pages: usize,
    /// Whether the model's layers can attend under block diffusion's mask.
    pub(super) takes_blocks: bool,
    pub(super) stages: StageLimits,
    pub(super) slots: AdapterSlotLoads,
}

/// Tracks which adapter slots a step may name. A slot gets a ticket at its first load, and each load in progress holds
/// a clone of it. So a slot is ready when it has a ticket and no clone is left.
pub(super) struct AdapterSlotLoads(Vec<Option<Arc<()>>>);

impl AdapterSlotLoads {
    pub(super) fn new(slots: usize) -> Self {
        Self(vec![None; slots])
    }

    /// Marks `slot` as loading until the returned ticket is dropped.
    pub(super) fn begin_load(&mut self, slot: AdapterSlot) -> Result<Arc<()>, DeviceError> {
        require(slot.index() < self.0.len(), "an adapter for a slot that it does not have")?;
        Ok(Arc::clone(self.0[slot.index()].get_or_insert_default()))
    }

    fn is_ready(&self, slot: AdapterSlot) -> bool {
        matches!(self.0.get(slot.index()), Some(Some(ticket)) if Arc::strong_count(ticket) == 1)
    }
}

impl StepLimits {
    pub(super) fn check_step(&self, step: &Step) -> Result<(), DeviceError> {
        let Capacity { pages, slots, step_tokens, .. } = self.capacity;
        let tokens = step.inputs.len();
        require((1..=slots as usize).contains(&step.rows.len()), "a step of no rows, or of too many")?;
        require(tokens <= step_tokens as usize, "a step of too many tokens")?;
        require(step.outputs.len() <= slots as usize, "a step of too many outputs")?;
        let mut all_pages = step.pages.iter().chain(&step.state_pages);
        require(all_pages.all(|page| page.0 < pages), "a page outside the pool")?;
        let states = if self.state_pages > 0 { step.rows.len() } else { 0 };
        require(step.states.len() == states, "a step whose states do not match its rows")?;
        for (row, state) in step.rows.iter().zip(&step.states) {
            self.check_state(step, row, state)?;
        }
        let has_all_adapters = step.adapters.is_empty() || step.adapters.len() == step.rows.len();
        require(has_all_adapters, "a step whose adapters do not match its rows")?;
        let are_ready = step.adapters.iter().flatten().all(|&slot| self.slots.is_ready(slot));
        require(are_ready, "a row whose adapter has not been loaded")?;
        for input in &step.inputs {
            match *input {
                Input::Token(token) => self.check_token(token)?,
                Input::Slot(slot) => self.check_slot(slot)?,
            }
        }
        for list in [&step.outputs, &step.hidden, &step.fed] {
            let inside = list.last().is_none_or(|&last| (last as usize) < tokens);
            require(inside && list.is_sorted_by(|a, b| a < b), "outputs that are not rising inputs")?;
        }
        let mut next = 0;
        for row in &step.rows {
            require(
                row.inputs.start == next && !row.inputs.is_empty(),
                "a row that is empty or out of place",
            )?;
            self.check_row(row, step.pages.len())?;
            next = row.inputs.end;
        }
        require(next as usize == tokens, "rows that do not cover the inputs")
    }

    fn check_row(&self, row: &Row, step_pages: usize) -> Result<(), DeviceError> {
        let end = row.position as usize + row.inputs.len();
        require(end <= self.context, "a row beyond the context")?;
        let has_pages =
            row.page_table(self.groups - 1).end <= step_pages && row.pages.len() * PAGE_TOKENS >= end;
        require(has_pages, "a row with too few pages")?;
        require(row.block == 1 || self.takes_blocks, "a block mask that the model cannot take")?;
        let aligned = [PAGE_TOKENS, row.position as usize, end].map(|n| n.is_multiple_of(row.block as usize));
        require(aligned == [true; 3], "a row that is not whole blocks")
    }

    fn check_state(&self, step: &Step, row: &Row, state: &RowState) -> Result<(), DeviceError> {
        require(state.read.is_none() == (row.position == 0), "a row that starts from the wrong state")?;
        let listed =
            state.writes.start <= state.writes.end && state.writes.end as usize <= step.state_writes.len();
        require(listed && state.writes.len() <= MAX_STATE_WRITES, "a row that writes too many states")?;
        let writes = step.writes_of(state);
        let within = writes.iter().all(|write| (1..=row.inputs.len()).contains(&(write.tokens as usize)));
        let rising = writes.is_sorted_by(|a, b| a.tokens < b.tokens);
        require(within && rising, "a state to write that is out of place in its row")?;
        let mut starts = writes.iter().map(|write| write.state).chain(state.read);
        let has_pages = starts.all(|start| start as usize + self.state_pages <= step.state_pages.len());
        require(has_pages, "a state with too few pages")
    }

    pub(super) fn check_picks(&self, picks: &[Pick], outputs: usize) -> Result<(), DeviceError> {
        require(picks.len() <= outputs, "more picks than outputs")?;
        for Pick { output, slot, draw } in picks {
            require((*output as usize) < outputs, "a pick of an output that the step lacks")?;
            if let Some(slot) = *slot {
                self.check_slot(slot)?;
            }
            let edited = draw.edits.sparse.iter().map(|edit| edit.token);
            edited.chain(draw.given).try_for_each(|token| self.check_token(token))?;
        }
        Ok(())
    }

    pub(super) fn check_transfer(&self, transfer: Transfer, outputs: usize) -> Result<(), DeviceError> {
        match transfer {
            Transfer::Page { from, to } => {
                let inside = from.0.max(to.0) < self.capacity.pages;
                require(inside && from != to, "a copy that is not between two pages of the pool")
            }
            Transfer::KeepLogits { output, slot } => {
                require((output as usize) < outputs, "logits to keep that the step lacks")?;
                self.check_slot(slot)
            }
            Transfer::RestoreLogits { slot, output } => {
                require(output < self.capacity.slots, "logits to restore past its last row")?;
                self.check_slot(slot)
            }
        }
    }

    fn check_token(&self, token: TokenId) -> Result<(), DeviceError> {
        require(token.index() < self.vocab.max(1), "a token outside the vocabulary")
    }

    fn check_slot(&self, slot: SlotId) -> Result<(), DeviceError> {
        require(slot.0 < self.capacity.slots, "a slot that it does not have")
    }
}
