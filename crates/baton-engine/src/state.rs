//! One recurrent state in the pool.

use baton_core::{PageHash, PageId, Paging};

use crate::page_pool::{PagePool, PageRef};
use crate::{PageName, Step};

/// A reference to each page of a state, in order.
#[derive(Debug)]
pub(crate) struct RecurrentState(Vec<PageRef>);

impl RecurrentState {
    /// Allocates a state to write to, unless that would leave fewer than `spare` pages available.
    pub(crate) fn allocate(paging: &Paging, pool: &mut PagePool, spare: usize) -> Option<Self> {
        if pool.available() < paging.state_pages() + spare {
            return None;
        }
        paging.snapshot_groups().map(|_| pool.allocate()).collect::<Option<_>>().map(Self)
    }

    /// Takes another reference to each of its pages.
    pub(crate) fn share(&self, pool: &mut PagePool) -> Self {
        Self(self.0.iter().map(|page| pool.hold_again(page)).collect())
    }

    pub(crate) fn held(&self) -> impl Iterator<Item = &PageRef> {
        self.0.iter()
    }

    /// The page of this state that corresponds to the snapshot page `name`.
    pub(crate) fn page(&self, name: PageName, paging: &Paging) -> PageId {
        self.0[name.group - paging.snapshot_groups().start].id()
    }

    /// Appends the state's pages to the step, and returns the index by which rows refer to it.
    pub(crate) fn add_to(&self, step: &mut Step) -> u32 {
        let start = step.state_pages.len() as u32;
        step.state_pages.extend(self.0.iter().map(PageRef::id));
        start
    }

    /// Publishes the state as the snapshot with this hash. All its references go to `surplus`, for the caller to
    /// release.
    pub(crate) fn publish(
        mut self,
        hash: PageHash,
        paging: &Paging,
        pool: &mut PagePool,
        surplus: &mut Vec<PageRef>,
    ) {
        for name in PageName::of_snapshot(paging, hash) {
            surplus.extend(self.publish_one(name, paging, pool));
        }
        surplus.extend(self);
    }

    /// Publishes one page. See [`PagePool::publish`] for the result.
    pub(crate) fn publish_one(
        &mut self,
        name: PageName,
        paging: &Paging,
        pool: &mut PagePool,
    ) -> Option<PageRef> {
        pool.publish(&mut self.0[name.group - paging.snapshot_groups().start], name)
    }
}

impl IntoIterator for RecurrentState {
    type Item = PageRef;
    type IntoIter = std::vec::IntoIter<PageRef>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// The pages that the pool has of a snapshot. They are held, so that no allocation evicts them.
pub(crate) struct PartialSnapshot(Vec<(PageName, Option<PageRef>)>);

impl PartialSnapshot {
    pub(crate) fn share(hash: PageHash, paging: &Paging, pool: &mut PagePool) -> Self {
        Self(PageName::of_snapshot(paging, hash).map(|name| (name, pool.share(name))).collect())
    }

    pub(crate) fn missing(&self) -> impl Iterator<Item = PageName> {
        self.0.iter().filter(|(_, page)| page.is_none()).map(|&(name, _)| name)
    }

    /// Allocates pages for the missing parts. The pool must have enough available.
    pub(crate) fn complete(self, pool: &mut PagePool) -> RecurrentState {
        let page = |(_, shared): (_, Option<PageRef>)| {
            shared.or_else(|| pool.allocate()).expect("admission has counted these pages")
        };
        RecurrentState(self.0.into_iter().map(page).collect())
    }
}
