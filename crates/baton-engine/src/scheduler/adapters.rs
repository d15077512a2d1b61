//! Gives the adapters of waiters their slots on the device.
//!
//! A waiter whose adapter has no slot lets all others pass. It takes a slot that no runner uses, or else one whose
//! runners are all of lower classes. Failing both, it waits, and in time *closes* one slot to later sequences, so that
//! its runners come to an end.

use std::collections::HashSet;

use baton_core::{AdapterDigest, AdapterSlot, Priority};

use super::{Scheduler, Waiter};
use crate::adapters::Adapter;

/// A waiter closes a slot once it has waited this many steps. Until then, one may well come free by itself.
const PATIENCE: u64 = 32;

/// What stands between a waiter and its adapter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AdapterWait {
    /// It is on its way into a slot.
    Load,
    /// It has no slot, or its slot is closed.
    Slot,
}

/// What the waiters that came earlier in one pass of admission ask of the later ones.
#[derive(Default)]
pub(super) struct SlotClaims {
    /// Each with the adapter for which it was closed.
    closed: Vec<(AdapterSlot, AdapterDigest)>,
    /// Those of waiters that lack only host memory, which would otherwise lose each of the two while they await the other.
    kept: Vec<AdapterSlot>,
    /// By slot. It is worked out when it is first needed, and must be cleared when a runner comes or goes.
    usage: Option<Vec<Usage>>,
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

/// The runners of one slot.
#[derive(Clone, Copy, Default)]
struct Usage {
    /// `None` if it has no runner.
    highest_class: Option<Priority>,
    /// Of all together.
    tokens: usize,
    /// The most positions that any one may still compute.
    most_left: usize,
}

impl Scheduler {
    /// The slot that has the waiter's adapter, or soon will.
    pub(super) fn adapter_slot(&self, waiter: &Waiter) -> Option<AdapterSlot> {
        self.adapters.slot_of(waiter.sequence.adapter?)
    }

    /// Does what can be done to get the adapter of the waiter at `index` a slot. `None` if that needs nothing more.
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
        // All who waited for one load start together, or a busy device would load an adapter for each sequence.
        (claims.is_closed(slot) && waiter.since > state.loaded_at).then_some(AdapterWait::Slot)
    }

    fn find_slot(&mut self, index: usize, adapter: Adapter, claims: &mut SlotClaims) -> AdapterWait {
        let (priority, since) = (self.waiting[index].sequence.priority, self.waiting[index].since);
        let usage = claims.usage.take().unwrap_or_else(|| self.slot_usage());
        let usage_of = |slot: &AdapterSlot| usage[slot.index()];
        let settled = self.adapters.slots().filter(|(_, state)| !state.is_loading);
        let candidates = settled.map(|(slot, _)| slot).filter(|slot| !claims.kept.contains(slot));
        let (within_reach, others): (Vec<_>, Vec<_>) =
            candidates.partition(|slot| usage_of(slot).highest_class < Some(priority));

        if let Some(slot) = self.cheapest_slot(&within_reach, &usage) {
            self.waiting[index].has_preempted |= usage_of(&slot).highest_class.is_some();
            self.preempt_runners_of(slot);
            self.adapters.begin_load(slot, adapter);
            claims.closed.retain(|&(closed, _)| closed != slot);
            return AdapterWait::Load;
        }
        let has_closed_one = claims.closed.iter().any(|&(_, digest)| digest == adapter.digest);
        if self.planned_steps - since >= PATIENCE && !has_closed_one {
            // This bound only falls while a slot is closed, so the choice cannot go round in circles.
            let open = others.into_iter().filter(|&slot| !claims.is_closed(slot));
            let soonest = open.min_by_key(|slot| usage_of(slot).most_left);
            claims.closed.extend(soonest.map(|slot| (slot, adapter.digest)));
        }
        claims.usage = Some(usage);
        AdapterWait::Slot
    }

    fn slot_usage(&self) -> Vec<Usage> {
        let mut all = vec![Usage::default(); self.adapters.slots().len()];
        for (_, runner) in self.runners() {
            let Some(slot) = runner.adapter_slot else { continue };
            let (usage, sequence) = (&mut all[slot.index()], &runner.sequence);
            usage.highest_class = usage.highest_class.max(Some(sequence.priority));
            usage.tokens += sequence.text.len();
            usage.most_left = usage.most_left.max(sequence.max_length().saturating_sub(runner.computed));
        }
        all
    }

    /// Of slots without runners: one that no waiter wants, then an empty one, then the least recently used.
    /// Of others, the one that loses the least work of the lowest class.
    fn cheapest_slot(&self, slots: &[AdapterSlot], usage: &[Usage]) -> Option<AdapterSlot> {
        if slots.len() < 2 {
            return slots.first().copied();
        }
        let wanted: HashSet<_> = self.waiting.iter().filter_map(|waiter| self.adapter_slot(waiter)).collect();
        slots.iter().copied().min_by_key(|slot| {
            let (usage, state) = (usage[slot.index()], self.adapters.state(*slot));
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
