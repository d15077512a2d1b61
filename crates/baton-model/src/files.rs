//! The names of a checkpoint's files, and the one place that reads its text files.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::Path;

use baton_hub::stays_inside;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::ModelError;

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
/// Kimi K2 has this file in place of a tokenizer.json.
pub(crate) const TIKTOKEN: &str = "tiktoken.model";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(crate) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// Where a processor kept its template before transformers had a file for the template alone.
pub(crate) const PROCESSOR_TEMPLATE: &str = "chat_template.json";
pub(crate) const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
pub(crate) const PROCESSOR_CONFIG: &str = "processor_config.json";
/// sentence-transformers writes this file and the next three.
pub(crate) const MODULES: &str = "modules.json";
pub(crate) const SENTENCE_INPUT: &str = "sentence_bert_config.json";
pub(crate) const SENTENCE_MODEL: &str = "config_sentence_transformers.json";
pub(crate) const POOLING: &str = "1_Pooling/config.json";
pub(crate) const GPTQ_CONFIG: &str = "quantize_config.json";
/// The files in which ModelOpt and AutoGPTQ describe a quantization.
pub(crate) const QUANTIZATION_CONFIGS: [&str; 2] = ["hf_quant_config.json", GPTQ_CONFIG];
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// Reads a text file with LF line ends, so that the editor which saved it does not change the model's revision.
pub(crate) fn read_text(path: &Path) -> Result<String, ModelError> {
    let text = baton_core::read_text(path).map_err(|error| match error.kind() {
        ErrorKind::InvalidData => {
            ModelError::file(path, "is not UTF-8 text; save it as UTF-8 or download it again")
        }
        _ => ModelError::unreadable(path, &error),
    })?;
    if text.starts_with(LFS_POINTER) {
        return Err(lfs_pointer(path));
    }
    Ok(text.replace("\r\n", "\n"))
}

/// Whether a folder lists `path`. A dangling link counts, since it is a lost file and not one that the model never had.
pub(crate) fn is_listed(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// `has` says whether the model has a file with a given name.
pub(crate) fn has_safetensors(has: impl Fn(&str) -> bool) -> bool {
    has(WEIGHTS) || has(WEIGHTS_INDEX)
}

/// The file that the tokenizer comes from. `has` is as in [`has_safetensors`].
pub(crate) fn tokenizer(has: impl Fn(&str) -> bool) -> Option<&'static str> {
    [TOKENIZER, TIKTOKEN].into_iter().find(|name| has(name))
}

pub(crate) fn read_optional_text(path: &Path) -> Result<Option<String>, ModelError> {
    is_listed(path).then(|| read_text(path)).transpose()
}

pub(crate) fn parse_json<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T, ModelError> {
    serde_json::from_str(text).map_err(|error| {
        let state = if error.is_eof() { "is cut off" } else { "is not valid" };
        ModelError::file(path, format!("{state} ({error}); correct it or download it again"))
    })
}

/// How a file starts when its repository was cloned without Git LFS.
pub(crate) const LFS_POINTER: &str = "version https://git-lfs";

pub(crate) fn lfs_pointer(path: &Path) -> ModelError {
    ModelError::file(path, "is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
}

/// The safetensors files of the checkpoint in `folder`, in order of name. As in transformers, a
/// single file wins over an index.
pub(crate) fn weight_files(folder: &Path) -> Result<Vec<String>, ModelError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let path = folder.join(WEIGHTS_INDEX);
    if folder.join(WEIGHTS).exists() || !is_listed(&path) {
        return Ok(vec![WEIGHTS.to_owned()]);
    }
    let index: Index = parse_json(&path, &read_text(&path)?)?;
    let names: BTreeSet<String> = index.weight_map.into_values().collect();
    match names.iter().find(|name| !stays_inside(name)) {
        Some(name) => Err(ModelError::corrupt(&path, format!("it names {name:?}, outside its folder"))),
        None => Ok(names.into_iter().collect()),
    }
}
