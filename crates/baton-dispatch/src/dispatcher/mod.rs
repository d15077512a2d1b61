//! The state machine that a router, or the simulator, drives.

mod spills;
mod switches;

use std::collections::BTreeMap;
use std::time::Duration;

use baton_core::{AdapterDigest, Error, Load, PageEvent, Reason, Report, Residence, Result};

pub use self::spills::spilled;
use crate::fair_queue::QueueEntry;
use crate::quota::Quotas;
use crate::revision::{Losses, RevisionState};
use crate::worker::Refused;
use crate::{AdapterCounts, Config, Decision, LinkEnd, Request, Ticket, WorkerId, WorkerSpec};

/// How much an output token counts towards a tenant's share, where an uncached prompt token counts 1.
const OUTPUT_SERVICE: f64 = 2.0;

/// Admits requests, queues them, and places them on workers.
///
/// Tell it what happened, then call [`Self::poll`]. If nothing happens, poll again at [`Self::next_wakeup`]. It
/// ignores any ticket or worker that it no longer knows.
#[derive(Debug)]
pub struct Dispatcher {
    config: Config,
    /// The revisions that have workers or requests, by id.
    revisions: BTreeMap<u64, RevisionState>,
    quotas: Quotas,
    decisions: Vec<Decision>,
    /// The latest number that was given to a revision, a worker, a ticket or a job.
    serial: u64,
}

/// Counts of what a dispatcher holds. All are zero once every request has ended and no tenant owes tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Requests that have not ended.
    pub requests: usize,
    /// Requests that wait, by class, lowest first.
    pub queued: [usize; 3],
    /// Their prompt tokens.
    pub queued_tokens: u64,
    /// Jobs on workers.
    pub running: usize,
    /// Jobs that their worker has not yet accepted.
    pub unanswered: usize,
    /// Prompts that a worker is credited with before it has computed them.
    pub credited: usize,
    /// Requests that run while their next worker copies their pages.
    pub prefetching: usize,
    /// Records of an adapter's use, in a revision or on a worker.
    pub adapter_records: usize,
    /// Records of a tenant's quota, or of its share of a class.
    pub tenant_records: usize,
}

impl Dispatcher {
    /// Makes a dispatcher with no workers. If `config` is invalid, the error names the setting at fault.
    pub fn new(config: Config) -> Result<Self> {
        config.check()?;
        Ok(Self {
            config,
            revisions: BTreeMap::new(),
            quotas: Quotas::default(),
            decisions: Vec::new(),
            serial: 0,
        })
    }

    /// How long a request waits while no worker can serve it.
    pub fn worker_wait(&self) -> Duration {
        self.config.worker_wait()
    }

    /// Adds a worker from its hello. `pages` has the short hashes of the pages in each of its
    /// [tiers](baton_core::Tier).
    pub fn add_worker(&mut self, now: Duration, spec: WorkerSpec, pages: [&[u64]; 3]) -> WorkerId {
        let serial = self.next_serial();
        let revision = revision_named(&mut self.revisions, &self.config, serial, &spec.revision);
        let id = revision.add_worker(now, serial, spec, pages);
        self.decisions.extend(revision.warm(id, &mut self.serial).into_iter().map(Decision::Prefetch));
        id
    }

    /// Applies a worker's update. Pass the update's reports to [`Self::report`] first.
    pub fn update_worker(
        &mut self,
        now: Duration,
        worker: WorkerId,
        pages: &[PageEvent],
        load: Load,
        draining: bool,
    ) {
        if let Some(revision) = self.revisions.get_mut(&worker.revision_id) {
            revision.update_worker(worker, pages, load);
            revision.set_draining(now, worker, draining);
            revision.back_off(now, worker, &load);
        }
    }

    /// Records where a worker holds an adapter now, as its hello or an update says.
    pub fn set_residence(&mut self, worker: WorkerId, digest: AdapterDigest, residence: Residence) {
        if let Some(worker) =
            self.revisions.get_mut(&worker.revision_id).and_then(|revision| revision.worker_mut(worker))
        {
            worker.details.adapters.set_residence(digest, residence);
        }
    }

    /// Counts a worker's adapters, in time that grows with their number.
    pub fn adapter_counts(&self, worker: WorkerId) -> AdapterCounts {
        let worker = self.revisions.get(&worker.revision_id).and_then(|revision| revision.worker(worker));
        worker.map(|worker| worker.details.adapters.counts()).unwrap_or_default()
    }

