//! One run: a router and real engines, in virtual time.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use baton_core::{PageHash, Report, Role};
use baton_engine::JobKey;
use hdrhistogram::Histogram;

use super::Policy;
use super::adapters::Adapters;
use super::copies::Storage;
use super::device::Card;
use super::rivals::Rival;
use super::router::{Baton, Command, Peer, Router, Update};
use super::worker::{Copying, Delivery, Input, Purpose, Worker};
use super::workload::Workload;

/// The simulated workers.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(super) struct Hardware {
    /// The number of workers.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub(super) workers: u16,
    /// Gives this many of them the role prefill, and the others decode. Only Baton knows roles.
    #[arg(long, value_name = "WORKERS", default_value_t = 0)]
    pub(super) prefill_workers: u16,
    #[command(flatten)]
    pub(super) card: Card,
    #[command(flatten)]
    pub(super) storage: Storage,
    #[command(flatten)]
    pub(super) adapters: Adapters,
}

impl Hardware {
    fn role(&self, worker: u16) -> Role {
        match self.prefill_workers {
            0 => Role::Both,
            prefillers if worker < prefillers => Role::Prefill,
            _ => Role::Decode,
        }
    }
}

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
    /// On its first worker.
    pub(super) cached_tokens: u32,
    /// The workers that began it.
    pub(super) workers: u32,
}

/// What became of a whole workload.
pub(super) struct Replay {
    /// One for each request that has arrived.
    pub(super) outcomes: Vec<Outcome>,
    /// The microseconds between every two tokens of a request that follow each other.
    pub(super) gaps: Histogram<u64>,
    /// The copies of an adapter into a slot.
    pub(super) adapter_loads: u64,
}

/// Each happens to the worker that it is queued with.
enum Event {
    /// The router hears what the worker did between two steps.
    Updated(Update),
    StepEnded(Update),
    Copied(Input),
}

struct Fleet<'a> {
    workload: &'a Workload,
    router: Box<dyn Router>,
    workers: Vec<Worker>,
    /// By time, then by the order in which they were planned.
    events: BTreeMap<(Duration, u64), (usize, Event)>,
    planned_events: u64,
    now: Duration,
    replay: Replay,
    ended: usize,
}

/// Replays the whole workload.
pub(super) fn replay(workload: &Workload, hardware: &Hardware, policy: Policy, pace: Pace) -> Result<Replay> {
    let page_tokens = workload.trace.block_tokens;
    let workers = (0..hardware.workers).map(|index| Worker::new(hardware, page_tokens, hardware.role(index)));
    let workers: Vec<_> = workers.collect::<Result<_>>()?;
    let specs = workers.iter().map(|worker| worker.spec.clone());
    let router: Box<dyn Router> = match policy.rival() {
        None => Box::new(Baton::new(specs, hardware.adapters)?),
        Some(rule) => Box::new(Rival::new(rule, specs, &hardware.card.paging(page_tokens))),
    };
    let mut fleet = Fleet {
        workload,
        router,
        workers,
        events: BTreeMap::new(),
        planned_events: 0,
        now: Duration::ZERO,
        replay: Replay { outcomes: Vec::new(), gaps: Histogram::new(3)?, adapter_loads: 0 },
        ended: 0,
    };
    while fleet.ended < workload.requests.len() {
        fleet.advance(pace)?;
    }
    Ok(fleet.replay)
}

