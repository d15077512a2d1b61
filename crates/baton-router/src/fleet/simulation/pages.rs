//! The toy model's pages outside the pool: in a host tier, and on their way with all that can befall them.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;
use std::sync::Mutex;

use baton_core::{PageEvent, PageHash, Paging, Tier};
use baton_engine::{CachedPage, DeviceError, JobKey, LoadId, PageName, TierIndex, Tiers};
use rand::prelude::*;

use super::toy::{Entry, ToyDevice};

/// A copy of a page.
#[derive(Clone)]
pub(super) struct Page {
    pub(super) name: PageName,
    pub(super) entries: Vec<Entry>,
    checksum: u64,
}

impl Page {
    pub(super) fn new(name: PageName, entries: Vec<Entry>) -> Self {
        Self { name, checksum: checksum(&entries), entries }
    }

    pub(super) fn is_sound(&self) -> bool {
        checksum(&self.entries) == self.checksum
    }
}

fn checksum(entries: &[Entry]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(entries)
}

/// Pages that a worker has asked for.
pub(super) struct Transfer {
    /// `None` if they come from its own host tier.
    pub(super) peer: Option<SocketAddr>,
    pub(super) names: Vec<PageName>,
    pub(super) purpose: Purpose,
    /// The process that asked, and its model's cache groups.
    pub(super) instance: u64,
    pub(super) paging: Paging,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Load(LoadId),
    Start(JobKey),
    Prefetch(JobKey),
}

/// The pages that a sequence needs in order to start after all of `chain`.
pub(super) fn names_for(paging: &Paging, chain: &[PageHash]) -> Vec<PageName> {
    let mut names = Vec::new();
    for (group, group_paging) in paging.groups().iter().enumerate() {
        let indices = group_paging.seen(chain.len()).into_iter().flatten();
        names.extend(indices.map(|index| PageName { hash: chain[index], group }));
    }
    names
}

/// What can go wrong with a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fault {
    Lost,
    /// Later than a router waits for a prefetch.
    Late,
    Cut,
    Corrupt,
    SenderDies,
    ReceiverDies,
}

impl Fault {
    pub(super) const ALL: [Self; 6] =
        [Self::Lost, Self::Late, Self::Cut, Self::Corrupt, Self::SenderDies, Self::ReceiverDies];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Lost => "lost transfers",
            Self::Late => "late transfers",
            Self::Cut => "cut transfers",
            Self::Corrupt => "corrupt transfers",
            Self::SenderDies => "deaths of a sender",
            Self::ReceiverDies => "deaths of a receiver",
        }
    }

    /// Leaves of `pages`, which are not empty, what arrives.
    pub(super) fn damage(self, pages: &mut Vec<Page>, random: &mut StdRng) {
        let place = random.random_range(0..pages.len());
        match self {
            Self::Lost => pages.clear(),
            Self::Cut | Self::SenderDies => pages.truncate(place),
            Self::Corrupt => pages[place].entries.choose_mut(random).unwrap().token.0 ^= 1,
            Self::Late | Self::ReceiverDies => {}
        }
    }
}

/// Holds the pages that the pool evicted last.
pub(super) struct HostTier {
    pub(super) capacity: usize,
    paging: Paging,
    pages: Mutex<VecDeque<Page>>,
    events: Mutex<Vec<PageEvent>>,
}

impl HostTier {
    pub(super) fn new(capacity: usize, paging: Paging) -> Self {
        Self { capacity, paging, pages: Mutex::default(), events: Mutex::default() }
    }

    pub(super) fn read(&self, name: PageName) -> Option<Page> {
        self.pages.lock().unwrap().iter().find(|page| page.name == name).cloned()
    }

    pub(super) fn reported(&self) -> Vec<u64> {
        self.pages.lock().unwrap().iter().filter_map(|page| self.reported_as(page.name)).collect()
    }

    pub(super) fn take_events(&self) -> Vec<PageEvent> {
        std::mem::take(&mut self.events.lock().unwrap())
    }

    fn reported_as(&self, name: PageName) -> Option<u64> {
        Some(name.hash.short() ^ self.paging.groups()[name.group].report_mask?)
    }
}

impl TierIndex for HostTier {
    fn holds(&self, name: PageName) -> bool {
        self.read(name).is_some()
    }
}

impl Tiers<ToyDevice> for HostTier {
    fn stored(&self, _: &mut ToyDevice, _: &[CachedPage]) -> Result<(), DeviceError> {
        Ok(())
    }

    fn evicting(&self, device: &mut ToyDevice, evicted: &[CachedPage]) -> Result<(), DeviceError> {
        for &CachedPage { name, id } in evicted.iter().filter(|page| !self.holds(page.name)) {
            let (mut pages, mut events) = (self.pages.lock().unwrap(), self.events.lock().unwrap());
            pages.push_back(Page::new(name, device.page(id).to_vec()));
            events.extend(self.reported_as(name).map(|page| PageEvent::Stored(Tier::Host, page)));
            if pages.len() > self.capacity {
                let oldest = pages.pop_front().unwrap();
                events.extend(self.reported_as(oldest.name).map(|page| PageEvent::Evicted(Tier::Host, page)));
            }
        }
        Ok(())
    }
}
