//! Mistral: Llama with one sliding window for all layers.

use super::llama::LLAMA;
use super::{Family, Result};
use crate::config::LayerType;
use crate::keys::ConfigKeys;

pub(super) const MISTRAL: Family = Family {
    model_type: "mistral",
    defaults: r#"{"max_position_embeddings": 131072, "sliding_window": 4096}"#,
    own_keys: &[],
    layer_types,
    ..LLAMA
};

fn layer_types(keys: &ConfigKeys, layers: usize) -> Result<Vec<LayerType>> {
    if keys.is_set("layer_types") {
        return Err(keys.unsupported("layer_types", "this family has one window for all its layers"));
    }
    Ok(vec![LayerType::Sliding; layers])
}
