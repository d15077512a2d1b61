//! Ministral 3: Mistral whose queries grow with their position.

use super::mistral::MISTRAL;
use super::{Family, Result};
use crate::config::Config;
use crate::decoder::{Decoder, Layer, pre_norm_block};
use crate::layers::{Attention, gated_mlp};
use crate::program::{BufferId, Builder, Factor};

pub(super) const MINISTRAL3: Family = Family {
    model_type: "ministral3",
    defaults: r#"{"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}"#,
    own_keys: &["llama_4_scaling_beta", "max_position_embeddings"],
    program: |config| Decoder::new(config).build(block),
    ..MISTRAL
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let options = Attention { query_factor: query_factor(config)?, ..config.attention(layer) };
    pre_norm_block(p, config, residual, layer, options, |p, normed| {
        Ok(gated_mlp(p, normed, weights.scope("mlp"), config.mlp))
    })
}

fn query_factor(config: &Config) -> Result<Factor> {
    let rope = config.keys.nested(config.keys.first_set(["rope_scaling", "rope_parameters"]))?;
    let growth = rope.require_factor("llama_4_scaling_beta")?;
    Ok(Factor::ByPosition { growth, period: rope.require_size("original_max_position_embeddings")? })
}
