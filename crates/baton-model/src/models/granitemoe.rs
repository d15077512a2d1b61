//! Granite 3 with a mixture of experts in every layer.

use super::granite::{GRANITE, attention_options, decoder};
use super::{Family, Result};
use crate::config::Config;
use crate::decoder::Layer;
use crate::layers::{ExpertLayout, attention, experts, route};
use crate::program::{BufferId, Builder};

pub(super) const GRANITEMOE: Family = Family {
    model_type: "granitemoe",
    own_keys: &[
        "attention_bias",
        "attention_multiplier",
        "embedding_multiplier",
        "logits_scaling",
        "num_local_experts",
        "residual_multiplier",
    ],
    renames: &[
        ("input_linear.weight", "experts.gate_up_proj"),
        ("output_linear.weight", "experts.down_proj"),
        ("router.layer.", "router."),
    ],
    expert_layout: ExpertLayout::Stacked,
    program: |config| decoder(config)?.build(block),
    ..GRANITE
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let options = attention_options(config, layer)?;
    let scale = config.keys.require_factor("residual_multiplier")?;
    let routing = config.routing("num_local_experts", "num_experts_per_tok")?;
    let moe = weights.scope("block_sparse_moe");

    let normed = p.rms_norm(residual, weights.scope("input_layernorm"), config.norm);
    let attended = attention(p, normed, weights.scope("self_attn"), options);
    let residual = p.add_scaled(residual, attended, scale);
    let normed = p.rms_norm(residual, weights.scope("post_attention_layernorm"), config.norm);
    let choices = route(p, normed, moe.scope("router"), routing);
    let mixed = experts(p, normed, choices, moe.scope("experts"), config.mlp, config.expert_layout);
    Ok(p.add_scaled(residual, mixed, scale))
}
