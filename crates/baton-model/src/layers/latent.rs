//! Multi-head latent attention, in its absorbed form.

use crate::program::{BufferId, Builder, LatentInputs, Linear, RmsNorm, Rotation, Scope, TensorPart};

/// The sizes and options of a layer of latent attention.
#[derive(Clone, Debug)]
pub(crate) struct LatentAttention {
    pub(crate) heads: usize,
    /// The width of the queries' low-rank bottleneck, if they have one.
    pub(crate) query_rank: Option<usize>,
    pub(crate) latent_size: usize,
    /// The size of the part of a query or key head that is not rotated.
    pub(crate) plain_size: usize,
    pub(crate) rotated_size: usize,
    pub(crate) value_size: usize,
    pub(crate) rotation: Rotation,
    /// Whether the checkpoint pairs neighbouring elements for the rotation.
    pub(crate) interleaved: bool,
    /// Whether the checkpoint stores the two halves of `kv_b_proj` as separate tensors, with the keys' half transposed.
    pub(crate) splits_expansion: bool,
    /// Whether the projections from and to the residual have a bias.
    pub(crate) bias: bool,
    /// The norm of the latent, and of the queries' bottleneck.
    pub(crate) norm: RmsNorm,
    pub(crate) score_divisor: f32,
}

impl LatentAttention {
    /// The layer made of the last `rotated_size` outputs of each run of `period`, reordered so that element `i` pairs
    /// with `i + rotated_size / 2`. Queries and keys get the same order, so their dot products do not change.
    fn rotated_part(&self, linear: &Linear, name: &str, period: usize) -> Linear {
        let first = period - self.rotated_size;
        let pairs = self.rotated_size / 2;
        let interleaved = self.interleaved;
        let stored =
            move |index: usize| if interleaved { 2 * (index % pairs) + index / pairs } else { index };
        let within = (0..self.rotated_size).map(move |index| first + stored(index));
        linear.outputs_of_each(name, period, within).into_heads(self.rotated_size)
    }

    /// The two parts of each head's query, from an input of `width`.
    fn query_parts(&self, module: &Scope, width: usize) -> [Linear; 2] {
        let period = self.plain_size + self.rotated_size;
        let both = Linear::new(module, width, self.heads * period, false);
        let plain = both.outputs_of_each("q_nope", period, 0..self.plain_size).into_heads(self.plain_size);
        [plain, self.rotated_part(&both, "q_rope", period)]
    }

    /// Two sets of matrices, each with one for each head. The first projects a query into the latent's space, and the
    /// second projects an attended latent into a value.
    fn expansion(&self, weights: &Scope) -> [TensorPart; 2] {
        let Self { heads, latent_size, plain_size, value_size, .. } = *self;
        let matrix = |name: &str, rows: usize, columns: usize| {
            weights.scope(name).tensor("weight", &[heads * rows, columns])
        };
        if self.splits_expansion {
            return [
                matrix("k_b_proj", latent_size, plain_size),
                matrix("v_b_proj", value_size, latent_size),
            ];
        }
        // For each head, this tensor has the rows that compute its key from the latent, and then those that compute its
        // value.
        let period = plain_size + value_size;
        let both = matrix("kv_b_proj", period, latent_size);
        [both.clone().each_transposed(period, plain_size), both.rows_of_each(period, plain_size..period)]
    }
}

pub(crate) fn latent_attention(
    p: &mut Builder,
    input: BufferId,
    weights: Scope,
    options: LatentAttention,
) -> BufferId {
    let LatentAttention { heads, latent_size, value_size, bias, norm, .. } = options;
    let hidden = p.width(input);
    let cached = latent_size + options.rotated_size;
    let both = Linear::new(&weights.scope("kv_a_proj_with_mqa"), hidden, cached, bias);
    let latent = both.outputs("latent", 0..latent_size);
    let key = options.rotated_part(&both, "k_rope", cached);
    let [queries, rotated_queries, latents, keys] = match options.query_rank {
        None => {
            let [plain, rotated] = options.query_parts(&weights.scope("q_proj"), hidden);
            p.matmul(input, [plain, rotated, latent, key])
        }
        Some(rank) => {
            let narrow = Linear::new(&weights.scope("q_a_proj"), hidden, rank, bias);
            let [narrow, latents, keys] = p.matmul(input, [narrow, latent, key]);
            let narrow = p.rms_norm(narrow, weights.scope("q_a_layernorm"), norm);
            let [plain, rotated] = p.matmul(narrow, options.query_parts(&weights.scope("q_b_proj"), rank));
            [plain, rotated, latents, keys]
        }
    };

    let [to_latent, to_values] = options.expansion(&weights);
    let inputs = LatentInputs {
        queries: p.head_matmul(queries, "q_latent", to_latent),
        rotated_queries: p.rope(rotated_queries, &options.rotation, None),
        rotated_keys: p.rope(keys, &options.rotation, None),
        latents: p.rms_norm(latents, weights.scope("kv_a_layernorm"), norm),
    };
    let attended = p.attend_latent(inputs, options.score_divisor);
    let values = p.head_matmul(attended, "values", to_values);
    let [output] =
        p.matmul(values, [Linear::new(&weights.scope("o_proj"), heads * value_size, hidden, bias)]);
    output
}
