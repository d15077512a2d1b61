//! The end of a prompt that fills no whole page. One choice computes it, and the others copy its pages.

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
    /// Whom a sequence should copy from, if it starts after `hit` whole pages and lacks only the partial one.
    pub(super) fn leader(&self, sequence: &Sequence, hit: usize) -> Option<Leader> {
        let page_tokens = self.paging.page_tokens();
        if sequence.common_tokens / page_tokens != hit || sequence.common_tokens.is_multiple_of(page_tokens) {
            return None;
        }
        let leads = |runner: &Runner| {
            runner.sequence.job == sequence.job && matches!(runner.pause, None | Some(Pause::Mask))
        };
        let (slot, runner) = self.runners().find(|(_, runner)| leads(runner) && runner.tables.holds(hit))?;
        Some(Leader { slot, id: runner.sequence.id })
    }

    /// Lets every choice go on whose leader's prompt is on its way to the device, or whose leader is gone.
    pub(crate) fn copy_prompt_tails(&mut self) {
        for slot in &self.running {
            let Some(runner) = self.runner(*slot) else { continue };
            let Some(Pause::PromptTail(leader)) = runner.pause else { continue };
            let common = runner.sequence.common_tokens;
            let leader = self.runner(leader.slot).filter(|runner| runner.sequence.id == leader.id);
            if leader.is_some_and(|leader| leader.planned < common) {
                continue;
            }
            let index = common / self.paging.page_tokens();
            let copies = leader.and_then(|leader| leader.tables.copies_to(&runner.tables, index));
            let Some(runner) = &mut self.runners[slot.index()] else { continue };
            runner.pause = None;
            if let Some(copies) = copies {
                self.transfers.extend(copies);
                runner.planned = common;
            }
        }
    }
}
