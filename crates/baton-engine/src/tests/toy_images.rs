//! The toy model's images. A file is one byte, and a token's features are a hash of that byte, its tile and its place.
//!
//! All that an input gets beside its token is folded into its *salt*, and so into every later result.

use std::ops::Range;
use std::time::Duration;

use baton_core::*;

use super::toy::{VOCAB, mix};
use crate::*;

pub(super) const PLACEHOLDER: TokenId = TokenId(VOCAB + 2);
/// The file that cannot be decoded.
pub(super) const BROKEN: u8 = 99;
pub(super) const FEATURE_WIDTH: usize = 2;
/// The most tokens of a tile.
pub(super) const TILE_TOKENS: usize = 9;
const STAGES: usize = 6;

pub(super) fn image_card(family: ImageFamily) -> ImageCard {
    ImageCard { family, token: PLACEHOLDER, token_pixels: 1, tile_tokens: TILE_TOKENS as u32 }
}

/// The rows and columns of each tile of a file. Files from 100 on have twenty tiles.
pub(super) fn grids(file: u8) -> Vec<(u32, u32)> {
    match file {
        100.. => vec![(3, 3); 20],
        _ if file.is_multiple_of(4) => vec![(3, 3)],
        _ if file % 4 == 1 => vec![(2, 3), (1, 1), (2, 2)],
        _ if file % 4 == 2 => vec![(1, 2), (4, 1)],
        _ => vec![(1, 1)],
    }
}

pub(super) fn decode(media: &Media) -> Result<Vec<Tile>> {
    let tile = |(index, span): (u8, &MediaSpan)| Tile {
        width: span.columns as usize,
        height: span.rows as usize,
        pixels: [media.bytes[0], index, 0].repeat(span.tokens()),
        scale: [1.0; 3],
        offset: [0.0; 3],
    };
    match media.bytes[0] {
        BROKEN => Err(Error::invalid("the image is damaged")),
        _ => Ok((0..).zip(&media.spans).map(tile).collect()),
    }
}

fn features(file: u8, tile: u8, token: usize) -> [f32; FEATURE_WIDTH] {
    [(mix(mix(file.into(), tile.into()), token as u64) >> 44) as f32, token as f32]
}

/// The salt of one token, which is 0 for a token of plain text.
fn salt(position: usize, features: &[f32], rotary: [u32; 3], is_second_segment: bool) -> u64 {
    let axes = rotary.into_iter().filter(|_| rotary != [position as u32; 3]);
    let parts =
        features.iter().map(|value| value.to_bits()).chain(axes).chain(is_second_segment.then_some(1));
    parts.fold(0, |salt, part| mix(salt, part.into()))
}

/// The salt of one of a step's inputs.
pub(super) fn salt_in_step(step: &Step, input: u32, position: usize) -> u64 {
    assert_eq!(step.features.len(), step.fed.len() * FEATURE_WIDTH);
    assert!(step.rotary_positions.is_empty() || step.rotary_positions.len() == step.inputs.len());
    let features =
        step.fed.binary_search(&input).map(|row| &step.features[row * FEATURE_WIDTH..][..FEATURE_WIDTH]);
    let rotary = step.rotary_positions.get(input as usize).copied().unwrap_or([position as u32; 3]);
    let is_second_segment = step.second_segments.iter().any(|segment| segment.contains(&input));
    salt(position, features.unwrap_or_default(), rotary, is_second_segment)
}

/// What the plain model needs of a job.
#[derive(Clone, Copy)]
pub(super) struct PlainJob<'a> {
    pub(super) job: &'a Job,
    pub(super) family: ImageFamily,
}

impl PlainJob<'_> {
    fn spans(&self) -> impl Iterator<Item = &MediaSpan> {
        self.job.media.iter().flat_map(|media| &media.spans)
    }

    pub(super) fn salt(&self, position: usize) -> u64 {
        let mut fed = Vec::new();
        for media in &self.job.media {
            for (tile, span) in
                (0..).zip(&media.spans).filter(|(_, span)| span.positions().contains(&position))
            {
                fed.extend(features(media.bytes[0], tile, position - span.start as usize));
            }
        }
        let rotary = grid_position(self.spans().filter(|_| self.family.has_grid_positions()), position);
        let is_second_segment =
            matches!(self.job.task, Task::Rerank { second_segment } if position >= second_segment as usize);
        salt(position, &fed, rotary, is_second_segment)
    }

    /// The later positions that this one sees.
    pub(super) fn later(&self, position: usize) -> Range<usize> {
        let of_images = self.spans().filter(|_| self.family.attends_both_ways()).map(MediaSpan::positions);
        let whole = self.job.is_for_encoder().then_some(0..self.job.prompt.len());
        let span = of_images.chain(whole).find(|span| span.contains(&position));
        position + 1..span.map_or(position + 1, |span| span.end)
    }
}

/// An image encoder in which each stage takes 5 ms for each token.
pub(super) struct ToyEncoder {
    family: ImageFamily,
    /// The tile that has begun, and the stages that it has run.
    tile: Option<(Tile, usize)>,
}

impl ToyEncoder {
    pub(super) fn new(family: ImageFamily) -> Self {
        Self { family, tile: None }
    }

    pub(super) fn has_tile(&self) -> bool {
        self.tile.is_some()
    }
}

impl TileEncoder for ToyEncoder {
    fn card(&self) -> ImageCard {
        image_card(self.family)
    }

    fn feature_width(&self) -> usize {
        FEATURE_WIDTH
    }

    fn stage_flops(&self, tokens: usize) -> Vec<f64> {
        vec![tokens as f64; STAGES]
    }

    fn begin(&mut self, tile: &Tile) {
        assert!(self.tile.replace((tile.clone(), 0)).is_none(), "two tiles at once");
    }

    fn advance(&mut self, flops: f64) -> Result<Slice, DeviceError> {
        let (tile, done) = self.tile.as_mut().expect("a slice of no tile");
        let tokens = tile.width * tile.height;
        let stages = (flops as usize / tokens).clamp(1, STAGES - *done);
        *done += stages;
        let ended = self.tile.take_if(|(_, done)| *done == STAGES);
        let of_tile = |(tile, _): (Tile, _)| {
            (0..tokens).flat_map(|token| features(tile.pixels[0], tile.pixels[1], token)).collect()
        };
        let took = Duration::from_millis((5 * stages * tokens) as u64);
        Ok(Slice { flops: (stages * tokens) as f64, took, features: ended.map(of_tile) })
    }

    fn abandon(&mut self) {
        self.tile = None;
    }
}
