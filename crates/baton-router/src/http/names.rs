//! Puts the names of a request's own fields into errors, which are written with those of the gRPC API.

use serde_json::{Map, Value};

use crate::api::ImagePlace;

/// What the routes call each gRPC field, unless one says otherwise.
const USUAL: [(&str, &str); 32] = [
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

/// More than any route has fields, and longer than any of their names.
const MOST_FIELDS: usize = 128;
const LONGEST_NAME: usize = 64;

#[derive(Default)]
pub(super) struct Names {
    /// Pairs of a gRPC name and this request's, which come before the usual ones.
    own: Vec<(&'static str, &'static str)>,
    /// Where each image is in the gRPC request, and where it is in this one.
    images: Vec<(ImagePlace, String)>,
    /// The top-level fields that the request set.
    given: Vec<String>,
}

impl Names {
    pub(super) fn of(body: &Map<String, Value>) -> Self {
        let given = body.iter().filter(|(name, value)| !value.is_null() && name.len() <= LONGEST_NAME);
        Self { given: given.take(MOST_FIELDS).map(|(name, _)| name.clone()).collect(), ..Self::default() }
    }

    pub(super) fn rename(&mut self, grpc: &'static str, http: &'static str) {
        self.own.push((grpc, http));
    }

    pub(super) fn rename_image(&mut self, grpc: ImagePlace, http: String) {
        self.images.push((grpc, http));
    }

    /// A name such as `stop` is also an ordinary word, so it is taken for a field only at the start.
    pub(super) fn translate(&self, message: &str) -> String {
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
            let renamed = self.own.iter().chain(&USUAL).find(|(grpc, _)| may_be_field && *grpc == word);
            translated.extend([renamed.map_or(word, |(_, http)| http), &piece[word.len()..]]);
        }
        translated
    }

    /// The field of the request that a translated message starts with, if it does.
    pub(super) fn subject(&self, message: &str) -> Option<String> {
        let path = message.split([' ', ':', ',']).next()?;
        let root = path.split(['.', '[']).next()?;
        self.given.iter().any(|name| name == root).then(|| path.to_owned())
    }
}
