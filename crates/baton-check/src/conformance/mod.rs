//! The checks that need the repository's fixtures: known results, and models made to provoke mistakes.
//!
//! A device's tests make a [`Conformance`] from a function that starts their executor, and call its checks.

mod accuracy;
mod adapters;
mod encoders;
#[cfg(test)]
mod faults;
mod golden;
mod int8_cache;
mod invariance;
mod sampling;
#[cfg(test)]
mod tests;

use baton_engine::DeviceError;
use baton_model::{AttentionShape, Checkpoint, ModelExecutor, Window};
use baton_quant::KvEncoding;

pub use self::accuracy::Agreement;
pub use self::golden::{GoldenCases, GoldenFile};
use crate::driver::TokenResult;
use crate::sequence::CacheShape;
use crate::{Driver, Outcome, SeededRng};

/// The most recurrent states that a check holds at once.
const STATES: usize = 40;

type Start<'a> = dyn Fn(&Checkpoint, usize) -> Result<ModelExecutor, DeviceError> + 'a;

/// The checks, for one kind of executor.
pub struct Conformance<'a> {
    start: Box<Start<'a>>,
}

impl<'a> Conformance<'a> {
    /// `start` gets a checkpoint, and the number of tokens that the KV pool must hold.
    pub fn new(start: impl Fn(&Checkpoint, usize) -> Result<ModelExecutor, DeviceError> + 'a) -> Self {
        Self { start: Box::new(start) }
    }

    /// Starts an executor with room for two sequences of `tokens` and some short ones.
    fn driver(&self, checkpoint: &Checkpoint, tokens: usize) -> Outcome<Driver> {
        let for_states = CacheShape::of(checkpoint.program()).tokens_for_states(STATES);
        Ok(Driver::new((self.start)(checkpoint, 2 * tokens + 1024 + for_states)?, checkpoint.program()))
    }

    /// The results for each token of a fixed random sequence.
    fn results(&self, checkpoint: &Checkpoint, tokens: usize, block: u32) -> Outcome<Vec<TokenResult>> {
        let mut driver = self.driver(checkpoint, tokens)?;
        let sequence = driver.sequence(SeededRng::new(1).tokens(tokens, checkpoint.program().vocab), block);
        driver.run_alone(&sequence, driver.scorable_rows(tokens, block))
    }
}

/// A random model whose layers differ in every size and in their windows. It has four cache groups, and
/// splits among 1, 2, 3 or 4 ranks, with padded shards on 3 and 4.
pub fn mixed_layers() -> Outcome<Checkpoint> {
    let layer = |heads, kv_heads, head_size, window| AttentionShape { heads, kv_heads, head_size, window };
    let layers = [
        layer(12, 1, 64, Some(Window { size: 21, sinks: 0 })),
        layer(12, 12, 32, None),
        layer(24, 1, 16, Some(Window { size: 16, sinks: 4 })),
        layer(12, 12, 32, None),
    ];
    let sizes = [("hidden_size", 80.into()), ("intermediate_size", 112.into()), ("vocab_size", 701.into())];
    Ok(baton_fixtures::random_checkpoint(&sizes)?.with_layers(&layers))
}

/// One sequence of random tokens through one of the tiny models.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// The model's name.
    pub model: &'static str,
    /// The sequence's length; a multiple of `block`.
    pub tokens: usize,
    /// Replaces the model's own window.
    pub window: Option<Window>,
    /// The size of a diffusion block, or 1. See [`Row::block`](baton_engine::Row::block).
    pub block: u32,
    /// How its keys and values are cached.
    pub kv_encoding: KvEncoding,
}

impl Scenario {
    /// 112 tokens under the model's own mask.
    pub const fn of(model: &'static str) -> Self {
        Self { model, tokens: 112, window: None, block: 1, kv_encoding: KvEncoding::Bf16 }
    }

    fn checkpoint(&self) -> Outcome<Checkpoint> {
        let folder = baton_fixtures::tiny_model_path(self.model);
        baton_fixtures::open_with_cache(&folder, self.window, self.kv_encoding)
    }

    /// Windows with and without sinks that end inside a page and at its edge, and block masks.
    pub const fn masks(model: &'static str) -> [Self; 5] {
        let plain = Self::of(model);
        [
            Self { window: Some(Window { size: 21, sinks: 0 }), ..plain },
            Self { window: Some(Window { size: 16, sinks: 4 }), ..plain },
            Self { window: Some(Window { size: 5, sinks: 19 }), ..plain },
            Self { block: 4, ..plain },
            Self { block: 16, ..plain },
        ]
    }
}
