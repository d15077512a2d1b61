//! Which worker has cached how much of a prompt.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_core::{PageEvent, Paging, Tier};
use hashbrown::hash_map::Entry;
use hashbrown::{HashMap, HashSet};

use crate::holders::{Crowds, Holders, NOBODY, members, ones};

/// Many small tables instead of one, so that growing never stalls the router for long.
const SHARDS: usize = 256;
/// Pages looked up before any result is used, so that their cache misses overlap.
const BATCH: usize = 8;

/// The exact sets of pages that some workers hold, numbered from 0 to 65,534.
///
/// A worker's set need not hold a page's parents. A match is the longest prefix that each of its cache groups
/// can serve, so without windows it ends at the first page that is missing.
#[derive(Debug)]
pub struct PrefixIndex {
    shards: Box<[HashMap<u64, Holders>; SHARDS]>,
    crowds: Crowds,
    /// By worker, so that one can be removed without reading the whole index.
    held: Vec<HashSet<u64>>,
    /// The workers that have a cache group with a window.
    windowed: BTreeMap<u16, Paging>,
    /// Prompts on their way into a cache, under the first of their pages that the worker lacked.
    /// A search for any prompt that shares more than the worker has comes by that page.
    promises: HashMap<u64, Vec<Promise>>,
    /// The key of each promise, by its id.
    promised: HashMap<u64, u64>,
}

#[derive(Debug)]
struct Promise {
    id: u64,
    worker: u16,
    pages: Arc<[u64]>,
}

impl Default for PrefixIndex {
    fn default() -> Self {
        Self {
            shards: Box::new(std::array::from_fn(|_| HashMap::new())),
            crowds: Crowds::default(),
            held: Vec::new(),
            windowed: BTreeMap::new(),
            promises: HashMap::new(),
            promised: HashMap::new(),
        }
    }
}

impl PrefixIndex {
    /// Records a new worker's cache groups. Without this it is taken to have no window.
    pub fn set_paging(&mut self, worker: u16, paging: Paging) {
        self.include(worker);
        if paging.has_window() {
            self.windowed.insert(worker, paging);
        }
    }

    /// Records a change to a worker's cache. One that changes nothing is harmless.
    pub fn apply(&mut self, worker: u16, event: PageEvent) {
        self.include(worker);
        let held = &mut self.held[usize::from(worker)];
        match event {
            PageEvent::Stored(Tier::Device, page) if held.insert(page) => {
                let holders = self.shards[page as usize % SHARDS].entry(page).or_insert(Holders::NONE);
                self.crowds.insert(holders, worker);
            }
            PageEvent::Evicted(Tier::Device, page) if held.remove(&page) => self.unlist(worker, page),
            PageEvent::Stored(..) | PageEvent::Evicted(..) => {}
        }
    }

    /// Forgets every page that a worker holds, and its cache groups.
    pub fn clear(&mut self, worker: u16) {
        self.windowed.remove(&worker);
        for page in self.held.get_mut(usize::from(worker)).map(std::mem::take).unwrap_or_default() {
            self.unlist(worker, page);
        }
    }

    /// Credits a worker with a prompt that was just sent to it, until `id` is [settled](Self::settle).
    /// `matches` is the search for that prompt, with no change to the index since.
    pub fn promise(&mut self, id: u64, worker: u16, pages: &Arc<[u64]>, matches: &Matches) {
        self.include(worker);
        if let Some(&first_missing) = pages.get(depth_of(&matches.held, worker) as usize) {
            self.promises.entry(first_missing).or_default().push(Promise {
                id,
                worker,
                pages: pages.clone(),
            });
            self.promised.insert(id, first_missing);
        }
    }

    /// Ends a promise, because the worker has reported the pages or never will.
    pub fn settle(&mut self, id: u64) {
        let Some(key) = self.promised.remove(&id) else { return };
        if let Entry::Occupied(mut promises) = self.promises.entry(key) {
            promises.get_mut().retain(|promise| promise.id != id);
            if promises.get().is_empty() {
                promises.remove();
            }
        }
    }

    /// How many leading `pages` each worker can serve or has been promised.
    pub fn matches(&self, pages: &[u64]) -> Matches {
        let (held, mut promised) = (self.hit_depths(pages), Vec::new());
        if !self.promises.is_empty() {
            let deepest = held.iter().copied().max().unwrap_or(0) as usize;
            for promise in pages.iter().take(deepest + 1).filter_map(|page| self.promises.get(page)).flatten()
            {
                promised.resize(held.len(), 0);
                let depth = &mut promised[usize::from(promise.worker)];
                *depth = (shared_pages(pages, &promise.pages) as u32).max(*depth);
            }
        }
        Matches { held, promised }
    }

    /// The pages held, counting each once for every worker that has it.
    pub fn pages(&self) -> usize {
        self.held.iter().map(HashSet::len).sum()
    }

    /// The memory that the tables of held pages take.
    pub fn bytes(&self) -> usize {
        self.shards.iter().map(HashMap::allocation_size).sum::<usize>()
            + self.held.iter().map(HashSet::allocation_size).sum::<usize>()
            + self.crowds.bytes()
    }

