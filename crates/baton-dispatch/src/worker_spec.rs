//! What a worker says of itself in its hello.

use baton_core::{CacheKind, Capacity, Load, Paging, Role, Tier, TierPages};

/// A worker's model, sizes and abilities.
#[derive(Clone, Debug, Default)]
pub struct WorkerSpec {
    /// Identifies its process, which may link more than once.
    pub instance: u64,
    /// The newest version of the link that it knows.
    pub link_version: u32,
    /// Whether it can be asked to accept a job while it drains.
    pub accepts_while_draining: bool,
    /// Whether it fetches pages from other workers, and serves them its own.
    pub shares_pages: bool,
    /// Which part of a generation it is meant for.
    pub role: Role,
    /// Its model's revision.
    pub revision: String,
    /// Empty if it cannot promise batch invariance.
    pub fingerprint: String,
    /// Its sizes.
    pub capacity: Capacity,
    /// The most pages that each of its lower tiers holds.
    pub tier_capacity: TierPages,
    /// The bytes of one cache group's page.
    pub page_bytes: u64,
    /// The most pages that a sequence holds, if windows make any length fit the pool.
    pub window_pages: Option<u32>,
    /// The operator's limit on the tokens of a sequence.
    pub max_length: Option<u32>,
    /// What each of its model's cache groups keeps. Empty from an earlier release, whose models have one.
    pub cache_groups: Vec<CacheKind>,
    /// How many adapters its device holds at once. With 0, it takes none.
    pub adapter_slots: u32,
    /// Its load and speed.
    pub load: Load,
    /// Whether it refuses new jobs.
    pub draining: bool,
}

impl WorkerSpec {
    /// The tokens of the longest sequence that it takes, or `usize::MAX` if it takes any.
    pub fn longest_sequence(&self) -> usize {
        let by_pool = match self.window_pages {
            Some(_) => usize::MAX,
            None => self.paging().longest_sequence(self.capacity.pages),
        };
        self.max_length.map_or(by_pool, |length| by_pool.min(length as usize))
    }

    /// The last of its tiers that can hold a page.
    pub fn slowest_tier(&self) -> Tier {
        match self.tier_capacity {
            TierPages { disk: 1.., .. } => Tier::Disk,
            TierPages { host: 1.., .. } => Tier::Host,
            _ => Tier::Device,
        }
    }

    /// Whether the two workers can fetch pages from each other. Only an equal fingerprint guarantees equal bits.
    pub(crate) fn is_peer_of(&self, other: &Self) -> bool {
        self.shares_pages
            && other.shares_pages
            && !self.fingerprint.is_empty()
            && self.fingerprint == other.fingerprint
            && self.paging() == other.paging()
    }

    pub(crate) fn paging(&self) -> Paging {
        Paging::new(self.capacity.page_tokens.max(1), &self.cache_groups)
    }
}

/// Identifies a set of workers that can fetch pages from each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PeerGroup(pub(crate) u64);
