//! The fields that all the routes which generate have in common.

use std::collections::HashMap;

use baton_proto::v1;

use super::fields::Fields;
use crate::protocol::http::Result;

/// The fields of OpenAI's routes that have no effect in Baton.
pub(super) const IGNORED_OPENAI_FIELDS: [&str; 7] = [
    "user",
    "metadata",
    "store",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
];

/// Reads the shared fields. The input, length, stop strings and constraint are left unset, since each API
/// names those differently.
pub(super) fn request(fields: &mut Fields) -> Result<v1::GenerateRequest> {
    Ok(v1::GenerateRequest {
        model: fields.take_or_default("model")?,
        revision: fields.revision.clone(),
        sampling: Some(sampling(fields)?),
        min_tokens: fields.take_or_default("min_tokens")?,
        stop_token_ids: fields.take_or_default("stop_token_ids")?,
        ignore_eos: fields.take_or_default("ignore_eos")?,
        stop_on_repetition: fields.take_or_default("stop_on_repetition")?,
        include_stop: fields.take_or_default("include_stop_str_in_output")?,
        keep_special_tokens: fields.take("skip_special_tokens")? == Some(false),
        truncate_prompt_tokens: truncation(fields)?,
        lenient_schemas: fields.take_or_default("lenient_schemas")?,
        priority: priority(fields)?.into(),
        cache_salt: fields.take_or_default("cache_salt")?,
        request_id: fields.request_id.clone(),
        ..Default::default()
    })
}

/// Whether the request asks for processed log-probs. The field's name and values are those of vLLM's flag.
pub(super) fn processes_logprobs(fields: &mut Fields) -> Result<bool> {
    let mode = fields.one_of("logprobs_mode", &["raw_logprobs", "processed_logprobs"])?;
    Ok(mode == Some("processed_logprobs"))
}

/// Reads `truncate_prompt_tokens`. As in vLLM, -1 keeps as many tokens as fit.
pub(super) fn truncation(fields: &mut Fields) -> Result<Option<u32>> {
    count(fields, "truncate_prompt_tokens", u32::MAX)
}

/// Reads a count, in which -1 stands for the value `unlimited`.
fn count(fields: &mut Fields, name: &str, unlimited: u32) -> Result<Option<u32>> {
    if fields.peek(name) == -1 { Ok(fields.take_value(name).map(|_| unlimited)) } else { fields.take(name) }
}

fn sampling(fields: &mut Fields) -> Result<v1::Sampling> {
    // OpenAI's seeds are signed.
    let seed = if fields.peek("seed").is_i64() {
        fields.take("seed")?.map(i64::cast_unsigned)
    } else {
        fields.take("seed")?
    };
    Ok(v1::Sampling {
        temperature: fields.take("temperature")?,
        top_k: count(fields, "top_k", 0)?,
        top_p: fields.take("top_p")?,
        min_p: fields.take("min_p")?,
        seed,
        repetition_penalty: fields.take("repetition_penalty")?,
        frequency_penalty: fields.take("frequency_penalty")?,
        presence_penalty: fields.take("presence_penalty")?,
        lz_penalty: fields.take("lz_penalty")?,
        dry: dry(fields)?,
        logit_bias: fields.take_or_default::<HashMap<u32, f32>>("logit_bias")?.into_iter().collect(),
        adaptive: fields.take_or_default("adaptive")?,
        ignore_model_defaults: false,
        bad_words: fields.take_or_default("bad_words")?,
        allowed_token_ids: match fields.take::<Vec<u32>>("allowed_token_ids")? {
            Some(ids) if ids.is_empty() => {
                return Err(fields.error_at("allowed_token_ids", "is empty, which allows nothing"));
            }
            ids => ids.unwrap_or_default(),
        },
    })
}

/// Reads the DRY penalty, whose fields are named as in llama.cpp.
fn dry(fields: &mut Fields) -> Result<Option<v1::Dry>> {
    let dry = v1::Dry {
        multiplier: fields.take_or_default("dry_multiplier")?,
        base: fields.take("dry_base")?,
        allowed_length: fields.take("dry_allowed_length")?,
        sequence_breakers: match fields.take::<Vec<String>>("dry_sequence_breakers")? {
            // In gRPC an empty list means the default breakers, and `[""]` means none.
            Some(none) if none.is_empty() => vec![String::new()],
            breakers => breakers.unwrap_or_default(),
        },
    };
    Ok((dry != v1::Dry::default()).then_some(dry))
}

/// Reads the priority class from vLLM's `priority`, in which lower numbers go first, or else from
/// `service_tier`.
pub(super) fn priority(fields: &mut Fields) -> Result<v1::Priority> {
    let tiers = ["auto", "default", "scale", "standard_only", "flex", "priority", "fast"];
    let tier = fields.one_of("service_tier", &tiers)?;
    Ok(match (fields.take_or_default::<i64>("priority")?, tier) {
        (1.., _) | (0, Some("flex")) => v1::Priority::Batch,
        (..0, _) | (0, Some("priority" | "fast")) => v1::Priority::Interactive,
        (0, _) => v1::Priority::Unspecified,
    })
}
