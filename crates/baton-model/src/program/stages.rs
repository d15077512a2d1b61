//! The stages of a program, and what each reads and gives.

use std::ops::Range;

use super::{Op, Program};

impl Program {
    /// Whether the program ends in logits. If not, its steps have no outputs, and no token is ever sampled.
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

    /// The length of a row of the features that `ops` read, or 0 if they read none.
    pub fn feature_width(&self, ops: &[Op]) -> usize {
        let end = |op: &Op| if let Op::Feed(feed) = op { feed.start + self[feed.output].width } else { 0 };
        ops.iter().map(end).max().unwrap_or(0)
    }
}
