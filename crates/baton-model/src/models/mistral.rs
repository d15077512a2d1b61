//! Mistral: Llama with one sliding window for all layers.

use super::Family;
use super::llama::LLAMA;
use crate::ModelError;
use crate::config::Keys;

pub(super) const MISTRAL: Family =
    Family { model_type: "mistral", default_context: 131_072, read_spans, ..LLAMA };

fn read_spans(keys: &Keys, layers: usize) -> Result<Vec<Option<usize>>, ModelError> {
    if keys.is_set("layer_types") {
        return Err(keys.unsupported("layer_types", "Mistral has one window for all its layers"));
    }
    Ok(vec![sliding_window(keys)?; layers])
}

/// `null` turns the window off, but a config without the key has transformers' default.
pub(super) fn sliding_window(keys: &Keys) -> Result<Option<usize>, ModelError> {
    if keys.names().any(|name| name == "sliding_window") {
        keys.size("sliding_window")
    } else {
        Ok(Some(4096))
    }
}
