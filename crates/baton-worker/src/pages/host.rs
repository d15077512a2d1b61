//! The tier in host memory, which holds pages that the pool has evicted.

use std::sync::{Mutex, MutexGuard};

use baton_core::{Paging, Tier};
use baton_engine::PageName;
use futures::stream::{self, BoxStream, StreamExt};

use super::index::Index;
use super::{Page, PageStore, PendingPage, lock};

pub(super) struct HostTier {
    /// In pages; at least 1.
    pub(super) capacity: usize,
    index: Mutex<Index<PendingPage>>,
}

impl HostTier {
    pub(super) fn new(capacity: usize, paging: &Paging) -> Self {
        Self { capacity, index: Mutex::new(Index::new(Tier::Host, paging)) }
    }

    pub(super) fn index(&self) -> MutexGuard<'_, Index<PendingPage>> {
        lock(&self.index)
    }

    /// Asking counts as a use. Otherwise the pages that a load evicts from the pool could push out those that it loads.
    pub(super) fn holds(&self, name: PageName) -> bool {
        self.index().get(name).is_some()
    }

    /// Makes those of these pages that it holds the first to be evicted, from the last one back.
    pub(super) fn demote(&self, names: impl IntoIterator<Item = PageName>) {
        let mut index = self.index();
        names.into_iter().for_each(|name| index.demote(name));
    }

    pub(super) fn clear(&self) {
        let mut index = self.index();
        while !index.evict().is_empty() {}
    }

    /// Comes before an insertion, and before its buffer is allocated, which may then be the evicted page's.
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
