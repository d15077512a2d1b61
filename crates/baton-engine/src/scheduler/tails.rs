//! The end of a prompt that fills no whole page. One choice computes it, and the others copy its pages.
//!
//! If the model has a recurrent state, that choice also stores it there, and the first rows of the others read it.

use baton_core::{SequenceId, SlotId};

use super::{Pause, Runner, Scheduler};
use crate::sequence::Sequence;

/// The choice that computes the prompt for another of its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Leader {
    slot: SlotId,
    id: SequenceId,
}

impl Scheduler {
    /// Finds whom a sequence should copy from, if it starts after `hit` whole pages and lacks only the partial one.
    pub(super) fn follow_leader(&mut self, sequence: &Sequence, hit: usize) -> Option<Leader> {
        let end = sequence.tail_end().filter(|end| end / self.paging.page_tokens() == hit)?;
        let leads = |runner: &Runner| {
            runner.sequence.job == sequence.job && matches!(runner.pause, None | Some(Pause::Mask))
        };
        let (slot, runner) = self.runners().find(|(_, runner)| leads(runner) && runner.tables.holds(hit))?;
        let leader = Leader { slot, id: runner.sequence.id };
        if let Some(states) = &mut self.runner_mut(slot)?.states {
            states.snapshots.want_fork(end);
        }
        Some(leader)
    }

    /// Lets every choice go on whose leader's prompt is on its way to the device, or whose leader is gone.
    pub(crate) fn copy_prompt_tails(&mut self) {
        for index in 0..self.running.len() {
            let slot = self.running[index];
            if let Some(Pause::PromptTail(leader)) = self.runner(slot).and_then(|runner| runner.pause) {
                self.copy_prompt_tail(leader, slot);
            }
        }
        if self.paging.has_state() {
            self.release_forks();
        }
    }

    fn copy_prompt_tail(&mut self, leader: Leader, slot: SlotId) {
        let Ok([source, Some(runner)]) = self.runners.get_disjoint_mut([leader.slot.index(), slot.index()])
        else {
            return;
        };
        let (source, common) = (source.as_ref(), runner.sequence.common_tokens);
        let source = source.filter(|source| source.sequence.id == leader.id);
        if source.is_some_and(|source| source.planned < common) {
            return;
        }
        runner.pause = None;
        let Some(source) = source else { return };
        let Some(copies) = source.tables.copies_to(&runner.tables, common / self.paging.page_tokens()) else {
            return;
        };
        if let Some((theirs, ours)) = source.states.as_ref().zip(runner.states.as_mut()) {
            let Some(fork) = theirs.share_fork(&mut self.pool) else { return };
            for page in ours.join_fork(fork, common).into_iter().flatten() {
                self.pool.release(page);
            }
        }
        self.transfers.extend(copies);
        runner.planned = common;
    }

    /// A fork serves the choices that start by the time it is computed. Later ones go on from the prompt's last snapshot.
    fn release_forks(&mut self) {
        for index in 0..self.running.len() {
            let Some(runner) = self.runner_mut(self.running[index]) else { continue };
            let (computed, last_step) = (runner.computed, runner.last_step);
            if let Some(fork) = runner.states.as_mut().and_then(|states| states.take_fork(computed)) {
                self.release_pages_after(last_step, fork);
            }
        }
    }
}
