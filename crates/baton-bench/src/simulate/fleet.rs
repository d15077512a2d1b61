//! One run: a router and real engines, in virtual time.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use baton_core::{PageHash, Report};
use baton_engine::JobKey;
use hdrhistogram::Histogram;

use super::design::FleetDesign;
use super::policy::Policy;
use super::rivals::Rival;
use super::router::{Baton, Command, Peer, Router, Update};
use super::worker::{Delivery, Input, LocalCopy, Purpose, Worker};
use super::workload::Workload;

/// When requests arrive.
#[derive(Clone, Copy, Debug)]
pub(super) enum Pace {
    /// At the trace's times, divided by this factor.
    SpeedUp(f64),
    /// Whenever fewer than this many requests are unfinished.
    InFlight(usize),
}

/// What became of one request. Its times count from the start of the run.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outcome {
    pub(super) arrived: Duration,
    pub(super) first_token: Duration,
    /// When its latest token came.
    pub(super) last_token: Duration,
    /// The tokens that it has had so far.
    pub(super) tokens: u32,
    /// The prompt tokens that its first worker found in the cache.
    pub(super) cached_tokens: u32,
    /// How many workers have started it. More than one means that it was handed off.
    pub(super) workers: u32,
}

impl Outcome {
    pub(super) fn first_token_seconds(&self) -> f64 {
        (self.first_token - self.arrived).as_secs_f64()
    }

    /// The mean time for each token after the first, or `None` if there was only one token.
    pub(super) fn per_token_seconds(&self) -> Option<f64> {
        (self.tokens > 1)
            .then(|| (self.last_token - self.first_token).as_secs_f64() / f64::from(self.tokens - 1))
    }
}

/// What became of a whole workload.
pub(super) struct Replay {
    /// One for each request that has arrived, in the order of the trace.
    pub(super) outcomes: Vec<Outcome>,
    /// The microseconds between consecutive tokens of each request.
    pub(super) gaps: Histogram<u64>,
    /// How many times an adapter was copied into a slot.
    pub(super) adapter_loads: u64,
    /// The most requests that were unfinished at one time.
    pub(super) most_in_flight: usize,
    /// Whether the condition of [`replay_while`] ended the run.
    pub(super) was_stopped: bool,
}

/// Something that happens to one worker at a planned time.
enum Event {
    /// The router hears what the worker did between two steps.
    Updated(Update),
    StepEnded(Update),
    /// A copy of pages or of an adapter has arrived.
    Copied(Input),
}

struct Fleet<'a> {
    workload: &'a Workload,
    router: Box<dyn Router>,
    workers: Vec<Worker>,
    /// Each event with its worker's index, ordered by time and then by the order in which they were planned.
    events: BTreeMap<(Duration, u64), (usize, Event)>,
    planned_events: u64,
    now: Duration,
    replay: Replay,
    ended_requests: usize,
    /// The condition of [`replay_while`].
    goes_on: &'a mut dyn FnMut(&Outcome) -> bool,
}

/// Replays the whole workload.
pub(super) fn replay(
    workload: &Workload,
    design: &FleetDesign,
    policy: Policy,
    pace: Pace,
) -> Result<Replay> {
    replay_while(workload, design, policy, pace, |_| true)
}

