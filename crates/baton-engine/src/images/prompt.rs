//! The tiles of one prompt, and those of them that a runner holds the features of.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use baton_core::{ImageFamily, Job, Media, MediaDigest, MediaSpan, PageHash, grid_position};

use super::cache::FeatureCache;
use crate::Step;

/// Names an image among those of all jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ImageKey {
    /// Without it, a quick answer would tell one tenant that another had sent the same picture.
    pub(super) cache_root: PageHash,
    digest: MediaDigest,
    /// A hash of its tiles' shapes, so that a job whose spans do not fit its file fails alone.
    grids: u64,
}

impl ImageKey {
    fn new(cache_root: PageHash, media: &Media) -> Self {
        let mut grids = DefaultHasher::new();
        for span in &media.spans {
            (span.rows, span.columns).hash(&mut grids);
        }
        Self { cache_root, digest: media.digest, grids: grids.finish() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TileKey {
    pub(crate) image: ImageKey,
    /// Its place among the image's tiles.
    pub(super) index: usize,
}

pub(crate) struct PromptTile {
    pub(crate) key: TileKey,
    pub(crate) span: MediaSpan,
    /// Its image's place among those of the prompt.
    pub(crate) media: usize,
}

/// The images of one job, which its sequences share.
pub(crate) struct PromptImages {
    pub(crate) family: ImageFamily,
    pub(super) media: Vec<Media>,
    /// By position.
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

/// The features of a runner's next tiles, which the cache keeps for as long as they are held here.
///
/// It holds no tile behind one that it lacks. So steps alone can use up all that runners hold, and a full cache never
/// waits for the encoder.
pub(crate) struct HeldTiles {
    /// Each with the positions of its tokens.
    tiles: VecDeque<(Range<usize>, Arc<[f32]>)>,
    /// Where the first tile starts that it lacks, or `usize::MAX` if it lacks none.
    pub(crate) frontier: usize,
}

impl HeldTiles {
    pub(crate) fn new(images: Option<&PromptImages>) -> Self {
        let first = images.and_then(|images| images.tiles.first());
        Self { tiles: VecDeque::new(), frontier: first.map_or(usize::MAX, |tile| tile.span.start as usize) }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.tiles.is_empty()
    }

    /// Lets go of the tiles that end by `position`, and takes what the cache has of the next ones.
    pub(super) fn refill(&mut self, images: &PromptImages, position: usize, cache: &mut FeatureCache) {
        self.tiles.retain(|(positions, _)| positions.end > position);
        self.frontier = usize::MAX;
        for tile in &images.tiles_from(position)[self.tiles.len()..] {
            let Some(features) = cache.hold(tile.key) else {
                self.frontier = tile.span.start as usize;
                return;
            };
            self.tiles.push_back((tile.span.positions(), features));
        }
    }

    /// Adds the features of a row that computes these positions, and whose first token is this input of the step.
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
