//! What the unit tests share.

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use baton_core::{
    AdapterSpec, JobSpec, Media, MediaDigest, MediaKind, PageHash, Priority, Report, Result, Scoring, Task,
    TokenId,
};
use baton_engine::{DeviceError, JobKey};
use baton_proto::link::{Found, Hello, Peer, Update};
use tokio::sync::{mpsc, oneshot, watch};

use crate::driver::{Driver, Event, ServedRevision};
use crate::load::{LoadedWorker, load};
use crate::metrics::{Metrics, TierMetrics};
use crate::watchdog::StepWatchdog;
use crate::{DeviceKind, WorkerConfig};

pub(crate) fn fixture(path: &str) -> String {
    format!("{}/../../tests/fixtures/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// Overwrites the files in `folder` in place, and returns its path as a source.
pub(crate) fn copy_fixture(path: &str, folder: &Path) -> String {
    fs::create_dir_all(folder).unwrap();
    for entry in fs::read_dir(fixture(path)).unwrap().map(Result::unwrap) {
        fs::write(folder.join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    folder.canonicalize().unwrap().to_str().unwrap().into()
}

pub(crate) fn tiny_config(model: &str) -> WorkerConfig {
    WorkerConfig {
        model: fixture(&format!("models/{model}")),
        device: DeviceKind::Cpu,
        threads: NonZeroUsize::new(1),
        kv_tokens: NonZeroUsize::new(1024),
        ..WorkerConfig::default()
    }
}

pub(crate) fn tiny_model() -> LoadedWorker {
    load(&tiny_config("llama"), Vec::new(), TierMetrics::default()).unwrap()
}

pub(crate) fn job(task: Task) -> JobSpec {
    let prompt = (10..20).map(TokenId).collect();
    JobSpec {
        prompt,
        media: Vec::new(),
        cache_root: PageHash::root("", ""),
        adapter: None,
        priority: Priority::Standard,
        task,
    }
}

fn scoring(first: u32) -> JobSpec {
    let task = Task::Score(Scoring { first_position: 100, top_logprobs: 5, ..Scoring::default() });
    JobSpec { prompt: (first..first + 100).map(TokenId).collect(), ..job(task) }
}

/// A driver on its own thread, and a link to it.
pub(crate) struct Running {
    driver: JoinHandle<Result<(), DeviceError>>,
    events: Sender<Event>,
    pub(crate) served: watch::Receiver<ServedRevision>,
    pub(crate) metrics: Metrics,
    pub(crate) link: Link,
    /// The worker from which its jobs fetch pages.
    pub(crate) peer: Option<Peer>,
}

pub(crate) struct Link {
    pub(crate) id: u64,
    pub(crate) hello: Hello,
    updates: mpsc::Receiver<Update>,
    /// The updates that have been read so far.
    pub(crate) heard: Vec<Update>,
}

/// What a worker said of one prompt.
#[derive(Debug, PartialEq)]
pub(crate) struct Scored {
    pub(crate) cached_tokens: u32,
    pub(crate) result: Report,
}

impl Link {
    async fn dial(events: &Sender<Event>) -> Self {
        let (hello, greeted) = oneshot::channel();
        let (sender, updates) = mpsc::channel(1024);
        let id = rand::random();
        events.send(Event::Linked { link: id, hello, updates: sender }).unwrap();
        Self { id, hello: greeted.await.unwrap().unwrap(), updates, heard: Vec::new() }
    }

    /// A key for a new job or command.
    pub(crate) fn key(&self) -> JobKey {
        JobKey { link: self.id, id: rand::random() }
    }

    /// Reads updates until `find` gives something. `None` if the link ends first.
    pub(crate) async fn until<T>(&mut self, mut find: impl FnMut(&Update) -> Option<T>) -> Option<T> {
        loop {
            self.heard.push(self.updates.recv().await?);
            if let Some(found) = self.heard.last().and_then(&mut find) {
                return Some(found);
            }
        }
    }

    /// The outcome of an admin command. `None` if the link ends first.
    pub(crate) async fn answer(&mut self, key: JobKey) -> Option<Result<Found>> {
        let find =
            |update: &Update| Some(update.answers.iter().find(|answer| answer.id == key.id)?.outcome.clone());
        match self.heard.iter().find_map(find) {
            None => self.until(find).await,
            found => found,
        }
    }
}

impl Running {
    pub(crate) async fn start(config: &WorkerConfig) -> Self {
        let loaded = load(config, Vec::new(), TierMetrics::default()).unwrap();
        let (events, inbox) = channel();
        let metrics = Metrics::new("tiny".into()).0;
        let driver = Driver::new(loaded, metrics.clone(), config.peer_dialler().unwrap(), events.clone());
        let served = driver.watch_served();
        let driver = std::thread::spawn(move || driver.run(&inbox, &StepWatchdog::default()));
        let link = Link::dial(&events).await;
        Self { driver, events, served, metrics, link, peer: None }
    }

    pub(crate) async fn dial(&self) -> Link {
        Link::dial(&self.events).await
    }

    pub(crate) fn send_event(&self, event: Event) {
        self.events.send(event).unwrap();
    }

    /// Scores the end of a prompt of 100 tokens, which starts with `first`.
    pub(crate) async fn score(&mut self, first: u32) -> Scored {
        self.score_with(first, None).await
    }

    pub(crate) async fn score_with(&mut self, first: u32, adapter: Option<&AdapterSpec>) -> Scored {
        self.run(JobSpec { adapter: adapter.cloned(), ..scoring(first) }).await
    }

    /// The same, with an image in place of the tokens from the second on.
    pub(crate) async fn score_image(&mut self, first: u32, file: &[u8]) -> Scored {
        let model = Arc::clone(&self.served.borrow().preparer.model);
        let mut spans = model.preprocessor.as_ref().unwrap().lay_out(file, u64::MAX).unwrap().grids;
        let mut spec = scoring(first);
        let mut end = 1;
        for span in &mut spans {
            span.start = end;
            spec.prompt[span.positions()].fill(model.card.images.unwrap().token);
            end += span.tokens() as u32;
        }
        spec.media.push(Media {
            kind: MediaKind::Image,
            digest: MediaDigest::of(file),
            bytes: file.into(),
            spans,
        });
        self.run(spec).await
    }

    /// Gives a job's first result. It starts even on a draining worker.
    pub(crate) async fn run(&mut self, spec: JobSpec) -> Scored {
        let prepared = self.served.borrow().preparer.queue(spec);
        let prepared = prepared.await;
        let key = self.link.key();
        self.send_event(Event::Start { key, prepared, even_if_draining: true, peer: self.peer });
        let mut cached_tokens = 0;
        let find = |update: &Update| {
            for (_, report) in &update.reports {
                match report {
                    Report::Accepted => {}
                    Report::Began { cached_tokens: cached } => cached_tokens = *cached,
                    result => return Some(Scored { cached_tokens, result: result.clone() }),
                }
            }
            None
        };
        self.link.until(find).await.unwrap()
    }

    /// Waits for the driver's thread to end.
    pub(crate) async fn exit(self) -> Result<(), DeviceError> {
        tokio::task::spawn_blocking(move || self.driver.join().unwrap()).await.unwrap()
    }

    pub(crate) async fn stop(self) {
        self.send_event(Event::Unlinked(self.link.id));
        self.send_event(Event::Stop);
        let served = self.served.borrow().clone();
        self.exit().await.unwrap();
        served.transfers.tiers.flush().await;
    }
}
