//! A prompt's *tail* is its partial last page, which the prefix cache cannot share. One choice of a job, the
//! *leader*, computes the tail, and the other choices copy it.
//!
//! With a recurrent model, the leader also saves its state at the end of the tail. The first rows of the other
//! choices read that *fork*.

use baton_core::SlotId;

use super::{Pause, RunnerId, RunningSequence, Scheduler};
use crate::sequence::Sequence;

impl Scheduler {
    /// Finds the leader for a sequence whose hit of `hit` pages leaves only the tail to compute.
    pub(super) fn follow_leader(&mut self, sequence: &Sequence, hit: usize) -> Option<RunnerId> {
        let end = sequence.tail_end().filter(|end| end / self.paging.page_tokens() == hit)?;
        let leads = |runner: &RunningSequence| {
            runner.sequence.job == sequence.job && matches!(runner.pause, None | Some(Pause::Mask))
        };
        let (slot, runner) = self.runners().find(|(_, runner)| leads(runner) && runner.tables.holds(hit))?;
        let leader = RunnerId { slot, id: runner.sequence.id };
        if let Some(states) = &mut self.runner_mut(slot)?.states {
            states.snapshots.want_fork(end);
        }
        Some(leader)
    }

    /// Copies the tail for each choice whose leader's prompt has been queued. A choice whose leader is gone computes
    /// the tail itself.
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

    fn copy_prompt_tail(&mut self, leader: RunnerId, slot: SlotId) {
        let Ok([source, Some(runner)]) = self.runners.get_disjoint_mut([leader.slot.index(), slot.index()])
        else {
            return;
        };
        let source = source.as_ref();
        let common = runner.sequence.common_tokens;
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

    /// Releases the forks that have been computed. A fork serves only the choices that have started by then, and
    /// later choices go on from the prompt's last snapshot.
    fn release_forks(&mut self) {
        for index in 0..self.running.len() {
            let Some(runner) = self.runner_mut(self.running[index]) else { continue };
            let computed = runner.computed;
            let last_step = runner.last_step;
            if let Some(fork) = runner.states.as_mut().and_then(|states| states.take_fork(computed)) {
                self.release_pages_after(last_step, fork);
            }
        }
    }
}
