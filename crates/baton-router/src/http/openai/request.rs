//! The fields that chat and text completions share.

use baton_core::MAX_TOP_LOGPROBS;
use baton_proto::v1;

use crate::http::constraint::{self, ConstraintField};
use crate::http::fields::Fields;
use crate::http::settings;
use crate::protocol::http::Result;

/// How the caller takes the reply.
#[derive(Clone, Copy)]
pub(super) struct ReplyOptions {
    pub(super) is_streamed: bool,
    /// Whether a stream ends with a chunk that holds the usage.
    pub(super) with_usage: bool,
    pub(super) with_token_ids: bool,
    /// If set, the prompt is scored, with this many alternatives at each token.
    pub(super) prompt_logprobs: Option<u32>,
}

/// Reads the shared fields into a request that has no input yet.
pub(super) fn translate(fields: &mut Fields) -> Result<(v1::GenerateRequest, ReplyOptions)> {
    fields.ignore(&settings::IGNORED_OPENAI_FIELDS);
    let reply_options = reply_options(fields)?;
    let older = fields.take("max_tokens")?;
    let newer = fields.take("max_completion_tokens")?;
    if newer.is_some() {
        fields.names.rename("max_tokens", "max_completion_tokens");
    }
    let format = response_format(fields.object("response_format")?)?;
    let request = v1::GenerateRequest {
        max_tokens: newer.or(older),
        stop: fields.one_or_many("stop")?,
        n: fields.take("n")?,
        constraint: constraint::read(fields, format)?,
        return_prompt_token_ids: reply_options.with_token_ids || reply_options.prompt_logprobs.is_some(),
        processed_logprobs: settings::processes_logprobs(fields)?,
        ..settings::request(fields)?
    };
    Ok((request, reply_options))
}

fn reply_options(fields: &mut Fields) -> Result<ReplyOptions> {
    let is_streamed = fields.take_or_default("stream")?;
    let prompt_logprobs = fields.take::<u32>("prompt_logprobs")?;
    if let Some(count) = prompt_logprobs.filter(|&count| count > MAX_TOP_LOGPROBS) {
        return Err(
            fields.error_at("prompt_logprobs", &format!("is {count}; it must be at most {MAX_TOP_LOGPROBS}"))
        );
    }
    if is_streamed && prompt_logprobs.is_some() {
        return Err(fields
            .error_at("prompt_logprobs", "is set, but a stream has no place for them; leave stream out"));
    }
    Ok(ReplyOptions {
        is_streamed,
        with_usage: fields.object("stream_options")?.take_or_default("include_usage")?,
        with_token_ids: fields.take_or_default("return_token_ids")?,
        prompt_logprobs,
    })
}

fn response_format(mut format: Fields) -> Result<Option<ConstraintField>> {
    match format.one_of("type", &["text", "json_object", "json_schema"])? {
        None if !format.peek("json_schema").is_null() => Err(format.error_at("type", "is missing")),
        Some("json_object") => Ok(Some(constraint::any_object("response_format"))),
        Some("json_schema") => {
            constraint::schema_of(&mut format.object("json_schema")?, "response_format.json_schema.schema")
                .map(Some)
        }
        _ => Ok(None),
    }
}