    pub(crate) fn promises(&self) -> usize {
        self.promises.values().map(Vec::len).sum()
    }

    fn include(&mut self, worker: u16) {
        assert_ne!(worker, NOBODY, "too many workers");
        if usize::from(worker) >= self.held.len() {
            self.held.resize_with(usize::from(worker) + 1, HashSet::new);
            self.crowds.reserve(self.held.len());
        }
    }

    fn unlist(&mut self, worker: u16, page: u64) {
        if let Entry::Occupied(mut holders) = self.shards[page as usize % SHARDS].entry(page) {
            self.crowds.remove(holders.get_mut(), worker);
            if *holders.get() == Holders::NONE {
                holders.remove();
            }
        }
    }

    fn holders(&self, page: u64) -> Holders {
        self.shards[page as usize % SHARDS].get(&page).copied().unwrap_or(Holders::NONE)
    }

    /// After how many of the prompt's pages each worker could start it.
    fn hit_depths(&self, pages: &[u64]) -> Vec<u32> {
        let mut depths = self.unbroken_depths(pages, 0);
        if self.windowed.is_empty() {
            return depths;
        }
        // One walk for each report mask serves all workers, and leaves few pages to look up for each.
        let mut unbroken_by_mask = BTreeMap::from([(0, depths.clone())]);
        for (&worker, paging) in &self.windowed {
            let hit = paging.longest_hit(pages.len(), |group, mut indices| {
                let mask = paging.groups()[group].report_mask?;
                let unbroken =
                    unbroken_by_mask.entry(mask).or_insert_with(|| self.unbroken_depths(pages, mask));
                let first_gap = depth_of(unbroken, worker) as usize;
                if indices.start <= first_gap {
                    return indices.contains(&first_gap).then_some(first_gap);
                }
                indices.find(|&index| !self.crowds.contains(self.holders(pages[index] ^ mask), worker))
            });
            depths[usize::from(worker)] = hit as u32;
        }
        depths
    }

    /// Walks the prompt, under a group's report mask, with the set of workers that have held every page so far.
    fn unbroken_depths(&self, pages: &[u64], mask: u64) -> Vec<u32> {
        let mut depths = vec![0; self.held.len()];
        let mut alive = vec![u64::MAX; self.held.len().div_ceil(64)];
        let mut depth = 0;
        for batch in pages.chunks(BATCH) {
            let mut found = [Holders::NONE; BATCH];
            for (holders, page) in found.iter_mut().zip(batch) {
                *holders = self.holders(page ^ mask);
            }
            for &holders in &found[..batch.len()] {
                match holders {
                    Holders::Many(row) if narrow(&mut alive, self.crowds.row(row), depth, &mut depths) => {
                        depth += 1
                    }
                    Holders::Many(_) => return depths,
                    Holders::Few(few) => {
                        // A worker's own set is small, so the rest of the walk stays in a few pages of memory.
                        let rest = &pages[depth as usize..];
                        let more = |held: &HashSet<u64>| {
                            rest.iter().take_while(|&page| held.contains(&(page ^ mask))).count() as u32
                        };
                        for worker in members(&alive).take_while(|&worker| worker < self.held.len()) {
                            depths[worker] = depth
                                + if few.contains(&(worker as u16)) { more(&self.held[worker]) } else { 0 };
                        }
                        return depths;
                    }
                }
            }
        }
        if depth > 0 {
            members(&alive).for_each(|worker| depths[worker] = depth);
        }
        depths
    }
}

/// How many leading pages of one prompt each worker has.
#[derive(Clone, Debug, Default)]
pub struct Matches {
    held: Vec<u32>,
    /// Empty unless a promise matched.
    promised: Vec<u32>,
}

impl Matches {
    /// The pages that this worker holds or has been promised.
    #[inline]
    pub fn pages(&self, worker: u16) -> u32 {
        depth_of(&self.held, worker).max(depth_of(&self.promised, worker))
    }

    /// A worker that has the most.
    pub(crate) fn deepest(&self) -> Option<u16> {
        (0..self.held.len() as u16).max_by_key(|&worker| self.pages(worker))
    }
}

fn depth_of(depths: &[u32], worker: u16) -> u32 {
    depths.get(usize::from(worker)).copied().unwrap_or(0)
}

/// Keeps those of `alive` that are in `row`, gives the others `depth`, and says whether any is left.
fn narrow(alive: &mut [u64], row: &[u64], depth: u32, depths: &mut [u32]) -> bool {
    let (lost, kept) =
        alive.iter().zip(row).fold((0, 0), |(lost, kept), (a, r)| (lost | a & !r, kept | a & r));
    if lost != 0 {
        for (index, (alive, row)) in alive.iter_mut().zip(row).enumerate() {
            if depth > 0 {
                ones(*alive & !row).for_each(|place| depths[64 * index + place] = depth);
            }
            *alive &= row;
        }
    }
    kept != 0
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
