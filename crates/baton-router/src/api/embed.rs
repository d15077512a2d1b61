//! Embeddings, with one job for each input.

use std::collections::VecDeque;
use std::sync::Arc;

use baton_core::{Error, Pooling, Report, Result, Task};
use baton_proto::v1;
use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::prompt::{Input, plain_tokens};
use super::size::TOKEN_BYTES;
use super::{Api, Asked, Call, Size, Terms, Wanted, pause_for, token_ids};
use crate::fleet::Submission;
use crate::limits;
use crate::memory::Charge;
use crate::telemetry::Operation;

/// The most inputs of one request that are in the fleet at once: enough to fill several workers' batches.
const INPUTS_AT_ONCE: usize = 64;

impl Api {
    pub(crate) async fn embed(&self, call: &Call, request: v1::EmbedRequest) -> Result<v1::EmbedResponse> {
        let v1::EmbedRequest { priority, ref tenant, ref request_id, .. } = request;
        let asked = Asked { operation: Operation::Embeddings, priority, tenant, cache_salt: "", request_id };
        let wanted = Wanted::new(&request.model, &request.revision);
        let terms = self.terms(call, self.find(call, &wanted), asked)?;
        // The caller has nothing before it has all, so all inputs begin again if the revision goes midway.
        self.begin(terms, &wanted, request, |terms, request| self.embed_on(terms, request)).await
    }

    async fn embed_on(&self, terms: Arc<Terms>, request: v1::EmbedRequest) -> Result<v1::EmbedResponse> {
        let numbers = request.token_inputs.iter().map(|input| input.token_ids.len()).sum();
        let size = Size::of(&request, numbers, request.inputs.len() + request.token_inputs.len());
        let (call, dimensions, shared) = (&terms.call, request.dimensions, Arc::clone(&terms));
        let submissions = self.compute(call, size, move || submissions(&shared, request)).await?;
        let prompt_tokens: u32 = submissions.iter().map(|submission| submission.request.prompt_tokens).sum();
        terms.record.input(prompt_tokens as usize);
        let charge =
            call.account.charge(size_of_val(submissions.as_slice()) + TOKEN_BYTES * prompt_tokens as usize);
        let precedes_drain = terms.model.ready_workers > 0;
        // With no ready worker, a lease would hold up the very switch that the inputs wait for.
        let _lease = precedes_drain.then(|| self.fleet.lease(&terms.model));
        let embeddings = self.embed_all(&submissions, dimensions, precedes_drain, &charge).await?;
        terms.record.succeed();
        Ok(v1::EmbedResponse { embeddings, prompt_tokens, revision: terms.model.revision() })
    }

    /// A quota or a full queue that lets in only some inputs lets in the rest as those end.
    ///
    /// The first inputs go in together, before it is known whether any will begin. So all may go to a draining
    /// worker if the request `precedes_drain`.
    async fn embed_all(
        &self,
        submissions: &[Submission],
        dimensions: Option<u32>,
        precedes_drain: bool,
        charge: &Charge,
    ) -> Result<Vec<v1::Embedding>> {
        let mut embeddings = vec![v1::Embedding::default(); submissions.len()];
        let mut waiting: VecDeque<usize> = (0..submissions.len()).collect();
        let mut running = FuturesUnordered::new();
        let (mut room, mut admitted) = (INPUTS_AT_ONCE, false);
        loop {
            for index in waiting.drain(..room.min(waiting.len())) {
                let mut submission = submissions[index].clone();
                submission.request.resumes = precedes_drain || admitted;
                submission.request.may_spill = false;
                let run = self.fleet.submit(submission);
                running.push(async move { (index, run.collect().await) });
            }
            let Some((index, reports)) = running.next().await else { return Ok(embeddings) };
            match reports {
                Ok(mut reports) => {
                    if let Some(Report::Embedded(values)) = reports.pop() {
                        let values = shortened(values, dimensions)?;
                        charge.add(size_of_val(values.as_slice()));
                        embeddings[index].values = values;
                    }
                    (room, admitted) = (2.min(INPUTS_AT_ONCE - running.len()), true);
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

fn submissions(terms: &Terms, request: v1::EmbedRequest) -> Result<Vec<Submission>> {
    let v1::EmbedRequest { inputs, token_inputs, mean_pooling, dimensions, truncate_tokens, .. } = request;
    let problem = match (inputs.is_empty(), token_inputs.is_empty()) {
        (true, true) => Some("inputs is empty; send at least one"),
        (false, false) => Some("inputs and token_inputs are both set; set only one"),
        _ if dimensions == Some(0) => Some("dimensions is 0; it must be at least 1"),
        _ if truncate_tokens == Some(0) => Some("truncate_tokens is 0; it must be at least 1"),
        _ => None,
    };
    if let Some(problem) = problem {
        return Err(Error::invalid(problem));
    }
    let field = if inputs.is_empty() { "token_inputs" } else { "inputs" };
    limits::EMBED_INPUTS.check(field, inputs.len() + token_inputs.len())?;

    let pooling = if mean_pooling { Pooling::Mean } else { Pooling::Last };
    let job = |input: Input| {
        let is_huge = matches!(&input, Input::Text(text) if text.len() > limits::ALWAYS_TOKENIZED_BYTES);
        let mut prompt = match input {
            Input::Tokens(tokens) => tokens,
            text => plain_tokens(text, truncate_tokens.is_none() || is_huge, &terms.model)?,
        };
        if let Some(most) = truncate_tokens {
            prompt.truncate(most.min(terms.model.context_limit) as usize);
            prompt.shrink_to_fit();
        }
        terms.job(prompt, Task::Embed(pooling))
    };
    let submission = |(index, input)| {
        let named = |error: Error| Error { message: format!("{field}[{index}]: {}", error.message), ..error };
        Ok(terms.submission(job(input).map_err(named)?, 1))
    };
    let token_inputs = token_inputs.into_iter().map(|input| Input::Tokens(token_ids(input.token_ids)));
    inputs.into_iter().map(Input::Text).chain(token_inputs).enumerate().map(submission).collect()
}

/// The first `dimensions` values of a vector, scaled to unit length again.
fn shortened(values: Vec<f32>, dimensions: Option<u32>) -> Result<Vec<f32>> {
    let Some(wanted) = dimensions.filter(|&wanted| wanted as usize != values.len()) else {
        return Ok(values);
    };
    let kept = values.get(..wanted as usize).ok_or_else(|| {
        Error::invalid(format!("dimensions is {wanted}; this model's vectors have {}", values.len()))
    })?;
    let length = kept.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    Ok(kept.iter().map(|value| value / length).collect())
}
