//! The keys of the architectures that have recurrent layers.

use serde::de::DeserializeOwned;

use super::{HAS_ROPE, KV_HEADS, ROTATED_SIZE, Translation, VALUE_SIZE, require_plain_attention};
use crate::ModelError;
use crate::checkpoint::gguf::tensors::has_in_some_layer;
use crate::config::{LayerType, RecurrentKeys};
use crate::models;

const MLP_WIDTH: &str = "feed_forward_length";
const STATE_SIZE: &str = "ssm.state_size";
const SHARED_WIDTH: &str = "expert_shared_feed_forward_length";

/// Qwen3-Next and Qwen3.5.
pub(in super::super) fn qwen(translation: &mut Translation<'_>) -> Result<(), ModelError> {
    const RECURRENT_LAYERS: &str = "attention.recurrent_layers";
    let layers = translation.leave_out_draft_layers()?;
    translation.add_recurrent_sizes(&models::QWEN_SIZES)?;
    translation.copy("full_attention_interval", "full_attention_interval")?;
    if translation.take(RECURRENT_LAYERS)?.is_some() {
        let is_recurrent: Vec<bool> = translation.take_for_each_block(RECURRENT_LAYERS)?;
        let kind = |&is_recurrent: &bool| if is_recurrent { LayerType::Recurrent } else { LayerType::Full };
        translation.set_layer_types(is_recurrent[..layers].iter().map(kind));
    }

    let head_size = translation.head_size()?;
    let rotated = translation.take_size(ROTATED_SIZE)?.unwrap_or(head_size);
    translation.set("partial_rotary_factor", rotated as f64 / head_size as f64);
    // This key divides the rotation among the axes of an image. In text all axes have the same position, so it is
    // ignored.
    translation.take("rope.dimension_sections")?;

    translation.rename_expert_count("num_experts");
    translation.copy(SHARED_WIDTH, "shared_expert_intermediate_size")
}

/// The converter writes a Granite 4 without recurrent layers as one of Granite 3's architectures, but with Granite 4's
/// keys.
pub(in super::super) fn granite_3_or_4(translation: &mut Translation<'_>) -> Result<(), ModelError> {
    if translation.take(STATE_SIZE)?.is_none() {
        return require_plain_attention(translation);
    }
    translation.set("model_type", "granitemoehybrid");
    granite_4(translation)
}

pub(in super::super) fn granite_4(translation: &mut Translation<'_>) -> Result<(), ModelError> {
    translation.add_recurrent_sizes(&models::GRANITE_SIZES)?;
    translation.set("mamba_conv_bias", translation.has_conv_bias());
    let kv_heads: Vec<u32> = translation.take_for_each_block(KV_HEADS)?;
    let kind = |kv_heads: u32| if kv_heads == 0 { LayerType::Recurrent } else { LayerType::Full };
    translation.set_layer_types(kv_heads.into_iter().map(kind));

    translation.add_usual_attention_multiplier()?;
    if translation.take(HAS_ROPE)? == Some(false.into()) {
        translation.take(ROTATED_SIZE)?;
    } else {
        translation.require_head_size(ROTATED_SIZE)?;
        translation.set("position_embedding_type", "rope");
    }

    translation.config.entry("num_local_experts").or_insert(0.into());
    translation.copy(MLP_WIDTH, "shared_intermediate_size")?;
    translation.copy(SHARED_WIDTH, "shared_intermediate_size")
}

/// Nemotron-H, Nemotron Nano 2 and Nemotron 3.
pub(in super::super) fn nemotron(translation: &mut Translation<'_>) -> Result<(), ModelError> {
    let layers = translation.leave_out_draft_layers()?;
    translation.add_recurrent_sizes(&models::NEMOTRON_SIZES)?;
    translation.set("use_conv_bias", translation.has_conv_bias());
    translation.copy("attention.layer_norm_rms_epsilon", "layer_norm_epsilon")?;
    translation.copy("attention.layer_norm_epsilon", "layer_norm_epsilon")?;
    // Nemotron's attention has no RoPE, whatever these keys say.
    translation.take(HAS_ROPE)?;
    translation.take(ROTATED_SIZE)?;

    let has_experts = translation.rename_expert_count("n_routed_experts");
    translation.add_sigmoid_routing()?;
    translation.copy(SHARED_WIDTH, "moe_shared_expert_intermediate_size")?;
    translation.copy("moe_latent_size", "moe_latent_size")?;
    let width = translation.take_common_size(MLP_WIDTH)?;
    translation.set("intermediate_size", width);

    let kv_heads: Vec<u32> = translation.take_for_each_block(KV_HEADS)?;
    let widths: Vec<u32> = translation.take_for_each_block(MLP_WIDTH)?;
    translation.set_layer_types((0..layers).map(|layer| match (kv_heads[layer], widths[layer]) {
        (0, 0) => LayerType::Recurrent,
        (_, 0) => LayerType::Full,
        _ if has_experts => LayerType::Experts,
        _ => LayerType::Mlp,
    }));
    Ok(())
}

impl Translation<'_> {
    /// Copies the sizes of a recurrent layer. GGUF uses the first Mamba's key names for both Mamba-2 and the delta
    /// rule.
    fn add_recurrent_sizes(&mut self, keys: &RecurrentKeys) -> Result<(), ModelError> {
        const WIDTH: &str = "ssm.inner_size";
        self.require_head_size(VALUE_SIZE)?;
        self.copy_size("ssm.conv_kernel", keys.conv_taps)?;
        self.copy_size("ssm.group_count", keys.key_heads)?;
        self.copy_size(STATE_SIZE, keys.key_size)?;
        let value_heads = self.copy_size("ssm.time_step_rank", keys.value_heads)?;
        let width = self.require_size(WIDTH)?;
        if !width.is_multiple_of(value_heads) {
            return Err(self.unsupported(WIDTH, &format!("it must be a multiple of the {value_heads} heads")));
        }
        self.set(keys.value_size, width / value_heads);
        Ok(())
    }

    /// A required list with one entry for each block, including the blocks of a draft head.
    fn take_for_each_block<T: DeserializeOwned>(&mut self, name: &str) -> Result<Vec<T>, ModelError> {
        self.take(name)?;
        let name = self.full_name(name);
        let blocks = self.require_count("block_count")?;
        self.metadata.list(&name, blocks)?.ok_or_else(|| self.metadata.missing(&name))
    }

    fn set_layer_types(&mut self, types: impl Iterator<Item = LayerType>) {
        self.set("layer_types", types.map(LayerType::name).collect::<Vec<_>>());
    }

    fn has_conv_bias(&self) -> bool {
        has_in_some_layer(self.tensors, "ssm_conv1d.bias")
    }
}
