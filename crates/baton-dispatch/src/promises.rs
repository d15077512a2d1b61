//! The prompts that are on their way into a worker's cache.

use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

#[derive(Debug, Default)]
pub(crate) struct Promises {
    /// Under the first of their pages that the worker's device lacked.
    /// A search for any prompt that shares more than the worker has comes by that page.
    by_first_missing: HashMap<u64, Vec<Promise>>,
    /// The key of each promise, by its id.
    keys: HashMap<u64, u64>,
}

#[derive(Debug)]
struct Promise {
    id: u64,
    worker: u16,
    pages: Arc<[u64]>,
}

impl Promises {
    /// `held` is how many of the prompt's `pages` the worker's device has already.
    pub(crate) fn add(&mut self, id: u64, worker: u16, pages: &Arc<[u64]>, held: u32) {
        let Some(&first_missing) = pages.get(held as usize) else { return };
        self.by_first_missing.entry(first_missing).or_default().push(Promise {
            id,
            worker,
            pages: pages.clone(),
        });
        self.keys.insert(id, first_missing);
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
    pub(crate) fn depths(&self, pages: &[u64], held: &[u32]) -> Vec<u32> {
        let mut depths = Vec::new();
        if self.by_first_missing.is_empty() {
            return depths;
        }
        let deepest = held.iter().copied().max().unwrap_or(0) as usize;
        for promise in
            pages.iter().take(deepest + 1).filter_map(|page| self.by_first_missing.get(page)).flatten()
        {
            depths.resize(held.len(), 0);
            let depth = &mut depths[usize::from(promise.worker)];
            *depth = (shared_pages(pages, &promise.pages) as u32).max(*depth);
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
