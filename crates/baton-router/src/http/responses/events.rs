//! The typed events of a streamed Response.

use std::mem::take;

use baton_proto::v1::generate_response::Event;
use serde_json::{Value, json};

use super::response::{ResponseBuilder, logprobs_json};
use crate::http::blocks::{Blocks, Change, Kind};
use crate::http::json::{Json, Object};
use crate::http::sse::{self, EventWriter};
use crate::protocol::http::Failure;

pub(super) struct Events {
    response: ResponseBuilder,
    blocks: Blocks,
    queue: EventQueue,
}

/// Numbers events, and keeps them until they are sent.
#[derive(Default)]
struct EventQueue {
    next: u64,
    unsent: Vec<Json>,
}

impl EventQueue {
    fn add(&mut self, name: &'static str, mut event: Object) {
        event.fields["type"] = name.into();
        event.fields["sequence_number"] = self.next.into();
        self.next += 1;
        self.unsent.push(sse::named(name, event.into()));
    }

    fn add_response(&mut self, name: &'static str, response: Json) {
        self.add(name, Object::new(json!({})).with("response", response));
    }

    fn send(&mut self) -> Json {
        Json::concat(take(&mut self.unsent))
    }
}

impl Events {
    pub(super) fn new(response: ResponseBuilder) -> Self {
        Self { response, blocks: Blocks::default(), queue: EventQueue::default() }
    }

    fn apply(&mut self, change: Change) {
        let mut logprobs = Vec::new();
        match &change {
            Change::Open(kind) => self.response.open(kind.clone()),
            Change::Append(text) => logprobs = self.response.append(text),
            Change::Close => {}
        }
        let Some((item, earlier)) = self.response.items.split_last() else { return };
        let events = &mut self.queue;
        let is_call = matches!(item.kind, Kind::Call { .. });
        let whole_item =
            |status| Object::new(json!({ "output_index": earlier.len() })).with("item", item.json(status));
        let in_item = |name: &'static str, value: Json| {
            let mut place = json!({ "item_id": item.id, "output_index": earlier.len() });
            if !is_call {
                place["content_index"] = 0.into();
            }
            Object::new(place).with(name, value)
        };
        let text = |text: &str| Json::Value(Value::from(text));
        match (change, &item.kind) {
            (Change::Open(_), _) => {
                events.add("response.output_item.added", whole_item("in_progress"));
                if !is_call {
                    events.add("response.content_part.added", in_item("part", item.part()));
                }
            }
            (Change::Append(more), Kind::Reasoning) => {
                events.add("response.reasoning_text.delta", in_item("delta", text(&more)));
            }
            (Change::Append(more), Kind::Text) => {
                let event = in_item("delta", text(&more)).with("logprobs", logprobs_json(logprobs));
                events.add("response.output_text.delta", event);
            }
            (Change::Append(more), Kind::Call { .. }) => {
                events.add("response.function_call_arguments.delta", in_item("delta", text(&more)));
            }
            (Change::Close, kind) => {
                let all = text(&item.text);
                match kind {
                    Kind::Reasoning => events.add("response.reasoning_text.done", in_item("text", all)),
                    Kind::Text => {
                        let event =
                            in_item("text", all).with("logprobs", logprobs_json(item.logprobs.clone()));
                        events.add("response.output_text.done", event);
                    }
                    Kind::Call { name, .. } => {
                        let event = in_item("arguments", all).with("name", text(name));
                        events.add("response.function_call_arguments.done", event);
                    }
                }
                if !is_call {
                    events.add("response.content_part.done", in_item("part", item.part()));
                }
                events.add("response.output_item.done", whole_item(self.response.final_status()));
            }
        }
    }
}

impl EventWriter for Events {
    fn event(&mut self, _: usize, event: Event) -> Json {
        let mut changes = Vec::new();
        match event {
            Event::Started(started) => {
                self.response.start(&started);
                self.queue.add_response("response.created", self.response.in_progress());
                self.queue.add_response("response.in_progress", self.response.in_progress());
            }
            Event::Delta(mut delta) => {
                self.response.add_logprobs(take(&mut delta.logprobs).into());
                changes = self.blocks.push(delta);
            }
            Event::Finished(finished) => {
                self.response.finish_reason = Some(finished.reason());
                changes = self.blocks.finish();
            }
            Event::Summary(summary) => self.response.summary = Some(summary),
        }
        for change in changes {
            self.apply(change);
        }
        self.queue.send()
    }

    fn ending(mut self) -> Json {
        let name = if self.response.final_status() == "completed" {
            "response.completed"
        } else {
            "response.incomplete"
        };
        self.queue.add_response(name, self.response.into_json(None));
        self.queue.send()
    }

    fn failure(mut self, failure: Failure) -> Json {
        self.queue.add_response("response.failed", self.response.into_json(Some(&failure)));
        self.queue.send()
    }
}
