//! The few fixtures that this crate's own tests need. They cannot use `baton-fixtures`, which depends on this crate.

use std::fs;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Checkpoint, ModelOptions, files};

pub(crate) fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

pub(crate) fn tiny_model_path(name: &str) -> PathBuf {
    path("models").join(name)
}

pub(crate) fn open_fixture(name: &str) -> Checkpoint {
    Checkpoint::open(&ModelOptions::new(tiny_model_path(name).to_string_lossy())).unwrap()
}

/// The cases in one file of `tests/fixtures/expected/`.
pub(crate) fn expected<T: DeserializeOwned>(name: &str) -> Vec<T> {
    serde_json::from_slice(&fs::read(path("expected").join(format!("{name}.json"))).unwrap()).unwrap()
}

/// Random weights for a one-layer model with four heads of 64, whose config `changes` then overrides.
pub(crate) fn random_checkpoint(changes: Value) -> Checkpoint {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 512, "hidden_size": 64, "intermediate_size": 64,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(files::CONFIG), config.to_string()).unwrap();
    let options = ModelOptions { random_weights: true, ..ModelOptions::new(folder.path().to_string_lossy()) };
    Checkpoint::open(&options).unwrap()
}
