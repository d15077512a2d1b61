//! The operations of encoders, and the one that brings an encoder's results into a language model.

use super::{BufferId, VectorId};

/// Subtracts each row's mean, and divides by its standard deviation.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerNorm {
    /// Whole on every rank.
    pub input: BufferId,
    /// Multiplies the normed values. As long as a row.
    pub weight: VectorId,
    /// Is added after the weight has been applied.
    pub bias: VectorId,
    /// Is added to the variance.
    pub epsilon: f32,
    /// As wide as the input.
    pub output: BufferId,
}

/// GELU, with no gate.
#[derive(Clone, Debug, PartialEq)]
pub struct Gelu {
    /// The values.
    pub input: BufferId,
    /// Whether to compute x × Φ(x), to within 1e-6 × |x|, instead of the approximation by tanh.
    pub is_exact: bool,
    /// As wide as the input.
    pub output: BufferId,
}

/// Reads some columns of the step's [features](baton_engine::Step::features): rows of values that the host gives for
/// some tokens, such as an image's embeddings.
#[derive(Clone, Debug, PartialEq)]
pub struct Feed {
    /// The buffer that the features replace or are added to, if any.
    pub base: FeedBase,
    /// The first column to read, a multiple of 16. The output's width is the number of columns.
    pub start: usize,
    /// Whole on every rank.
    pub output: BufferId,
}

/// What a [`Feed`] combines the features with. A token without features keeps its row of the buffer, bit for bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FeedBase {
    /// There is no buffer, so every token of the step must have features.
    None,
    /// The features replace the token's row of this buffer.
    Replaced(BufferId),
    /// The features are added to the token's row of this buffer.
    Added(BufferId),
}

/// Ends a stage of a program that has no [`Logits`](super::Logits). The rows that the step asks for are read back as
/// its hidden states.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    /// Whole on every rank, and at most [`Program::hidden`](super::Program::hidden) wide. A later stage may read it too.
    pub input: BufferId,
}
