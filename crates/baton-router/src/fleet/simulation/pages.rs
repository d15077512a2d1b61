//! The toy model's pages outside the KV pool: in a host tier, and in transfers, which may go wrong.

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;
use std::sync::Mutex;

use baton_core::{PageEvent, PageHash, Paging, Tier};
use baton_engine::{CachedPage, DeviceError, JobKey, LoadId, PageName, PageReporter, TierIndex, Tiers};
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
    pub(super) wanted: Wanted,
    pub(super) purpose: Purpose,
    /// The process that asked, and its model's revision and cache groups.
    pub(super) instance: u64,
    pub(super) revision: String,
    pub(super) paging: Paging,
}

pub(super) enum Wanted {
    /// These pages of its own host tier.
    FromHost(Vec<PageName>),
    /// The longest prefix of each chain that the peer can make up with the pages that the worker `has`.
    FromPeer { peer: SocketAddr, chains: Vec<Vec<PageHash>>, has: HashSet<PageName> },
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Load(LoadId),
    Start(JobKey),
    Prefetch(JobKey),
}

impl Purpose {
    /// The name under which the tally counts its pages of this kind.
    pub(super) fn name(self, kind: PageKind) -> &'static str {
        match (self, kind) {
            (Self::Load(_), PageKind::Kv) => "loaded KV pages",
            (Self::Start(_), PageKind::Kv) => "fetched KV pages",
            (Self::Prefetch(_), PageKind::Kv) => "prefetched KV pages",
            (Self::Load(_), PageKind::Snapshot) => "loaded snapshot pages",
            (Self::Start(_), PageKind::Snapshot) => "fetched snapshot pages",
            (Self::Prefetch(_), PageKind::Snapshot) => "prefetched snapshot pages",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PageKind {
    Kv,
    Snapshot,
}

/// What can go wrong with a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fault {
    Lost,
    /// The pages arrive after the router has stopped waiting for a prefetch.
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

    /// Applies the fault to `pages`, which must not be empty.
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

/// Holds the pages that the pool evicted last. It drops them one at a time, so it may have part of a snapshot.
pub(super) struct HostTier {
    pub(super) capacity: usize,
    contents: Mutex<Contents>,
}

struct Contents {
    pages: VecDeque<Page>,
    reporter: PageReporter,
    events: Vec<PageEvent>,
}

impl HostTier {
    pub(super) fn new(capacity: usize, paging: &Paging) -> Self {
        let contents =
            Contents { pages: VecDeque::new(), reporter: PageReporter::new(paging), events: Vec::new() };
        Self { capacity, contents: Mutex::new(contents) }
    }

    pub(super) fn read(&self, name: PageName) -> Option<Page> {
        self.contents.lock().unwrap().pages.iter().find(|page| page.name == name).cloned()
    }

    pub(super) fn reported(&self) -> Vec<u64> {
        let Contents { pages, reporter, .. } = &*self.contents.lock().unwrap();
        pages.iter().filter_map(|page| reporter.reported_as(page.name)).collect()
    }

    pub(super) fn take_events(&self) -> Vec<PageEvent> {
        std::mem::take(&mut self.contents.lock().unwrap().events)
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
            let Contents { pages, reporter, events } = &mut *self.contents.lock().unwrap();
            pages.push_back(Page::new(name, device.pool.page(id).to_vec()));
            events.extend(reporter.insert(name).map(|page| PageEvent::Stored(Tier::Host, page)));
            if pages.len() > self.capacity {
                let oldest = pages.pop_front().unwrap();
                events.extend(reporter.remove(oldest.name).map(|page| PageEvent::Evicted(Tier::Host, page)));
            }
        }
        Ok(())
    }
}
