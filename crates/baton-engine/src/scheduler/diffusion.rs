//! The rows of block diffusion: whole blocks of known tokens, then perhaps the unfinished block.
//!
//! The keys and values that a denoising pass writes are replaced by the next pass, so they never count as computed. A
//! finished block is therefore computed once more, in the same row as the next block's first pass.

use std::cmp::Reverse;

use baton_core::{Drawn, Report, Result, SlotId};

use super::commit::{Outcome, no_token};
use super::step_plan::PlannedRow;
use super::{RunningSequence, Scheduler, StepPlan};
use crate::sequence::Work;
use crate::{Input, Row, Step};

impl RunningSequence {
    /// Whether all that is left to compute is a denoising pass, and perhaps the block before it.
    pub(super) fn is_denoising(&self) -> bool {
        let Work::Denoise(choice) = &self.sequence.work else { return false };
        self.pause.is_none() && self.ready_tokens() <= 2 * choice.block_length
    }

    /// Takes in the draws of a denoising pass.
    pub(super) fn take_pass(
        &mut self,
        row: &PlannedRow,
        drawn: &mut [Option<Drawn>],
        report: &mut impl FnMut(Report),
    ) -> Result<Outcome> {
        let choice = match &mut self.sequence.work {
            Work::Denoise(choice) if !drawn.is_empty() => choice,
            // A row of prefill draws nothing.
            _ => {
                self.computed = row.end;
                return Ok(Outcome::Continues);
            }
        };
        self.computed = choice.block().start;
        self.planned = self.computed;
        let draws = drawn.iter_mut().map(|drawn| drawn.take().ok_or_else(no_token)).collect::<Result<_>>()?;
        let ending = choice.take_pass(draws, &mut self.sequence.text, report)?;
        Ok(if ending.is_some() { Outcome::Ends } else { Outcome::Continues })
    }
}

impl Scheduler {
    /// Adds the rows of the runners that are denoising. A pass takes several outputs, so not all may fit. Within a
    /// class, the runners that have waited longest go first.
    pub(super) fn plan_passes(&mut self, step: &mut Step, plan: &mut StepPlan) {
        let denoising = self.runners().filter(|(_, runner)| runner.is_denoising());
        let mut order: Vec<_> = denoising
            .map(|(slot, runner)| {
                (Reverse(self.urgency(runner)), runner.idle_since, slot, runner.ready_tokens())
            })
            .collect();
        order.sort_unstable();
        // Prefill keeps a share even when the passes alone could fill the step.
        let step_tokens = self.capacity.step_tokens as usize;
        let share = if order.len() < self.running.len() { step_tokens * 3 / 4 } else { step_tokens };
        for (.., slot, tokens) in order {
            if step.inputs.len() < share {
                self.add_block_row(slot, tokens, step, plan);
            }
        }
    }

    /// Adds a row of `tokens` tokens, rounded up to whole blocks, or fewer if pages or room run out.
    pub(super) fn add_block_row(
        &mut self,
        slot: SlotId,
        tokens: usize,
        step: &mut Step,
        plan: &mut StepPlan,
    ) {
        let spare_pages = self.spare_pages();
        let Some(runner) = &mut self.runners[slot.index()] else { return };
        let Work::Denoise(choice) = &runner.sequence.work else { return };
        let start = runner.planned;
        let block = choice.block();
        let block_length = choice.block_length;
        let room = self.capacity.step_tokens as usize - step.inputs.len();
        let has_outputs =
            step.outputs.len() + choice.sampled().len() + plan.restored.len() <= self.capacity.slots as usize;
        if !has_outputs && runner.is_denoising() {
            // A row for the finished block alone would reset `idle_since`, and so send the runner to the back of the
            // line.
            return;
        }
        let end = start + tokens.next_multiple_of(block_length).min(room / block_length * block_length);
        let end = end.min(if has_outputs { block.end } else { block.start });
        runner.tables.grow(self.paging.pages_for(end), &mut self.pool, spare_pages);
        let end = end.min(runner.tables.len() * self.paging.page_tokens());
        if end <= start {
            return;
        }

        let first_input = step.inputs.len();
        let first_output = step.outputs.len();
        let inputs = runner.sequence.text.tokens[start..].iter().copied().chain(choice.inputs());
        step.inputs.extend(inputs.take(end - start).map(Input::Token));
        let pages = runner.tables.write(self.paging.pages_for(end), step);
        step.rows.push(Row {
            position: start as u32,
            inputs: first_input as u32..step.inputs.len() as u32,
            pages,
            block: block_length as u32,
        });
        step.set_adapter(runner.adapter_slot);
        if end == block.end {
            step.outputs
                .extend(choice.sampled().iter().map(|position| (first_input + position - start) as u32));
            plan.blocks_next = true;
        }
        let outputs = first_output as u32..step.outputs.len() as u32;
        plan.cost.add_row(&mut plan.shape, start, end - start, outputs.len());
        plan.rows.push(PlannedRow {
            slot,
            end,
            outputs,
            hidden: step.hidden.len()..step.hidden.len(),
            picks: 0..0,
        });
        runner.queue(end, self.planned_steps + 1);
    }
}
