//! Each layer's type and attention, from the config.

use super::keys::MAX_COUNT;
use super::{Keys, rope};
use crate::layers::{Attention, AttentionShape};
use crate::models::Family;
use crate::{ModelError, Window};

/// transformers' kinds of layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LayerType {
    Full,
    Sliding,
    Recurrent,
    /// An MLP that is a layer of its own.
    Mlp,
    /// Experts that are a layer of their own.
    Experts,
}

impl LayerType {
    pub(crate) fn sliding_if(condition: bool) -> Self {
        if condition { Self::Sliding } else { Self::Full }
    }

    /// As a config spells it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Full => "full_attention",
            Self::Sliding => "sliding_attention",
            Self::Recurrent => "linear_attention",
            Self::Mlp => "mlp",
            Self::Experts => "moe",
        }
    }

    /// The types that `key` lists, if it is set. Each must be among the `known` ones.
    pub(crate) fn read(
        keys: &Keys,
        key: &str,
        layers: usize,
        known: &[Self],
    ) -> Result<Option<Vec<Self>>, ModelError> {
        let parse = |name: &String| {
            // Hybrids were published with other names.
            let name = match name.as_str() {
                "attention" => Self::Full.name(),
                "mamba" => Self::Recurrent.name(),
                name => name,
            };
            known.iter().copied().find(|known| known.name() == name).ok_or_else(|| {
                let names: Vec<&str> = known.iter().map(|known| known.name()).collect();
                keys.unsupported(key, &format!("a layer must be {}", names.join(" or ")))
            })
        };
        keys.list::<String>(key, layers)?.map(|names| names.iter().map(parse).collect()).transpose()
    }

    /// The config's `layer_types`, or else what `default` gives for each layer's index.
    pub(crate) fn list(
        keys: &Keys,
        layers: usize,
        default: impl Fn(usize) -> Self,
    ) -> Result<Vec<Self>, ModelError> {
        let listed = Self::read(keys, "layer_types", layers, &[Self::Full, Self::Sliding])?;
        Ok(listed.unwrap_or_else(|| (0..layers).map(default).collect()))
    }

    /// [`Self::list`], where by default every `period`-th layer is full and the others slide.
    pub(crate) fn with_period(keys: &Keys, layers: usize, period: usize) -> Result<Vec<Self>, ModelError> {
        Self::list(keys, layers, |index| Self::sliding_if(!(index + 1).is_multiple_of(period)))
    }
}

/// Returns the attention of each layer, and the model's context, which RoPE scaling may extend. Layers without
/// attention get an entry too.
pub(super) fn read(
    keys: &Keys,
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
        let span = if is_sliding { keys.size("sliding_window")? } else { None };
        let shape = read_shape(&keys, hidden, span)?;
        let (rotation, reach) = rope::read(&keys, family, shape.head_size, stated_context)?;
        context = context.max(reach);
        layers.push(Attention {
            is_sliding,
            qkv_bias: bias,
            output_bias: bias,
            ..Attention::new(shape, rotation)
        });
    }
    for layer in &mut layers {
        layer.shape.window = layer.shape.window.filter(|window| window.span < context);
    }
    Ok((layers, context))
}

fn read_shape(keys: &Keys, hidden: usize, span: Option<usize>) -> Result<AttentionShape, ModelError> {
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
    Ok(AttentionShape { heads, kv_heads, head_size, window: span.map(|span| Window { span, sinks: 0 }) })
}
