//! Guesses from a smaller model with the same tokenizer, which has an executor and a pool of its own.
//!
//! It computes a sequence only once that is worth drafting for, so a busy worker pays nothing for it. It has no
//! adapters, so the sequences that have one may accept fewer of its guesses.

use baton_core::{NoiseKey, Paging, SlotId, StepShape, TokenId};

use super::prices::{Bet, Prices};
use super::shadow::Shadow;
use crate::cost::{AdapterWork, CostModel, tokens_within};
use crate::picks::Picks;
use crate::pool::Pool;
use crate::scheduler::{Runner, Scheduler};
use crate::sequence::Work;
use crate::warm_up::{paging_of, warm_up};
use crate::{DeviceError, Executor, Input, Readback, Row, Step};

/// What a draft model can take.
#[derive(Clone, Copy, Debug)]
pub struct DraftLimits {
    /// The ids below this are both models'.
    pub vocab: u32,
    /// The draft model's context length.
    pub context: usize,
}

/// A sequence that is still being drafted for in this step.
struct Drafting {
    slot: SlotId,
    bet: Bet,
}

pub(crate) struct DraftModel<E> {
    executor: E,
    limits: DraftLimits,
    paging: Paging,
    pool: Pool,
    model: CostModel,
    /// By the slot of their sequence.
    shadows: Vec<Option<Shadow>>,
    step: Step,
    picks: Picks,
    readback: Readback,
}

impl<E: Executor> DraftModel<E> {
    pub(crate) fn new(mut executor: E, limits: DraftLimits, slots: usize) -> Result<Self, DeviceError> {
        let (pages, paging) = (executor.capacity().pages, paging_of(&executor)?);
        Ok(Self {
            model: warm_up(&mut executor, &paging)?,
            executor,
            limits: DraftLimits { context: limits.context.min(paging.longest_sequence(pages)), ..limits },
            pool: Pool::new(pages as usize, &paging),
            paging,
            shadows: (0..slots).map(|_| None).collect(),
            step: Step::default(),
            picks: Picks::default(),
            readback: Readback::default(),
        })
    }

    pub(super) fn would_pay(&mut self, scheduler: &Scheduler, prices: &Prices) -> bool {
        !self.worthwhile(scheduler, prices).is_empty()
    }

    /// The sequences whose first guess should save time, if together they pay for a pass.
    fn worthwhile(&mut self, scheduler: &Scheduler, prices: &Prices) -> Vec<Drafting> {
        for (slot, place) in (0..).map(SlotId).zip(&mut self.shadows) {
            let owner = scheduler.runner(slot).map(|runner| runner.sequence.id);
            if let Some(stale) = place.take_if(|shadow| Some(shadow.id) != owner) {
                stale.release(&mut self.pool);
            }
        }
        let (cost, mut rows, mut total) = (self.model.cost(), Vec::new(), 0.0);
        for (slot, runner) in scheduler.runners().filter(|(_, runner)| runner.ready() == 1) {
            let Work::Generate(choice) = &runner.sequence.work else { continue };
            let shadow = self.shadows[slot.index()]
                .get_or_insert_with(|| Shadow::new(runner.sequence.id, &self.paging));
            shadow.rest();
            let (position, bet) = (runner.planned + 1, Bet::new(prices));
            let gain = bet.margin(prices, position, shadow.odds)
                - cost.prefill_seconds(position, 1)
                - cost.per_output;
            let tokens_left = choice.max_length.min(self.limits.context).saturating_sub(position + 1);
            let behind = position.saturating_sub(shadow.computed + 1);
            let repays = gain * tokens_left as f64 > cost.prefill_seconds(shadow.computed, behind);
            let beats_other_drafts = runner.drafts.is_empty() || gain > choice.guesses.gain;
            let fits =
                self.paging.most_pages(position) <= shadow.held_count(&self.paging) + self.pool.available();
            if gain > 0.0 && repays && fits && beats_other_drafts && !choice.rules.needs_logits() {
                rows.push(Drafting { slot, bet });
                total += gain;
            }
        }
        let pays = total > cost.weights_seconds(rows.len() as f64) + prices.leaving_the_pipeline();
        rows.truncate(if pays { self.executor.capacity().slots as usize } else { 0 });
        rows
    }

