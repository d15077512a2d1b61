//! What the fleet needs of a router, and Baton's own.

use std::time::Duration;

use anyhow::{Result, bail};
use baton_core::{Load, PageEvent, Report};
use baton_dispatch::{Config, Decision, Dispatcher, Request, Ticket, WorkerId, WorkerSpec};
use baton_engine::JobKey;
use hashbrown::HashMap;

/// What a worker says after a step. A job's `link` is its request's index in the trace.
#[derive(Default)]
pub(super) struct Update {
    pub(super) reports: Vec<(JobKey, Report)>,
    pub(super) pages: Vec<PageEvent>,
    pub(super) load: Load,
}

pub(super) trait Router {
    /// Whether requests wait in the router, so that workers may refuse what their short queue cannot hold.
    fn keeps_queue(&self) -> bool;

    fn submit(&mut self, now: Duration, index: usize, request: Request) -> Result<()>;

    fn update(&mut self, now: Duration, worker: usize, update: &Update);

    /// The jobs to start now, each with its worker.
    fn poll(&mut self, now: Duration) -> Result<Vec<(usize, JobKey)>>;

    fn next_wakeup(&self) -> Option<Duration>;
}

pub(super) struct Baton {
    dispatcher: Dispatcher,
    /// In the fleet's order, which is also theirs.
    workers: Vec<WorkerId>,
    indices: HashMap<Ticket, usize>,
}

impl Baton {
    /// Its queue has no bound, so that it cannot look fast by refusing requests that its rivals serve.
    pub(super) fn new(workers: impl Iterator<Item = WorkerSpec>) -> Result<Self> {
        let config =
            Config { max_queued_requests: usize::MAX, max_queued_tokens: u64::MAX, ..Config::default() };
        let mut dispatcher = Dispatcher::new(config)?;
        let workers = workers.map(|spec| dispatcher.add_worker(Duration::ZERO, spec, [&[]; 3])).collect();
        Ok(Self { dispatcher, workers, indices: HashMap::new() })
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

    fn update(&mut self, now: Duration, worker: usize, update: &Update) {
        let worker = self.workers[worker];
        for (job, report) in &update.reports {
            if let Some(ticket) = self.dispatcher.report(now, worker, job.id, report)
                && matches!(report, Report::Token { ending: Some(_), .. })
            {
                self.dispatcher.finish(ticket);
                self.indices.remove(&ticket);
            }
        }
        self.dispatcher.update_worker(now, worker, &update.pages, update.load, false);
    }

    fn poll(&mut self, now: Duration) -> Result<Vec<(usize, JobKey)>> {
        let start = |decision| {
            let Decision::Start(start) = decision else {
                bail!("the simulator cannot carry out {decision:?}")
            };
            let worker = self.workers.partition_point(|&worker| worker < start.worker);
            Ok((worker, JobKey { link: self.indices[&start.ticket] as u64, id: start.id }))
        };
        self.dispatcher.poll(now).into_iter().map(start).collect()
    }

    fn next_wakeup(&self) -> Option<Duration> {
        self.dispatcher.next_wakeup()
    }
}
