//! Gives runners the pages that they grow into, and preempts when there are none.

use baton_core::{Priority, SlotId};

use super::{RunningSequence, Scheduler};
use crate::sequence::Sequence;

impl Scheduler {
    /// The runner to preempt first: the shortest of the lowest class, which loses the least work.
    pub(super) fn lowest_runner(&self) -> SlotId {
        let lowest = self.runners().min_by_key(|(_, RunningSequence { sequence, .. })| {
            (sequence.priority, sequence.text.len(), std::cmp::Reverse(sequence.id))
        });
        let (slot, _) = lowest.expect("only runners cause a shortage");
        slot
    }

    pub(super) fn preempt(&mut self, slot: SlotId) {
        let sequence = self.remove_runner(slot).expect("only a runner is preempted");
        self.preemptions += 1;
        self.requeue(Sequence { failed_loads: 0, ..sequence });
    }

    /// Puts a sequence that was running back among the waiters.
    pub(super) fn requeue(&mut self, mut sequence: Sequence) {
        if let Some(rules) = sequence.rules_mut() {
            rules.suspend();
        }
        self.enqueue(sequence);
    }

    /// Gives each runner the pages for its shortest next row, and preempts if there are too few. A runner that gets
    /// none misses a step, while the preemption frees pages for the step after.
    pub(crate) fn grow_or_preempt(&mut self) {
        loop {
            let mut lacking = 0;
            let mut most_urgent = Priority::Batch;
            for slot in &self.running {
                let Some(runner) =
                    self.runners[slot.index()].as_mut().filter(|runner| runner.ready_tokens() > 0)
                else {
                    continue;
                };
                let entries = self.paging.pages_for(runner.planned + runner.least_tokens());
                runner.tables.grow(entries, &mut self.pool, 0);
                if runner.tables.len() < entries {
                    lacking += runner.tables.lacking(entries);
                    most_urgent = most_urgent.max(runner.sequence.priority);
                }
            }
            // A lone runner always fits, once its queued step lets its windows move on.
            if lacking == 0 || self.running.len() == 1 || self.available_once_windows_move() >= lacking {
                return;
            }
            let lowest = self.lowest_runner();
            let may_wait = |runner: &RunningSequence| {
                runner.sequence.priority >= most_urgent && self.nears_snapshot(runner)
            };
            if self.runner(lowest).is_some_and(may_wait) {
                return;
            }
            self.preempt(lowest);
        }
    }

    /// Whether preempting a recurrent runner should wait until it reaches the end of a page that it already has.
    ///
    /// Its own state can become a snapshot only there, and a shortage has evicted all its other snapshots. If a lower
    /// tier can keep the new one, a wait of a few steps saves computing the whole reply again.
    fn nears_snapshot(&self, runner: &RunningSequence) -> bool {
        let has_page = runner.tables.len() >= self.paging.pages_for(runner.planned + 1);
        let moves_on = has_page || runner.last_step > self.finished_steps;
        runner.states.is_some() && self.tiers.is_some() && runner.ready_tokens() == 1 && moves_on
    }

    /// The number of pages that will be available once the queued steps finish, including those that fall behind
    /// windows. A chunk of a long prompt may borrow most of the pool for one step, which is no reason to preempt.
    fn available_once_windows_move(&self) -> usize {
        let queued = self.runners().filter(|(_, runner)| runner.last_step > self.finished_steps);
        let left_behind = queued.flat_map(|(_, runner)| runner.tables.unseen(runner.planned));
        self.pool.available() + self.pool.freed_by(left_behind.chain(self.pages_pending_release()))
    }
}
