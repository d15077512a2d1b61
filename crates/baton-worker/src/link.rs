//! The link service: a router's commands become the driver's events, and updates become messages.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use baton_core::{Error, JobSpec, Reason, Task};
use baton_engine::JobKey;
use baton_proto::link::wire::admin_command::Kind;
use baton_proto::link::wire::link_request::Command;
use baton_proto::link::wire::{self, worker_server};
use baton_proto::link::{HEARTBEAT, IncomingFiles, LOADING_MODEL_KEY, Peer, PoolScale, Update, Version};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{AbortHandle, JoinSet};
use tonic::metadata::MetadataValue;
use tonic::{Request, Response, Status, Streaming};

use crate::driver::{AdapterEvent, Event, Served, SwitchEvent};
use crate::metrics::Metrics;
use crate::model::Model;
use crate::progress::Progress;
use crate::start::{self, NotPrepared, Prepared, Preparer};

/// A router that is this many updates behind is dropped. Its jobs end, and it may dial again.
const MOST_UPDATES: usize = 16_384;
const CHUNK_BYTES: usize = 1 << 20;

/// The way to a loaded model and its driver.
pub(crate) struct Backend {
    pub(crate) served: watch::Receiver<Served>,
    pub(crate) events: std::sync::mpsc::Sender<Event>,
    pub(crate) metrics: Metrics,
}

impl Backend {
    /// That of the revision which is being served now.
    fn preparer(&self) -> Arc<Preparer> {
        Arc::clone(&self.served.borrow().preparer)
    }

    /// If the driver has ended, the process is about to, and every link with it.
    pub(crate) fn tell(&self, event: Event) {
        self.events.send(event).ok();
    }
}

pub(crate) struct LinkService {
    model_name: String,
    /// Set once the model has loaded.
    pub(crate) backend: OnceLock<Arc<Backend>>,
    links: AtomicU64,
}

impl LinkService {
    pub(crate) fn new(model_name: String) -> Self {
        Self { model_name, backend: OnceLock::new(), links: AtomicU64::new(0) }
    }

    fn backend(&self) -> Result<Arc<Backend>, Status> {
        self.backend.get().cloned().ok_or_else(|| self.loading())
    }

    fn loading(&self) -> Status {
        let mut status = Status::unavailable("the worker is still loading its model");
        let name = MetadataValue::from_bytes(self.model_name.as_bytes());
        status.metadata_mut().insert_bin(LOADING_MODEL_KEY, name);
        status
    }
}

#[tonic::async_trait]
impl worker_server::Worker for LinkService {
    type LinkStream = BoxStream<'static, Result<wire::LinkResponse, Status>>;
    type FetchTextStream = BoxStream<'static, Result<wire::FetchTextResponse, Status>>;

    async fn link(
        &self,
        request: Request<Streaming<wire::LinkRequest>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let (backend, link) = (self.backend()?, self.links.fetch_add(1, Ordering::Relaxed));
        let ((hello_sender, hello), (sender, updates)) = (oneshot::channel(), mpsc::channel(MOST_UPDATES));
        backend.tell(Event::Linked { link, hello: hello_sender, updates: sender });
        let hello = hello.await.map_err(|_| Status::unavailable("the worker is stopping"))?;
        let hello = hello.ok_or_else(|| self.loading())?;
        tracing::debug!(link, "linked");
        let progress = Progress::new(backend.metrics.clone());
        tokio::spawn(
            Commands {
                preparer: backend.preparer(),
                backend,
                link,
                progress: progress.clone(),
                preparing: JoinSet::new(),
                jobs: HashMap::new(),
                files: IncomingFiles::default(),
            }
            .read(request.into_inner()),
        );

        let quiet = Update { load: hello.load, draining: hello.draining, ..Update::default() };
        let updates = stream::unfold((updates, quiet), async |(mut updates, mut quiet)| {
            let update = tokio::time::timeout(HEARTBEAT, updates.recv())
                .await
                .unwrap_or_else(|_| Some(quiet.clone()))?;
            (quiet.load, quiet.draining) = (update.load, update.draining);
            Some((update, (updates, quiet)))
        });
        let scale = PoolScale::of(&hello);
        let updates = updates.map(move |update| {
            progress.report(&update.reports);
            scale.message(update)
        });
        Ok(Response::new(stream::iter([hello.into()]).chain(updates).map(Ok).boxed()))
    }

    async fn fetch_text(
        &self,
        request: Request<wire::FetchTextRequest>,
    ) -> Result<Response<Self::FetchTextStream>, Status> {
        let (preparer, wanted) = (self.backend()?.preparer(), request.into_inner().revision);
        let Model { card, checkpoint, .. } = &*preparer.model;
        if wanted != card.revision {
            return Err(Status::not_found(format!(
                "this worker has revision {}, not {wanted}",
                card.revision
            )));
        }
        let mut chunks = Vec::new();
        for (file, bytes) in checkpoint.text_files() {
            // An empty file still needs a message, to exist on the other side.
            let parts = bytes.chunks(CHUNK_BYTES).chain(bytes.is_empty().then_some(&[][..]));
            chunks.extend(
                parts.map(|chunk| wire::FetchTextResponse { file: file.clone(), chunk: chunk.into() }),
            );
        }
        Ok(Response::new(stream::iter(chunks).map(Ok).boxed()))
    }
}

