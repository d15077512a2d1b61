//! The operations of recurrent layers. All their arithmetic is in f32, and so is their state.
//!
//! A device processes a row's tokens one after another, in prefill as in decode. The chunked algorithms that compute
//! many tokens at once add in another order, so their bits would depend on where a prompt is cut.

use super::{BufferId, StateLayerId, VectorId};

/// The width of a [`Conv`]: it weighs a token's own input, and the inputs of the three tokens before it.
pub const CONV_TAPS: usize = 4;

/// A causal convolution of each column alone, and then SiLU. Inputs before a sequence's start are zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct Conv {
    /// The values to convolve.
    pub input: BufferId,
    /// [`CONV_TAPS`] runs, each with one weight for each column. The first run is for the oldest input, and the last
    /// for the token's own.
    pub weights: VectorId,
    /// One value for each column, added before SiLU.
    pub bias: Option<VectorId>,
    /// The state that keeps the latest inputs. Each share has one block for every 64 of its columns, rounded up.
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
    /// The index, in the whole model, of this rank's first value head. The inputs and weights that have one value for
    /// each head are whole on every rank, and may end in padding.
    pub first_head: usize,
    /// One column for each head.
    pub time_steps: BufferId,
    /// One value for each head.
    pub time_bias: VectorId,
    /// One value for each head.
    pub log_rates: VectorId,
    /// How a token changes the state.
    pub rule: Rule,
    /// The state that keeps each head's `S`. Each share has one block for every 16 rows by 16 of its columns.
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
        /// One column for each head. The paper's β is its sigmoid.
        strengths: BufferId,
    },
    /// Mamba-2, whose paper calls the queries C, the keys B and the values x.
    ///
    /// ```text
    /// S = d S + k (t v);  output = qᵀS + skip v
    /// ```
    Mamba {
        /// One value for each head. The paper calls it D.
        skips: VectorId,
        /// `t` is clamped to at least this before any use.
        least_step: f32,
        /// `t` is clamped to at most this before any use. It is finite.
        most_step: f32,
    },
}
