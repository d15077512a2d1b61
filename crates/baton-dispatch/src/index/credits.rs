//! The prompts that were sent to a worker, but whose pages it has not reported yet. The worker is *credited* with
//! those pages, so that a request with the same prefix follows the first one there.

use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::page_sets::{Depths, depth_of};

#[derive(Debug, Default)]
pub(crate) struct Credits {
    /// The credits, each under the first page of its prompt that the worker's device lacked. A search for any prompt
    /// that shares more than the worker had passes that page.
    by_first_missing: HashMap<u64, Vec<Credit>>,
    /// The key in `by_first_missing` of each credit, by its id.
    keys: HashMap<u64, u64>,
}

#[derive(Debug)]
pub(crate) struct Credit {
    pub(crate) id: u64,
    pub(crate) worker: u16,
    pub(crate) pages: Arc<[u64]>,
    /// Set for a recurrent model: the number of pages whose keys and values the worker already held. The prompt
    /// diverges from an earlier one there, so the worker leaves a snapshot there.
    pub(crate) diverges_at: Option<u32>,
}

impl Credit {
    /// The length of the hit that a prompt of `pages` will get from this credit. `computed` is the number of its
    /// leading pages whose keys and values the worker has by now.
    fn depth(&self, pages: &[u64], computed: u32) -> u32 {
        let shared = shared_pages(pages, &self.pages) as u32;
        let Some(diverges_at) = self.diverges_at else { return shared };
        // The worker leaves a snapshot where a waiting request diverges from the prompt, unless it has already
        // computed past that point. Any snapshots behind it have been reported together with the keys and values.
        if computed < shared {
            shared
        } else if diverges_at <= shared {
            diverges_at
        } else {
            0
        }
    }
}

impl Credits {
    /// Adds a credit. `held` is the length in pages of the hit that the worker's device already gives the prompt.
    pub(crate) fn add(&mut self, credit: Credit, held: u32) {
        let Some(&first_missing) = credit.pages.get(held as usize) else { return };
        self.keys.insert(credit.id, first_missing);
        self.by_first_missing.entry(first_missing).or_default().push(credit);
    }

    pub(crate) fn remove(&mut self, id: u64) {
        let Some(key) = self.keys.remove(&id) else { return };
        if let Entry::Occupied(mut credits) = self.by_first_missing.entry(key) {
            credits.get_mut().retain(|credit| credit.id != id);
            if credits.get().is_empty() {
                credits.remove();
            }
        }
    }

    /// By worker, how many of the leading `pages` it is credited with, given how many each device holds. Empty if no
    /// credit matches.
    pub(crate) fn depths(&self, pages: &[u64], held: &Depths) -> Vec<u32> {
        let mut depths = Vec::new();
        if self.by_first_missing.is_empty() {
            return depths;
        }
        let deepest = held.hits.iter().copied().max().unwrap_or(0) as usize;
        for credit in
            pages.iter().take(deepest + 1).filter_map(|page| self.by_first_missing.get(page)).flatten()
        {
            depths.resize(held.hits.len(), 0);
            let depth = &mut depths[usize::from(credit.worker)];
            *depth = credit.depth(pages, depth_of(&held.unbroken, credit.worker)).max(*depth);
        }
        depths
    }

    pub(crate) fn len(&self) -> usize {
        self.by_first_missing.values().map(Vec::len).sum()
    }
}

/// The length of two prompts' common prefix. A page's hash covers all pages before it, so bisection finds the length.
fn shared_pages(one: &[u64], other: &[u64]) -> usize {
    let mut same = 0;
    let mut limit = one.len().min(other.len());
    while same < limit {
        let middle = (same + limit) / 2;
        if one[middle] == other[middle] { same = middle + 1 } else { limit = middle }
    }
    same
}
