//! Snapshots of recurrent states in the pool. A partial snapshot is useless, so its pages are offered to the tiers
//! and evicted together.
//!
//! A reply leaves a snapshot after every page, and only the last is worth keeping. These snapshots are *provisional*:
//! they serve cache hits, but reach no lower tier, and their sequence discards each one once it has a newer one.

use baton_core::PageHash;

use super::PagePool;
use crate::{CachedPage, PageName};

impl PagePool {
    pub(crate) fn has_snapshot(&self, hash: PageHash) -> bool {
        self.reporter.has_snapshot(hash)
    }

    /// Makes the snapshot that is published next under this hash provisional, unless the pool has it already.
    pub(crate) fn expect_provisional(&mut self, hash: PageHash) {
        if !self.has_snapshot(hash) {
            self.provisional.insert(hash);
        }
    }

    /// Makes a provisional snapshot permanent.
    pub(crate) fn keep_snapshot(&mut self, hash: PageHash) {
        if self.provisional.remove(&hash) {
            self.offer_stored_snapshot(hash);
        }
    }

    /// Frees a snapshot if it is still provisional.
    pub(crate) fn discard_snapshot(&mut self, hash: PageHash) {
        if self.provisional.contains(&hash) {
            self.evict_snapshot(hash);
        }
    }

    /// Makes a snapshot the last to be evicted.
    pub(crate) fn touch_snapshot(&mut self, hash: PageHash) {
        for name in PageName::of_snapshot(&self.paging, hash) {
            self.touch(name);
        }
    }

    pub(super) fn offer_stored_snapshot(&mut self, hash: PageHash) {
        let pages = self.offered_pages(hash);
        if let Some(offloads) = &mut self.offloads {
            offloads.stored.extend(pages);
        }
    }

    pub(super) fn offer_evicted_snapshot(&mut self, hash: PageHash) {
        let pages = self.offered_pages(hash);
        for page in &pages {
            self.pages[page.id.index()].is_offered = true;
        }
        if let Some(offloads) = &mut self.offloads {
            offloads.evicting.extend(pages);
        }
    }

    /// The pages of a snapshot to offer to the lower tiers. Empty if it is incomplete or provisional, or if there are
    /// no tiers.
    fn offered_pages(&self, hash: PageHash) -> Vec<CachedPage> {
        if self.offloads.is_none() || !self.has_snapshot(hash) || self.provisional.contains(&hash) {
            return Vec::new();
        }
        let cached = |name| CachedPage { name, id: self.named[&name] };
        PageName::of_snapshot(&self.paging, hash).map(cached).collect()
    }

    /// Removes all of a snapshot's pages from the cache. A page that a sequence holds becomes free once it is
    /// released.
    pub(super) fn evict_snapshot(&mut self, hash: PageHash) {
        self.offer_evicted_snapshot(hash);
        self.provisional.remove(&hash);
        for name in PageName::of_snapshot(&self.paging, hash) {
            self.remove_from_cache(name);
        }
    }
}
