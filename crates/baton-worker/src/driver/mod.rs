//! The thread that owns the engine. It takes events between steps, and never waits for a link.

mod adapters;
#[cfg(test)]
mod encoder_tests;
mod images;
mod links;
mod switch;
#[cfg(test)]
mod switch_tests;
mod transfers;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use baton_core::{CopyRates, Load, Report, Result, Task};
use baton_edge::LinkDialler;
use baton_engine::{DeviceError, Engine, EngineOutput, JobKey};
use baton_model::ModelExecutor;
use baton_proto::link::{Found, Hello, Peer, Prefetch, Update};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};

pub(crate) use self::adapters::AdapterEvent;
use self::links::Links;
use self::switch::Switch;
pub(crate) use self::switch::SwitchEvent;
use self::transfers::{ActiveFetch, Purpose, transfer_events};
use crate::adapters::Adapters;
use crate::caller_memory::CallerMemory;
use crate::checkpoints::{Candidate, CheckpointReader};
use crate::images::{Decoded, ImageDecoder};
use crate::load::LoadedWorker;
use crate::metrics::Metrics;
use crate::pages::{Arrivals, Rate, TransferEvent, Transfers};
use crate::prepare::{JobResources, NotPrepared, Prepared, Preparer};
use crate::watchdog::{Abort, StepWatchdog};

/// How long a worker waits after its last job before it stops or switches weights. A request may send a further job.
/// And a job that was moved away comes back if its new worker refuses it, or if only its link broke.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
/// How often a worker that is due to switch weights checks whether a job is still being prepared.
const PREPARING_POLL: Duration = Duration::from_millis(50);

/// Everything that other threads send to the driver.
pub(crate) enum Event {
    /// A router has connected. It gets a hello with the current state, and then an update for every later change.
    Linked {
        link: u64,
        /// Gets `None` while new weights are being loaded.
        hello: oneshot::Sender<Option<Hello>>,
        updates: mpsc::Sender<Update>,
    },
    Unlinked(u64),
    Start {
        key: JobKey,
        prepared: Result<Prepared, NotPrepared>,
        /// Set if no other worker is ready, so that a draining worker must take the job.
        even_if_draining: bool,
        /// The worker to fetch the job's pages from.
        peer: Option<Peer>,
    },
    Cancel(JobKey),
    Prefetch {
        key: JobKey,
        /// `None` if the command cannot be read. It is acknowledged all the same.
        prefetch: Option<Prefetch>,
    },
    Transfer {
        /// The worker's instance id when the transfer began. A switch of weights changes the id.
        instance: u64,
        event: TransferEvent,
    },
    Adapter(AdapterEvent),
    Decoded(Decoded),
    Switch(SwitchEvent),
    /// A router says whether it may still send a job back to this worker, in which case the weights must not be
    /// switched yet.
    HoldSwitch {
        link: u64,
        holds: bool,
    },
    /// How an admin command ended.
    Answer {
        key: JobKey,
        outcome: Result<Found>,
    },
    Drain(bool),
    /// Drains for good, and ends the thread once no job is left.
    Stop,
}

/// The parts of the served revision that the link service and the page service use.
#[derive(Clone)]
pub(crate) struct ServedRevision {
    pub(crate) preparer: Arc<Preparer>,
    pub(crate) transfers: Arc<Transfers>,
}

/// What an idle worker does next.
enum Next {
    Handle(Box<Event>),
    Switch,
    Exit,
}

pub(crate) struct Driver {
    engine: Engine<ModelExecutor>,
    abort: Abort,
    hello: Hello,
    metrics: Metrics,
    links: Links,
    /// Work on other threads reports back through clones of this.
    events: Sender<Event>,
    memory: Arc<CallerMemory>,
    /// What each job in the engine holds in host memory.
    resources: HashMap<JobKey, JobResources>,
    served: ServedRevision,
    /// Publishes `served` to the link service and the page service.
    served_sender: watch::Sender<ServedRevision>,
    /// Where loads and fetches run.
    runtime: Handle,
    fetches: Vec<ActiveFetch>,
    /// Pages that have come since the last step.
    arrivals: Vec<Arrivals>,
    adapters: Arc<Adapters>,
    /// How fast adapters have lately been copied into slots.
    adapter_rate: Rate,
    image_decoder: ImageDecoder,
    checkpoints: CheckpointReader,
    /// The checkpoint that a router last asked about, so that a switch to it need not read it again.
    last_read: Option<Candidate>,
    switch: Option<Switch>,
    /// Whether an operator has drained the worker. That outlasts a switch.
    is_drained: bool,
    stopping: bool,
    /// Set if the worker was told to stop while it loaded new weights, which leaves the device unusable.
    has_stopped: bool,
    /// The earliest time at which a stopping worker that is idle exits.
    grace_until: Instant,
}

