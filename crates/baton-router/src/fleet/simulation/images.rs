//! The toy model's images. All have the same placeholders at the same place, and each is read as tokens of its own.
//! So a page that two of them share changes a caller's output.

use std::time::Duration;

use baton_core::{ImageCard, ImageFamily, Job, Media, MediaDigest, MediaKind, MediaSpan, Tile, TokenId};
use baton_engine::{DeviceError, ImageLimits, Slice, TileEncoder};

pub(super) const CARD: ImageCard =
    ImageCard { family: ImageFamily::Idefics3, token: TokenId(29), token_pixels: 1, tile_tokens: 4 };
/// Features are often evicted, and encoded again.
pub(super) const LIMITS: ImageLimits =
    ImageLimits { feature_bytes: 32, pixel_bytes: 32, longest_stage: Duration::from_secs(1) };
/// They lie across the ends of two pages.
const SPANS: [MediaSpan; 2] =
    [MediaSpan { start: 2, rows: 1, columns: 3 }, MediaSpan { start: 6, rows: 2, columns: 2 }];

/// Puts the placeholders of a file of one byte in `prompt`, unless that is too short for them.
pub(super) fn place(file: u8, prompt: &mut [TokenId]) -> Option<Media> {
    prompt.get(SPANS[1].positions().end)?;
    SPANS.iter().for_each(|span| prompt[span.positions()].fill(CARD.token));
    Some(Media {
        kind: MediaKind::Image,
        digest: MediaDigest::of(&[file]),
        bytes: [file].into(),
        spans: SPANS.into(),
    })
}

pub(super) fn decode(media: &Media) -> Vec<Tile> {
    let tile = |span: &MediaSpan| Tile {
        width: span.columns as usize,
        height: span.rows as usize,
        pixels: vec![media.bytes[0]; 3 * span.tokens()],
        scale: [1.0; 3],
        offset: [0.0; 3],
    };
    media.spans.iter().map(tile).collect()
}

/// What the model takes an input with this feature for.
pub(super) fn token_of(feature: f32) -> TokenId {
    TokenId(100 + feature as u32)
}

/// A job's prompt as the model reads it.
pub(super) fn read_prompt(job: &Job) -> Vec<TokenId> {
    let mut prompt = job.prompt.clone();
    for media in &job.media {
        media.spans.iter().for_each(|span| prompt[span.positions()].fill(token_of(media.bytes[0].into())));
    }
    prompt
}

/// A token's one feature is its pixel's red.
#[derive(Default)]
pub(super) struct ToyEncoder {
    features: Option<Vec<f32>>,
}

impl TileEncoder for ToyEncoder {
    fn card(&self) -> ImageCard {
        CARD
    }

    fn feature_width(&self) -> usize {
        1
    }

    fn stage_flops(&self, tokens: usize) -> Vec<f64> {
        vec![tokens as f64]
    }

    fn begin(&mut self, tile: &Tile) {
        self.features = Some(tile.pixels.chunks(3).map(|pixel| pixel[0].into()).collect());
    }

    fn advance(&mut self, _: f64) -> Result<Slice, DeviceError> {
        let features = self.features.take().expect("a tile has begun");
        let took = Duration::from_millis(3) * features.len() as u32;
        Ok(Slice { flops: features.len() as f64, took, features: Some(features) })
    }

    fn abandon(&mut self) {
        self.features = None;
    }
}
