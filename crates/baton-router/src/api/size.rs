//! Estimates of the memory that requests and jobs take.

use baton_proto::v1;
use prost::Message;

use super::Call;
use crate::json_size::JsonSize;
use crate::memory::Charge;

/// The bytes of one token of a job: its id, and its share of the page hashes.
pub(super) const TOKEN_BYTES: usize = 6;
/// The overhead of a decoded message, tool or string in a list, apart from its text.
pub(super) const ENTRY_BYTES: usize = 160;
/// The bytes of a choice's output state machine, with the text that it may hold back.
const CHOICE_BYTES: usize = 2 << 10;
/// The bytes of matching tables for each byte of a stop string.
const STOP_TABLE_BYTES: usize = 6;

/// The size of a decoded request.
#[derive(Clone, Copy)]
pub(crate) struct RequestSize {
    pub(crate) bytes: usize,
    /// The JSON strings in the request that have yet to be parsed.
    pub(crate) json: JsonSize,
    /// The size of the request's image files. They are charged separately, and are not part of `bytes`.
    pub(crate) file_bytes: usize,
}

impl RequestSize {
    pub(crate) fn plain(bytes: usize) -> Self {
        Self { bytes, json: JsonSize::default(), file_bytes: 0 }
    }

    /// The size of a request whose lists hold this many `numbers`, and this many other `entries`.
    pub(super) fn of(request: &impl Message, numbers: usize, entries: usize) -> Self {
        Self::plain(request.encoded_len() + size_of::<u32>() * numbers + ENTRY_BYTES * entries)
    }

    pub(crate) fn of_generate(request: &v1::GenerateRequest) -> Self {
        let received = request.resume.iter().flat_map(|resume| &resume.choices);
        let resumed: usize = received.clone().map(|one| one.token_ids.len() + one.unmask_steps.len()).sum();
        let numbers = request.prompt_token_ids.len() + request.stop_token_ids.len() + resumed;
        let entries = request.stop.len() + received.count();
        let size = Self::of(request, numbers, entries).with_sampling(request.sampling.as_ref());
        size.with_conversation(&request.messages, request.chat.as_ref())
    }

    pub(super) fn of_score(request: &v1::ScoreRequest) -> Self {
        Self::of(request, request.prompt_token_ids.len(), 0).with_sampling(request.sampling.as_ref())
    }

    fn with_sampling(self, sampling: Option<&v1::Sampling>) -> Self {
        let Some(v1::Sampling { allowed_token_ids, bad_words, .. }) = sampling else { return self };
        let lists = size_of_val(allowed_token_ids.as_slice()) + ENTRY_BYTES * bad_words.len();
        Self { bytes: self.bytes + lists, ..self }
    }

    pub(super) fn with_conversation(self, messages: &[v1::Message], chat: Option<&v1::ChatOptions>) -> Self {
        let lists: usize =
            messages.iter().map(|message| message.tool_calls.len() + message.parts.len()).sum();
        let entries = messages.len() + lists + chat.map_or(0, |chat| chat.tools.len());
        Self { bytes: self.bytes + ENTRY_BYTES * entries, json: conversation_json(messages, chat), ..self }
    }
}

impl Call {
    /// Charges for requests that are waiting to be started.
    pub(crate) fn charge_requests(&self, requests: &[v1::GenerateRequest]) -> Charge {
        self.account.charge(requests.iter().map(|request| RequestSize::of_generate(request).bytes).sum())
    }
}

/// Measures the JSON in a conversation: the arguments of earlier calls, the tools' schemas and the template's
/// variables.
pub(super) fn conversation_json(messages: &[v1::Message], chat: Option<&v1::ChatOptions>) -> JsonSize {
    let arguments = messages.iter().flat_map(|message| &message.tool_calls).map(|call| &call.arguments);
    let schemas = chat.iter().flat_map(|chat| &chat.tools).map(|tool| &tool.parameters);
    let texts = arguments.chain(schemas).chain(chat.map(|chat| &chat.template_variables));
    JsonSize::of(texts.filter(|text| !text.is_empty()).map(String::as_bytes))
}

/// The memory that a generation holds while it runs, apart from its tokens. `settings` is its request without
/// the input.
pub(super) fn generation_bytes(settings: &v1::GenerateRequest, choices: usize) -> usize {
    let stop_bytes: usize = settings.stop.iter().map(String::len).sum();
    RequestSize::of_generate(settings).bytes + STOP_TABLE_BYTES * stop_bytes + CHOICE_BYTES * choices
}

/// The memory of an event before it is encoded. A log-prob takes seven times its size on the wire.
pub(crate) fn event_bytes(event: &v1::generate_response::Event) -> usize {
    let v1::generate_response::Event::Delta(delta) = event else { return event.encoded_len() };
    let logprobs: usize = delta.logprobs.iter().map(|logprob| 1 + logprob.top.len()).sum();
    delta.encoded_len() + ENTRY_BYTES * (1 + logprobs)
}
