//! Runs a request's generations, and writes the reply whole or as server-sent events.

use std::sync::Arc;

use axum::body::Body;
use axum::http::HeaderValue;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use baton_core::{Error, Reason};
use baton_proto::v1;
use baton_proto::v1::generate_response::Event;
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::failure::{Failure, Result};
use super::json::{Json, Object};
use super::settings::Delivery;
use crate::api::{Api, Call, Completed, CompletedChoice, Generating, Logprobs, Size};
use crate::memory::Charge;
use crate::time::unix_now;

/// How one route writes its choices.
pub(super) trait Dialect: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// A whole choice, less its index and finish reason.
    fn whole(&mut self, index: usize, choice: v1::Choice, logprobs: Logprobs) -> Object;

    /// The next piece of a choice, less its index and finish reason.
    fn piece(&mut self, index: usize, delta: v1::Delta) -> Object;
}

/// There is one request for each prompt. The choices of the first prompt are numbered first.
pub(super) async fn generate<D: Dialect>(
    api: &Api,
    call: &Call,
    requests: Vec<v1::GenerateRequest>,
    delivery: Delivery,
    dialect: D,
) -> Result<Response> {
    let mut requests = requests.into_iter();
    let first = requests.next().unwrap_or_default();
    // The later prompts wait here until a worker has taken the first.
    let later_charge =
        call.account.charge(requests.as_slice().iter().map(|one| Size::of_generate(one).bytes).sum());
    let n = first.n.unwrap_or(1) as usize;
    // Only the first prompt can be refused by a quota. The others wait for theirs while the earlier ones are read.
    let admitted = Call { is_admitted: true, ..call.clone() };
    let Delivery::Events { with_usage } = delivery else {
        let charge = Arc::new(call.account.charge(0));
        let first = api.begin_complete(call, first, &charge).await?.finish().boxed();
        drop(later_charge);
        let later = requests.map(|request| api.complete(&admitted, request, &charge).boxed());
        let replies = try_join_all([first].into_iter().chain(later).collect::<Vec<_>>()).await?;
        return Ok(whole(replies, dialect, Some(charge)));
    };

    let (started, first) = start(api, call, first).await?;
    let later = requests.map(|request| {
        let (api, call) = (api.clone(), admitted.clone());
        async move { api.generate(&call, request).await }.try_flatten_stream().boxed()
    });
    let streams: Vec<_> = [first.boxed()].into_iter().chain(later).collect();
    let writer = Writer {
        envelope: envelope::<D>(D::CHUNK_OBJECT, &started),
        usage: Usage::default(),
        with_usage,
        dialect,
    };

    let numbered = streams
        .into_iter()
        .enumerate()
        .map(|(prompt, events)| events.map_ok(move |event| (prompt * n, event)));
    // An error ends the reply, and dropping the other prompts' streams cancels them.
    let events = stream::unfold(Some((stream::select_all(numbered), writer)), |state| async {
        let (mut events, mut writer) = state?;
        Some(match events.next().await {
            Some(Ok((first_choice, event))) => (writer.event(first_choice, event), Some((events, writer))),
            Some(Err(error)) => (Json::Raw(last_event(error).into()), None),
            None => (writer.ending(), None),
        })
    });
    let body = Body::from_stream(events.flat_map(Json::into_stream));
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
    Ok(with_request_id((headers, body).into_response(), &started))
}

/// The headers wait for this, so that a refusal is a status that clients retry.
async fn start(api: &Api, call: &Call, request: v1::GenerateRequest) -> Result<(v1::Started, Generating)> {
    let mut events = api.generate(call, request).await?;
    events.placed().await?;
    match events.try_next().await? {
        Some(Event::Started(started)) => Ok((started, events)),
        _ => Err(Error::new(Reason::Internal, "the generation did not start").into()),
    }
}

/// `charge` is for the replies, and is kept until the last choice has been written.
pub(super) fn whole<D: Dialect>(
    replies: Vec<Completed>,
    mut dialect: D,
    charge: Option<Arc<Charge>>,
) -> Response {
    let started = replies.first().map(|reply| reply.started.clone()).unwrap_or_default();
    let (mut usage, mut choices) = (Usage::default(), Vec::new());
    for reply in replies {
        usage.add(reply.summary);
        choices.extend(reply.choices);
    }
    let choices =
        choices.into_iter().enumerate().map(move |(index, CompletedChoice { mut choice, logprobs })| {
            let _kept = &charge;
            let finished = choice.finished.take();
            numbered(dialect.whole(index, choice, logprobs), index, finished)
        });
    let mut envelope = envelope::<D>(D::OBJECT, &started);
    usage.write(&mut envelope);
    let body = Json::from(Object::new(envelope).with("choices", Json::list(choices)));
    with_request_id(body.into_response(), &started)
}

