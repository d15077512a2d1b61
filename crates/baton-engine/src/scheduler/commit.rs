//! Asks for a step's draws, and takes in their results.

use baton_core::{Drawn, Error, PooledHead, Reason, Report, Result, Scored, SlotId, TokenLogprob};

use super::step_plan::PlannedRow;
use super::{RunningSequence, Scheduler, StepPlan};
use crate::picks::Picks;
use crate::sequence::{PooledSum, Work};
use crate::{DeviceError, Executor, Readback};

/// What becomes of a row once its results are in.
#[derive(PartialEq)]
pub(super) enum Outcome {
    /// The sequence goes on in a later step.
    Continues,
    /// A draft was right, so the row's next output is good to draw from.
    DrawsAgain,
    Ends,
}

impl Scheduler {
    /// Replaces `picks` with the draws that the step's rows need now.
    pub(crate) fn pick(
        &mut self,
        plan: &mut StepPlan,
        picks: &mut Picks,
        executor: &mut impl Executor,
    ) -> Result<(), DeviceError> {
        picks.clear();
        let mut logits = Vec::new();
        for row in &mut plan.rows {
            let Some(runner) = &mut self.runners[row.slot.index()] else { continue };
            if !runner.has_mask()
                && let Some(output) = row.outputs.next()
            {
                self.transfers.push(runner.keep_logits(row, output));
                row.picks = 0..0;
                continue;
            }
            let sequence = &mut runner.sequence;
            let first_pick = picks.len();
            let job = sequence.job;
            match &mut sequence.work {
                Work::Generate(choice) => {
                    let Some(output) = row.outputs.next() else { continue };
                    let needs_logits = choice.rules.needs_logits();
                    if needs_logits {
                        executor.read_logits(output, &mut logits)?;
                    }
                    let draw = picks.add(output, Some(row.slot));
                    if let Err(error) = choice.rules.prepare(draw, needs_logits.then_some(&logits)) {
                        picks.drop_last();
                        self.fail(job, error);
                    }
                }
                Work::Denoise(choice) => {
                    let mut outputs = row.outputs.by_ref().enumerate();
                    let prepared = outputs
                        .try_for_each(|(place, output)| choice.prepare(place, picks.add(output, None)));
                    if let Err(error) = prepared {
                        picks.drop_last();
                        self.fail(job, error);
                    }
                }
                Work::Score { scoring, draws } => {
                    let first_position = row.end + 1 - row.outputs.len();
                    for (position, output) in (first_position..).zip(&mut row.outputs) {
                        if scoring.raw_logits {
                            executor.read_logits(output, &mut logits)?;
                            plan.logits.push((picks.len(), std::mem::take(&mut logits)));
                        }
                        let draw = picks.add(output, None);
                        if let Some((_, settings)) = draws.range(..=position).next_back() {
                            draw.copy_from(settings);
                        }
                        draw.given = sequence.text.tokens.get(position).copied();
                        draw.logprobs = Some(scoring.top_logprobs);
                    }
                }
                Work::Embed(_) => {}
            }
            row.picks = first_pick..picks.len();
        }
        Ok(())
    }

    /// Takes in the results of the newest picks. The rows that need another draw stay in `plan`.
    pub(crate) fn commit(&mut self, plan: &mut StepPlan, readback: &mut Readback, head: &PooledHead) {
        let hidden_rows = plan.rows.last().map_or(0, |row| row.hidden.end);
        let width = readback.hidden.len().checked_div(hidden_rows).unwrap_or(0);
        let mut rows = std::mem::take(&mut plan.rows);
        rows.retain(|row| {
            // The sequence may have ended or been preempted after the step was planned. Its result is then discarded.
            let Some(runner) = &mut self.runners[row.slot.index()] else { return false };
            let job = runner.sequence.job;
            let mut report = |report| self.reports.push((job, report));
            let drawn = &mut readback.drawn[row.picks.clone()];
            let outcome = match runner.sequence.work {
                Work::Generate(_) => runner.take_token(row, drawn, &mut report),
                Work::Denoise(_) => runner.take_pass(row, drawn, &mut report),
                Work::Score { .. } => runner.take_scores(row, drawn, plan, &mut report),
                Work::Embed(_) => {
                    let states = &readback.hidden[row.hidden.start * width..row.hidden.end * width];
                    runner.take_hidden_states(row, states, head, &mut report)
                }
            };
            match outcome {
                Ok(Outcome::DrawsAgain) => return true,
                Ok(Outcome::Continues) => self.cache_finished_pages(row.slot),
                Ok(Outcome::Ends) => self.end(row.slot),
                Err(error) => self.fail(job, error),
            }
            false
        });
        plan.accepted_drafts += rows.len() as u64;
        plan.rows = rows;
    }

