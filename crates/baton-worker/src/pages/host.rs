//! The tier in host memory, which holds pages that the pool has evicted.

use std::sync::{Mutex, MutexGuard};

use baton_core::{Paging, Tier};
use baton_engine::PageName;
use futures::stream::{self, BoxStream, StreamExt};

use super::index::LruIndex;
use super::{Page, PageStore, PendingPage, lock};

pub(super) struct HostTier {
    /// How many pages the tier holds at most. It is at least 1.
    pub(super) capacity: usize,
    index: Mutex<LruIndex<PendingPage>>,
}

impl HostTier {
    pub(super) fn new(capacity: usize, paging: &Paging) -> Self {
        Self { capacity, index: Mutex::new(LruIndex::new(Tier::Host, paging)) }
    }

    pub(super) fn index(&self) -> MutexGuard<'_, LruIndex<PendingPage>> {
        lock(&self.index)
    }

    /// Also marks the page as recently used. Otherwise the pages that a load evicts from the pool could push the pages
    /// that it is loading out of this tier.
    pub(super) fn holds(&self, name: PageName) -> bool {
        self.index().get(name).is_some()
    }

    /// Makes these pages the first to be evicted, starting with the last one named.
    pub(super) fn demote(&self, names: impl IntoIterator<Item = PageName>) {
        let mut index = self.index();
        for name in names {
            index.demote(name);
        }
    }

    pub(super) fn clear(&self) {
        let mut index = self.index();
        while !index.evict().is_empty() {}
    }

    /// Evicts a page if the tier is full. Call it before allocating the new page's buffer, which can then reuse the
    /// memory.
    pub(super) fn make_room(&self) {
        let mut index = self.index();
        if index.len() >= self.capacity {
            index.evict();
        }
    }
}

impl PageStore for HostTier {
    fn read(&self, names: Vec<PageName>) -> BoxStream<'_, Page> {
        let read_one = move |name| {
            let pending = self.index().get(name).cloned();
            async move { Some(Page { name, bytes: pending?.await.ok()? }) }
        };
        stream::iter(names).filter_map(read_one).boxed()
    }
}
