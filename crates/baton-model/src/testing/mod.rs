//! What every device must do, as checks that know only the engine's [`Executor`].
//!
//! A device's tests make a [`Conformance`] from a function that starts their executor, and call its
//! checks. Each returns an error that describes the first difference, so a test can also assert
//! that a planted fault is caught.

mod accuracy;
mod driver;
mod fixtures;
mod invariance;
#[cfg(test)]
mod plain_device;
mod plain_sampler;
mod reference;
mod sampling;
#[cfg(test)]
mod tests;
mod transfers;

use baton_core::{NoiseKey, TokenId};
use baton_engine::{DeviceError, Executor};

pub use self::accuracy::Agreement;
use self::driver::Driver;
#[cfg(test)]
pub(crate) use self::fixtures::expected;
pub use self::fixtures::{REAL_MODEL, TINY_MODELS, open_fixture, random_checkpoint, tiny_model_path};
pub use self::plain_sampler::plain_draw;
pub use self::reference::{Prediction, Reference};
use crate::{Checkpoint, Window};

/// The error says what differed, and where.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

type Start<'a> = dyn Fn(&Checkpoint, usize) -> Result<Box<dyn Executor>, DeviceError> + 'a;

/// The checks, for one kind of executor.
pub struct Conformance<'a> {
    start: Box<Start<'a>>,
}

impl<'a> Conformance<'a> {
    /// `start` gets a checkpoint, and the number of tokens that the KV pool must hold.
    pub fn new<E: Executor + 'static>(
        start: impl Fn(&Checkpoint, usize) -> Result<E, DeviceError> + 'a,
    ) -> Self {
        Self { start: Box::new(move |checkpoint, kv_tokens| Ok(Box::new(start(checkpoint, kv_tokens)?))) }
    }

    /// Starts an executor with room for two sequences of `tokens` and some short ones.
    fn driver(&self, checkpoint: &Checkpoint, tokens: usize) -> Outcome<Driver> {
        Ok(Driver::new((self.start)(checkpoint, 2 * tokens + 1024)?, checkpoint.shape()))
    }
}

/// One sequence of random tokens through one of the [`TINY_MODELS`].
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// The model's name.
    pub model: &'static str,
    /// The sequence's length; a multiple of `block`.
    pub tokens: usize,
    /// Replaces the model's own window.
    pub window: Option<Window>,
    /// See [`Row::block`](baton_engine::Row::block).
    pub block: u32,
}

impl Scenario {
    /// 112 tokens under the model's own mask.
    pub const fn of(model: &'static str) -> Self {
        Self { model, tokens: 112, window: None, block: 1 }
    }

    /// Windows with and without sinks that end inside a page and at its edge, and block masks.
    pub const fn masks(model: &'static str) -> [Self; 5] {
        let plain = Self::of(model);
        [
            Self { window: Some(Window { span: 21, sinks: 0 }), ..plain },
            Self { window: Some(Window { span: 16, sinks: 4 }), ..plain },
            Self { window: Some(Window { span: 5, sinks: 19 }), ..plain },
            Self { block: 4, ..plain },
            Self { block: 16, ..plain },
        ]
    }
}

/// Seeded random numbers.
struct Dice {
    noise: NoiseKey,
    throws: u32,
}

impl Dice {
    fn new(seed: u64) -> Self {
        Self { noise: NoiseKey::new(seed, 0, 0), throws: 0 }
    }

    fn uniform(&mut self) -> f32 {
        self.throws += 1;
        self.noise.uniform(TokenId(self.throws))
    }

    fn below(&mut self, bound: usize) -> usize {
        (f64::from(self.uniform()) * bound as f64) as usize
    }

    fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    fn tokens(&mut self, count: usize, vocab: usize) -> Vec<TokenId> {
        (0..count).map(|_| TokenId(self.below(vocab) as u32)).collect()
    }
}

/// Returns an error with this message unless the condition holds, which it never does for a NaN.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)*).into());
        }
    };
}
use ensure;
