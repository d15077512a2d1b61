//! A least-recently-used cache of the image encoder's results.

use std::sync::Arc;

use lru::LruCache;

use super::keys::TileKey;

pub(super) struct FeatureCache {
    most_bytes: usize,
    pub(super) bytes: usize,
    entries: LruCache<TileKey, Entry>,
    /// How often a tile was taken that another sequence had taken before.
    pub(super) reuses: u64,
}

struct Entry {
    /// A runner pins the entry by holding a clone.
    features: Arc<[f32]>,
    has_been_used: bool,
}

impl FeatureCache {
    pub(super) fn new(most_bytes: usize) -> Self {
        Self { most_bytes, bytes: 0, entries: LruCache::unbounded(), reuses: 0 }
    }

    pub(super) fn has(&self, tile: TileKey) -> bool {
        self.entries.contains(&tile)
    }

    /// [`Self::has`], which also makes the tile the last to be evicted.
    pub(super) fn touch(&mut self, tile: TileKey) -> bool {
        self.entries.get(&tile).is_some()
    }

    pub(super) fn hold(&mut self, tile: TileKey) -> Option<Arc<[f32]>> {
        let entry = self.entries.get_mut(&tile)?;
        self.reuses += u64::from(entry.has_been_used);
        entry.has_been_used = true;
        Some(Arc::clone(&entry.features))
    }

    /// Adds a tile that is not yet cached. The cache may exceed its size limit until the next [`Self::make_room`].
    pub(super) fn insert(&mut self, tile: TileKey, features: Vec<f32>) {
        self.bytes += size_of_val(&features[..]);
        self.entries.put(tile, Entry { features: features.into(), has_been_used: false });
    }

    /// Evicts unpinned tiles until `bytes` more would fit, and says whether they do.
    pub(super) fn make_room(&mut self, bytes: usize) -> bool {
        while self.bytes + bytes > self.most_bytes {
            let oldest = self.entries.iter().rev().find(|(_, entry)| Arc::strong_count(&entry.features) == 1);
            let Some((&tile, entry)) = oldest else { return false };
            self.bytes -= size_of_val(&entry.features[..]);
            self.entries.pop(&tile);
        }
        true
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.bytes = 0;
    }
}
