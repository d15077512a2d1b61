//! Checks of whole encoders: of text in batches, and of images in slices.

use baton_core::{Tile, TokenId};
use baton_engine::Step;
use baton_model::{ImageEncoder, ModelExecutor};

use crate::batches::{compare, same_bits};
use crate::driver::TokenResult;
use crate::{Driver, Outcome, SeededRng, ensure, require_same_bits};

/// One input of a text encoder.
pub(crate) struct EncoderInput {
    pub(crate) tokens: Vec<TokenId>,
    /// The position from which its tokens have the second type.
    pub(crate) second_segment: usize,
}

impl Driver {
    /// Checks that a text encoder gives inputs of many lengths the same bits alone, packed into one step, and when only
    /// one token's result is wanted.
    pub fn check_packed_inputs(&mut self) -> Outcome {
        let mut rng = SeededRng::new(3);
        let mut text = |length: usize| {
            let length = length.min(self.context);
            EncoderInput { tokens: rng.tokens(length, self.vocab), second_segment: length / 2 }
        };
        let texts = [17, 1, 40, 16, 3].map(&mut text);
        let mut alone = Vec::new();
        for text in &texts {
            alone.extend(self.encode(std::slice::from_ref(text))?);
        }
        compare(0, &self.encode(&texts)?, &alone, same_bits)
            .map_err(|error| format!("among other inputs, {error}"))?;

        let step = self.step_of(&texts);
        let last = texts[texts.len() - 1].tokens.len();
        let first = alone.len() - last;
        let found = self.run_step(step, first as u32..first as u32 + 1)?;
        compare(0, &found, &alone[first..], same_bits)
            .map_err(|error| format!("when only it is wanted, {error}").into())
    }

    /// The hidden states of all tokens of `texts`, from one step.
    pub(crate) fn encode(&mut self, texts: &[EncoderInput]) -> Outcome<Vec<TokenResult>> {
        let step = self.step_of(texts);
        let inputs = 0..step.inputs.len() as u32;
        self.run_step(step, inputs)
    }

    fn step_of(&mut self, texts: &[EncoderInput]) -> Step {
        self.free_all_pages();
        let mut step = Step::default();
        for EncoderInput { tokens, second_segment } in texts {
            let inputs = self.sequence(tokens.clone(), 1).add_row(&mut step, 0..tokens.len());
            step.second_segments.push(inputs.start + *second_segment as u32..inputs.end);
            step.bidirectional.push(inputs);
        }
        step
    }
}

/// Encodes `tile` in slices of at most `flops`, and returns its features.
pub(crate) fn encode_tile(
    encoder: &ImageEncoder,
    executor: &mut ModelExecutor,
    tile: &Tile,
    flops: f64,
) -> Outcome<Vec<f32>> {
    let mut encoding = encoder.begin(tile);
    loop {
        if let Some(features) = encoding.advance(executor, flops)? {
            return Ok(features);
        }
    }
}

/// Checks that a random tile of up to 64 tokens gives the same bits in one step and stage by stage, even after another
/// tile was abandoned halfway. `executor` runs the encoder's checkpoint. Returns the tile's features.
pub fn check_slices(encoder: &ImageEncoder, executor: &mut ModelExecutor) -> Outcome<Vec<f32>> {
    let card = encoder.card();
    let most = if card.family.has_grid_positions() { card.tile_tokens.min(64) } else { card.tile_tokens };
    let side = (most.isqrt() * card.token_pixels) as usize;
    let mut rng = SeededRng::new(4);
    let mut random_tile = || Tile {
        width: side,
        height: side,
        pixels: (0..3 * side * side).map(|_| rng.below(256) as u8).collect(),
        scale: [2.0 / 255.0; 3],
        offset: [-1.0; 3],
    };
    let tile = random_tile();
    let whole = encode_tile(encoder, executor, &tile, f64::INFINITY)?;
    ensure!(whole.iter().all(|value| value.is_finite()), "a feature is not finite");
    let mut abandoned = encoder.begin(&random_tile());
    abandoned.advance(executor, abandoned.flops_left() / 2.0)?;
    require_same_bits(&encode_tile(encoder, executor, &tile, 0.0)?, &whole, encoder.feature_width())
        .map_err(|error| format!("in slices, {error}"))?;
    Ok(whole)
}
