//! The operations of encoders, and those that bring an encoder's results into a language model.

use std::ops::Range;

use super::{BufferId, Op, Program, VectorId};

/// Subtracts each row's mean, and divides by its standard deviation.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerNorm {
    /// Whole on every rank.
    pub input: BufferId,
    /// Multiplies the normed values. As long as a row.
    pub weight: VectorId,
    /// Is then added.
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
    /// Whether it is x × Φ(x), to within 1e-6 × |x|, rather than the approximation by tanh.
    pub is_exact: bool,
    /// As wide as the input.
    pub output: BufferId,
}

/// Brings in some columns of the step's [features](baton_engine::Step::features).
#[derive(Clone, Debug, PartialEq)]
pub struct Feed {
    /// What they are joined with.
    pub base: FeedBase,
    /// The first column. A multiple of 16. The output's width is their number.
    pub start: usize,
    /// Whole on every rank.
    pub output: BufferId,
}

/// What a [`Feed`] joins the features with. A token that has none keeps its row of the buffer, bit for bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FeedBase {
    /// Nothing. Every token of the step has features.
    None,
    /// They take the place of the token's row.
    Replaced(BufferId),
    /// They are added to it.
    Added(BufferId),
}

/// Ends a stage of a program that has no [`Logits`](super::Logits): keeps the rows that the step wants read back
/// as its hidden states.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    /// Whole on every rank, and at most [`Program::hidden`] wide. A later stage may read it too.
    pub input: BufferId,
}

impl Program {
    /// Whether it ends in logits. Otherwise its steps have no outputs, and nothing is ever picked from them.
    pub fn has_logits(&self) -> bool {
        matches!(self.ops.last(), Some(Op::Logits(_)))
    }

    /// The indices of the operations of each stage, without the [`Op::Pause`]s between them.
    pub fn stages(&self) -> Vec<Range<usize>> {
        let mut start = 0;
        let stage = |ops: &[Op]| {
            let stage = start..start + ops.len();
            start = stage.end + 1;
            stage
        };
        self.ops.split(|op| *op == Op::Pause).map(stage).collect()
    }

    /// The length of the rows of features that these of its operations read. 0 if they read none.
    pub fn feature_width(&self, ops: &[Op]) -> usize {
        let end = |op: &Op| if let Op::Feed(feed) = op { feed.start + self[feed.output].width } else { 0 };
        ops.iter().map(end).max().unwrap_or(0)
    }
}
