//! Sampling noise: a stateless hash of (seed, choice, position, token id).

use crate::TokenId;

/// The noise of one draw. Every device computes the same [`Self::uniform`] from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NoiseKey(pub u64);

/// The odd constant nearest to 2⁶⁴ over the golden ratio, SplitMix64's increment.
const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;

/// SplitMix64's output `index + 1` from `state`.
#[inline]
const fn mix(state: u64, index: u64) -> u64 {
    let mut z = state.wrapping_add(GOLDEN.wrapping_mul(index.wrapping_add(1)));
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

impl NoiseKey {
    /// No [`Self::gumbel`] is below this, so a sampler can skip tokens that cannot win.
    pub const MIN_GUMBEL: f32 = -2.82;
    /// No [`Self::gumbel`] is above this.
    pub const MAX_GUMBEL: f32 = 16.64;

    /// The key for the token at `position`, counted from the start of the prompt.
    pub const fn new(seed: u64, choice: u32, position: u32) -> Self {
        Self(mix(mix(seed, 0), (choice as u64) << 32 | position as u64))
    }

    /// The key for the same position in one denoising pass. Passes count from 0 within their block.
    #[must_use]
    pub const fn in_pass(self, pass: u32) -> Self {
        // Bit 32 puts the index above every token id, so the new key differs from the old key's noise for any token.
        Self(mix(self.0, 1 << 32 | pass as u64))
    }

    /// A number strictly between 0 and 1: the hash's top 23 bits, plus a half, over 2²³.
    #[inline]
    pub const fn uniform(self, token: TokenId) -> f32 {
        ((mix(self.0, token.0 as u64) >> 41) as f32 + 0.5) / (1 << 23) as f32
    }

    /// Standard Gumbel noise. It uses `libm`, whose bits do not depend on the system's C library.
    #[inline]
    pub fn gumbel(self, token: TokenId) -> f32 {
        gumbel_of(self.uniform(token))
    }
}

#[inline]
fn gumbel_of(uniform: f32) -> f32 {
    -libm::logf(-libm::logf(uniform))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mixer_gives_splitmix64s_published_outputs() {
        assert_eq!(
            [mix(1_234_567, 0), mix(1_234_567, 1)],
            [6_457_827_717_110_365_317, 3_203_168_211_198_807_973]
        );
    }

    #[test]
    fn the_bounds_hold_at_both_ends() {
        let half_step = 0.5 / (1 << 23) as f32;
        assert!(gumbel_of(half_step) > NoiseKey::MIN_GUMBEL);
        assert!(gumbel_of(1.0 - half_step) < NoiseKey::MAX_GUMBEL);
    }

    #[test]
    fn every_seed_choice_and_position_has_its_own_noise() {
        let mut keys = std::collections::HashSet::new();
        for index in 0..8000 {
            assert!(keys.insert(NoiseKey::new(u64::from(index % 20), index / 20 % 20, index / 400).0));
        }
    }
}
