//! Qwen3-Next: three layers of the gated delta rule for each of gated attention, and experts beside a shared one.

use super::llama::LLAMA;
use super::{Family, Result, qwen3_moe};
use crate::config::{Config, LayerType, RecurrentKeys};
use crate::decoder::{Decoder, Layer, mixer_block};
use crate::keys::ConfigKeys;
use crate::layers::{DeltaProjections, Mlp, RecurrentShape, gated_attention, gated_delta, gated_mlp};
use crate::program::{BufferId, Builder, Factor, Linear, Program, Scope};

pub(super) const QWEN3_NEXT: Family = Family {
    model_type: "qwen3_next",
    defaults: r#"{
        "max_position_embeddings": 32768, "num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "norm_topk_prob": true
    }"#,
    own_keys: &["attention_bias", "num_experts", "partial_rotary_factor"],
    layer_types,
    // The multi-token prediction head.
    is_ignorable: |_, name| name.starts_with("mtp."),
    program: |config| {
        let projections = if config.splits_projections { gguf_projections } else { fused_projections };
        program(config, projections, feed_forward)
    },
    ..LLAMA
};

pub(crate) const SIZES: RecurrentKeys = RecurrentKeys {
    key_heads: "linear_num_key_heads",
    key_size: "linear_key_head_dim",
    value_heads: "linear_num_value_heads",
    value_size: "linear_value_head_dim",
    conv_taps: "linear_conv_kernel_dim",
    activation: "hidden_act",
};

/// `projections` finds the delta rule's linear layers, given their module, the hidden size and the layer's shape.
pub(super) fn program(
    config: &Config,
    projections: fn(&Scope, usize, RecurrentShape) -> DeltaProjections,
    feed_forward: fn(&mut Builder, &Config, BufferId, &Layer) -> Result<BufferId>,
) -> Result<Program> {
    // Every norm but the delta rule's multiplies by one plus its stored weight.
    let delta_norm = config.norm;
    let shape = SIZES.read(&config.keys)?;
    let config = Config { norm: config.norm.plus_one(), ..config.clone() };
    Decoder::new(&config).build(|p, config, residual, layer| {
        let mixer = |p: &mut Builder, normed| {
            if layer.kind != LayerType::Recurrent {
                let weights = layer.weights.scope("self_attn");
                return Ok(gated_attention(p, normed, weights, config.attention(layer), config.norm));
            }
            let weights = layer.weights.scope("linear_attn");
            let projections = projections(&weights, config.hidden, shape);
            Ok(gated_delta(p, normed, weights, shape, projections, delta_norm))
        };
        mixer_block(p, config, residual, layer, mixer, |p, normed| feed_forward(p, config, normed, layer))
    })
}

/// Qwen3-Next fuses the projections into two tensors. Each has all rows of the first key head, then all rows of the
/// second, and so on.
fn fused_projections(weights: &Scope, hidden: usize, shape: RecurrentShape) -> DeltaProjections {
    let key = shape.key_size;
    let heads = shape.value_heads / shape.key_heads;
    let value = heads * shape.value_size;
    let period = 2 * key + 2 * value;
    let wide = Linear::new(&weights.scope("in_proj_qkvz"), hidden, shape.key_heads * period, false);
    let narrow = Linear::new(&weights.scope("in_proj_ba"), hidden, 2 * shape.value_heads, false);
    DeltaProjections {
        queries: wide.outputs_of_each("q", period, 0..key),
        keys: wide.outputs_of_each("k", period, key..2 * key),
        values: wide.outputs_of_each("v", period, 2 * key..2 * key + value),
        gate: wide.outputs_of_each("z", period, 2 * key + value..period),
        strengths: narrow.outputs_of_each("b", 2 * heads, 0..heads),
        time_steps: narrow.outputs_of_each("a", 2 * heads, heads..2 * heads),
    }
}

/// Qwen3.5 has a tensor for each projection, except that queries, keys and values share one.
pub(super) fn separate_projections(
    weights: &Scope,
    hidden: usize,
    shape: RecurrentShape,
) -> DeltaProjections {
    let linear = |name: &str, outputs: usize| Linear::new(&weights.scope(name), hidden, outputs, false);
    let [queries, keys, values] = linear("in_proj_qkv", 2 * shape.keys() + shape.values()).cut([
        ("q", shape.keys()),
        ("k", shape.keys()),
        ("v", shape.values()),
    ]);
    DeltaProjections {
        queries,
        keys,
        values,
        gate: linear("in_proj_z", shape.values()),
        strengths: linear("in_proj_b", shape.value_heads),
        time_steps: linear("in_proj_a", shape.value_heads),
    }
}

/// GGUF files split `in_proj_qkvz` into Qwen3.5's tensors, but keep `in_proj_ba` fused.
fn gguf_projections(weights: &Scope, hidden: usize, shape: RecurrentShape) -> DeltaProjections {
    let DeltaProjections { strengths, time_steps, .. } = fused_projections(weights, hidden, shape);
    DeltaProjections { strengths, time_steps, ..separate_projections(weights, hidden, shape) }
}

pub(super) fn feed_forward(
    p: &mut Builder,
    config: &Config,
    input: BufferId,
    layer: &Layer,
) -> Result<BufferId> {
    let routed = qwen3_moe::feed_forward(p, config, input, layer)?;
    if qwen3_moe::is_dense(config, layer)? {
        return Ok(routed);
    }
    let weights = layer.weights.scope("mlp");
    let mlp = Mlp { width: config.keys.require_width("shared_expert_intermediate_size")?, ..config.mlp };
    let [gate] = p
        .matmul(input, [Linear::new(&weights.scope("shared_expert_gate"), config.hidden, 1, false).padded()]);
    let shared = gated_mlp(p, input, weights.scope("shared_expert"), mlp);
    let shared = p.scale(shared, Factor::Sigmoid(gate));
    Ok(p.add(routed, shared))
}

fn layer_types(keys: &ConfigKeys, layers: usize) -> Result<Vec<LayerType>> {
    let period = keys.require_size("full_attention_interval")?;
    let by_period =
        |number: usize| if number.is_multiple_of(period) { LayerType::Full } else { LayerType::Recurrent };
    let listed = LayerType::read(keys, "layer_types", layers, &[LayerType::Full, LayerType::Recurrent])?;
    Ok(listed.unwrap_or_else(|| (1..=layers).map(by_period).collect()))
}
