//! The workers of one model revision, and the requests that wait for them or run on them.

mod admission;
mod entry;
mod expiry;
mod hit_rate;
mod hot_prefixes;
mod losses;
mod moves;
mod plan;
mod refusals;
mod roles;
mod search;
mod spills;

use std::collections::BTreeSet;
use std::time::Duration;

use baton_core::{Error, Load, PageEvent, Priority, Tier};
use hashbrown::HashMap;

use self::entry::PlacedJob;
pub(crate) use self::entry::RequestEntry;
use self::hit_rate::HitRate;
use self::hot_prefixes::HotPrefixes;
pub use self::losses::LinkEnd;
pub(crate) use self::losses::Losses;
use self::moves::Prefetches;
use self::refusals::Refusals;
use crate::adapters::{AdapterDemand, AdapterUseCounts};
use crate::cost::{Claim, Demand, StreamCounts};
use crate::fair_queue::QueueEntry;
use crate::index::PrefixIndex;
use crate::queue::ClassQueues;
use crate::search::PrefixSearch;
use crate::worker::Worker;
use crate::worker_spec::{PeerGroup, WorkerSpec};
use crate::{Request, Ticket, WorkerId};

/// Ends the message of an error after which a call may go on. Only a gRPC stream has a resume token.
pub const RETRY_ADVICE: &str = "retry, with resume if the call has a resume token";
/// How soon the queue is planned again after a plan that left requests waiting, unless a worker gets room first.
const REPLAN_INTERVAL: Duration = Duration::from_millis(50);
/// The initial guess at a generation's output tokens. The first few generations that end replace it.
const FIRST_OUTPUT_GUESS: f64 = 128.0;
/// The generations that the mean output length is taken over.
const OUTPUT_WINDOW: f64 = 256.0;

/// The workers and requests of one model revision. The modules beside this one add its methods, one topic each.
#[derive(Debug)]
pub(crate) struct RevisionState {
    pub(crate) id: u64,
    pub(crate) name: String,
    /// By their number in the index.
    pub(crate) workers: Vec<Option<Worker>>,
    pub(crate) index: PrefixIndex,
    /// Rises whenever a search of the index could give another result.
    pub(crate) index_version: u64,
    /// The admitted requests, by the serials of their tickets.
    pub(crate) entries: HashMap<u64, RequestEntry>,
    pub(crate) queue: ClassQueues,
    /// When the queue is next worth planning.
    pub(crate) plan_at: Option<Duration>,
    /// The waiting requests that fail at some time, by that time.
    pub(crate) expiries: BTreeSet<(Duration, u64)>,
    pub(crate) worker_wait: Duration,
    /// When a worker last began or ended a switch of weights. No wait for a worker counts from earlier than this.
    pub(crate) waits_from: Duration,
    /// Whether any worker is not draining.
    pub(crate) has_ready_worker: bool,
    /// Whether no worker of this revision is expected any more, so that nothing waits for one.
    pub(crate) retired: bool,
    /// Since when new requests have had to wait. Kept only while its model has other revisions.
    pub(crate) backed_up_since: Option<Duration>,
    /// The number of requests for each adapter.
    pub(crate) adapter_requests: AdapterUseCounts,
    /// The running sequences, as of the last plan.
    pub(crate) streams: StreamCounts,
    pub(crate) hit_rate: HitRate,
    pub(crate) prefetches: Prefetches,
    pub(crate) hot_prefixes: HotPrefixes,
    /// The mean output tokens of recent generations.
    usual_output: f64,
    ended_generations: f64,
}

impl RevisionState {
    pub(crate) fn new(id: u64, name: &str, worker_wait: Duration) -> Self {
        Self {
            id,
            name: name.to_owned(),
            workers: Vec::new(),
            index: PrefixIndex::default(),
            index_version: 0,
            entries: HashMap::new(),
            queue: ClassQueues::default(),
            plan_at: None,
            expiries: BTreeSet::new(),
            worker_wait,
            waits_from: Duration::ZERO,
            has_ready_worker: false,
            retired: false,
            backed_up_since: None,
            adapter_requests: AdapterUseCounts::default(),
            streams: StreamCounts::default(),
            hit_rate: HitRate::default(),
            prefetches: Prefetches::default(),
            hot_prefixes: HotPrefixes::default(),
            usual_output: FIRST_OUTPUT_GUESS,
            ended_generations: 1.0,
        }
    }

    pub(crate) fn ticket(&self, serial: u64) -> Ticket {
        Ticket { serial, revision_id: self.id }
    }

    pub(crate) fn workers(&self) -> impl Iterator<Item = &Worker> + Clone {
        self.workers.iter().flatten()
    }

    /// The worker with this id. `None` if it is gone, even if another worker now has its number.
    pub(crate) fn worker(&self, id: WorkerId) -> Option<&Worker> {
        self.workers.get(usize::from(id.number))?.as_ref().filter(|worker| worker.id == id)
    }

