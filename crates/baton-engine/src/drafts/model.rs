//! Drafts from a smaller model with the same tokenizer, which has an executor and a page pool of its own.
//!
//! The draft model computes a sequence only once drafting for it would save time, so a busy worker pays nothing. It
//! has no adapters, so sequences that use one may accept fewer of its drafts.

use baton_core::{NoiseKey, Paging, SlotId, StepShape, TokenId};

use super::costs::{DraftCosts, RowEstimate};
use super::sequence::DraftSequence;
use crate::cost::{AdapterWork, CostModel, tokens_within};
use crate::page_pool::PagePool;
use crate::picks::Picks;
use crate::scheduler::{RunningSequence, Scheduler};
use crate::sequence::Work;
use crate::warm_up::{paging_of, warm_up};
use crate::{DeviceError, Executor, Input, Readback, Row, Step};

/// What a draft model can take.
#[derive(Clone, Copy, Debug)]
pub struct DraftLimits {
    /// The token ids below this exist in both models.
    pub vocab: u32,
    /// The draft model's context length.
    pub context: usize,
}

/// A sequence that is still being drafted for in this step.
struct DraftingRow {
    slot: SlotId,
    estimate: RowEstimate,
}

pub(crate) struct DraftModel<E> {
    executor: E,
    limits: DraftLimits,
    paging: Paging,
    pool: PagePool,
    cost_model: CostModel,
    /// What the draft model keeps of each running sequence, by the sequence's slot.
    sequences: Vec<Option<DraftSequence>>,
    step: Step,
    picks: Picks,
    readback: Readback,
}

impl<E: Executor> DraftModel<E> {
    pub(crate) fn new(mut executor: E, limits: DraftLimits, slots: usize) -> Result<Self, DeviceError> {
        let pages = executor.capacity().pages;
        let paging = paging_of(&executor)?;
        Ok(Self {
            cost_model: warm_up(&mut executor, &paging)?,
            executor,
            limits: DraftLimits { context: limits.context.min(paging.longest_sequence(pages)), ..limits },
            pool: PagePool::new(pages as usize, &paging),
            paging,
            sequences: (0..slots).map(|_| None).collect(),
            step: Step::default(),
            picks: Picks::default(),
            readback: Readback::default(),
        })
    }

    pub(super) fn would_pay(&mut self, scheduler: &Scheduler, costs: &DraftCosts) -> bool {
        !self.worthwhile(scheduler, costs).is_empty()
    }

    /// The sequences for which a first draft should save time. Empty unless together they save more than a pass of
    /// the draft model costs.
    fn worthwhile(&mut self, scheduler: &Scheduler, costs: &DraftCosts) -> Vec<DraftingRow> {
        for (slot, place) in (0..).map(SlotId).zip(&mut self.sequences) {
            let owner = scheduler.runner(slot).map(|runner| runner.sequence.id);
            if let Some(stale) = place.take_if(|drafted| Some(drafted.id) != owner) {
                stale.release(&mut self.pool);
            }
        }
        let own_cost = self.cost_model.cost();
        let mut rows = Vec::new();
        let mut total = 0.0;
        for (slot, runner) in scheduler.runners().filter(|(_, runner)| runner.ready_tokens() == 1) {
            let Work::Generate(choice) = &runner.sequence.work else { continue };
            let drafted = self.sequences[slot.index()]
                .get_or_insert_with(|| DraftSequence::new(runner.sequence.id, &self.paging));
            drafted.recover_acceptance();
            let position = runner.planned + 1;
            let estimate = RowEstimate::new(costs);
            let gain = estimate.saving_of_next_draft(costs, position, drafted.acceptance)
                - own_cost.prefill_seconds(position, 1)
                - own_cost.per_output;
            let tokens_left = choice.max_length.min(self.limits.context).saturating_sub(position + 1);
            let behind = position.saturating_sub(drafted.computed + 1);
            // The draft model must first compute the tokens that it has not seen.
            let repays = gain * tokens_left as f64 > own_cost.prefill_seconds(drafted.computed, behind);
            let beats_other_drafts = runner.drafts.is_empty() || gain > choice.lookups.gain;
            let fits =
                self.paging.most_pages(position) <= drafted.held_count(&self.paging) + self.pool.available();
            if gain > 0.0 && repays && fits && beats_other_drafts && !choice.rules.needs_logits() {
                rows.push(DraftingRow { slot, estimate });
                total += gain;
            }
        }
        let pays = total > own_cost.weights_seconds(rows.len() as f64) + costs.least_total_saving();
        rows.truncate(if pays { self.executor.capacity().slots as usize } else { 0 });
        rows
    }

    /// Runs the draft model a token at a time, for as long as its guesses should save time.
    pub(super) fn propose(
        &mut self,
        scheduler: &mut Scheduler,
        mut costs: DraftCosts,
    ) -> Result<(), DeviceError> {
        let mut rows = self.worthwhile(scheduler, &costs);
        rows.retain(|row| self.begin(row.slot, scheduler));
        while !rows.is_empty() {
            let seconds = self.pass(&mut rows, scheduler, costs.step)? / rows.len().max(1) as f64;
            let own_cost = self.cost_model.cost();
            let mut drawn = self.readback.drawn.iter();
            let mut total = 0.0;
            rows.retain_mut(|DraftingRow { slot, estimate }| {
                let Some(Some(drawn)) = drawn.next() else { return false };
                let Some(runner) = scheduler.runner_mut(*slot) else { return false };
                let Some(drafted) = &mut self.sequences[slot.index()] else { return false };
                let acceptance = drafted.guess(drawn.token, drawn.certainty.unwrap_or_default().confidence);
                estimate.spend(seconds);
                if !estimate.try_add_draft(&mut costs, drafted.computed, acceptance) {
                    return false;
                }
                runner.drafts.push(drawn.token);
                // A grammar's mask is known for the first token only.
                drafted.draw.edits.allowed.clear();
                let next = drafted.computed + 1;
                let gain = estimate.saving_of_next_draft(&costs, next, drafted.acceptance)
                    - own_cost.prefill_seconds(next, 1)
                    - own_cost.per_output;
                let goes_on = gain > 0.0 && next + 1 < max_length(runner).min(self.limits.context);
                total += if goes_on { gain } else { 0.0 };
                goes_on
            });
            if total <= own_cost.weights_seconds(rows.len() as f64) {
                break;
            }
        }
        self.pool.events.clear();
        Ok(())
    }