    /// Records that a prefetch has ended. Apply the [update](Self::update_worker) that said so first.
    pub fn prefetched(&mut self, now: Duration, worker: WorkerId, id: u64) {
        if let Some(revision) = self.revisions.get_mut(&worker.revision_id) {
            revision.prefetched(now, worker, id);
        }
    }

    /// Forgets a worker whose link ended, and hands its requests off.
    pub fn remove_worker(&mut self, now: Duration, worker: WorkerId, end: LinkEnd) {
        let Some(revision) = self.revisions.get_mut(&worker.revision_id) else { return };
        self.decisions.retain(|decision| !decision.is_prefetch_with(worker));
        for (serial, error) in revision.remove_worker(now, worker, end) {
            self.fail(Ticket { serial, revision_id: worker.revision_id }, error);
        }
    }

    /// Marks the revisions for which `is_retired` is true, which should be those with no ready worker and none
    /// expected. Their requests fail as soon as they have no worker to run on. Call this again after any change or
    /// admission.
    pub fn mark_retired(&mut self, now: Duration, is_retired: impl Fn(&str) -> bool) {
        for revision in self.revisions.values_mut() {
            let retired = is_retired(&revision.name);
            revision.set_retired(now, retired);
        }
    }

    /// Admits a request, or refuses it at once. One whose revision has no worker waits a while for one.
    pub fn submit(&mut self, now: Duration, request: Request) -> Result<Ticket> {
        self.quotas.check(now, &request.tenant, request.billed_tokens())?;
        let serial = self.next_serial();
        let tenant = self.config.tenant(&request.tenant);
        let revision = revision_named(&mut self.revisions, &self.config, serial, &request.revision);
        let shed = revision.make_room(&self.config, &request, tenant.weight)?;
        let search = revision.search(now, &request);
        revision.check_deadline(now, &request, tenant.weight, &search)?;

        let ticket = revision.ticket(serial);
        // The error gives the size of the queue before this request joins it.
        let shed_error = (!shed.is_empty())
            .then(|| revision.overloaded(&self.config, ", and work with a better claim came"));
        let queue_entry = QueueEntry {
            serial,
            tenant: request.tenant.as_str().into(),
            arrived: now,
            tokens: request.tokens(),
            seconds: revision.prefill_seconds(&request, &search),
            hand_off: false,
        };
        self.quotas.open(now, &request.tenant, tenant, request.billed_tokens());
        revision.insert(now, request, queue_entry, tenant.weight, search);
        if let Some(error) = shed_error {
            for serial in shed {
                self.fail(Ticket { serial, ..ticket }, error.clone());
            }
        }
        Ok(ticket)
    }

    /// Applies a worker's report on the job `id`, and returns the request that it is about. `None` means that the job
    /// was cancelled or moved, and the report must be dropped.
    ///
    /// A request that is refused, or fails with [`Reason::BadSource`], goes back to its place in the queue. Any other
    /// stays until [`Self::finish`].
    pub fn report(&mut self, now: Duration, worker: WorkerId, id: u64, report: &Report) -> Option<Ticket> {
        let revision = self.revisions.get_mut(&worker.revision_id)?;
        let worker =
            revision.workers[usize::from(worker.number)].as_mut().filter(|known| known.id == worker)?;
        let serial = *worker.details.jobs.get(&id)?;
        let entry = revision.entries.get_mut(&serial)?;
        let class = &mut revision.queue[entry.request.priority];
        match report {
            Report::Accepted => {
                entry.accepted = true;
                if entry.job?.fetches {
                    worker.expect_pages_of(id);
                }
                worker.answered(id);
                let refusals = std::mem::take(&mut entry.refusals);
                entry.job.as_mut()?.stays = refusals.by_ready_worker && class.place(serial).is_none();
                // A draining worker's job moves on as soon as another worker is ready, unless that has already been
                // tried.
                if worker.draining {
                    revision.review_move(now, serial);
                }
            }
            Report::Refused => {
                let job = entry.job?;
                worker.details.refused.push(Refused { serial, priority: job.priority });
                revision.take_back(now, serial);
            }
            Report::Failed(error) if error.reason == Reason::BadSource => {
                let worker = worker.id;
                revision.avoid_worker(now, serial, worker, error);
            }
            Report::Token { .. } => {
                entry.losses = Losses::default();
                entry.output_tokens += 1;
                if entry.request.fingerprint.is_empty() {
                    entry.request.fingerprint.clone_from(&worker.details.spec.fingerprint);
                }
                class.charge(&entry.place.tenant, OUTPUT_SERVICE);
                self.quotas.charge(now, &entry.place.tenant, 1);
                revision.index.end_credit(id);
                let job = entry.job.as_mut()?;
                let is_first = !job.has_token;
                job.has_token = true;
                if is_first && worker.hands_off {
                    revision.review_move(now, serial);
                }
            }
            Report::Scored(_) => entry.losses = Losses::default(),
            Report::Began { .. } => {
                entry.job.as_mut()?.has_begun = true;
                entry.left = None;
                worker.no_longer_expect(id);
            }
            Report::Ended { .. } | Report::Embedded(_) | Report::Failed(_) => {}
        }
        Some(revision.ticket(serial))
    }

