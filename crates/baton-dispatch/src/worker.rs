//! One worker as this router sees it: its last report, and what was sent to it since.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_core::{CacheKind, Capacity, Load, Paging, Priority, Role, Tier, TierPages};

use crate::adapters::Adapters;
use crate::cost::{Claim, Demand, Estimate, Outlook, Standing};
use crate::footprint::Footprint;
use crate::search::Search;
use crate::{Request, WorkerId};

/// What a worker says of itself in its hello.
#[derive(Clone, Debug, Default)]
pub struct WorkerSpec {
    /// Names its process, which may link more than once.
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

    /// Whether pages can travel between the two. Only an equal fingerprint promises equal bits.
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

/// Names the workers that can fetch pages from each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PeerGroup(pub(crate) u64);

/// A job that was sent to a worker, or soon will be.
#[derive(Clone, Copy, Debug)]
struct Sent {
    id: u64,
    priority: Priority,
    claim: Claim,
}

/// A request that a worker has refused, and the class that it was sent in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refused {
    pub(crate) serial: u64,
    pub(crate) priority: Priority,
}

#[derive(Debug)]
pub(crate) struct Worker {
    pub(crate) id: WorkerId,
    /// The most tokens of one sequence.
    pub(crate) longest: usize,
    pub(crate) link_version: u32,
    takes_adapters: bool,
    pub(crate) draining: bool,
    /// `None` if its pages do not travel.
    pub(crate) peer_group: Option<PeerGroup>,
    pub(crate) role: Role,
    /// Whether it only prefills, and has a decoder to hand generations to.
    pub(crate) hands_off: bool,
    /// Of the reported load, with the unanswered and the expected jobs counted in.
    pub(crate) outlook: Outlook,
    /// What the requests that the last plan holds back for this worker will take.
    pub(crate) reserved: Claim,
    /// The first of those requests.
    pub(crate) awaited: Option<(Priority, Claim)>,
    pub(crate) books: Box<Books>,
}

/// What a placement does not read for every worker, kept out of its way.
#[derive(Debug)]
pub(crate) struct Books {
    /// With the latest load.
    pub(crate) spec: WorkerSpec,
    footprint: Footprint,
    /// The request that each of this router's jobs belongs to, by the job's id.
    pub(crate) jobs: BTreeMap<u64, u64>,
    unanswered: Vec<Sent>,
    /// What it will take for the pages that it is fetching, by the id of their job or prefetch. Its load lacks that.
    expected: Vec<Sent>,
    /// In the update that is being read.
    pub(crate) refused: Vec<Refused>,
    /// Until then it is sent no request that it has refused. Many of those could otherwise take every turn.
    pub(crate) retries_at: Duration,
    pub(crate) adapters: Adapters,
    /// Whether this router has asked it to switch its weights.
    pub(crate) is_switching: bool,
}

impl Worker {
    pub(crate) fn new(id: WorkerId, mut spec: WorkerSpec, peer_group: Option<PeerGroup>) -> Self {
        spec.capacity.page_tokens = spec.capacity.page_tokens.max(1);
        let footprint = Footprint::of(&spec);
        Self {
            id,
            longest: spec.longest_sequence(),
            link_version: spec.link_version,
            takes_adapters: spec.adapter_slots > 0,
            draining: spec.draining,
            peer_group,
            role: spec.role,
            hands_off: false,
            outlook: Outlook::new(&spec, footprint, &spec.load),
            reserved: Claim::default(),
            awaited: None,
            books: Box::new(Books {
                adapters: Adapters::new(spec.adapter_slots),
                is_switching: false,
                spec,
                footprint,
                jobs: BTreeMap::new(),
                unanswered: Vec::new(),
                expected: Vec::new(),
                refused: Vec::new(),
                retries_at: Duration::ZERO,
            }),
        }
    }

    pub(crate) fn report(&mut self, load: Load) {
        self.books.spec.load = load;
        self.recount();
    }

    pub(crate) fn send(&mut self, id: u64, serial: u64, priority: Priority, claim: Claim) {
        self.books.jobs.insert(id, serial);
        self.books.unanswered.push(Sent { id, priority, claim });
        self.recount();
    }

