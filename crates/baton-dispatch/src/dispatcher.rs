//! The state machine that a router, or the simulator, drives.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_core::{Error, Load, PageEvent, Reason, Report, Result};

use crate::fair_queue::Place;
use crate::losses::Losses;
use crate::pool::Pool;
use crate::quota::Quotas;
use crate::worker::Refused;
use crate::{Config, Decision, LinkEnd, Request, Ticket, WorkerId, WorkerSpec};

/// The service that an output token counts as, where an uncached prompt token is 1.
const OUTPUT_SERVICE: f64 = 2.0;

/// Admits requests, queues them, and places them on workers.
///
/// Tell it what happened, then call [`Self::poll`]; with no news, call that again at
/// [`Self::next_wakeup`]. A ticket or worker that it no longer knows is ignored.
#[derive(Debug)]
pub struct Dispatcher {
    config: Config,
    /// One for each revision that has workers or requests.
    pub(crate) pools: BTreeMap<u64, Pool>,
    quotas: Quotas,
    decisions: Vec<Decision>,
    /// The latest number given to a pool, worker, ticket or job.
    serial: u64,
}

/// What a dispatcher holds. All is zero once every request has ended and every tenant's rate has caught up.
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
    /// Those that their worker has not yet accepted.
    pub unanswered: usize,
    /// Prompts that a worker is credited with before it has computed them.
    pub promised: usize,
    /// Requests that run while their next worker copies their pages.
    pub prefetching: usize,
    /// Records of an adapter's use, in a pool or on a worker.
    pub adapter_records: usize,
    /// Records of a tenant's quota, or of its share of a class.
    pub tenant_records: usize,
}

impl Dispatcher {
    /// The error names the setting at fault.
    pub fn new(config: Config) -> Result<Self> {
        config.check()?;
        Ok(Self {
            config,
            pools: BTreeMap::new(),
            quotas: Quotas::default(),
            decisions: Vec::new(),
            serial: 0,
        })
    }

    /// How long a request waits while no worker can serve it.
    pub fn worker_wait(&self) -> Duration {
        self.config.worker_wait()
    }

    /// Takes a worker's hello, with the pages that each of its [tiers](baton_core::Tier) holds.
    pub fn add_worker(&mut self, now: Duration, spec: WorkerSpec, pages: [&[u64]; 3]) -> WorkerId {
        let serial = self.next_serial();
        let pool = pool_for(&mut self.pools, &self.config, serial, &spec.revision);
        let id = pool.add_worker(now, serial, spec, pages);
        self.decisions.extend(pool.warm(id, &mut self.serial).into_iter().map(Decision::Prefetch));
        id
    }

    /// Takes the rest of a worker's update, after its [reports](Self::report).
    pub fn update_worker(
        &mut self,
        now: Duration,
        worker: WorkerId,
        pages: &[PageEvent],
        load: Load,
        draining: bool,
    ) {
        if let Some(pool) = self.pools.get_mut(&worker.pool) {
            pool.update_worker(worker, pages, load);
            pool.set_draining(now, worker, draining);
            pool.back_off(now, worker, &load);
        }
    }

    /// Takes a worker's word that a prefetch has ended, after the [update](Self::update_worker) that it came in.
    pub fn prefetched(&mut self, now: Duration, worker: WorkerId, id: u64) {
        if let Some(pool) = self.pools.get_mut(&worker.pool) {
            pool.prefetched(now, worker, id);
        }
    }

    /// Forgets a worker whose link ended, and hands its requests off.
    pub fn remove_worker(&mut self, now: Duration, worker: WorkerId, end: LinkEnd) {
        let Some(pool) = self.pools.get_mut(&worker.pool) else { return };
        self.decisions.retain(|decision| !decision.is_prefetch_with(worker));
        for (serial, error) in pool.remove_worker(now, worker, end) {
            self.fail(Ticket { serial, pool: worker.pool }, error);
        }
    }

