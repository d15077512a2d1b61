//! One run: a router and real engines, in virtual time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use anyhow::{Result, bail};
use baton_core::Report;
use baton_dispatch::WorkerSpec;
use baton_engine::{Engine, EngineConfig, JobKey};

use super::Policy;
use super::device::{Card, Device};
use super::rivals::Rival;
use super::router::{Baton, Router, Update};
use super::workload::Workload;

/// When requests arrive.
#[derive(Clone, Copy, Debug)]
pub(super) enum Pace {
    /// At the trace's times, divided by this.
    SpeedUp(f64),
    /// Whenever fewer than this many are unfinished.
    InFlight(usize),
}

/// What became of one request.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outcome {
    pub(super) arrived: Duration,
    pub(super) first_token: Duration,
    pub(super) ended: Duration,
    pub(super) tokens: u32,
    pub(super) cached_tokens: u32,
}

struct Worker {
    engine: Engine<Device>,
    /// Starts that wait for the step in progress to end.
    inbox: Vec<JobKey>,
    /// What it will say when that step ends; `None` while it is idle.
    pending: Option<Update>,
}

struct Fleet<'a> {
    workload: &'a Workload,
    router: Box<dyn Router>,
    workers: Vec<Worker>,
    /// When each busy worker's step ends.
    step_ends: BinaryHeap<Reverse<(Duration, usize)>>,
    now: Duration,
    /// One for each request that has arrived.
    outcomes: Vec<Outcome>,
    ended: usize,
}

/// Replays the whole workload, and returns one outcome for each request.
pub(super) fn replay(
    workload: &Workload,
    card: Card,
    workers: usize,
    policy: Policy,
    pace: Pace,
) -> Result<Vec<Outcome>> {
    let page_tokens = workload.trace.block_tokens;
    let worker = |_| {
        let engine = Engine::new(Device::new(card, page_tokens), EngineConfig::default())?;
        Ok(Worker { engine, inbox: Vec::new(), pending: None })
    };
    let workers: Vec<_> = (0..workers).map(worker).collect::<Result<_>>()?;
    let spec = |Worker { engine, .. }: &Worker| WorkerSpec {
        capacity: engine.capacity(),
        cache_groups: engine.cache_kinds(),
        load: engine.load(),
        ..WorkerSpec::default()
    };
    let router: Box<dyn Router> = match policy.rival() {
        None => Box::new(Baton::new(workers.iter().map(spec))?),
        Some(rule) => Box::new(Rival::new(rule, workers.len(), &card.paging(page_tokens))),
    };
    let mut fleet = Fleet {
        workload,
        router,
        workers,
        step_ends: BinaryHeap::new(),
        now: Duration::ZERO,
        outcomes: Vec::new(),
        ended: 0,
    };
    while fleet.ended < workload.requests.len() {
        fleet.advance(pace)?;
    }
    Ok(fleet.outcomes)
}

impl Fleet<'_> {
    /// Moves on to the next arrival, step's end or wake-up of the router, and acts on it.
    fn advance(&mut self, pace: Pace) -> Result<()> {
        let index = self.outcomes.len();
        let arrival = self.workload.trace.records.get(index).and_then(|record| match pace {
            Pace::SpeedUp(factor) => Duration::try_from_secs_f64(record.seconds / factor).ok(),
            Pace::InFlight(most) => (index - self.ended < most).then_some(self.now),
        });
        let step_end = self.step_ends.peek().map(|&Reverse((end, _))| end);
        let Some(next) = [arrival, step_end, self.router.next_wakeup()].into_iter().flatten().min() else {
            bail!("the simulation stalled with {} requests ended", self.ended);
        };
        self.now = self.now.max(next);
        if arrival == Some(next) {
            self.outcomes.push(Outcome { arrived: self.now, ..Outcome::default() });
            self.router.submit(self.now, index, self.workload.requests[index].clone())?;
        } else if step_end == Some(next)
            && let Some(Reverse((_, worker))) = self.step_ends.pop()
            && let Some(update) = self.workers[worker].pending.take()
        {
            // The worker does not wait for the router's answer to its update.
            self.step(worker)?;
            self.record(&update)?;
            self.router.update(self.now, worker, &update);
        }
        for (worker, job) in self.router.poll(self.now)? {
            self.workers[worker].inbox.push(job);
            if self.workers[worker].pending.is_none() {
                self.step(worker)?;
            }
        }
        Ok(())
    }

    /// Takes a worker's starts and runs a step, unless it has nothing to do.
    fn step(&mut self, index: usize) -> Result<()> {
        let Worker { engine, inbox, pending } = &mut self.workers[index];
        if inbox.is_empty() && engine.is_idle() {
            return Ok(());
        }
        let mut answers = Vec::new();
        for key in inbox.drain(..) {
            if self.router.keeps_queue()
                && !engine.load().has_room(self.workload.requests[key.link as usize].priority)
            {
                answers.push((key, Report::Refused));
                continue;
            }
            let (job, rules) = self.workload.job(key.link as usize)?;
            engine.add(key, &job, [(0, rules)]);
            answers.push((key, Report::Accepted));
        }
        engine.step()?;
        let mut news = engine.take_news();
        news.reports.splice(..0, answers);
        *pending = Some(Update { reports: news.reports, pages: news.pages, load: engine.load() });
        self.step_ends.push(Reverse((self.now + news.busy, index)));
        Ok(())
    }

    fn record(&mut self, update: &Update) -> Result<()> {
        for (job, report) in &update.reports {
            let outcome = &mut self.outcomes[job.link as usize];
            match report {
                Report::Began { cached_tokens } => outcome.cached_tokens = *cached_tokens,
                Report::Token { ending, .. } => {
                    if outcome.tokens == 0 {
                        outcome.first_token = self.now;
                    }
                    (outcome.tokens, outcome.ended) = (outcome.tokens + 1, self.now);
                    self.ended += usize::from(ending.is_some());
                }
                Report::Failed(error) => bail!("request {} of the trace failed: {error}", job.link + 1),
                _ => {}
            }
        }
        Ok(())
    }
}
