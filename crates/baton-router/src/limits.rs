//! The sizes and counts that one request or one caller may reach. `docs/limits.md` states them.

use baton_core::{Error, Result};

use crate::json_size::JsonSize;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// The size of one request message, apart from its images. This also bounds prompts and the text of messages.
pub(crate) const MESSAGE_BYTES: usize = baton_proto::MAX_TEXT_BYTES;
/// Health checks need no API key and name only a service, so their limit is small.
pub(crate) const HEALTH_MESSAGE_BYTES: usize = KIB;
/// The calls that one connection may have open. HTTP/2 clients hold further ones back.
pub(crate) const STREAMS_PER_CONNECTION: u32 = 4096;

/// The length of any name or id: a model, tenant, salt, request, tool or generation of a Session. It also
/// applies to a bad word.
pub(crate) const NAME_BYTES: Limit = Limit::bytes(256);
pub(crate) const MESSAGES: Limit = Limit::entries(16_384);
pub(crate) const TOOLS: Limit = Limit::entries(512);
/// All the tools' schemas together.
pub(crate) const TOOL_SCHEMA_BYTES: Limit = Limit::bytes(MIB);
pub(crate) const TEMPLATE_VARIABLES_BYTES: Limit = Limit::bytes(MIB);
/// Stop strings, and DRY's sequence breakers.
pub(crate) const STRINGS: Limit = Limit::entries(64);
pub(crate) const STRING_BYTES: Limit = Limit::bytes(KIB);
pub(crate) const BAD_WORDS: Limit = Limit::entries(1024);
pub(crate) const ALLOWED_TOKENS: Limit = Limit::entries(256 * 1024);
pub(crate) const STOP_TOKENS: Limit = Limit::entries(1024);
pub(crate) const BIAS_ENTRIES: Limit = Limit::entries(16_384);
/// The inputs of Embed, and the documents of Rerank.
pub(crate) const INPUTS: Limit = Limit::entries(2048);
pub(crate) const DETOKENIZE_TOKENS: Limit = Limit::entries(1024 * 1024);
/// A larger prompt must fit the context, even if it is only counted or is to be truncated.
pub(crate) const ALWAYS_TOKENIZED_BYTES: usize = 2 * MIB;
/// The values in an HTTP body, or in all the JSON of a conversation.
const JSON_VALUES: Limit = Limit { most: 1024 * 1024, unit: "JSON values" };
/// An HTTP body, by the estimate of [`JsonSize`].
pub(crate) const PARSED_BODY_BYTES: Limit = Limit::parsed(96 * MIB);
/// The JSON of a conversation. This is lower than a body's limit, since a chat template needs several copies.
pub(crate) const PARSED_CONVERSATION_BYTES: Limit = Limit::parsed(48 * MIB);
pub(crate) const RESUME_TOKEN_BYTES: Limit = Limit::bytes(2 * KIB);
/// The generations that run at once on one Session.
pub(crate) const SESSION_GENERATIONS: usize = 1024;
/// The output of a reply that is not streamed, and so is held whole in memory.
pub(crate) const REPLY_BYTES: usize = 32 * MIB;
/// The most of a reply that is handed to its connection at once.
pub(crate) const PIECE_BYTES: usize = 32 * KIB;

/// The limit on one field, with the unit that its error message names.
#[derive(Clone, Copy)]
pub(crate) struct Limit {
    most: usize,
    unit: &'static str,
}

impl Limit {
    const fn bytes(most: usize) -> Self {
        Self { most, unit: "bytes" }
    }

    const fn entries(most: usize) -> Self {
        Self { most, unit: "entries" }
    }

    const fn parsed(most: usize) -> Self {
        Self { most, unit: "bytes once parsed, in which lists, objects and depth weigh most" }
    }

    pub(crate) fn allows(self, size: usize) -> bool {
        size <= self.most
    }

    pub(crate) fn check(self, field: &str, size: usize) -> Result<()> {
        let Self { most, unit } = self;
        if !self.allows(size) {
            return Err(Error::invalid(format!("{field} has {size} {unit}; the limit is {most}")));
        }
        Ok(())
    }
}

/// Checks each `(field, value)` against [`NAME_BYTES`].
pub(crate) fn check_names<const N: usize>(names: [(&str, &str); N]) -> Result<()> {
    names.into_iter().try_for_each(|(field, name)| NAME_BYTES.check(field, name.len()))
}

/// Checks a list of stop strings or sequence breakers.
pub(crate) fn check_strings(field: &str, strings: &[String]) -> Result<()> {
    STRINGS.check(field, strings.len())?;
    match strings.iter().enumerate().max_by_key(|(_, string)| string.len()) {
        Some((index, longest)) => STRING_BYTES.check(&format!("{field}[{index}]"), longest.len()),
        None => Ok(()),
    }
}

/// Checks JSON before it is parsed.
pub(crate) fn check_json(field: &str, size: JsonSize, parsed_bytes: Limit) -> Result<()> {
    JSON_VALUES.check(field, size.values)?;
    parsed_bytes.check(field, size.parsed_bytes)
}
