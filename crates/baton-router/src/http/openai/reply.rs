//! Runs a request's generations, and writes the reply whole or as server-sent events.

use std::collections::{HashMap, HashSet};
use std::mem::take;
use std::sync::Arc;

use axum::body::Bytes;
use axum::response::{IntoResponse, Response};
use baton_proto::v1;
use baton_proto::v1::generate_response::Event;
use futures::FutureExt;
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::request::Delivery;
use super::{echo, prompt_scores};
use crate::api::{Call, Completed, CompletedChoice, Logprobs};
use crate::http::Front;
use crate::http::exchange::Exchange;
use crate::http::failure::{Failure, Result};
use crate::http::json::{Json, Object, shared};
use crate::http::sse::{self, EventWriter};
use crate::memory::Charge;
use crate::time::unix_now;

/// How one route writes its choices.
pub(super) trait Dialect: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether vLLM puts what it adds about the prompt into each choice, and not beside them.
    const HAS_PROMPT_IN_CHOICES: bool;

    /// A whole choice, less its index and finish reason.
    fn whole(&mut self, index: usize, choice: v1::Choice, logprobs: Logprobs) -> Object;

    /// The next piece of a choice, less its index and finish reason.
    fn piece(&mut self, index: usize, delta: v1::Delta) -> Object;
}

/// There is one request for each prompt. The choices of the first prompt are numbered first.
pub(super) async fn generate<D: Dialect>(
    exchange: &Exchange,
    requests: Vec<v1::GenerateRequest>,
    delivery: Delivery,
    dialect: D,
) -> Result<Response> {
    let Exchange { api, call, .. } = exchange;
    if delivery.is_streamed {
        let writer = Writer {
            envelope: Value::Null,
            n: requests[0].n.unwrap_or(1) as usize,
            prompts: HashMap::new(),
            begun: HashSet::new(),
            usage: Usage::default(),
            charge: call.account.charge(0),
            delivery,
            dialect,
        };
        return sse::generate(exchange, requests, writer).await;
    }
    let scoring = echo::scoring(&requests[0]);
    let mut requests = requests.into_iter();
    let first = requests.next().unwrap_or_default();
    // The later prompts wait here until a worker has taken the first, which is the only one that a quota can refuse.
    let later_charge = call.charge_requests(requests.as_slice());
    let (charge, admitted) = (Arc::new(call.account.charge(0)), Call { is_admitted: true, ..call.clone() });
    let first = api.begin_complete(call, first, &charge).await?.finish().boxed();
    drop(later_charge);
    let later = requests.map(|request| api.complete(&admitted, request, &charge).boxed());
    let completed = try_join_all([first].into_iter().chain(later).collect::<Vec<_>>()).await?;
    let exchange = Exchange { call: admitted, ..exchange.clone() };
    whole(&exchange, Replies { completed, scoring, charge }, delivery, dialect).await
}

/// The collected generations of a request.
pub(super) struct Replies {
    /// One for each prompt.
    pub(super) completed: Vec<Completed>,
    /// The terms on which their prompts are scored, if that is asked for.
    pub(super) scoring: v1::ScoreRequest,
    /// Kept until the last choice has been written.
    pub(super) charge: Arc<Charge>,
}