impl Driver {
    /// Must be called inside the runtime that is to run the transfers. `events` is the sending end of the channel that
    /// [`Self::run`] gets.
    pub(crate) fn new(
        loaded: LoadedWorker,
        metrics: Metrics,
        dialler: LinkDialler,
        events: Sender<Event>,
    ) -> Self {
        let LoadedWorker { model, engine, abort, memory, tiers, adapters, checkpoints, hello } = loaded;
        let read_events = events.clone();
        let adapters = Adapters::new(adapters, metrics.adapters.clone(), move || {
            read_events.send(Event::Adapter(AdapterEvent::Read)).ok();
        });
        let served = ServedRevision {
            preparer: Arc::new(Preparer::new(Arc::new(model), Arc::clone(&memory), Arc::clone(&adapters))),
            transfers: Arc::new(Transfers::new(tiers, dialler, transfer_events(&events, hello.instance))),
        };
        let driver = Self {
            engine,
            abort,
            image_decoder: ImageDecoder::new(checkpoints.config(), &memory),
            hello,
            metrics,
            links: Links::default(),
            events,
            memory,
            resources: HashMap::new(),
            served_sender: watch::Sender::new(served.clone()),
            served,
            runtime: Handle::current(),
            fetches: Vec::new(),
            arrivals: Vec::new(),
            adapters,
            adapter_rate: Rate::default(),
            checkpoints,
            last_read: None,
            switch: None,
            is_drained: false,
            stopping: false,
            has_stopped: false,
            grace_until: Instant::now(),
        };
        driver.metrics.record(&EngineOutput::default(), &driver.load(), driver.engine.capacity());
        driver.adapters.take_changes();
        driver
    }

    /// The revision that is being served. It changes before any router gets the hello of a new revision.
    pub(crate) fn watch_served(&self) -> watch::Receiver<ServedRevision> {
        self.served_sender.subscribe()
    }

    fn load(&self) -> Load {
        let adapter = self.adapter_rate.bytes_per_second(Instant::now());
        Load {
            tier_pages: self.served.transfers.tiers.held_pages(),
            copy_rates: CopyRates { adapter, ..self.served.transfers.rates() },
            ..self.engine.load()
        }
    }

    fn is_draining(&self) -> bool {
        self.is_drained || self.stopping || self.drains_to_switch()
    }

    pub(crate) fn run(
        mut self,
        events: &Receiver<Event>,
        watchdog: &StepWatchdog,
    ) -> Result<(), DeviceError> {
        while !self.has_stopped {
            let mut first = None;
            if self.engine.is_idle() {
                match self.await_next(events) {
                    Next::Handle(event) => first = Some(*event),
                    Next::Switch => {
                        self.switch_weights(events, watchdog)?;
                        self.import_arrivals()?;
                        continue;
                    }
                    Next::Exit => break,
                }
            } else if self.engine.is_waiting_for_loads() {
                first = events.recv().ok();
            }
            let mut handled = 0;
            for event in first.into_iter().chain(events.try_iter()) {
                self.handle(event)?;
                handled += 1;
            }
            self.import_arrivals()?;
            // Routers wait for the answers to their starts before they send more, and the step may be long.
            if handled > 0 {
                self.publish()?;
            }
            if !self.engine.is_idle() {
                watchdog.during(|| self.engine.step())?;
                self.publish()?;
            }
        }
        Ok(())
    }

