//! Mixtral: Mistral with a mixture of experts in every layer.

use super::mistral::MISTRAL;
use super::{Family, Result};
use crate::config::Config;
use crate::decoder::{Decoder, Layer, pre_norm_block};
use crate::layers::{experts, route};
use crate::program::{BufferId, Builder};

pub(super) const MIXTRAL: Family = Family {
    model_type: "mixtral",
    defaults: r#"{
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "default_theta": 1e6
    }"#,
    own_keys: &["num_local_experts"],
    renames: &[
        (".block_sparse_moe.", ".mlp."),
        (".w1.", ".gate_proj."),
        (".w2.", ".down_proj."),
        (".w3.", ".up_proj."),
    ],
    program: |config| Decoder::new(config).build(block),
    ..MISTRAL
};

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> Result<BufferId> {
    let weights = &layer.weights;
    let routing = config.routing("num_local_experts", "num_experts_per_tok")?;
    pre_norm_block(p, config, residual, layer, config.attention(layer), |p, normed| {
        let choices = route(p, normed, weights.scope("mlp.gate"), routing);
        Ok(experts(p, normed, choices, weights.scope("mlp.experts"), config.mlp, config.expert_layout))
    })
}
