//! Pages that come into the pool from a lower tier or a peer.
//!
//! A sequence whose hit reaches into the lower tiers is admitted like any other, with its slot and all its pages. It
//! gets no row until the missing pages are filled. If one never arrives, the sequence waits again and takes a shorter
//! hit.

use std::collections::HashMap;

use baton_core::{PageHash, PageId, SlotId};

use super::{Pause, RunningSequence, Scheduler};
use crate::page_pool::PageRef;
use crate::sequence::Sequence;
use crate::{Arrival, JobKey, LoadId, PageLoad, PageName, TierIndex};

/// After this many failed loads a sequence computes what the pool lacks, whatever the tiers claim to hold.
const MOST_FAILED_LOADS: u32 = 2;

/// The load that a runner waits for.
pub(super) struct Loading {
    id: LoadId,
    /// The length of its hit, in pages.
    pub(super) hit: usize,
    /// Each page that has not arrived, with the index of its entry.
    missing: HashMap<PageName, usize>,
}

/// Where an arriving page is copied to.
pub(crate) enum ArrivalTarget {
    /// A page in the tables or the snapshot of the runner that loads it.
    Entry { slot: SlotId, index: usize, id: PageId },
    /// A page that nobody waits for.
    Free(PageRef),
}

impl ArrivalTarget {
    pub(crate) fn id(&self) -> PageId {
        match self {
            Self::Entry { id, .. } => *id,
            Self::Free(page) => page.id(),
        }
    }
}

impl Scheduler {
    /// The lower tiers, unless there are none or they have failed this sequence too often.
    pub(super) fn tiers_for(&self, sequence: &Sequence) -> Option<&dyn TierIndex> {
        self.tiers.as_deref().filter(|_| sequence.failed_loads < MOST_FAILED_LOADS)
    }

    /// Whether the pool has a page, or the sequence could load it.
    pub(super) fn can_get(&self, name: PageName, sequence: &Sequence) -> bool {
        self.pool.has(name) || self.tiers_for(sequence).is_some_and(|tiers| tiers.holds(name))
    }

    /// Asks the engine's owner for the pages that a runner's tables lack.
    pub(super) fn begin_load(&mut self, hit: usize, missing: HashMap<PageName, usize>) -> Loading {
        self.begun_loads += 1;
        let id = LoadId(self.begun_loads);
        let mut names: Vec<PageName> = missing.keys().copied().collect();
        names.sort_unstable_by_key(|name| (missing[name], name.group));
        self.loads.push(PageLoad { id, names });
        Loading { id, hit, missing }
    }

    /// The slot of the runner that waits for this load. `None` if the runner has since been cancelled or preempted.
    fn slot_of(&self, load: LoadId) -> Option<SlotId> {
        let loads =
            |runner: &RunningSequence| runner.loading.as_ref().is_some_and(|loading| loading.id == load);
        self.runners().find(|(_, runner)| loads(runner)).map(|(slot, _)| slot)
    }

    /// Finds the page to copy an arrival into. `None` if it is cached already, no longer wanted, or there is no room.
    pub(crate) fn place_arrival(&mut self, Arrival { name, load }: Arrival) -> Option<ArrivalTarget> {
        let is_cached = self.pool.has(name);
        let Some(load) = load else {
            return if is_cached { None } else { self.pool.allocate().map(ArrivalTarget::Free) };
        };
        let slot = self.slot_of(load)?;
        let runner = self.runners[slot.index()].as_mut()?;
        let index = runner.loading.as_mut()?.missing.remove(&name)?;
        let id = match runner.states.as_ref().filter(|_| name.is_of_snapshot(&self.paging)) {
            Some(states) => states.loading_page(name, &self.paging)?,
            None => runner.tables.page(name.group, index)?,
        };
        let target = ArrivalTarget::Entry { slot, index, id };
        if is_cached {
            self.fill(name, target);
            return None;
        }
        Some(target)
    }

    /// Caches a page whose copy has been queued.
    pub(crate) fn fill(&mut self, name: PageName, target: ArrivalTarget) {
        let (duplicate, unwanted) = match target {
            ArrivalTarget::Entry { slot, index, .. } => {
                let runner =
                    self.runners[slot.index()].as_mut().expect("a runner stays while its pages arrive");
                let duplicate = match runner.states.as_mut().filter(|_| name.is_of_snapshot(&self.paging)) {
                    Some(states) => states.publish_loaded(name, &self.paging, &mut self.pool),
                    None => runner.tables.publish_one(index, name, &mut self.pool),
                };
                (duplicate, None)
            }
            ArrivalTarget::Free(mut page) => (self.pool.publish(&mut page, name), Some(page)),
        };
        for page in duplicate.into_iter().chain(unwanted) {
            self.pool.release(page);
        }
    }

    /// Starts the runner of a load that has ended. If a page is still missing, the runner becomes a waiter again.
    pub(crate) fn finish_load(&mut self, load: LoadId) {
        let Some(slot) = self.slot_of(load) else { return };
        let loading = self.runner_mut(slot).and_then(|runner| runner.loading.take());
        let Loading { hit, missing, .. } = loading.expect("the runner was found by its load");
        if missing.is_empty() {
            return self.begin(slot, hit, None);
        }
        let mut sequence = self.remove_runner(slot).expect("the runner was found by its load");
        sequence.failed_loads += 1;
        self.requeue(sequence);
    }

    /// Marks the cached pages of a chain, and its deepest snapshot, as recently used. The deepest pages will be
    /// evicted first.
    pub(crate) fn touch(&mut self, hashes: &[PageHash]) {
        if let Some(&hash) = hashes.iter().rfind(|&&hash| self.pool.has_snapshot(hash)) {
            self.pool.touch_snapshot(hash);
        }
        for &hash in hashes.iter().rev() {
            for group in 0..self.paging.kv_groups().len() {
                self.pool.touch(PageName { hash, group });
            }
        }
    }

    /// The pages that each waiting sequence of a job could take from the cache. None is a prefix of another.
    pub(crate) fn cacheable_chains(&self, job: JobKey) -> Vec<Vec<PageHash>> {
        let own = self.waiting.iter().filter(|waiter| waiter.sequence.job == job);
        let mut chains: Vec<&[PageHash]> = own.map(|waiter| waiter.sequence.cacheable()).collect();
        chains.sort_by_key(|chain| std::cmp::Reverse(chain.len()));
        let mut distinct: Vec<Vec<PageHash>> = Vec::new();
        for chain in chains.into_iter().filter(|chain| !chain.is_empty()) {
            // A hash covers all that precedes it, so the last one stands for the chain.
            if !distinct.iter().any(|longer| longer.get(chain.len() - 1) == chain.last()) {
                distinct.push(chain.to_vec());
            }
        }
        distinct
    }

    /// Whether no runner can make progress, and some sequence waits for the engine's owner to bring pages, an adapter
    /// or pixels.
    pub(crate) fn only_waits_for_loads(&self) -> bool {
        let is_awaited = !self.running.is_empty() || !self.holds.is_empty() || self.adapters.is_loading();
        let waits = |runner: &RunningSequence| {
            matches!(runner.pause, Some(Pause::Load | Pause::PromptTail(_))) || runner.awaits_tile()
        };
        is_awaited && self.turns.class.is_none() && self.runners().all(|(_, runner)| waits(runner))
    }
}
