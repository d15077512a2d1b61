//! gpt-oss: experts with biases and a clamped activation, alternating windows, and a learned logit for each head.

use super::llama::LLAMA;
use super::{Family, Result};
use crate::config::{Config, LayerType};
use crate::decoder::{Decoder, Layer, pre_norm_block};
use crate::layers::{Attention, ExpertLayout, Mlp, Routing, experts, route};
use crate::program::{Activation, BufferId, Builder};

pub(super) const GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    defaults: r#"{
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
        "rms_norm_eps": 1e-5, "attention_bias": true, "swiglu_alpha": 1.702, "swiglu_limit": 7.0,
        "default_theta": 150000,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096
        }
    }"#,
    own_keys: &["attention_bias", "num_local_experts"],
    layer_types: |keys, layers| LayerType::with_period(keys, layers, 2),
    expert_layout: ExpertLayout::Interleaved,
    program: |config| Decoder::new(config).build(block),
    ..LLAMA
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let options = Attention { null_logits: true, ..config.attention(layer) };
    let routing = Routing { bias: true, ..config.routing("num_local_experts", "num_experts_per_tok")? };
    let slope = config.keys.require_factor("swiglu_alpha")?;
    let limit = config.keys.require_factor("swiglu_limit")?;
    let expert = Mlp { activation: Activation::Clamped { slope, limit }, bias: true, ..config.mlp };

    pre_norm_block(p, config, residual, layer, options, |p, normed| {
        let choices = route(p, normed, weights.scope("mlp.router"), routing);
        Ok(experts(p, normed, choices, weights.scope("mlp.experts"), expert, config.expert_layout))
    })
}
