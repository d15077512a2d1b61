//! Builds a Response as it is generated. A stream needs this too, since its last event holds the whole
//! Response.

use std::mem::take;
use std::sync::Arc;

use axum::body::Bytes;
use baton_proto::v1::{self, FinishReason};
use serde_json::{Value, json};

use crate::api::{Call, Logprobs};
use crate::http::blocks::Kind;
use crate::http::json::{Json, Object, logprob_list};
use crate::memory::Charge;
use crate::protocol::http::Failure;
use crate::telemetry::CallLog;
use crate::time::unix_now;

/// The request's settings that a Response repeats, as names and serialized JSON.
pub(super) type Settings = Vec<(&'static str, Bytes)>;

pub(super) struct ResponseBuilder {
    settings: Settings,
    request_id: String,
    model: String,
    revision: String,
    created_at: i64,
    pub(super) items: Vec<Item>,
    /// The log-probs that have not yet been attached to a text item.
    unplaced_logprobs: Vec<Logprobs>,
    pub(super) finish_reason: Option<FinishReason>,
    pub(super) summary: Option<v1::Summary>,
    charge: Charge,
    log: Arc<CallLog>,
}

pub(super) struct Item {
    pub(super) id: String,
    pub(super) kind: Kind,
    /// The item's text or, for a tool call, its arguments.
    pub(super) text: String,
    pub(super) logprobs: Vec<Logprobs>,
}

impl ResponseBuilder {
    pub(super) fn new(settings: Settings, call: &Call) -> Self {
        let charge = call.account.charge(settings.iter().map(|(_, json)| json.len()).sum());
        Self {
            settings,
            request_id: String::new(),
            model: String::new(),
            revision: String::new(),
            created_at: unix_now(),
            items: Vec::new(),
            unplaced_logprobs: Vec::new(),
            finish_reason: None,
            summary: None,
            charge,
            log: Arc::clone(&call.log),
        }
    }

    pub(super) fn start(&mut self, started: &v1::Started) {
        self.request_id.clone_from(&started.request_id);
        self.model.clone_from(&started.model);
        self.revision.clone_from(&started.revision);
    }

    pub(super) fn open(&mut self, kind: Kind) {
        let prefix = match kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } => "fc",
        };
        let id = format!("{prefix}_{}_{}", self.request_id, self.items.len());
        self.charge.add(size_of::<Item>() + id.len());
        self.items.push(Item { id, kind, text: String::new(), logprobs: Vec::new() });
    }

    pub(super) fn add_logprobs(&mut self, logprobs: Logprobs) {
        if !logprobs.is_empty() {
            self.charge.add(size_of::<Logprobs>() + logprobs.encoded().len());
            self.unplaced_logprobs.push(logprobs);
        }
    }

    /// Appends to the last item. A text item also takes the unplaced log-probs, which are returned as well.
    pub(super) fn append(&mut self, text: &str) -> Vec<Logprobs> {
        let Some(item) = self.items.last_mut() else { return Vec::new() };
        self.charge.add(text.len());
        item.text += text;
        let logprobs = if item.kind == Kind::Text { take(&mut self.unplaced_logprobs) } else { Vec::new() };
        item.logprobs.extend(logprobs.iter().cloned());
        logprobs
    }

    fn is_cut_off(&self) -> bool {
        matches!(self.finish_reason, Some(FinishReason::MaxTokens | FinishReason::ContextFull))
    }

    /// The status of the finished Response, and of its last item.
    pub(super) fn final_status(&self) -> &'static str {
        if self.is_cut_off() { "incomplete" } else { "completed" }
    }

    /// The Response before its first item.
    pub(super) fn in_progress(&self) -> Json {
        self.object("in_progress").with("output", Json::raw("[]")).into()
    }

    /// The finished Response or, with a `failure`, the failed one.
    pub(super) fn into_json(mut self, failure: Option<&Failure>) -> Json {
        let mut response = self.object(if failure.is_some() { "failed" } else { self.final_status() });
        response.fields["error"] = failure.map(Failure::responses_error).into();
        response.fields["usage"] = self.summary.as_ref().map(usage).into();
        response.fields["timings"] = self.log.timings().json();
        if self.is_cut_off() {
            response.fields["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        let last_status = if failure.is_some() { "incomplete" } else { self.final_status() };
        let items = take(&mut self.items);
        let charge = self.charge;
        let count = items.len();
        let items = items.into_iter().enumerate().map(move |(index, item)| {
            // The closure owns the charge, so the memory stays counted while the reply is written.
            let _kept = &charge;
            item.json(if index + 1 == count { last_status } else { "completed" })
        });
        response.with("output", Json::list(items)).into()
    }

    fn object(&self, status: &str) -> Object {
        let fields = json!({
            "id": format!("resp_{}", self.request_id),
            "object": "response",
            "created_at": self.created_at,
            "model": self.model,
            "revision": self.revision,
            "status": status,
            "store": false,
            "error": null,
            "incomplete_details": null,
            "usage": null,
        });
        self.settings
            .iter()
            .fold(Object::new(fields), |object, (name, json)| object.with(name, Json::Raw(json.clone())))
    }
}

impl Item {
    /// The item as JSON. With the status "in_progress" its content is empty.
    pub(super) fn json(&self, status: &str) -> Json {
        let mut item = Object::new(match &self.kind {
            Kind::Reasoning => json!({ "type": "reasoning", "summary": [] }),
            Kind::Text => json!({ "type": "message", "role": "assistant" }),
            Kind::Call { id, name } => {
                json!({ "type": "function_call", "call_id": id, "name": name, "arguments": self.text })
            }
        });
        item.fields["id"] = self.id.as_str().into();
        item.fields["status"] = status.into();
        if matches!(self.kind, Kind::Call { .. }) {
            return item.into();
        }
        let content = (status != "in_progress").then(|| self.part());
        item.with("content", Json::list(content.into_iter())).into()
    }

    /// The single part in the content of a message or of a reasoning item.
    pub(super) fn part(&self) -> Json {
        if self.kind == Kind::Reasoning {
            return Json::Value(json!({ "type": "reasoning_text", "text": self.text }));
        }
        let part = Object::new(json!({ "type": "output_text", "text": self.text, "annotations": [] }));
        part.with("logprobs", logprobs_json(self.logprobs.clone())).into()
    }
}

pub(super) fn logprobs_json(logprobs: Vec<Logprobs>) -> Json {
    logprob_list(logprobs.into_iter().flatten())
}

fn usage(summary: &v1::Summary) -> Value {
    json!({
        "input_tokens": summary.prompt_tokens,
        "input_tokens_details": { "cached_tokens": summary.cached_tokens, "cache_write_tokens": 0 },
        "output_tokens": summary.completion_tokens,
        "output_tokens_details": { "reasoning_tokens": summary.reasoning_tokens },
        "total_tokens": summary.prompt_tokens + summary.completion_tokens,
    })
}
