//! Embeddings, with one job for each input.

use std::collections::VecDeque;
use std::sync::Arc;

use baton_core::{Error, Pooling, Report, Result, Task};
use baton_proto::v1;
use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::prompt::{Input, plain_tokens};
use super::size::TOKEN_BYTES;
use super::{Api, Asked, Call, Size, Terms, pause_for};
use crate::fleet::Submission;
use crate::limits;
use crate::memory::Charge;
use crate::telemetry::Operation;

/// The most inputs of one request that are in the fleet at once: enough to fill several workers' batches.
const INPUTS_AT_ONCE: usize = 64;

impl Api {
    pub(crate) async fn embed(&self, call: &Call, request: v1::EmbedRequest) -> Result<v1::EmbedResponse> {
        let size = Size::of(&request, 0, request.inputs.len());
        let v1::EmbedRequest { model, inputs, mean_pooling, priority, tenant, request_id } = request;
        let operation = Operation::Embeddings;
        let asked = Asked { operation, priority, tenant: &tenant, cache_salt: "", request_id: &request_id };
        let terms = self.terms(call, self.model(&model), asked)?;
        let pooling = if mean_pooling { Pooling::Mean } else { Pooling::Last };
        let shared = Arc::clone(&terms);
        let submissions =
            terms.watch(self.compute(call, size, move || submissions(&shared, inputs, pooling))).await?;
        let prompt_tokens: u32 = submissions.iter().map(|submission| submission.request.prompt_tokens).sum();
        terms.record.input(prompt_tokens as usize);
        let charge =
            call.account.charge(size_of_val(submissions.as_slice()) + TOKEN_BYTES * prompt_tokens as usize);
        let precedes_drain = terms.model.ready_workers > 0;
        let embeddings = terms.watch(self.embed_all(&submissions, precedes_drain, &charge)).await?;
        terms.record.succeed();
        Ok(v1::EmbedResponse { embeddings, prompt_tokens })
    }

    /// A quota or a full queue that lets in only some inputs lets in the rest as those end.
    ///
    /// The first inputs go in together, before it is known whether any will begin. So all may go to a draining
    /// worker if the request `precedes_drain`.
    async fn embed_all(
        &self,
        submissions: &[Submission],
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
                let run = self.fleet.submit(submission);
                running.push(async move { (index, run.collect().await) });
            }
            let Some((index, reports)) = running.next().await else { return Ok(embeddings) };
            match reports {
                Ok(mut reports) => {
                    if let Some(Report::Embedded(values)) = reports.pop() {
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

fn submissions(terms: &Terms, inputs: Vec<String>, pooling: Pooling) -> Result<Vec<Submission>> {
    if inputs.is_empty() {
        return Err(Error::invalid("inputs is empty; send at least one"));
    }
    limits::EMBED_INPUTS.check("inputs", inputs.len())?;
    let submission = |(index, text)| {
        let job = plain_tokens(Input::Text(text), &terms.model)
            .and_then(|prompt| terms.job(prompt, Task::Embed(pooling)));
        let named = |error: Error| Error { message: format!("inputs[{index}]: {}", error.message), ..error };
        Ok(terms.submission(job.map_err(named)?, 1))
    };
    inputs.into_iter().enumerate().map(submission).collect()
}
