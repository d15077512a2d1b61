//! Which worker has cached how much of a prompt, and in which tier.

mod credits;
mod holders;
mod page_sets;

use std::ops::Range;
use std::sync::Arc;

use baton_core::{PageEvent, Paging, Tier};
use hashbrown::{HashMap, HashSet};

use self::credits::{Credit, Credits};
use self::page_sets::{PageSets, depth_of};

/// The exact set of pages that each worker holds. Workers are numbered from 0 to 65,534.
///
/// A worker may hold a page without the pages before it. A match is the longest prefix that each of the worker's
/// cache groups can serve. Without windows, it ends at the first missing page or, with a recurrent state, at the last
/// snapshot before that page.
#[derive(Debug, Default)]
pub struct PrefixIndex {
    /// For each tier, the pages in that tier or a faster one, since a prefix may be spread over several tiers. A
    /// worker is listed only down to its slowest tier, so a fleet without tiers uses only the first level.
    levels: [PageSets; 3],
    /// The workers that have a tier below the device.
    tiered: HashMap<u16, TieredWorker>,
    /// The workers whose model has a recurrent state.
    recurrent: HashSet<u16>,
    credits: Credits,
}

#[derive(Debug)]
struct TieredWorker {
    slowest: Tier,
    /// For each of its pages, one bit for every tier that holds it.
    tiers_of: HashMap<u64, u8>,
}

impl PrefixIndex {
    /// Records a new worker's cache groups and its slowest tier. Without this it is taken to have no window,
    /// no state, and only its device.
    pub fn add_worker(&mut self, worker: u16, paging: &Paging, slowest: Tier) {
        for level in &mut self.levels[..=slowest as usize] {
            level.set_paging(worker, paging.clone());
        }
        if paging.has_state() {
            self.recurrent.insert(worker);
        }
        if slowest > Tier::Device {
            self.tiered.insert(worker, TieredWorker { slowest, tiers_of: HashMap::new() });
        }
    }

    /// Records a change to a worker's cache. One that changes nothing is harmless.
    pub fn apply(&mut self, worker: u16, event: PageEvent) {
        let (PageEvent::Stored(tier, page) | PageEvent::Evicted(tier, page)) = event;
        let is_stored = matches!(event, PageEvent::Stored(..));
        let Some(tiered) = self.tiered.get_mut(&worker) else {
            if tier == Tier::Device {
                self.levels[0].set(worker, page, is_stored);
            }
            return;
        };
        if tier > tiered.slowest {
            return;
        }
        let before = tiered.tiers_of.get(&page).copied().unwrap_or(0);
        let bit = 1 << tier as u8;
        let after = if is_stored { before | bit } else { before & !bit };
        if after == 0 {
            tiered.tiers_of.remove(&page);
        } else {
            tiered.tiers_of.insert(page, after);
        }
        for level in tier as usize..=tiered.slowest as usize {
            let this_or_faster = (2 << level) - 1;
            let is_held = after & this_or_faster != 0;
            if is_held != (before & this_or_faster != 0) {
                self.levels[level].set(worker, page, is_held);
            }
        }
    }

    /// Forgets every page that a worker holds, its cache groups and its tiers.
    pub fn clear(&mut self, worker: u16) {
        self.tiered.remove(&worker);
        self.recurrent.remove(&worker);
        for level in &mut self.levels {
            level.clear(worker);
        }
    }

    /// Credits a worker with a prompt that was just sent to it, as if it had the pages already, until
    /// [`Self::end_credit`] is called for `id`. `matches` must be the result of [`Self::matches`] for that prompt, with
    /// no change to the index since.
    pub fn credit(&mut self, id: u64, worker: u16, pages: &Arc<[u64]>, matches: &Matches) {
        self.levels[0].include(worker);
        let diverges_at = self.recurrent.contains(&worker).then(|| depth_of(&matches.computed, worker));
        let credit = Credit { id, worker, pages: Arc::clone(pages), diverges_at };
        self.credits.add(credit, depth_of(&matches.levels[0], worker));
    }