    fn end(&mut self, slot: SlotId) {
        self.cache_finished_pages(slot);
        self.remove_runner(slot);
    }

    /// Publishes the runner's newly completed pages and snapshots, and releases the pages behind its windows.
    fn cache_finished_pages(&mut self, slot: SlotId) {
        let Some(runner) = &mut self.runners[slot.index()] else { return };
        let mut surplus = Vec::new();
        if let Some(states) = &mut runner.states {
            states.resolve_drafts(runner.planned, &mut self.pool, &mut surplus);
        }
        // The next row may compute accepted drafts again and rewrite their KV, so their pages cannot be shared yet.
        let settled = runner.computed.min(runner.row_start());
        let named_pages = (settled / self.paging.page_tokens()).min(runner.sequence.text.hashes.len());
        for index in runner.published..named_pages {
            runner.tables.publish(index, runner.sequence.text.hashes[index], &mut self.pool, &mut surplus);
            runner.published = index + 1;
        }
        if let Some(states) = &mut runner.states {
            states.publish(settled, &runner.sequence, &self.paging, &mut self.pool, &mut surplus);
        }
        runner.tables.trim(settled, &mut surplus);
        let last_step = runner.last_step;
        self.release_pages_after(last_step, surplus);
    }
}

impl RunningSequence {
    /// Takes in a generation's next token, and checks it against the row's next draft. A row of prefill has no token.
    fn take_token(
        &mut self,
        row: &PlannedRow,
        drawn: &mut [Option<Drawn>],
        report: &mut impl FnMut(Report),
    ) -> Result<Outcome> {
        let (Work::Generate(choice), [drawn]) = (&mut self.sequence.work, drawn) else {
            self.computed = row.end;
            return Ok(Outcome::Continues);
        };
        let drawn = drawn.take().ok_or_else(no_token)?;
        let token = drawn.token;
        let ending = choice.rules.accept(token)?;
        self.computed = self.sequence.text.len();
        self.sequence.text.extend(&[token]);
        report(Report::Token { choice: choice.index, drawn, ending, unmask_step: None });
        if !self.drafts.is_empty() {
            let draft = self.drafts.get(self.drafts.len() - row.outputs.len());
            if draft == Some(&token) && ending.is_none() {
                return Ok(Outcome::DrawsAgain);
            }
            // What the wrong drafts wrote lies past `computed`, so it is never published.
            self.planned = self.computed;
            self.drafts.clear();
        }
        Ok(if ending.is_some() { Outcome::Ends } else { Outcome::Continues })
    }

    /// Reports the log-probs of the positions that a row has scored.
    fn take_scores(
        &mut self,
        row: &PlannedRow,
        drawn: &mut [Option<Drawn>],
        plan: &mut StepPlan,
        report: &mut impl FnMut(Report),
    ) -> Result<Outcome> {
        let length = self.sequence.text.len();
        if let Work::Score { scoring, .. } = &mut self.sequence.work {
            for (pick, drawn) in row.picks.clone().zip(drawn) {
                let Drawn { token, logprob, top, .. } = drawn.take().ok_or_else(no_token)?;
                let position = scoring.first_position;
                let token = logprob
                    .filter(|_| (position as usize) < length)
                    .map(|logprob| TokenLogprob { token, logprob });
                let logits = plan
                    .logits
                    .iter_mut()
                    .find(|(of, _)| *of == pick)
                    .map(|(_, logits)| std::mem::take(logits));
                report(Report::Scored(Scored { position, token, top, logits: logits.unwrap_or_default() }));
                scoring.first_position += 1;
            }
        }
        self.computed = row.end;
        Ok(if row.end == length { Outcome::Ends } else { Outcome::Continues })
    }

    /// Adds a row's hidden states to the pooled sum, and reports the result after the last of them.
    fn take_hidden_states(
        &mut self,
        row: &PlannedRow,
        states: &[f32],
        head: &PooledHead,
        report: &mut impl FnMut(Report),
    ) -> Result<Outcome> {
        self.computed = row.end;
        let Work::Embed(PooledSum { left, count, sum }) = &mut self.sequence.work else {
            return Ok(Outcome::Continues);
        };
        if row.hidden.is_empty() {
            return Ok(Outcome::Continues);
        }
        sum.resize(states.len() / row.hidden.len(), 0.0);
        for state in states.chunks_exact(sum.len()) {
            for (total, &value) in sum.iter_mut().zip(state) {
                *total += f64::from(value);
            }
        }
        left.start = row.end;
        if left.start < left.end {
            return Ok(Outcome::Continues);
        }
        report(Report::Embedded(head.apply(sum, *count)?));
        Ok(Outcome::Ends)
    }
}

pub(super) fn no_token() -> Error {
    Error::new(
        Reason::Internal,
        "no token could be drawn: the model gave NaN logits, or every token is masked",
    )
}
