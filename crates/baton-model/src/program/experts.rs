//! The operations of a mixture of experts.

use super::{BufferId, MatrixId, VectorId};

/// Chooses each token's experts, and weighs them. Among equal scores, the lower expert or group wins.
///
/// A token whose logits are not all finite still gets valid experts, with weights that may be NaN.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// The router's logits, whole on every rank. Columns from `experts` on are padding.
    pub logits: BufferId,
    /// The number of experts.
    pub experts: usize,
    /// The number of experts that each token chooses.
    pub per_token: usize,
    /// How logits become scores. A chosen expert's weight starts as its score.
    pub scoring: Scoring,
    /// Is added to the scores when experts are chosen, but is no part of their weights.
    pub selection_bias: Option<VectorId>,
    /// Set if a token's experts must come from only some groups.
    pub groups: Option<ExpertGroups>,
    /// Whether the weights are divided by their sum.
    pub normalize: bool,
    /// Multiplies the weights, after `normalize`.
    pub scale: f32,
    /// One factor for each expert, which multiplies that expert's weight last.
    pub expert_scales: Option<VectorId>,
    /// The output. A row has the indices of the chosen experts in rising order, as f32, then their weights, then zeros.
    pub choices: BufferId,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// A softmax over all experts.
    Softmax,
    /// The sigmoid of each logit.
    Sigmoid,
}

/// Divides the experts into equal groups of neighbours. Groups are ranked by the sum of their two best biased scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    /// The number of groups.
    pub count: usize,
    /// A token chooses its experts from this many of the best groups.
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
