//! Each layer's attention, from the config.

use super::keys::MAX_COUNT;
use super::{Keys, rope};
use crate::layers::{Attention, AttentionShape};
use crate::models::Family;
use crate::{ModelError, Window};

/// transformers' two kinds of attention layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LayerType {
    Full,
    Sliding,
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
        }
    }

    /// The config's `layer_types`, or else what `default` gives for each layer's index.
    pub(crate) fn list(
        keys: &Keys,
        layers: usize,
        default: impl Fn(usize) -> Self,
    ) -> Result<Vec<Self>, ModelError> {
        let Some(names) = keys.list::<String>("layer_types", layers)? else {
            return Ok((0..layers).map(default).collect());
        };
        let parse = |name: &String| {
            let known = [Self::Full, Self::Sliding].into_iter().find(|known| known.name() == name);
            known.ok_or_else(|| {
                keys.unsupported("layer_types", "a layer must be full_attention or sliding_attention")
            })
        };
        names.iter().map(parse).collect()
    }

    /// [`Self::list`], where by default every `period`-th layer is full and the others slide.
    pub(crate) fn with_period(keys: &Keys, layers: usize, period: usize) -> Result<Vec<Self>, ModelError> {
        Self::list(keys, layers, |index| Self::sliding_if(!(index + 1).is_multiple_of(period)))
    }
}

/// Returns the layers, and the model's context, which RoPE's scaling may stretch.
pub(super) fn read(
    keys: &Keys,
    family: &Family,
    hidden: usize,
) -> Result<(Vec<Attention>, usize), ModelError> {
    let types = (family.layer_types)(keys, keys.require_count("num_hidden_layers")?)?;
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
