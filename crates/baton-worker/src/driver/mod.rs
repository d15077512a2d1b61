//! The thread that owns the engine. It takes events between steps, and never waits for a link.

mod transfers;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use baton_core::{Load, Report, Task};
use baton_engine::{DeviceError, Engine, JobKey, News};
use baton_model::ModelExecutor;
use baton_proto::link::{Hello, Peer, Prefetch, Update};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

pub(crate) use self::transfers::TransferEvent;
use self::transfers::{Fetching, Purpose};
use crate::memory::{CallerMemory, Reservation};
use crate::metrics::Metrics;
use crate::pages::{Arrivals, Transfers};
use crate::start::{NotPrepared, Prepared};
use crate::watchdog::Pulse;

/// How long a stopping worker stays after a job has left it. A job that ended may be followed by the next of
/// its request. One that was taken away comes back if its new worker refuses it, or if only its link broke.
const AWAIT_RETURN: Duration = Duration::from_secs(2);

/// All that can happen to the engine.
pub(crate) enum Event {
    /// A router has dialled. Its hello and its first update leave no gap between them.
    Linked {
        link: u64,
        hello: oneshot::Sender<Hello>,
        updates: mpsc::Sender<Update>,
    },
    Unlinked(u64),
    Start {
        key: JobKey,
        prepared: Result<Prepared, NotPrepared>,
        /// No ready worker can take the job over.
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
    Transfer(TransferEvent),
    Drain(bool),
    /// Drains for good, and ends the thread once no job is left.
    Stop,
}

struct Link {
    updates: mpsc::Sender<Update>,
    /// For the next update.
    reports: Vec<(u64, Report)>,
    prefetched: Vec<u64>,
}

pub(crate) struct Driver {
    engine: Engine<ModelExecutor>,
    hello: Hello,
    metrics: Metrics,
    links: HashMap<u64, Link>,
    memory: Arc<CallerMemory>,
    /// The memory of the jobs in the engine.
    reservations: HashMap<JobKey, Reservation>,
    transfers: Arc<Transfers>,
    /// Where loads and fetches run.
    runtime: Handle,
    fetches: Vec<Fetching>,
    /// Pages that have come since the last step.
    arrivals: Vec<Arrivals>,
    draining: bool,
    stopping: bool,
    /// The earliest time at which a stopping worker that is idle exits.
    stay_until: Instant,
}

impl Driver {
    /// It must be called within the runtime that is to run its transfers.
    pub(crate) fn new(
        engine: Engine<ModelExecutor>,
        memory: Arc<CallerMemory>,
        hello: Hello,
        metrics: Metrics,
        transfers: Arc<Transfers>,
    ) -> Self {
        let driver = Self {
            engine,
            hello,
            metrics,
            links: HashMap::new(),
            memory,
            reservations: HashMap::new(),
            transfers,
            runtime: Handle::current(),
            fetches: Vec::new(),
            arrivals: Vec::new(),
            draining: false,
            stopping: false,
            stay_until: Instant::now(),
        };
        driver.metrics.record(&News::default(), &driver.load(), driver.engine.capacity());
        driver
    }

    fn load(&self) -> Load {
        Load {
            tier_pages: self.transfers.tiers.held_pages(),
            copy_rates: self.transfers.rates(),
            ..self.engine.load()
        }
    }

    pub(crate) fn run(mut self, events: &Receiver<Event>, pulse: &Pulse) -> Result<(), DeviceError> {
        loop {
            let mut first = None;
            if self.engine.is_idle() {
                let Some(event) = self.await_event(events) else { return Ok(()) };
                first = Some(event);
            } else if self.engine.awaits_pages() {
                first = events.recv().ok();
            }
            let mut handled = 0;
            for event in first.into_iter().chain(events.try_iter()) {
                self.handle(event)?;
                handled += 1;
            }
            self.import_arrivals()?;
            // A step may be long, and routers hold further work back until they hear.
            if handled > 0 {
                self.publish();
            }
            if !self.engine.is_idle() {
                pulse.during(|| self.engine.step())?;
                self.publish();
            }
        }
    }

    /// `None` when it is time to exit.
    fn await_event(&mut self, events: &Receiver<Event>) -> Option<Event> {
        if !self.stopping {
            return events.recv().ok();
        }
        loop {
            match events.recv_timeout(self.stay_until.saturating_duration_since(Instant::now())) {
                // The engine is idle, so the memory is that of a job which is being prepared.
                Err(RecvTimeoutError::Timeout) if self.memory.is_in_use() => self.stay(),
                Err(RecvTimeoutError::Timeout) if self.transfers.is_serving() => self.stay(),
                event => return event.ok(),
            }
        }
    }

    fn stay(&mut self) {
        self.stay_until = Instant::now() + AWAIT_RETURN;
    }

