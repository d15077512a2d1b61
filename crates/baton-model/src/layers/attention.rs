//! Grouped-query attention with rotary positions.

use baton_core::Window;

use crate::program::{
    Activation, Attend, BufferId, Builder, Factor, KvLayerId, Linear, RmsNorm, Rotation, Scope,
};

/// The sizes of one attention layer. The layers of a model may differ in all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionShape {
    /// The number of query heads.
    pub heads: usize,
    /// The number of KV heads, which divides `heads`.
    pub kv_heads: usize,
    /// A multiple of 16.
    pub head_size: usize,
    /// `None` if the layer attends to all earlier tokens.
    pub window: Option<Window>,
}

/// The options of one attention layer.
#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub(crate) shape: AttentionShape,
    /// Whether the config makes this a sliding layer. Even then `shape.window` is `None` if the window covers the whole
    /// context.
    pub(crate) is_sliding: bool,
    /// `None` for a layer that does not encode positions.
    pub(crate) rotation: Option<Rotation>,
    /// Whether one tensor, `qkv_proj`, holds all three projections.
    pub(crate) fused_qkv: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) qk_norms: Option<QkNorms>,
    /// Multiplies the queries.
    pub(crate) query_factor: Factor,
    pub(crate) score_divisor: f32,
    pub(crate) soft_cap: Option<f32>,
    /// Whether the layer has the tensor `sinks`, with [a learned logit for each head](Attend::null_logits).
    pub(crate) null_logits: bool,
}

/// The norms of the queries and the keys, before their rotation.
#[derive(Clone, Copy, Debug)]
pub(crate) enum QkNorms {
    EachHead(RmsNorm),
    AllHeads(RmsNorm),
}

impl Attention {
    pub(crate) fn new(shape: AttentionShape, rotation: Rotation) -> Self {
        Self {
            shape,
            is_sliding: shape.window.is_some(),
            rotation: Some(rotation),
            fused_qkv: false,
            qkv_bias: false,
            output_bias: false,
            qk_norms: None,
            query_factor: Factor::Constant(1.0),
            score_divisor: (shape.head_size as f32).sqrt(),
            soft_cap: None,
            null_logits: false,
        }
    }

    pub(crate) fn with_head_norms(self, norm: RmsNorm) -> Self {
        Self { qk_norms: Some(QkNorms::EachHead(norm)), ..self }
    }

    /// The query, key and value projections of an input of `width`.
    pub(crate) fn projections(&self, weights: &Scope, width: usize) -> [Linear; 3] {
        let AttentionShape { heads, kv_heads, head_size, .. } = self.shape;
        let queries = heads * head_size;
        let keys = kv_heads * head_size;
        let fused = Linear::new(&weights.scope("qkv_proj"), width, queries + 2 * keys, self.qkv_bias);
        let places = [("q_proj", 0, queries), ("k_proj", queries, keys), ("v_proj", queries + keys, keys)];
        places.map(|(name, start, outputs)| match self.fused_qkv {
            true => fused.outputs(name, start..start + outputs),
            false => Linear::new(&weights.scope(name), width, outputs, self.qkv_bias),
        })
    }

    /// Scales and rotates the queries.
    pub(crate) fn prepare_queries(&self, p: &mut Builder, queries: BufferId) -> Queries {
        let queries = p.scale(queries, self.query_factor);
        let Some(rotation) = &self.rotation else {
            return Queries { rotated: queries, for_sinks: None, gate: None };
        };
        let rotated = p.rope(queries, rotation, None);
        let with_sinks = self.shape.window.filter(|window| window.sinks > 0);
        let for_sinks =
            with_sinks.map(|window| p.rope(queries, rotation, Some(window.sinks + window.size - 1)));
        Queries { rotated, for_sinks, gate: None }
    }

    /// Rotates the keys, and keeps them and the values in a new layer of the cache.
    pub(crate) fn cache(&self, p: &mut Builder, keys: BufferId, values: BufferId) -> KvLayerId {
        let keys = self.rotation.as_ref().map_or(keys, |rotation| p.rope(keys, rotation, None));
        p.write_kv(keys, values, self.shape.window)
    }

