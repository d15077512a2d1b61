//! Which pages a fetch asks a peer about, and which it then copies.

use std::collections::HashSet;

use baton_core::{PageHash, Paging};
use baton_engine::{PageChain, PageName};

/// The pages of some sequences. Each chain has the hashes of one sequence's pages, from its first.
#[derive(Clone, Copy)]
pub(crate) struct WantedPages<'a> {
    pub(crate) paging: &'a Paging,
    pub(crate) chains: &'a [Vec<PageHash>],
}

impl<'a> WantedPages<'a> {
    fn chains(self) -> impl Iterator<Item = PageChain<'a>> {
        self.chains.iter().map(move |hashes| PageChain::new(self.paging, hashes))
    }

    /// The chains' KV pages and snapshot pages for which `is_held` is true.
    pub(crate) fn held(self, is_held: impl Fn(PageName) -> bool) -> HashSet<PageName> {
        let mut held = HashSet::new();
        for chain in self.chains() {
            held.extend(chain.kv_names().filter(|&name| is_held(name)));
            for first in chain.snapshots_after(0).filter(|&first| is_held(first)) {
                held.extend(PageName::of_snapshot(self.paging, first.hash).filter(|&name| is_held(name)));
            }
        }
        held
    }

    /// What to ask the peer about. The first page of a snapshot stands for all of it.
    pub(super) fn to_ask_about(self, is_local: impl Fn(PageName) -> bool) -> Vec<PageName> {
        // If a recurrent model lacks only its last page, nothing is fetched: computing that page is quicker than
        // copying the snapshot after it.
        let computed_pages = usize::from(self.paging.has_state());
        let mut names = Vec::new();
        for (chain, hashes) in self.chains().zip(self.chains) {
            let hit = chain.hit(&is_local);
            if hit + computed_pages < hashes.len() {
                names.extend(chain.kv_names().filter(|&name| !is_local(name)));
                names.extend(chain.snapshots_after(hit));
            }
        }
        distinct(names)
    }

    /// Whether the peer holds a page, given which pages of [`Self::to_ask_about`] it `confirmed`.
    pub(super) fn is_on_peer(self, name: PageName, confirmed: &HashSet<PageName>) -> bool {
        let group = name.group.min(self.paging.snapshot_groups().start);
        confirmed.contains(&PageName { group, ..name })
    }

    /// The pages that each sequence needs in order to start after its longest prefix of held pages.
    pub(super) fn to_start(self, is_held: impl Fn(PageName) -> bool) -> Vec<PageName> {
        distinct(self.chains().flat_map(|chain| chain.prefix(chain.hit(&is_held)).names_to_start()))
    }

    /// [`Self::to_start`], and the KV beyond the last snapshot. A sequence that is still running on the peer will have
    /// a later snapshot when it moves, and then only that and its newest pages are left to copy.
    pub(super) fn to_prefetch(self, is_held: impl Fn(PageName) -> bool) -> Vec<PageName> {
        let all_kv = self.chains().flat_map(|chain| chain.prefix(chain.kv_hit(&is_held)).seen_kv_names());
        distinct(self.to_start(&is_held).into_iter().chain(all_kv))
    }
}

fn distinct(names: impl IntoIterator<Item = PageName>) -> Vec<PageName> {
    let mut seen = HashSet::new();
    names.into_iter().filter(|&name| seen.insert(name)).collect()
}

#[cfg(test)]
mod tests {
    use baton_core::CacheKind;

    use super::*;

    /// A worker with KV of the first `kv_pages` pages, and a snapshot after each count of pages in `snapshots`.
    fn holder(kv_pages: u8, snapshots: &[u8]) -> impl Fn(PageName) -> bool {
        move |name| {
            if name.group == 0 { name.hash.0[0] <= kv_pages } else { snapshots.contains(&name.hash.0[0]) }
        }
    }

    /// Each as its page count and its group.
    fn spelled(names: Vec<PageName>) -> Vec<(u8, usize)> {
        names.into_iter().map(|name| (name.hash.0[0], name.group)).collect()
    }

    #[test]
    fn a_fetch_copies_one_snapshot_and_a_prefetch_also_the_pages_beyond_it() {
        let paging = Paging::new(16, &[CacheKind::Full, CacheKind::State { pages: 2 }]);
        let chains = [(1..=5).map(|page| PageHash([page; 16])).collect()];
        let wanted = WantedPages { paging: &paging, chains: &chains };
        let (local, peer) = (holder(2, &[1]), holder(5, &[1, 2, 3]));

        let questions = wanted.to_ask_about(&local);
        assert_eq!(spelled(questions.clone()), [(3, 0), (4, 0), (5, 0), (2, 1), (3, 1), (4, 1), (5, 1)]);
        let confirmed = questions.into_iter().filter(|&name| peer(name)).collect();
        let is_held = |name| local(name) || wanted.is_on_peer(name, &confirmed);
        let to_start = [(1, 0), (2, 0), (3, 0), (3, 1), (3, 2)];
        assert_eq!(spelled(wanted.to_start(is_held)), to_start);
        assert_eq!(spelled(wanted.to_prefetch(is_held)), [&to_start[..], &[(4, 0), (5, 0)]].concat());

        assert_eq!(wanted.held(&local).len(), 2 + 2);
        assert!(wanted.to_ask_about(holder(4, &[4])).is_empty(), "the last page is not worth a snapshot");
    }
}
