//! The KV page pool and its prefix cache.

mod snapshots;

use std::collections::{HashMap, HashSet};
use std::mem::ManuallyDrop;

use baton_core::{PageEvent, PageHash, PageId, Paging, Tier};

use crate::{CachedPage, PageName, PageReporter};

/// One reference to a page. It cannot be copied, so it cannot be released twice.
///
/// It must be given to [`PagePool::release`]. Dropping it cannot release the page, since a queued step may still use
/// it, so debug builds panic on a drop.
#[derive(Debug)]
#[must_use = "a page that is not released is lost to the pool"]
pub(crate) struct PageRef(PageId);

impl PageRef {
    pub(crate) fn id(&self) -> PageId {
        self.0
    }
}

impl Drop for PageRef {
    fn drop(&mut self) {
        debug_assert!(std::thread::panicking(), "page {} was dropped without being released", self.0);
    }
}

#[derive(Default)]
struct Page {
    holders: u32,
    /// Set from when the page is published until it is evicted.
    name: Option<PageName>,
    /// The page's neighbours in the list of evictable pages, which holds every page with a name and no holder.
    older: Option<PageId>,
    newer: Option<PageId>,
    /// Whether the lower tiers have been told that its eviction is near. Cleared when it gains a holder.
    is_offered: bool,
}

/// The pages that the lower tiers have not yet been told about.
pub(crate) struct Offloads {
    pub(crate) stored: Vec<CachedPage>,
    pub(crate) evicting: Vec<CachedPage>,
    /// How many allocations ahead of its eviction a page is offered.
    ahead: usize,
}

/// The pages on the device. A page is *used* while a sequence holds it, *cached* while it has a name but no holder,
/// and otherwise *free*.
pub(crate) struct PagePool {
    capacity: usize,
    paging: Paging,
    /// Grows as pages are first used, so that a device touches no more memory than it needs.
    pages: Vec<Page>,
    /// Pages with no holder and no name.
    free: Vec<PageId>,
    named: HashMap<PageName, PageId>,
    reporter: PageReporter,
    /// The hashes of the provisional snapshots. See the `snapshots` module.
    provisional: HashSet<PageHash>,
    /// The two ends of the list of evictable pages.
    oldest: Option<PageId>,
    newest: Option<PageId>,
    used: usize,
    /// The changes to the cache. The engine takes them after each step.
    pub(crate) events: Vec<PageEvent>,
    /// Set if there are lower tiers.
    offloads: Option<Offloads>,
}

impl PagePool {
    pub(crate) fn new(capacity: usize, paging: &Paging) -> Self {
        Self {
            capacity,
            paging: paging.clone(),
            pages: Vec::new(),
            free: Vec::new(),
            named: HashMap::new(),
            reporter: PageReporter::new(paging),
            provisional: HashSet::new(),
            oldest: None,
            newest: None,
            used: 0,
            events: Vec::new(),
            offloads: None,
        }
    }

    pub(crate) fn track_offloads(&mut self, ahead: usize) {
        self.offloads = Some(Offloads { stored: Vec::new(), evicting: Vec::new(), ahead });
    }

    pub(crate) fn offloads(&mut self) -> Option<&mut Offloads> {
        self.offloads.as_mut()
    }

    /// Offers the lower tiers the cached pages that the next allocations would evict.
    pub(crate) fn offer_coldest(&mut self) {
        let free_pages = self.available() - self.cached();
        let ahead = self.offloads.as_ref().map_or(0, |offloads| offloads.ahead);
        let mut next = self.oldest;
        for _ in free_pages..ahead {
            let Some(id) = next else { return };
            let page = &mut self.pages[id.index()];
            next = page.newer;
            let was_offered = std::mem::replace(&mut page.is_offered, true);
            match page.name.filter(|_| !was_offered) {
                Some(name) if name.is_of_snapshot(&self.paging) => self.offer_evicted_snapshot(name.hash),
                Some(name) => self.offer_evicted(CachedPage { name, id }),
                None => {}
            }
        }
    }

    fn offer_evicted(&mut self, page: CachedPage) {
        if let Some(offloads) = &mut self.offloads {
            offloads.evicting.push(page);
        }
    }

