//! MiniMax-M2: Mixtral's tensors, with sigmoid routing, norms over all heads and a partial RoPE.

use super::llama::LLAMA;
use super::mixtral::MIXTRAL;
use super::{Family, Result};
use crate::config::{Config, LayerType};
use crate::decoder::{Decoder, Layer, pre_norm_block};
use crate::keys::ConfigKeys;
use crate::layers::{Attention, QkNorms, experts, route};
use crate::program::{BufferId, Builder};

pub(super) const MINIMAX_M2: Family = Family {
    model_type: "minimax_m2",
    defaults: r#"{"max_position_embeddings": 196608, "num_key_value_heads": 8, "head_dim": 128, "default_theta": 5e6}"#,
    own_keys: &["auto_map", "num_local_experts", "partial_rotary_factor"],
    layer_keys,
    renames: MIXTRAL.renames,
    program: |config| Decoder::new(config).build(block),
    ..LLAMA
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let options = Attention { qk_norms: Some(QkNorms::AllHeads(config.norm)), ..config.attention(layer) };
    let routing = config.routing("num_local_experts", "num_experts_per_tok")?;
    pre_norm_block(p, config, residual, layer, options, |p, normed| {
        let choices =
            route(p, normed, weights.scope("mlp.gate"), routing.with_biased_sigmoid(&weights.scope("mlp")));
        Ok(experts(p, normed, choices, weights.scope("mlp.experts"), config.mlp, config.expert_layout))
    })
}

/// Published configs give the number of rotated elements, where other families give their fraction of a head.
fn layer_keys(keys: &ConfigKeys, _: usize, _: LayerType) -> Result<ConfigKeys> {
    let rotated = keys.size("rotary_dim")?.filter(|_| !keys.is_set("partial_rotary_factor"));
    let Some(rotated) = rotated else { return Ok(keys.clone()) };
    Ok(keys.clone().with("partial_rotary_factor", rotated as f64 / keys.require_size("head_dim")? as f64))
}