    fn worker_at(&self, number: u16) -> Option<&Worker> {
        self.workers[usize::from(number)].as_ref()
    }

    pub(crate) fn worker_mut(&mut self, id: WorkerId) -> Option<&mut Worker> {
        self.workers.get_mut(usize::from(id.number))?.as_mut().filter(|worker| worker.id == id)
    }

    pub(crate) fn has_ready_worker_for(&self, entry: &RequestEntry) -> bool {
        self.workers().any(|worker| !worker.draining && entry.can_run_on(worker))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.workers().next().is_none()
    }

    pub(crate) fn add_worker(
        &mut self,
        now: Duration,
        serial: u64,
        spec: WorkerSpec,
        pages: [&[u64]; 3],
    ) -> WorkerId {
        let number = self.workers.iter().position(Option::is_none).unwrap_or_else(|| {
            self.workers.push(None);
            self.workers.len() - 1
        });
        let id = WorkerId { serial, revision_id: self.id, number: number as u16 };
        self.forget_death(spec.instance);
        self.index.add_worker(id.number, &spec.paging(), spec.slowest_tier());
        let peer_group = match self.workers().find(|other| spec.is_peer_of(&other.details.spec)) {
            Some(peer) => peer.peer_group,
            // A worker that cannot share pages is not even its own peer, and gets no group.
            None => spec.is_peer_of(&spec).then_some(PeerGroup(serial)),
        };
        self.workers[number] = Some(Worker::new(id, spec, peer_group));
        for tier in Tier::ALL {
            for &page in pages[tier as usize] {
                self.index.apply(id.number, PageEvent::Stored(tier, page));
            }
        }
        self.fleet_changed(now);
        id
    }

    pub(crate) fn update_worker(&mut self, id: WorkerId, pages: &[PageEvent], load: Load) {
        let Some(worker) = self.worker_mut(id) else { return };
        let open_classes = |worker: &Worker| {
            Priority::ALL.into_iter().filter(|&class| worker.load_summary.has_room(class)).count()
        };
        let before = open_classes(worker);
        worker.report(load);
        let fits_first_held = worker.first_held.is_some_and(|(priority, claim)| {
            worker.load_summary.has_room(priority)
                && worker.load_summary.shortage(priority, claim, Claim::default()) == 0.0
        });
        if open_classes(worker) > before || fits_first_held {
            self.plan_soon();
        }
        for &event in pages {
            self.index.apply(id.number, event);
        }
        self.index_version += u64::from(!pages.is_empty());
    }

    /// Records that a worker has begun or stopped draining. Its requests are queued to move, or stay after all.
    pub(crate) fn set_draining(&mut self, now: Duration, id: WorkerId, draining: bool) {
        let Some(worker) = self.worker_mut(id).filter(|worker| worker.draining != draining) else { return };
        worker.draining = draining;
        for serial in worker.details.jobs.values().copied().collect::<Vec<_>>() {
            if let Some(job) = self.entries.get_mut(&serial).and_then(|entry| entry.job.as_mut()) {
                job.stays = false;
            }
            self.review_move(now, serial);
        }
        self.fleet_changed(now);
    }

    pub(crate) fn set_retired(&mut self, now: Duration, retired: bool) {
        if self.retired != retired {
            self.retired = retired;
            self.fleet_changed(now);
        }
    }

    /// Whether a suspect runs on this worker.
    pub(crate) fn holds_suspect(&self, worker: &Worker) -> bool {
        let mut held = worker.details.jobs.values().filter_map(|serial| self.entries.get(serial));
        held.any(|entry| entry.losses.is_suspect())
    }

