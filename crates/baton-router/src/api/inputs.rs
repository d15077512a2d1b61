//! Runs the many inputs of an Embed or a Rerank, with one job for each.

use std::collections::VecDeque;
use std::sync::Arc;

use baton_core::{Error, Job, Reason, Report, Result};
use baton_text::InputOptions;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt, stream};

use super::size::{ENTRY_BYTES, TOKEN_BYTES};
use super::{Api, RequestContext, RequestSize, retry_pause};
use crate::fleet::{ServedModel, Submission};
use crate::limits;
use crate::memory::Charge;

/// Inputs are tokenized in batches of this size. Several batches run at once, since no job starts until all
/// are done.
const BATCH_BYTES: usize = 64 << 10;
const BATCHES_AT_ONCE: usize = 4;
/// A request keeps enough inputs in the fleet to fill this many steps: a worker runs one step, has planned
/// the next, and holds two more. Further inputs would only queue in front of the tenant's other requests.
const STEPS_AT_ONCE: usize = 4;
/// The bounds on how many inputs a request keeps in the fleet.
const MIN_INPUTS_AT_ONCE: usize = 64;
const MAX_INPUTS_AT_ONCE: usize = 512;

/// Consecutive inputs of a request.
pub(super) struct Batch<T> {
    /// The name of the request's list. `first` is the index in that list of this batch's first input.
    field: &'static str,
    first: usize,
    inputs: Vec<T>,
    bytes: usize,
}

impl<T> Batch<T> {
    /// Checks the length of the list `field`, and splits it into batches.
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

    /// Makes the job of each input. An error names the input and, if the input is too long, the field that
    /// would cut it.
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
pub(super) fn input_options(model: &ServedModel, truncate_tokens: Option<u32>) -> InputOptions<'_> {
    InputOptions {
        card: model.card.embedding.as_ref(),
        max_tokens: model.input_limit().min(truncate_tokens.unwrap_or(u32::MAX)) as usize,
        truncate: truncate_tokens.is_some(),
    }
}

/// What the workers gave for a request's inputs.
pub(super) struct Outputs {
    /// The embedding of each input, or its score as a vector of length one.
    pub(super) vectors: Vec<Vec<f32>>,
    pub(super) prompt_tokens: u32,
}

impl Api {
    /// Turns every batch into jobs with `jobs`, and runs them only if all are valid. `finish` adjusts or
    /// refuses each vector as it arrives.
    pub(super) async fn run_inputs<T: Send + 'static>(
        &self,
        context: &Arc<RequestContext>,
        batches: Vec<Batch<T>>,
        jobs: impl Fn(&RequestContext, Batch<T>) -> Result<Vec<Job>> + Clone + Send + 'static,
        finish: impl Fn(Vec<f32>) -> Result<Vec<f32>>,
    ) -> Result<Outputs> {
        let call = &context.call;
        let charge = &call.account.charge(batches.iter().map(|batch| batch.bytes).sum());
        let prepare = |batch: Batch<T>| {
            let context = Arc::clone(context);
            let jobs = jobs.clone();
            async move {
                // `compute` charges for the batch from here on.
                charge.subtract(batch.bytes);
                let preparing = self.compute(call, RequestSize::plain(batch.bytes), move || {
                    Ok(Vec::from_iter(
                        jobs(&context, batch)?.into_iter().map(|job| context.submission(job, 1)),
                    ))
                });
                let submissions = preparing.await?;
                charge.add(size_of_val(submissions.as_slice()) + TOKEN_BYTES * tokens_of(&submissions));
                Ok::<_, Error>(submissions)
            }
        };
        let preparing: Vec<_> = batches.into_iter().map(prepare).collect();
        let submissions: Vec<_> = stream::iter(preparing).buffered(BATCHES_AT_ONCE).try_concat().await?;
        let prompt_tokens = tokens_of(&submissions);
        context.record.set_input_tokens(prompt_tokens);
        let vectors = self.run_all(&context.model, &submissions, finish, charge).await?;
        context.record.succeed();
        Ok(Outputs { vectors, prompt_tokens: prompt_tokens as u32 })
    }

    /// Runs the jobs, with a limited number in the fleet at a time. If a quota or a full queue admits only some, the
    /// rest are submitted as those end.
    async fn run_all(
        &self,
        model: &ServedModel,
        submissions: &[Submission],
        finish: impl Fn(Vec<f32>) -> Result<Vec<f32>>,
        charge: &Charge,
    ) -> Result<Vec<Vec<f32>>> {
        // The first inputs are submitted together, before it is known whether any will begin. If the request
        // came while a worker was still ready, all of them may go to that worker even once it drains.
        let precedes_drain = model.ready_workers > 0;
        // With no ready worker, the inputs are waiting for a switch of weights, and a lease would delay that
        // switch.
        let _lease = precedes_drain.then(|| self.fleet.lease(model));
        let mean_tokens = tokens_of(submissions).div_ceil(submissions.len());
        let at_once =
            (STEPS_AT_ONCE * model.step_tokens / mean_tokens).clamp(MIN_INPUTS_AT_ONCE, MAX_INPUTS_AT_ONCE);

        let mut vectors = vec![Vec::new(); submissions.len()];
        let mut waiting: VecDeque<usize> = (0..submissions.len()).collect();
        let mut running = FuturesUnordered::new();
        let mut room = at_once;
        let mut admitted = false;
        loop {
            for index in waiting.drain(..room.min(waiting.len())) {
                let mut submission = submissions[index].clone();
                submission.request.is_continuation = precedes_drain || admitted;
                submission.request.may_spill = false;
                let handle = self.fleet.submit(submission);
                running.push(async move { (index, handle.collect().await) });
            }
            let Some((index, reports)) = running.next().await else { return Ok(vectors) };
            match reports {
                Ok(mut reports) => {
                    if let Some(Report::Embedded(values)) = reports.pop() {
                        vectors[index] = finish(values)?;
                        charge.add(size_of_val(vectors[index].as_slice()));
                    }
                    room = 2.min(at_once - running.len());
                    admitted = true;
                }
                Err(error) if running.is_empty() && !admitted => return Err(error),
                Err(error) => {
                    let pause = retry_pause(error)?;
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
