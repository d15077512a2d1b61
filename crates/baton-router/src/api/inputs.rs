//! Runs the many inputs of an Embed or a Rerank, with one job for each.

use std::collections::VecDeque;
use std::sync::Arc;

use baton_core::{Error, Job, Reason, Report, Result};
use baton_text::InputOptions;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt, stream};

use super::size::{ENTRY_BYTES, TOKEN_BYTES};
use super::{Api, Size, Terms, pause_for};
use crate::fleet::{Model, Submission};
use crate::limits;
use crate::memory::Charge;

/// Inputs are tokenized in batches of this size, several at once, since the workers wait until all are.
const BATCH_BYTES: usize = 64 << 10;
const BATCHES_AT_ONCE: usize = 4;
/// A request keeps this many steps of inputs in the fleet: a worker runs one, has planned one, and holds two. More
/// would only stand in the queue before the tenant's other requests.
const STEPS_AT_ONCE: usize = 4;
/// The bounds on that, in inputs.
const FEWEST_AT_ONCE: usize = 64;
const MOST_AT_ONCE: usize = 512;

/// Consecutive inputs of a request.
pub(super) struct Batch<T> {
    /// The request's list, and the place of the first input in it.
    field: &'static str,
    first: usize,
    inputs: Vec<T>,
    bytes: usize,
}

impl<T> Batch<T> {
    /// Checks the length of the list `field`, and cuts it up.
    pub(super) fn all_of(
        field: &'static str,
        inputs: Vec<T>,
        bytes_of: fn(&T) -> usize,
    ) -> Result<Vec<Self>> {
        limits::INPUTS.check(field, inputs.len())?;
        let mut batches: Vec<Self> = Vec::new();
        for (index, input) in inputs.into_iter().enumerate() {
            let open = batches.pop_if(|last| last.bytes < BATCH_BYTES);
            let mut batch = open.unwrap_or(Self { field, first: index, inputs: Vec::new(), bytes: 0 });
            batch.bytes += ENTRY_BYTES + bytes_of(&input);
            batch.inputs.push(input);
            batches.push(batch);
        }
        Ok(batches)
    }

    /// The job of each input. An error names the input, and the field that cuts one that is too long.
    pub(super) fn jobs(self, job: impl Fn(T) -> Result<Job>) -> Result<Vec<Job>> {
        let Self { field, first, inputs, .. } = self;
        let named = |index: usize, error: Error| {
            let advice =
                if error.reason == Reason::ContextTooLong { " (truncate_tokens cuts it)" } else { "" };
            Error { message: format!("{field}[{index}]: {}{advice}", error.message), ..error }
        };
        (first..).zip(inputs).map(|(index, input)| job(input).map_err(|error| named(index, error))).collect()
    }
}

/// Refuses a count that is set to 0.
pub(super) fn require_positive(field: &str, count: Option<u32>) -> Result<()> {
    match count {
        Some(0) => Err(Error::invalid(format!("{field} is 0; it must be at least 1"))),
        _ => Ok(()),
    }
}

/// How to tokenize the inputs of a request with this `truncate_tokens`.
pub(super) fn input_options(model: &Model, truncate_tokens: Option<u32>) -> InputOptions<'_> {
    InputOptions {
        card: model.card.embedding.as_ref(),
        max_tokens: model.input_limit().min(truncate_tokens.unwrap_or(u32::MAX)) as usize,
        truncate: truncate_tokens.is_some(),
    }
}

/// What the workers gave for a request's inputs.
pub(super) struct Outputs {
    /// For each input its embedding, or its score as a vector of one.
    pub(super) vectors: Vec<Vec<f32>>,
    pub(super) prompt_tokens: u32,
}

