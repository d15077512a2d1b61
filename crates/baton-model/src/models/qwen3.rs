//! Qwen3: Qwen2 with normed query and key heads in place of the bias.

use super::Family;
use super::qwen2::QWEN2;
use crate::config::Config;
use crate::layers::{Layer, attention, gated_mlp};
use crate::program::{BufferId, Builder};

pub(super) const QWEN3: Family = Family { model_type: "qwen3", default_head_size: Some(128), block, ..QWEN2 };

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> BufferId {
    let (weights, epsilon) = (&layer.weights, config.norm_epsilon);
    let normed = p.rms_norm(residual, weights.scope("input_layernorm"), epsilon);
    let attended =
        attention(p, normed, weights.scope("self_attn"), config.attention(layer).with_head_norms(epsilon));
    let residual = p.add(residual, attended);
    let normed = p.rms_norm(residual, weights.scope("post_attention_layernorm"), epsilon);
    let mixed = gated_mlp(p, normed, weights.scope("mlp"), config.intermediate);
    p.add(residual, mixed)
}