/// Reads one link's commands.
struct Commands {
    backend: Arc<Backend>,
    /// A switch of weights ends the link, and the driver then drops whatever this has prepared.
    preparer: Arc<Preparer>,
    link: u64,
    progress: Progress,
    preparing: JoinSet<(StartedJob, Result<Prepared, NotPrepared>)>,
    /// The task in `preparing` of each job, unless that has been cancelled.
    jobs: HashMap<u64, AbortHandle>,
    files: IncomingFiles,
}

#[derive(Clone, Copy)]
struct StartedJob {
    key: JobKey,
    even_if_draining: bool,
    peer: Option<Peer>,
}

impl StartedJob {
    fn event(self, prepared: Result<Prepared, NotPrepared>) -> Event {
        Event::Start { key: self.key, prepared, even_if_draining: self.even_if_draining, peer: self.peer }
    }
}

impl Commands {
    async fn read(mut self, mut commands: Streaming<wire::LinkRequest>) {
        loop {
            tokio::select! {
                message = commands.message() => match message {
                    Ok(Some(wire::LinkRequest { command: Some(command) })) => self.obey(command),
                    // A newer router sends only what this version's hello allows, so this one is broken.
                    Ok(Some(_)) | Ok(None) | Err(_) => break,
                },
                Some(joined) = self.preparing.join_next() => {
                    if let Ok((job, prepared)) = joined
                        && self.jobs.remove(&job.key.id).is_some()
                    {
                        self.backend.tell(job.event(prepared));
                    }
                }
            }
        }
    }

    fn key(&self, id: u64) -> JobKey {
        JobKey { link: self.link, id }
    }

    /// A router from before embedding models leaves out their closing token, which would give wrong vectors.
    fn take_job(&self, start: &mut wire::Start) -> Result<JobSpec, Error> {
        let (spec, card) = (start.take_job()?, &self.preparer.model.card);
        let needs_own_tokens =
            matches!(spec.task, Task::Embed(_)) && (card.embedding.is_some() || card.is_encoder);
        if needs_own_tokens && Version(start.version) < Version::ENCODERS {
            let message = format!(
                "{} is an embedding model, which this router is too old to tokenize for; upgrade the routers",
                card.name
            );
            return Err(Error::new(Reason::Unavailable, message));
        }
        Ok(spec)
    }

    fn obey(&mut self, command: Command) {
        let event = match command {
            Command::FilePiece(piece) => return self.files.add(piece),
            Command::Start(mut start) => {
                self.files.complete(&mut start);
                let job = StartedJob {
                    key: self.key(start.id),
                    even_if_draining: start.even_if_draining,
                    peer: start.take_peer(),
                };
                match self.take_job(&mut start).inspect(|spec| self.progress.start(&start, spec)) {
                    Err(error) => job.event(Err(error.into())),
                    Ok(spec) if start::is_quick(&spec) => job.event(self.preparer.prepare(spec)),
                    Ok(spec) => {
                        let prepared = self.preparer.queue(spec);
                        let task = self.preparing.spawn(async move { (job, prepared.await) });
                        self.jobs.insert(job.key.id, task);
                        return;
                    }
                }
            }
            Command::Cancel(id) => {
                self.progress.cancel(id);
                self.files.cancel(id);
                if let Some(task) = self.jobs.remove(&id) {
                    task.abort();
                }
                Event::Cancel(self.key(id))
            }
            Command::Drain(draining) => Event::Drain(draining),
            Command::Prefetch(prefetch) => {
                Event::Prefetch { key: self.key(prefetch.id), prefetch: prefetch.try_into().ok() }
            }
            Command::Register(wire::AdapterEntries { entries }) => {
                let readable = entries.into_iter().filter_map(|entry| entry.try_into().ok());
                Event::Adapter(AdapterEvent::Register(readable.collect()))
            }
            Command::HoldSwitch(holds) => Event::HoldSwitch { link: self.link, holds },
            Command::Admin(wire::AdminCommand { id, kind }) => admin_event(self.key(id), kind),
        };
        self.backend.tell(event);
    }
}

fn admin_event(key: JobKey, kind: Option<Kind>) -> Event {
    match kind {
        Some(Kind::ReadAdapter(source)) => Event::Adapter(AdapterEvent::ReadSource { key, source }),
        Some(Kind::ReadCheckpoint(source)) => Event::Switch(SwitchEvent::ReadSource { key, source }),
        Some(Kind::SwitchTo(target)) => Event::Switch(SwitchEvent::Asked { key, target: target.into() }),
        None => {
            Event::Answer { key, outcome: Err(Error::invalid("the worker does not know this admin command")) }
        }
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        self.backend.tell(Event::Unlinked(self.link));
    }
}
