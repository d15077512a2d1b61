//! Qwen3.5, dense and with experts: Qwen3-Next with a tensor for each of the delta rule's inputs.

use super::Family;
use super::qwen3_next::{QWEN3_NEXT, feed_forward, program, separate_projections};
use crate::layers::gated_mlp;

pub(super) const QWEN3_5: Family = Family {
    model_type: "qwen3_5_text",
    // Its RoPE has three axes. For text all three positions are equal, which gives the ordinary rotation.
    own_keys: &["attention_bias", "mrope_interleaved", "mrope_section", "partial_rotary_factor"],
    program: |config| {
        program(config, separate_projections, |p, config, input, layer| {
            Ok(gated_mlp(p, input, layer.weights.scope("mlp"), config.mlp))
        })
    },
    ..QWEN3_NEXT
};

pub(super) const QWEN3_5_MOE: Family = Family {
    model_type: "qwen3_5_moe_text",
    own_keys: &[
        "attention_bias",
        "mrope_interleaved",
        "mrope_section",
        "num_experts",
        "partial_rotary_factor",
    ],
    // The model has no dense layer, so its config lacks the `intermediate_size` that every family must have.
    common_keys: |keys| {
        let width = keys.require_width("moe_intermediate_size")?;
        Ok(keys.with("intermediate_size", width))
    },
    program: |config| program(config, separate_projections, feed_forward),
    ..QWEN3_NEXT
};
