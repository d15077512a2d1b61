//! An Anthropic message, whole or as events.

use std::sync::Arc;

use baton_proto::v1::finished::Matched;
use baton_proto::v1::generate_response::Event;
use baton_proto::v1::{self, FinishReason};
use serde_json::{Map, Value, json};

use crate::api::Completed;
use crate::http::blocks::{Blocks, Change, Kind};
use crate::http::json::Json;
use crate::http::sse::{self, EventWriter};
use crate::protocol::http::Failure;
use crate::protocol::http::HttpApi;
use crate::telemetry::CallLog;

pub(super) fn whole(Completed { started, choices, summary, .. }: Completed) -> Value {
    let mut choice = choices.into_iter().next().map(|done| done.choice).unwrap_or_default();
    let stop = Stop::of(&choice.finished.take().unwrap_or_default());
    let mut blocks: Vec<(Kind, String)> = Vec::new();
    for change in Blocks::of_choice(choice) {
        match (change, blocks.last_mut()) {
            (Change::Open(kind), _) => blocks.push((kind, String::new())),
            (Change::Append(more), Some((_, text))) => *text += &more,
            _ => {}
        }
    }
    let mut message = empty_message(&started);
    message["content"] = blocks.iter().map(|(kind, text)| block(kind, text)).collect();
    message["stop_reason"] = stop.reason.into();
    message["stop_sequence"] = stop.sequence.into();
    message["usage"] = usage(&summary);
    message
}

fn empty_message(started: &v1::Started) -> Value {
    json!({
        "id": format!("msg_{}", started.request_id),
        "type": "message",
        "role": "assistant",
        "model": started.model,
        "revision": started.revision,
        "content": [],
        "stop_reason": null,
        "stop_sequence": null,
        "usage": { "input_tokens": started.prompt_tokens, "output_tokens": 0 },
    })
}

fn block(kind: &Kind, text: &str) -> Value {
    match kind {
        // The signature is empty, since a caller may write any reasoning into its history.
        Kind::Reasoning => json!({ "type": "thinking", "thinking": text, "signature": "" }),
        Kind::Text => json!({ "type": "text", "text": text }),
        Kind::Call { id, name } => {
            // `input` must be an object, so a call that was cut off gets an empty one.
            let input: Map<String, Value> = serde_json::from_str(text).unwrap_or_default();
            json!({ "type": "tool_use", "id": id, "name": name, "input": input })
        }
    }
}

/// Anthropic's `input_tokens` leaves out the tokens that came from the cache.
fn usage(summary: &v1::Summary) -> Value {
    json!({
        "input_tokens": summary.prompt_tokens - summary.cached_tokens,
        "cache_read_input_tokens": summary.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": summary.completion_tokens,
    })
}

#[derive(Default)]
struct Stop {
    reason: &'static str,
    sequence: Option<String>,
}

impl Stop {
    fn of(finished: &v1::Finished) -> Self {
        let reason = match (finished.reason(), &finished.matched) {
            (_, Some(Matched::Stop(text))) => {
                return Self { reason: "stop_sequence", sequence: Some(text.clone()) };
            }
            (FinishReason::MaxTokens, _) => "max_tokens",
            (FinishReason::ContextFull, _) => "model_context_window_exceeded",
            (FinishReason::ToolCalls, _) => "tool_use",
            _ => "end_turn",
        };
        Self { reason, sequence: None }
    }
}

pub(super) struct Events {
    log: Arc<CallLog>,
    blocks: Blocks,
    /// The index of the open block, or else of the next.
    index: usize,
    /// The `type` of the open block's deltas.
    delta_type: &'static str,
    /// The field of those deltas that holds their text.
    delta_field: &'static str,
    stop: Stop,
}

fn event(name: &'static str, mut fields: Value) -> Json {
    fields["type"] = name.into();
    sse::named(name, Json::Value(fields))
}

impl Events {
    pub(super) fn new(log: Arc<CallLog>) -> Self {
        Self {
            log,
            blocks: Blocks::default(),
            index: 0,
            delta_type: "",
            delta_field: "",
            stop: Stop::default(),
        }
    }

    fn apply(&mut self, change: Change) -> Json {
        let index = self.index;
        match change {
            Change::Open(kind) => {
                (self.delta_type, self.delta_field) = match kind {
                    Kind::Reasoning => ("thinking_delta", "thinking"),
                    Kind::Text => ("text_delta", "text"),
                    Kind::Call { .. } => ("input_json_delta", "partial_json"),
                };
                event("content_block_start", json!({ "index": index, "content_block": block(&kind, "") }))
            }
            Change::Append(text) => {
                let field = self.delta_field;
                event(
                    "content_block_delta",
                    json!({ "index": index, "delta": { "type": self.delta_type, field: text } }),
                )
            }
            Change::Close => {
                self.index += 1;
                event("content_block_stop", json!({ "index": index }))
            }
        }
    }
}

impl EventWriter for Events {
    fn event(&mut self, _: usize, next: Event) -> Json {
        let changes = match next {
            Event::Started(started) => {
                return event("message_start", json!({ "message": empty_message(&started) }));
            }
            Event::Delta(delta) => self.blocks.push(delta),
            Event::Finished(finished) => {
                self.stop = Stop::of(&finished);
                self.blocks.finish()
            }
            Event::Summary(summary) => {
                let delta = json!({ "stop_reason": self.stop.reason, "stop_sequence": self.stop.sequence });
                let timings = self.log.timings().json();
                return event(
                    "message_delta",
                    json!({ "delta": delta, "usage": usage(&summary), "timings": timings }),
                );
            }
        };
        Json::concat(changes.into_iter().map(|change| self.apply(change)).collect::<Vec<_>>())
    }

    fn ending(self) -> Json {
        event("message_stop", json!({}))
    }

    fn failure(self, failure: Failure) -> Json {
        Json::Raw(failure.last_event(HttpApi::Anthropic).into())
    }
}
