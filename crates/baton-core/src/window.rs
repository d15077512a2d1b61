//! Sliding-window attention.

/// Limits what a token sees to the first `sinks` and the last `size` positions, its own included.
///
/// The sinks are scored as if the query stood at `min(position, sinks + size - 1)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// How many of the latest positions a token sees; at least 1.
    pub size: usize,
    /// How many of the sequence's first positions every token sees; may be 0.
    pub sinks: usize,
}
