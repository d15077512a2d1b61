//! The host memory of running choices, which is given out and taken back as pages are.
//!
//! A choice that waits gives most of it up. So a shortage only delays a choice, and never decides how it ends.

use std::cmp::Reverse;

use baton_core::Priority;

use super::{Runner, Scheduler};
use crate::JobKey;
use crate::sequence::Sequence;

/// A choice may pass one that lacks memory only if that one needs this many times as much.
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

/// What stands between a waiter and its memory.
pub(super) enum Room {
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

    pub(super) fn room_for(&self, sequence: &Sequence, held: HeldBytes) -> Room {
        let bytes = sequence.running_bytes();
        let wanted = self.wanted_bytes(bytes);
        let fits_beside = |others: usize| bytes == 0 || others == 0 || others + wanted <= self.most_bytes;
        if fits_beside(held.total()) {
            Room::Enough
        } else if fits_beside(held.of_at_least(sequence.priority)) {
            Room::AfterPreemption
        } else {
            Room::Lacking
        }
    }

    /// A choice leaves as much again free. It can grow into that, and a smaller one can still start.
    fn wanted_bytes(&self, bytes: usize) -> usize {
        bytes + bytes.min(self.most_bytes / 8)
    }

    /// Whether a choice may start ahead of one that lacks room for its `lacking` bytes. Only much smaller
    /// ones may, and only while they alone would leave it room, so that a stream of them cannot starve it.
    pub(super) fn may_pass(&self, sequence: &Sequence, lacking: usize) -> bool {
        let (bytes, is_small) = (sequence.running_bytes(), |bytes: &usize| MUCH_LARGER * bytes <= lacking);
        let bytes_of = |(_, runner): (_, &Runner)| runner.sequence.running_bytes();
        let of_small_ones = || self.runners().map(bytes_of).filter(is_small).sum::<usize>();
        bytes == 0
            || is_small(&bytes) && of_small_ones() + bytes + self.wanted_bytes(lacking) <= self.most_bytes
    }

    /// Whether choices should make no more copies of their prompts for now. Preempted ones keep theirs,
    /// and would otherwise pile up without bound.
    pub(super) fn has_many_idle_copies(&self) -> bool {
        self.idle_copy_bytes() > self.most_bytes / 4
    }

    pub(crate) fn idle_copy_bytes(&self) -> usize {
        let started =
            self.waiting.iter().map(|waiter| &waiter.sequence).filter(|sequence| sequence.has_output());
        started.map(Sequence::prompt_copy_bytes).sum()
    }

    /// Preempts the runner that takes the most memory, of those whose class `is_open` to that.
    pub(super) fn preempt_largest(&mut self, is_open: impl Fn(Priority) -> bool) {
        let open = self.runners().filter(|(_, runner)| is_open(runner.sequence.priority));
        let largest = open.max_by_key(|(_, runner)| {
            let sequence = &runner.sequence;
            (sequence.running_bytes(), Reverse(sequence.priority), sequence.id)
        });
        let (slot, _) = largest.expect("some runner holds the memory that is lacking");
        self.preempt(slot);
    }

    /// Preempts until the runners are within their memory, or only one takes any. The largest go first, whatever
    /// their class, so that a grammar which grows pays for that itself.
    pub(crate) fn shed_memory(&mut self) {
        let holders = |scheduler: &Self| {
            scheduler.runners().filter(|(_, runner)| runner.sequence.running_bytes() > 0).count()
        };
        while self.running_bytes() > self.most_bytes && holders(self) > 1 {
            self.preempt_largest(|_| true);
        }
    }

    /// Frees what the waiting choices of a new job took in replaying their tokens.
    pub(crate) fn suspend_waiters(&mut self, job: JobKey) {
        let own = self.waiting.iter_mut().filter(|waiter| waiter.sequence.job == job);
        for rules in own.filter_map(|waiter| waiter.sequence.rules_mut()) {
            rules.suspend();
        }
    }
}
