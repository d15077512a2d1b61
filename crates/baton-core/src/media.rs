//! The parts of a prompt that are not text. An encoder turns each into the embeddings of its placeholder tokens.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::TokenId;

/// What a [`Media`] item is, which decides its encoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MediaKind {
    /// A PNG, JPEG, WebP or GIF file.
    Image,
}

/// A digest of a media item's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MediaDigest(pub [u8; 16]);

impl MediaDigest {
    /// Hashes a file.
    pub fn of(bytes: &[u8]) -> Self {
        let hash = blake3::Hasher::new_derive_key("baton media v1").update(bytes).finalize();
        Self(std::array::from_fn(|index| hash.as_bytes()[index]))
    }
}

/// One file in a prompt. Only a worker that has to encode it decodes it.
#[derive(Clone, PartialEq, Eq)]
pub struct Media {
    /// What it is.
    pub kind: MediaKind,
    /// The digest of `bytes`.
    pub digest: MediaDigest,
    /// The file, as the caller sent it.
    pub bytes: Arc<[u8]>,
    /// Its placeholder tokens in the prompt: one span for each [`Tile`], in their order.
    pub spans: Vec<MediaSpan>,
}

impl fmt::Debug for Media {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {} bytes at {:?}", self.kind, self.bytes.len(), self.spans)
    }
}

/// The run of placeholder tokens in a prompt that stands for one [`Tile`]. The tokens form a grid, row after row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MediaSpan {
    /// The position of the first token in the prompt.
    pub start: u32,
    /// The grid's height, in tokens.
    pub rows: u32,
    /// The grid's width, in tokens.
    pub columns: u32,
}

impl MediaSpan {
    /// The number of its tokens.
    pub fn tokens(&self) -> usize {
        self.rows as usize * self.columns as usize
    }

    /// The positions of its tokens in the prompt.
    pub fn positions(&self) -> Range<usize> {
        self.start as usize..self.start as usize + self.tokens()
    }
}

/// The rotary position of the token at `position`, as [time, height, width], for a model whose images
/// [have grid positions](ImageFamily::has_grid_positions). `spans` are all those of the prompt, in order.
///
/// An image takes up as many positions as its longer side has tokens, and text has the same one on every axis.
pub fn grid_position<'a>(spans: impl IntoIterator<Item = &'a MediaSpan>, position: usize) -> [u32; 3] {
    let mut saved = 0;
    for span in spans.into_iter().take_while(|span| span.start as usize <= position) {
        if span.positions().contains(&position) {
            let first = span.start - saved;
            let index = position as u32 - span.start;
            return [first, first + index / span.columns, first + index % span.columns];
        }
        saved += span.tokens() as u32 - span.rows.max(span.columns);
    }
    [position as u32 - saved; 3]
}

/// A part of an image, or all of it, at the size at which the encoder reads it.
#[derive(Clone, Debug, PartialEq)]
pub struct Tile {
    /// The width in pixels, a multiple of [`ImageCard::token_pixels`].
    pub width: usize,
    /// The height in pixels, a multiple of [`ImageCard::token_pixels`].
    pub height: usize,
    /// Red, green and blue for each pixel, row after row.
    pub pixels: Vec<u8>,
    /// The encoder reads a value `v` of channel `c` as `v × scale[c] + offset[c]`.
    pub scale: [f32; 3],
    /// See `scale`.
    pub offset: [f32; 3],
}

/// The ways in which models cut up an image and mark it in a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageFamily {
    /// SmolVLM: square tiles, and one of the whole image.
    Idefics3,
    /// Qwen3-VL and Qwen3.5: one tile of about the image's own shape.
    Qwen3Vl,
    /// One square tile.
    Gemma3,
}

impl ImageFamily {
    /// Whether the language model lets the tokens of a span see one another, whatever their order.
    pub fn attends_both_ways(self) -> bool {
        self == Self::Gemma3
    }

    /// Whether the language model rotates tokens by their [`grid_position`].
    pub fn has_grid_positions(self) -> bool {
        self == Self::Qwen3Vl
    }
}

/// How a model takes images. The rest is in its preprocessor's files, which are among its text files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageCard {
    /// How the model cuts an image into tiles.
    pub family: ImageFamily,
    /// The placeholder token, which fills each [`MediaSpan`].
    pub token: TokenId,
    /// The side of the square of pixels that becomes one token.
    pub token_pixels: u32,
    /// The most tokens of one tile. If a family's tiles are squares of one size, each has exactly this many. In other
    /// families, a larger image is scaled down to this many.
    pub tile_tokens: u32,
}

/// The seconds that a worker's image encoder takes, as it measured them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EncoderCost {
    /// For each token of a tile.
    pub per_token: f64,
    /// For each pair of tokens in a tile, in attention.
    pub per_pair: f64,
}

impl EncoderCost {
    /// The seconds that a tile of this many tokens takes.
    pub fn of_tile(&self, tokens: usize) -> f64 {
        tokens as f64 * (self.per_token + tokens as f64 * self.per_pair)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_after_an_image_goes_on_from_its_longer_side() {
        let spans =
            [MediaSpan { start: 1, rows: 2, columns: 3 }, MediaSpan { start: 8, rows: 2, columns: 1 }];
        let positions: Vec<_> = (0..11).map(|position| grid_position(&spans, position)).collect();
        let first = [[1, 1, 1], [1, 1, 2], [1, 1, 3], [1, 2, 1], [1, 2, 2], [1, 2, 3]];
        assert_eq!(positions, [&[[0; 3]][..], &first, &[[4; 3], [5, 5, 5], [5, 6, 5], [7; 3]]].concat());
    }
}
