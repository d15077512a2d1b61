//! Checkpoints that hold a text model beside encoders of images or sound. The encoders that Baton serves are in
//! `vision/`.

use crate::ModelError;
use crate::keys::ConfigKeys;

/// Each multimodal `model_type`, with the type that its text model has unless `text_config` names another.
const TYPES: [(&str, &str); 7] = [
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("idefics3", "llama"),
    ("mistral3", "mistral"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
    ("qwen3_vl", "qwen3_vl_text"),
];
const TEXT_PREFIXES: [&str; 3] = ["language_model.model.", "language_model.", "text_model."];
const TOWERS: [&str; 8] = [
    "audio_tower.",
    "connector.",
    "embed_audio.",
    "embed_vision.",
    "multi_modal_projector.",
    "vision_model.",
    "vision_tower.",
    "visual.",
];

/// The keys of the text model, if `top` is the config of a multimodal one.
pub(super) fn text_config(top: &ConfigKeys) -> Result<Option<ConfigKeys>, ModelError> {
    let model_type: String = top.require("model_type")?;
    let Some((_, text_type)) = TYPES.iter().find(|(known, _)| *known == model_type) else { return Ok(None) };
    let keys = top.nested("text_config")?;
    Ok(Some(if keys.is_set("model_type") { keys } else { keys.with("model_type", *text_type) }))
}

pub(super) fn without_text_prefix(name: &str) -> &str {
    TEXT_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
}

pub(super) fn is_tower(name: &str) -> bool {
    TOWERS.iter().any(|prefix| name.starts_with(prefix))
}