    /// Ends a credit, because the worker has reported the pages or never will.
    pub fn end_credit(&mut self, id: u64) {
        self.credits.remove(id);
    }

    /// How many of the leading `pages` each worker can serve or is credited with.
    pub fn matches(&self, pages: &[u64]) -> Matches {
        let [device, host, disk] = self.levels.each_ref().map(|level| level.depths(pages));
        let credited = self.credits.depths(pages, &device);
        let levels = [device.hits, host.hits, disk.hits];
        let mut matches = Matches { levels, credited, ..Matches::default() };
        if self.has_states() {
            matches.most_pages = matches.deepest().map_or(0, |worker| matches.pages(worker));
            matches.computed = device.unbroken;
            for slower in [host.unbroken, disk.unbroken] {
                for (computed, in_tier) in matches.computed.iter_mut().zip(slower) {
                    *computed = in_tier.max(*computed);
                }
            }
        }
        matches
    }

    /// Whether any worker's model has a recurrent state.
    pub(crate) fn has_states(&self) -> bool {
        !self.recurrent.is_empty()
    }

    /// The pages held, counting each once for every worker that has it in any tier.
    pub fn pages(&self) -> usize {
        let on_devices = self.levels[0].sizes().filter(|(worker, _)| !self.tiered.contains_key(worker));
        on_devices.map(|(_, pages)| pages).sum::<usize>()
            + self.tiered.values().map(|worker| worker.tiers_of.len()).sum::<usize>()
    }

    /// The memory that the tables of held pages take.
    pub fn bytes(&self) -> usize {
        self.levels.iter().map(PageSets::bytes).sum::<usize>()
            + self.tiered.values().map(|worker| worker.tiers_of.allocation_size()).sum::<usize>()
    }

    pub(crate) fn credits(&self) -> usize {
        self.credits.len()
    }
}

/// How many leading pages of one prompt each worker has.
#[derive(Clone, Debug, Default)]
pub struct Matches {
    /// For each of [`PrefixIndex::levels`], the length of each worker's match.
    levels: [Vec<u32>; 3],
    /// By worker, the pages that it is credited with. Empty unless a credit matched.
    credited: Vec<u32>,
    /// By worker: the pages whose KV it holds in any tier, with a snapshot or without. Empty if the model has no state.
    computed: Vec<u32>,
    /// Set with `computed`: the most [pages](Self::pages) of any worker.
    most_pages: u32,
}

impl Matches {
    /// The pages that this worker holds in any tier, or is credited with.
    #[inline]
    pub fn pages(&self, worker: u16) -> u32 {
        self.expected(worker)[Tier::Disk as usize]
    }

    /// By tier: the pages that this worker holds in that tier and the faster ones.
    #[inline]
    pub fn held(&self, worker: u16) -> [u32; 3] {
        let [device, host, disk] = self.levels.each_ref().map(|level| depth_of(level, worker));
        [device, host.max(device), disk.max(host).max(device)]
    }

    /// Like [`Self::held`], but including the pages that the worker is credited with.
    #[inline]
    pub(crate) fn expected(&self, worker: u16) -> [u32; 3] {
        let credited = depth_of(&self.credited, worker);
        self.held(worker).map(|pages| pages.max(credited))
    }

    /// The pages whose KV this worker holds, beyond the fleet's deepest snapshot. It would compute them
    /// again, and leave a snapshot at their end. `None` if there are none, or if the model has no state.
    #[inline]
    pub(crate) fn unsnapshotted(&self, worker: u16) -> Option<Range<u32>> {
        let &computed = self.computed.get(usize::from(worker))?;
        (computed > self.most_pages).then_some(self.most_pages..computed)
    }

    /// A worker with the longest match.
    pub(crate) fn deepest(&self) -> Option<u16> {
        (0..self.levels[0].len() as u16).max_by_key(|&worker| self.pages(worker))
    }
}