    pub(crate) fn demand<'a>(
        &self,
        request: &'a Request,
        priority: Priority,
        gained_tokens: u32,
    ) -> Demand<'a> {
        let allowed = request.max_length.saturating_sub(request.prompt_tokens);
        Demand {
            priority,
            prompt_tokens: request.prompt_tokens,
            cacheable_tokens: request.cacheable_tokens.min(request.prompt_tokens),
            tiles: &request.tiles,
            sequences: request.sequences,
            given_tokens: request.resumed_tokens.saturating_add(gained_tokens),
            output_tokens: self.usual_output.min(allowed.into()),
            usual_output_tokens: self.usual_output,
            hit_rate: self.hit_rate.get(),
            streams: self.streams,
            mean_queued: self.queue[request.priority].len().saturating_sub(1) as f64
                / self.workers.len().max(1) as f64,
            adapter: request
                .adapter
                .map(|need| AdapterDemand { need, requests: self.adapter_requests.of(need.digest) }),
        }
    }

    pub(crate) fn insert(
        &mut self,
        now: Duration,
        request: Request,
        place: QueueEntry,
        weight: f64,
        search: PrefixSearch,
    ) {
        let serial = place.serial;
        self.queue[request.priority].join(&place.tenant, weight);
        if let Some(need) = request.adapter {
            self.adapter_requests.add(need.digest);
        }
        let entry = RequestEntry {
            request,
            place,
            job: None,
            output_tokens: 0,
            accepted: false,
            losses: Losses::default(),
            refusals: Refusals::default(),
            avoided: Vec::new(),
            source_error: None,
            left: None,
            stranded_since: None,
            expires: None,
            search: Some(search),
            held_since: None,
        };
        self.entries.insert(serial, entry);
        self.enqueue(now, serial, false);
    }

    /// Removes a request, whatever its state. The entry that is returned still has its last job in `job`.
    pub(crate) fn remove(&mut self, serial: u64) -> Option<RequestEntry> {
        self.dequeue(serial);
        let job = self.end_job(serial);
        let entry = RequestEntry { job, ..self.entries.remove(&serial)? };
        self.queue[entry.request.priority].leave(&entry.place.tenant);
        if let Some(need) = entry.request.adapter {
            self.adapter_requests.remove(need.digest);
        }
        if entry.output_tokens > 0 {
            self.ended_generations = OUTPUT_WINDOW.min(self.ended_generations + 1.0);
            let output = f64::from(entry.output_tokens) / f64::from(entry.request.sequences.max(1));
            self.usual_output += (output - self.usual_output) / self.ended_generations;
        }
        Some(entry)
    }

    /// Forgets a request's job on its worker, and returns that job.
    pub(crate) fn end_job(&mut self, serial: u64) -> Option<PlacedJob> {
        let entry = self.entries.get_mut(&serial)?;
        let job = entry.job.take()?;
        // A search from now on must not take the worker to be generating.
        entry.search.take_if(|_| job.has_token);
        if let Some(worker) = &mut self.workers[usize::from(job.worker_number)] {
            worker.details.jobs.remove(&job.id);
            worker.answered(job.id);
            worker.no_longer_expect(job.id);
            if let Some(need) = entry.request.adapter {
                worker.details.adapters.jobs.remove(need.digest);
            }
        }
        if let Some(prefetch) = job.moving.awaited {
            self.forget_prefetch(prefetch);
        }
        self.index.end_credit(job.id);
        self.index_version += 1;
        self.plan_soon();
        Some(job)
    }

    /// Queues a request again because its worker will not run it, and refunds what its tenant was charged for that
    /// start.
    pub(crate) fn take_back(&mut self, now: Duration, serial: u64) {
        let Some(job) = self.end_job(serial) else { return };
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        self.queue[entry.request.priority].charge(&entry.place.tenant, -job.charged);
        entry.place.hand_off &= entry.accepted;
        self.enqueue(now, serial, false);
    }

    /// Takes a request back from a worker that cannot read its adapter, and keeps it away from that worker.
    pub(crate) fn avoid_worker(&mut self, now: Duration, serial: u64, id: WorkerId, error: &Error) {
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        entry.avoided.push(id);
        entry.source_error.get_or_insert_with(|| error.clone());
        if let Some(need) = entry.request.adapter
            && let Some(worker) = self.worker_mut(id)
        {
            worker.details.adapters.note_failed_read(need.digest);
        }
        self.take_back(now, serial);
    }

    /// Puts a request in the queue at its old position. With `hand_off`, it goes ahead of new work from now on.
    pub(crate) fn enqueue(&mut self, now: Duration, serial: u64, hand_off: bool) {
        self.dequeue(serial);
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        entry.place.hand_off |= hand_off;
        self.queue[entry.request.priority].insert(entry.place.clone());
        self.set_expiry(now, serial);
        self.plan_soon();
    }

    pub(crate) fn dequeue(&mut self, serial: u64) {
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        if self.queue[entry.request.priority].remove(serial).is_some() {
            // Another request may use what was held for this one.
            self.plan_at = Some(Duration::ZERO);
        }
        entry.stranded_since = None;
        entry.held_since = None;
        if let Some(expires) = entry.expires.take() {
            self.expiries.remove(&(expires, serial));
        }
    }

    pub(crate) fn plan_soon(&mut self) {
        self.plan_at = (self.queue.len() > 0).then_some(Duration::ZERO);
    }

    /// Brings everything up to date that depends on which workers there are and whether they drain.
    pub(crate) fn fleet_changed(&mut self, now: Duration) {
        self.index_version += 1;
        self.plan_soon();
        let has_ready_worker = self.workers().any(|worker| !worker.draining);
        self.has_ready_worker = has_ready_worker;
        self.assign_roles(now);
        let places = self.queue.classes().iter().flat_map(|class| class.places());
        for serial in places.map(|place| place.serial).collect::<Vec<_>>() {
            self.set_expiry(now, serial);
        }
    }
}
