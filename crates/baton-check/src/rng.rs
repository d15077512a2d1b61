//! Repeatable inputs for checks.

use baton_core::{NoiseKey, TokenId};

/// Seeded random numbers, the same on every machine.
pub struct SeededRng {
    noise: NoiseKey,
    draws: u32,
}

impl SeededRng {
    /// Equal seeds give equal numbers.
    pub fn new(seed: u64) -> Self {
        Self { noise: NoiseKey::new(seed, 0, 0), draws: 0 }
    }

    fn uniform(&mut self) -> f32 {
        self.draws = self.draws.wrapping_add(1);
        self.noise.uniform(TokenId(self.draws))
    }

    /// A whole number from 0 up to, but not including, `bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        (f64::from(self.uniform()) * bound as f64) as usize
    }

    /// `count` numbers, drawn uniformly between `-limit` and `limit`.
    pub fn floats(&mut self, count: usize, limit: f32) -> Vec<f32> {
        (0..count).map(|_| (2.0 * self.uniform() - 1.0) * limit).collect()
    }

    /// One of `options`.
    pub fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    pub(crate) fn tokens(&mut self, count: usize, vocab: usize) -> Vec<TokenId> {
        (0..count).map(|_| TokenId(self.below(vocab) as u32)).collect()
    }
}
