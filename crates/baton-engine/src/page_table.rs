//! One sequence's page tables, one for each group of KV, and the parts of them that windows leave behind.
//!
//! Groups of one kind release their pages together, in the groups' order. The first such group's pages are thus evicted
//! no later than those of the others, so routers need to be told only of that group.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use baton_core::{GroupPaging, PageHash, PageId, Paging};

use crate::page_pool::{PagePool, PageRef};
use crate::{PageChain, PageName, Step, Transfer};

/// The length in pages of the cache hit that the pool gives a prompt with these page hashes.
pub(crate) fn longest_hit(hashes: &[PageHash], paging: &Paging, pool: &PagePool) -> usize {
    PageChain::new(paging, hashes).hit(|name| pool.has(name))
}

/// The pages of one sequence in one group. With a sliding window, the entries between the sinks and the window are a
/// *gap* that holds no pages.
#[derive(Debug)]
pub(crate) struct PageTable {
    paging: GroupPaging,
    held: VecDeque<PageRef>,
    gap: Range<usize>,
}

impl PageTable {
    pub(crate) fn held(&self) -> impl Iterator<Item = &PageRef> {
        self.held.iter()
    }

    /// The number of entries, the gap included.
    fn len(&self) -> usize {
        self.held.len() + self.gap.len()
    }

    /// Where in `held` the entry at `index` is, unless it lies in the gap or past the end.
    fn place(&self, index: usize) -> Option<usize> {
        if self.gap.contains(&index) || index >= self.len() {
            return None;
        }
        Some(if index < self.gap.start { index } else { index - self.gap.len() })
    }

    fn page(&self, index: usize) -> Option<PageId> {
        self.place(index).map(|place| self.held[place].id())
    }

    /// The places in `held` of the pages that no token from `position` on can see.
    fn unseen_places(&self, position: usize) -> Range<usize> {
        let unseen = self.paging.unseen(position);
        unseen.start..unseen.end - self.gap.len()
    }

    /// Moves one page from behind the window into the gap, and returns it. `None` if every page is still visible from
    /// `position`.
    fn trim_one(&mut self, position: usize) -> Option<PageRef> {
        let place = self.unseen_places(position).next()?;
        self.gap = place..place + self.gap.len() + 1;
        self.held.remove(place)
    }

    /// Each page with the index of its entry.
    fn into_entries(self) -> impl Iterator<Item = (usize, PageRef)> {
        let indices = (0..self.gap.start).chain(self.gap.end..);
        indices.zip(self.held)
    }

    /// Appends the first `pages` entries to `out`. Entries in the gap repeat the page after it, and are never read.
    fn write(&self, pages: usize, out: &mut Vec<PageId>) {
        let mut ids = self.held.iter().map(PageRef::id).take(pages - self.gap.len()).peekable();
        out.extend(ids.by_ref().take(self.gap.start));
        if let Some(&filler) = ids.peek() {
            out.extend(std::iter::repeat_n(filler, self.gap.len()));
        }
        out.extend(ids);
    }
}

/// The pages of one sequence in all groups.
#[derive(Debug)]
pub(crate) struct PageTables(Vec<PageTable>);

impl PageTables {
    pub(crate) fn empty(paging: &Paging) -> Self {
        let empty = |&paging| PageTable { paging, held: VecDeque::new(), gap: 0..0 };
        Self(paging.kv_groups().iter().map(empty).collect())
    }

    /// Shares the pages of a hit that [`longest_hit`] has just found.
    pub(crate) fn from_hit(hashes: &[PageHash], paging: &Paging, pool: &mut PagePool) -> Self {
        let (tables, missing) = Self::from_partial_hit(hashes, paging, pool);
        assert!(missing.is_empty(), "a hit is cached");
        tables
    }

    /// Makes the tables for a hit that may reach into the lower tiers. It shares the pages that the pool has, and
    /// allocates the others. It also returns the names of those others, each with its index in the table.
    pub(crate) fn from_partial_hit(
        hashes: &[PageHash],
        paging: &Paging,
        pool: &mut PagePool,
    ) -> (Self, HashMap<PageName, usize>) {
        let mut tables = Self::empty(paging);
        let mut missing = HashMap::new();
        // All are shared before any is allocated, since an allocation could evict one of them.
        let mut shared = Vec::new();
        for (group, table) in tables.0.iter_mut().enumerate() {
            table.gap = table.paging.unseen(hashes.len() * paging.page_tokens());
            for index in table.paging.seen(hashes.len()).into_iter().flatten() {
                let name = PageName { hash: hashes[index], group };
                let page = pool.share(name);
                if page.is_none() {
                    missing.insert(name, index);
                }
                shared.push((group, page));
            }
        }
        for (group, page) in shared {
            let page = page.or_else(|| pool.allocate()).expect("admission has counted these pages");
            tables.0[group].held.push_back(page);
        }
        (tables, missing)
    }

