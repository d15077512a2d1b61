//! The checkpoints and predictions under `tests/fixtures/`, and checkpoints made on the spot.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use baton_core::TokenId;
use candle_core::Tensor;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Outcome;
use crate::layout::HEAD;
use crate::{Checkpoint, ModelOptions, Window, files};

/// The random checkpoints that transformers wrote. All have 2 layers and 512 logits.
///
/// | Name | Head size | Ranks | Form |
/// |---|---|---|---|
/// | `llama` | 64 | 1, 2, 4 | bf16, a context of 4,096 |
/// | `llama2` | 48 | 1, 2 | f16, linear RoPE, a tied head that is stored twice |
/// | `llama3` | 64 | 1, 2 | shards, llama3 RoPE, tied |
/// | `mistral` | 128 | 1, 2 | a window of 40 |
/// | `qwen2` | 64 | 1, 2 | f32, QKV bias, tied, a padded vocabulary |
/// | `qwen3` | 128 | 1, 2, 4 | head norms, YaRN |
pub const TINY_MODELS: [&str; 6] = ["llama", "llama2", "llama3", "mistral", "qwen2", "qwen3"];

/// The name of the fixture for SmolLM2-135M-Instruct, whose weights come from the hub or its cache.
pub const REAL_MODEL: &str = "smollm2-135m";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

/// The folder of one of the [`TINY_MODELS`].
pub fn tiny_model_path(name: &str) -> PathBuf {
    root().join("models").join(name)
}

/// Opens one of the [`TINY_MODELS`], or the [`REAL_MODEL`].
pub fn open_fixture(name: &str) -> Outcome<Checkpoint> {
    if name == REAL_MODEL {
        return Ok(Checkpoint::open(&ModelOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct"))?);
    }
    open_folder(&tiny_model_path(name), None)
}

/// Opens a checkpoint, with `window` in place of its own.
pub fn open_folder(folder: &Path, window: Option<Window>) -> Outcome<Checkpoint> {
    Ok(Checkpoint::open(&ModelOptions { window, ..ModelOptions::new(folder.to_string_lossy()) })?)
}

/// Random weights for a one-layer Llama with four heads of 64, whose config `changes` then overrides.
pub fn random_checkpoint(changes: &[(&str, Value)]) -> Outcome<Checkpoint> {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 512, "hidden_size": 64, "intermediate_size": 64,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64,
    });
    for (key, value) in changes {
        config[key] = value.clone();
    }
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join(files::CONFIG), config.to_string())?;
    let options = ModelOptions { random_weights: true, ..ModelOptions::new(folder.path().to_string_lossy()) };
    Ok(Checkpoint::open(&options)?)
}

/// The last token of the tiny models' vocabulary.
pub const POISON: TokenId = TokenId(511);

/// An untied copy of a tiny model in which [`POISON`] turns all that sees it into NaN. `alter_head` gets
/// the values of the head.
///
/// Weights must be finite. So only that token's embedding uses column 0, where the first norm overflows.
pub fn poisoned(
    name: &str,
    window: Option<Window>,
    alter_head: impl FnOnce(&mut [f32]),
) -> Outcome<Checkpoint> {
    let original = open_fixture(name)?;
    let layout = original.layout(original.shape());
    let tensor =
        |values, dimensions: &[usize]| Tensor::from_vec(values, dimensions, &candle_core::Device::Cpu);
    let mut tensors = HashMap::new();
    for part in layout.parts() {
        tensors.insert(part.name.as_str(), tensor(original.read_f32(part)?, &part.dimensions)?);
    }
    let mut embedding = original.read_f32(&layout.embedding)?;
    let mut head = original.read_f32(layout.head.as_ref().unwrap_or(&layout.embedding))?;
    alter_head(&mut head);
    for (token, row) in embedding.chunks_mut(original.shape().hidden).enumerate() {
        row[0] = if token == POISON.index() { 100.0 } else { 0.0 };
    }
    let first_norm = &layout.layers[0].attention_norm;
    let mut weights = original.read_f32(first_norm)?;
    weights[0] = 3e38;
    tensors.insert(&first_norm.name, tensor(weights, &first_norm.dimensions)?);
    tensors.insert(&layout.embedding.name, tensor(embedding, &layout.embedding.dimensions)?);
    tensors.insert(HEAD, tensor(head, &layout.embedding.dimensions)?);

    // The checkpoint keeps its weights open, so the folder may go.
    let (source, folder) = (tiny_model_path(name), tempfile::tempdir()?);
    candle_core::safetensors::save(&tensors, folder.path().join(files::WEIGHTS))?;
    fs::copy(source.join(files::TOKENIZER), folder.path().join(files::TOKENIZER))?;
    let mut config: Value = serde_json::from_slice(&fs::read(source.join(files::CONFIG))?)?;
    config["tie_word_embeddings"] = false.into();
    fs::write(folder.path().join(files::CONFIG), config.to_string())?;
    open_folder(folder.path(), window)
}

/// What transformers computed in f32. Entry `i` of a list is about the token after `tokens[i]`.
#[derive(Deserialize)]
pub struct Expected {
    /// A prompt, then its greedy continuation.
    pub tokens: Vec<TokenId>,
    /// How many of them are the prompt.
    pub prompt_tokens: usize,
    /// The log-prob of the next of `tokens`.
    pub logprobs: Vec<f32>,
    /// The likeliest token.
    pub greedy: Vec<TokenId>,
    /// How far the greedy token's log-prob is above the next one's.
    pub margins: Vec<f32>,
    /// The final hidden state of the last token.
    pub last_hidden: Vec<f32>,
}

/// Reads the cases in one file of `tests/fixtures/expected/`.
pub fn expected<T: DeserializeOwned>(name: &str) -> Outcome<Vec<T>> {
    Ok(serde_json::from_slice(&fs::read(root().join("expected").join(format!("{name}.json")))?)?)
}
