//! A set of pages for each worker, searched for all workers at once.

use std::collections::BTreeMap;

use baton_core::Paging;
use hashbrown::hash_map::Entry;
use hashbrown::{HashMap, HashSet};

use super::holders::{HolderBitmaps, Holders, NOBODY, members, ones};

/// The index has many small tables instead of one, so that growing a table never stalls the router for long.
const SHARDS: usize = 256;
/// This many pages are looked up before any result is used, so that their CPU cache misses overlap.
const BATCH: usize = 8;

#[derive(Debug)]
pub(crate) struct PageSets {
    shards: Box<[HashMap<u64, Holders>; SHARDS]>,
    bitmaps: HolderBitmaps,
    /// Each worker's own set, so that a worker can be removed without reading the whole index.
    held: Vec<HashSet<u64>>,
    /// The workers that have a cache group with a window.
    windowed: BTreeMap<u16, Paging>,
    /// The workers that have a recurrent state and no window. For each report mask of snapshots, a flag by worker
    /// says whether the worker uses that mask.
    snapshot_masks: BTreeMap<u64, Vec<bool>>,
}

/// How many leading pages of one prompt each worker holds.
#[derive(Default)]
pub(crate) struct Depths {
    /// By worker, the length of the hit that it could start the prompt from.
    pub(crate) hits: Vec<u32>,
    /// By worker, the leading pages that its widest KV group holds. Empty if no worker has a window or a state, since
    /// they are then the hits.
    pub(crate) unbroken: Vec<u32>,
}

impl Default for PageSets {
    fn default() -> Self {
        Self {
            shards: Box::new(std::array::from_fn(|_| HashMap::new())),
            bitmaps: HolderBitmaps::default(),
            held: Vec::new(),
            windowed: BTreeMap::new(),
            snapshot_masks: BTreeMap::new(),
        }
    }
}

impl PageSets {
    /// Records a new worker's cache groups. Without this it is taken to have no window and no state.
    pub(crate) fn set_paging(&mut self, worker: u16, paging: Paging) {
        self.include(worker);
        if paging.has_window() {
            self.windowed.insert(worker, paging);
        } else if let Some(mask) = snapshot_mask(&paging) {
            let has_mask = self.snapshot_masks.entry(mask).or_default();
            has_mask.resize(has_mask.len().max(usize::from(worker) + 1), false);
            has_mask[usize::from(worker)] = true;
        }
    }

    /// Adds a page to a worker's set or removes it. It does nothing if the set is already so.
    pub(crate) fn set(&mut self, worker: u16, page: u64, is_held: bool) {
        self.include(worker);
        let held = &mut self.held[usize::from(worker)];
        if is_held && held.insert(page) {
            let holders = self.shards[page as usize % SHARDS].entry(page).or_insert(Holders::NONE);
            self.bitmaps.insert(holders, worker);
        } else if !is_held && held.remove(&page) {
            self.unlist(worker, page);
        }
    }

    /// Forgets every page that a worker holds, and its cache groups.
    pub(crate) fn clear(&mut self, worker: u16) {
        self.windowed.remove(&worker);
        self.snapshot_masks.retain(|_, has_mask| {
            if let Some(has_mask) = has_mask.get_mut(usize::from(worker)) {
                *has_mask = false;
            }
            has_mask.contains(&true)
        });
        for page in self.held.get_mut(usize::from(worker)).map(std::mem::take).unwrap_or_default() {
            self.unlist(worker, page);
        }
    }

    /// Each worker, with the size of its set.
    pub(crate) fn sizes(&self) -> impl Iterator<Item = (u16, usize)> {
        (0..).zip(self.held.iter().map(HashSet::len))
    }

    /// The memory that the tables of held pages take.
    pub(crate) fn bytes(&self) -> usize {
        self.shards.iter().map(HashMap::allocation_size).sum::<usize>()
            + self.held.iter().map(HashSet::allocation_size).sum::<usize>()
            + self.bitmaps.bytes()
    }

    /// Makes searches give a depth for this worker.
    pub(crate) fn include(&mut self, worker: u16) {
        assert_ne!(worker, NOBODY, "too many workers");
        if usize::from(worker) >= self.held.len() {
            self.held.resize_with(usize::from(worker) + 1, HashSet::new);
            self.bitmaps.reserve(self.held.len());
        }
    }

    fn unlist(&mut self, worker: u16, page: u64) {
        if let Entry::Occupied(mut holders) = self.shards[page as usize % SHARDS].entry(page) {
            self.bitmaps.remove(holders.get_mut(), worker);
            if *holders.get() == Holders::NONE {
                holders.remove();
            }
        }
    }

