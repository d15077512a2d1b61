//! The prompts that are on their way into a worker's cache.

use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::page_sets::{Depths, depth_of};

#[derive(Debug, Default)]
pub(crate) struct Promises {
    /// Under the first of their pages that the worker's device lacked.
    /// A search for any prompt that shares more than the worker has comes by that page.
    by_first_missing: HashMap<u64, Vec<Promise>>,
    /// The key of each promise, by its id.
    keys: HashMap<u64, u64>,
}

#[derive(Debug)]
pub(crate) struct Promise {
    pub(crate) id: u64,
    pub(crate) worker: u16,
    pub(crate) pages: Arc<[u64]>,
    /// Set if the model has a recurrent state: the pages whose KV the worker held already. The prompt parts from
    /// an earlier one there, so it leaves a snapshot there.
    pub(crate) parts_at: Option<u32>,
}

impl Promise {
    /// After how many of `pages` the worker will be able to start. It has the KV of the first `computed` by now.
    fn depth(&self, pages: &[u64], computed: u32) -> u32 {
        let shared = shared_pages(pages, &self.pages) as u32;
        let Some(parts_at) = self.parts_at else { return shared };
        // A prompt leaves a snapshot where a waiter parts from it, unless it has passed that point. Whatever it left
        // behind it, as at its last two page boundaries, has been reported with the KV.
        if computed < shared {
            shared
        } else if parts_at <= shared {
            parts_at
        } else {
            0
        }
    }
}

impl Promises {
    /// `held` is after how many of the prompt's pages the worker's device could start already.
    pub(crate) fn add(&mut self, promise: Promise, held: u32) {
        let Some(&first_missing) = promise.pages.get(held as usize) else { return };
        self.keys.insert(promise.id, first_missing);
        self.by_first_missing.entry(first_missing).or_default().push(promise);
    }

    pub(crate) fn settle(&mut self, id: u64) {
        let Some(key) = self.keys.remove(&id) else { return };
        if let Entry::Occupied(mut promises) = self.by_first_missing.entry(key) {
            promises.get_mut().retain(|promise| promise.id != id);
            if promises.get().is_empty() {
                promises.remove();
            }
        }
    }

    /// By worker, how many leading `pages` it has been promised, given how many each device holds.
    /// Empty if no promise matches.
    pub(crate) fn depths(&self, pages: &[u64], held: &Depths) -> Vec<u32> {
        let mut depths = Vec::new();
        if self.by_first_missing.is_empty() {
            return depths;
        }
        let deepest = held.hits.iter().copied().max().unwrap_or(0) as usize;
        for promise in
            pages.iter().take(deepest + 1).filter_map(|page| self.by_first_missing.get(page)).flatten()
        {
            depths.resize(held.hits.len(), 0);
            let depth = &mut depths[usize::from(promise.worker)];
            *depth = promise.depth(pages, depth_of(&held.unbroken, promise.worker)).max(*depth);
        }
        depths
    }

    pub(crate) fn len(&self) -> usize {
        self.by_first_missing.values().map(Vec::len).sum()
    }
}

/// The length of two prompts' common prefix. A page's name covers all before it, so bisection finds it.
fn shared_pages(one: &[u64], other: &[u64]) -> usize {
    let (mut same, mut limit) = (0, one.len().min(other.len()));
    while same < limit {
        let middle = (same + limit) / 2;
        if one[middle] == other[middle] { same = middle + 1 } else { limit = middle }
    }
    same
}