    pub(crate) fn page(&self, group: usize, index: usize) -> Option<PageId> {
        self.0[group].page(index)
    }

    pub(crate) fn groups(&self) -> &[PageTable] {
        &self.0
    }

    /// The number of entries that every group has, gaps included.
    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(PageTable::len).min().unwrap_or(0)
    }

    pub(crate) fn held(&self) -> impl Iterator<Item = &PageRef> {
        self.0.iter().flat_map(PageTable::held)
    }

    pub(crate) fn held_count(&self) -> usize {
        self.0.iter().map(|table| table.held.len()).sum()
    }

    /// Allocates the pages for `length` tokens, or as many as a group with a window holds at once. The pool must have
    /// enough available.
    pub(crate) fn reserve(&mut self, length: usize, paging: &Paging, pool: &mut PagePool) {
        for table in &mut self.0 {
            while table.len() < paging.pages_for(length) && table.held.len() < table.paging.most_pages(length)
            {
                table.held.push_back(pool.allocate().expect("admission has counted these pages"));
            }
        }
    }

    /// How many pages it lacks for `entries` entries in every group.
    pub(crate) fn lacking(&self, entries: usize) -> usize {
        self.0.iter().map(|table| entries.saturating_sub(table.len())).sum()
    }

    /// Allocates until every group has `entries` entries, or until one more would leave fewer than `spare` pages
    /// available. An entry is of use only once every group has it, so it is added to all of them or to none.
    pub(crate) fn grow(&mut self, entries: usize, pool: &mut PagePool, spare: usize) {
        for next in self.len() + 1..=entries {
            if pool.available() < self.lacking(next) + spare {
                return;
            }
            for table in self.0.iter_mut().filter(|table| table.len() < next) {
                table.held.extend(pool.allocate());
            }
        }
    }

    /// Whether every group holds the page at `index`.
    pub(crate) fn holds(&self, index: usize) -> bool {
        self.0.iter().all(|table| table.place(index).is_some())
    }

    /// The copies that give `target` these tables' pages at `index`, if both hold them in every group.
    pub(crate) fn copies_to(&self, target: &Self, index: usize) -> Option<Vec<Transfer>> {
        let copy = |(from, to): (&PageTable, &PageTable)| {
            Some(Transfer::Page { from: from.page(index)?, to: to.page(index)? })
        };
        self.0.iter().zip(&target.0).map(copy).collect()
    }

    /// Publishes every group's page at `index`. Duplicates of pages that the cache already has go to `surplus`.
    pub(crate) fn publish(
        &mut self,
        index: usize,
        hash: PageHash,
        pool: &mut PagePool,
        surplus: &mut Vec<PageRef>,
    ) {
        for group in 0..self.0.len() {
            surplus.extend(self.publish_one(index, PageName { hash, group }, pool));
        }
    }

    /// Publishes one group's page at `index`. See [`PagePool::publish`] for the result.
    pub(crate) fn publish_one(
        &mut self,
        index: usize,
        name: PageName,
        pool: &mut PagePool,
    ) -> Option<PageRef> {
        let table = &mut self.0[name.group];
        let place = table.place(index).expect("a page is published before its window leaves it");
        pool.publish(&mut table.held[place], name)
    }

    /// The pages that [`Self::trim`] would give up.
    pub(crate) fn unseen(&self, position: usize) -> impl Iterator<Item = &PageRef> {
        self.0.iter().flat_map(move |table| table.held.range(table.unseen_places(position)))
    }

    /// Moves the pages that no token from `position` on can see to `surplus`, earliest first.
    pub(crate) fn trim(&mut self, position: usize, surplus: &mut Vec<PageRef>) {
        loop {
            let before = surplus.len();
            surplus.extend(self.0.iter_mut().filter_map(|table| table.trim_one(position)));
            if surplus.len() == before {
                return;
            }
        }
    }

    /// Appends the first `entries` entries of each group to the step's pages, and returns the first group's range.
    pub(crate) fn write(&self, entries: usize, step: &mut Step) -> Range<u32> {
        let start = step.pages.len() as u32;
        for table in &self.0 {
            table.write(entries, &mut step.pages);
        }
        start..start + entries as u32
    }

    /// All pages, deepest first: the order in which they should be evicted.
    pub(crate) fn into_pages(self) -> impl Iterator<Item = PageRef> {
        let mut entries: Vec<_> = self.0.into_iter().flat_map(PageTable::into_entries).collect();
        entries.sort_by_key(|&(index, _)| Reverse(index));
        entries.into_iter().map(|(_, page)| page)
    }
}
