//! The pages of one tier in the order of their eviction, and what routers have yet to hear of them.

use std::collections::HashSet;

use baton_core::{PageEvent, PageHash, Paging, Tier};
use baton_engine::{PageName, PageReporter};
use lru::LruCache;

pub(super) struct LruIndex<V> {
    tier: Tier,
    paging: Paging,
    entries: LruCache<PageName, V>,
    reporter: PageReporter,
    events: Vec<PageEvent>,
}

impl<V> LruIndex<V> {
    pub(super) fn new(tier: Tier, paging: &Paging) -> Self {
        let entries = LruCache::unbounded();
        let reporter = PageReporter::new(paging);
        Self { tier, paging: paging.clone(), entries, reporter, events: Vec::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn is_of_snapshot(&self, name: PageName) -> bool {
        name.is_of_snapshot(&self.paging)
    }

    /// Whether the tier has every page of this snapshot.
    pub(super) fn has_snapshot(&self, hash: PageHash) -> bool {
        self.reporter.has_snapshot(hash)
    }

    /// Also makes the page the last to be evicted.
    pub(super) fn get(&mut self, name: PageName) -> Option<&V> {
        self.entries.get(&name)
    }

    /// Gets a page's entry without changing the order of eviction.
    pub(super) fn peek_mut(&mut self, name: PageName) -> Option<&mut V> {
        self.entries.peek_mut(&name)
    }

    /// Makes the page the first to be evicted.
    pub(super) fn demote(&mut self, name: PageName) {
        self.entries.demote(&name);
    }

    /// Returns the entry that the new one replaces, if any.
    pub(super) fn insert(&mut self, name: PageName, value: V) -> Option<V> {
        let replaced = self.entries.put(name, value);
        if replaced.is_none() {
            self.events.extend(self.reporter.insert(name).map(|page| PageEvent::Stored(self.tier, page)));
        }
        replaced
    }

    pub(super) fn remove(&mut self, name: PageName) -> Option<V> {
        let value = self.entries.pop(&name)?;
        self.events.extend(self.reporter.remove(name).map(|page| PageEvent::Evicted(self.tier, page)));
        Some(value)
    }

    /// Removes the oldest page, and with it the rest of its snapshot, which would be of no use.
    pub(super) fn evict(&mut self) -> Vec<V> {
        let names = match self.entries.peek_lru() {
            Some((&oldest, _)) if self.is_of_snapshot(oldest) => {
                PageName::of_snapshot(&self.paging, oldest.hash).collect()
            }
            Some((&oldest, _)) => vec![oldest],
            None => Vec::new(),
        };
        names.into_iter().filter_map(|name| self.remove(name)).collect()
    }

    pub(super) fn take_events(&mut self) -> Vec<PageEvent> {
        std::mem::take(&mut self.events)
    }

    /// The pages as of the last [`Self::take_events`], so that a new router can apply the next events to them.
    pub(super) fn reported(&self) -> Vec<u64> {
        let mut pages: HashSet<u64> =
            self.entries.iter().filter_map(|(&name, _)| self.reporter.reported_as(name)).collect();
        for event in self.events.iter().rev() {
            match *event {
                PageEvent::Stored(_, page) => pages.remove(&page),
                PageEvent::Evicted(_, page) => pages.insert(page),
            };
        }
        pages.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use baton_core::CacheKind;

    use super::*;

    #[test]
    fn a_listing_and_the_events_after_it_give_what_the_tier_holds() {
        let name = |byte| PageName { hash: PageHash([byte; 16]), group: 0 };
        let mut index = LruIndex::new(Tier::Host, &Paging::new(16, &[]));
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

    #[test]
    fn a_snapshot_is_reported_only_while_it_is_whole_and_is_evicted_whole() {
        let paging = Paging::new(16, &[CacheKind::Full, CacheKind::State { pages: 3 }]);
        let mut index = LruIndex::new(Tier::Host, &paging);
        let hash = PageHash([1; 16]);
        let name = |group| PageName { hash, group };
        let snapshot = hash.short() ^ paging.groups()[1].report_mask.unwrap();
        for group in [2, 1] {
            index.insert(name(group), group);
        }
        assert!(index.take_events().is_empty() && index.reported().is_empty());
        index.insert(name(3), 3);
        assert_eq!(index.take_events(), [PageEvent::Stored(Tier::Host, snapshot)]);
        assert_eq!(index.reported(), [snapshot]);
        assert_eq!(index.evict(), [1, 2, 3]);
        assert_eq!(index.take_events(), [PageEvent::Evicted(Tier::Host, snapshot)]);
    }
}