    /// Stops adding a job to the reported load, which either includes it now or never will.
    pub(crate) fn answered(&mut self, id: u64) {
        self.books.unanswered.retain(|sent| sent.id != id);
        self.recount();
    }

    /// Counts a job in its load while it prefetches that job's pages.
    pub(crate) fn expect(&mut self, prefetch: u64, priority: Priority, claim: Claim) {
        self.books.expected.push(Sent { id: prefetch, priority, claim });
        self.recount();
    }

    /// Goes on counting the pages of an unanswered job, which takes them only once its fetch has ended.
    pub(crate) fn expect_pages_of(&mut self, id: u64) {
        if let Some(&sent) = self.books.unanswered.iter().find(|sent| sent.id == id) {
            self.books
                .expected
                .push(Sent { claim: Claim { pages: sent.claim.pages, ..Claim::default() }, ..sent });
        }
    }

    pub(crate) fn no_longer_expect(&mut self, id: u64) {
        if self.books.expected.extract_if(.., |expected| expected.id == id).count() > 0 {
            self.recount();
        }
    }

    pub(crate) fn page_tokens(&self) -> u32 {
        self.outlook.capacity.page_tokens
    }

    /// The requests whose jobs it has accepted.
    pub(crate) fn accepted(&self) -> Vec<u64> {
        let is_answered = |id: u64| self.books.unanswered.iter().all(|sent| sent.id != id);
        self.books.jobs.iter().filter(|(id, _)| is_answered(**id)).map(|(_, &serial)| serial).collect()
    }

    pub(crate) fn unanswered(&self) -> usize {
        self.books.unanswered.len()
    }

    /// Whether it has the pool, the link version and the slots for this request, draining or not.
    pub(crate) fn can_run(&self, request: &Request) -> bool {
        request.max_length as usize <= self.longest
            && request.link_version <= self.link_version
            && (self.takes_adapters || request.adapter.is_none())
    }

    /// Whether it could start this request once it has room.
    pub(crate) fn can_take(&self, request: &Request) -> bool {
        !self.draining && self.can_run(request)
    }

    /// Whether it has room for a start of this class now, and no earlier request waits for it.
    pub(crate) fn is_open(&self, priority: Priority) -> bool {
        self.awaited.is_none() && self.outlook.has_room(priority)
    }

    #[inline]
    pub(crate) fn estimate(&self, demand: &Demand, search: &Search) -> Estimate {
        let standing = Standing {
            held_pages: search.matches.expected(self.id.slot),
            source: search.source_for(self),
            encoder_cost: &self.books.spec.load.encoder_cost,
            reserved: self.reserved,
            open: self.is_open(demand.priority),
            role: self.role,
            hands_off: self.hands_off,
        };
        let mut estimate = self.outlook.estimate(demand, standing);
        if let Some(pages) = search.matches.unsnapshotted(self.id.slot) {
            estimate.cost -= self.outlook.worth_of_snapshot(demand, pages, &estimate);
        }
        if let Some(adapter) = &demand.adapter {
            let stream_seconds = demand.usual_output_tokens * self.outlook.decode_step;
            let cost =
                self.books.adapters.cost(adapter, self.books.spec.load.copy_rates.adapter, stream_seconds);
            estimate.adapter_load = cost.load;
            estimate.first_token += cost.load;
            estimate.cost += cost.load + cost.crowding;
        }
        estimate
    }

    fn recount(&mut self) {
        let mut load = self.books.spec.load;
        for Sent { priority, claim, .. } in self.books.unanswered.iter().chain(&self.books.expected) {
            let class = &mut load.classes[*priority as usize];
            class.running = class.running.saturating_add(claim.sequences);
            class.context_tokens = class.context_tokens.saturating_add(claim.context_tokens as u64);
            class.prefill_seconds += claim.prefill_seconds;
            load.used_pages = load.used_pages.saturating_add(claim.pages);
        }
        self.outlook = Outlook::new(&self.books.spec, self.books.footprint, &load);
    }
}
