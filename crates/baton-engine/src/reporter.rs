//! Decides which of the pages in a tier are reported to routers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use baton_core::{PageHash, Paging};

use crate::PageName;

/// Follows the pages that enter and leave one tier, and gives the names by which routers know them.
///
/// A snapshot is of use only when it is whole, so it is reported as one page, for as long as the tier has all of it.
pub struct PageReporter {
    paging: Paging,
    /// How many pages the tier has of each snapshot.
    snapshot_pages: HashMap<PageHash, usize>,
}

impl PageReporter {
    /// Makes the reporter of an empty tier.
    pub fn new(paging: &Paging) -> Self {
        Self { paging: paging.clone(), snapshot_pages: HashMap::new() }
    }

    /// Counts a page that the tier did not have. Returns what to report as stored, if anything.
    pub fn insert(&mut self, name: PageName) -> Option<u64> {
        if name.is_of_snapshot(&self.paging) {
            *self.snapshot_pages.entry(name.hash).or_default() += 1;
        }
        self.short_name(name)
    }

    /// Forgets a page that the tier had. Returns what to report as evicted, if anything.
    pub fn remove(&mut self, name: PageName) -> Option<u64> {
        let reported = self.short_name(name);
        if name.is_of_snapshot(&self.paging)
            && let Entry::Occupied(mut pages) = self.snapshot_pages.entry(name.hash)
        {
            *pages.get_mut() -= 1;
            if *pages.get() == 0 {
                pages.remove();
            }
        }
        reported
    }

    /// Whether the tier has every page of this snapshot.
    pub fn has_snapshot(&self, hash: PageHash) -> bool {
        self.snapshot_pages.get(&hash) == Some(&self.paging.state_pages())
    }

    /// The short hash under which a page in the tier is reported, if it is. A snapshot is reported under its first
    /// page.
    pub fn reported_as(&self, name: PageName) -> Option<u64> {
        self.short_name(name).filter(|_| name.group < self.paging.groups().len())
    }

    fn short_name(&self, name: PageName) -> Option<u64> {
        if name.is_of_snapshot(&self.paging) && !self.has_snapshot(name.hash) {
            return None;
        }
        let group = self.paging.groups().get(name.group).or(self.paging.groups().last())?;
        Some(name.hash.short() ^ group.report_mask?)
    }
}

#[cfg(test)]
mod tests {
    use baton_core::CacheKind;

    use super::*;

    #[test]
    fn a_snapshot_is_reported_from_its_last_arrival_to_its_first_loss() {
        let paging = Paging::new(4, &[CacheKind::Full, CacheKind::State { pages: 3 }]);
        let mut reporter = PageReporter::new(&paging);
        let hash = PageHash([7; 16]);
        let snapshot = paging.groups()[1].report_mask.map(|mask| hash.short() ^ mask);
        let name = |group| PageName { hash, group };
        let page = Some(hash.short());
        assert_eq!([1, 3, 0, 2].map(|group| reporter.insert(name(group))), [None, None, page, snapshot]);
        assert_eq!([0, 1, 2, 3].map(|group| reporter.reported_as(name(group))), [page, snapshot, None, None]);
        assert_eq!([3, 1, 0, 2].map(|group| reporter.remove(name(group))), [snapshot, None, page, None]);
        assert!(reporter.snapshot_pages.is_empty());
    }
}