/// What vLLM's fields add about a prompt, as names and JSON.
type AboutPrompt = Vec<(&'static str, Bytes)>;

fn with_all(object: Object, fields: &AboutPrompt) -> Object {
    fields.iter().fold(object, |object, (name, json)| object.with(name, Json::Raw(json.clone())))
}

fn prompt_token_ids(ids: &[u32], charge: &Charge) -> (&'static str, Bytes) {
    let json = shared(&ids);
    charge.add(json.len());
    ("prompt_token_ids", json)
}

pub(super) async fn whole<D: Dialect>(
    exchange: &Exchange,
    Replies { completed, scoring, charge }: Replies,
    delivery: Delivery,
    mut dialect: D,
) -> Result<Response> {
    let mut envelope = envelope::<D>(D::OBJECT, &completed[0].started);
    let (mut usage, mut choices, mut beside_choices) = (Usage::default(), Vec::new(), AboutPrompt::new());
    let mut call = exchange.call.clone();
    for reply in completed {
        let (mut about, ids) = (AboutPrompt::new(), reply.started.prompt_token_ids);
        about.extend(delivery.with_token_ids.then(|| prompt_token_ids(&ids, &charge)));
        if let Some(top_logprobs) = delivery.prompt_logprobs {
            let request = v1::ScoreRequest { prompt_token_ids: ids, top_logprobs, ..scoring.clone() };
            about.push((
                "prompt_logprobs",
                prompt_scores::list(&exchange.api, &call, request, reply.media, &charge).await?,
            ));
            call.is_admitted = true;
        }
        if !D::HAS_PROMPT_IN_CHOICES {
            beside_choices = take(&mut about);
        }
        usage.add(reply.summary);
        choices.extend(reply.choices.into_iter().map(|choice| (choice, about.clone())));
    }
    let choices = choices.into_iter().enumerate().map(move |(index, (choice, about))| {
        let _kept = &charge;
        let CompletedChoice { mut choice, logprobs } = choice;
        let (finished, token_ids) = (choice.finished.take(), take(&mut choice.token_ids));
        let choice = with_all(dialect.whole(index, choice, logprobs), &about);
        numbered(with_token_ids(choice, &token_ids, delivery), index, finished)
    });
    usage.write(&mut envelope);
    let reply = with_all(Object::new(envelope), &beside_choices).with("choices", Json::list(choices));
    Ok(Json::from(reply).into_response())
}

fn with_token_ids(choice: Object, ids: &[u32], delivery: Delivery) -> Object {
    if delivery.with_token_ids { choice.with("token_ids", Json::Raw(shared(&ids))) } else { choice }
}

const DONE: &str = "data: [DONE]\n\n";

struct Writer<D> {
    /// What every chunk has. Null until the first prompt has started.
    envelope: Value,
    /// The choices of each prompt.
    n: usize,
    /// By the prompt's number. The first chunk of each choice carries it.
    prompts: HashMap<usize, AboutPrompt>,
    /// The choices that have had a chunk.
    begun: HashSet<usize>,
    usage: Usage,
    charge: Charge,
    delivery: Delivery,
    dialect: D,
}

impl<D: Dialect> Writer<D> {
    fn start(&mut self, prompt: usize, started: &v1::Started) {
        if self.envelope.is_null() {
            self.envelope = envelope::<D>(D::CHUNK_OBJECT, started);
        }
        if self.delivery.with_token_ids {
            self.prompts.insert(prompt, vec![prompt_token_ids(&started.prompt_token_ids, &self.charge)]);
        }
    }

    fn chunk(&mut self, prompt: usize, mut delta: v1::Delta, finished: Option<v1::Finished>) -> Json {
        let (index, token_ids) = (prompt * self.n + delta.choice as usize, take(&mut delta.token_ids));
        let mut choice = with_token_ids(self.dialect.piece(index, delta), &token_ids, self.delivery);
        let mut chunk = Object::new(self.envelope.clone());
        match self.prompts.get(&prompt).filter(|_| self.begun.insert(index)) {
            Some(about) if D::HAS_PROMPT_IN_CHOICES => choice = with_all(choice, about),
            Some(about) => chunk = with_all(chunk, about),
            None => {}
        }
        chunk = chunk.with("choices", Json::list([numbered(choice, index, finished)].into_iter()));
        if self.delivery.with_usage {
            chunk = chunk.with("usage", Json::Value(Value::Null));
        }
        sse::data(chunk.into())
    }
}

impl<D: Dialect> EventWriter for Writer<D> {
    fn event(&mut self, prompt: usize, event: Event) -> Json {
        match event {
            Event::Started(started) => self.start(prompt, &started),
            Event::Delta(delta) if has_output(&delta) || self.delivery.with_token_ids => {
                return self.chunk(prompt, delta, None);
            }
            Event::Delta(_) => {}
            Event::Finished(finished) => {
                let delta = v1::Delta { choice: finished.choice, ..Default::default() };
                return self.chunk(prompt, delta, Some(finished));
            }
            Event::Summary(summary) => self.usage.add(summary),
        }
        Json::NOTHING
    }

    fn ending(mut self) -> Json {
        if !self.delivery.with_usage {
            return Json::raw(DONE);
        }
        self.envelope["choices"] = json!([]);
        self.usage.write(&mut self.envelope);
        Json::concat([sse::data(Json::Value(self.envelope)), Json::raw(DONE)])
    }

    fn failure(self, failure: Failure) -> Json {
        Json::Raw(failure.last_event(Front::OpenAi).into())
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
    json!({
        "id": id,
        "object": object,
        "created": unix_now(),
        "model": started.model,
        "revision": started.revision,
        "system_fingerprint": fingerprint(&started.fingerprint),
    })
}

/// Null where the workers make no promise.
fn fingerprint(text: &str) -> Value {
    Some(text).filter(|text| !text.is_empty()).into()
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
        body["system_fingerprint"] = fingerprint(&sum.fingerprint);
        body["usage"] = json!({
            "prompt_tokens": sum.prompt_tokens,
            "completion_tokens": sum.completion_tokens,
            "total_tokens": sum.prompt_tokens + sum.completion_tokens,
            "prompt_tokens_details": { "cached_tokens": sum.cached_tokens },
            "completion_tokens_details": { "reasoning_tokens": sum.reasoning_tokens },
        });
    }
}
