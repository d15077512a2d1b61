//! Refuses settings that Baton does not implement. Ignoring one would compute a different model from the one that was
//! trained.

use super::Family;
use crate::ModelError;
use crate::keys::ConfigKeys;

/// Keys that change the arithmetic when they are set. A config may set one only if its family lists the key in
/// [`Family::own_keys`].
const ARITHMETIC_KEYS: [&str; 20] = [
    "attention_bias",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "clip_qkv",
    "dual_chunk_attention_config",
    "embedding_multiplier",
    "final_logit_softcapping",
    "llama_4_scaling",
    "logit_scale",
    "logits_scaling",
    "mlp_bias",
    "no_rope_layers",
    "num_experts",
    "num_local_experts",
    "per_layer_config",
    "residual_multiplier",
    "rope_interleaved",
    "use_bidirectional_attention",
    "use_mrope",
];

pub(super) fn refuse_unsupported_keys(keys: &ConfigKeys, family: &Family) -> Result<(), ModelError> {
    if let Some(key) = ARITHMETIC_KEYS.into_iter().find(|key| keys.is_set(key) && !family.reads(key)) {
        return Err(keys.unsupported(key, "choose a model without it"));
    }
    if keys.get("is_causal")? == Some(false) && !family.diffusion {
        return Err(keys.unsupported("is_causal", "attention must be causal"));
    }
    let own_code = keys.nested("auto_map")?;
    if own_code.is_set("AutoModelForCausalLM") && !family.reads("auto_map") {
        let advice = "if the model computes the same without its own code, remove that key from a copy";
        return Err(own_code.unsupported("AutoModelForCausalLM", advice));
    }
    Ok(())
}
