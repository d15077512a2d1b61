//! The way from an image in a prompt to the features that steps take for its tokens.
//!
//! The engine's owner decodes files, and a [`TileEncoder`] computes. The engine decides what is needed, and when.

mod cache;
mod prompt;
mod queue;
mod speed;

use std::any::Any;
use std::sync::Weak;
use std::time::Duration;

use baton_core::{ImageCard, Media, PageHash, Priority, Tile};

pub(crate) use self::prompt::{HeldTiles, ImageKey, PromptImages};
pub(crate) use self::queue::{TileQueue, Want};
use crate::DeviceError;

/// An image encoder on a device of its own. It works on one tile at a time.
pub trait TileEncoder: Any + Send {
    /// How the model takes images.
    fn card(&self) -> ImageCard;

    /// The length of one token's row of features.
    fn feature_width(&self) -> usize;

    /// The arithmetic of each stage, for a tile of this many tokens.
    fn stage_flops(&self, tokens: usize) -> Vec<f64>;

    /// Takes the next tile. The one before has ended, or has been abandoned.
    fn begin(&mut self, tile: &Tile);

    /// Runs one stage of that tile, and as many more as come to at most `flops`, and waits for them.
    fn advance(&mut self, flops: f64) -> Result<Slice, DeviceError>;

    /// Drops the tile that has begun.
    fn abandon(&mut self);
}

/// What one [`TileEncoder::advance`] did.
pub struct Slice {
    /// Its arithmetic.
    pub flops: f64,
    /// Its time.
    pub took: Duration,
    /// Set if it ended the tile: a row for each token.
    pub features: Option<Vec<f32>>,
}

/// What images may take of an engine. Nothing here changes a result.
#[derive(Clone, Copy, Debug)]
pub struct ImageLimits {
    /// The host memory for features. One tile may pass it.
    pub feature_bytes: usize,
    /// The host memory for the pixels of images that wait for the encoder. Two images may pass it.
    pub pixel_bytes: usize,
    /// A job fails if one stage of one of its tiles is expected to take longer.
    pub longest_stage: Duration,
}

/// An image whose tiles the engine waits for. Its owner answers with
/// [`Engine::finish_decoding`](crate::Engine::finish_decoding).
#[derive(Debug)]
pub struct Decoding {
    pub(crate) image: ImageKey,
    /// The file, and the grids of its tiles.
    pub media: Media,
    /// That of the job which asked first.
    pub priority: Priority,
    /// That of every job which waits for it.
    pub cache_root: PageHash,
    wanted: Weak<()>,
}

impl Decoding {
    /// Whether the engine still waits for it. If not, it needs no answer.
    pub fn is_wanted(&self) -> bool {
        self.wanted.strong_count() > 0
    }
}

/// What has happened to images since the news was last taken.
#[derive(Debug, Default)]
pub struct ImageNews {
    /// The images that sequences have begun to wait for.
    pub decodings: Vec<Decoding>,
    /// How long the encoder worked.
    pub busy: Duration,
    /// The tiles that it finished.
    pub encoded_tiles: u64,
    /// The tiles that sequences took from the cache of features instead.
    pub reused_tiles: u64,
    /// The size of that cache now.
    pub feature_bytes: usize,
}
