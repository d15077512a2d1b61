//! A worker's host memory and disk. They hold only the names of pages.

use std::num::NonZeroUsize;
use std::sync::{Mutex, MutexGuard};

use baton_core::{PageEvent, Paging, Tier, TierPages};
use baton_engine::{CachedPage, DeviceError, PageName, TierIndex, Tiers};
use lru::LruCache;

use super::device::Device;

/// Keeps pages by a real worker's rules: the host takes what the device evicts, and the disk all that is computed.
pub(super) struct LowerTiers(Mutex<State>);

struct State {
    paging: Paging,
    /// By tier. The device's is `None`, as is that of a tier which the worker lacks.
    names: [Option<LruCache<PageName, ()>>; 3],
    events: Vec<PageEvent>,
}

impl LowerTiers {
    pub(super) fn new(paging: Paging, capacity: TierPages) -> Self {
        let names = [0, capacity.host, capacity.disk]
            .map(|pages| NonZeroUsize::new(pages as usize).map(LruCache::sparse));
        Self(Mutex::new(State { paging, names, events: Vec::new() }))
    }

    /// The fastest of them that holds a page.
    pub(super) fn tier_of(&self, name: PageName) -> Option<Tier> {
        let state = self.state();
        Tier::ALL
            .into_iter()
            .find(|&tier| state.names[tier as usize].as_ref().is_some_and(|names| names.contains(&name)))
    }

    /// Makes pages that a peer has fetched the first that the host evicts, as the peer will keep them for longer.
    pub(super) fn served(&self, pages: &[PageName]) {
        if let Some(host) = &mut self.state().names[Tier::Host as usize] {
            for name in pages {
                host.demote(name);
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
    /// Adds a page, or makes it the last to be evicted.
    fn keep(&mut self, tier: Tier, name: PageName) {
        let Some(names) = &mut self.names[tier as usize] else { return };
        let reported =
            |name: PageName| Some(name.hash.short() ^ self.paging.groups()[name.group].report_mask?);
        match names.push(name, ()) {
            Some((displaced, ())) if displaced == name => return,
            Some((displaced, ())) => {
                self.events.extend(reported(displaced).map(|page| PageEvent::Evicted(tier, page)))
            }
            None => {}
        }
        self.events.extend(reported(name).map(|page| PageEvent::Stored(tier, page)));
    }
}

impl TierIndex for LowerTiers {
    /// Asking counts as a use, so the pages that a load evicts from the pool do not push out those that it loads.
    fn holds(&self, name: PageName) -> bool {
        self.state().names.iter_mut().flatten().any(|names| names.promote(&name))
    }
}

impl Tiers<Device> for LowerTiers {
    fn stored(&self, _: &mut Device, pages: &[CachedPage]) -> Result<(), DeviceError> {
        let mut state = self.state();
        for page in pages {
            // The device will offer it again before it evicts it.
            if let Some(host) = &mut state.names[Tier::Host as usize] {
                host.demote(&page.name);
            }
            state.keep(Tier::Disk, page.name);
        }
        Ok(())
    }

    fn evicting(&self, _: &mut Device, pages: &[CachedPage]) -> Result<(), DeviceError> {
        let mut state = self.state();
        for page in pages {
            state.keep(Tier::Host, page.name);
            if let Some(disk) = &mut state.names[Tier::Disk as usize] {
                disk.promote(&page.name);
            }
        }
        Ok(())
    }
}
