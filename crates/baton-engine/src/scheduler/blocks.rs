//! The rows of block diffusion: whole blocks of known tokens, then perhaps the unfinished block.
//!
//! A denoising pass writes keys and values that the next one replaces, so it never counts as computed.
//! A finished block is thus computed once more, in the row of the next block's first pass.

use std::cmp::Reverse;

use baton_core::{Drawn, Report, Result, SlotId};

use super::commit::{Outcome, no_token};
use super::plan::PlannedRow;
use super::{Flight, Runner, Scheduler};
use crate::sequence::Work;
use crate::{Input, Row, Step};

impl Runner {
    /// Whether all that is left to compute is a denoising pass, and perhaps the block before it.
    pub(super) fn is_denoising(&self) -> bool {
        let Work::Denoise(choice) = &self.sequence.work else { return false };
        self.pause.is_none() && self.ready() <= 2 * choice.block_length
    }

    pub(super) fn take_pass(
        &mut self,
        row: &PlannedRow,
        drawn: &mut [Option<Drawn>],
        report: &mut impl FnMut(Report),
    ) -> Result<Outcome> {
        let (Work::Denoise(choice), [_, ..]) = (&mut self.sequence.work, &drawn) else {
            self.computed = row.end;
            return Ok(Outcome::Continues);
        };
        self.computed = choice.block().start;
        self.planned = self.computed;
        let draws = drawn.iter_mut().map(|drawn| drawn.take().ok_or_else(no_token)).collect::<Result<_>>()?;
        let ending = choice.take_pass(draws, &mut self.sequence.text, report)?;
        Ok(if ending.is_some() { Outcome::Ends } else { Outcome::Continues })
    }
}

impl Scheduler {
    /// A pass takes several outputs, so not all may fit. Within a class, the longest idle go first.
    pub(super) fn plan_passes(&mut self, step: &mut Step, flight: &mut Flight) {
        let denoising = self.runners().filter(|(_, runner)| runner.is_denoising());
        let mut order: Vec<_> = denoising
            .map(|(slot, runner)| (Reverse(self.urgency(runner)), runner.idle_since, slot, runner.ready()))
            .collect();
        order.sort_unstable();
        // Prefill keeps a share even when the passes alone could fill the step.
        let step_tokens = self.capacity.step_tokens as usize;
        let share = if order.len() < self.running.len() { step_tokens * 3 / 4 } else { step_tokens };
        for (.., slot, tokens) in order {
            if step.inputs.len() < share {
                self.add_block_row(slot, tokens, step, flight);
            }
        }
    }

    /// Adds a row of `tokens` tokens, rounded up to whole blocks, or fewer if pages or room run out.
    pub(super) fn add_block_row(
        &mut self,
        slot: SlotId,
        tokens: usize,
        step: &mut Step,
        flight: &mut Flight,
    ) {
        let spare_pages = self.spare_pages();
        let Some(runner) = &mut self.runners[slot.index()] else { return };
        let Work::Denoise(choice) = &runner.sequence.work else { return };
        let (start, block, length) = (runner.planned, choice.block(), choice.block_length);
        let room = self.capacity.step_tokens as usize - step.inputs.len();
        let has_outputs = step.outputs.len() + choice.sampled().len() + flight.restored.len()
            <= self.capacity.slots as usize;
        if !has_outputs && runner.is_denoising() {
            // A row for its finished block alone would cost it its place in line.
            return;
        }
        let end = start + tokens.next_multiple_of(length).min(room / length * length);
        let end = end.min(if has_outputs { block.end } else { block.start });
        runner.tables.grow(self.paging.pages_for(end), &mut self.pool, spare_pages);
        let end = end.min(runner.tables.len() * self.paging.page_tokens());
        if end <= start {
            return;
        }

        let (first_input, first_output) = (step.inputs.len(), step.outputs.len());
        let inputs = runner.sequence.text.tokens[start..].iter().copied().chain(choice.inputs());
        step.inputs.extend(inputs.take(end - start).map(Input::Token));
        let pages = runner.tables.write(self.paging.pages_for(end), step);
        step.rows.push(Row {
            position: start as u32,
            inputs: first_input as u32..step.inputs.len() as u32,
            pages,
            block: length as u32,
        });
        step.set_adapter(runner.adapter_slot);
        if end == block.end {
            step.outputs
                .extend(choice.sampled().iter().map(|position| (first_input + position - start) as u32));
            flight.blocks_next = true;
        }
        let outputs = first_output as u32..step.outputs.len() as u32;
        flight.cost.add_row(&mut flight.shape, start, end - start, outputs.len());
        flight.rows.push(PlannedRow {
            slot,
            end,
            outputs,
            hidden: step.hidden.len()..step.hidden.len(),
            picks: 0..0,
        });
        runner.queue(end, self.planned_steps + 1);
    }
}
