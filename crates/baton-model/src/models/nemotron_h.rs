//! Nemotron-H, Nemotron Nano 2 and Nemotron 3. A layer is one of Mamba-2, attention without positions, an MLP or
//! experts, and the last two have a squared ReLU and no gate.

use super::glm4_moe::read_routing;
use super::llama::LLAMA;
use super::{Family, Result};
use crate::config::{Config, LayerType, RecurrentKeys};
use crate::decoder::{Decoder, Layer};
use crate::keys::ConfigKeys;
use crate::layers::{Attention, Mamba, Mlp, MlpGate, attention, experts, gated_mlp, mamba, route};
use crate::program::{Activation, BufferId, Builder, Linear, Scope};

pub(super) const NEMOTRON_H: Family = Family {
    model_type: "nemotron_h",
    defaults: r#"{
        "max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128, "layer_norm_epsilon": 1e-5,
        "intermediate_size": 21504, "mlp_hidden_act": "relu2", "ssm_state_size": 128, "mamba_num_heads": 128,
        "mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true, "n_group": 1, "topk_group": 1,
        "norm_topk_prob": true, "routed_scaling_factor": 1.0
    }"#,
    // `auto_map` is allowed because the code that published checkpoints bring computes the same as transformers.
    own_keys: &["auto_map", "mlp_bias"],
    common_keys,
    layer_types,
    renames: &[("backbone.", ""), ("embeddings.", "embed_tokens."), ("norm_f.", "norm.")],
    // The multi-token prediction head.
    is_ignorable: |_, name| name.starts_with("mtp."),
    program: |config| Decoder::new(config).build(block),
    ..LLAMA
};

const PATTERN: &str = "hybrid_override_pattern";
const LETTERS: [char; 4] = ['M', '*', '-', 'E'];
const TYPES: [LayerType; 4] = [LayerType::Recurrent, LayerType::Full, LayerType::Mlp, LayerType::Experts];
pub(crate) const SIZES: RecurrentKeys = RecurrentKeys {
    key_heads: "n_groups",
    key_size: "ssm_state_size",
    value_heads: "mamba_num_heads",
    value_size: "mamba_head_dim",
    conv_taps: "conv_kernel",
    activation: "mamba_hidden_act",
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = layer.weights.scope("mixer");
    let mlp = Mlp { activation: Activation::Relu, gate: MlpGate::None, ..config.mlp };
    let normed = p.rms_norm(residual, layer.weights.scope("norm"), config.norm);
    let mixed = match layer.kind {
        LayerType::Recurrent => mamba(p, normed, weights, mamba_options(config)?),
        LayerType::Full | LayerType::Sliding => {
            attention(p, normed, weights, Attention { rotation: None, ..config.attention(layer) })
        }
        LayerType::Mlp => gated_mlp(p, normed, weights, mlp),
        LayerType::Experts => mixture(p, config, normed, weights, mlp)?,
    };
    Ok(p.add(residual, mixed))
}

/// Where a setting has two keys, the older one comes first and wins, as in transformers.
fn mamba_options(config: &Config) -> Result<Mamba> {
    let keys = &config.keys;
    let names = RecurrentKeys {
        key_heads: keys.first_set(["mamba_n_groups", SIZES.key_heads]),
        conv_taps: keys.first_set(["mamba_d_conv", SIZES.conv_taps]),
        ..SIZES
    };
    let conv_bias = keys.get("mamba_conv_bias")?.unwrap_or(keys.flag("use_conv_bias")?);
    Ok(Mamba { projection_bias: keys.flag("use_bias")?, conv_bias, ..config.mamba(&names)? })
}

/// A layer of experts. The routed experts may work at a narrower width than the residual, between two projections.
fn mixture(p: &mut Builder, config: &Config, input: BufferId, weights: Scope, mlp: Mlp) -> Result<BufferId> {
    let keys = &config.keys;
    let narrow = keys.is_set("moe_latent_size").then(|| keys.require_width("moe_latent_size")).transpose()?;
    let project = |p: &mut Builder, from: BufferId, name: &str, width: usize| {
        p.matmul(from, [Linear::new(&weights.scope(name), p.width(from), width, mlp.bias)])[0]
    };
    let routing = read_routing(config)?.with_biased_sigmoid(&weights.scope("gate"));
    let choices = route(p, input, weights.scope("gate"), routing);
    let expert = Mlp { width: keys.require_width("moe_intermediate_size")?, bias: false, ..mlp };
    let narrowed = narrow.map_or(input, |width| project(p, input, "fc1_latent_proj", width));
    let routed = experts(p, narrowed, choices, weights.scope("experts"), expert, config.expert_layout);
    let routed = narrow.map_or(routed, |_| project(p, routed, "fc2_latent_proj", config.hidden));
    let shared = Mlp { width: keys.require_width("moe_shared_expert_intermediate_size")?, ..mlp };
    let shared = gated_mlp(p, input, weights.scope("shared_experts"), shared);
    Ok(p.add(routed, shared))
}

fn common_keys(keys: ConfigKeys) -> Result<ConfigKeys> {
    if keys.require::<String>("mlp_hidden_act")? != "relu2" {
        return Err(keys.unsupported("mlp_hidden_act", "it must be relu2"));
    }
    let layers = match keys.get::<Vec<String>>(list_key(&keys))? {
        Some(names) => names.len(),
        None => keys.require::<String>(PATTERN)?.chars().count(),
    };
    let epsilon = keys.require_positive("layer_norm_epsilon")?;
    Ok(keys.with("num_hidden_layers", layers).with("rms_norm_eps", epsilon))
}

fn list_key(keys: &ConfigKeys) -> &'static str {
    keys.first_set(["layer_types", "layers_block_type"])
}

fn layer_types(keys: &ConfigKeys, layers: usize) -> Result<Vec<LayerType>> {
    if let Some(listed) = LayerType::read(keys, list_key(keys), layers, &TYPES)? {
        return Ok(listed);
    }
    let parse = |letter: char| {
        let index = LETTERS.iter().position(|&known| known == letter);
        index
            .map(|index| TYPES[index])
            .ok_or_else(|| keys.unsupported(PATTERN, "a layer must be M, *, - or E"))
    };
    keys.require::<String>(PATTERN)?.chars().map(parse).collect()
}
