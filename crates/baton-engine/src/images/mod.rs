//! The way from an image in a prompt to the features that steps take for its tokens.
//!
//! The engine's owner decodes each file into tiles, and a [`TileEncoder`] turns each tile into features. The engine
//! decides which of them are needed, and when. The encoder runs in *slices*, which take turns with the language
//! model's steps.

mod cache;
mod keys;
mod prompt;
mod queue;
mod speed;

use std::any::Any;
use std::sync::Weak;
use std::time::Duration;

use baton_core::{ImageCard, Media, PageHash, Priority, Tile};

pub(crate) use self::keys::ImageKey;
pub(crate) use self::prompt::{HeldTiles, PromptImages};
pub(crate) use self::queue::{TileQueue, TileRequest};
use crate::DeviceError;

/// An image encoder on a device of its own. It works on one tile at a time.
pub trait TileEncoder: Any + Send {
    /// How the model takes images.
    fn card(&self) -> ImageCard;

    /// The length of one token's row of features.
    fn feature_width(&self) -> usize;

    /// The arithmetic of each stage, for a tile of this many tokens.
    fn stage_flops(&self, tokens: usize) -> Vec<f64>;

    /// Starts a new tile. The previous one must have ended or been abandoned.
    fn begin(&mut self, tile: &Tile);

    /// Runs one slice of the current tile, and waits for it: one stage, and as many more as fit within `flops`.
    fn advance(&mut self, flops: f64) -> Result<Slice, DeviceError>;

    /// Drops the tile that has begun.
    fn abandon(&mut self);
}

/// What one [`TileEncoder::advance`] did.
pub struct Slice {
    /// The slice's arithmetic.
    pub flops: f64,
    /// How long the slice took.
    pub took: Duration,
    /// The tile's features, one row for each token, if this was its last slice.
    pub features: Option<Vec<f32>>,
}

/// What images may take of an engine. Nothing here changes a result.
#[derive(Clone, Copy, Debug)]
pub struct ImageLimits {
    /// The host memory for features. The cache may exceed it by one tile.
    pub feature_bytes: usize,
    /// The host memory for the pixels of images that wait for the encoder. Two images are always decoded, even if
    /// they exceed it.
    pub pixel_bytes: usize,
    /// A job fails if one stage of one of its tiles is expected to take longer.
    pub longest_stage: Duration,
}

/// A request to decode an image into tiles. The engine's owner answers with
/// [`Engine::finish_decoding`](crate::Engine::finish_decoding).
#[derive(Debug)]
pub struct DecodeRequest {
    pub(crate) image: ImageKey,
    /// The file, and the grids of its tiles.
    pub media: Media,
    /// The priority of the job that asked first.
    pub priority: Priority,
    /// The cache root of the jobs that wait for the image.
    pub cache_root: PageHash,
    wanted: Weak<()>,
}

impl DecodeRequest {
    /// Whether the engine still waits for it. If not, it needs no answer.
    pub fn is_wanted(&self) -> bool {
        self.wanted.strong_count() > 0
    }
}

/// The part of [`EngineOutput`](crate::EngineOutput) that is about images.
#[derive(Debug, Default)]
pub struct ImageOutput {
    /// The images that the owner is to decode.
    pub decodings: Vec<DecodeRequest>,
    /// How long the encoder worked.
    pub busy: Duration,
    /// The number of tiles that were encoded.
    pub encoded_tiles: u64,
    /// The number of tiles whose features came from the cache instead.
    pub reused_tiles: u64,
    /// The current size of the cache of features.
    pub feature_bytes: usize,
}
