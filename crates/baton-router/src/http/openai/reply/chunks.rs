//! Writes a streamed chat or text completion as chunks.

use std::collections::{HashMap, HashSet};
use std::mem::take;
use std::sync::Arc;

use baton_proto::v1;
use baton_proto::v1::generate_response::Event;
use serde_json::{Value, json};

use super::{
    ChoiceFormat, PromptFields, ReplyOptions, Usage, envelope, numbered, prompt_token_ids, with_all,
    with_token_ids,
};
use crate::api::Call;
use crate::http::json::{Json, Object};
use crate::http::sse::{self, EventWriter};
use crate::memory::Charge;
use crate::protocol::http::{Failure, HttpApi};
use crate::telemetry::CallLog;

const DONE: &str = "data: [DONE]\n\n";

pub(super) struct ChunkWriter<D> {
    /// The fields that every chunk has. Null until the first prompt has started.
    envelope: Value,
    /// The number of choices of each prompt.
    n: usize,
    /// The fields about each prompt, by its number. The first chunk of each choice carries them.
    prompts: HashMap<usize, PromptFields>,
    /// The choices that have had a chunk.
    begun: HashSet<usize>,
    usage: Usage,
    charge: Charge,
    log: Arc<CallLog>,
    reply_options: ReplyOptions,
    format: D,
}

impl<D: ChoiceFormat> ChunkWriter<D> {
    /// `n` is the number of choices of each prompt.
    pub(super) fn new(call: &Call, n: usize, reply_options: ReplyOptions, format: D) -> Self {
        Self {
            envelope: Value::Null,
            n,
            prompts: HashMap::new(),
            begun: HashSet::new(),
            usage: Usage::default(),
            charge: call.account.charge(0),
            log: Arc::clone(&call.log),
            reply_options,
            format,
        }
    }

    fn start(&mut self, prompt: usize, started: &v1::Started) {
        if self.envelope.is_null() {
            self.envelope = envelope::<D>(D::CHUNK_OBJECT, started);
        }
        if self.reply_options.with_token_ids {
            self.prompts.insert(prompt, vec![prompt_token_ids(&started.prompt_token_ids, &self.charge)]);
        }
    }

    fn chunk(&mut self, prompt: usize, mut delta: v1::Delta, finished: Option<v1::Finished>) -> Json {
        let index = prompt * self.n + delta.choice as usize;
        let token_ids = take(&mut delta.token_ids);
        let mut choice = with_token_ids(self.format.piece(index, delta), &token_ids, self.reply_options);
        let mut chunk = Object::new(self.envelope.clone());
        // Without a usage chunk, the stream's last chunk is one that finishes a choice. An extra chunk with no
        // choices would break clients that read `choices[0]`.
        if finished.is_some() {
            chunk.fields["timings"] = self.log.timings().json();
        }
        match self.prompts.get(&prompt).filter(|_| self.begun.insert(index)) {
            Some(about) if D::HAS_PROMPT_IN_CHOICES => choice = with_all(choice, about),
            Some(about) => chunk = with_all(chunk, about),
            None => {}
        }
        chunk = chunk.with("choices", Json::list([numbered(choice, index, finished)].into_iter()));
        if self.reply_options.with_usage {
            chunk = chunk.with("usage", Json::Value(Value::Null));
        }
        sse::data(chunk.into())
    }
}

impl<D: ChoiceFormat> EventWriter for ChunkWriter<D> {
    fn event(&mut self, prompt: usize, event: Event) -> Json {
        match event {
            Event::Started(started) => self.start(prompt, &started),
            Event::Delta(delta) if has_output(&delta) || self.reply_options.with_token_ids => {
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
        if !self.reply_options.with_usage {
            return Json::raw(DONE);
        }
        self.envelope["choices"] = json!([]);
        self.usage.write(&mut self.envelope);
        self.envelope["timings"] = self.log.timings().json();
        Json::concat([sse::data(Json::Value(self.envelope)), Json::raw(DONE)])
    }

    fn failure(self, failure: Failure) -> Json {
        Json::Raw(failure.last_event(HttpApi::OpenAi).into())
    }
}

fn has_output(delta: &v1::Delta) -> bool {
    !(delta.text.is_empty()
        && delta.reasoning.is_empty()
        && delta.tool_calls.is_empty()
        && delta.logprobs.is_empty())
}