    /// Runs the draft model a token at a time, for as long as its guesses should save time.
    pub(super) fn propose(
        &mut self,
        scheduler: &mut Scheduler,
        mut prices: Prices,
    ) -> Result<(), DeviceError> {
        let mut rows = self.worthwhile(scheduler, &prices);
        rows.retain(|row| self.begin(row.slot, scheduler));
        while !rows.is_empty() {
            let seconds = self.pass(&mut rows, scheduler, prices.step)? / rows.len().max(1) as f64;
            let (cost, mut drawn, mut total) = (self.model.cost(), self.readback.drawn.iter(), 0.0);
            rows.retain_mut(|Drafting { slot, bet }| {
                let (Some(Some(drawn)), Some(runner), Some(shadow)) =
                    (drawn.next(), scheduler.runner_mut(*slot), &mut self.shadows[slot.index()])
                else {
                    return false;
                };
                let odds = shadow.guess(drawn.token, drawn.certainty.unwrap_or_default().confidence);
                bet.spend(seconds);
                if !bet.raise(&mut prices, shadow.computed, odds) {
                    return false;
                }
                runner.drafts.push(drawn.token);
                // A grammar's mask is known for the first token only.
                shadow.draw.edits.allowed.clear();
                let next = shadow.computed + 1;
                let gain =
                    bet.margin(&prices, next, shadow.odds) - cost.prefill_seconds(next, 1) - cost.per_output;
                let goes_on = gain > 0.0 && next + 1 < max_length(runner).min(self.limits.context);
                total += if goes_on { gain } else { 0.0 };
                goes_on
            });
            if total <= cost.weights_seconds(rows.len() as f64) {
                break;
            }
        }
        self.pool.events.clear();
        Ok(())
    }

    /// Takes the sequence's own draw, so that both models see the same settings and the same noise.
    fn begin(&mut self, slot: SlotId, scheduler: &mut Scheduler) -> bool {
        let (Some(runner), Some(shadow)) = (scheduler.runner_mut(slot), &mut self.shadows[slot.index()])
        else {
            return false;
        };
        if !shadow.catch_up(&runner.sequence, &self.paging, &mut self.pool) {
            return false;
        }
        runner.drafts.clear();
        let (Work::Generate(choice), draw, vocab) =
            (&mut runner.sequence.work, &mut shadow.draw, self.limits.vocab)
        else {
            return false;
        };
        draw.reset();
        let prepared = choice.rules.is_ready() && choice.rules.prepare(draw, None).is_ok();
        draw.edits.sparse.retain(|edit| edit.token.0 < vocab);
        draw.edits.allowed.truncate(vocab.div_ceil(32) as usize);
        draw.edits.first_masked =
            Some(draw.edits.first_masked.map_or(TokenId(vocab), |id| id.min(TokenId(vocab))));
        (draw.logprobs, draw.processed_logprobs, draw.certainty) = (None, false, true);
        prepared
    }

    /// Computes what each row's shadow lacks, spending about `catch_up_seconds` on those far behind.
    /// The rows that have a guess in the readback stay. Returns the time that it took.
    fn pass(
        &mut self,
        rows: &mut Vec<Drafting>,
        scheduler: &Scheduler,
        catch_up_seconds: f64,
    ) -> Result<f64, DeviceError> {
        let (cost, mut shape) = (self.model.cost(), StepShape::default());
        let (step, step_tokens) = (&mut self.step, self.executor.capacity().step_tokens as usize);
        step.clear();
        self.picks.clear();
        rows.retain(|&Drafting { slot, .. }| {
            let (Some(runner), Some(shadow)) = (scheduler.runner(slot), &mut self.shadows[slot.index()])
            else {
                return false;
            };
            let (Work::Generate(choice), tokens) = (&runner.sequence.work, &runner.sequence.text.tokens)
            else {
                return false;
            };
            let (start, length) = (shadow.computed, tokens.len() + runner.drafts.len());
            // Two tokens are what a row lacks after all its drafts were right.
            let count = tokens_within(&cost, &shape, start, length - start, cost.per_step + catch_up_seconds)
                .max(2)
                .min(step_tokens - step.inputs.len());
            let wanted = length.min(start + count);
            shadow.tables.grow(self.paging.pages_for(wanted), &mut self.pool, 0);
            let end = wanted.min(shadow.tables.len() * self.paging.page_tokens());
            if end == start {
                return false;
            }
            let first_input = step.inputs.len() as u32;
            let known =
                |&token: &TokenId| Input::Token(if token.0 < self.limits.vocab { token } else { TokenId(0) });
            step.inputs.extend(tokens.iter().chain(&runner.drafts).skip(start).take(end - start).map(known));
            let inputs = first_input..step.inputs.len() as u32;
            let pages = shadow.tables.write(self.paging.pages_for(end), step);
            step.rows.push(Row { position: start as u32, inputs, pages, block: 1 });
            if let Some(states) = &mut shadow.states {
                states.add_row(start..end, end > tokens.len(), step);
            }
            cost.add_row(&mut shape, start, end - start, usize::from(end == length));
            shadow.computed = end;
            if end == length {
                let draw = self.picks.add(step.outputs.len() as u32, None);
                draw.copy_from(&shadow.draw);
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
        self.model.observe(&shape, AdapterWork::default(), self.readback.busy.as_secs_f64());
        Ok(self.readback.busy.as_secs_f64())
    }
}

impl<E> Drop for DraftModel<E> {
    fn drop(&mut self) {
        for shadow in self.shadows.drain(..).flatten() {
            shadow.release(&mut self.pool);
        }
    }
}

fn max_length(runner: &Runner) -> usize {
    if let Work::Generate(choice) = &runner.sequence.work { choice.max_length } else { 0 }
}
