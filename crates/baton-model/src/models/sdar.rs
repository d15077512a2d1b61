//! SDAR: Qwen3's tensors, dense or with experts, trained to fill in blocks of masked tokens.
//!
//! transformers has no block diffusion, so these models always bring their own code. Their published configs
//! name neither the block size nor the mask token.

use super::Family;
use super::qwen3::QWEN3;
use super::qwen3_moe::QWEN3_MOE;

pub(super) const SDAR: Family = Family {
    model_type: "sdar",
    defaults: r#"{
        "max_position_embeddings": 32768, "head_dim": 128, "sliding_window": 4096, "max_window_layers": 28,
        "block_size": 4, "mask_token_id": 151669
    }"#,
    own_keys: &["attention_bias", "auto_map"],
    diffusion: true,
    ..QWEN3
};

pub(super) const SDAR_MOE: Family = Family {
    model_type: "sdar_moe",
    own_keys: &["attention_bias", "auto_map", "num_experts", "num_local_experts"],
    program: QWEN3_MOE.program,
    ..SDAR
};
