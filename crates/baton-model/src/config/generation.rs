//! The settings that shape generation and not the forward pass.

use baton_core::{ModelDefaults, TokenId};

use crate::ModelError;
use crate::keys::ConfigKeys;

/// Keys of generation_config.json that transformers would apply and Baton does not, each with the value that has no
/// effect.
const UNUSED_DEFAULTS: [(&str, f64); 7] = [
    ("bad_words_ids", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("min_new_tokens", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("suppress_tokens", 0.0),
    ("typical_p", 1.0),
];

pub(crate) fn defaults(keys: &ConfigKeys) -> Result<ModelDefaults, ModelError> {
    for (key, neutral) in UNUSED_DEFAULTS {
        if keys.is_set(key) && keys.get(key).ok().flatten() != Some(neutral) {
            tracing::warn!("{}", keys.unsupported(key, "it is not applied to requests"));
        }
    }
    let temperature = keys.checked("temperature", |t: f32| t.is_finite() && t >= 0.0, "at least 0")?;
    // Both 0 and -1 are in use for "keep every token".
    let top_k = keys.checked("top_k", |k: i32| k >= -1, "at least 0")?;
    let top_p = keys.checked("top_p", |p: f32| (0.0..=1.0).contains(&p), "from 0 to 1")?;
    Ok(ModelDefaults {
        temperature: if keys.get("do_sample")? == Some(false) { Some(0.0) } else { temperature },
        top_k: top_k.map(|k| k.max(0) as u32),
        // With a top_p of 0, transformers keeps only the likeliest token. Baton needs a value above 0, and the smallest
        // one does the same.
        top_p: top_p.map(|p| p.max(f32::MIN_POSITIVE)),
        min_p: keys.checked("min_p", |p: f32| (0.0..=1.0).contains(&p), "from 0 to 1")?,
        repetition_penalty: keys.positive("repetition_penalty")?.map(|penalty| penalty as f32),
        max_new_tokens: keys.checked("max_new_tokens", |count: u32| count > 0, "at least 1")?,
    })
}

/// The union of the files' `eos_token_id`, without ids that the model can never produce.
pub(crate) fn eos(files: &[&ConfigKeys], vocab: usize) -> Result<Vec<TokenId>, ModelError> {
    let mut ids = Vec::new();
    for keys in files {
        match keys.get::<i64>("eos_token_id") {
            Ok(id) => ids.extend(id),
            Err(_) => ids.extend(keys.require::<Vec<i64>>("eos_token_id")?),
        }
    }
    ids.retain(|id| (0..vocab as i64).contains(id));
    ids.sort_unstable();
    ids.dedup();
    Ok(ids.into_iter().map(|id| TokenId(id as u32)).collect())
}
