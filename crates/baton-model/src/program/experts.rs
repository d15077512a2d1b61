//! The operations of a mixture of experts.

use super::{BufferId, MatrixId, VectorId};

/// Chooses each token's experts, and weighs them. Among equal scores, the lower expert or group wins.
///
/// A token whose logits are not all finite still gets valid experts, with weights that may be NaN.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// The router's logits, whole on every rank. Columns from `experts` on are padding.
    pub logits: BufferId,
    /// How many there are.
    pub experts: usize,
    /// How many each token gets.
    pub per_token: usize,
    /// How logits become scores. A chosen expert's weight starts as its score.
    pub scoring: Scoring,
    /// Is added to the scores to choose by, but not to the weights.
    pub selection_bias: Option<VectorId>,
    /// Set if a token's experts must come from only some groups.
    pub groups: Option<ExpertGroups>,
    /// Whether the weights are divided by their sum.
    pub normalize: bool,
    /// Then multiplies the weights.
    pub scale: f32,
    /// Then multiplies each expert's weight by its own value.
    pub expert_scales: Option<VectorId>,
    /// A row has the numbers of the chosen experts in rising order, as f32, then their weights, then zeros.
    pub choices: BufferId,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// Over all experts.
    Softmax,
    /// Of each logit alone.
    Sigmoid,
}

/// Equal runs of consecutive experts. A group ranks by the sum of its two best biased scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    /// How many there are.
    pub count: usize,
    /// How many of the best ones a token chooses from.
    pub kept: usize,
}

/// A [`MatMul`](super::MatMul) for each of a token's experts, with that expert's matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct ExpertMatMul {
    /// Whole on every rank. It has one row for each token, or one for each of its choices.
    pub input: BufferId,
    /// From a [`Route`].
    pub choices: BufferId,
    /// One for each expert, all of one shape. Their ids are consecutive.
    pub matrices: Vec<MatrixId>,
    /// One for each expert, or none.
    pub biases: Vec<VectorId>,
    /// Each has one row for each of a token's choices. Their widths add up to the rows of a matrix.
    pub outputs: Vec<BufferId>,
}

/// Adds up the rows of a token's experts, each times its weight, in the order of the choices.
#[derive(Clone, Debug, PartialEq)]
pub struct Combine {
    /// One row for each of a token's choices.
    pub input: BufferId,
    /// From a [`Route`].
    pub choices: BufferId,
    /// One row for each token, as wide as those of the input.
    pub output: BufferId,
}
