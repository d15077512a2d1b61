//! Qwen3 with a mixture of experts in most layers, as in Qwen3-30B-A3B.

use super::llama::LLAMA;
use super::{Family, Result};
use crate::config::{Config, LayerType};
use crate::decoder::{Decoder, Layer, pre_norm_block};
use crate::layers::{Mlp, Routing, experts, gated_mlp, route};
use crate::program::{BufferId, Builder};

pub(super) const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    defaults: r#"{"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096}"#,
    own_keys: &["attention_bias", "num_experts", "num_local_experts"],
    layer_types: |keys, layers| Ok(vec![LayerType::sliding_if(keys.flag("use_sliding_window")?); layers]),
    program: |config| Decoder::new(config).build(block),
    ..LLAMA
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let options = config.attention(layer).with_head_norms(config.norm);
    pre_norm_block(p, config, residual, layer, options, |p, normed| feed_forward(p, config, normed, layer))
}

pub(super) fn is_dense(config: &Config, layer: &Layer) -> Result<bool> {
    let dense_layers: Vec<usize> = config.keys.get("mlp_only_layers")?.unwrap_or_default();
    let period = config.keys.size("decoder_sparse_step")?.unwrap_or(1);
    Ok(dense_layers.contains(&layer.index) || !(layer.index + 1).is_multiple_of(period))
}

pub(super) fn feed_forward(
    p: &mut Builder,
    config: &Config,
    input: BufferId,
    layer: &Layer,
) -> Result<BufferId> {
    let keys = &config.keys;
    let weights = layer.weights.scope("mlp");
    if is_dense(config, layer)? {
        return Ok(gated_mlp(p, input, weights, config.mlp));
    }
    let routing =
        config.routing(keys.first_set(["num_experts", "num_local_experts"]), "num_experts_per_tok")?;
    let choices = route(
        p,
        input,
        weights.scope("gate"),
        Routing { normalize: keys.flag("norm_topk_prob")?, ..routing },
    );
    let expert = Mlp { width: keys.require_width("moe_intermediate_size")?, ..config.mlp };
    Ok(experts(p, input, choices, weights.scope("experts"), expert, config.expert_layout))
}
