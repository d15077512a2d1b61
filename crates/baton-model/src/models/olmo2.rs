//! OLMo 2: each part's output is normed instead of its input, and queries and keys are normed over all heads.

use super::llama::LLAMA;
use super::{Family, Result};
use crate::config::Config;
use crate::decoder::{Decoder, Layer};
use crate::layers::{Attention, QkNorms, attention, gated_mlp};
use crate::program::{BufferId, Builder};

pub(super) const OLMO2: Family = Family {
    model_type: "olmo2",
    defaults: r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}"#,
    own_keys: &["attention_bias"],
    program: |config| Decoder::new(config).build(block),
    ..LLAMA
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let options = Attention { qk_norms: Some(QkNorms::AllHeads(config.norm)), ..config.attention(layer) };
    let attended = attention(p, residual, weights.scope("self_attn"), options);
    let normed = p.rms_norm(attended, weights.scope("post_attention_layernorm"), config.norm);
    let residual = p.add(residual, normed);
    let mixed = gated_mlp(p, residual, weights.scope("mlp"), config.mlp);
    let normed = p.rms_norm(mixed, weights.scope("post_feedforward_layernorm"), config.norm);
    Ok(p.add(residual, normed))
}
