//! Which adapter each of the device's slots holds. The engine names the loads, and its owner copies the weights.

use std::collections::HashMap;

use baton_core::{AdapterDigest, AdapterSlot, AdapterSpec};

use crate::cost::AdapterWork;

/// An adapter that sequences wait for. The owner puts it in the slot, and then calls
/// [`Engine::finish_adapter_load`](crate::Engine::finish_adapter_load).
///
/// Steps that have been queued may still read the slot's old adapter. No later step names the slot before that call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AdapterLoad {
    /// Where it goes.
    pub slot: AdapterSlot,
    /// That of a job which was in the engine when the load was asked for.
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
    /// How many steps had been planned when its load ended.
    pub(crate) loaded_at: u64,
    /// The newest step that names it.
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
    places: HashMap<AdapterDigest, AdapterSlot>,
    /// Taken by the engine after each step.
    pub(crate) loads: Vec<AdapterLoad>,
}

impl AdapterTable {
    pub(crate) fn new(slots: usize) -> Self {
        Self { slots: vec![SlotState::default(); slots], places: HashMap::new(), loads: Vec::new() }
    }

    pub(crate) fn slots(&self) -> impl ExactSizeIterator<Item = (AdapterSlot, &SlotState)> {
        self.slots.iter().enumerate().map(|(index, state)| (AdapterSlot(index as u32), state))
    }

    pub(crate) fn state(&self, slot: AdapterSlot) -> &SlotState {
        &self.slots[slot.index()]
    }

    pub(crate) fn slot_of(&self, adapter: Adapter) -> Option<AdapterSlot> {
        self.places.get(&adapter.digest).copied()
    }

    pub(crate) fn is_loading(&self) -> bool {
        self.slots.iter().any(|state| state.is_loading)
    }

    /// No runner may have the slot, and no other load.
    pub(crate) fn begin_load(&mut self, slot: AdapterSlot, adapter: Adapter) {
        let state = &mut self.slots[slot.index()];
        let replaces = state.adapter.replace(adapter).map(|old| old.digest);
        state.is_loading = true;
        if let Some(old) = replaces {
            self.places.remove(&old);
        }
        self.places.insert(adapter.digest, slot);
        self.loads.push(AdapterLoad { slot, adapter: adapter.digest, replaces });
    }

    pub(crate) fn finish_load(&mut self, slot: AdapterSlot, planned_steps: u64) {
        let state = &mut self.slots[slot.index()];
        state.is_loading = false;
        state.loaded_at = planned_steps;
    }

    /// Notes that a row of `tokens` tokens in this step names the slot, and adds that to the step's `work`.
    pub(crate) fn add_row(&mut self, slot: AdapterSlot, tokens: usize, step: u64, work: &mut AdapterWork) {
        let state = &mut self.slots[slot.index()];
        let bytes = state.adapter.map_or(0.0, |adapter| adapter.bytes as f64);
        if std::mem::replace(&mut state.last_step, step) != step {
            work.bytes += bytes;
        }
        // A weight has two bytes, and takes two operations for each token.
        work.flops += bytes * tokens as f64;
    }
}
