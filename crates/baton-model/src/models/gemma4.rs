//! Gemma 4: Gemma 3's block with larger heads in the full layers. A model may also have layers that reuse
//! earlier keys and values, experts beside its MLP, and an embedding for each layer.

use std::f32::consts::FRAC_1_SQRT_2;

use super::gemma2;
use super::llama::LLAMA;
use super::{Family, Result, layer_of};
use crate::Program;
use crate::config::{Config, LayerType};
use crate::decoder::{Decoder, Layer};
use crate::keys::ConfigKeys;
use crate::layers::{Attention, AttentionShape, ExpertLayout, Mlp, Routing, experts, gated_mlp, route};
use crate::program::{BufferId, Builder, Factor, KvLayerId, Linear, Scope};

pub(super) const GEMMA4: Family = Family {
    model_type: "gemma4_text",
    defaults: r#"{
        "max_position_embeddings": 131072, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "sliding_window": 512, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144, "num_kv_shared_layers": 0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        }
    }"#,
    own_keys: &[
        "attention_bias",
        "final_logit_softcapping",
        "hidden_activation",
        "num_experts",
        "partial_rotary_factor",
        "per_layer_config",
        "use_bidirectional_attention",
    ],
    layer_types,
    layer_keys,
    is_ignorable,
    program,
    ..LLAMA
};

fn program(config: &Config) -> Result<Program> {
    // The value "vision" concerns only the tokens of images.
    let both_ways = "use_bidirectional_attention";
    if config.keys.get::<String>(both_ways)?.is_some_and(|tokens| tokens != "vision") {
        return Err(config.keys.unsupported(both_ways, "attention over text must be causal"));
    }
    let first_sharing = first_sharing_layer(&config.keys)?;
    let mut shared = ReusedAcrossLayers { first_sharing, layer_inputs: None, caches: [None; 2] };
    let decoder = Decoder { final_norm: config.norm, ..gemma2::decoder(config)? };
    decoder.build(|p, config, residual, layer| shared.block(p, config, residual, layer))
}

/// What later layers reuse from earlier ones.
struct ReusedAcrossLayers {
    /// From this layer on, each layer attends to the keys and values of the last earlier layer of its type.
    first_sharing: usize,
    /// The extra embedding of each layer, side by side.
    layer_inputs: Option<BufferId>,
    /// The cache layer and the shape of the latest full layer, then those of the latest sliding layer.
    caches: [Option<(KvLayerId, AttentionShape)>; 2],
}

impl ReusedAcrossLayers {
    fn block(
        &mut self,
        p: &mut Builder,
        config: &Config,
        residual: BufferId,
        layer: &Layer,
    ) -> Result<BufferId> {
        let weights = &layer.weights;
        let norm = config.norm;
        if layer.index == 0 {
            self.layer_inputs = layer_inputs(p, config, residual)?;
        }
        let normed = p.rms_norm(residual, weights.scope("input_layernorm"), norm);
        let attended = self.self_attention(p, config, normed, layer)?;
        let attended = p.rms_norm(attended, weights.scope("post_attention_layernorm"), norm);
        let residual = p.add(residual, attended);
        let mixed = self.feed_forward(p, config, residual, layer)?;
        let mixed = p.rms_norm(mixed, weights.scope("post_feedforward_layernorm"), norm);
        let mut residual = p.add(residual, mixed);
        if let Some(all) = self.layer_inputs {
            let update = gate_layer_input(p, config, residual, all, layer);
            residual = p.add(residual, update);
        }
        let scalar = p.vector(vec![weights.tensor("layer_scalar", &[1])]);
        Ok(p.scale(residual, Factor::Learned(scalar)))
    }

    fn self_attention(
        &mut self,
        p: &mut Builder,
        config: &Config,
        input: BufferId,
        layer: &Layer,
    ) -> Result<BufferId> {
        let weights = layer.weights.scope("self_attn");
        let norm = config.norm;
        let options = Attention { score_divisor: 1.0, ..config.attention(layer) };
        let head_size = options.shape.head_size;
        let [query, key, value] =
            options.projections(&weights, config.hidden).map(|linear| linear.into_heads(head_size));
        let latest = &mut self.caches[usize::from(options.is_sliding)];
        let (queries, cache) = if layer.index >= self.first_sharing {
            let Some((cache, _)) = latest.filter(|(_, shape)| *shape == options.shape) else {
                let advice = "each layer that shares keys needs an earlier one of its type and shape";
                return Err(config.keys.invalid("num_kv_shared_layers", advice));
            };
            (p.matmul(input, [query])[0], cache)
        } else {
            let [queries, keys, values] = if config.keys.flag("attention_k_eq_v")? && !options.is_sliding {
                let [queries, keys] = p.matmul(input, [query, key]);
                [queries, keys, keys]
            } else {
                p.matmul(input, [query, key, value])
            };
            let keys = p.norm_runs(keys, head_size, weights.scope("k_norm"), norm);
            let values = p.norm_runs(values, head_size, weights.scope("v_norm"), norm.without_weights());
            let cache = options.cache(p, keys, values);
            *latest = Some((cache, options.shape));
            (queries, cache)
        };
        let queries = p.norm_runs(queries, head_size, weights.scope("q_norm"), norm);
        let queries = options.prepare_queries(p, queries);
        Ok(options.attend(p, queries, cache, &weights, config.hidden))
    }

