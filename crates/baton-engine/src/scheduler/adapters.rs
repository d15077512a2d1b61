//! Gives the adapters of waiters their slots on the device.
//!
//! Any sequence may overtake a waiter whose adapter has no slot. The waiter takes a slot that no runner uses, or else
//! a slot whose runners are all of lower classes. If there is neither, it waits, and after a while it *closes* one
//! slot: no later sequence may start on that slot, so it becomes free once its runners end.

use std::collections::HashSet;

use baton_core::{AdapterDigest, AdapterSlot, Priority};

use super::{Scheduler, WaitingSequence};
use crate::adapters::Adapter;

/// A waiter closes a slot once it has waited this many steps. Until then, one may well come free by itself.
const STEPS_BEFORE_CLOSING: u64 = 32;

/// Why a waiter cannot use its adapter yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AdapterWait {
    /// The adapter is being loaded into a slot.
    Load,
    /// The adapter has no slot, or its slot is closed.
    Slot,
}

/// The claims on adapter slots that earlier waiters have made in one pass of admission. Later waiters must respect
/// them.
#[derive(Default)]
pub(super) struct SlotClaims {
    /// The closed slots, each with the adapter that waits for it.
    closed: Vec<(AdapterSlot, AdapterDigest)>,
    /// The slots of waiters that lack only host memory. Without this, such a waiter could lose its slot while it
    /// waits for memory, and its memory while it waits for a slot.
    kept: Vec<AdapterSlot>,
    /// The usage of each slot. It is computed when first needed, and must be cleared when a runner starts or stops.
    usage: Option<Vec<SlotUsage>>,
}

impl SlotClaims {
    pub(super) fn keep(&mut self, slot: Option<AdapterSlot>) {
        self.kept.extend(slot.filter(|slot| !self.kept.contains(slot)));
    }

    pub(super) fn runners_changed(&mut self) {
        self.usage = None;
    }

    fn is_closed(&self, slot: AdapterSlot) -> bool {
        self.closed.iter().any(|&(closed, _)| closed == slot)
    }
}

/// A summary of the runners that use one adapter slot.
#[derive(Clone, Copy, Default)]
struct SlotUsage {
    /// `None` if it has no runner.
    highest_class: Option<Priority>,
    /// The total length of the runners.
    tokens: usize,
    /// The most positions that any one runner may still compute.
    most_left: usize,
}

impl Scheduler {
    /// The slot that has the waiter's adapter, or soon will.
    pub(super) fn adapter_slot(&self, waiter: &WaitingSequence) -> Option<AdapterSlot> {
        self.adapters.slot_of(waiter.sequence.adapter?)
    }

    /// Tries to get a slot for the adapter of the waiter at `index`. Returns `None` if the waiter needs no adapter or
    /// can use it now.
    pub(super) fn provide_adapter(&mut self, index: usize, claims: &mut SlotClaims) -> Option<AdapterWait> {
        let waiter = &self.waiting[index];
        let adapter = waiter.sequence.adapter?;
        let Some(slot) = self.adapters.slot_of(adapter) else {
            return Some(self.find_slot(index, adapter, claims));
        };
        let state = self.adapters.state(slot);
        if state.is_loading {
            return Some(AdapterWait::Load);
        }
        // A closed slot still admits those who were already waiting when its load ended. Otherwise a busy device could
        // load an adapter for each sequence.
        (claims.is_closed(slot) && waiter.since > state.loaded_at).then_some(AdapterWait::Slot)
    }

    fn find_slot(&mut self, index: usize, adapter: Adapter, claims: &mut SlotClaims) -> AdapterWait {
        let priority = self.waiting[index].sequence.priority;
        let since = self.waiting[index].since;
        let usage = claims.usage.take().unwrap_or_else(|| self.slot_usage());
        let usage_of = |slot: &AdapterSlot| usage[slot.index()];
        let settled = self.adapters.slots().filter(|(_, state)| !state.is_loading);
        let candidates = settled.map(|(slot, _)| slot).filter(|slot| !claims.kept.contains(slot));
        let (takeable, others): (Vec<_>, Vec<_>) =
            candidates.partition(|slot| usage_of(slot).highest_class < Some(priority));

        if let Some(slot) = self.cheapest_slot(&takeable, &usage) {
            self.waiting[index].has_preempted |= usage_of(&slot).highest_class.is_some();
            self.preempt_runners_of(slot);
            self.adapters.begin_load(slot, adapter);
            claims.closed.retain(|&(closed, _)| closed != slot);
            return AdapterWait::Load;
        }
        let has_closed_one = claims.closed.iter().any(|&(_, digest)| digest == adapter.digest);
        if self.planned_steps - since >= STEPS_BEFORE_CLOSING && !has_closed_one {
            // `most_left` only falls while a slot is closed, so later passes keep choosing a slot that is about to
            // empty.
            let open = others.into_iter().filter(|&slot| !claims.is_closed(slot));
            let soonest = open.min_by_key(|slot| usage_of(slot).most_left);
            claims.closed.extend(soonest.map(|slot| (slot, adapter.digest)));
        }
        claims.usage = Some(usage);
        AdapterWait::Slot
    }

    fn slot_usage(&self) -> Vec<SlotUsage> {
        let mut all = vec![SlotUsage::default(); self.adapters.slots().len()];
        for (_, runner) in self.runners() {
            let Some(slot) = runner.adapter_slot else { continue };
            let usage = &mut all[slot.index()];
            let sequence = &runner.sequence;
            usage.highest_class = usage.highest_class.max(Some(sequence.priority));
            usage.tokens += sequence.text.len();
            usage.most_left = usage.most_left.max(sequence.max_length().saturating_sub(runner.computed));
        }
        all
    }

    /// Chooses which of `slots` to load an adapter into.
    ///
    /// A slot without runners comes first: one that no waiter wants, then an empty one, then the least recently used.
    /// Otherwise it is the slot whose runners are of the lowest class and would lose the least work.
    fn cheapest_slot(&self, slots: &[AdapterSlot], usage: &[SlotUsage]) -> Option<AdapterSlot> {
        if slots.len() < 2 {
            return slots.first().copied();
        }
        let wanted: HashSet<_> = self.waiting.iter().filter_map(|waiter| self.adapter_slot(waiter)).collect();
        slots.iter().copied().min_by_key(|slot| {
            let usage = usage[slot.index()];
            let state = self.adapters.state(*slot);
            (
                usage.highest_class,
                usage.tokens,
                wanted.contains(slot),
                state.adapter.is_some(),
                state.last_use(),
            )
        })
    }

    fn preempt_runners_of(&mut self, adapter_slot: AdapterSlot) {
        let theirs = self.runners().filter(|(_, runner)| runner.adapter_slot == Some(adapter_slot));
        for slot in theirs.map(|(slot, _)| slot).collect::<Vec<_>>() {
            self.preempt(slot);
        }
    }

    pub(crate) fn finish_adapter_load(&mut self, slot: AdapterSlot) {
        self.adapters.finish_load(slot, self.planned_steps);
        self.admit();
    }
}
