//! One seed's routers, workers and callers, and the network between them.

mod admin;
mod calls;
mod faults;
mod system_prompt;
mod transfers;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use baton_core::CacheKind;
use baton_dispatch::{Config, LinkEnd, TenantConfig, WorkerId};
use baton_engine::AdapterLoad;
use baton_proto::link::wire::link_request::Command;
use baton_proto::link::{Update, wire};
use baton_text::TextModel;
use rand::prelude::*;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::caller::Caller;
use super::pages::{Page, PageKind, Transfer};
use super::settings::Settings;
use super::toy::{MODELS, STEP};
use super::worker::ToyWorker;
use super::{Tally, address, text_model};
use crate::fleet::{Fleet, FleetTask, LinkEvent, Worker};
use crate::telemetry::Metrics;
use admin::{AdminCall, Change, Updated};

/// Callers arrive and faults begin until this time. Like every time here, it is in milliseconds.
const BUSY: u64 = 600;

static TEXT: LazyLock<Arc<TextModel>> = LazyLock::new(text_model);

/// Events name routers, workers and callers by their index, and links by their key.
enum Event {
    Call(usize),
    Cancel(usize),
    Vanish(usize),
    Sleep(usize, bool),
    Dial {
        router: usize,
        worker: usize,
    },
    Down(u64, Box<Command>),
    Up(u64, Box<Update>),
    /// One end learns that the link is broken.
    RouterNotices(u64, LinkEnd),
    WorkerNotices(u64),
    Step(usize),
    Wake(usize),
    CrashWorker(usize),
    CrashRouter(usize),
    Partition,
    /// A connection is reset, and both its ends live on.
    Cut,
    Drain(usize, bool),
    /// A worker's call for pages reaches the worker that is to send them.
    Read(usize, Box<Transfer>),
    Deliver(usize, Box<Transfer>, Vec<Page>),
    Change(Change),
    /// The newest admin call's caller goes away.
    CancelChange,
    /// These two happen only if the worker is still the same instance.
    AdapterLoaded {
        worker: usize,
        instance: u64,
        load: AdapterLoad,
    },
    WeightsLoaded {
        worker: usize,
        instance: u64,
    },
}

/// A bug that can be planted in the workers, to show that the simulation would notice it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flaw {
    /// Pages of this kind are taken whatever their checksum.
    Unchecked(PageKind),
    /// A slot that has had an adapter keeps it.
    KeepsOldAdapter,
    /// A switch changes only the revision in the hello.
    KeepsOldWeights,
}

struct Router {
    fleet: Fleet,
    task: FleetTask,
    metrics: Arc<Metrics>,
    /// The time of the router's next planned `Wake`.
    wakes: Option<u64>,
}

struct Link {
    router: usize,
    worker: usize,
    /// The router's end of the link. Each end is set while its side believes the link to be open.
    at_router: Option<(WorkerId, mpsc::UnboundedReceiver<wire::LinkRequest>)>,
    at_worker: bool,
    /// Nothing more gets through.
    cut: bool,
    /// When the last message to the worker, and the last to the router, arrive. No message overtakes another.
    arrivals: [u64; 2],
}

pub(super) struct World<'a> {
    random: StdRng,
    tally: &'a mut Tally,
    now: u64,
    epoch: Instant,
    /// By time, then by the order in which they were planned.
    events: BTreeMap<(u64, u64), Event>,
    serial: u64,
    config: Config,
    longest_delay: u64,
    /// The cache groups of most workers.
    kinds: &'static [CacheKind],
    /// The share of transfers that go wrong.
    fault_rate: f64,
    pub(super) flaw: Option<Flaw>,
    /// Whether adapters and weights change during this run.
    has_changes: bool,
    /// Whether any process has crashed or any link has broken, but for a switch.
    has_lost_link: bool,
    /// Whether any worker was of a release that cannot switch.
    had_old_worker: bool,
    admin_calls: Vec<AdminCall>,
    updated: Option<Updated>,
    /// The workers that have crashed.
    crashes: u32,
    routers: Vec<Router>,
    /// Each worker, with whether its next step is planned.
    workers: Vec<(ToyWorker, bool)>,
    links: BTreeMap<u64, Link>,
    callers: Vec<Caller>,
}

