//! The tiles of one prompt, and the features that a running sequence holds for them.

use std::collections::VecDeque;

use std::ops::Range;
use std::sync::Arc;

use baton_core::{ImageFamily, Job, Media, MediaSpan, grid_position};

use super::cache::FeatureCache;
use super::keys::{ImageKey, TileKey};
use crate::Step;

pub(crate) struct PromptTile {
    pub(crate) key: TileKey,
    pub(crate) span: MediaSpan,
    /// The index of its image in [`PromptImages::media`].
    pub(crate) media: usize,
}

/// The images of one job, which its sequences share.
pub(crate) struct PromptImages {
    pub(crate) family: ImageFamily,
    pub(super) media: Vec<Media>,
    /// The tiles of all the images, in the order of the prompt.
    tiles: Vec<PromptTile>,
}

impl PromptImages {
    pub(crate) fn new(job: &Job, family: ImageFamily) -> Self {
        let mut tiles = Vec::new();
        for (media, item) in job.media.iter().enumerate() {
            let image = ImageKey::new(job.cache_root, item);
            let tile = |(index, &span)| PromptTile { key: TileKey { image, index }, span, media };
            tiles.extend(item.spans.iter().enumerate().map(tile));
        }
        Self { family, media: job.media.clone(), tiles }
    }

    /// The tiles that have a token at `position` or after it.
    pub(crate) fn tiles_from(&self, position: usize) -> &[PromptTile] {
        &self.tiles[self.tiles.partition_point(|tile| tile.span.positions().end <= position)..]
    }

    /// See [`Step::rotary_positions`].
    pub(crate) fn rotary_position(&self, position: usize) -> [u32; 3] {
        grid_position(self.tiles.iter().map(|tile| &tile.span), position)
    }
}

/// The features of a running sequence's next tiles. The cache cannot evict them while they are held here.
///
/// A sequence holds no tile beyond the first one that it lacks. So steps alone can consume every held tile, and a
/// full cache never has to wait for the encoder.
pub(crate) struct HeldTiles {
    /// Each tile's positions in the prompt, and its features.
    tiles: VecDeque<(Range<usize>, Arc<[f32]>)>,
    /// The position of the first tile whose features the sequence lacks, or `usize::MAX` if it lacks none.
    pub(crate) first_missing: usize,
}

impl HeldTiles {
    pub(crate) fn new(images: Option<&PromptImages>) -> Self {
        let first = images.and_then(|images| images.tiles.first());
        Self {
            tiles: VecDeque::new(),
            first_missing: first.map_or(usize::MAX, |tile| tile.span.start as usize),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.tiles.is_empty()
    }

    /// Lets go of the tiles that end by `position`, and takes what the cache has of the next ones.
    pub(super) fn refill(&mut self, images: &PromptImages, position: usize, cache: &mut FeatureCache) {
        self.tiles.retain(|(positions, _)| positions.end > position);
        self.first_missing = usize::MAX;
        for tile in &images.tiles_from(position)[self.tiles.len()..] {
            let Some(features) = cache.hold(tile.key) else {
                self.first_missing = tile.span.start as usize;
                return;
            };
            self.tiles.push_back((tile.span.positions(), features));
        }
    }

    /// Adds to the step the features that a row needs. `row` is the row's positions, and `first_input` is the index
    /// of its first token in the step.
    pub(crate) fn feed(&self, row: Range<usize>, first_input: usize, step: &mut Step) {
        for (positions, features) in &self.tiles {
            let fed = positions.start.max(row.start)..positions.end.min(row.end);
            if fed.is_empty() {
                continue;
            }
            let width = features.len() / positions.len();
            step.features.extend(&features[(fed.start - positions.start) * width..][..fed.len() * width]);
            step.fed.extend(fed.map(|position| (first_input + position - row.start) as u32));
        }
    }
}
