//! Gemma 2: a norm before and after each part, alternating windows, and soft caps.

use super::llama::LLAMA;
use super::{Family, Result};
use crate::Program;
use crate::config::{Config, LayerType};
use crate::decoder::{Decoder, Layer};
use crate::layers::{Attention, attention, gated_mlp};
use crate::program::{BufferId, Builder};

pub(super) const GEMMA2: Family = Family {
    model_type: "gemma2",
    defaults: r#"{
        "max_position_embeddings": 8192, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0
    }"#,
    own_keys: &["attention_bias", "attn_logit_softcapping", "final_logit_softcapping", "hidden_activation"],
    layer_types: |keys, layers| LayerType::with_period(keys, layers, 2),
    program,
    ..LLAMA
};

fn program(config: &Config) -> Result<Program> {
    let soft_cap = config.keys.factor("attn_logit_softcapping")?;
    decoder(config)?.build(|p, config, residual, layer| {
        block(p, config, residual, layer, Attention { soft_cap, ..config.attention(layer) })
    })
}

pub(super) fn decoder(config: &Config) -> Result<Decoder<'_>> {
    Ok(Decoder {
        embedding_scale: (config.hidden as f32).sqrt(),
        final_norm: config.norm.plus_one(),
        logit_cap: config.keys.factor("final_logit_softcapping")?,
        ..Decoder::new(config)
    })
}

pub(super) fn block(
    p: &mut Builder,
    config: &Config,
    residual: BufferId,
    layer: &Layer,
    options: Attention,
) -> Result<BufferId> {
    let weights = &layer.weights;
    let norm = config.norm.plus_one();
    let score_divisor = config.keys.require_factor("query_pre_attn_scalar")?.sqrt();
    let normed = p.rms_norm(residual, weights.scope("input_layernorm"), norm);
    let attended = attention(p, normed, weights.scope("self_attn"), Attention { score_divisor, ..options });
    let attended = p.rms_norm(attended, weights.scope("post_attention_layernorm"), norm);
    let residual = p.add(residual, attended);
    let normed = p.rms_norm(residual, weights.scope("pre_feedforward_layernorm"), norm);
    let mixed = gated_mlp(p, normed, weights.scope("mlp"), config.mlp);
    let mixed = p.rms_norm(mixed, weights.scope("post_feedforward_layernorm"), norm);
    Ok(p.add(residual, mixed))
}
