//! Llama 2 and 3.x, and models that reuse them, such as SmolLM2.

use super::Family;
use crate::config::Config;
use crate::layers::{Layer, attention, gated_mlp};
use crate::program::{BufferId, Builder};

pub(super) const LLAMA: Family = Family {
    model_type: "llama",
    default_context: 2048,
    default_head_size: None,
    read_spans: |_, layers| Ok(vec![None; layers]),
    diffusion: false,
    block,
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> BufferId {
    let (weights, epsilon) = (&layer.weights, config.norm_epsilon);
    let normed = p.rms_norm(residual, weights.scope("input_layernorm"), epsilon);
    let attended = attention(p, normed, weights.scope("self_attn"), config.attention(layer));
    let residual = p.add(residual, attended);
    let normed = p.rms_norm(residual, weights.scope("post_attention_layernorm"), epsilon);
    let mixed = gated_mlp(p, normed, weights.scope("mlp"), config.intermediate);
    p.add(residual, mixed)
}
