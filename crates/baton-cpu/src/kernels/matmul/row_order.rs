//! The order in which a matrix's panels are stored.

use crate::lanes::LANES;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RowOrder {
    Plain,
    /// The matrix stacks a gate and an up projection, and their panels alternate. One task then has both factors of
    /// its outputs, and can apply the activation itself.
    Gated,
}

impl RowOrder {
    /// The first output of a `panel`, in a matrix of that many `outputs`.
    pub(super) fn first_output(self, panel: usize, outputs: usize) -> usize {
        match self {
            Self::Plain => panel * LANES,
            Self::Gated => panel / 2 * LANES + panel % 2 * outputs / 2,
        }
    }
}
