//! Gemma 3: Gemma 2 with normed heads in place of attention's soft cap, and a RoPE for each type of layer.

use super::gemma2::{GEMMA2, block, decoder};
use super::{Family, Result};
use crate::Program;
use crate::config::{Config, LayerType};
use crate::keys::ConfigKeys;

pub(super) const GEMMA3: Family = Family {
    model_type: "gemma3_text",
    // The published multimodal configs leave out every key that has its default value.
    defaults: r#"{
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
        "sliding_window": 4096, "sliding_window_pattern": 6, "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "default_theta": 1e6, "rope_local_base_freq": 1e4
    }"#,
    own_keys: &["attention_bias", "final_logit_softcapping", "hidden_activation"],
    layer_types: |keys, layers| {
        LayerType::with_period(keys, layers, keys.require_size("sliding_window_pattern")?)
    },
    layer_keys,
    program,
    ..GEMMA2
};

fn program(config: &Config) -> Result<Program> {
    decoder(config)?.build(|p, config, residual, layer| {
        block(p, config, residual, layer, config.attention(layer).with_head_norms(config.norm.plus_one()))
    })
}

fn layer_keys(keys: &ConfigKeys, _: usize, layer_type: LayerType) -> Result<ConfigKeys> {
    let own = keys.with_rope_of(layer_type)?;
    Ok(match layer_type {
        LayerType::Sliding => own.with("rope_theta", keys.require_positive("rope_local_base_freq")?),
        _ => own,
    })
}
