//! DeepSeek V3 and R1, and Kimi K2: latent attention, and experts that are routed as GLM's are.

use super::glm4_moe::{feed_forward, is_draft_head};
use super::llama::LLAMA;
use super::{Family, Result};
use crate::config::{Config, yarn_score_factor};
use crate::decoder::{Decoder, Layer, mixer_block};
use crate::keys::{ConfigKeys, MAX_COUNT};
use crate::layers::{LatentAttention, latent_attention};
use crate::program::{BufferId, Builder, RmsNorm};

pub(super) const DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    defaults: r#"{
        "max_position_embeddings": 4096, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": true, "first_k_dense_replace": 3,
        "n_shared_experts": 1, "n_group": 8, "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5
    }"#,
    // `auto_map` is allowed because the code that published checkpoints bring computes the same as transformers.
    own_keys: &["attention_bias", "auto_map"],
    common_keys,
    is_ignorable: is_draft_head,
    program: |config| Decoder::new(config).build(block),
    ..LLAMA
};

pub(super) const KIMI_K2: Family = Family { model_type: "kimi_k2", ..DEEPSEEK_V3 };

const MAX_LATENT_SIZE: usize = 512;
const MAX_ROTATED_SIZE: usize = 64;
/// The epsilon of the norms inside attention, which ignore `rms_norm_eps`.
const INNER_EPSILON: f32 = 1e-6;

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let options = attention_options(config, layer)?;
    let mixer =
        |p: &mut Builder, normed| Ok(latent_attention(p, normed, layer.weights.scope("self_attn"), options));
    mixer_block(p, config, residual, layer, mixer, |p, normed| feed_forward(p, config, normed, layer))
}

fn attention_options(config: &Config, layer: &Layer) -> Result<LatentAttention> {
    let keys = &config.keys;
    let common = config.attention(layer);
    let plain_size = keys.require_head_size("qk_nope_head_dim", MAX_COUNT)?;
    let key_size = (plain_size + common.shape.head_size) as f64;
    Ok(LatentAttention {
        heads: common.shape.heads,
        query_rank: keys.is_set("q_lora_rank").then(|| keys.require_width("q_lora_rank")).transpose()?,
        latent_size: keys.require_head_size("kv_lora_rank", MAX_LATENT_SIZE)?,
        plain_size,
        rotated_size: common.shape.head_size,
        value_size: keys.require_head_size("v_head_dim", MAX_COUNT)?,
        rotation: common.rotation.expect("the config gives every layer a rotation"),
        interleaved: keys.flag("rope_interleave")?,
        splits_expansion: config.splits_projections,
        bias: common.output_bias,
        norm: RmsNorm::new(INNER_EPSILON),
        score_divisor: (key_size.sqrt() / yarn_score_factor(keys)?) as f32,
    })
}

/// Sets `head_dim` to the size of the rotated part of a head, since that is what RoPE is computed for.
fn common_keys(keys: ConfigKeys) -> Result<ConfigKeys> {
    // A checkpoint's own code reads these keys, while transformers assumes these values.
    for (key, assumed) in [("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")] {
        if keys.get::<String>(key)?.is_some_and(|value| value != assumed) {
            return Err(keys.unsupported(key, &format!("it must be {assumed}")));
        }
    }
    if keys.size("moe_layer_freq")?.is_some_and(|period| period != 1) {
        return Err(keys.unsupported("moe_layer_freq", "it must be 1"));
    }
    let rotated_size = keys.require_head_size("qk_rope_head_dim", MAX_ROTATED_SIZE)?;
    Ok(keys.with("head_dim", rotated_size))
}
