//! The keys of `deepseek2`, which is the architecture of DeepSeek V2 and V3, and of Kimi K2.

use super::shared::SCORING;
use super::{KEY_SIZE, ROTATED_SIZE, Translation, VALUE_SIZE};
use crate::ModelError;

pub(in super::super) fn deepseek(translation: &mut Translation<'_>) -> Result<(), ModelError> {
    let layers = translation.leave_out_draft_layers()?;
    add_experts(translation, layers)?;
    add_attention(translation)
}

fn add_experts(translation: &mut Translation<'_>, layers: usize) -> Result<(), ModelError> {
    if translation.take(SCORING)?.is_none() {
        let advice =
            "without it, experts are scored with a softmax as in DeepSeek V2; choose V3 or a later model";
        return Err(translation.unsupported(SCORING, advice));
    }
    translation.add_sigmoid_routing()?;
    translation.rename_expert_count("n_routed_experts");
    translation.set("first_k_dense_replace", 0);
    translation.copy("leading_dense_block_count", "first_k_dense_replace")?;

    // Early files do not say that DeepSeek V3 and R1 choose among groups. No other model has their sizes.
    let is_v3 = layers == 61 && translation.take_size("expert_count")? == Some(256);
    if is_v3 && translation.take("expert_group_count")?.is_none() {
        translation.set("n_group", 8);
        translation.set("topk_group", 4);
    }
    Ok(())
}

fn add_attention(translation: &mut Translation<'_>) -> Result<(), ModelError> {
    const WEIGHT: &str = "rope.scaling.yarn_log_multiplier";
    let query_rank = translation.take("attention.q_lora_rank")?;
    translation.set("q_lora_rank", query_rank);
    translation.copy_size("attention.kv_lora_rank", "kv_lora_rank")?;

    // If a file has the keys that end in `_mla`, they give the heads' sizes, and the usual keys give the sizes in the
    // cache.
    let key_size = translation.require_size(KEY_SIZE)?;
    let value_size = translation.require_size(VALUE_SIZE)?;
    let key_size = translation.take_size("attention.key_length_mla")?.unwrap_or(key_size);
    let value_size = translation.take_size("attention.value_length_mla")?.unwrap_or(value_size);
    let rotated_size = translation.copy_size(ROTATED_SIZE, "qk_rope_head_dim")?;
    translation.set("qk_nope_head_dim", key_size.saturating_sub(rotated_size));
    translation.set("v_head_dim", value_size);

    // The converter stores a tenth of `mscale_all_dim`. In every published model, `mscale` equals it.
    if translation.take(WEIGHT)?.is_some() {
        let tenth: f64 = translation.metadata.require(&translation.full_name(WEIGHT))?;
        for key in ["mscale", "mscale_all_dim"] {
            translation.config["rope_scaling"][key] = (10.0 * tenth).into();
        }
    }
    Ok(())
}