    /// Waits while the engine is idle. In that state, reserved caller memory means that a job is being prepared.
    fn await_next(&mut self, events: &Receiver<Event>) -> Next {
        let handle = |event| Next::Handle(Box::new(event));
        let Some(mut due) = self.stopping.then_some(self.grace_until).or(self.switch_time()) else {
            return events.recv().map_or(Next::Exit, handle);
        };
        loop {
            match events.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(event) => return handle(event),
                Err(RecvTimeoutError::Timeout) if !self.stopping => {
                    if !self.memory.is_in_use() {
                        return Next::Switch;
                    }
                    due = Instant::now() + PREPARING_POLL;
                }
                Err(RecvTimeoutError::Timeout)
                    if self.memory.is_in_use() || self.served.transfers.is_serving() =>
                {
                    self.restart_grace_period();
                    due = self.grace_until;
                }
                Err(_) => return Next::Exit,
            }
        }
    }

    fn restart_grace_period(&mut self) {
        self.grace_until = Instant::now() + GRACE_PERIOD;
    }

    fn handle(&mut self, event: Event) -> Result<(), DeviceError> {
        match event {
            Event::Linked { link, hello, updates } => {
                self.publish()?;
                let load = self.load();
                let pages = self.engine.shareable_pages().collect();
                let mut message = Hello { load, pages, draining: self.is_draining(), ..self.hello.clone() };
                self.served.transfers.tiers.describe(&mut message);
                self.adapters.describe(&mut message);
                if hello.send(Some(message)).is_ok() {
                    self.links.insert(link, updates);
                }
            }
            Event::Unlinked(link) => self.unlink(link),
            Event::Start { key, prepared: Ok(prepared), even_if_draining, peer } => {
                self.start(key, prepared, even_if_draining, peer);
            }
            Event::Start { key, prepared: Err(NotPrepared::Failed(error)), .. } => {
                self.links.report(key, Report::Failed(error))
            }
            Event::Start { key, prepared: Err(NotPrepared::Refused), .. } => {
                self.links.report(key, Report::Refused)
            }
            Event::Cancel(key) => {
                if self.resources.contains_key(&key) {
                    self.postpone_switch();
                }
                self.engine.cancel(|job| job == key);
            }
            Event::Prefetch { key, prefetch: Some(prefetch) }
                if !self.stopping && self.links.contains(key.link) =>
            {
                self.prefetch(key.link, prefetch)
            }
            Event::Prefetch { key, .. } => self.links.acknowledge_prefetch(key),
            Event::Transfer { instance, event } if instance == self.hello.instance => {
                self.handle_transfer(event)?
            }
            // This transfer began before a switch, so its pages are those of other weights.
            Event::Transfer { .. } => {}
            Event::Adapter(event) => self.handle_adapter(event),
            Event::Decoded(decoded) => self.finish_decoding(decoded),
            Event::Switch(event) => self.handle_switch(event),
            Event::HoldSwitch { link, holds } => self.links.set_hold(link, holds),
            Event::Answer { key, outcome } => self.links.answer(key, outcome),
            Event::Drain(draining) => {
                self.is_drained = draining;
                tracing::info!(draining = self.is_draining(), "a router changed the drain state");
            }
            Event::Stop => {
                self.stopping = true;
                self.abandon_switch_to_stop();
                if self.links.is_empty() {
                    self.grace_until = Instant::now();
                }
            }
        }
        Ok(())
    }

    fn start(&mut self, key: JobKey, prepared: Prepared, even_if_draining: bool, peer: Option<Peer>) {
        let Prepared { job, running, ended, score_draws, resources } = prepared;
        if !self.links.contains(key.link) {
            return;
        }
        if (self.is_draining() && !even_if_draining) || !self.engine.load().has_room(job.priority) {
            return self.links.report(key, Report::Refused);
        }
        self.links.report(key, Report::Accepted);
        for (choice, ending) in ended {
            self.links.report(key, Report::Ended { choice, ending });
        }
        if running.is_empty() && matches!(job.task, Task::Generate(_)) {
            return;
        }
        let peer = peer.filter(|_| !job.is_for_encoder());
        if let Some(peer) = peer {
            self.engine.hold(key, peer.tokens as usize);
        }
        match job.task {
            Task::Score(_) => self.engine.add_scoring(key, &job, score_draws),
            _ => self.engine.add(key, &job, running),
        }
        if let Some(peer) = peer {
            self.fetch(key, Purpose::Start, peer.address, self.engine.cacheable_chains(key));
        }
        self.resources.insert(key, resources);
    }

    fn unlink(&mut self, link: u64) {
        self.links.remove(link);
        if self.resources.keys().any(|job| job.link == link) {
            self.postpone_switch();
        }
        self.engine.cancel(|job| job.link == link);
    }

    /// Starts the loads of pages, adapters and images that the engine has asked for, and sends every link one update.
    fn publish(&mut self) -> Result<(), DeviceError> {
        let mut output = self.engine.take_output();
        let load = self.load();
        output.pages.extend(self.served.transfers.tiers.take_events());
        for page_load in output.loads.drain(..) {
            self.start_load(page_load);
        }
        for decoding in output.images.decodings.drain(..) {
            self.start_decoding(decoding);
        }
        for adapter_load in output.adapter_loads.drain(..) {
            self.start_adapter_load(adapter_load)?;
        }
        let jobs: HashSet<JobKey> = self.engine.jobs().collect();
        let ended_jobs = self.resources.extract_if(|key, _| !jobs.contains(key)).count();
        if ended_jobs > 0 {
            self.restart_grace_period();
        }
        self.metrics.record(&output, &load, self.engine.capacity());
        for (key, report) in output.reports {
            self.links.report(key, report);
        }
        let changes = self.adapters.take_changes();
        let lost = self.links.send(&Update {
            pages: output.pages,
            load,
            draining: self.is_draining(),
            adapters: changes.entries,
            residences: changes.residences,
            ..Update::default()
        });
        if lost.is_empty() {
            return Ok(());
        }
        for link in lost {
            self.unlink(link);
        }
        self.publish()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use baton_core::Pooling;

    use super::*;
    use crate::WorkerConfig;
    use crate::testing::{job, tiny_model};

    const KEY: JobKey = JobKey { link: 0, id: 0 };

    struct Linked {
        driver: Driver,
        /// A job that the driver has not heard of yet.
        start: Event,
        _updates: mpsc::Receiver<Update>,
    }

    fn linked() -> Linked {
        let dialler = WorkerConfig::default().peer_dialler().unwrap();
        let metrics = Metrics::new("tiny".into()).0;
        let mut driver = Driver::new(tiny_model(), metrics, dialler, channel().0);
        let (hello, _hello) = oneshot::channel();
        let (updates, _updates) = mpsc::channel(64);
        driver.handle(Event::Linked { link: KEY.link, hello, updates }).unwrap();
        let prepared = driver.served.preparer.prepare(job(Task::Embed(Pooling::Last)));
        assert!(prepared.is_ok());
        Linked {
            driver,
            start: Event::Start { key: KEY, prepared, even_if_draining: true, peer: None },
            _updates,
        }
    }

    #[tokio::test]
    async fn a_worker_stays_for_the_next_job_whether_it_is_stopped_before_or_after_the_last_one_ends() {
        for stops_first in [true, false] {
            let Linked { mut driver, start, _updates } = linked();
            driver.handle(start).unwrap();
            if stops_first {
                driver.handle(Event::Stop).unwrap();
            }
            let before = Instant::now();
            while !driver.engine.is_idle() {
                driver.engine.step().unwrap();
                driver.publish().unwrap();
            }
            if !stops_first {
                driver.handle(Event::Stop).unwrap();
            }
            assert!(driver.grace_until >= before + GRACE_PERIOD);
        }
    }

    #[tokio::test]
    async fn a_stopping_worker_stays_while_it_prepares_a_job_and_no_longer() {
        let Linked { mut driver, start, _updates } = linked();
        driver.handle(Event::Stop).unwrap();
        let (sender, events) = channel();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(50));
                sender.send(start).ok();
            });
            assert!(matches!(driver.await_next(&events), Next::Handle(_)));
        });
        driver.grace_until = Instant::now();
        assert!(matches!(driver.await_next(&events), Next::Exit));
    }
}
