//! Qwen2 and 2.5: Llama with a QKV bias, and a window that later layers may turn on.

use super::Family;
use super::llama::LLAMA;
use super::mistral::sliding_window;
use crate::ModelError;
use crate::config::{Config, Keys};
use crate::layers::{Layer, attention, gated_mlp};
use crate::program::{BufferId, Builder};

pub(super) const QWEN2: Family =
    Family { model_type: "qwen2", default_context: 32_768, read_spans, block, ..LLAMA };

fn block(p: &mut Builder, config: &Config, residual: BufferId, layer: &Layer) -> BufferId {
    let (weights, epsilon) = (&layer.weights, config.norm_epsilon);
    let normed = p.rms_norm(residual, weights.scope("input_layernorm"), epsilon);
    let attended = attention(p, normed, weights.scope("self_attn"), config.attention(layer).with_qkv_bias());
    let residual = p.add(residual, attended);
    let normed = p.rms_norm(residual, weights.scope("post_attention_layernorm"), epsilon);
    let mixed = gated_mlp(p, normed, weights.scope("mlp"), config.intermediate);
    p.add(residual, mixed)
}

fn read_spans(keys: &Keys, layers: usize) -> Result<Vec<Option<usize>>, ModelError> {
    // Published configs carry a `sliding_window` that they do not use.
    let span = if keys.get("use_sliding_window")? == Some(true) { sliding_window(keys)? } else { None };
    let Some(types) = keys.get::<Vec<String>>("layer_types")? else {
        let first_sliding: usize = keys.get("max_window_layers")?.unwrap_or(28);
        return Ok((0..layers).map(|layer| span.filter(|_| layer >= first_sliding)).collect());
    };
    if types.len() != layers {
        return Err(
            keys.invalid("layer_types", &format!("it must have one entry for each of {layers} layers"))
        );
    }
    let span_of = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" => Ok(span),
        _ => Err(keys.unsupported("layer_types", "a layer must be full_attention or sliding_attention")),
    };
    types.iter().map(span_of).collect()
}
