//! The interface of a simulated router, and its implementation over Baton's real dispatcher.

use std::time::Duration;

use anyhow::{Result, bail};
use baton_core::{Load, PageEvent, PageHash, Report, Residence};
use baton_dispatch::{Config, Decision, Dispatcher, Request, Ticket, WorkerId, WorkerSpec};
use baton_engine::{AdapterLoad, JobKey};
use hashbrown::HashMap;

use super::adapters::Adapters;

/// What a worker says after a step. A job's `link` is its request's index in the trace.
#[derive(Default)]
pub(super) struct Update {
    pub(super) reports: Vec<(JobKey, Report)>,
    pub(super) pages: Vec<PageEvent>,
    pub(super) load: Load,
    /// The ids of the prefetches that have ended.
    pub(super) prefetched: Vec<u64>,
    /// The copies of adapters that have ended.
    pub(super) adapter_loads: Vec<AdapterLoad>,
}

/// What a router tells a worker.
pub(super) enum Command {
    Start {
        job: JobKey,
        peer: Option<Peer>,
    },
    /// Cancels the job with this id.
    Cancel(u64),
    Prefetch {
        id: u64,
        peer: Peer,
        pages: Vec<PageHash>,
        /// The index of the request whose output follows `pages`.
        request: Option<usize>,
    },
}

/// The worker to fetch from, by its index, and the leading tokens that it should hold.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    pub(super) worker: usize,
    pub(super) tokens: u32,
}

pub(super) trait Router {
    /// Whether requests wait in the router, so that workers may refuse what their short queue cannot hold.
    fn keeps_queue(&self) -> bool;

    /// Takes in the request at `index` of the trace.
    fn submit(&mut self, now: Duration, index: usize, request: Request) -> Result<()>;

    /// Takes in a worker's update, and removes from it the reports on cancelled jobs, which no caller would see.
    fn update(&mut self, now: Duration, worker: usize, update: &mut Update);

    /// The commands to send now, each with its worker's index.
    fn poll(&mut self, now: Duration) -> Result<Vec<(usize, Command)>>;

    /// When the router wants to be polled again, even if nothing else happens.
    fn next_wakeup(&self) -> Option<Duration>;
}

pub(super) struct Baton {
    dispatcher: Dispatcher,
    /// By the workers' indices in the fleet. The ids rise, so they can be searched.
    workers: Vec<WorkerId>,
    /// Each unfinished request's index in the trace.
    indices: HashMap<Ticket, usize>,
}

impl Baton {
    /// The queue has no bound, so that Baton cannot look fast by refusing requests that its rivals serve.
    pub(super) fn new(workers: impl Iterator<Item = WorkerSpec>, adapters: Adapters) -> Result<Self> {
        let config =
            Config { max_queued_requests: usize::MAX, max_queued_tokens: u64::MAX, ..Config::default() };
        let mut dispatcher = Dispatcher::new(config)?;
        let workers: Vec<_> =
            workers.map(|spec| dispatcher.add_worker(Duration::ZERO, spec, [&[]; 3])).collect();
        for &worker in &workers {
            for digest in adapters.digests() {
                dispatcher.set_residence(worker, digest, Residence::Host);
            }
        }
        Ok(Self { dispatcher, workers, indices: HashMap::new() })
    }

    fn command(&self, decision: Decision) -> Result<(usize, Command)> {
        let index = |id: WorkerId| self.workers.partition_point(|&worker| worker < id);
        let peer = |peer: baton_dispatch::Peer| Peer { worker: index(peer.worker), tokens: peer.tokens };
        Ok(match decision {
            Decision::Start(start) => {
                let job = JobKey { link: self.indices[&start.ticket] as u64, id: start.id };
                (index(start.worker), Command::Start { job, peer: start.peer.map(peer) })
            }
            Decision::Cancel { worker, id } => (index(worker), Command::Cancel(id)),
            Decision::Prefetch(prefetch) => {
                let request = prefetch.ticket.map(|ticket| self.indices[&ticket]);
                let command = Command::Prefetch {
                    id: prefetch.id,
                    peer: peer(prefetch.peer),
                    pages: prefetch.pages,
                    request,
                };
                (index(prefetch.worker), command)
            }
            Decision::Fail { error, .. } => bail!("the simulated router failed a request: {error}"),
        })
    }
}

impl Router for Baton {
    fn keeps_queue(&self) -> bool {
        true
    }

    fn submit(&mut self, now: Duration, index: usize, request: Request) -> Result<()> {
        self.indices.insert(self.dispatcher.submit(now, request)?, index);
        Ok(())
    }

    fn update(&mut self, now: Duration, worker: usize, update: &mut Update) {
        let worker = self.workers[worker];
        update.reports.retain(|(job, report)| {
            let Some(ticket) = self.dispatcher.report(now, worker, job.id, report) else { return false };
            if matches!(report, Report::Token { ending: Some(_), .. }) {
                self.dispatcher.finish(ticket);
                self.indices.remove(&ticket);
            }
            true
        });
        self.dispatcher.update_worker(now, worker, &update.pages, update.load, false);
        for load in &update.adapter_loads {
            if let Some(replaced) = load.replaces {
                self.dispatcher.set_residence(worker, replaced, Residence::Host);
            }
            self.dispatcher.set_residence(worker, load.adapter, Residence::Device);
        }
        for &id in &update.prefetched {
            self.dispatcher.prefetched(now, worker, id);
        }
    }

    fn poll(&mut self, now: Duration) -> Result<Vec<(usize, Command)>> {
        self.dispatcher.poll(now).into_iter().map(|decision| self.command(decision)).collect()
    }

    fn next_wakeup(&self) -> Option<Duration> {
        self.dispatcher.next_wakeup()
    }
}
