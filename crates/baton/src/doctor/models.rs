//! The models that the stages run. All have random weights, so only their shapes matter.

use anyhow::{Context, Result};
use baton_model::{Checkpoint, ModelOptions};
use serde_json::json;
use tempfile::TempDir;

struct BuiltIn {
    name: &'static str,
    layers: usize,
    hidden: usize,
    intermediate: usize,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    vocab: usize,
    tied: bool,
}

const BUILT_IN: [BuiltIn; 3] = [
    // Its widths and its vocabulary are no multiples of the usual tiles.
    BuiltIn {
        name: "small",
        layers: 2,
        hidden: 192,
        intermediate: 448,
        heads: 4,
        kv_heads: 2,
        head_size: 64,
        vocab: 2003,
        tied: false,
    },
    BuiltIn {
        name: "llama-3.2-1b",
        layers: 16,
        hidden: 2048,
        intermediate: 8192,
        heads: 32,
        kv_heads: 8,
        head_size: 64,
        vocab: 128_256,
        tied: true,
    },
    BuiltIn {
        name: "llama-3.1-8b",
        layers: 32,
        hidden: 4096,
        intermediate: 14_336,
        heads: 32,
        kv_heads: 8,
        head_size: 128,
        vocab: 128_256,
        tied: false,
    },
];

pub(super) struct Model {
    pub(super) name: String,
    /// What a worker takes as `--model`.
    pub(super) source: String,
    pub(super) checkpoint: Checkpoint,
    /// Holds a built-in shape's config.json.
    _folder: Option<TempDir>,
}

impl Model {
    /// Deep enough for one layer's results to pass through another, and quick at any width.
    pub(super) fn two_layers(&self) -> Checkpoint {
        self.checkpoint.first_layers(2)
    }

    /// `name` is a built-in shape, or else what a worker takes as `--model`.
    pub(super) fn open(name: &str) -> Result<Self> {
        let built_in = BUILT_IN.iter().find(|shape| shape.name == name);
        let folder = built_in
            .map(write_config)
            .transpose()
            .context("cannot write to the temporary folder; set TMPDIR")?;
        let source =
            folder.as_ref().map_or(name.into(), |folder| folder.path().to_string_lossy().into_owned());
        let checkpoint =
            Checkpoint::open(&ModelOptions { random_weights: true, ..ModelOptions::new(&source) })?;
        Ok(Self { name: name.to_owned(), source, checkpoint, _folder: folder })
    }
}

/// The built-in shapes that a GPU runs after the small one. A CPU would take far too long over them.
pub(super) fn larger_shapes() -> impl Iterator<Item = &'static str> {
    BUILT_IN[1..].iter().map(|shape| shape.name)
}

pub(super) const SMALL: &str = BUILT_IN[0].name;

fn write_config(shape: &BuiltIn) -> Result<TempDir> {
    let config = json!({
        "model_type": "llama",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied,
        "max_position_embeddings": 32_768,
        "rope_theta": 500_000.0,
        "rms_norm_eps": 1e-5,
    });
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("config.json"), config.to_string())?;
    Ok(folder)
}