impl Api {
    /// Nothing runs unless `jobs` takes every batch. `finish` changes or refuses each vector as it comes.
    pub(super) async fn run_inputs<T: Send + 'static>(
        &self,
        terms: &Arc<Terms>,
        batches: Vec<Batch<T>>,
        jobs: impl Fn(&Terms, Batch<T>) -> Result<Vec<Job>> + Clone + Send + 'static,
        finish: impl Fn(Vec<f32>) -> Result<Vec<f32>>,
    ) -> Result<Outputs> {
        let call = &terms.call;
        let charge = &call.account.charge(batches.iter().map(|batch| batch.bytes).sum());
        let prepare = |batch: Batch<T>| {
            let (terms, jobs) = (Arc::clone(terms), jobs.clone());
            async move {
                // The work has a charge of its own.
                charge.subtract(batch.bytes);
                let preparing = self.compute(call, Size::plain(batch.bytes), move || {
                    Ok(Vec::from_iter(jobs(&terms, batch)?.into_iter().map(|job| terms.submission(job, 1))))
                });
                let submissions = preparing.await?;
                charge.add(size_of_val(submissions.as_slice()) + TOKEN_BYTES * tokens_of(&submissions));
                Ok::<_, Error>(submissions)
            }
        };
        let preparing: Vec<_> = batches.into_iter().map(prepare).collect();
        let submissions: Vec<_> = stream::iter(preparing).buffered(BATCHES_AT_ONCE).try_concat().await?;
        let prompt_tokens = tokens_of(&submissions);
        terms.record.input(prompt_tokens);
        let vectors = self.run_all(&terms.model, &submissions, finish, charge).await?;
        terms.record.succeed();
        Ok(Outputs { vectors, prompt_tokens: prompt_tokens as u32 })
    }

    /// A quota or a full queue that lets in only some inputs lets in the rest as those end.
    async fn run_all(
        &self,
        model: &Model,
        submissions: &[Submission],
        finish: impl Fn(Vec<f32>) -> Result<Vec<f32>>,
        charge: &Charge,
    ) -> Result<Vec<Vec<f32>>> {
        // The first inputs go in together, before it is known whether any will begin. So all may go to a draining
        // worker if the request came before the drain.
        let precedes_drain = model.ready_workers > 0;
        // With no ready worker, a lease would hold up the very switch that the inputs wait for.
        let _lease = precedes_drain.then(|| self.fleet.lease(model));
        let mean_tokens = tokens_of(submissions).div_ceil(submissions.len());
        let at_once = (STEPS_AT_ONCE * model.step_tokens / mean_tokens).clamp(FEWEST_AT_ONCE, MOST_AT_ONCE);

        let mut vectors = vec![Vec::new(); submissions.len()];
        let mut waiting: VecDeque<usize> = (0..submissions.len()).collect();
        let mut running = FuturesUnordered::new();
        let (mut room, mut admitted) = (at_once, false);
        loop {
            for index in waiting.drain(..room.min(waiting.len())) {
                let mut submission = submissions[index].clone();
                submission.request.resumes = precedes_drain || admitted;
                submission.request.may_spill = false;
                let run = self.fleet.submit(submission);
                running.push(async move { (index, run.collect().await) });
            }
            let Some((index, reports)) = running.next().await else { return Ok(vectors) };
            match reports {
                Ok(mut reports) => {
                    if let Some(Report::Embedded(values)) = reports.pop() {
                        vectors[index] = finish(values)?;
                        charge.add(size_of_val(vectors[index].as_slice()));
                    }
                    (room, admitted) = (2.min(at_once - running.len()), true);
                }
                Err(error) if running.is_empty() && !admitted => return Err(error),
                Err(error) => {
                    let pause = pause_for(error)?;
                    waiting.push_front(index);
                    room = usize::from(running.is_empty());
                    if running.is_empty() {
                        tokio::time::sleep(pause).await;
                    }
                }
            }
        }
    }
}

fn tokens_of(submissions: &[Submission]) -> usize {
    submissions.iter().map(|submission| submission.job.prompt.len()).sum()
}