    /// Asks which revisions are retired: they have no ready worker, and none is expected. Their requests
    /// fail as soon as they have no worker to run on. Call it again after any change and any admission.
    pub fn mark_retired(&mut self, now: Duration, is_retired: impl Fn(&str) -> bool) {
        for pool in self.pools.values_mut() {
            let retired = is_retired(&pool.revision);
            pool.set_retired(now, retired);
        }
    }

    /// Admits a request, or refuses it at once. One whose revision has no worker waits a while for one.
    pub fn submit(&mut self, now: Duration, request: Request) -> Result<Ticket> {
        self.quotas.check(now, &request.tenant, request.billed_tokens())?;
        let serial = self.next_serial();
        let tenant = self.config.tenant(&request.tenant);
        let pool = pool_for(&mut self.pools, &self.config, serial, &request.revision);
        let shed = pool.make_room(&self.config, &request, tenant.weight)?;
        let search = pool.search(now, &request);
        pool.check_deadline(now, &request, tenant.weight, &search)?;

        let ticket = pool.ticket(serial);
        let error =
            (!shed.is_empty()).then(|| pool.overloaded(&self.config, ", and work with a better claim came"));
        let place = Place {
            serial,
            tenant: request.tenant.as_str().into(),
            arrived: now,
            tokens: request.tokens(),
            seconds: pool.prefill_seconds(&request, &search),
            hand_off: false,
        };
        self.quotas.open(now, &request.tenant, tenant, request.billed_tokens());
        pool.insert(now, request, place, tenant.weight, search);
        for (serial, error) in shed.into_iter().zip(error.iter().cycle()) {
            self.fail(Ticket { serial, ..ticket }, error.clone());
        }
        Ok(ticket)
    }

    /// Takes a worker's report on the job `id`, and returns the request that it is about. `None`
    /// means that the job was cancelled or moved, and the report must be dropped.
    ///
    /// A request that is refused, or fails with [`Reason::BadSource`], goes back to its place in the queue. Any other
    /// stays until [`Self::finish`].
    pub fn report(&mut self, now: Duration, worker: WorkerId, id: u64, report: &Report) -> Option<Ticket> {
        let pool = self.pools.get_mut(&worker.pool)?;
        let worker = pool.workers[usize::from(worker.slot)].as_mut().filter(|known| known.id == worker)?;
        let serial = *worker.books.jobs.get(&id)?;
        let entry = pool.entries.get_mut(&serial)?;
        let class = &mut pool.queue[entry.request.priority];
        match report {
            Report::Accepted => {
                entry.accepted = true;
                if entry.run?.fetches {
                    worker.expect_pages_of(id);
                }
                worker.answered(id);
                let refusals = std::mem::take(&mut entry.refusals);
                entry.run.as_mut()?.stays = refusals.by_ready_worker && class.place(serial).is_none();
                // It moves on as soon as another worker is ready, unless that has been tried.
                if worker.draining {
                    pool.review_move(now, serial);
                }
            }
            Report::Refused => {
                let run = entry.run?;
                worker.books.refused.push(Refused { serial, priority: run.priority });
                pool.take_back(now, serial);
            }
            Report::Failed(error) if error.reason == Reason::BadSource => {
                let worker = worker.id;
                pool.avoid_worker(now, serial, worker, error);
            }
            Report::Token { .. } => {
                entry.losses = Losses::default();
                entry.output_tokens += 1;
                if entry.request.fingerprint.is_empty() {
                    entry.request.fingerprint.clone_from(&worker.books.spec.fingerprint);
                }
                class.charge(&entry.place.tenant, OUTPUT_SERVICE);
                self.quotas.charge(now, &entry.place.tenant, 1);
                pool.index.settle(id);
                let is_first = !std::mem::replace(&mut entry.run.as_mut()?.has_token, true);
                if is_first && worker.hands_off {
                    pool.review_move(now, serial);
                }
            }
            Report::Scored(_) => entry.losses = Losses::default(),
            Report::Began { .. } => {
                entry.run.as_mut()?.has_begun = true;
                entry.left = None;
                worker.no_longer_expect(id);
            }
            Report::Ended { .. } | Report::Embedded(_) | Report::Failed(_) => {}
        }
        Some(pool.ticket(serial))
    }