    fn feed_forward(
        &self,
        p: &mut Builder,
        config: &Config,
        residual: BufferId,
        layer: &Layer,
    ) -> Result<BufferId> {
        let keys = &config.keys;
        let weights = &layer.weights;
        let norm = config.norm;
        let is_double = keys.flag("use_double_wide_mlp")? && layer.index >= self.first_sharing;
        let mlp = Mlp { width: config.mlp.width * if is_double { 2 } else { 1 }, ..config.mlp };
        let normed = p.rms_norm(residual, weights.scope("pre_feedforward_layernorm"), norm);
        let dense = gated_mlp(p, normed, weights.scope("mlp"), mlp);
        if !keys.flag("enable_moe_block")? {
            return Ok(dense);
        }
        let dense = p.rms_norm(dense, weights.scope("post_feedforward_layernorm_1"), norm);

        let router = weights.scope("router");
        let routing = config.routing("num_experts", "top_k_experts")?;
        let expert_scales = Some(router.tensor("per_expert_scale", &[routing.experts]));
        let normed =
            p.rms_norm(residual, router.clone(), norm.scaled("scale", 1.0 / (config.hidden as f32).sqrt()));
        let choices = route(p, normed, router.scope("proj"), Routing { expert_scales, ..routing });
        let expert = Mlp { width: keys.require_width("moe_intermediate_size")?, ..config.mlp };
        let normed = p.rms_norm(residual, weights.scope("pre_feedforward_layernorm_2"), norm);
        let routed = experts(p, normed, choices, weights.scope("experts"), expert, ExpertLayout::Stacked);
        let routed = p.rms_norm(routed, weights.scope("post_feedforward_layernorm_2"), norm);
        Ok(p.add(dense, routed))
    }
}

/// An extra input for each layer: a second embedding of the token, plus a projection of its first embedding.
fn layer_inputs(p: &mut Builder, config: &Config, embedding: BufferId) -> Result<Option<BufferId>> {
    let keys = &config.keys;
    if keys.require::<usize>("hidden_size_per_layer_input")? == 0 {
        return Ok(None);
    }
    if keys.require_size("vocab_size_per_layer_input")? != config.vocab {
        return Err(keys.unsupported("vocab_size_per_layer_input", "it must equal vocab_size"));
    }
    let width = keys.require_width("hidden_size_per_layer_input")?;
    let total = width * config.attention_layers.len();
    let table = p.vocab_matrix("embed_tokens_per_layer.weight", total);
    let looked_up = p.embed(table);
    let linear = Linear::new(&Scope::new("per_layer_model_projection"), config.hidden, total, false);
    let [projected] = p.matmul(embedding, [linear]);
    let projected = p.scale(projected, Factor::Constant(1.0 / (config.hidden as f32).sqrt()));
    let projected = p.norm_runs(projected, width, Scope::new("per_layer_projection_norm"), config.norm);
    let sum = p.add_scaled(projected, looked_up, (width as f32).sqrt());
    Ok(Some(p.scale(sum, Factor::Constant(FRAC_1_SQRT_2))))
}

/// The update that this layer's extra input makes to the residual. `all` has the extra inputs of all layers.
fn gate_layer_input(
    p: &mut Builder,
    config: &Config,
    residual: BufferId,
    all: BufferId,
    layer: &Layer,
) -> BufferId {
    let weights = &layer.weights;
    let hidden = config.hidden;
    let width = p.width(all) / config.attention_layers.len();
    let own = p.slice(all, layer.index * width, width);
    let [gate] =
        p.matmul(residual, [Linear::new(&weights.scope("per_layer_input_gate"), hidden, width, false)]);
    let gated = p.activate(config.mlp.activation, gate, own);
    let [update] =
        p.matmul(gated, [Linear::new(&weights.scope("per_layer_projection"), width, hidden, false)]);
    p.rms_norm(update, weights.scope("post_per_layer_input_norm"), config.norm)
}

fn first_sharing_layer(keys: &ConfigKeys) -> Result<usize> {
    Ok(keys.require_size("num_hidden_layers")?.saturating_sub(keys.require("num_kv_shared_layers")?))
}

/// Published checkpoints hold key and value weights even for the layers that reuse an earlier layer's keys and values.
fn is_ignorable(config: &Config, name: &str) -> bool {
    let first_sharing = first_sharing_layer(&config.keys).unwrap_or(usize::MAX);
    let sharing_layers = first_sharing..config.attention_layers.len();
    layer_of(name).is_some_and(|layer| sharing_layers.contains(&layer))
        && [".k_proj.", ".v_proj.", ".k_norm."].iter().any(|module| name.contains(module))
}

fn layer_types(keys: &ConfigKeys, layers: usize) -> Result<Vec<LayerType>> {
    let mut types = LayerType::with_period(keys, layers, 6)?;
    // transformers does this whatever the config says.
    types[layers - 1] = LayerType::Full;
    Ok(types)
}

fn layer_keys(keys: &ConfigKeys, index: usize, layer_type: LayerType) -> Result<ConfigKeys> {
    let mut own = keys.with_rope_of(layer_type)?;
    if keys.is_set("per_layer_config") {
        let all = keys.nested("per_layer_config")?;
        let Some(name) = all.names().find(|name| name.parse() == Ok(index)) else { return Ok(own) };
        let overrides = all.nested(name)?;
        for key in overrides.names() {
            if !["head_dim", "num_key_value_heads"].contains(&key) {
                return Err(
                    overrides.unsupported(key, "layers may differ only in head_dim and num_key_value_heads")
                );
            }
            own = own.with(key, overrides.require_size(key)?);
        }
    } else if layer_type == LayerType::Full {
        own = own.with("head_dim", keys.require_width("global_head_dim")?);
        if keys.flag("attention_k_eq_v")?
            && let Some(heads) = keys.size("num_global_key_value_heads")?
        {
            own = own.with("num_key_value_heads", heads);
        }
    }
    Ok(own)
}
