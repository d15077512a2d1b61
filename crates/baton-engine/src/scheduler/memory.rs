//! Shares out the host memory that running choices need, such as that of their grammar parsers.
//!
//! A choice frees most of that memory while it waits. So a shortage only delays a choice, and never changes how it
//! ends.

use std::cmp::Reverse;

use baton_core::Priority;

use super::{RunningSequence, Scheduler};
use crate::JobKey;
use crate::sequence::Sequence;

/// A choice may overtake one that lacks memory only if the latter needs at least this many times as much.
const MUCH_LARGER: usize = 4;

/// The bytes that runners take, by class.
#[derive(Clone, Copy)]
pub(super) struct HeldBytes([usize; 3]);

impl HeldBytes {
    pub(super) fn total(self) -> usize {
        self.of_at_least(Priority::Batch)
    }

    fn of_at_least(self, priority: Priority) -> usize {
        self.0[priority as usize..].iter().sum()
    }

    pub(super) fn add(&mut self, sequence: &Sequence) {
        self.0[sequence.priority as usize] += sequence.running_bytes();
    }
}

/// Whether there is enough host memory for a waiter.
pub(super) enum MemoryRoom {
    Enough,
    /// There would be enough without the runners of lower classes.
    AfterPreemption,
    Lacking,
}

impl Scheduler {
    pub(super) fn held_bytes(&self) -> HeldBytes {
        let mut held = HeldBytes([0; 3]);
        for (_, runner) in self.runners() {
            held.add(&runner.sequence);
        }
        held
    }

    pub(crate) fn running_bytes(&self) -> usize {
        self.held_bytes().total()
    }

    pub(super) fn room_for(&self, sequence: &Sequence, held: HeldBytes) -> MemoryRoom {
        let bytes = sequence.running_bytes();
        let wanted = self.wanted_bytes(bytes);
        let fits_beside = |others: usize| bytes == 0 || others == 0 || others + wanted <= self.most_bytes;
        if fits_beside(held.total()) {
            MemoryRoom::Enough
        } else if fits_beside(held.of_at_least(sequence.priority)) {
            MemoryRoom::AfterPreemption
        } else {
            MemoryRoom::Lacking
        }
    }

    /// The memory that must be free for a choice of `bytes` to start. The margin lets it grow, and lets a smaller
    /// choice start beside it.
    fn wanted_bytes(&self, bytes: usize) -> usize {
        bytes + bytes.min(self.most_bytes / 8)
    }

    /// Whether a choice may overtake a waiter that needs `lacking` bytes and has no room. Only much smaller choices
    /// may, and only while they would together leave it room, so that a stream of them cannot starve it.
    pub(super) fn may_overtake(&self, sequence: &Sequence, lacking: usize) -> bool {
        let bytes = sequence.running_bytes();
        let is_small = |bytes: &usize| MUCH_LARGER * bytes <= lacking;
        let bytes_of = |(_, runner): (_, &RunningSequence)| runner.sequence.running_bytes();
        let of_small_ones = || self.runners().map(bytes_of).filter(is_small).sum::<usize>();
        bytes == 0
            || is_small(&bytes) && of_small_ones() + bytes + self.wanted_bytes(lacking) <= self.most_bytes
    }

    /// Whether waiters hold so many copies of prompts that no new choice should make one. A preempted choice keeps
    /// its copy, so they could otherwise pile up without bound.
    pub(super) fn has_many_idle_copies(&self) -> bool {
        self.idle_copy_bytes() > self.most_bytes / 4
    }

    pub(crate) fn idle_copy_bytes(&self) -> usize {
        let started =
            self.waiting.iter().map(|waiter| &waiter.sequence).filter(|sequence| sequence.has_output());
        started.map(Sequence::prompt_copy_bytes).sum()
    }

    /// Preempts the runner that takes the most memory, among the classes for which `may_preempt` is true.
    pub(super) fn preempt_largest(&mut self, may_preempt: impl Fn(Priority) -> bool) {
        let candidates = self.runners().filter(|(_, runner)| may_preempt(runner.sequence.priority));
        let largest = candidates.max_by_key(|(_, runner)| {
            let sequence = &runner.sequence;
            (sequence.running_bytes(), Reverse(sequence.priority), sequence.id)
        });
        let (slot, _) = largest.expect("some runner holds the memory that is lacking");
        self.preempt(slot);
    }

    /// Preempts until the runners fit the memory limit, or only one of them takes any memory. The largest go first
    /// whatever their class, so that a growing grammar pays for its own growth.
    pub(crate) fn preempt_for_memory(&mut self) {
        let holders = |scheduler: &Self| {
            scheduler.runners().filter(|(_, runner)| runner.sequence.running_bytes() > 0).count()
        };
        while self.running_bytes() > self.most_bytes && holders(self) > 1 {
            self.preempt_largest(|_| true);
        }
    }

    /// Frees the memory that a new job's waiting choices took to replay their tokens.
    pub(crate) fn suspend_waiters(&mut self, job: JobKey) {
        let own = self.waiting.iter_mut().filter(|waiter| waiter.sequence.job == job);
        for rules in own.filter_map(|waiter| waiter.sequence.rules_mut()) {
            rules.suspend();
        }
    }
}
