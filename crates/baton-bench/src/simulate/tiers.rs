//! A worker's host memory and disk. They hold only the names of pages.

use std::num::NonZeroUsize;
use std::sync::{Mutex, MutexGuard};

use baton_core::{PageEvent, Paging, Tier, TierPages};
use baton_engine::{CachedPage, DeviceError, PageName, PageReporter, TierIndex, Tiers};
use lru::LruCache;

use super::device::SimulatedDevice;

/// Keeps pages by a real worker's rules: the host takes what the device evicts, and the disk all that is computed.
pub(super) struct LowerTiers(Mutex<State>);

struct State {
    /// `None` if the worker has no such tier.
    host: Option<TierPageSet>,
    disk: Option<TierPageSet>,
    /// The changes that the router has not been told of yet.
    events: Vec<PageEvent>,
}

/// The pages in one tier.
struct TierPageSet {
    tier: Tier,
    names: LruCache<PageName, ()>,
    reporter: PageReporter,
}

impl LowerTiers {
    pub(super) fn new(paging: &Paging, capacity: TierPages) -> Self {
        let page_set = |tier, pages: u64| {
            let names = LruCache::sparse(NonZeroUsize::new(pages as usize)?);
            Some(TierPageSet { tier, names, reporter: PageReporter::new(paging) })
        };
        let host = page_set(Tier::Host, capacity.host);
        let disk = page_set(Tier::Disk, capacity.disk);
        Self(Mutex::new(State { host, disk, events: Vec::new() }))
    }

    /// The fastest lower tier that holds a page.
    pub(super) fn tier_of(&self, name: PageName) -> Option<Tier> {
        let state = self.state();
        state.host.iter().chain(&state.disk).find(|pages| pages.names.contains(&name)).map(|pages| pages.tier)
    }

    /// Marks pages that a peer has fetched as the first to evict from host memory, since the peer now has them.
    pub(super) fn served(&self, pages: &[PageName]) {
        if let Some(host) = &mut self.state().host {
            for name in pages {
                host.names.demote(name);
            }
        }
    }

    /// Keeps a fetched page for which the pool has no room.
    pub(super) fn keep(&self, name: PageName) {
        self.state().keep(Tier::Host, name);
    }

    pub(super) fn take_events(&self) -> Vec<PageEvent> {
        std::mem::take(&mut self.state().events)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("one thread runs a whole fleet")
    }
}

impl State {
    /// Adds a page to a lower tier, or makes it the last that the tier evicts.
    fn keep(&mut self, tier: Tier, name: PageName) {
        let pages = if tier == Tier::Host { &mut self.host } else { &mut self.disk };
        let Some(TierPageSet { names, reporter, .. }) = pages else { return };
        match names.push(name, ()) {
            Some((displaced, ())) if displaced == name => return,
            Some((displaced, ())) => {
                self.events.extend(reporter.remove(displaced).map(|page| PageEvent::Evicted(tier, page)))
            }
            None => {}
        }
        self.events.extend(reporter.insert(name).map(|page| PageEvent::Stored(tier, page)));
    }
}

impl TierIndex for LowerTiers {
    /// Asking counts as a use, so the pages that a load evicts from the pool do not push out those that it loads.
    fn holds(&self, name: PageName) -> bool {
        let State { host, disk, .. } = &mut *self.state();
        host.iter_mut().chain(disk).any(|pages| pages.names.promote(&name))
    }
}

impl Tiers<SimulatedDevice> for LowerTiers {
    fn stored(&self, _: &mut SimulatedDevice, pages: &[CachedPage]) -> Result<(), DeviceError> {
        let mut state = self.state();
        for page in pages {
            // The host's copy can go first, since the device offers the page again before evicting it.
            if let Some(host) = &mut state.host {
                host.names.demote(&page.name);
            }
            state.keep(Tier::Disk, page.name);
        }
        Ok(())
    }

    fn evicting(&self, _: &mut SimulatedDevice, pages: &[CachedPage]) -> Result<(), DeviceError> {
        let mut state = self.state();
        for page in pages {
            state.keep(Tier::Host, page.name);
            if let Some(disk) = &mut state.disk {
                disk.names.promote(&page.name);
            }
        }
        Ok(())
    }
}