    /// Pages that have a holder.
    pub(crate) fn used(&self) -> usize {
        self.used
    }

    /// Pages that have a name and no holder.
    pub(crate) fn cached(&self) -> usize {
        self.pages.len() - self.used - self.free.len()
    }

    /// How many times `allocate` would succeed.
    pub(crate) fn available(&self) -> usize {
        self.capacity - self.used
    }

    /// The cached pages that are reported to routers, by the short hashes that routers use.
    pub(crate) fn reported(&self) -> impl Iterator<Item = u64> {
        self.named.keys().filter_map(|&name| self.reporter.reported_as(name))
    }

    pub(crate) fn has(&self, name: PageName) -> bool {
        self.named.contains_key(&name)
    }

    /// The number of references to the page of this name, if the pool has it.
    pub(crate) fn holders_of(&self, name: PageName) -> Option<u32> {
        self.named.get(&name).map(|id| self.pages[id.index()].holders)
    }

    pub(crate) fn place_of(&self, name: PageName) -> Option<PageId> {
        self.named.get(&name).copied()
    }

    pub(crate) fn is_shared(&self, held: &PageRef) -> bool {
        self.pages[held.0.index()].holders > 1
    }

    /// How many pages releasing all these references would make available.
    pub(crate) fn freed_by<'a>(&self, references: impl Iterator<Item = &'a PageRef>) -> usize {
        let mut counts = HashMap::<PageId, u32>::new();
        let is_last = |held: &&PageRef| {
            let id = held.0;
            let holders = self.pages[id.index()].holders;
            if holders == 1 {
                return true;
            }
            let count = counts.entry(id).or_default();
            *count += 1;
            *count == holders
        };
        references.filter(is_last).count()
    }

    /// Allocates a page to write to. It evicts a cached page only if no page is free.
    pub(crate) fn allocate(&mut self) -> Option<PageRef> {
        let id = match self.free.pop() {
            Some(id) => id,
            None if self.pages.len() < self.capacity => {
                self.pages.push(Page::default());
                PageId(self.pages.len() as u32 - 1)
            }
            None => self.evict()?,
        };
        Some(self.hold(id))
    }

    /// Takes a reference to the cached page of this name, to read from.
    pub(crate) fn share(&mut self, name: PageName) -> Option<PageRef> {
        let id = *self.named.get(&name)?;
        if self.pages[id.index()].holders == 0 {
            self.unlink(id);
        }
        Some(self.hold(id))
    }

    /// One more reference to a page that is held.
    pub(crate) fn hold_again(&mut self, held: &PageRef) -> PageRef {
        self.hold(held.0)
    }

    /// Makes the page of this name the last to be evicted, if there is one.
    pub(crate) fn touch(&mut self, name: PageName) {
        if let Some(page) = self.share(name) {
            self.release(page);
        }
    }

    /// Adds a whole, computed page to the prefix cache.
    ///
    /// If the cache already has a page of that name, `held` is pointed at the cached page instead, and the reference
    /// to the duplicate is returned for the caller to release.
    pub(crate) fn publish(&mut self, held: &mut PageRef, name: PageName) -> Option<PageRef> {
        if let Some(original) = self.share(name) {
            return Some(std::mem::replace(held, original));
        }
        self.pages[held.0.index()].name = Some(name);
        self.named.insert(name, held.0);
        self.events.extend(self.reporter.insert(name).map(|page| PageEvent::Stored(Tier::Device, page)));
        if name.is_of_snapshot(&self.paging) {
            self.offer_stored_snapshot(name.hash);
        } else if let Some(offloads) = &mut self.offloads {
            offloads.stored.push(CachedPage { name, id: held.0 });
        }
        None
    }

    /// Gives up a reference. Cached pages are evicted in the order of their last release.
    pub(crate) fn release(&mut self, held: PageRef) {
        let id = ManuallyDrop::new(held).0;
        let page = &mut self.pages[id.index()];
        page.holders -= 1;
        if page.holders > 0 {
            return;
        }
        self.used -= 1;
        if page.name.is_none() {
            return self.free.push(id);
        }
        page.older = self.newest;
        match self.newest.replace(id) {
            Some(older) => self.pages[older.index()].newer = Some(id),
            None => self.oldest = Some(id),
        }
    }

    fn hold(&mut self, id: PageId) -> PageRef {
        let page = &mut self.pages[id.index()];
        self.used += usize::from(page.holders == 0);
        page.holders += 1;
        page.is_offered = false;
        PageRef(id)
    }

    fn evict(&mut self) -> Option<PageId> {
        let id = self.oldest?;
        let name = self.pages[id.index()].name?;
        if name.is_of_snapshot(&self.paging) {
            self.evict_snapshot(name.hash);
        } else {
            self.offer_evicted(CachedPage { name, id });
            self.remove_from_cache(name);
        }
        self.free.pop()
    }

    /// Takes the page of this name out of the cache, if there is one.
    fn remove_from_cache(&mut self, name: PageName) {
        let Some(id) = self.named.remove(&name) else { return };
        self.events.extend(self.reporter.remove(name).map(|page| PageEvent::Evicted(Tier::Device, page)));
        let page = &mut self.pages[id.index()];
        page.name = None;
        if page.holders == 0 {
            self.unlink(id);
            self.free.push(id);
        }
    }

    /// Takes a page out of the list of evictable pages.
    fn unlink(&mut self, id: PageId) {
        let page = &mut self.pages[id.index()];
        let older = page.older.take();
        let newer = page.newer.take();
        match older {
            Some(older) => self.pages[older.index()].newer = newer,
            None => self.oldest = newer,
        }
        match newer {
            Some(newer) => self.pages[newer.index()].older = older,
            None => self.newest = older,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use baton_core::CacheKind;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::tests::seeded(256))]

        #[test]
        fn no_page_is_lost_or_doubly_held_and_the_oldest_is_evicted(
            moves in prop::collection::vec((0..4u8, any::<prop::sample::Index>(), 0..12u8), 0..200),
        ) {
            let mut pool = PagePool::new(8, &Paging::new(4, &[CacheKind::Full; 2]));
            let mut held: Vec<PageRef> = Vec::new();
            let mut names: HashMap<PageId, PageName> = HashMap::new();
            let mut eviction_order: VecDeque<PageId> = VecDeque::new();
            for (action, pick, name) in moves {
                let name = PageName { hash: PageHash([name / 2; 16]), group: usize::from(name % 2) };
                let mut released = None;
                match action {
                    0 => {
                        let available = pool.available();
                        let must_evict = pool.available() == eviction_order.len();
                        let page = pool.allocate();
                        prop_assert_eq!(page.is_some(), available > 0);
                        if let Some(page) = page {
                            prop_assert!(held.iter().all(|other| other.id() != page.id()));
                            prop_assert_eq!(names.remove(&page.id()).is_some(), must_evict);
                            if must_evict {
                                prop_assert_eq!(eviction_order.pop_front(), Some(page.id()));
                            }
                            held.push(page);
                        }
                    }
                    1 => {
                        let page = pool.share(name);
                        prop_assert_eq!(page.is_some(), names.values().any(|known| *known == name));
                        prop_assert!(page.iter().all(|page| names[&page.id()] == name));
                        held.extend(page);
                    }
                    _ if held.is_empty() => {}
                    2 => released = Some(held.swap_remove(pick.index(held.len()))),
                    _ => {
                        let page = pick.get_mut(&mut held);
                        let is_unnamed = !names.contains_key(&page.id());
                        if is_unnamed {
                            released = pool.publish(page, name);
                            names.insert(page.id(), name);
                        }
                    }
                }
                if let Some(page) = released {
                    eviction_order.extend(names.contains_key(&page.id()).then_some(page.id()));
                    pool.release(page);
                }
                eviction_order.retain(|id| held.iter().all(|page| page.id() != *id));
                let distinct: std::collections::HashSet<_> = held.iter().map(PageRef::id).collect();
                prop_assert_eq!((pool.used(), pool.cached()), (distinct.len(), eviction_order.len()));
            }
            held.into_iter().for_each(|page| pool.release(page));
        }
    }

    #[test]
    #[cfg(debug_assertions)]
    #[should_panic = "without being released"]
    fn a_page_that_is_dropped_is_caught() {
        drop(PagePool::new(1, &Paging::new(4, &[CacheKind::Full])).allocate());
    }
}
