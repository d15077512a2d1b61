//! The link service: a router's commands become the driver's events, and updates become messages.

mod commands;
mod job_tracker;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use baton_proto::link::wire::{self, worker_server};
use baton_proto::link::{HEARTBEAT, Hello, LOADING_MODEL_KEY, PoolScale, Update};
use futures::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::{mpsc, oneshot, watch};
use tonic::metadata::MetadataValue;
use tonic::{Request, Response, Status, Streaming};

use self::commands::CommandReader;
use self::job_tracker::JobTracker;
use crate::driver::{Event, ServedRevision};
use crate::metrics::Metrics;
use crate::model::ServedModel;
use crate::prepare::Preparer;

/// A router that is this many updates behind is dropped. Its jobs end, and it may dial again.
const MAX_QUEUED_UPDATES: usize = 16_384;
const CHUNK_BYTES: usize = 1 << 20;

/// The link service's access to the loaded model and its driver.
pub(crate) struct Backend {
    pub(crate) served: watch::Receiver<ServedRevision>,
    pub(crate) events: std::sync::mpsc::Sender<Event>,
    pub(crate) metrics: Metrics,
}

impl Backend {
    /// The preparer of the revision that is being served now.
    fn preparer(&self) -> Arc<Preparer> {
        Arc::clone(&self.served.borrow().preparer)
    }

    /// The event is dropped if the driver has ended, since the process is then about to exit.
    pub(crate) fn send_event(&self, event: Event) {
        self.events.send(event).ok();
    }
}

pub(crate) struct LinkService {
    model_name: String,
    /// Set once the model has loaded.
    pub(crate) backend: OnceLock<Arc<Backend>>,
    next_link: AtomicU64,
}

impl LinkService {
    pub(crate) fn new(model_name: String) -> Self {
        Self { model_name, backend: OnceLock::new(), next_link: AtomicU64::new(0) }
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
        let backend = self.backend()?;
        let link = self.next_link.fetch_add(1, Ordering::Relaxed);
        let (hello_sender, hello) = oneshot::channel();
        let (sender, updates) = mpsc::channel(MAX_QUEUED_UPDATES);
        backend.send_event(Event::Linked { link, hello: hello_sender, updates: sender });
        let hello = hello.await.map_err(|_| Status::unavailable("the worker is stopping"))?;
        let hello = hello.ok_or_else(|| self.loading())?;
        tracing::debug!(link, "linked");
        let tracker = JobTracker::new(backend.metrics.clone());
        tokio::spawn(CommandReader::new(backend, link, tracker.clone()).read(request.into_inner()));

        let updates = with_heartbeats(updates, &hello);
        let scale = PoolScale::of(&hello);
        let updates = updates.map(move |update| {
            tracker.report(&update.reports);
            scale.message(update)
        });
        Ok(Response::new(stream::iter([hello.into()]).chain(updates).map(Ok).boxed()))
    }

    async fn fetch_text(
        &self,
        request: Request<wire::FetchTextRequest>,
    ) -> Result<Response<Self::FetchTextStream>, Status> {
        let preparer = self.backend()?.preparer();
        let wanted = request.into_inner().revision;
        let ServedModel { card, checkpoint, .. } = &*preparer.model;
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

/// Passes the driver's updates on. Whenever the driver is silent for a while, it repeats the last load and drain state.
fn with_heartbeats(updates: mpsc::Receiver<Update>, hello: &Hello) -> impl Stream<Item = Update> + use<> {
    let heartbeat = Update { load: hello.load, draining: hello.draining, ..Update::default() };
    stream::unfold((updates, heartbeat), async |(mut updates, mut heartbeat)| {
        let received = tokio::time::timeout(HEARTBEAT, updates.recv()).await;
        let update = received.unwrap_or_else(|_| Some(heartbeat.clone()))?;
        heartbeat.load = update.load;
        heartbeat.draining = update.draining;
        Some((update, (updates, heartbeat)))
    })
}
