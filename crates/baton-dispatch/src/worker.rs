//! One worker as this router sees it: its last report, and what was sent to it since.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_core::{Load, Priority, Role};

use crate::adapters::Adapters;
use crate::cost::{Claim, Demand, Estimate, LoadSummary, WorkerContext};
use crate::footprint::Footprint;
use crate::reuse::FetchSource;
use crate::search::PrefixSearch;
use crate::worker_spec::{PeerGroup, WorkerSpec};
use crate::{Request, WorkerId};

/// A job that was sent to a worker, or soon will be.
#[derive(Clone, Copy, Debug)]
struct SentJob {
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

/// The fields that every placement reads for every worker. The others are boxed, so that a scan of the fleet touches
/// little memory.
#[derive(Debug)]
pub(crate) struct Worker {
    pub(crate) id: WorkerId,
    /// The most tokens of one sequence.
    pub(crate) longest: usize,
    pub(crate) link_version: u32,
    takes_adapters: bool,
    pub(crate) draining: bool,
    /// `None` if it shares no pages with other workers.
    pub(crate) peer_group: Option<PeerGroup>,
    pub(crate) role: Role,
    /// Whether it only prefills, and has a decoder to hand generations to.
    pub(crate) hands_off: bool,
    /// The reported load, plus the jobs that the worker has not answered yet or is fetching pages for.
    pub(crate) load_summary: LoadSummary,
    /// What the requests that the last plan holds back for this worker will take.
    pub(crate) reserved: Claim,
    /// The class and the claim of the first request that is held back for this worker.
    pub(crate) first_held: Option<(Priority, Claim)>,
    pub(crate) details: Box<WorkerDetails>,
}

/// The fields of a [`Worker`] that a placement seldom reads.
#[derive(Debug)]
pub(crate) struct WorkerDetails {
    /// The worker's hello, with its latest load.
    pub(crate) spec: WorkerSpec,
    footprint: Footprint,
    /// For each of this router's jobs on the worker, by the job's id, the serial of its request.
    pub(crate) jobs: BTreeMap<u64, u64>,
    /// The jobs that the worker has neither accepted nor refused yet.
    unanswered: Vec<SentJob>,
    /// The jobs and prefetches whose pages the worker is fetching. Its reported load does not include those pages
    /// yet.
    expected: Vec<SentJob>,
    /// The refusals in the update that is being applied.
    pub(crate) refused: Vec<Refused>,
    /// Until this time the worker is sent no request that it has refused. Many such requests could otherwise take
    /// every turn.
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
            load_summary: LoadSummary::new(&spec, footprint, &spec.load),
            reserved: Claim::default(),
            first_held: None,
            details: Box::new(WorkerDetails {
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
        self.details.spec.load = load;
        self.recount();
    }

    pub(crate) fn send(&mut self, id: u64, serial: u64, priority: Priority, claim: Claim) {
        self.details.jobs.insert(id, serial);
        self.details.unanswered.push(SentJob { id, priority, claim });
        self.recount();
    }

    /// Stops adding a job to the reported load, which either includes it now or never will.
    pub(crate) fn answered(&mut self, id: u64) {
        self.details.unanswered.retain(|sent| sent.id != id);
        self.recount();
    }

    /// Counts a job in its load while it prefetches that job's pages.
    pub(crate) fn expect(&mut self, prefetch: u64, priority: Priority, claim: Claim) {
        self.details.expected.push(SentJob { id: prefetch, priority, claim });
        self.recount();
    }

    /// Goes on counting the pages of an unanswered job, which takes them only once its fetch has ended.
    pub(crate) fn expect_pages_of(&mut self, id: u64) {
        if let Some(&sent) = self.details.unanswered.iter().find(|sent| sent.id == id) {
            self.details
                .expected
                .push(SentJob { claim: Claim { pages: sent.claim.pages, ..Claim::default() }, ..sent });
        }
    }

    pub(crate) fn no_longer_expect(&mut self, id: u64) {
        if self.details.expected.extract_if(.., |expected| expected.id == id).count() > 0 {
            self.recount();
        }
    }

    pub(crate) fn page_tokens(&self) -> u32 {
        self.load_summary.capacity.page_tokens
    }

    /// The requests whose jobs it has accepted.
    pub(crate) fn accepted(&self) -> Vec<u64> {
        let is_answered = |id: u64| self.details.unanswered.iter().all(|sent| sent.id != id);
        self.details.jobs.iter().filter(|(id, _)| is_answered(**id)).map(|(_, &serial)| serial).collect()
    }

    pub(crate) fn unanswered(&self) -> usize {
        self.details.unanswered.len()
    }

    /// Whether the worker has the KV pool, the link version and the adapter slots for this request, draining or not.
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
        self.first_held.is_none() && self.load_summary.has_room(priority)
    }

    /// The peer that this worker would fetch a request's pages from.
    #[inline]
    pub(crate) fn fetch_source<'a>(&self, search: &'a PrefixSearch) -> Option<&'a FetchSource> {
        search.source_for(self.id.number, self.peer_group)
    }

    /// What a request would cost on this worker.
    #[inline]
    pub(crate) fn estimate(&self, demand: &Demand, search: &PrefixSearch) -> Estimate {
        let context = WorkerContext {
            held_pages: search.matches.expected(self.id.number),
            source: self.fetch_source(search),
            encoder_cost: &self.details.spec.load.encoder_cost,
            reserved: self.reserved,
            open: self.is_open(demand.priority),
            role: self.role,
            hands_off: self.hands_off,
        };
        let mut estimate = self.load_summary.estimate(demand, context);
        if let Some(pages) = search.matches.unsnapshotted(self.id.number) {
            estimate.cost -= self.load_summary.worth_of_snapshot(demand, pages, &estimate);
        }
        if let Some(adapter) = &demand.adapter {
            let stream_seconds = demand.usual_output_tokens * self.load_summary.decode_step;
            let cost = self.details.adapters.cost(
                adapter,
                self.details.spec.load.copy_rates.adapter,
                stream_seconds,
            );
            estimate.adapter_load = cost.load;
            estimate.first_token += cost.load;
            estimate.cost += cost.load + cost.crowding;
        }
        estimate
    }

    /// Recomputes `load_summary`.
    fn recount(&mut self) {
        let mut load = self.details.spec.load;
        for SentJob { priority, claim, .. } in self.details.unanswered.iter().chain(&self.details.expected) {
            let class = &mut load.classes[*priority as usize];
            class.running = class.running.saturating_add(claim.sequences);
            class.context_tokens = class.context_tokens.saturating_add(claim.context_tokens as u64);
            class.prefill_seconds += claim.prefill_seconds;
            load.used_pages = load.used_pages.saturating_add(claim.pages);
        }
        self.load_summary = LoadSummary::new(&self.details.spec, self.details.footprint, &load);
    }
}
