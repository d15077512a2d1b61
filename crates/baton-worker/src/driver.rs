//! The thread that owns the engine. It takes events between steps, and never waits for a link.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use baton_core::{Report, Task};
use baton_engine::{DeviceError, Engine, Executor, JobKey, News};
use baton_proto::link::{Hello, Update};
use tokio::sync::{mpsc, oneshot};

use crate::memory::Reservation;
use crate::metrics::Metrics;
use crate::start::{NotPrepared, Prepared};
use crate::watchdog::Pulse;

/// How long a stopping worker stays after a job was taken from it. The job comes back if its new worker
/// has begun to drain too, or if only its link broke.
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
    },
    Cancel(JobKey),
    Drain(bool),
    /// Drains for good, and ends the thread once no job is left.
    Stop,
}

struct Link {
    updates: mpsc::Sender<Update>,
    /// For the next update.
    reports: Vec<(u64, Report)>,
}

pub(crate) struct Driver<E> {
    engine: Engine<E>,
    hello: Hello,
    metrics: Metrics,
    links: HashMap<u64, Link>,
    /// The memory of the jobs in the engine.
    reservations: HashMap<JobKey, Reservation>,
    draining: bool,
    stopping: bool,
    /// The earliest time at which a stopping worker that is idle exits.
    stay_until: Instant,
}

impl<E: Executor> Driver<E> {
    pub(crate) fn new(engine: Engine<E>, hello: Hello, metrics: Metrics) -> Self {
        metrics.record(&News::default(), &engine.load(), engine.capacity());
        let stay_until = Instant::now();
        Self {
            engine,
            hello,
            metrics,
            links: HashMap::new(),
            reservations: HashMap::new(),
            draining: false,
            stopping: false,
            stay_until,
        }
    }

    pub(crate) fn run(mut self, events: &Receiver<Event>, pulse: &Pulse) -> Result<(), DeviceError> {
        loop {
            let mut first = None;
            if self.engine.is_idle() {
                let Some(event) = self.await_event(events) else { return Ok(()) };
                first = Some(event);
            }
            let handled = first.into_iter().chain(events.try_iter()).map(|event| self.handle(event)).count();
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
    fn await_event(&self, events: &Receiver<Event>) -> Option<Event> {
        if !self.stopping {
            return events.recv().ok();
        }
        let left = self.stay_until.checked_duration_since(Instant::now())?;
        events.recv_timeout(left).ok()
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Linked { link, hello, updates } => {
                self.publish();
                let (load, pages) = (self.engine.load(), self.engine.shareable_pages().collect());
                if hello.send(Hello { load, pages, draining: self.draining, ..self.hello.clone() }).is_ok() {
                    self.links.insert(link, Link { updates, reports: Vec::new() });
                }
            }
            Event::Unlinked(link) => self.unlink(link),
            Event::Start { key, prepared: Ok(prepared), even_if_draining } => {
                self.start(key, prepared, even_if_draining);
            }
            Event::Start { key, prepared: Err(NotPrepared::Failed(error)), .. } => {
                self.report(key, Report::Failed(error))
            }
            Event::Start { key, prepared: Err(NotPrepared::Refused), .. } => {
                self.report(key, Report::Refused)
            }
            Event::Cancel(key) => self.cancel(|job| job == key),
            Event::Drain(draining) => {
                self.draining = draining || self.stopping;
                tracing::info!(draining = self.draining, "a router changed the drain state");
            }
            Event::Stop => (self.draining, self.stopping) = (true, true),
        }
    }

    fn start(&mut self, key: JobKey, prepared: Prepared, even_if_draining: bool) {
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
            self.engine.add(key, &job, running);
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
        self.cancel(|job| job.link == link);
    }

    fn cancel(&mut self, chosen: impl Fn(JobKey) -> bool) {
        if self.stopping && !self.engine.is_idle() {
            self.stay_until = Instant::now() + AWAIT_RETURN;
        }
        self.engine.cancel(chosen);
    }

    /// Sends every link one update.
    fn publish(&mut self) {
        let (news, load, draining) = (self.engine.take_news(), self.engine.load(), self.draining);
        let jobs: HashSet<JobKey> = self.engine.jobs().collect();
        self.reservations.retain(|key, _| jobs.contains(key));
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