    fn handle(&mut self, event: Event) -> Result<(), DeviceError> {
        match event {
            Event::Linked { link, hello, updates } => {
                self.publish();
                let (load, pages) = (self.load(), self.engine.shareable_pages().collect());
                let mut message = Hello { load, pages, draining: self.draining, ..self.hello.clone() };
                self.transfers.tiers.describe(&mut message);
                if hello.send(message).is_ok() {
                    self.links.insert(link, Link { updates, reports: Vec::new(), prefetched: Vec::new() });
                }
            }
            Event::Unlinked(link) => self.unlink(link),
            Event::Start { key, prepared: Ok(prepared), even_if_draining, peer } => {
                self.start(key, prepared, even_if_draining, peer);
            }
            Event::Start { key, prepared: Err(NotPrepared::Failed(error)), .. } => {
                self.report(key, Report::Failed(error))
            }
            Event::Start { key, prepared: Err(NotPrepared::Refused), .. } => {
                self.report(key, Report::Refused)
            }
            Event::Cancel(key) => self.engine.cancel(|job| job == key),
            Event::Prefetch { key, prefetch: Some(prefetch) } if !self.stopping => {
                self.prefetch(key.link, prefetch)
            }
            Event::Prefetch { key, .. } => self.acknowledge_prefetch(key),
            Event::Transfer(event) => self.handle_transfer(event)?,
            Event::Drain(draining) => {
                self.draining = draining || self.stopping;
                tracing::info!(draining = self.draining, "a router changed the drain state");
            }
            Event::Stop => {
                (self.draining, self.stopping) = (true, true);
                if self.links.is_empty() {
                    self.stay_until = Instant::now();
                }
            }
        }
        Ok(())
    }

    fn start(&mut self, key: JobKey, prepared: Prepared, even_if_draining: bool, peer: Option<Peer>) {
        let Prepared { job, running, ended, reservation } = prepared;
        if !self.links.contains_key(&key.link) {
            return;
        }
        if (self.draining && !even_if_draining) || !self.engine.load().has_room(job.priority) {
            return self.report(key, Report::Refused);
        }
        self.report(key, Report::Accepted);
        for (choice, ending) in ended {
            self.report(key, Report::Ended { choice, ending });
        }
        if !running.is_empty() || !matches!(job.task, Task::Generate(_)) {
            if let Some(peer) = peer {
                self.engine.hold(key, peer.tokens as usize);
            }
            self.engine.add(key, &job, running);
            if let Some(peer) = peer {
                self.fetch(key, Purpose::Start, peer.address, self.engine.cacheable_chains(key));
            }
            self.reservations.insert(key, reservation);
        }
    }

    fn report(&mut self, key: JobKey, report: Report) {
        if let Some(link) = self.links.get_mut(&key.link) {
            link.reports.push((key.id, report));
        }
    }

    fn unlink(&mut self, link: u64) {
        self.links.remove(&link);
        self.engine.cancel(|job| job.link == link);
    }

    /// Sends every link one update.
    fn publish(&mut self) {
        let (mut news, load, draining) = (self.engine.take_news(), self.load(), self.draining);
        news.pages.extend(self.transfers.tiers.take_events());
        news.loads.drain(..).for_each(|load| self.start_load(load));
        let jobs: HashSet<JobKey> = self.engine.jobs().collect();
        if self.reservations.extract_if(|key, _| !jobs.contains(key)).count() > 0 {
            self.stay();
        }
        self.metrics.record(&news, &load, self.engine.capacity());
        for (key, report) in news.reports {
            self.report(key, report);
        }
        let mut behind = Vec::new();
        for (&id, link) in &mut self.links {
            let update = Update {
                reports: std::mem::take(&mut link.reports),
                pages: news.pages.clone(),
                load,
                draining,
                prefetched: std::mem::take(&mut link.prefetched),
            };
            if let Err(error) = link.updates.try_send(update) {
                if matches!(error, mpsc::error::TrySendError::Full(_)) {
                    tracing::warn!(link = id, "dropping a router that has fallen too far behind");
                }
                behind.push(id);
            }
        }
        if !behind.is_empty() {
            behind.into_iter().for_each(|link| self.unlink(link));
            self.publish();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use baton_core::Pooling;

    use super::*;
    use crate::WorkerConfig;
    use crate::start::Preparer;
    use crate::testing::{job, tiny_model};

    const KEY: JobKey = JobKey { link: 0, id: 0 };

    struct Linked {
        driver: Driver,
        /// A job that the driver has not heard of yet.
        start: Event,
        _updates: mpsc::Receiver<Update>,
    }

    fn linked() -> Linked {
        let loaded = tiny_model();
        let preparer = Preparer::new(Arc::new(loaded.model), Arc::clone(&loaded.memory));
        let dialler = WorkerConfig::default().peer_dialler().unwrap();
        let transfers = Arc::new(Transfers::new(loaded.tiers, dialler, channel().0));
        let metrics = Metrics::new("tiny".into()).0;
        let mut driver = Driver::new(loaded.engine, loaded.memory, loaded.hello, metrics, transfers);
        let ((hello, _hello), (updates, _updates)) = (oneshot::channel(), mpsc::channel(64));
        driver.handle(Event::Linked { link: KEY.link, hello, updates }).unwrap();
        let prepared = preparer.prepare(job(Task::Embed(Pooling::Last)));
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
                driver.publish();
            }
            if !stops_first {
                driver.handle(Event::Stop).unwrap();
            }
            assert!(driver.stay_until >= before + AWAIT_RETURN);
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
            assert!(driver.await_event(&events).is_some());
        });
        driver.stay_until = Instant::now();
        assert!(driver.await_event(&events).is_none());
    }
}
