//! Granite 4: Granite's multipliers, layers of Mamba-2 or of attention, and a shared MLP that may have experts beside it.

use super::granite::{attention_options, decoder};
use super::granitemoe::GRANITEMOE;
use super::{Family, Result};
use crate::config::{Config, LayerType, RecurrentKeys};
use crate::decoder::Layer;
use crate::keys::ConfigKeys;
use crate::layers::{Attention, Mamba, Mlp, MlpGate, attention, experts, gated_mlp, mamba, route};
use crate::program::{BufferId, Builder};

pub(super) const GRANITEMOEHYBRID: Family = Family {
    model_type: "granitemoehybrid",
    defaults: r#"{
        "max_position_embeddings": 2048, "attention_multiplier": 1.0, "embedding_multiplier": 1.0,
        "logits_scaling": 1.0, "residual_multiplier": 1.0, "num_local_experts": 8, "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256,
        "mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": true
    }"#,
    common_keys,
    layer_types: |keys, layers| {
        let key = keys.first_set(["layers_block_type", "layer_types"]);
        LayerType::read(keys, key, layers, &[LayerType::Full, LayerType::Recurrent])?
            .ok_or_else(|| keys.missing(key))
    },
    renames: &[
        ("moe.input_linear.weight", "moe.experts.gate_up_proj"),
        ("moe.output_linear.weight", "moe.experts.down_proj"),
        ("router.layer.", "router."),
        ("shared_mlp.input_linear.", "shared_mlp.gate_up_proj."),
        ("shared_mlp.output_linear.", "shared_mlp.down_proj."),
    ],
    program: |config| decoder(config)?.build(block),
    ..GRANITEMOE
};

pub(crate) const SIZES: RecurrentKeys = RecurrentKeys {
    key_heads: "mamba_n_groups",
    key_size: "mamba_d_state",
    value_heads: "mamba_n_heads",
    value_size: "mamba_d_head",
    conv_taps: "mamba_d_conv",
    activation: "hidden_act",
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let scale = config.keys.require_factor("residual_multiplier")?;
    let normed = p.rms_norm(residual, weights.scope("input_layernorm"), config.norm);
    let mixed = mixer(p, config, normed, layer)?;
    let residual = p.add_scaled(residual, mixed, scale);
    let normed = p.rms_norm(residual, weights.scope("post_attention_layernorm"), config.norm);
    let fed = feed_forward(p, config, normed, layer)?;
    Ok(p.add_scaled(residual, fed, scale))
}

fn mixer(p: &mut Builder, config: &Config, input: BufferId, layer: &Layer) -> Result<BufferId> {
    let keys = &config.keys;
    if layer.kind == LayerType::Recurrent {
        let projection_bias = keys.flag("mamba_proj_bias")?;
        let conv_bias = keys.flag("mamba_conv_bias")?;
        let options = Mamba { projection_bias, conv_bias, ..config.mamba(&SIZES)? };
        return Ok(mamba(p, input, layer.weights.scope("mamba"), options));
    }
    let rotates = keys.get::<String>("position_embedding_type")?.is_some_and(|kind| kind == "rope");
    let options = attention_options(config, layer)?;
    let options = Attention { rotation: options.rotation.filter(|_| rotates), ..options };
    Ok(attention(p, input, layer.weights.scope("self_attn"), options))
}

fn feed_forward(p: &mut Builder, config: &Config, input: BufferId, layer: &Layer) -> Result<BufferId> {
    let width = config.keys.require_width("shared_intermediate_size")?;
    let gate = if config.splits_projections { MlpGate::Separate } else { MlpGate::Fused };
    let mlp = Mlp { width, gate, ..config.mlp };
    let shared = gated_mlp(p, input, layer.weights.scope("shared_mlp"), mlp);
    if config.keys.require::<usize>("num_local_experts")? == 0 {
        return Ok(shared);
    }
    let moe = layer.weights.scope("block_sparse_moe");
    let choices =
        route(p, input, moe.scope("router"), config.routing("num_local_experts", "num_experts_per_tok")?);
    let routed = experts(p, input, choices, moe.scope("experts"), config.mlp, config.expert_layout);
    Ok(p.add(routed, shared))
}

/// Derives the size of Mamba's heads, which a config may leave out or set to "auto".
fn common_keys(keys: ConfigKeys) -> Result<ConfigKeys> {
    let width = keys.require_count("mamba_expand")? * keys.require_size("hidden_size")?;
    let size = width / keys.require_count(SIZES.value_heads)?;
    let is_given = keys.get::<usize>(SIZES.value_size).is_ok_and(|size| size.is_some());
    Ok(if is_given { keys } else { keys.with(SIZES.value_size, size) })
}
