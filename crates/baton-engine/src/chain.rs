//! The chain of a sequence's page hashes, and how long a prefix of it a cache can serve.

use baton_core::{PageHash, Paging};

use crate::PageName;

/// The whole pages of a sequence, from its first.
#[derive(Clone, Copy)]
pub struct PageChain<'a> {
    paging: &'a Paging,
    hashes: &'a [PageHash],
}

impl<'a> PageChain<'a> {
    /// Makes the chain of `hashes`, for a model with this `paging`.
    pub fn new(paging: &'a Paging, hashes: &'a [PageHash]) -> Self {
        Self { paging, hashes }
    }

    /// Its first `pages` pages.
    #[must_use]
    pub fn prefix(self, pages: usize) -> Self {
        Self { hashes: &self.hashes[..pages], ..self }
    }

    /// The length in pages of the longest cache hit, given which pages are held. For a recurrent model, a hit must
    /// end at a complete snapshot.
    pub fn hit(self, is_held: impl Fn(PageName) -> bool) -> usize {
        self.hit_by(&is_held, |hash| PageName::of_snapshot(self.paging, hash).all(&is_held))
    }

    /// Like [`Self::hit`], but ignores snapshots: the longest prefix whose keys and values are held.
    pub fn kv_hit(self, is_held: impl Fn(PageName) -> bool) -> usize {
        self.hit_by(is_held, |_| true)
    }

    fn hit_by(self, is_held: impl Fn(PageName) -> bool, has_snapshot: impl Fn(PageHash) -> bool) -> usize {
        self.paging.longest_hit(self.hashes.len(), |group, mut indices| {
            indices.find(|&index| {
                let name = PageName { hash: self.hashes[index], group };
                if name.is_of_snapshot(self.paging) { !has_snapshot(name.hash) } else { !is_held(name) }
            })
        })
    }

    /// Its pages in every KV group, the earliest first.
    pub fn kv_names(self) -> impl Iterator<Item = PageName> + 'a {
        let groups = self.paging.kv_groups().len();
        self.hashes.iter().flat_map(move |&hash| (0..groups).map(move |group| PageName { hash, group }))
    }

    /// Like [`Self::kv_names`], but without the pages that their group's window has left behind at the end of the
    /// chain.
    pub fn seen_kv_names(self) -> impl Iterator<Item = PageName> + 'a {
        let groups = self.paging.kv_groups();
        let position = self.hashes.len() * self.paging.page_tokens();
        let is_seen = move |&(place, name): &(usize, PageName)| {
            !groups[name.group].unseen(position).contains(&(place / groups.len()))
        };
        self.kv_names().enumerate().filter(is_seen).map(|(_, name)| name)
    }

    /// The pages of the snapshot at its end.
    pub fn snapshot_names(self) -> impl Iterator<Item = PageName> + 'a {
        self.hashes.last().into_iter().flat_map(move |&hash| PageName::of_snapshot(self.paging, hash))
    }

    /// Every page that a sequence needs in order to start at the end of the chain.
    pub fn names_to_start(self) -> impl Iterator<Item = PageName> + 'a {
        self.seen_kv_names().chain(self.snapshot_names())
    }

    /// The first page of each snapshot that could lie beyond its first `pages` pages.
    pub fn snapshots_after(self, pages: usize) -> impl Iterator<Item = PageName> + 'a {
        self.hashes[pages..].iter().filter_map(move |&hash| PageName::of_snapshot(self.paging, hash).next())
    }
}