    /// Forgets a request that ended or was cancelled, whatever its state; a second call does nothing.
    /// Returns the worker and id of its job, if it has one, for the driver to cancel unless it is over.
    pub fn finish(&mut self, ticket: Ticket) -> Option<(WorkerId, u64)> {
        let pool = self.pools.get_mut(&ticket.pool)?;
        let entry = pool.remove(ticket.serial)?;
        let served = entry.accepted || entry.run.is_some();
        self.quotas.close(&entry.place.tenant, if served { 0 } else { entry.request.billed_tokens() });
        let run = entry.run?;
        Some((pool.workers[usize::from(run.slot)].as_ref()?.id, run.id))
    }

    /// Decides what can be decided now. It costs next to nothing when there is no news.
    pub fn poll(&mut self, now: Duration) -> Vec<Decision> {
        while let Some((ticket, error)) = self
            .pools
            .values()
            .find_map(|pool| pool.expired(now).map(|(serial, error)| (pool.ticket(serial), error)))
        {
            self.fail(ticket, error);
        }
        for pool in self.pools.values_mut() {
            pool.give_up_late_prefetches(now);
            if pool.plan_at.is_some_and(|at| at <= now) {
                pool.plan(now, self.config.ageing(), &mut self.serial, &mut self.decisions);
            }
        }
        self.pools.retain(|_, pool| !pool.is_empty());
        self.quotas.sweep(now);
        std::mem::take(&mut self.decisions)
    }

    /// When to poll if nothing happens before. `None` while no request waits or moves.
    pub fn next_wakeup(&self) -> Option<Duration> {
        self.pools
            .values()
            .flat_map(|pool| [pool.plan_at, pool.next_expiry(), pool.prefetches.next_deadline()])
            .flatten()
            .min()
    }

    /// Counts what it holds, in time that grows with the number of workers.
    pub fn counts(&self) -> Counts {
        let mut counts = Counts { tenant_records: self.quotas.accounts(), ..Counts::default() };
        for pool in self.pools.values() {
            counts.requests += pool.entries.len();
            counts.prefetching += pool.prefetches.len();
            counts.adapter_records += pool.adapter_requests.len();
            counts.promised += pool.index.promises();
            for (queued, class) in counts.queued.iter_mut().zip(pool.queue.classes()) {
                *queued += class.len();
                counts.queued_tokens += class.tokens();
                counts.tenant_records += class.shares();
            }
            for worker in pool.workers() {
                counts.running += worker.books.jobs.len();
                counts.adapter_records += worker.books.adapters.jobs.len();
                counts.unanswered += worker.unanswered();
            }
        }
        counts
    }

    /// The prefix index of each revision.
    pub fn indexes(&self) -> impl Iterator<Item = &crate::PrefixIndex> {
        self.pools.values().map(|pool| &pool.index)
    }

    pub(crate) fn fail(&mut self, ticket: Ticket, error: Error) {
        self.finish(ticket);
        self.decisions.push(Decision::Fail { ticket, error });
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}

/// The pool of a revision, made under `new_id` if there is none.
fn pool_for<'a>(
    pools: &'a mut BTreeMap<u64, Pool>,
    config: &Config,
    new_id: u64,
    revision: &str,
) -> &'a mut Pool {
    let id = pools.values().find(|pool| pool.revision == revision).map_or(new_id, |pool| pool.id);
    pools.entry(id).or_insert_with(|| Pool::new(id, revision, config.worker_wait()))
}
