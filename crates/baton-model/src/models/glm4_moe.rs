//! GLM-4.5 and 4.6: a few dense layers, then routed experts beside a shared one.

use super::llama::LLAMA;
use super::{Family, Result, layer_of};
use crate::config::Config;
use crate::decoder::{Decoder, Layer, pre_norm_block};
use crate::layers::{Attention, Mlp, QkNorms, Routing, experts, gated_mlp, route};
use crate::program::{BufferId, Builder, ExpertGroups};

pub(super) const GLM4_MOE: Family = Family {
    model_type: "glm4_moe",
    defaults: r#"{
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "n_shared_experts": 1, "n_group": 1,
        "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.0
    }"#,
    own_keys: &["attention_bias", "partial_rotary_factor"],
    is_ignorable: is_draft_head,
    program: |config| Decoder::new(config).build(block),
    ..LLAMA
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let qk_norms = config.keys.flag("use_qk_norm")?.then_some(QkNorms::EachHead(config.norm));
    let options = Attention { qk_norms, output_bias: false, ..config.attention(layer) };
    pre_norm_block(p, config, residual, layer, options, |p, normed| feed_forward(p, config, normed, layer))
}

pub(super) fn feed_forward(
    p: &mut Builder,
    config: &Config,
    input: BufferId,
    layer: &Layer,
) -> Result<BufferId> {
    let keys = &config.keys;
    let weights = layer.weights.scope("mlp");
    if layer.index < keys.require("first_k_dense_replace")? {
        return Ok(gated_mlp(p, input, weights, config.mlp));
    }
    let routing = read_routing(config)?.with_biased_sigmoid(&weights.scope("gate"));
    let choices = route(p, input, weights.scope("gate"), routing);
    let expert = Mlp { width: keys.require_width("moe_intermediate_size")?, ..config.mlp };
    let routed = experts(p, input, choices, weights.scope("experts"), expert, config.expert_layout);
    let shared = Mlp { width: expert.width * keys.require_count("n_shared_experts")?, ..expert };
    let shared = gated_mlp(p, input, weights.scope("shared_experts"), shared);
    Ok(p.add(routed, shared))
}

pub(super) fn read_routing(config: &Config) -> Result<Routing> {
    let keys = &config.keys;
    let routing = config.routing("n_routed_experts", "num_experts_per_tok")?;
    let count = keys.require_size("n_group")?;
    let kept = keys.require_size("topk_group")?;
    let group_size = routing.experts / count;
    if !routing.experts.is_multiple_of(count) || group_size < 2 {
        return Err(keys.invalid("n_group", "it must cut the experts into equal groups of at least 2"));
    }
    if kept > count || kept * group_size < routing.per_token {
        return Err(
            keys.invalid("topk_group", "it must be at most n_group, and leave a token enough experts")
        );
    }
    Ok(Routing {
        groups: (kept < count).then_some(ExpertGroups { count, kept }),
        normalize: keys.flag("norm_topk_prob")?,
        scale: keys.require_factor("routed_scaling_factor")?,
        ..routing
    })
}

/// Whether the tensor `name` belongs to the multi-token prediction head, which is stored as more layers after the last.
pub(super) fn is_draft_head(config: &Config, name: &str) -> bool {
    let count_key = config.keys.first_set(["num_nextn_predict_layers", "num_mtp_layers"]);
    let count: usize = config.keys.get(count_key).ok().flatten().unwrap_or(1);
    let beyond_last = layer_of(name).and_then(|layer| layer.checked_sub(config.attention_layers.len()));
    beyond_last.is_some_and(|beyond_last| beyond_last < count)
}
