//! What a model's layers keep of a sequence.

use crate::Window;

/// The recurrent states that a sequence must be able to hold at once: one to read, and one to write.
pub const STATES_PER_SEQUENCE: usize = 2;

/// What the layers of one cache group keep of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKind {
    /// Every position.
    Full,
    /// The positions that later tokens can see through this window. The pages behind it are freed.
    Sliding(Window),
    /// The state of all recurrent layers, whose size does not grow with the sequence. A model has at most one
    /// such group, and it is the last.
    State {
        /// How many pages of the pool one state fills.
        pages: usize,
    },
}

impl CacheKind {
    /// The window, if there is one.
    pub fn window(self) -> Option<Window> {
        match self {
            Self::Full | Self::State { .. } => None,
            Self::Sliding(window) => Some(window),
        }
    }

    /// The number of pages that one recurrent state fills, or 0 for a KV group.
    pub fn state_pages(self) -> usize {
        if let Self::State { pages } = self { pages } else { 0 }
    }

    /// The most positions that one token sees, its own included.
    pub fn reach(self) -> usize {
        match self {
            Self::Full => usize::MAX,
            Self::Sliding(Window { size, sinks }) => size + sinks,
            Self::State { .. } => 1,
        }
    }
}

impl From<Option<Window>> for CacheKind {
    fn from(window: Option<Window>) -> Self {
        window.map_or(Self::Full, Self::Sliding)
    }
}
