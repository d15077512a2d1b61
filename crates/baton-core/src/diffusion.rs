//! Generation by block diffusion: a block of masks is revealed over a few passes, then committed.

use crate::TokenId;

/// Every block length divides this number, which divides the page size. So no block lies in two pages.
pub const MAX_BLOCK_LENGTH: u32 = 16;

/// What a block-diffusion model's config adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockDiffusion {
    /// The block length that it was trained with.
    pub block_size: u32,
    /// The placeholder for a token that is not yet revealed.
    pub mask_token: TokenId,
}

/// Which masked positions a denoising pass reveals. A pass's *quota* is the block length divided by the number of
/// denoising steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remasking {
    /// The leftmost, up to the quota.
    Sequential,
    /// The most confident, up to the quota.
    Static,
    /// All whose confidence is above this threshold, and at least as many as [`Self::Static`].
    Dynamic(f32),
    /// Those of least entropy while their sum is under this threshold, and at least one.
    EntropyBounded(f32),
    /// Seeded random ones, up to the quota.
    Random,
}

/// How a generation denoises its blocks.
#[derive(Clone, Debug, PartialEq)]
pub struct Diffusion {
    /// The positions in a block.
    pub block_length: u32,
    /// The number of passes over which a block's positions are spread.
    pub denoising_steps: u32,
    /// Which masks a pass reveals.
    pub remasking: Remasking,
    /// A copy of [`BlockDiffusion::mask_token`].
    pub mask_token: TokenId,
    /// For each of [`Generation::choices`](crate::Generation::choices), the pass that revealed each of the tokens
    /// that the choice resumes from.
    pub unmask_steps: Vec<Vec<u32>>,
}

impl Diffusion {
    /// The entry of [`Self::unmask_steps`] for this choice.
    pub fn given_steps(&self, choice: u32) -> &[u32] {
        self.unmask_steps.get(choice as usize).map_or(&[], Vec::as_slice)
    }
}