const DONE: &str = "data: [DONE]\n\n";

fn frame(json: Json) -> Json {
    Json::concat([Json::raw("data: "), json, Json::raw("\n\n")])
}

/// The end of a stream that has failed.
pub(crate) fn last_event(error: Error) -> String {
    format!("data: {}\n\n{DONE}", Failure::from(error).body())
}

struct Writer<D> {
    /// What every chunk has.
    envelope: Value,
    usage: Usage,
    with_usage: bool,
    dialect: D,
}

impl<D: Dialect> Writer<D> {
    fn event(&mut self, first_choice: usize, event: Event) -> Json {
        let (choice, delta, finished) = match event {
            Event::Delta(delta) if has_output(&delta) => (delta.choice, delta, None),
            Event::Finished(finished) => (finished.choice, v1::Delta::default(), Some(finished)),
            Event::Summary(summary) => {
                self.usage.add(summary);
                return Json::NOTHING;
            }
            Event::Started(_) | Event::Delta(_) => return Json::NOTHING,
        };
        let index = first_choice + choice as usize;
        let choice = numbered(self.dialect.piece(index, delta), index, finished);
        let mut chunk = Object::new(self.envelope.clone()).with("choices", Json::list([choice].into_iter()));
        if self.with_usage {
            chunk = chunk.with("usage", Json::Value(Value::Null));
        }
        frame(chunk.into())
    }

    fn ending(mut self) -> Json {
        if !self.with_usage {
            return Json::raw(DONE);
        }
        self.envelope["choices"] = json!([]);
        self.usage.write(&mut self.envelope);
        Json::concat([frame(Json::Value(self.envelope)), Json::raw(DONE)])
    }
}

fn has_output(delta: &v1::Delta) -> bool {
    !(delta.text.is_empty()
        && delta.reasoning.is_empty()
        && delta.tool_calls.is_empty()
        && delta.logprobs.is_empty())
}

fn envelope<D: Dialect>(object: &str, started: &v1::Started) -> Value {
    let id = format!("{}-{}", D::ID_PREFIX, started.request_id);
    json!({ "id": id, "object": object, "created": unix_now(), "model": started.model })
}

fn with_request_id(mut response: Response, started: &v1::Started) -> Response {
    if let Ok(id) = HeaderValue::from_str(&started.request_id) {
        response.headers_mut().insert("x-request-id", id);
    }
    response
}

fn numbered(mut choice: Object, index: usize, finished: Option<v1::Finished>) -> Json {
    let reason = finished.map(|finished| match finished.reason() {
        v1::FinishReason::MaxTokens | v1::FinishReason::ContextFull => "length",
        v1::FinishReason::ToolCalls => "tool_calls",
        _ => "stop",
    });
    choice.fields["index"] = index.into();
    choice.fields["finish_reason"] = reason.into();
    choice.into()
}

/// JSON has no infinity. This is what OpenAI gives for a token that is all but impossible.
pub(super) fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// The sum of some generations' summaries.
#[derive(Default)]
struct Usage(v1::Summary);

impl Usage {
    fn add(&mut self, summary: v1::Summary) {
        let Self(sum) = self;
        let is_first = sum.prompt_tokens == 0;
        sum.fingerprint = if is_first || sum.fingerprint == summary.fingerprint {
            summary.fingerprint
        } else {
            String::new()
        };
        sum.prompt_tokens += summary.prompt_tokens;
        sum.cached_tokens += summary.cached_tokens;
        sum.completion_tokens += summary.completion_tokens;
        sum.reasoning_tokens += summary.reasoning_tokens;
    }

    fn write(&self, body: &mut Value) {
        let Self(sum) = self;
        body["system_fingerprint"] = Some(sum.fingerprint.as_str()).filter(|text| !text.is_empty()).into();
        body["usage"] = json!({
            "prompt_tokens": sum.prompt_tokens,
            "completion_tokens": sum.completion_tokens,
            "total_tokens": sum.prompt_tokens + sum.completion_tokens,
            "prompt_tokens_details": { "cached_tokens": sum.cached_tokens },
            "completion_tokens_details": { "reasoning_tokens": sum.reasoning_tokens },
        });
    }
}
