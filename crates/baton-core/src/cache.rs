//! What a model's layers keep of a sequence.

use crate::Window;

/// What the layers of one cache group keep of a sequence.
///
/// Both kinds keep keys and values in pages. A recurrent layer, whose state has a fixed size, would be a third.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKind {
    /// Every position.
    Full,
    /// The positions that later tokens can see through this window. The pages behind it are freed.
    Sliding(Window),
}

impl CacheKind {
    /// The window, if there is one.
    pub fn window(self) -> Option<Window> {
        match self {
            Self::Full => None,
            Self::Sliding(window) => Some(window),
        }
    }

    /// The most positions that one token sees, its own included.
    pub fn reach(self) -> usize {
        self.window().map_or(usize::MAX, |Window { span, sinks }| span + sinks)
    }
}

impl From<Option<Window>> for CacheKind {
    fn from(window: Option<Window>) -> Self {
        window.map_or(Self::Full, Self::Sliding)
    }
}
