//! Tracks which adapter is in each of the device's slots. The engine decides on the loads, and its owner copies the
//! weights.

use std::collections::HashMap;

use baton_core::{AdapterDigest, AdapterSlot, AdapterSpec};

use crate::cost::AdapterWork;

/// A request to load an adapter that sequences wait for. The engine's owner copies the adapter into the slot, and
/// then calls [`Engine::finish_adapter_load`](crate::Engine::finish_adapter_load).
///
/// Steps that are already queued may still read the slot's old adapter. No new step uses the slot before that call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AdapterLoad {
    /// The slot to fill.
    pub slot: AdapterSlot,
    /// The adapter to load. Some job in the engine used it when the load was requested.
    pub adapter: AdapterDigest,
    /// The adapter that the slot held until then.
    pub replaces: Option<AdapterDigest>,
}

/// What the engine needs to know of an adapter.
#[derive(Clone, Copy)]
pub(crate) struct Adapter {
    pub(crate) digest: AdapterDigest,
    bytes: u64,
}

impl From<&AdapterSpec> for Adapter {
    fn from(spec: &AdapterSpec) -> Self {
        Self { digest: spec.digest, bytes: spec.bytes }
    }
}

#[derive(Clone, Default)]
pub(crate) struct SlotState {
    pub(crate) adapter: Option<Adapter>,
    pub(crate) is_loading: bool,
    /// The number of steps that had been planned when the slot's latest load ended.
    pub(crate) loaded_at: u64,
    /// The newest step that uses the slot.
    last_step: u64,
}

impl SlotState {
    pub(crate) fn last_use(&self) -> u64 {
        self.last_step.max(self.loaded_at)
    }
}

pub(crate) struct AdapterTable {
    slots: Vec<SlotState>,
    /// The slot of each adapter that is in one, or on its way there.
    slot_by_adapter: HashMap<AdapterDigest, AdapterSlot>,
    /// The loads that have been requested. The engine takes them after each step.
    pub(crate) loads: Vec<AdapterLoad>,
}

impl AdapterTable {
    pub(crate) fn new(slots: usize) -> Self {
        Self { slots: vec![SlotState::default(); slots], slot_by_adapter: HashMap::new(), loads: Vec::new() }
    }

    pub(crate) fn slots(&self) -> impl ExactSizeIterator<Item = (AdapterSlot, &SlotState)> {
        self.slots.iter().enumerate().map(|(index, state)| (AdapterSlot(index as u32), state))
    }

    pub(crate) fn state(&self, slot: AdapterSlot) -> &SlotState {
        &self.slots[slot.index()]
    }

    pub(crate) fn slot_of(&self, adapter: Adapter) -> Option<AdapterSlot> {
        self.slot_by_adapter.get(&adapter.digest).copied()
    }

    pub(crate) fn is_loading(&self) -> bool {
        self.slots.iter().any(|state| state.is_loading)
    }

    /// Requests a load into a slot, which must have no running sequence and no load under way.
    pub(crate) fn begin_load(&mut self, slot: AdapterSlot, adapter: Adapter) {
        let state = &mut self.slots[slot.index()];
        let replaces = state.adapter.replace(adapter).map(|old| old.digest);
        state.is_loading = true;
        if let Some(old) = replaces {
            self.slot_by_adapter.remove(&old);
        }
        self.slot_by_adapter.insert(adapter.digest, slot);
        self.loads.push(AdapterLoad { slot, adapter: adapter.digest, replaces });
    }

    pub(crate) fn finish_load(&mut self, slot: AdapterSlot, planned_steps: u64) {
        let state = &mut self.slots[slot.index()];
        state.is_loading = false;
        state.loaded_at = planned_steps;
    }

    /// Records that a row of `tokens` tokens uses the slot in this step, and adds the row's share to the step's
    /// `work`.
    pub(crate) fn add_row(&mut self, slot: AdapterSlot, tokens: usize, step: u64, work: &mut AdapterWork) {
        let state = &mut self.slots[slot.index()];
        let bytes = state.adapter.map_or(0.0, |adapter| adapter.bytes as f64);
        // The weights are read once in a step, however many rows use them.
        if state.last_step != step {
            state.last_step = step;
            work.bytes += bytes;
        }
        // A weight has two bytes, and takes two operations for each token.
        work.flops += bytes * tokens as f64;
    }
}
