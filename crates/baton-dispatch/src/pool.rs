//! The workers of one model revision, and the requests that wait for them or run on them.

use std::collections::BTreeSet;
use std::time::Duration;

use baton_core::{Load, PageEvent, Priority, Tier};
use hashbrown::HashMap;

use crate::adapters::{AdapterDemand, Uses};
use crate::cost::{Claim, Demand, Streams};
use crate::entry::{Entry, Run};
use crate::fair_queue::Place;
use crate::hit_rate::HitRate;
use crate::hot_prefixes::HotPrefixes;
use crate::index::PrefixIndex;
use crate::losses::Losses;
use crate::moves::Prefetches;
use crate::queue::Queue;
use crate::refusals::Refusals;
use crate::search::Search;
use crate::worker::{PeerGroup, Worker, WorkerSpec};
use crate::{Request, Ticket, WorkerId};

/// A guess at the length of a generation, which the first few that end replace.
const FIRST_OUTPUT_GUESS: f64 = 128.0;
/// The generations that the mean output length is taken over.
const OUTPUT_WINDOW: f64 = 256.0;

#[derive(Debug)]
pub(crate) struct Pool {
    pub(crate) id: u64,
    pub(crate) revision: String,
    /// By their number in the index.
    pub(crate) workers: Vec<Option<Worker>>,
    pub(crate) index: PrefixIndex,
    /// Rises whenever a search of the index could give another result.
    pub(crate) index_version: u64,
    /// By serial.
    pub(crate) entries: HashMap<u64, Entry>,
    pub(crate) queue: Queue,
    /// When the queue is next worth planning.
    pub(crate) plan_at: Option<Duration>,
    /// The waiting requests that fail at some time, by that time.
    pub(crate) expiries: BTreeSet<(Duration, u64)>,
    pub(crate) worker_wait: Duration,
    /// A wait for a worker counts from then at the earliest, which is when the latest switch ended.
    pub(crate) waits_from: Duration,
    /// Whether any worker is not draining.
    pub(crate) has_ready_worker: bool,
    /// Whether no worker of this revision is expected any more, so that nothing waits for one.
    pub(crate) retired: bool,
    /// Since when new requests have had to wait. Kept only while its model has other revisions.
    pub(crate) backed_up_since: Option<Duration>,
    /// The requests of each adapter.
    pub(crate) adapter_requests: Uses,
    /// As of the last plan.
    pub(crate) streams: Streams,
    pub(crate) hit_rate: HitRate,
    pub(crate) prefetches: Prefetches,
    pub(crate) hot_prefixes: HotPrefixes,
    usual_output: f64,
    ended_generations: f64,
}

impl Pool {
    pub(crate) fn new(id: u64, revision: &str, worker_wait: Duration) -> Self {
        Self {
            id,
            revision: revision.to_owned(),
            workers: Vec::new(),
            index: PrefixIndex::default(),
            index_version: 0,
            entries: HashMap::new(),
            queue: Queue::default(),
            plan_at: None,
            expiries: BTreeSet::new(),
            worker_wait,
            waits_from: Duration::ZERO,
            has_ready_worker: false,
            retired: false,
            backed_up_since: None,
            adapter_requests: Uses::default(),
            streams: Streams::default(),
            hit_rate: HitRate::default(),
            prefetches: Prefetches::default(),
            hot_prefixes: HotPrefixes::default(),
            usual_output: FIRST_OUTPUT_GUESS,
            ended_generations: 1.0,
        }
    }

    pub(crate) fn ticket(&self, serial: u64) -> Ticket {
        Ticket { serial, pool: self.id }
    }

    pub(crate) fn workers(&self) -> impl Iterator<Item = &Worker> + Clone {
        self.workers.iter().flatten()
    }

    /// `None` if the worker is gone, even though another may have its slot.
    pub(crate) fn worker(&self, id: WorkerId) -> Option<&Worker> {
        self.workers.get(usize::from(id.slot))?.as_ref().filter(|worker| worker.id == id)
    }

    pub(crate) fn worker_mut(&mut self, id: WorkerId) -> Option<&mut Worker> {
        self.workers.get_mut(usize::from(id.slot))?.as_mut().filter(|worker| worker.id == id)
    }