    /// Prepares to draft for a sequence, and says whether that is possible now. It copies the sequence's own draw, so
    /// that both models sample with the same settings and noise.
    fn begin(&mut self, slot: SlotId, scheduler: &mut Scheduler) -> bool {
        let Some(runner) = scheduler.runner_mut(slot) else { return false };
        let Some(drafted) = &mut self.sequences[slot.index()] else { return false };
        if !drafted.catch_up(&runner.sequence, &self.paging, &mut self.pool) {
            return false;
        }
        runner.drafts.clear();
        let Work::Generate(choice) = &mut runner.sequence.work else { return false };
        let draw = &mut drafted.draw;
        let vocab = self.limits.vocab;
        draw.reset();
        let prepared = choice.rules.is_ready() && choice.rules.prepare(draw, None).is_ok();
        draw.edits.sparse.retain(|edit| edit.token.0 < vocab);
        draw.edits.allowed.truncate(vocab.div_ceil(32) as usize);
        draw.edits.first_masked =
            Some(draw.edits.first_masked.map_or(TokenId(vocab), |id| id.min(TokenId(vocab))));
        draw.logprobs = None;
        draw.processed_logprobs = false;
        draw.certainty = true;
        prepared
    }

    /// Runs one step of the draft model, and returns its time in seconds.
    ///
    /// Each row computes the tokens that the draft model has not seen, within about `catch_up_seconds` for all rows
    /// together. Only the rows that reach the end of their sequence stay in `rows`, and each has its draft in the
    /// readback.
    fn pass(
        &mut self,
        rows: &mut Vec<DraftingRow>,
        scheduler: &Scheduler,
        catch_up_seconds: f64,
    ) -> Result<f64, DeviceError> {
        let own_cost = self.cost_model.cost();
        let mut shape = StepShape::default();
        let step = &mut self.step;
        let step_tokens = self.executor.capacity().step_tokens as usize;
        step.clear();
        self.picks.clear();
        rows.retain(|&DraftingRow { slot, .. }| {
            let Some(runner) = scheduler.runner(slot) else { return false };
            let Some(drafted) = &mut self.sequences[slot.index()] else { return false };
            let Work::Generate(choice) = &runner.sequence.work else { return false };
            let tokens = &runner.sequence.text.tokens;
            let start = drafted.computed;
            let length = tokens.len() + runner.drafts.len();
            // If all its drafts were right, the draft model is two tokens behind: the last draft, and the token drawn
            // after it. So a row gets at least two, whatever the time limit.
            let count =
                tokens_within(&own_cost, &shape, start, length - start, own_cost.per_step + catch_up_seconds)
                    .max(2)
                    .min(step_tokens - step.inputs.len());
            let wanted = length.min(start + count);
            drafted.tables.grow(self.paging.pages_for(wanted), &mut self.pool, 0);
            let end = wanted.min(drafted.tables.len() * self.paging.page_tokens());
            if end == start {
                return false;
            }
            let first_input = step.inputs.len() as u32;
            let known =
                |&token: &TokenId| Input::Token(if token.0 < self.limits.vocab { token } else { TokenId(0) });
            step.inputs.extend(tokens.iter().chain(&runner.drafts).skip(start).take(end - start).map(known));
            let inputs = first_input..step.inputs.len() as u32;
            let pages = drafted.tables.write(self.paging.pages_for(end), step);
            step.rows.push(Row { position: start as u32, inputs, pages, block: 1 });
            if let Some(states) = &mut drafted.states {
                states.add_row(start..end, end > tokens.len(), step);
            }
            own_cost.add_row(&mut shape, start, end - start, usize::from(end == length));
            drafted.computed = end;
            if end == length {
                let draw = self.picks.add(step.outputs.len() as u32, None);
                draw.copy_from(&drafted.draw);
                draw.noise = NoiseKey::new(choice.seed, choice.index, length as u32);
                step.outputs.push(step.inputs.len() as u32 - 1);
            }
            end == length
        });
        if step.rows.is_empty() {
            return Ok(0.0);
        }
        self.executor.forward(step)?;
        self.executor.sample(self.picks.as_slice())?;
        self.executor.wait(&mut self.readback)?;
        self.cost_model.observe(&shape, AdapterWork::default(), self.readback.busy.as_secs_f64());
        Ok(self.readback.busy.as_secs_f64())
    }
}

impl<E> Drop for DraftModel<E> {
    fn drop(&mut self) {
        for drafted in self.sequences.drain(..).flatten() {
            drafted.release(&mut self.pool);
        }
    }
}

fn max_length(runner: &RunningSequence) -> usize {
    if let Work::Generate(choice) = &runner.sequence.work { choice.max_length } else { 0 }
}
