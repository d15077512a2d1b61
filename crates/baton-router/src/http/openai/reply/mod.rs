//! Runs a request's generations, and writes the reply whole or as server-sent events.

mod chunks;

use std::mem::take;
use std::sync::Arc;

use axum::body::Bytes;
use axum::response::{IntoResponse, Response};
use baton_proto::v1;
use futures::FutureExt;
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::request::ReplyOptions;
use super::{echo, prompt_scores};
use crate::api::{Call, Completed, CompletedChoice, Logprobs};
use crate::http::json::{Json, Object, shared};
use crate::http::route::RouteContext;
use crate::http::sse;
use crate::memory::Charge;
use crate::protocol::http::Result;
use crate::time::unix_now;
use chunks::ChunkWriter;

/// How one route writes its choices.
pub(super) trait ChoiceFormat: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether vLLM's fields about the prompt go into each choice, or beside the list of choices.
    const HAS_PROMPT_IN_CHOICES: bool;

    /// A whole choice, without its index and finish reason.
    fn whole(&mut self, index: usize, choice: v1::Choice, logprobs: Logprobs) -> Object;

    /// The next streamed piece of a choice, without its index and finish reason.
    fn piece(&mut self, index: usize, delta: v1::Delta) -> Object;
}

/// Runs one request for each prompt, and writes the reply. Choices are numbered in the order of the prompts.
pub(super) async fn generate<D: ChoiceFormat>(
    route: &RouteContext,
    requests: Vec<v1::GenerateRequest>,
    reply_options: ReplyOptions,
    format: D,
) -> Result<Response> {
    let RouteContext { api, call, .. } = route;
    if reply_options.is_streamed {
        let writer = ChunkWriter::new(call, requests[0].n.unwrap_or(1) as usize, reply_options, format);
        return sse::generate(route, requests, writer).await;
    }
    let scoring = echo::scoring(&requests[0]);
    let mut requests = requests.into_iter();
    let first = requests.next().unwrap_or_default();
    // The later prompts wait until a worker has taken the first. Only the first can be refused by a quota.
    let later_charge = call.charge_requests(requests.as_slice());
    let charge = Arc::new(call.account.charge(0));
    let admitted = Call { is_admitted: true, ..call.clone() };
    let first = api.begin_complete(call, first, &charge).await?.finish().boxed();
    drop(later_charge);
    let later = requests.map(|request| api.complete(&admitted, request, &charge).boxed());
    let completed = try_join_all([first].into_iter().chain(later).collect::<Vec<_>>()).await?;
    let route = RouteContext { call: admitted, ..route.clone() };
    whole(&route, Replies { completed, scoring, charge }, reply_options, format).await
}

/// The collected generations of a request.
pub(super) struct Replies {
    /// One for each prompt.
    pub(super) completed: Vec<Completed>,
    /// The settings with which the prompts are scored, if the request has `prompt_logprobs`.
    pub(super) scoring: v1::ScoreRequest,
    /// The memory of the generations, which is held until the last choice has been written.
    pub(super) charge: Arc<Charge>,
}

/// The fields that vLLM adds about a prompt, as names and serialized JSON.
type PromptFields = Vec<(&'static str, Bytes)>;

fn with_all(object: Object, fields: &PromptFields) -> Object {
    fields.iter().fold(object, |object, (name, json)| object.with(name, Json::Raw(json.clone())))
}

fn prompt_token_ids(ids: &[u32], charge: &Charge) -> (&'static str, Bytes) {
    let json = shared(&ids);
    charge.add(json.len());
    ("prompt_token_ids", json)
}

pub(super) async fn whole<D: ChoiceFormat>(
    route: &RouteContext,
    Replies { completed, scoring, charge }: Replies,
    reply_options: ReplyOptions,
    mut format: D,
) -> Result<Response> {
    let mut envelope = envelope::<D>(D::OBJECT, &completed[0].started);
    let mut usage = Usage::default();
    let mut choices = Vec::new();
    let mut beside_choices = PromptFields::new();
    let mut call = route.call.clone();
    for reply in completed {
        let mut about = PromptFields::new();
        let ids = reply.started.prompt_token_ids;
        about.extend(reply_options.with_token_ids.then(|| prompt_token_ids(&ids, &charge)));
        if let Some(top_logprobs) = reply_options.prompt_logprobs {
            let request = v1::ScoreRequest { prompt_token_ids: ids, top_logprobs, ..scoring.clone() };
            about.push((
                "prompt_logprobs",
                prompt_scores::list(&route.api, &call, request, reply.media, &charge).await?,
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
        // The closure owns the charge, so the memory stays counted while the reply is written.
        let _kept = &charge;
        let CompletedChoice { mut choice, logprobs } = choice;
        let finished = choice.finished.take();
        let token_ids = take(&mut choice.token_ids);
        let choice = with_all(format.whole(index, choice, logprobs), &about);
        numbered(with_token_ids(choice, &token_ids, reply_options), index, finished)
    });
    usage.write(&mut envelope);
    envelope["timings"] = call.log.timings().json();
    let reply = with_all(Object::new(envelope), &beside_choices).with("choices", Json::list(choices));
    Ok(Json::from(reply).into_response())
}

fn with_token_ids(choice: Object, ids: &[u32], reply_options: ReplyOptions) -> Object {
    if reply_options.with_token_ids { choice.with("token_ids", Json::Raw(shared(&ids))) } else { choice }
}

fn envelope<D: ChoiceFormat>(object: &str, started: &v1::Started) -> Value {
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

/// The `system_fingerprint`. It is null if the workers do not promise identical results.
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