    pub(crate) fn has_ready_worker_for(&self, entry: &Entry) -> bool {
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
        let slot = self.workers.iter().position(Option::is_none).unwrap_or_else(|| {
            self.workers.push(None);
            self.workers.len() - 1
        });
        let id = WorkerId { serial, pool: self.id, slot: slot as u16 };
        self.forget_death(spec.instance);
        self.index.add_worker(id.slot, &spec.paging(), spec.slowest_tier());
        let peer_group = match self.workers().find(|other| spec.is_peer_of(&other.books.spec)) {
            Some(peer) => peer.peer_group,
            None => spec.is_peer_of(&spec).then_some(PeerGroup(serial)),
        };
        self.workers[slot] = Some(Worker::new(id, spec, peer_group));
        for tier in Tier::ALL {
            pages[tier as usize]
                .iter()
                .for_each(|&page| self.index.apply(id.slot, PageEvent::Stored(tier, page)));
        }
        self.fleet_changed(now);
        id
    }

    pub(crate) fn update_worker(&mut self, id: WorkerId, pages: &[PageEvent], load: Load) {
        let Some(worker) = self.worker_mut(id) else { return };
        let accepted = |worker: &Worker| {
            Priority::ALL.into_iter().filter(|&class| worker.outlook.has_room(class)).count()
        };
        let before = accepted(worker);
        worker.report(load);
        let awaited = worker.awaited.is_some_and(|(priority, claim)| {
            worker.outlook.has_room(priority)
                && worker.outlook.shortage(priority, claim, Claim::default()) == 0.0
        });
        if accepted(worker) > before || awaited {
            self.plan_soon();
        }
        pages.iter().for_each(|&event| self.index.apply(id.slot, event));
        self.index_version += u64::from(!pages.is_empty());
    }

    /// Queues a draining worker's requests to move, or keeps them where they are after all.
    pub(crate) fn set_draining(&mut self, now: Duration, id: WorkerId, draining: bool) {
        let Some(worker) = self.worker_mut(id).filter(|worker| worker.draining != draining) else { return };
        worker.draining = draining;
        for serial in worker.books.jobs.values().copied().collect::<Vec<_>>() {
            if let Some(run) = self.entries.get_mut(&serial).and_then(|entry| entry.run.as_mut()) {
                run.stays = false;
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
        let mut held = worker.books.jobs.values().filter_map(|serial| self.entries.get(serial));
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
        place: Place,
        weight: f64,
        search: Search,
    ) {
        let serial = place.serial;
        self.queue[request.priority].join(&place.tenant, weight);
        if let Some(need) = request.adapter {
            self.adapter_requests.add(need.digest);
        }
        let entry = Entry {
            request,
            place,
            run: None,
            output_tokens: 0,
            accepted: false,
            losses: Losses::default(),
            refusals: Refusals::default(),
            avoided: Vec::new(),
            source_error: None,
            left: None,
            stranded: None,
            expires: None,
            search: Some(search),
            held_since: None,
        };
        self.entries.insert(serial, entry);
        self.enqueue(now, serial, false);
    }

    /// The one way out of the pool, whatever state the request is in. Its entry keeps its last run.
    pub(crate) fn remove(&mut self, serial: u64) -> Option<Entry> {
        self.dequeue(serial);
        let run = self.end_run(serial);
        let entry = Entry { run, ..self.entries.remove(&serial)? };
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

    /// Takes a request off its worker's books.
    pub(crate) fn end_run(&mut self, serial: u64) -> Option<Run> {
        let entry = self.entries.get_mut(&serial)?;
        let run = entry.run.take()?;
        // A search from now on must not take the worker to be generating.
        entry.search.take_if(|_| run.has_token);
        if let Some(worker) = &mut self.workers[usize::from(run.slot)] {
            worker.books.jobs.remove(&run.id);
            worker.answered(run.id);
            worker.no_longer_expect(run.id);
            if let Some(need) = entry.request.adapter {
                worker.books.adapters.jobs.remove(need.digest);
            }
        }
        if let Some(prefetch) = run.moving.awaited {
            self.forget_prefetch(prefetch);
        }
        self.index.settle(run.id);
        self.index_version += 1;
        self.plan_soon();
        Some(run)
    }

    /// Queues a request again whose worker will not run it, and gives its tenant back what that start was charged.
    pub(crate) fn take_back(&mut self, now: Duration, serial: u64) {
        let Some(run) = self.end_run(serial) else { return };
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        self.queue[entry.request.priority].charge(&entry.place.tenant, -run.charged);
        entry.place.hand_off &= entry.accepted;
        self.enqueue(now, serial, false);
    }

    /// Puts a request in the queue at its old place or, from now on, ahead of new work.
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
        (entry.stranded, entry.held_since) = (None, None);
        if let Some(expires) = entry.expires.take() {
            self.expiries.remove(&(expires, serial));
        }
    }

    pub(crate) fn plan_soon(&mut self) {
        self.plan_at = (self.queue.len() > 0).then_some(Duration::ZERO);
    }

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