    fn holders(&self, page: u64) -> Holders {
        self.shards[page as usize % SHARDS].get(&page).copied().unwrap_or(Holders::NONE)
    }

    pub(crate) fn depths(&self, pages: &[u64]) -> Depths {
        if self.held.is_empty() {
            return Depths::default();
        }
        let mut hits = self.unbroken_depths(pages, 0);
        if self.windowed.is_empty() && self.snapshot_masks.is_empty() {
            return Depths { hits, unbroken: Vec::new() };
        }
        let unbroken = hits.clone();
        self.shorten_to_windows(pages, &mut hits);
        for (&mask, has_mask) in &self.snapshot_masks {
            self.shorten_to_snapshots(pages, mask, has_mask, &mut hits);
        }
        Depths { hits, unbroken }
    }

    /// Shortens the depth of each worker that has this mask to its last snapshot within that depth.
    /// Snapshots are few, so one walk back from the greatest depth serves all workers.
    fn shorten_to_snapshots(&self, pages: &[u64], mask: u64, has_mask: &[bool], depths: &mut [u32]) {
        // By worker: how deep its snapshot may lie, or 0 once one is found.
        let mut limits = vec![0; depths.len()];
        for worker in (0..has_mask.len()).filter(|&worker| has_mask[worker]) {
            limits[worker] = std::mem::take(&mut depths[worker]);
        }
        let mut seeking = limits.iter().filter(|&&limit| limit > 0).count();
        let deepest = limits.iter().copied().max().unwrap_or(0);
        for depth in (1..=deepest).rev() {
            self.bitmaps.for_each(self.holders(pages[depth as usize - 1] ^ mask), |worker| {
                if depth <= limits[worker] {
                    depths[worker] = depth;
                    limits[worker] = 0;
                    seeking -= 1;
                }
            });
            if seeking == 0 {
                return;
            }
        }
    }

    /// Shortens the depth of each worker that has a window to what all its groups can serve.
    fn shorten_to_windows(&self, pages: &[u64], depths: &mut [u32]) {
        // One walk for each report mask serves all workers, and leaves few pages to look up for each.
        let mut unbroken_by_mask = BTreeMap::from([(0, depths.to_vec())]);
        for (&worker, paging) in &self.windowed {
            let hit = paging.longest_hit(pages.len(), |group, mut indices| {
                let mask = paging.groups()[group].report_mask?;
                let unbroken =
                    unbroken_by_mask.entry(mask).or_insert_with(|| self.unbroken_depths(pages, mask));
                let first_gap = depth_of(unbroken, worker) as usize;
                if indices.start <= first_gap {
                    return indices.contains(&first_gap).then_some(first_gap);
                }
                indices.find(|&index| !self.bitmaps.contains(self.holders(pages[index] ^ mask), worker))
            });
            depths[usize::from(worker)] = hit as u32;
        }
    }

    /// By worker, how many leading pages it holds without a gap, in the group with this report mask. One walk along
    /// the prompt keeps a bitmap of the workers that have held every page so far.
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
                    Holders::Many(row) if narrow(&mut alive, self.bitmaps.row(row), depth, &mut depths) => {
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
                            let holds_this_page = few.contains(&(worker as u16));
                            depths[worker] =
                                depth + if holds_this_page { more(&self.held[worker]) } else { 0 };
                        }
                        return depths;
                    }
                }
            }
        }
        if depth > 0 {
            for worker in members(&alive) {
                depths[worker] = depth;
            }
        }
        depths
    }
}

/// The report mask of a model's snapshots, if it has a recurrent state.
fn snapshot_mask(paging: &Paging) -> Option<u64> {
    paging.groups().get(paging.kv_groups().len())?.report_mask
}

#[inline]
pub(crate) fn depth_of(depths: &[u32], worker: u16) -> u32 {
    depths.get(usize::from(worker)).copied().unwrap_or(0)
}

/// Removes from the bitmap `alive` the workers that are not in `row`, and sets their depth to `depth`. Returns
/// whether any worker is left.
fn narrow(alive: &mut [u64], row: &[u64], depth: u32, depths: &mut [u32]) -> bool {
    let (lost, kept) =
        alive.iter().zip(row).fold((0, 0), |(lost, kept), (a, r)| (lost | a & !r, kept | a & r));
    if lost != 0 {
        for (index, (alive, row)) in alive.iter_mut().zip(row).enumerate() {
            if depth > 0 {
                for bit in ones(*alive & !row) {
                    depths[64 * index + bit] = depth;
                }
            }
            *alive &= row;
        }
    }
    kept != 0
}