impl<'a> World<'a> {
    pub(super) fn new(seed: u64, tally: &'a mut Tally) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let config = Config {
            max_queued_requests: random.random_range(2..12),
            ageing_seconds: 0.2,
            worker_wait_seconds: *[0.1, 30.0].choose(&mut random).unwrap(),
            tenants: [("a".into(), TenantConfig::default().with_max_concurrent(3))].into(),
            ..Config::default()
        };
        let longest_delay = *[1, 10, 60].choose(&mut random).unwrap();
        let kinds = *MODELS.choose(&mut random).unwrap();
        let fault_rate = *[0.0, 0.3, 0.6].choose(&mut random).unwrap();
        let (now, serial, crashes, events, routers, workers, links, callers) = Default::default();
        let epoch = Instant::now();
        let has_changes = random.random_bool(0.6);
        Self {
            random,
            tally,
            now,
            epoch,
            events,
            serial,
            config,
            longest_delay,
            kinds,
            fault_rate,
            flaw: None,
            has_changes,
            has_lost_link: false,
            had_old_worker: false,
            admin_calls: Vec::new(),
            updated: None,
            crashes,
            routers,
            workers,
            links,
            callers,
        }
    }

    pub(super) fn run(mut self) {
        self.workers = (0..self.random.random_range(1..=4)).map(|_| (self.new_worker(), false)).collect();
        self.routers = (0..self.random.random_range(1..=2)).map(|index| self.new_router(index)).collect();
        self.plan_callers();
        if self.has_changes {
            self.plan_changes();
        }
        // Only where nothing else goes wrong can a lost stream be blamed on an update.
        if self.has_changes && self.random.random_bool(0.4) {
            self.fault_rate = 0.0;
        } else {
            self.plan_faults();
        }
        self.come_to_rest();
    }

    /// Lets all that is planned happen, and checks that nothing is left.
    fn come_to_rest(mut self) {
        while let Some(((now, _), event)) = self.events.pop_first() {
            assert!(now < 600_000, "the world has not come to rest");
            self.now = now;
            self.happen(event);
            for router in 0..self.routers.len() {
                self.settle(router);
            }
        }
        assert!(self.callers.iter().all(|caller| caller.done), "a request never ended");
        assert!(self.routers.iter().all(|router| router.task.state.holds_nothing()), "a router leaked");
        for (worker, _) in &self.workers {
            assert!(worker.engine.is_idle() && worker.engine.load().used_pages == 0, "a worker leaked");
            self.tally.add("preemptions", worker.engine.load().preemptions);
            self.tally.add("refused starts", worker.refusals);
            self.tally.add("starts that could not read their adapter", worker.bad_sources);
        }
        self.check_agreement();
    }

    fn at(&mut self, time: u64, event: Event) {
        self.serial += 1;
        self.events.insert((time, self.serial), event);
    }

    fn within(&mut self, longest: u64, event: Event) {
        let time = self.now + self.random.random_range(1..=longest);
        self.at(time, event);
    }

    fn instant(&self, time: u64) -> Instant {
        self.epoch + Duration::from_millis(time)
    }

    fn unix_micros(&self) -> u64 {
        1 + 1000 * self.now
    }

    fn new_worker(&mut self) -> ToyWorker {
        let kinds =
            if self.random.random_bool(0.8) { self.kinds } else { MODELS.choose(&mut self.random).unwrap() };
        let settings = Settings::random(kinds, if self.has_changes { 0.03 } else { 0.15 }, &mut self.random);
        let mut worker = ToyWorker::new(kinds, settings, self.random.random());
        worker.weights.started_at = self.unix_micros();
        self.had_old_worker |= !worker.can_switch();
        worker
    }

    fn new_router(&mut self, router: usize) -> Router {
        for worker in 0..self.workers.len() {
            self.within(20, Event::Dial { router, worker });
        }
        let (metrics, _) = Metrics::new();
        let now = self.instant(self.now);
        let (fleet, mut task) = Fleet::new(self.config.clone(), Arc::clone(&metrics), now).unwrap();
        task.state
            .handle_link_event(now, LinkEvent::Discovered((0..self.workers.len()).map(address).collect()));
        Router { fleet, task, metrics, wakes: None }
    }

    fn happen(&mut self, event: Event) {
        let now = self.instant(self.now);
        match event {
            Event::Call(caller) => self.call(caller),
            Event::Cancel(caller) => {
                if let Caller { run: Some((run, _)), cancelled, .. } = &mut self.callers[caller] {
                    run.canceller.cancel();
                    *cancelled = true;
                }
            }
            Event::Vanish(caller) if self.callers[caller].done => {}
            Event::Vanish(caller) => {
                self.callers[caller].run = None;
                self.end(caller, "vanished");
            }
            Event::Sleep(caller, asleep) => self.callers[caller].asleep = asleep,
            Event::Dial { router, worker } => self.dial(router, worker),
            Event::Down(key, command) => {
                if let Link { worker, at_worker: true, cut: false, .. } = self.links[&key] {
                    self.workers[worker].0.handle_command(key, *command);
                    self.publish(worker);
                }
            }
            Event::Up(key, update) => {
                if let Link { router, at_router: Some((id, _)), cut: false, .. } = self.links[&key] {
                    self.routers[router].task.state.handle_link_event(now, LinkEvent::Updated(id, update));
                }
            }
            Event::RouterNotices(key, end) => {
                let link = self.links.get_mut(&key).unwrap();
                if let Some((id, _)) = link.at_router.take() {
                    let router = link.router;
                    let worker = link.worker;
                    self.routers[router].task.state.handle_link_event(now, LinkEvent::Unlinked(id, end));
                    self.within(300, Event::Dial { router, worker });
                }
            }
            Event::WorkerNotices(key) => {
                let link = self.links.get_mut(&key).unwrap();
                link.at_worker = false;
                let worker = link.worker;
                self.workers[worker].0.engine.cancel(|job| job.link == key);
                self.workers[worker].0.weights.holds.remove(&key);
                self.publish(worker);
            }
            Event::Step(worker) => {
                self.workers[worker].1 = false;
                self.workers[worker].0.engine.step().unwrap();
                self.publish(worker);
            }
            Event::Wake(router) => {
                self.routers[router].wakes.take_if(|&mut at| at == self.now);
            }
            Event::CrashWorker(worker) => self.crash_worker(worker),
            Event::CrashRouter(router) => self.crash_router(router),
            Event::Partition => self.partition(),
            Event::Cut => self.cut(),
            Event::Drain(worker, draining) => {
                self.workers[worker].0.draining = draining;
                self.publish(worker);
            }
            Event::Read(worker, transfer) => self.read(worker, transfer),
            Event::Deliver(worker, transfer, pages) => self.deliver(worker, &transfer, pages),
            Event::Change(change) => self.change(change),
            Event::CancelChange => {
                self.admin_calls.pop();
            }
            Event::AdapterLoaded { worker, instance, .. } | Event::WeightsLoaded { worker, instance }
                if self.workers[worker].0.instance != instance => {}
            Event::AdapterLoaded { worker, load, .. } => {
                self.workers[worker].0.finish_adapter_load(load);
                self.publish(worker);
            }
            Event::WeightsLoaded { worker, .. } => self.finish_switch(worker),
        }
    }

    fn keys(&self, chosen: impl Fn(&Link) -> bool) -> Vec<u64> {
        self.links.iter().filter(|(_, link)| chosen(link)).map(|(&key, _)| key).collect()
    }

    fn dial(&mut self, router: usize, worker: usize) {
        if !self
            .keys(|link| (link.router, link.worker) == (router, worker) && link.at_router.is_some())
            .is_empty()
        {
            return;
        }
        let (commands, sent) = mpsc::unbounded_channel();
        let (reply, mut id) = oneshot::channel();
        let linked =
            Worker::new(address(worker), self.workers[worker].0.hello(), Arc::clone(&TEXT), commands);
        let now = self.instant(self.now);
        self.routers[router].task.state.handle_link_event(now, LinkEvent::Linked(Box::new(linked), reply));
        let at_router = Some((id.try_recv().unwrap(), sent));
        let link = Link { router, worker, at_router, at_worker: true, cut: false, arrivals: [0; 2] };
        self.links.insert(self.links.len() as u64, link);
    }

    fn send(&mut self, key: u64, event: Event) {
        let goes_up = !matches!(event, Event::Down(..));
        let arrival = &mut self.links.get_mut(&key).unwrap().arrivals[usize::from(goes_up)];
        *arrival = (*arrival).max(self.now + self.random.random_range(0..=self.longest_delay));
        let arrival = *arrival;
        self.at(arrival, event);
    }

    fn publish(&mut self, worker: usize) {
        let update = self.workers[worker].0.output();
        for key in self.keys(|link| link.worker == worker && link.at_worker) {
            self.send(key, Event::Up(key, Box::new(update(key))));
        }
        for transfer in std::mem::take(&mut self.workers[worker].0.transfers) {
            self.within(self.longest_delay, Event::Read(worker, Box::new(transfer)));
        }
        self.begin_loads(worker);
        let (toy, stepping) = &mut self.workers[worker];
        if !toy.engine.is_idle() && !std::mem::replace(stepping, true) {
            self.at(self.now + STEP.as_millis() as u64, Event::Step(worker));
        }
    }

    /// Does what a router's task and its calls do whenever they are woken.
    fn settle(&mut self, index: usize) {
        let now = self.instant(self.now);
        self.poll_admin_calls();
        let Router { task, wakes, .. } = &mut self.routers[index];
        while let Ok(order) = task.orders.try_recv() {
            task.state.handle_order(now, order);
        }
        task.state.decide(now);
        let wanted = task.state.next_wakeup().map(|at| (at - self.epoch).as_millis() as u64 + 1);
        if let Some(at) =
            wanted.map(|at| at.max(self.now + 1)).filter(|&at| wakes.is_none_or(|planned| at < planned))
        {
            *wakes = Some(at);
            self.at(at, Event::Wake(index));
        }
        let mut commands = Vec::new();
        for (&key, link) in self.links.iter_mut().filter(|(_, link)| link.router == index) {
            while let Some(request) = link.at_router.as_mut().and_then(|(_, sent)| sent.try_recv().ok()) {
                commands.push((key, Box::new(request.command.unwrap())));
            }
        }
        for (key, command) in commands {
            self.send(key, Event::Down(key, command));
        }

        self.poll_admin_calls();
        for caller in 0..self.callers.len() {
            if self.callers[caller].run.as_ref().is_some_and(|&(_, router)| router == index) {
                match self.callers[caller].read() {
                    Some(Ok(outcome)) => {
                        self.tally.add("hand-offs", outcome.handoffs.into());
                        if self.callers[caller].has_adapter() {
                            self.tally.add("completed with an adapter", 1);
                            self.tally.add("hand-offs with an adapter", outcome.handoffs.into());
                        }
                        if self.callers[caller].has_image() {
                            self.tally.add("completed with an image", 1);
                            self.tally.add("hand-offs with an image", outcome.handoffs.into());
                            self.tally.add("hits on an image", (outcome.cached_tokens > Some(0)).into());
                        }
                        self.tally.add("cached tokens", outcome.cached_tokens.unwrap_or(0).into());
                        self.end(
                            caller,
                            if self.callers[caller].cancelled { "cancelled" } else { "completed" },
                        );
                    }
                    Some(Err(error)) => self.failed(caller, &error),
                    None => {}
                }
            }
        }
    }
}
