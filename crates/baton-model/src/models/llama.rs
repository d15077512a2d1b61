//! Llama 2 and 3.x, and models that reuse them, such as SmolLM2.

use super::{Family, Result};
use crate::config::{Config, LayerType};
use crate::decoder::{Decoder, Layer};
use crate::layers::{ExpertLayout, attention, gated_mlp};
use crate::program::{BufferId, Builder};

pub(super) const LLAMA: Family = Family {
    model_type: "llama",
    defaults: r#"{"max_position_embeddings": 2048}"#,
    own_keys: &["attention_bias", "mlp_bias"],
    common_keys: Ok,
    layer_types: |_, layers| Ok(vec![LayerType::Full; layers]),
    layer_keys: |keys, _, _| Ok(keys.clone()),
    renames: &[],
    expert_layout: ExpertLayout::Separate,
    is_ignorable: |_, _| false,
    diffusion: false,
    host_tensors: None,
    program: |config| Decoder::new(config).build(block),
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let normed = p.rms_norm(residual, weights.scope("input_layernorm"), config.norm);
    let attended = attention(p, normed, weights.scope("self_attn"), config.attention(layer));
    let residual = p.add(residual, attended);
    let normed = p.rms_norm(residual, weights.scope("post_attention_layernorm"), config.norm);
    let mixed = gated_mlp(p, normed, weights.scope("mlp"), config.mlp);
    Ok(p.add(residual, mixed))
}
