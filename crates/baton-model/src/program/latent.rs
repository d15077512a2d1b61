//! The operations of latent attention, in which all heads share one compressed key and value for each token.
//!
//! Prefill and decode both use the absorbed form: queries are projected into the latent's space, and the attended
//! latents are projected back into values. Expanding the latents into keys and values would take less arithmetic in a
//! prefill, but would give other bits than a decode does.

use super::{BufferId, KvLayerId, MatrixId};

/// Multiplies each head of a row by a matrix of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct HeadMatMul {
    /// Each of its heads is as long as a row of the matrix.
    pub input: BufferId,
    /// The first head's rows, then the second's, and so on. It is always bf16.
    pub matrix: MatrixId,
    /// As many heads as the input, and a column for each row of the matrix.
    pub output: BufferId,
}

/// Writes each token's latent and rotated key to its page. Every rank keeps all of both.
#[derive(Clone, Debug, PartialEq)]
pub struct WriteLatent {
    /// As wide as the layer's `head_size`.
    pub latents: BufferId,
    /// One head, as wide as the layer's `rotated_size`.
    pub rotated_keys: BufferId,
    /// The layer of the cache to write to.
    pub layer: KvLayerId,
}

/// Causal attention to all cached tokens. A score is query · latent + rotated query · rotated key, and the values
/// are the latents.
#[derive(Clone, Debug, PartialEq)]
pub struct AttendLatent {
    /// Heads as wide as a latent.
    pub queries: BufferId,
    /// As many heads, each as wide as a rotated key.
    pub rotated_queries: BufferId,
    /// The latents and rotated keys. The layer is bf16, and has no window.
    pub layer: KvLayerId,
    /// Divides the scores before the softmax.
    pub score_divisor: f32,
    /// As wide as the queries.
    pub output: BufferId,
}
