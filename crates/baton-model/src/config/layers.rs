//! Each layer's attention, from the config.

use super::{Family, LayerType, rope};
use crate::keys::{ConfigKeys, MAX_COUNT};
use crate::layers::{Attention, AttentionShape};
use crate::{ModelError, Window};

/// Returns the attention of each layer, and the model's context, which RoPE scaling may extend. Layers without
/// attention get an entry too.
pub(super) fn read(
    keys: &ConfigKeys,
    family: &Family,
    types: &[LayerType],
    hidden: usize,
) -> Result<(Vec<Attention>, usize), ModelError> {
    if !types.iter().any(|kind| matches!(kind, LayerType::Full | LayerType::Sliding)) {
        let key = keys.first_set(["hybrid_override_pattern", "layers_block_type", "layer_types"]);
        return Err(keys.unsupported(key, "at least one layer must have attention"));
    }
    let stated_context = keys.require_size("max_position_embeddings")?;
    let bias = keys.flag("attention_bias")?;
    let mut context = stated_context;
    let mut layers = Vec::new();
    for (index, &layer_type) in types.iter().enumerate() {
        let keys = (family.layer_keys)(keys, index, layer_type)?;
        let is_sliding = layer_type == LayerType::Sliding;
        let window_size = if is_sliding { keys.size("sliding_window")? } else { None };
        let shape = read_shape(&keys, hidden, window_size)?;
        let (rotation, scaled_context) = rope::read(&keys, family, shape.head_size, stated_context)?;
        context = context.max(scaled_context);
        layers.push(Attention {
            is_sliding,
            qkv_bias: bias,
            output_bias: bias,
            ..Attention::new(shape, rotation)
        });
    }
    for layer in &mut layers {
        layer.shape.window = layer.shape.window.filter(|window| window.size < context);
    }
    Ok((layers, context))
}

fn read_shape(keys: &ConfigKeys, hidden: usize, size: Option<usize>) -> Result<AttentionShape, ModelError> {
    let heads = keys.require_count("num_attention_heads")?;
    let kv_heads = keys.size("num_key_value_heads")?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(
            keys.invalid("num_key_value_heads", &format!("it must divide the {heads} attention heads"))
        );
    }
    let head_size = if keys.is_set("head_dim") {
        keys.require_width("head_dim")?
    } else if hidden.is_multiple_of(heads * 16) {
        hidden / heads
    } else {
        let advice = format!("each head's share of hidden_size, {hidden}, must be a multiple of 16");
        return Err(keys.unsupported("num_attention_heads", &advice));
    };
    if head_size > MAX_COUNT {
        return Err(keys
            .unsupported("head_dim", &format!("it comes to {head_size}, and must be at most {MAX_COUNT}")));
    }
    Ok(AttentionShape { heads, kv_heads, head_size, window: size.map(|size| Window { size, sinks: 0 }) })
}
