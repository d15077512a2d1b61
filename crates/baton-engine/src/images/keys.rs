//! The keys under which decoded images and their features are kept.

use std::hash::{DefaultHasher, Hash, Hasher};

use baton_core::{Media, MediaDigest, PageHash};

/// Identifies an image across all jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ImageKey {
    /// Keeps tenants apart. Otherwise a quick answer would tell one tenant that another had sent the same picture.
    pub(super) cache_root: PageHash,
    digest: MediaDigest,
    /// A hash of its tiles' shapes, so that a job whose spans do not fit its file fails alone.
    grids: u64,
}

impl ImageKey {
    pub(super) fn new(cache_root: PageHash, media: &Media) -> Self {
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
    /// The tile's index within its image.
    pub(super) index: usize,
}
