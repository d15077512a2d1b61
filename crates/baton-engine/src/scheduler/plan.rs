//! Fills a step with rows.

use std::num::NonZeroUsize;
use std::ops::Range;

use baton_core::{Priority, SlotId, StepCost, StepShape};

use super::states::RowEnds;
use super::{Runner, Scheduler};
use crate::cost::{AdapterWork, tokens_within};
use crate::sequence::Work;
use crate::{Input, MAX_STATE_WRITES, Row, Step};

/// A prompt that higher classes have kept out of this many steps goes first in the next.
pub(super) const PATIENCE: u64 = 64;
/// The most rows of raw logits that a step reads back, as each is a whole vocabulary.
const RAW_LOGITS_PER_STEP: usize = 16;

/// How much prefill a step takes.
pub(crate) struct Budget {
    pub(crate) cost: StepCost,
    pub(crate) step_seconds: f64,
    /// If this is not set, prefill takes what fits into the step's time.
    pub(crate) prefill_tokens: Option<NonZeroUsize>,
}

/// A step on the device, and what is needed to make sense of its results.
#[derive(Default)]
pub(crate) struct Flight {
    pub(super) rows: Vec<PlannedRow>,
    pub(crate) shape: StepShape,
    pub(crate) adapter_work: AdapterWork,
    /// The cost by which it was planned, whose windows say how much a row adds to `shape`.
    pub(super) cost: StepCost,
    /// Whether the next step's shape depends on this one's results.
    pub(crate) blocks_next: bool,
    pub(crate) drafts: u64,
    pub(crate) accepted_drafts: u64,
    raw_outputs: usize,
    /// The runners whose kept logits it draws from. They take the outputs after the step's own.
    pub(super) restored: Vec<SlotId>,
    /// Raw logits to report, by the index of their pick.
    pub(super) logits: Vec<(usize, Vec<f32>)>,
}

pub(super) struct PlannedRow {
    pub(super) slot: SlotId,
    /// One past the last position that counts as computed. The row itself goes on to the end of a span that this cuts.
    pub(super) end: usize,
    /// Its part of [`Step::outputs`] that has not been picked yet.
    pub(super) outputs: Range<u32>,
    /// Its part of [`Step::hidden`].
    pub(super) hidden: Range<usize>,
    /// Its part of the newest picks.
    pub(super) picks: Range<usize>,
}

impl Flight {
    /// Whether any row has results yet to come.
    pub(crate) fn is_open(&self) -> bool {
        !self.rows.is_empty()
    }
}

impl Scheduler {
    /// Replaces the contents of `step` and `flight` with the next step. Either may have no rows.
    pub(crate) fn plan(&mut self, budget: &Budget, step: &mut Step, flight: &mut Flight) {
        step.clear();
        flight.rows.clear();
        flight.logits.clear();
        flight.raw_outputs = 0;
        flight.adapter_work = AdapterWork::default();
        flight.cost = budget.cost;
        (flight.shape, flight.blocks_next, flight.drafts, flight.accepted_drafts) = Default::default();
        flight.restored.clear();
        flight
            .restored
            .extend(self.runners().filter(|(_, runner)| runner.can_restore_logits()).map(|(slot, _)| slot));

        self.plan_passes(step, flight);
        let mut prefilling = false;
        // Every runner is owed one output, and drafts share what is left.
        let mut spare_outputs = self.capacity.slots as usize - self.running.len();
        for index in 0..self.running.len() {
            let slot = self.running[index];
            let Some(runner) = &mut self.runners[slot.index()] else { continue };
            if runner.is_denoising() {
                continue;
            }
            prefilling |= runner.ready() > 1;
            if runner.ready() == 1 {
                // Tokens that are fed again take no output, so only they can overfill the step.
                let fed_again = runner.planned - runner.row_start();
                let room = (self.capacity.step_tokens as usize).saturating_sub(step.inputs.len() + fed_again);
                runner.drafts.truncate(spare_outputs.min(room.saturating_sub(1)));
                spare_outputs -= runner.drafts.len();
                let tokens = 1 + runner.drafts.len();
                if room > 0 {
                    self.add_row(slot, tokens, step, flight);
                }
            }
        }
        if prefilling {
            self.plan_prefill(budget, step, flight);
        }
        self.describe_inputs(flight, step);
        for (row, adapter_slot) in step.rows.iter().zip(&step.adapters) {
            if let &Some(slot) = adapter_slot {
                self.adapters.add_row(
                    slot,
                    row.inputs.len(),
                    self.planned_steps + 1,
                    &mut flight.adapter_work,
                );
            }
        }
        self.planned_steps += u64::from(flight.is_open() || !flight.restored.is_empty());
    }

