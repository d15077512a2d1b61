//! One recurrent state in the pool.

use baton_core::{PageHash, PageId, Paging};

use crate::pool::{Held, Pool};
use crate::{PageName, Step};

/// A reference to each page of a state, in order.
#[derive(Debug)]
pub(crate) struct State(Vec<Held>);

impl State {
    /// A state to write to, unless that would leave fewer than `spare` pages available.
    pub(crate) fn allocate(paging: &Paging, pool: &mut Pool, spare: usize) -> Option<Self> {
        if pool.available() < paging.state_pages() + spare {
            return None;
        }
        paging.snapshot_groups().map(|_| pool.allocate()).collect::<Option<_>>().map(Self)
    }

    /// Further references to the same pages.
    pub(crate) fn share(&self, pool: &mut Pool) -> Self {
        Self(self.0.iter().map(|page| pool.hold_again(page)).collect())
    }

    pub(crate) fn held(&self) -> impl Iterator<Item = &Held> {
        self.0.iter()
    }

    /// Where the page lies that would have this name in a snapshot.
    pub(crate) fn page(&self, name: PageName, paging: &Paging) -> PageId {
        self.0[name.group - paging.snapshot_groups().start].id()
    }

    /// Appends its pages to the step, and returns the number by which rows name it there.
    pub(crate) fn add_to(&self, step: &mut Step) -> u32 {
        let start = step.state_pages.len() as u32;
        step.state_pages.extend(self.0.iter().map(Held::id));
        start
    }

    /// Offers it to the cache as the snapshot with this hash, and gives all its references up to `surplus`.
    pub(crate) fn publish(
        mut self,
        hash: PageHash,
        paging: &Paging,
        pool: &mut Pool,
        surplus: &mut Vec<Held>,
    ) {
        for name in PageName::of_snapshot(paging, hash) {
            surplus.extend(self.publish_one(name, paging, pool));
        }
        surplus.extend(self);
    }

    /// Offers one page to the cache. It returns the page if the cache already has one of that name.
    pub(crate) fn publish_one(&mut self, name: PageName, paging: &Paging, pool: &mut Pool) -> Option<Held> {
        pool.publish(&mut self.0[name.group - paging.snapshot_groups().start], name)
    }
}

impl IntoIterator for State {
    type Item = Held;
    type IntoIter = std::vec::IntoIter<Held>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// The pages that the pool has of a snapshot. They are held, so that no allocation evicts them.
pub(crate) struct PartialSnapshot(Vec<(PageName, Option<Held>)>);

impl PartialSnapshot {
    pub(crate) fn share(hash: PageHash, paging: &Paging, pool: &mut Pool) -> Self {
        Self(PageName::of_snapshot(paging, hash).map(|name| (name, pool.share(name))).collect())
    }

    pub(crate) fn missing(&self) -> impl Iterator<Item = PageName> {
        self.0.iter().filter(|(_, page)| page.is_none()).map(|&(name, _)| name)
    }

    /// Allocates blank pages for the missing ones. The pool must have that many.
    pub(crate) fn complete(self, pool: &mut Pool) -> State {
        let page = |(_, shared): (_, Option<Held>)| {
            shared.or_else(|| pool.allocate()).expect("admission has counted these pages")
        };
        State(self.0.into_iter().map(page).collect())
    }
}
