//! Learns an image encoder's speed from its slices.

use std::time::Duration;

use baton_core::{EncoderCost, ImageCard, Tile};

use super::{Slice, TileEncoder};
use crate::DeviceError;

/// The size in tokens of the first tile of the warm-up.
const FIRST_TOKENS: usize = 16;
/// The warm-up takes larger tiles until their first stages last this long, so that fixed costs do not hide the speed.
const LONG_ENOUGH: Duration = Duration::from_millis(20);
/// The stages that the warm-up runs: the embedding of patches, and one layer.
const WARM_UP_STAGES: usize = 3;
/// The weight that earlier slices keep with each new one.
const DECAY: f64 = 0.9;

/// Decaying sums over the recent slices. A small slice, whose time is mostly fixed costs, counts for little in them.
pub(super) struct EncoderSpeed {
    flops: f64,
    seconds: f64,
}

impl EncoderSpeed {
    /// Runs the start of a few blank tiles, which also warms the device up.
    pub(super) fn measure(encoder: &mut dyn TileEncoder) -> Result<Self, DeviceError> {
        let card = encoder.card();
        let mut tokens = FIRST_TOKENS.min(card.tile_tokens as usize);
        loop {
            let first = Self::of_blank(encoder, &card, tokens)?;
            let second = Self::of_blank(encoder, &card, tokens)?;
            let quicker = if first.seconds < second.seconds { first } else { second };
            tokens *= 4;
            if quicker.seconds >= LONG_ENOUGH.as_secs_f64() || tokens > card.tile_tokens as usize {
                return Ok(quicker);
            }
        }
    }

    fn of_blank(encoder: &mut dyn TileEncoder, card: &ImageCard, tokens: usize) -> Result<Self, DeviceError> {
        let side = tokens.isqrt() * card.token_pixels as usize;
        let pixels = vec![0; 3 * side * side];
        encoder.begin(&Tile { width: side, height: side, pixels, scale: [0.0; 3], offset: [0.0; 3] });
        let flops = encoder.stage_flops(tokens.isqrt().pow(2)).iter().take(WARM_UP_STAGES).sum();
        let slice = encoder.advance(flops)?;
        encoder.abandon();
        Ok(Self { flops: slice.flops, seconds: slice.took.as_secs_f64().max(1e-9) })
    }

    pub(super) fn seconds_per_flop(&self) -> f64 {
        self.seconds / self.flops
    }

    /// Learns from a slice. Its time is capped, so that one stall changes little.
    pub(super) fn observe(&mut self, slice: &Slice) {
        let expected = slice.flops * self.seconds_per_flop();
        self.seconds = DECAY * self.seconds + slice.took.as_secs_f64().min(2.0 * expected);
        self.flops = DECAY * self.flops + slice.flops;
    }
}

/// A tile's arithmetic, as a cost in flops. It has a term in the tokens and a term in their square, so the totals for
/// one and two tokens give both.
pub(super) fn tile_flops(encoder: &dyn TileEncoder) -> EncoderCost {
    let [one, two] = [1, 2].map(|tokens| encoder.stage_flops(tokens).iter().sum::<f64>());
    let per_pair = (two - 2.0 * one) / 2.0;
    EncoderCost { per_token: one - per_pair, per_pair }
}
