//! Gives runners the pages that they grow into, and preempts when there are none.

use baton_core::{Priority, SlotId};

use super::{Runner, Scheduler};
use crate::sequence::Sequence;

impl Scheduler {
    /// A runner is not waiting, so the lowest of a class is the shortest, which loses the least work.
    pub(super) fn lowest_runner(&self) -> SlotId {
        let lowest = self.runners().min_by_key(|(_, Runner { sequence, .. })| {
            (sequence.priority, sequence.text.len(), std::cmp::Reverse(sequence.id))
        });
        let (slot, _) = lowest.expect("only runners cause a shortage");
        slot
    }

    pub(super) fn preempt(&mut self, slot: SlotId) {
        let sequence = self.vacate(slot).expect("only a runner is preempted");
        self.preemptions += 1;
        self.requeue(Sequence { failed_loads: 0, ..sequence });
    }

    /// Has a sequence that was running wait again.
    pub(super) fn requeue(&mut self, mut sequence: Sequence) {
        if let Some(rules) = sequence.rules_mut() {
            rules.suspend();
        }
        self.enqueue(sequence);
    }

    /// Gives each runner the pages for its shortest next row. One that gets none sits a step out, while
    /// preemption frees pages for the step after.
    pub(crate) fn provision(&mut self) {
        loop {
            let (mut lacking, mut most_urgent) = (0, Priority::Batch);
            for slot in &self.running {
                let Some(runner) = self.runners[slot.index()].as_mut().filter(|runner| runner.ready() > 0)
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
            let may_wait =
                |runner: &Runner| runner.sequence.priority >= most_urgent && self.nears_snapshot(runner);
            if self.runner(lowest).is_some_and(may_wait) {
                return;
            }
            self.preempt(lowest);
        }
    }

    /// Whether a runner is decoding towards the end of a page that it already has. Its own state can become a snapshot
    /// only there, and a shortage has evicted all others. With a tier to hold that one, a few steps' wait saves it from
    /// computing its whole reply again.
    fn nears_snapshot(&self, runner: &Runner) -> bool {
        let has_page = runner.tables.len() >= self.paging.pages_for(runner.planned + 1);
        let moves_on = has_page || runner.last_step > self.retired_steps;
        runner.states.is_some() && self.tiers.is_some() && runner.ready() == 1 && moves_on
    }

    /// The pages that will be available once the queued steps retire, with those that their rows leave behind
    /// windows. A chunk of a long prompt may borrow most of the pool for one step, and that is no shortage.
    fn available_once_windows_move(&self) -> usize {
        let queued = self.runners().filter(|(_, runner)| runner.last_step > self.retired_steps);
        let left_behind = queued.flat_map(|(_, runner)| runner.tables.unseen(runner.planned));
        self.pool.available() + self.pool.freed_by(left_behind.chain(self.leftover_pages()))
    }
}