    fn plan_prefill(&mut self, budget: &Budget, step: &mut Step, flight: &mut Flight) {
        let (decodes, cost) = (flight.shape, &budget.cost);
        let mut step_seconds = budget.step_seconds;
        if flight.is_open() {
            // Streams have waited for the encoder's slice too.
            step_seconds = (step_seconds - self.turns.slice_seconds).max(step_seconds / 2.0);
        } else if self.turns.class.is_some() && self.class_of_due_prefill(cost, step_seconds).is_none() {
            return;
        }
        let mut order: Vec<_> = self
            .runners()
            .filter(|(_, runner)| runner.ready() > 1 && !runner.is_denoising())
            .map(|(slot, runner)| (self.urgency(runner), slot))
            // Images go before the prompts of lower classes.
            .filter(|&(urgency, _)| self.turns.class.is_none_or(|class| urgency >= (false, class)))
            .collect();
        order.sort_by_key(|&(urgency, _)| std::cmp::Reverse(urgency));
        for (_, slot) in order {
            let Some(runner) = self.runner(slot) else { continue };
            let (position, ready, least) =
                (runner.planned, runner.ready_with_features(), runner.least_tokens());
            let added = (flight.shape.tokens - decodes.tokens) as usize;
            let tokens = match budget.prefill_tokens {
                Some(most) => most.get().saturating_sub(added),
                None => {
                    // Prefill keeps a share even when the decodes alone fill the step.
                    let limit = step_seconds.max(cost.seconds(&decodes) * 4.0 / 3.0);
                    tokens_within(cost, &flight.shape, position, ready, limit)
                }
            };
            // The first prompt always gets a row, even one that a span takes past the budget.
            let tokens = if added == 0 { tokens.max(least) } else { tokens };
            let tokens = tokens.min(self.capacity.step_tokens as usize - step.inputs.len());
            if tokens >= least {
                self.add_row(slot, tokens.min(ready), step, flight);
            } else if tokens == 0 || added == 0 {
                return;
            }
        }
    }

    pub(super) fn urgency(&self, runner: &Runner) -> (bool, Priority) {
        (self.planned_steps - runner.idle_since >= PATIENCE, runner.sequence.priority)
    }

    /// The pages that a row leaves when it takes more than its next position needs: an entry for each other runner.
    pub(super) fn spare_pages(&self) -> usize {
        (self.running.len() - 1) * self.paging.kv_groups().len()
    }

    /// Adds a row of at most `tokens` new tokens, or fewer if pages, rows of logits or writes of its state run out.
    fn add_row(&mut self, slot: SlotId, tokens: usize, step: &mut Step, flight: &mut Flight) {
        let spare_pages = self.spare_pages();
        let Some(runner) = &mut self.runners[slot.index()] else { return };
        if let Work::Denoise(_) = runner.sequence.work {
            return self.add_block_row(slot, tokens, step, flight);
        }
        let (start, known) = (runner.planned, runner.sequence.text.len());
        // Drafts and a window's long prompt may take more pages, but not those that others will need.
        runner.tables.grow(self.paging.pages_for(start + tokens), &mut self.pool, spare_pages);
        let wanted = runner.sequence.first_wanted().max(start);
        let free_outputs = self.capacity.slots as usize - step.outputs.len() - flight.restored.len();
        let is_raw = matches!(runner.sequence.work, Work::Score { scoring, .. } if scoring.raw_logits);
        let most_wanted = match runner.sequence.work {
            Work::Embed(_) => tokens,
            _ if is_raw => free_outputs.min(RAW_LOGITS_PER_STEP - flight.raw_outputs),
            Work::Score { .. } | Work::Generate(_) | Work::Denoise(_) => free_outputs,
        };
        let most = (start + tokens).min(runner.tables.len() * self.paging.page_tokens());
        let most = runner.sequence.layout.span_across(most).map_or(most, |span| span.start.max(start));
        let mut end = most.min(wanted + most_wanted);
        let position = runner.row_start();
        let stops = runner.states.as_ref().map_or_else(Vec::new, |states| {
            states.snapshots.stops(position..end, &runner.sequence, &self.paging, &mut self.pool)
        });
        if let Some(last_write) = stops.get(MAX_STATE_WRITES - 1).filter(|stop| stop.position > start) {
            end = last_write.position;
        }
        runner.drafts.truncate(end.saturating_sub(known));
        if end <= position {
            return;
        }

        // If its outputs or its writes run out inside a span, the next row computes the rest of that again.
        let row_end = runner.sequence.layout.span_across(end).map_or(end, |span| span.end);
        let first_input = step.inputs.len();
        let tokens = runner.sequence.text.tokens[position..row_end.min(known)].iter().chain(&runner.drafts);
        step.inputs.extend(tokens.map(|&token| Input::Token(token)));
        if start == known && end > known {
            step.inputs.push(Input::Slot(slot));
        }
        let pages = runner.tables.write(self.paging.pages_for(row_end), step);
        step.rows.push(Row {
            position: position as u32,
            inputs: first_input as u32..step.inputs.len() as u32,
            pages,
            block: 1,
        });
        step.set_adapter(runner.adapter_slot);
        let mut last_read = None;
        if let Some(states) = &mut runner.states {
            let ends = RowEnds { sure: end - runner.drafts.len(), last: end };
            // A snapshot is held for two steps, in each of which every runner may need an entry.
            states.provide(stops, ends, &self.paging, &mut self.pool, 2 * spare_pages + self.awaited_pages);
            last_read = states.add_row(ends, &mut self.pool, step);
        }

        let (first_output, first_hidden) = (step.outputs.len(), step.hidden.len());
        let input_of = |result: usize| (first_input + result - position) as u32;
        match &runner.sequence.work {
            Work::Embed(pooled) => step.hidden.extend((wanted..end.min(pooled.left.end)).map(input_of)),
            _ => step.outputs.extend((wanted..end).map(input_of)),
        }
        flight.rows.push(PlannedRow {
            slot,
            end,
            outputs: first_output as u32..step.outputs.len() as u32,
            hidden: first_hidden..step.hidden.len(),
            picks: 0..0,
        });
        flight.cost.add_row(
            &mut flight.shape,
            position,
            row_end - position,
            step.outputs.len() - first_output,
        );
        flight.raw_outputs += if is_raw { step.outputs.len() - first_output } else { 0 };
        flight.blocks_next |= !runner.drafts.is_empty();
        flight.drafts += runner.drafts.len() as u64;
        runner.queue(end, self.planned_steps + 1);
        self.release_pages_after(self.planned_steps + 1, last_read.into_iter().flatten());
    }
}
