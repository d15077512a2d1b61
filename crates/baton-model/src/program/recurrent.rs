//! The operations of recurrent layers. All their arithmetic is in f32, and so is their state.
//!
//! A device takes a row's tokens one after another, in prefill as in decode. The chunked forms that compute many
//! tokens at once add in another order, and so would give other bits wherever a prompt is cut.

use super::{BufferId, StateLayerId, VectorId};

/// The inputs that a [`Conv`] weighs: a token's own, and those of the three before it.
pub const CONV_TAPS: usize = 4;

/// A causal convolution of each column alone, and then SiLU. Inputs before a sequence's start are zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct Conv {
    /// The values to convolve.
    pub input: BufferId,
    /// [`CONV_TAPS`] runs of a weight for each column. The first is for the oldest input, and the last for the
    /// token's own.
    pub weights: VectorId,
    /// One value for each column, added before SiLU.
    pub bias: Option<VectorId>,
    /// Keeps the latest inputs. Each share has a block for every 64 of its columns, or part thereof.
    pub layer: StateLayerId,
    /// As wide as the input.
    pub output: BufferId,
}

/// A linear recurrence. Each head of `values` has a state `S` of `key_size` rows, and a column for each of its values.
///
/// For each token, a head has the time step `t = softplus(time_steps + time_bias)` and the decay
/// `d = exp(−exp(log_rates) × t)`. The [`Rule`] updates `S` from those and from the head's query `q`, key `k` and
/// values `v`. No column of `S` depends on another.
#[derive(Clone, Debug, PartialEq)]
pub struct Scan {
    /// Heads of `key_size`. Value head `h` reads head `h / (value heads / key heads)`.
    pub queries: BufferId,
    /// As wide as the queries.
    pub keys: BufferId,
    /// Heads, whose size is a multiple of 16.
    pub values: BufferId,
    /// A multiple of 16, and at most [`Self::MAX_KEY_SIZE`].
    pub key_size: usize,
    /// The number in the whole model of this rank's first value head. The inputs and weights that have one
    /// value for each head are whole on every rank, and may end in padding.
    pub first_head: usize,
    /// One column for each head.
    pub time_steps: BufferId,
    /// One value for each head.
    pub time_bias: VectorId,
    /// One value for each head.
    pub log_rates: VectorId,
    /// How a token changes the state.
    pub rule: Rule,
    /// Keeps the states. Each share has a block for every 16 rows of every 16 of its columns.
    pub layer: StateLayerId,
    /// As wide as the values.
    pub output: BufferId,
}

impl Scan {
    /// The most rows that a head's state may have.
    pub const MAX_KEY_SIZE: usize = 256;
    /// Is added to the sum of squares of a query or a key under [`Rule::Delta`].
    pub const LENGTH_EPSILON: f32 = 1e-6;
}

/// The recurrence of a [`Scan`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// The gated delta rule. `q` and `k` are scaled to length 1, and `q` is then divided by √`key_size`.
    ///
    /// ```text
    /// S = d S;  S = S + k (sigmoid(strength) (v − kᵀS));  output = qᵀS
    /// ```
    Delta {
        /// One column for each head.
        strengths: BufferId,
    },
    /// Mamba-2, whose paper calls the queries C, the keys B and the values x.
    ///
    /// ```text
    /// S = d S + k (t v);  output = qᵀS + skip v
    /// ```
    Mamba {
        /// One value for each head.
        skips: VectorId,
        /// `t` is raised to this before any use.
        least_step: f32,
        /// `t` is cut off at this before any use. It is finite.
        most_step: f32,
    },
}