    /// Forgets a request that ended or was cancelled, whatever its state. A second call does nothing.
    ///
    /// If the request has a job, this returns the job's worker and id. The driver must cancel that job unless it is
    /// over.
    pub fn finish(&mut self, ticket: Ticket) -> Option<(WorkerId, u64)> {
        let revision = self.revisions.get_mut(&ticket.revision_id)?;
        let entry = revision.remove(ticket.serial)?;
        let served = entry.accepted || entry.job.is_some();
        self.quotas.close(&entry.place.tenant, if served { 0 } else { entry.request.billed_tokens() });
        let job = entry.job?;
        Some((revision.workers[usize::from(job.worker_number)].as_ref()?.id, job.id))
    }

    /// Returns the decisions that can be made now. It costs next to nothing if nothing has happened.
    pub fn poll(&mut self, now: Duration) -> Vec<Decision> {
        while let Some((ticket, error)) = self.expired_request(now) {
            self.fail(ticket, error);
        }
        for revision in self.revisions.values_mut() {
            revision.give_up_late_prefetches(now);
            if revision.plan_at.is_some_and(|at| at <= now) {
                revision.plan(now, self.config.ageing(), &mut self.serial, &mut self.decisions);
            }
        }
        self.revisions.retain(|_, revision| !revision.is_empty());
        self.quotas.sweep(now);
        std::mem::take(&mut self.decisions)
    }

    /// When to poll if nothing happens before. `None` while no request waits or moves.
    pub fn next_wakeup(&self) -> Option<Duration> {
        self.revisions
            .values()
            .flat_map(|revision| {
                [revision.plan_at, revision.next_expiry(), revision.prefetches.next_deadline()]
            })
            .flatten()
            .min()
    }

    /// Counts what it holds, in time that grows with the number of workers.
    pub fn counts(&self) -> Counts {
        let mut counts = Counts { tenant_records: self.quotas.accounts(), ..Counts::default() };
        for revision in self.revisions.values() {
            counts.requests += revision.entries.len();
            counts.prefetching += revision.prefetches.len();
            counts.adapter_records += revision.adapter_requests.len();
            counts.credited += revision.index.credits();
            for (queued, class) in counts.queued.iter_mut().zip(revision.queue.classes()) {
                *queued += class.len();
                counts.queued_tokens += class.tokens();
                counts.tenant_records += class.shares();
            }
            for worker in revision.workers() {
                counts.running += worker.details.jobs.len();
                counts.adapter_records += worker.details.adapters.jobs.len();
                counts.unanswered += worker.unanswered();
            }
        }
        counts
    }

    /// The prefix index of each revision.
    pub fn indexes(&self) -> impl Iterator<Item = &crate::PrefixIndex> {
        self.revisions.values().map(|revision| &revision.index)
    }

    fn expired_request(&self, now: Duration) -> Option<(Ticket, Error)> {
        self.revisions.values().find_map(|revision| {
            let (serial, error) = revision.expired(now)?;
            Some((revision.ticket(serial), error))
        })
    }

    fn fail(&mut self, ticket: Ticket, error: Error) {
        self.finish(ticket);
        self.decisions.push(Decision::Fail { ticket, error });
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

/// The state of the revision with this name. If there is none yet, it is made with `new_id`.
fn revision_named<'a>(
    revisions: &'a mut BTreeMap<u64, RevisionState>,
    config: &Config,
    new_id: u64,
    name: &str,
) -> &'a mut RevisionState {
    let id = revisions.values().find(|revision| revision.name == name).map_or(new_id, |revision| revision.id);
    revisions.entry(id).or_insert_with(|| RevisionState::new(id, name, config.worker_wait()))
}
