//! A generation collected into one reply.

use std::sync::Arc;

use baton_core::{Error, Media, Result};
use baton_proto::v1;
use baton_proto::v1::generate_response::Event;
use futures::TryStreamExt;

use super::request::Delivery;
use super::{Api, Call, GenerationStream, Logprobs};
use crate::limits::REPLY_BYTES;
use crate::memory::Charge;

/// A [`v1::CompleteResponse`] whose log-probs are kept encoded, to save memory.
pub(crate) struct Completed {
    pub(crate) started: v1::Started,
    pub(crate) choices: Vec<CompletedChoice>,
    pub(crate) summary: v1::Summary,
    /// The prompt's images. Scoring the prompt afterwards needs them.
    pub(crate) media: Vec<Media>,
}

#[derive(Clone)]
pub(crate) struct CompletedChoice {
    pub(crate) choice: v1::Choice,
    pub(crate) logprobs: Logprobs,
}

impl Api {
    /// Runs a generation to its end. The collected output is charged to `reply`, which all prompts of a
    /// request share, so that the limit applies to their sum.
    pub(crate) async fn complete(
        &self,
        call: &Call,
        request: v1::GenerateRequest,
        reply: &Arc<Charge>,
    ) -> Result<Completed> {
        self.begin_complete(call, request, reply).await?.finish().await
    }

    /// Returns once a worker has taken the generation.
    pub(crate) async fn begin_complete(
        &self,
        call: &Call,
        request: v1::GenerateRequest,
        reply: &Arc<Charge>,
    ) -> Result<PendingCompletion> {
        let generated = request.best_of.or(request.n).unwrap_or(1) as usize;
        let best = request.best_of.map(|_| request.n.unwrap_or(1) as usize);
        let events = self.start(call, request, Delivery::Collected, None).await?;
        Ok(PendingCompletion { events, generated, best, reply: Arc::clone(reply) })
    }
}

pub(crate) struct PendingCompletion {
    events: GenerationStream,
    generated: usize,
    /// How many of the likeliest choices to keep.
    best: Option<usize>,
    reply: Arc<Charge>,
}

impl PendingCompletion {
    pub(crate) async fn finish(self) -> Result<Completed> {
        let Self { mut events, generated, best, reply } = self;
        let mut started = v1::Started::default();
        let mut summary = v1::Summary::default();
        let mut choices = vec![Collected::default(); generated];
        while let Some(event) = events.try_next().await? {
            match event {
                Event::Started(event) => started = event,
                Event::Delta(delta) => reply.add(choices[delta.choice as usize].add(delta)),
                Event::Finished(finished) => {
                    let index = finished.choice as usize;
                    choices[index].choice.finished = Some(finished);
                }
                Event::Summary(event) => summary = event,
            }
            if reply.bytes() > REPLY_BYTES {
                let error = Error::invalid(format!(
                    "the reply has over {REPLY_BYTES} bytes, the limit of Complete and of any reply that is not \
                     streamed; use Generate or stream"
                ));
                events.context.record.fail(&error);
                return Err(error);
            }
        }

        let mut choices: Vec<_> = choices.into_iter().map(Collected::finish).collect();
        if let Some(best) = best {
            let logprob = |done: &CompletedChoice| {
                done.choice.finished.as_ref().map_or(f64::MIN, v1::Finished::logprob)
            };
            choices.sort_by(|one, other| logprob(other).total_cmp(&logprob(one)));
            choices.truncate(best);
        }
        Ok(Completed { started, choices, summary, media: events.media })
    }
}

#[derive(Clone, Default)]
struct Collected {
    choice: v1::Choice,
    /// The log-probs so far, in the encoding of [`Logprobs`].
    encoded_logprobs: Vec<u8>,
    /// The index of the latest tool call. After a resume, the first index need not be 0.
    open_call: Option<u32>,
}

impl Collected {
    /// Appends a Delta, and returns the bytes added. Their sum does not depend on how the tokens were split
    /// into Deltas.
    fn add(&mut self, delta: v1::Delta) -> usize {
        let choice = &mut self.choice;
        let encoded_before = self.encoded_logprobs.len();
        Logprobs::append(delta.logprobs, &mut self.encoded_logprobs);
        let mut bytes = self.encoded_logprobs.len() - encoded_before;
        bytes += size_of::<u32>() * (delta.token_ids.len() + delta.unmask_steps.len());
        bytes += delta.text.len() + delta.reasoning.len();
        choice.token_ids.extend(delta.token_ids);
        choice.text += &delta.text;
        choice.reasoning += &delta.reasoning;
        choice.unmask_steps.extend(delta.unmask_steps);
        for v1::ToolCallDelta { index, id, name, arguments } in delta.tool_calls {
            bytes += id.len() + name.len() + arguments.len();
            let continues = self.open_call.replace(index) == Some(index);
            match choice.tool_calls.last_mut() {
                Some(call) if continues => call.arguments += &arguments,
                _ => choice.tool_calls.push(v1::ToolCall { id, name, arguments }),
            }
        }
        bytes
    }

    fn finish(self) -> CompletedChoice {
        CompletedChoice { choice: self.choice, logprobs: Logprobs::from_encoded(self.encoded_logprobs) }
    }
}
