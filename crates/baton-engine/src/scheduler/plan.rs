//! Fills a step with rows.

use std::num::NonZeroUsize;

use baton_core::{Priority, SlotId, StepCost};

use super::snapshots::SavePoint;
use super::states::RowEnds;
use super::step_plan::{PlannedRow, StepPlan};
use super::{MOST_STEPS_PASSED_OVER, RunningSequence, Scheduler};
use crate::cost::tokens_within;
use crate::sequence::Work;
use crate::{Input, MAX_STATE_WRITES, Row, Step};

/// The most rows of raw logits that a step reads back, as each is a whole vocabulary.
const RAW_LOGITS_PER_STEP: usize = 16;

/// How much prefill a step takes.
pub(crate) struct PrefillBudget {
    pub(crate) cost: StepCost,
    pub(crate) step_seconds: f64,
    /// If this is not set, prefill takes what fits into the step's time.
    pub(crate) prefill_tokens: Option<NonZeroUsize>,
}

/// The order in which runners get rows, greatest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Urgency {
    /// Whether the runner has had no row for [`MOST_STEPS_PASSED_OVER`] steps.
    is_overdue: bool,
    class: Priority,
}

/// How far a runner's next row goes.
struct RowBounds {
    /// The first position whose logits or hidden state are wanted.
    first_result: usize,
    /// One past the last position that will count as computed.
    end: usize,
    /// Where the row should save its recurrent state.
    save_points: Vec<SavePoint>,
}

impl Scheduler {
    /// Replaces the contents of `step` and `plan` with the next step, which may have no rows. Denoising passes come
    /// first, then decodes, and prefill fills the rest.
    pub(crate) fn plan(&mut self, budget: &PrefillBudget, step: &mut Step, plan: &mut StepPlan) {
        step.clear();
        plan.reset(budget.cost);
        plan.restored
            .extend(self.runners().filter(|(_, runner)| runner.can_restore_logits()).map(|(slot, _)| slot));

        self.plan_passes(step, plan);
        self.plan_decodes(step, plan);
        if self.runners_with_prefill().next().is_some() {
            self.plan_prefill(budget, step, plan);
        }
        self.describe_inputs(plan, step);
        for (row, adapter_slot) in step.rows.iter().zip(&step.adapters) {
            if let &Some(slot) = adapter_slot {
                self.adapters.add_row(slot, row.inputs.len(), self.planned_steps + 1, &mut plan.adapter_work);
            }
        }
        self.planned_steps += u64::from(plan.has_pending_rows() || !plan.restored.is_empty());
    }

    /// Adds a row for each runner that has one token to compute, together with its drafts.
    fn plan_decodes(&mut self, step: &mut Step, plan: &mut StepPlan) {
        // Every runner is owed one output, and drafts share what is left.
        let mut spare_outputs = self.capacity.slots as usize - self.running.len();
        for index in 0..self.running.len() {
            let slot = self.running[index];
            let Some(runner) = &mut self.runners[slot.index()] else { continue };
            if runner.is_denoising() || runner.ready_tokens() != 1 {
                continue;
            }
            // Accepted drafts that a recurrent state takes in again need no output, so only they can overfill the step.
            let fed_again = runner.planned - runner.row_start();
            let room = (self.capacity.step_tokens as usize).saturating_sub(step.inputs.len() + fed_again);
            runner.drafts.truncate(spare_outputs.min(room.saturating_sub(1)));
            spare_outputs -= runner.drafts.len();
            let tokens = 1 + runner.drafts.len();
            if room > 0 {
                self.add_row(slot, tokens, step, plan);
            }
        }
    }

    fn runners_with_prefill(&self) -> impl Iterator<Item = (SlotId, &RunningSequence)> {
        self.runners().filter(|(_, runner)| runner.ready_tokens() > 1 && !runner.is_denoising())
    }

    /// Fills the rest of the step with chunks of prompts, the most urgent first.
    fn plan_prefill(&mut self, budget: &PrefillBudget, step: &mut Step, plan: &mut StepPlan) {
        let decodes = plan.shape;
        let cost = &budget.cost;
        let mut step_seconds = budget.step_seconds;
        if plan.has_pending_rows() {
            // The decodes have already waited for the image encoder's slice, so this step is shorter.
            step_seconds = (step_seconds - self.turns.slice_seconds).max(step_seconds / 2.0);
        } else if self.turns.class.is_some() && self.class_of_due_prefill(cost, step_seconds).is_none() {
            return;
        }
        let mut order: Vec<_> = self
            .runners_with_prefill()
            .map(|(slot, runner)| (self.urgency(runner), slot))
            // Images go before the prompts of lower classes.
            .filter(|&(urgency, _)| {
                self.turns.class.is_none_or(|class| urgency >= Urgency { is_overdue: false, class })
            })
            .collect();
        order.sort_by_key(|&(urgency, _)| std::cmp::Reverse(urgency));
        for (_, slot) in order {
            let Some(runner) = self.runner(slot) else { continue };
            let position = runner.planned;
            let ready = runner.ready_with_features();
            let least = runner.least_tokens();
            let added = (plan.shape.tokens - decodes.tokens) as usize;
            let tokens = match budget.prefill_tokens {
                Some(most) => most.get().saturating_sub(added),
                None => {
                    // Prefill keeps a share even when the decodes alone fill the step.
                    let limit = step_seconds.max(cost.seconds(&decodes) * 4.0 / 3.0);
                    tokens_within(cost, &plan.shape, position, ready, limit)
                }
            };
            // The first prompt always gets a row, even if a range that cannot be cut takes it past the budget.
            let tokens = if added == 0 { tokens.max(least) } else { tokens };
            let tokens = tokens.min(self.capacity.step_tokens as usize - step.inputs.len());
            if tokens >= least {
                self.add_row(slot, tokens.min(ready), step, plan);
            } else if tokens == 0 || added == 0 {
                return;
            }
        }
    }

