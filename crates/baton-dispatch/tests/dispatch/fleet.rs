//! A dispatcher with pretend workers: each step takes `STEP`, computes `STEP_TOKENS` of prompts, and
//! gives every other job a token.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use baton_core::{
    Capacity, CopyRates, Drawn, Error, Load, PageEvent, PageHash, Priority, Reason, Report, StepCost, Tier,
    TierPages,
};
use baton_dispatch::{
    Config, Decision, Dispatcher, LinkEnd, Prefetch, Request, Start, Ticket, WorkerId, WorkerSpec,
};

pub(crate) const PAGE: u32 = 16;
pub(crate) const STEP: Duration = Duration::from_millis(100);
const STEP_TOKENS: u32 = 100;

/// A prompt that shares its first `shared` tokens with every other one of the same `topic`.
pub(crate) fn prompt(topic: u64, shared: u32, own: u64, tokens: u32) -> Request {
    let name =
        |page: u32| u64::from(page) << 44 | if page < shared / PAGE { topic << 1 } else { own << 1 | 1 };
    Request {
        revision: "r".into(),
        hashes: (0..tokens / PAGE).map(|page| PageHash(u128::from(name(page)).to_le_bytes())).collect(),
        pages: (0..tokens / PAGE).map(name).collect(),
        prompt_tokens: tokens,
        cacheable_tokens: tokens - 1,
        sequences: 1,
        max_length: tokens + 4,
        ..Request::default()
    }
}

/// A prompt that shares nothing.
pub(crate) fn request(own: u64, tokens: u32) -> Request {
    prompt(0, 0, own, tokens)
}

pub(crate) fn spec() -> WorkerSpec {
    let cost = StepCost { per_step: 0.005, per_token: 0.001, ..StepCost::default() };
    WorkerSpec {
        revision: "r".into(),
        fingerprint: "f".into(),
        capacity: Capacity { page_tokens: PAGE, pages: 4096, slots: 64, step_tokens: STEP_TOKENS },
        load: Load { cost, step_seconds: STEP.as_secs_f64(), ..Load::default() },
        ..WorkerSpec::default()
    }
}

/// A worker whose pages travel. It computes a page in 16 ms, and copies one in 0.1 ms from host memory,
/// 1 ms from disk and 0.4 ms from a peer.
pub(crate) fn sharing() -> WorkerSpec {
    let copy_rates = CopyRates { host: 10e9, disk: 1e9, peer: 2.5e9, adapter: 0.0 };
    WorkerSpec {
        shares_pages: true,
        page_bytes: 1_000_000,
        tier_capacity: TierPages { host: 1 << 20, disk: 1 << 20 },
        load: Load { copy_rates, ..spec().load },
        ..spec()
    }
}

/// The load of a worker with this much prefill left in one class.
pub(crate) fn busy(priority: Priority, prefill_seconds: f64) -> Load {
    let mut load = spec().load;
    load.classes[priority as usize].prefill_seconds = prefill_seconds;
    load
}

pub(crate) fn token() -> Report {
    Report::Token { choice: 0, drawn: Drawn::default(), ending: None, unmask_step: None }
}

struct Job {
    ticket: Ticket,
    priority: Priority,
    prefill_left: u32,
    answered: bool,
}

pub(crate) struct Worker {
    pub(crate) spec: WorkerSpec,
    pub(crate) cache: BTreeSet<u64>,
    jobs: BTreeMap<u64, Job>,
}

pub(crate) struct Fleet {
    pub(crate) dispatcher: Dispatcher,
    pub(crate) now: Duration,
    pub(crate) workers: BTreeMap<WorkerId, Worker>,
    /// The requests that have not ended, each with the tokens that it is still to get.
    pub(crate) live: BTreeMap<Ticket, (Request, u32)>,
    pub(crate) starts: Vec<Start>,
    /// The prefetches that their worker has not ended.
    pub(crate) prefetches: Vec<Prefetch>,
    pub(crate) cancels: Vec<(WorkerId, u64)>,
    pub(crate) failures: Vec<(Ticket, Error)>,
    pub(crate) completed: Vec<Request>,
    processes: u64,
}

