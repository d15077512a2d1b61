//! Phi-3 and Phi-4: Mistral with fused tensors, and maybe a partial or a long RoPE.

use super::mistral::MISTRAL;
use super::{Family, Result};
use crate::config::{Config, LayerType};
use crate::decoder::{Decoder, Layer, pre_norm_block};
use crate::keys::ConfigKeys;
use crate::layers::{Attention, Mlp, MlpGate, gated_mlp};
use crate::program::{BufferId, Builder};

pub(super) const PHI3: Family = Family {
    model_type: "phi3",
    defaults: r#"{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}"#,
    own_keys: &["auto_map", "partial_rotary_factor"],
    layer_keys,
    program: |config| Decoder::new(config).build(block),
    ..MISTRAL
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let options = Attention { fused_qkv: true, ..config.attention(layer) };
    pre_norm_block(p, config, residual, layer, options, |p, normed| {
        Ok(gated_mlp(p, normed, weights.scope("mlp"), Mlp { gate: MlpGate::Fused, ..config.mlp }))
    })
}

/// Translates `su` and `yarn`, which the first Phi-3 checkpoints used as names for `longrope`.
fn layer_keys(keys: &ConfigKeys, _: usize, _: LayerType) -> Result<ConfigKeys> {
    let scaling = keys.nested("rope_scaling")?;
    let kind: Option<String> = scaling.get(scaling.first_set(["rope_type", "type"]))?;
    if !matches!(kind.as_deref(), Some("su" | "yarn")) {
        return Ok(keys.clone());
    }
    Ok(keys.clone().with("rope_scaling", scaling.with("rope_type", "longrope")))
}