/// Replays the workload. It calls `goes_on` with each request that ends, and stops once that returns false.
pub(super) fn replay_while(
    workload: &Workload,
    design: &FleetDesign,
    policy: Policy,
    pace: Pace,
    mut goes_on: impl FnMut(&Outcome) -> bool,
) -> Result<Replay> {
    let workers = (0..design.workers).map(|index| Worker::new(&design.worker, design.role(index)));
    let workers: Vec<_> = workers.collect::<Result<_>>()?;
    let specs = workers.iter().map(|worker| worker.spec.clone());
    let router: Box<dyn Router> = match policy.rival() {
        None => Box::new(Baton::new(specs, design.worker.adapters)?),
        Some(rule) => Box::new(Rival::new(rule, specs, &design.worker.paging())),
    };
    let mut fleet = Fleet {
        workload,
        router,
        workers,
        events: BTreeMap::new(),
        planned_events: 0,
        now: Duration::ZERO,
        replay: Replay {
            outcomes: Vec::new(),
            gaps: Histogram::new(3)?,
            adapter_loads: 0,
            most_in_flight: 0,
            was_stopped: false,
        },
        ended_requests: 0,
        goes_on: &mut goes_on,
    };
    while fleet.ended_requests < workload.requests.len() && !fleet.replay.was_stopped {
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
            Pace::InFlight(most) => (index - self.ended_requests < most).then_some(self.now),
        });
        let event = self.events.first_key_value().map(|(&(at, _), _)| at);
        let Some(next) = [arrival, event, self.router.next_wakeup()].into_iter().flatten().min() else {
            bail!("the simulation stalled with {} requests ended", self.ended_requests);
        };
        self.now = self.now.max(next);
        if arrival == Some(next) {
            self.replay.outcomes.push(Outcome { arrived: self.now, ..Outcome::default() });
            self.replay.most_in_flight = self.replay.most_in_flight.max(index + 1 - self.ended_requests);
            self.router.submit(self.now, index, self.workload.requests[index].clone())?;
        } else if event == Some(next)
            && let Some((_, (worker, event))) = self.events.pop_first()
        {
            self.handle_event(worker, event)?;
        }
        for (worker, command) in self.router.poll(self.now)? {
            self.deliver(worker, Input::Command(command))?;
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
            Event::Copied(input) => self.deliver(worker, input),
        }
    }

    fn plan(&mut self, at: Duration, worker: usize, event: Event) {
        self.planned_events += 1;
        self.events.insert((at, self.planned_events), (worker, event));
    }

    /// Puts an input in a worker's inbox. An idle worker takes it at once.
    fn deliver(&mut self, worker: usize, input: Input) -> Result<()> {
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
        if engine.is_idle() || (engine.is_waiting_for_loads() && !has_inputs) {
            return Ok(());
        }
        engine.step()?;
        let (update, busy) = self.take_update(index);
        self.workers[index].step_ends = Some(self.now + busy);
        self.plan(self.now + busy, index, Event::StepEnded(update));
        Ok(())
    }

    /// Returns a worker's update and the time that its device worked, and plans the copies that it has started.
    fn take_update(&mut self, index: usize) -> (Update, Duration) {
        let mut copies = Vec::new();
        let taken = self.workers[index].take_update(self.now, &mut copies);
        for LocalCopy { ends, input } in copies {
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
                pages.truncate((peer.tokens / self.workload.page_tokens) as usize);
                self.fetch(index, peer, pages, Purpose::Prefetch(id))
            }
        }
    }

    fn start(&mut self, index: usize, key: JobKey, peer: Option<Peer>) -> Result<()> {
        let request = key.link as usize;
        let Worker { engine, unsent, .. } = &mut self.workers[index];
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
        self.fetch(index, peer, chain, Purpose::Start(key))
    }

    /// Starts to copy the pages of `chain` from a peer to the worker at `index`.
    fn fetch(&mut self, index: usize, peer: Peer, chain: Vec<PageHash>, purpose: Purpose) -> Result<()> {
        let [worker, peer] = self.workers.get_disjoint_mut([index, peer.worker])?;
        let names = worker.pages_to_fetch(peer, &chain, purpose);
        let delivery = Delivery { names, chain, purpose };
        if delivery.names.is_empty() {
            return worker.receive(delivery);
        }
        let arrival = worker.begin_fetch(self.now, peer, &delivery.names);
        self.plan(arrival, index, Event::Copied(Input::Pages(delivery)));
        Ok(())
    }

    /// Gives the router a worker's update, and records the tokens that callers get from it.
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
                        self.replay.gaps.record((self.now - outcome.last_token).as_micros() as u64)?;
                    }
                    outcome.tokens += 1;
                    outcome.last_token = self.now;
                    if ending.is_some() {
                        self.ended_requests += 1;
                        self.replay.was_stopped |= !(self.goes_on)(outcome);
                    }
                }
                Report::Failed(error) => bail!("request {} of the trace failed: {error}", job.link + 1),
                _ => {}
            }
        }
        Ok(())
    }
}