impl Fleet {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            dispatcher: Dispatcher::new(config).expect("a valid config"),
            now: Duration::ZERO,
            workers: BTreeMap::new(),
            live: BTreeMap::new(),
            starts: Vec::new(),
            prefetches: Vec::new(),
            cancels: Vec::new(),
            failures: Vec::new(),
            completed: Vec::new(),
            processes: 0,
        }
    }

    pub(crate) fn of<const N: usize>(config: Config) -> (Self, [WorkerId; N]) {
        let mut fleet = Self::new(config);
        let workers = std::array::from_fn(|_| fleet.link(spec(), &[]));
        (fleet, workers)
    }

    /// Links a new process.
    pub(crate) fn link(&mut self, spec: WorkerSpec, pages: &[u64]) -> WorkerId {
        self.processes += 1;
        self.link_again(WorkerSpec { instance: self.processes, ..spec }, pages)
    }

    pub(crate) fn link_again(&mut self, spec: WorkerSpec, pages: &[u64]) -> WorkerId {
        let id = self.dispatcher.add_worker(self.now, spec.clone(), [pages, &[], &[]]);
        self.workers
            .insert(id, Worker { spec, cache: pages.iter().copied().collect(), jobs: BTreeMap::new() });
        self.poll();
        id
    }

    pub(crate) fn crash(&mut self, worker: WorkerId) {
        self.unlink(worker, LinkEnd::Closed);
    }

    pub(crate) fn unlink(&mut self, id: WorkerId, end: LinkEnd) -> WorkerSpec {
        let worker = self.workers.remove(&id).expect("a linked worker");
        self.dispatcher.remove_worker(self.now, id, end);
        self.poll();
        worker.spec
    }

    pub(crate) fn drain(&mut self, id: WorkerId, draining: bool) {
        self.workers.get_mut(&id).expect("a linked worker").spec.draining = draining;
        self.update(id, &[]);
        self.poll();
    }

    /// Gives a worker a standing load, as if from another router.
    pub(crate) fn set_load(&mut self, id: WorkerId, load: Load) {
        self.workers.get_mut(&id).expect("a linked worker").spec.load = load;
        self.update(id, &[]);
        self.poll();
    }

    pub(crate) fn try_submit(&mut self, request: Request) -> Result<Ticket, Error> {
        let ticket = self.dispatcher.submit(self.now, request.clone())?;
        let output = request.max_length - request.prompt_tokens;
        self.live.insert(ticket, (request, output));
        self.poll();
        Ok(ticket)
    }

    pub(crate) fn submit(&mut self, request: Request) -> Ticket {
        self.try_submit(request).expect("room for the request")
    }

    pub(crate) fn cancel(&mut self, ticket: Ticket) {
        self.live.remove(&ticket);
        if let Some((worker, id)) = self.dispatcher.finish(ticket) {
            self.drop_job(worker, id);
        }
        self.poll();
    }

    /// Where a request was last sent.
    pub(crate) fn start_of(&self, ticket: Ticket) -> Option<&Start> {
        self.starts.iter().rev().find(|start| start.ticket == ticket)
    }

    pub(crate) fn worker_of(&self, ticket: Ticket) -> Option<WorkerId> {
        Some(self.start_of(ticket)?.worker)
    }

    /// Lets time pass with no word from any worker, waking the dispatcher only when it asks.
    pub(crate) fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(wakeup) = self.dispatcher.next_wakeup().filter(|&wakeup| wakeup <= end) {
            self.now = self.now.max(wakeup);
            self.poll();
            assert!(self.dispatcher.next_wakeup().is_none_or(|next| next > self.now), "the dispatcher spins");
        }
        self.now = end;
    }

    pub(crate) fn run(&mut self, steps: usize) {
        for _ in 0..steps {
            self.wait(STEP);
            for id in self.workers.keys().copied().collect::<Vec<_>>() {
                self.step(id);
            }
        }
    }

    pub(crate) fn refuse(&mut self, start: &Start) {
        self.drop_job(start.worker, start.id);
        self.dispatcher.report(self.now, start.worker, start.id, &Report::Refused);
    }

    /// Refuses a start as a worker does that lacks the memory for it, with a load that shows room.
    pub(crate) fn refuse_with_room(&mut self, start: &Start) {
        self.refuse(start);
        self.update(start.worker, &[]);
        self.poll();
    }

    /// Fails a start as a worker does that cannot read its adapter.
    pub(crate) fn fail_to_read(&mut self, start: &Start) {
        self.drop_job(start.worker, start.id);
        let failed = Report::Failed(Error::new(Reason::BadSource, "no such folder"));
        self.dispatcher.report(self.now, start.worker, start.id, &failed);
        self.poll();
    }

    /// Ends the oldest prefetch. If it `succeeds`, its worker gets what the peer still has of the pages.
    pub(crate) fn end_prefetch(&mut self, succeeds: bool) {
        let Prefetch { worker, id, peer, pages, .. } = self.prefetches.remove(0);
        if succeeds {
            self.fetch(worker, peer.worker, pages.iter().map(|page| page.short()));
        }
        self.dispatcher.prefetched(self.now, worker, id);
        self.poll();
    }

    fn fetch(&mut self, id: WorkerId, peer: WorkerId, pages: impl Iterator<Item = u64>) {
        let Some(peer) = self.workers.get(&peer) else { return };
        let sent: Vec<_> = pages.take_while(|page| peer.cache.contains(page)).collect();
        let Some(worker) = self.workers.get_mut(&id) else { return };
        worker.cache.extend(&sent);
        self.update(id, &Vec::from_iter(sent.into_iter().map(|page| PageEvent::Stored(Tier::Device, page))));
    }

    fn check_peers(&self, one: WorkerId, other: WorkerId) {
        assert_ne!(one, other);
        let [one, other] = [one, other].map(|id| &self.workers[&id].spec);
        assert!(one.shares_pages && other.shares_pages && one.revision == other.revision);
        assert!(one.fingerprint == other.fingerprint && !one.fingerprint.is_empty());
    }

    pub(crate) fn step(&mut self, id: WorkerId) {
        let worker = self.workers.get_mut(&id).expect("a linked worker");
        let mut reports = Vec::new();
        let mut stored = Vec::new();
        let mut budget = STEP_TOKENS;
        let mut jobs: Vec<_> = worker.jobs.iter_mut().collect();
        jobs.sort_by_key(|(_, job)| std::cmp::Reverse(job.priority));
        for (&job_id, job) in jobs {
            if !std::mem::replace(&mut job.answered, true) {
                reports.push((job_id, job.ticket, Report::Accepted));
            }
            let computed = job.prefill_left.min(budget);
            (job.prefill_left, budget) = (job.prefill_left - computed, budget - computed);
            if job.prefill_left == 0 {
                let pages = self.live[&job.ticket].0.pages.iter().copied();
                stored.extend(
                    pages
                        .filter(|&page| worker.cache.insert(page))
                        .map(|page| PageEvent::Stored(Tier::Device, page)),
                );
                reports.push((job_id, job.ticket, token()));
            }
        }
        for (job_id, ticket, report) in reports {
            assert_eq!(self.dispatcher.report(self.now, id, job_id, &report), Some(ticket));
            let (_, left) = self.live.get_mut(&ticket).expect("a live request");
            *left -= u32::from(report != Report::Accepted);
            if *left == 0 {
                assert_eq!(self.dispatcher.finish(ticket), Some((id, job_id)));
                self.drop_job(id, job_id);
                self.completed.extend(self.live.remove(&ticket).map(|(request, _)| request));
            }
        }
        self.update(id, &stored);
        self.poll();
    }

    pub(crate) fn update(&mut self, id: WorkerId, pages: &[PageEvent]) {
        let worker = &self.workers[&id];
        let mut load = worker.spec.load;
        for job in worker.jobs.values().filter(|job| job.answered) {
            let class = &mut load.classes[job.priority as usize];
            let tokens = self.live[&job.ticket].0.prompt_tokens;
            class.running += 1;
            class.context_tokens += u64::from(tokens);
            class.prefill_seconds += load.cost.per_token * f64::from(job.prefill_left);
            load.used_pages += tokens / PAGE;
        }
        self.dispatcher.update_worker(self.now, id, pages, load, worker.spec.draining);
    }

    /// Carries out the decisions, and checks what must hold of each.
    pub(crate) fn poll(&mut self) {
        for decision in self.dispatcher.poll(self.now) {
            match decision {
                Decision::Start(start) => {
                    if let Some(peer) = start.peer {
                        self.check_peers(start.worker, peer.worker);
                    }
                    let elsewhere = self.workers.values().flat_map(|worker| worker.jobs.values());
                    assert!(
                        elsewhere.into_iter().all(|job| job.ticket != start.ticket),
                        "a request runs twice"
                    );
                    let worker = self.workers.get_mut(&start.worker).expect("a linked worker");
                    let request = &self.live[&start.ticket].0;
                    assert_eq!(worker.spec.draining, start.even_if_draining);
                    assert!(worker.spec.accepts_while_draining || !start.even_if_draining);
                    assert!(worker.spec.revision == request.revision);
                    assert!(worker.spec.link_version >= request.link_version);
                    assert!(worker.spec.adapter_slots > 0 || request.adapter.is_none());
                    assert!(
                        worker.spec.window_pages.is_some()
                            || request.max_length as usize <= worker.spec.capacity.tokens()
                    );
                    let cached =
                        request.pages.iter().take_while(|page| worker.cache.contains(page)).count() as u32;
                    let prefill_left = request.prompt_tokens - (cached * PAGE).min(request.cacheable_tokens);
                    let job =
                        Job { ticket: start.ticket, priority: start.priority, prefill_left, answered: false };
                    assert!(worker.jobs.insert(start.id, job).is_none());
                    self.starts.push(start);
                }
                Decision::Prefetch(prefetch) => {
                    self.check_peers(prefetch.worker, prefetch.peer.worker);
                    self.prefetches.push(prefetch);
                }
                Decision::Cancel { worker, id } => {
                    self.drop_job(worker, id);
                    self.cancels.push((worker, id));
                }
                Decision::Fail { ticket, error } => {
                    assert!(self.live.remove(&ticket).is_some(), "a request ended twice");
                    self.failures.push((ticket, error));
                }
            }
        }
    }

    /// The starts that their worker has not yet answered.
    pub(crate) fn unanswered(&self) -> Vec<Start> {
        let jobs = self.workers.values().flat_map(|worker| worker.jobs.values());
        jobs.filter(|job| !job.answered).filter_map(|job| self.start_of(job.ticket).cloned()).collect()
    }

    pub(crate) fn jobs(&self) -> usize {
        self.workers.values().map(|worker| worker.jobs.len()).sum()
    }

    fn drop_job(&mut self, worker: WorkerId, id: u64) {
        assert!(self.workers.get_mut(&worker).expect("a linked worker").jobs.remove(&id).is_some());
    }
}