    /// Attends to `layer` of the cache, and projects the result to `width`.
    pub(crate) fn attend(
        &self,
        p: &mut Builder,
        queries: Queries,
        layer: KvLayerId,
        weights: &Scope,
        width: usize,
    ) -> BufferId {
        let null_logits =
            self.null_logits.then(|| p.vector(vec![weights.tensor("sinks", &[self.shape.heads])]));
        let attended = p.attend(queries.rotated, |output| Attend {
            queries: queries.rotated,
            sink_queries: queries.for_sinks,
            layer,
            score_divisor: self.score_divisor,
            soft_cap: self.soft_cap,
            null_logits,
            output,
        });
        let attended = queries.gate.map_or(attended, |gate| p.activate(Activation::Sigmoid, gate, attended));
        let projection = Linear::new(&weights.scope("o_proj"), p.width(attended), width, self.output_bias);
        let [output] = p.matmul(attended, [projection]);
        output
    }
}

/// Queries that are ready for attention.
#[derive(Clone, Copy)]
pub(crate) struct Queries {
    rotated: BufferId,
    for_sinks: Option<BufferId>,
    /// If set, its sigmoid multiplies the result of attention.
    gate: Option<BufferId>,
}

/// A whole attention module: the projections, any norms, RoPE, the write to the cache, attention and `o_proj`.
pub(crate) fn attention(p: &mut Builder, input: BufferId, weights: Scope, options: Attention) -> BufferId {
    let width = p.width(input);
    let head_size = options.shape.head_size;
    let [query, key, value] = options.projections(&weights, width);
    let query_norm = weights.scope("q_norm");
    let key_norm = weights.scope("k_norm");
    let [queries, keys, values] = if let Some(QkNorms::AllHeads(norm)) = options.qk_norms {
        let [queries, keys, values] = p.matmul(input, [query, key, value.into_heads(head_size)]);
        let queries = p.rms_norm(queries, query_norm, norm);
        let keys = p.rms_norm(keys, key_norm, norm);
        [p.split_heads(queries, head_size), p.split_heads(keys, head_size), values]
    } else {
        let [mut queries, mut keys, values] =
            p.matmul(input, [query, key, value].map(|linear| linear.into_heads(head_size)));
        if let Some(QkNorms::EachHead(norm)) = options.qk_norms {
            queries = p.norm_runs(queries, head_size, query_norm, norm);
            keys = p.norm_runs(keys, head_size, key_norm, norm);
        }
        [queries, keys, values]
    };
    let queries = options.prepare_queries(p, queries);
    let cached = options.cache(p, keys, values);
    options.attend(p, queries, cached, &weights, width)
}

/// Attention that normalizes each query and key head, and gates its result. For each head, `q_proj` has the rows of the
/// query and then those of the gate.
pub(crate) fn gated_attention(
    p: &mut Builder,
    input: BufferId,
    weights: Scope,
    options: Attention,
    norm: RmsNorm,
) -> BufferId {
    let width = p.width(input);
    let AttentionShape { heads, head_size, .. } = options.shape;
    let [_, key, value] = options.projections(&weights, width);
    let both = Linear::new(&weights.scope("q_proj"), width, 2 * heads * head_size, options.qkv_bias);
    let query = both.outputs_of_each("q_proj", 2 * head_size, 0..head_size);
    let gate = both.outputs_of_each("gate", 2 * head_size, head_size..2 * head_size);
    let [queries, keys, values, gate] =
        p.matmul(input, [query, key, value, gate].map(|linear| linear.into_heads(head_size)));
    let queries = p.norm_runs(queries, head_size, weights.scope("q_norm"), norm);
    let keys = p.norm_runs(keys, head_size, weights.scope("k_norm"), norm);
    let queries = Queries { gate: Some(gate), ..options.prepare_queries(p, queries) };
    let cached = options.cache(p, keys, values);
    options.attend(p, queries, cached, &weights, width)
}
