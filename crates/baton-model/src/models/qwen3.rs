//! Qwen3: Qwen2 with normed query and key heads in place of the bias.

use super::llama::LLAMA;
use super::qwen2::QWEN2;
use super::{Family, Result};
use crate::config::Config;
use crate::decoder::{Decoder, Layer};
use crate::layers::{attention, gated_mlp};
use crate::program::{BufferId, Builder};

pub(super) const QWEN3: Family = Family {
    model_type: "qwen3",
    defaults: r#"{"max_position_embeddings": 32768, "head_dim": 128, "sliding_window": 4096, "max_window_layers": 28}"#,
    own_keys: &["attention_bias"],
    program: |config| Decoder::new(config).build(block),
    ..QWEN2
};

/// The language model of Qwen3-VL.
pub(super) const QWEN3_VL: Family = Family {
    model_type: "qwen3_vl_text",
    defaults: r#"{"max_position_embeddings": 128000, "head_dim": 128, "default_theta": 5e5}"#,
    own_keys: &["attention_bias", "mrope_interleaved", "mrope_section"],
    layer_types: LLAMA.layer_types,
    ..QWEN3
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let options = config.attention(layer).with_head_norms(config.norm);
    let normed = p.rms_norm(residual, weights.scope("input_layernorm"), config.norm);
    let attended = attention(p, normed, weights.scope("self_attn"), options);
    let residual = p.add(residual, attended);
    let normed = p.rms_norm(residual, weights.scope("post_attention_layernorm"), config.norm);
    let mixed = gated_mlp(p, normed, weights.scope("mlp"), config.mlp);
    Ok(p.add(residual, mixed))
}