    pub(super) fn urgency(&self, runner: &RunningSequence) -> Urgency {
        Urgency {
            is_overdue: self.planned_steps - runner.idle_since >= MOST_STEPS_PASSED_OVER,
            class: runner.sequence.priority,
        }
    }

    /// How many pages a row must leave available if it takes more than its next position needs: enough for every
    /// other runner to grow by one page in each group.
    pub(super) fn spare_pages(&self) -> usize {
        (self.running.len() - 1) * self.paging.kv_groups().len()
    }

    /// Allocates the pages for a row of `tokens` new tokens, and cuts the row where pages, the step's outputs or the
    /// writes of its state run out. `None` if nothing is left of it.
    fn fit_row(&mut self, slot: SlotId, tokens: usize, step: &Step, plan: &StepPlan) -> Option<RowBounds> {
        let spare_pages = self.spare_pages();
        let runner = self.runners[slot.index()].as_mut()?;
        let start = runner.planned;
        // Drafts and a window's long prompt may take more pages, but not those that others will need.
        runner.tables.grow(self.paging.pages_for(start + tokens), &mut self.pool, spare_pages);

        let first_result = runner.sequence.first_wanted().max(start);
        let free_outputs = self.capacity.slots as usize - step.outputs.len() - plan.restored.len();

        let most_results = match runner.sequence.work {
            Work::Embed(_) => tokens,
            _ if runner.sequence.wants_raw_logits() => {
                free_outputs.min(RAW_LOGITS_PER_STEP - plan.raw_outputs)
            }
            Work::Score { .. } | Work::Generate(_) | Work::Denoise(_) => free_outputs,
        };
        let most = (start + tokens).min(runner.tables.len() * self.paging.page_tokens());
        let most =
            runner.sequence.layout.bidirectional_across(most).map_or(most, |range| range.start.max(start));
        let mut end = most.min(first_result + most_results);
        let position = runner.row_start();
        let save_points = runner.states.as_ref().map_or_else(Vec::new, |states| {
            states.snapshots.save_points(position..end, &runner.sequence, &self.paging, &mut self.pool)
        });
        if let Some(last_write) = save_points.get(MAX_STATE_WRITES - 1).filter(|point| point.position > start)
        {
            end = last_write.position;
        }
        runner.drafts.truncate(end.saturating_sub(runner.sequence.text.len()));
        (end > position).then_some(RowBounds { first_result, end, save_points })
    }

    /// Adds a row of at most `tokens` new tokens to the step.
    fn add_row(&mut self, slot: SlotId, tokens: usize, step: &mut Step, plan: &mut StepPlan) {
        if self.runner(slot).is_some_and(|runner| matches!(runner.sequence.work, Work::Denoise(_))) {
            return self.add_block_row(slot, tokens, step, plan);
        }
        let Some(RowBounds { first_result, end, save_points }) = self.fit_row(slot, tokens, step, plan)
        else {
            return;
        };
        let spare_pages = self.spare_pages();
        let Some(runner) = &mut self.runners[slot.index()] else { return };
        let position = runner.row_start();
        let known = runner.sequence.text.len();

        // A row never ends inside a bidirectional range. If its outputs or state writes run out there, it computes
        // the whole range, and the next row computes the part after `end` again.
        let row_end = runner.sequence.layout.bidirectional_across(end).map_or(end, |range| range.end);
        let first_input = step.inputs.len();
        let tokens = runner.sequence.text.tokens[position..row_end.min(known)].iter().chain(&runner.drafts);
        step.inputs.extend(tokens.map(|&token| Input::Token(token)));
        // With step-ahead, the newest token is not known yet, and the device reads it from the slot.
        if runner.planned == known && end > known {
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
            // A snapshot is held for two steps, and in each of them every other runner may need to grow.
            states.provide(
                save_points,
                ends,
                &self.paging,
                &mut self.pool,
                2 * spare_pages + self.awaited_pages,
            );
            last_read = states.add_row(ends, &mut self.pool, step);
        }

        let first_output = step.outputs.len();
        let first_hidden = step.hidden.len();
        let input_of = |result: usize| (first_input + result - position) as u32;
        match &runner.sequence.work {
            Work::Embed(pooled) => step.hidden.extend((first_result..end.min(pooled.left.end)).map(input_of)),
            _ => step.outputs.extend((first_result..end).map(input_of)),
        }
        plan.rows.push(PlannedRow {
            slot,
            end,
            outputs: first_output as u32..step.outputs.len() as u32,
            hidden: first_hidden..step.hidden.len(),
            picks: 0..0,
        });
        plan.cost.add_row(&mut plan.shape, position, row_end - position, step.outputs.len() - first_output);
        if runner.sequence.wants_raw_logits() {
            plan.raw_outputs += step.outputs.len() - first_output;
        }
        plan.blocks_next |= !runner.drafts.is_empty();
        plan.drafts += runner.drafts.len() as u64;
        runner.queue(end, self.planned_steps + 1);
        self.release_pages_after(self.planned_steps + 1, last_read.into_iter().flatten());
    }
}
