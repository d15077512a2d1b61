//! Granite 3: Llama with multipliers on the embedding, the scores, the updates and the logits.

use super::llama::LLAMA;
use super::{Family, Result};
use crate::config::Config;
use crate::decoder::{Decoder, Layer};
use crate::layers::{Attention, attention, gated_mlp};
use crate::program::{BufferId, Builder};

pub(super) const GRANITE: Family = Family {
    model_type: "granite",
    defaults: r#"{
        "max_position_embeddings": 2048, "attention_multiplier": 1.0, "embedding_multiplier": 1.0,
        "logits_scaling": 1.0, "residual_multiplier": 1.0
    }"#,
    own_keys: &[
        "attention_bias",
        "attention_multiplier",
        "embedding_multiplier",
        "logits_scaling",
        "mlp_bias",
        "residual_multiplier",
    ],
    program: |config| decoder(config)?.build(block),
    ..LLAMA
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let options = attention_options(config, layer)?;
    let scale = config.keys.require_factor("residual_multiplier")?;
    let normed = p.rms_norm(residual, weights.scope("input_layernorm"), config.norm);
    let attended = attention(p, normed, weights.scope("self_attn"), options);
    let residual = p.add_scaled(residual, attended, scale);
    let normed = p.rms_norm(residual, weights.scope("post_attention_layernorm"), config.norm);
    let mixed = gated_mlp(p, normed, weights.scope("mlp"), config.mlp);
    Ok(p.add_scaled(residual, mixed, scale))
}

pub(super) fn decoder(config: &Config) -> Result<Decoder<'_>> {
    Ok(Decoder {
        embedding_scale: config.keys.require_factor("embedding_multiplier")?,
        logit_divisor: config.keys.require_factor("logits_scaling")?,
        ..Decoder::new(config)
    })
}

pub(super) fn attention_options(config: &Config, layer: &Layer) -> Result<Attention> {
    let score_divisor = 1.0 / config.keys.require_factor("attention_multiplier")?;
    Ok(Attention { score_divisor, ..config.attention(layer) })
}