impl Fleet<'_> {
    /// Moves on to the next arrival, event or wake-up of the router, and acts on it.
    fn advance(&mut self, pace: Pace) -> Result<()> {
        let index = self.replay.outcomes.len();
        let arrival = self.workload.trace.records.get(index).and_then(|record| match pace {
            Pace::SpeedUp(factor) => Duration::try_from_secs_f64(record.seconds / factor).ok(),
            Pace::InFlight(most) => (index - self.ended < most).then_some(self.now),
        });
        let event = self.events.first_key_value().map(|(&(at, _), _)| at);
        let Some(next) = [arrival, event, self.router.next_wakeup()].into_iter().flatten().min() else {
            bail!("the simulation stalled with {} requests ended", self.ended);
        };
        self.now = self.now.max(next);
        if arrival == Some(next) {
            self.replay.outcomes.push(Outcome { arrived: self.now, ..Outcome::default() });
            self.router.submit(self.now, index, self.workload.requests[index].clone())?;
        } else if event == Some(next)
            && let Some((_, (worker, event))) = self.events.pop_first()
        {
            self.handle_event(worker, event)?;
        }
        for (worker, command) in self.router.poll(self.now)? {
            self.give(worker, Input::Command(command))?;
        }
        Ok(())
    }

    fn handle_event(&mut self, worker: usize, event: Event) -> Result<()> {
        match event {
            Event::Updated(update) => self.tell_router(worker, update),
            Event::StepEnded(update) => {
                self.tell_router(worker, update)?;
                // The worker does not wait for the router's answer to its update.
                self.step(worker)
            }
            Event::Copied(input) => self.give(worker, input),
        }
    }

    fn plan(&mut self, at: Duration, worker: usize, event: Event) {
        self.planned_events += 1;
        self.events.insert((at, self.planned_events), (worker, event));
    }

    fn give(&mut self, worker: usize, input: Input) -> Result<()> {
        self.workers[worker].inbox.push(input);
        if self.workers[worker].step_ends.is_none() { self.step(worker) } else { Ok(()) }
    }

    /// Takes a worker's inputs and runs a step, unless it has nothing to do.
    fn step(&mut self, index: usize) -> Result<()> {
        self.workers[index].step_ends = None;
        let inputs = std::mem::take(&mut self.workers[index].inbox);
        let has_inputs = !inputs.is_empty();
        for input in inputs {
            match input {
                Input::Command(command) => self.handle_command(index, command)?,
                Input::Pages(delivery) => self.workers[index].receive(delivery)?,
                Input::Adapter(load) => {
                    self.workers[index].engine.finish_adapter_load(load.slot);
                    self.workers[index].unsent.adapter_loads.push(load);
                    self.replay.adapter_loads += 1;
                }
            }
        }
        if has_inputs {
            let (update, _) = self.take_update(index);
            self.plan(self.now, index, Event::Updated(update));
        }
        let engine = &mut self.workers[index].engine;
        if engine.is_idle() || (engine.awaits_pages() && !has_inputs) {
            return Ok(());
        }
        engine.step()?;
        let (update, busy) = self.take_update(index);
        self.workers[index].step_ends = Some(self.now + busy);
        self.plan(self.now + busy, index, Event::StepEnded(update));
        Ok(())
    }

    /// Also begins the loads that the worker's engine has asked for.
    fn take_update(&mut self, index: usize) -> (Update, Duration) {
        let mut copies = Vec::new();
        let taken = self.workers[index].take_update(self.now, &mut copies);
        for Copying { ends, input } in copies {
            self.plan(ends, index, Event::Copied(input));
        }
        taken
    }

    fn handle_command(&mut self, index: usize, command: Command) -> Result<()> {
        match command {
            Command::Start { job, peer } => self.start(index, job, peer),
            Command::Cancel(id) => {
                self.workers[index].engine.cancel(|job| job.id == id);
                Ok(())
            }
            Command::Prefetch { id, peer, mut pages, request } => {
                if let Some(request) = request {
                    self.workload.add_output_pages(
                        request,
                        self.replay.outcomes[request].tokens,
                        &mut pages,
                    )?;
                }
                pages.truncate((peer.tokens / self.workload.trace.block_tokens) as usize);
                self.fetch(index, peer, pages, |chain| Purpose::Prefetch(id, chain))
            }
        }
    }

    fn start(&mut self, index: usize, key: JobKey, peer: Option<Peer>) -> Result<()> {
        let (request, Worker { engine, unsent, .. }) = (key.link as usize, &mut self.workers[index]);
        if self.router.keeps_queue() && !engine.load().has_room(self.workload.requests[request].priority) {
            unsent.reports.push((key, Report::Refused));
            return Ok(());
        }
        unsent.reports.push((key, Report::Accepted));
        let (job, rules) = self.workload.job(request, self.replay.outcomes[request].tokens)?;
        if let Some(peer) = peer {
            engine.hold(key, peer.tokens as usize);
        }
        engine.add(key, &job, [(0, rules)]);
        let Some(peer) = peer else { return Ok(()) };
        let chain = engine.cacheable_chains(key).pop().unwrap_or_default();
        self.fetch(index, peer, chain, |chain| Purpose::Start(key, chain))
    }

    fn fetch(
        &mut self,
        index: usize,
        peer: Peer,
        chain: Vec<PageHash>,
        purpose: impl FnOnce(Vec<PageHash>) -> Purpose,
    ) -> Result<()> {
        let [worker, peer] = self.workers.get_disjoint_mut([index, peer.worker])?;
        let (names, arrival) = worker.fetch(self.now, peer, &chain);
        let delivery = Delivery { names, purpose: purpose(chain) };
        if delivery.names.is_empty() {
            return worker.receive(delivery);
        }
        self.plan(arrival, index, Event::Copied(Input::Pages(delivery)));
        Ok(())
    }

    fn tell_router(&mut self, worker: usize, mut update: Update) -> Result<()> {
        self.router.update(self.now, worker, &mut update);
        for (job, report) in &update.reports {
            let outcome = &mut self.replay.outcomes[job.link as usize];
            match report {
                Report::Began { cached_tokens } => {
                    if outcome.workers == 0 {
                        outcome.cached_tokens = *cached_tokens;
                    }
                    outcome.workers += 1;
                }
                Report::Token { ending, .. } => {
                    if outcome.tokens == 0 {
                        outcome.first_token = self.now;
                    } else {
                        self.replay.gaps.record((self.now - outcome.ended).as_micros() as u64)?;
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
