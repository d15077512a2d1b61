//! SmolLM3: Llama in which some layers do not encode positions.

use super::llama::LLAMA;
use super::{Family, Result};
use crate::config::{Config, LayerType};
use crate::decoder::{Decoder, Layer, pre_norm_block};
use crate::keys::ConfigKeys;
use crate::layers::gated_mlp;
use crate::program::{BufferId, Builder};

pub(super) const SMOLLM3: Family = Family {
    model_type: "smollm3",
    defaults: r#"{
        "max_position_embeddings": 32768, "num_key_value_heads": 4, "tie_word_embeddings": true,
        "no_rope_layer_interval": 4, "default_theta": 2e6
    }"#,
    own_keys: &["attention_bias", "mlp_bias", "no_rope_layers"],
    layer_types,
    program: |config| Decoder::new(config).build(block),
    ..LLAMA
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let mut options = config.attention(layer);
    if layers_with_rope(&config.keys)?.get(layer.index) == Some(&false) {
        options.rotation = None;
    }
    pre_norm_block(p, config, residual, layer, options, |p, normed| {
        Ok(gated_mlp(p, normed, weights.scope("mlp"), config.mlp))
    })
}

fn layers_with_rope(keys: &ConfigKeys) -> Result<Vec<bool>> {
    let layers = keys.require_size("num_hidden_layers")?;
    let period = keys.require_size("no_rope_layer_interval")?;
    Ok(match keys.list::<u8>("no_rope_layers", layers)? {
        // Despite the key's name, a 1 marks a layer that has RoPE.
        Some(flags) => flags.into_iter().map(|flag| flag != 0).collect(),
        None => (1..=layers).map(|number| !number.is_multiple_of(period)).collect(),
    })
}

fn layer_types(keys: &ConfigKeys, layers: usize) -> Result<Vec<LayerType>> {
    let has_rope = layers_with_rope(keys)?;
    let slides = keys.flag("use_sliding_window")?;
    LayerType::list(keys, layers, |index| LayerType::sliding_if(slides && !has_rope[index]))
}
