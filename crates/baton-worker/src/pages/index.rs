//! The pages of one tier in the order of their eviction, and what routers have yet to hear of them.

use std::collections::HashSet;

use baton_core::{PageEvent, Paging, Tier};
use baton_engine::PageName;
use lru::LruCache;

pub(super) struct Index<V> {
    tier: Tier,
    paging: Paging,
    entries: LruCache<PageName, V>,
    events: Vec<PageEvent>,
}

impl<V> Index<V> {
    pub(super) fn new(tier: Tier, paging: &Paging) -> Self {
        Self { tier, paging: paging.clone(), entries: LruCache::unbounded(), events: Vec::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Also makes the page the last to be evicted.
    pub(super) fn get(&mut self, name: PageName) -> Option<&V> {
        self.entries.get(&name)
    }

    /// Leaves the order as it is.
    pub(super) fn peek_mut(&mut self, name: PageName) -> Option<&mut V> {
        self.entries.peek_mut(&name)
    }

    /// Makes the page the first to be evicted.
    pub(super) fn demote(&mut self, name: PageName) {
        self.entries.demote(&name);
    }

    /// Returns what the name stood for before.
    pub(super) fn insert(&mut self, name: PageName, value: V) -> Option<V> {
        let replaced = self.entries.put(name, value);
        if replaced.is_none() {
            self.events.extend(self.reported_as(name).map(|page| PageEvent::Stored(self.tier, page)));
        }
        replaced
    }

    pub(super) fn remove(&mut self, name: PageName) -> Option<V> {
        let value = self.entries.pop(&name)?;
        self.events.extend(self.reported_as(name).map(|page| PageEvent::Evicted(self.tier, page)));
        Some(value)
    }

    pub(super) fn evict(&mut self) -> Option<V> {
        let (&oldest, _) = self.entries.peek_lru()?;
        self.remove(oldest)
    }

    pub(super) fn take_events(&mut self) -> Vec<PageEvent> {
        std::mem::take(&mut self.events)
    }

    /// The pages as of the last [`Self::take_events`], so that a new router can apply the next events to them.
    pub(super) fn reported(&self) -> Vec<u64> {
        let mut pages: HashSet<u64> =
            self.entries.iter().filter_map(|(&name, _)| self.reported_as(name)).collect();
        for event in self.events.iter().rev() {
            match *event {
                PageEvent::Stored(_, page) => pages.remove(&page),
                PageEvent::Evicted(_, page) => pages.insert(page),
            };
        }
        pages.into_iter().collect()
    }

    fn reported_as(&self, name: PageName) -> Option<u64> {
        self.paging.groups()[name.group].report_mask.map(|mask| name.hash.short() ^ mask)
    }
}

#[cfg(test)]
mod tests {
    use baton_core::PageHash;

    use super::*;

    #[test]
    fn a_snapshot_and_the_events_after_it_give_what_the_tier_holds() {
        let name = |byte| PageName { hash: PageHash([byte; 16]), group: 0 };
        let mut index = Index::new(Tier::Host, &Paging::new(16, &[]));
        index.insert(name(1), ());
        index.insert(name(2), ());
        index.take_events();
        index.get(name(1));
        index.evict();
        index.insert(name(3), ());
        let mut known: HashSet<u64> = index.reported().into_iter().collect();
        for event in index.take_events() {
            assert!(match event {
                PageEvent::Stored(_, page) => known.insert(page),
                PageEvent::Evicted(_, page) => known.remove(&page),
            });
        }
        assert_eq!(known, [name(1).hash.short(), name(3).hash.short()].into());
    }
}
