//! How pages leave and enter an engine's pool.

use std::sync::Arc;

use baton_core::{PageHash, PageId};

use super::Engine;
use crate::{Arrival, DeviceError, Executor, JobKey, LoadId, PageName, Tiers};

/// Pages are offered to the tiers this many full steps before their eviction, so that no step waits for the copy.
const STEPS_AHEAD: usize = 2;
/// At most one page in this many of the pool is offered early.
const POOL_SHARE_AHEAD: usize = 8;

impl<E: Executor> Engine<E> {
    /// Adds lower tiers. The engine offers them its pages, and asks in [`EngineOutput::loads`](crate::EngineOutput::loads) for the
    /// pages that they hold.
    #[must_use]
    pub fn with_tiers(mut self, tiers: Arc<impl Tiers<E> + 'static>) -> Self {
        self.set_tiers(tiers);
        self
    }

    /// [`Self::with_tiers`], for an engine that has [forgotten its pages](Self::forget_pages).
    pub fn set_tiers(&mut self, tiers: Arc<impl Tiers<E> + 'static>) {
        let capacity = self.capacity();
        let step_pages = self.paging.pages_for(capacity.step_tokens as usize) * self.paging.kv_groups().len();
        let ahead = STEPS_AHEAD * (step_pages + self.paging.state_pages());
        let ahead = ahead.min(capacity.pages as usize / POOL_SHARE_AHEAD);
        self.scheduler.pool.track_offloads(ahead);
        self.scheduler.tiers = Some(tiers.clone());
        self.tiers = Some(tiers);
    }

    /// Keeps a job from starting until [`Self::resume`], while its pages are fetched from a peer. Call this before
    /// adding the job. The reported load counts the job's first `expected_tokens` as cached.
    pub fn hold(&mut self, job: JobKey, expected_tokens: usize) {
        self.scheduler.holds.insert(job, expected_tokens / self.paging.page_tokens());
    }

    /// Ends a [`Self::hold`].
    pub fn resume(&mut self, job: JobKey) {
        self.scheduler.holds.remove(&job);
        self.scheduler.admit();
    }

    /// The hashes of the pages that the waiting sequences of a job could take from the cache, as chains
    /// that each start at the first page.
    pub fn cacheable_chains(&self, job: JobKey) -> Vec<Vec<PageHash>> {
        self.scheduler.cacheable_chains(job)
    }

    /// Whether the pool has this page.
    pub fn has_page(&self, name: PageName) -> bool {
        self.scheduler.pool.has(name)
    }

    /// Tells a peer which of these pages the pool has. A page of a snapshot counts only if the whole snapshot is
    /// there.
    ///
    /// Running sequences then stop discarding the snapshots that the peer may go on to read.
    pub fn find_pages(&mut self, names: &[PageName]) -> Vec<bool> {
        self.scheduler.expect_fetch(names);
        let pool = &self.scheduler.pool;
        let is_found = |&name: &PageName| {
            if name.is_of_snapshot(&self.paging) { pool.has_snapshot(name.hash) } else { pool.has(name) }
        };
        names.iter().map(is_found).collect()
    }

    /// Makes the cached pages of a chain the last to be evicted.
    pub fn touch(&mut self, hashes: &[PageHash]) {
        self.scheduler.touch(hashes);
    }

    /// Calls `copy_out` with the id of each of these pages, or `None` if the pool lacks it, so that it can queue the
    /// copies.
    pub fn send_pages(
        &mut self,
        names: &[PageName],
        copy_out: impl FnOnce(&mut E, &[Option<PageId>]) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let places: Vec<_> = names.iter().map(|&name| self.scheduler.pool.place_of(name)).collect();
        copy_out(&mut self.executor, &places)
    }

    /// Calls `copy_in` with a page for each arrival, so that it can queue the copies, and then caches those pages. An
    /// arrival gets `None` if it is cached already, if its load is over, or if sequences hold the whole pool.
    pub fn receive_pages(
        &mut self,
        arrivals: &[Arrival],
        copy_in: impl FnOnce(&mut E, &[Option<PageId>]) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let targets: Vec<_> = arrivals.iter().map(|&arrival| self.scheduler.place_arrival(arrival)).collect();
        let places: Vec<_> = targets.iter().map(|target| Some(target.as_ref()?.id())).collect();
        let queued = self.offload().and_then(|()| copy_in(&mut self.executor, &places));
        for (arrival, target) in arrivals.iter().zip(targets) {
            if let Some(target) = target {
                self.scheduler.fill(arrival.name, target);
            }
        }
        queued.and_then(|()| self.offload())
    }

    /// Says that no more pages will come for a load. If any is missing, its sequence takes a shorter hit.
    pub fn finish_load(&mut self, load: LoadId) {
        self.scheduler.finish_load(load);
    }

    /// Whether the engine can only wait for its owner. The last step did nothing, and so will the next, unless pages,
    /// pixels or an adapter arrive, or a job is added or cancelled.
    pub fn is_waiting_for_loads(&self) -> bool {
        self.did_nothing && self.scheduler.only_waits_for_loads()
    }

    /// Tells the tiers which pages have entered the cache and which are leaving it. This must be called before
    /// anything that writes to a page is queued.
    pub(super) fn offload(&mut self) -> Result<(), DeviceError> {
        let Some(tiers) = &self.tiers else { return Ok(()) };
        let Some(offloads) = self.scheduler.pool.offloads() else { return Ok(()) };
        if !offloads.stored.is_empty() {
            tiers.stored(&mut self.executor, &offloads.stored)?;
            offloads.stored.clear();
        }
        if !offloads.evicting.is_empty() {
            tiers.evicting(&mut self.executor, &offloads.evicting)?;
            offloads.evicting.clear();
        }
        Ok(())
    }
}
