//! Errors are written with the field names of the gRPC API. This module replaces those with the names that an
//! HTTP request used.

use baton_core::Reason;
use serde_json::{Map, Value};

use crate::api::ImagePlace;
use crate::protocol::http::Failure;

/// Pairs of a gRPC field and its HTTP name, for any route that does not rename the field itself.
const DEFAULT_NAMES: &[(&str, &str)] = &[
    ("chat.allowed_tools", "tool_choice"),
    ("chat.continue_final_message", "continue_final_message"),
    ("chat.single_tool_call", "parallel_tool_calls"),
    ("chat.template_variables", "chat_template_kwargs"),
    ("chat.thinking_budget", "thinking_budget"),
    ("chat.tool_choice", "tool_choice"),
    ("chat.tool_name", "tool_choice"),
    ("chat.tools", "tools"),
    ("chat.truncate_history", "truncate_history"),
    ("chat.omit_generation_prompt", "add_generation_prompt"),
    ("dry.allowed_length", "dry_allowed_length"),
    ("dry.base", "dry_base"),
    ("dry.multiplier", "dry_multiplier"),
    ("inputs", "input"),
    ("max_tokens_per_document", "max_tokens_per_doc"),
    ("omit_bos", "add_special_tokens"),
    ("processed_logprobs", "logprobs_mode"),
    ("prompt_token_ids", "prompt"),
    ("sampling.adaptive", "adaptive"),
    ("sampling.allowed_token_ids", "allowed_token_ids"),
    ("sampling.bad_words", "bad_words"),
    ("sampling.dry", "dry_multiplier"),
    ("sampling.dry.sequence_breakers", "dry_sequence_breakers"),
    ("sampling.frequency_penalty", "frequency_penalty"),
    ("sampling.logit_bias", "logit_bias"),
    ("sampling.lz_penalty", "lz_penalty"),
    ("sampling.presence_penalty", "presence_penalty"),
    ("sampling.repetition_penalty", "repetition_penalty"),
    ("sampling.seed", "seed"),
    ("token_ids", "tokens"),
    ("token_inputs", "input"),
    ("truncate_tokens", "truncate_prompt_tokens"),
];

/// Bounds on the field names that are remembered. No route has more fields, or longer names.
const MAX_FIELDS: usize = 128;
const MAX_NAME_BYTES: usize = 64;

#[derive(Default)]
pub(super) struct FieldNames {
    /// Pairs of a gRPC field and its name on this route. They take precedence over `DEFAULT_NAMES`.
    own: Vec<(&'static str, &'static str)>,
    /// Each image's place in the gRPC request, and its place in the HTTP request.
    images: Vec<(ImagePlace, String)>,
    /// The top-level fields that the request set.
    given: Vec<String>,
}

impl FieldNames {
    pub(super) fn of(body: &Map<String, Value>) -> Self {
        let given = body.iter().filter(|(name, value)| !value.is_null() && name.len() <= MAX_NAME_BYTES);
        Self { given: given.take(MAX_FIELDS).map(|(name, _)| name.clone()).collect(), ..Self::default() }
    }

    pub(super) fn rename(&mut self, grpc: &'static str, http: &'static str) {
        self.own.push((grpc, http));
    }

    pub(super) fn rename_image(&mut self, grpc: ImagePlace, http: String) {
        self.images.push((grpc, http));
    }

    /// Rewrites an error of the gRPC API with the names of this request's fields.
    pub(super) fn apply_to(&self, mut failure: Failure) -> Failure {
        let is_about_a_field =
            matches!(failure.error.reason, Reason::InvalidRequest | Reason::ContextTooLong);
        if is_about_a_field && failure.param.is_none() {
            failure.error.message = self.translate(&failure.error.message);
            failure.param = self.subject(&failure.error.message);
        }
        failure
    }

    /// Replaces the field names in a message. A name such as `stop` is also an ordinary word, so it counts as
    /// a field only at the start.
    fn translate(&self, message: &str) -> String {
        for (grpc, http) in &self.images {
            if let Some(problem) = message.strip_prefix(&grpc.to_string()) {
                return format!("{http}{problem}");
            }
        }
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.';
        let mut translated = String::new();
        for piece in message.split_inclusive(|c| !is_in_name(c)) {
            let word = piece.trim_end_matches(|c| !is_in_name(c));
            let may_be_field = translated.is_empty() || word.contains(['.', '_']);
            let renamed =
                self.own.iter().chain(DEFAULT_NAMES).find(|(grpc, _)| may_be_field && *grpc == word);
            translated.extend([renamed.map_or(word, |(_, http)| http), &piece[word.len()..]]);
        }
        translated
    }

    /// The field that a translated message starts with, if the request set that field.
    fn subject(&self, message: &str) -> Option<String> {
        let path = message.split([' ', ':', ',']).next()?;
        let root = path.split(['.', '[']).next()?;
        self.given.iter().any(|name| name == root).then(|| path.to_owned())
    }
}
