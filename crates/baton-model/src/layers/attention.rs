//! Grouped-query attention with rotary positions.

use baton_core::Window;

use crate::program::{BufferId, Builder, Linear, Rotation, Scope};

/// The sizes of one attention layer. The layers of a model may differ in all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionShape {
    /// The number of query heads.
    pub heads: usize,
    /// It divides `heads`.
    pub kv_heads: usize,
    /// A multiple of 16.
    pub head_size: usize,
    /// `None` if it attends to all earlier tokens.
    pub window: Option<Window>,
}

/// All that sets one attention layer apart from another.
#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub(crate) shape: AttentionShape,
    rotation: Rotation,
    qkv_bias: bool,
    /// The epsilon of the norm that each query and key head gets before its rotation, if it gets one.
    head_norm_epsilon: Option<f32>,
}

impl Attention {
    pub(crate) fn new(shape: AttentionShape, rotation: Rotation) -> Self {
        Self { shape, rotation, qkv_bias: false, head_norm_epsilon: None }
    }

    pub(crate) fn with_qkv_bias(self) -> Self {
        Self { qkv_bias: true, ..self }
    }

    pub(crate) fn with_head_norms(self, epsilon: f32) -> Self {
        Self { head_norm_epsilon: Some(epsilon), ..self }
    }
}

pub(crate) fn attention(p: &mut Builder, input: BufferId, weights: Scope, options: Attention) -> BufferId {
    let AttentionShape { heads, kv_heads, head_size, window } = options.shape;
    let qkv = [
        Linear::heads(weights.scope("q_proj"), heads, head_size),
        Linear::heads(weights.scope("k_proj"), kv_heads, head_size),
        Linear::heads(weights.scope("v_proj"), kv_heads, head_size),
    ];
    let [mut queries, mut keys, values] =
        if options.qkv_bias { p.matmul_with_bias(input, qkv) } else { p.matmul(input, qkv) };
    if let Some(epsilon) = options.head_norm_epsilon {
        queries = p.head_norm(queries, weights.scope("q_norm"), epsilon);
        keys = p.head_norm(keys, weights.scope("k_norm"), epsilon);
    }

    let rotation = &options.rotation;
    let rotated_queries = p.rope(queries, rotation, None);
    let sink_queries = window
        .filter(|window| window.sinks > 0)
        .map(|window| p.rope(queries, rotation, Some(window.sinks + window.span - 1)));
    let rotated_keys = p.rope(keys, rotation, None);
    let cached = p.write_kv(rotated_keys, values, window);
    let attended = p.attend(rotated_queries, sink_queries, cached);

    let [output] = p.matmul(attended, [Linear::new(weights.scope("o_proj"), p.hidden())]);
    output
}
