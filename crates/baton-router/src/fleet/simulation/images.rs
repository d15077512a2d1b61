//! The toy model's images. All have the same placeholders at the same positions, but the model reads each as
//! different tokens. So if two images ever shared a page, a caller's output would change.

use std::time::Duration;

use baton_core::{ImageCard, ImageFamily, Job, Media, MediaDigest, MediaKind, MediaSpan, Tile, TokenId};
use baton_engine::{DeviceError, ImageLimits, Slice, TileEncoder};

pub(super) const CARD: ImageCard =
    ImageCard { family: ImageFamily::Idefics3, token: TokenId(29), token_pixels: 1, tile_tokens: 4 };
/// Small enough that features are often evicted and encoded again.
pub(super) const LIMITS: ImageLimits =
    ImageLimits { feature_bytes: 32, pixel_bytes: 32, longest_stage: Duration::from_secs(1) };
/// Each span crosses the end of a page.
const SPANS: [MediaSpan; 2] =
    [MediaSpan { start: 2, rows: 1, columns: 3 }, MediaSpan { start: 6, rows: 2, columns: 2 }];

/// Puts the placeholders of a file of one byte in `prompt`, unless that is too short for them.
pub(super) fn place(file: u8, prompt: &mut [TokenId]) -> Option<Media> {
    prompt.get(SPANS[1].positions().end)?;
    for span in &SPANS {
        prompt[span.positions()].fill(CARD.token);
    }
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

/// The token that the model reads for an input with this feature.
pub(super) fn token_of(feature: f32) -> TokenId {
    TokenId(100 + feature as u32)
}

/// A job's prompt as the model reads it.
pub(super) fn read_prompt(job: &Job) -> Vec<TokenId> {
    let mut prompt = job.prompt.clone();
    for media in &job.media {
        for span in &media.spans {
            prompt[span.positions()].fill(token_of(media.bytes[0].into()));
        }
    }
    prompt
}

/// Gives each token one feature: the red value of its pixel.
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
