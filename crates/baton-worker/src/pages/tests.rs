//! A recurrent model's snapshots, on their way through the real tiers and to a peer.

use std::num::NonZeroUsize;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use baton_core::{JobSpec, Report, Scoring, Task, TokenId};
use baton_engine::JobKey;
use baton_proto::link::wire::pages_server::PagesServer;
use baton_proto::link::{Hello, Peer, Update};
use tokio::sync::{mpsc, oneshot};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use super::*;
use crate::WorkerConfig;
use crate::driver::{Driver, Event};
use crate::load::load;
use crate::start::Preparer;
use crate::testing::{job, tiny_config};
use crate::watchdog::Pulse;

/// Its pool holds one prompt, its state and one snapshot.
fn hybrid() -> WorkerConfig {
    WorkerConfig { kv_tokens: NonZeroUsize::new(112), ..tiny_config("qwen3_5") }
}

/// A driver on its own thread, and one link to it.
struct Running {
    driver: JoinHandle<()>,
    events: Sender<Event>,
    hello: Hello,
    updates: mpsc::Receiver<Update>,
    preparer: Preparer,
    transfers: Arc<Transfers>,
    /// The worker that its starts name.
    peer: Option<Peer>,
}

/// What a worker said of one prompt.
struct Scored {
    cached_tokens: u32,
    result: Report,
}

impl Running {
    async fn start(config: &WorkerConfig) -> Self {
        let loaded = load(config, Vec::new(), TierMetrics::default()).unwrap();
        let preparer = Preparer::new(Arc::new(loaded.model), Arc::clone(&loaded.memory));
        let (events, inbox) = channel();
        let transfers =
            Arc::new(Transfers::new(loaded.tiers, config.peer_dialler().unwrap(), events.clone()));
        let metrics = crate::metrics::Metrics::new("tiny".into()).0;
        let driver = Driver::new(loaded.engine, loaded.memory, loaded.hello, metrics, Arc::clone(&transfers));
        let driver = std::thread::spawn(move || driver.run(&inbox, &Pulse::default()).unwrap());
        let ((hello, greeted), (sender, updates)) = (oneshot::channel(), mpsc::channel(1024));
        events.send(Event::Linked { link: 0, hello, updates: sender }).unwrap();
        Self { driver, events, hello: greeted.await.unwrap(), updates, preparer, transfers, peer: None }
    }

    /// Gives its pages to others, on a port of its own.
    fn serve_pages(&self) -> Peer {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = incoming.local_addr().unwrap();
        let service = PageService { transfers: Arc::clone(&self.transfers).into() };
        tokio::spawn(Server::builder().serve_with_incoming(PagesServer::new(service), incoming));
        Peer { address, tokens: 96 }
    }

    /// Scores the end of a prompt of 100 tokens, which starts with `first`.
    async fn score(&mut self, first: u32) -> Scored {
        let task =
            Task::Score(Scoring { first_position: 100, top_logprobs: 5, raw_logits: false, processed: None });
        let prepared = self
            .preparer
            .prepare(JobSpec { prompt: (first..first + 100).map(TokenId).collect(), ..job(task) });
        let key = JobKey { link: 0, id: first.into() };
        self.events.send(Event::Start { key, prepared, even_if_draining: false, peer: self.peer }).unwrap();
        let mut cached_tokens = 0;
        loop {
            for (_, report) in self.updates.recv().await.unwrap().reports {
                match report {
                    Report::Accepted => {}
                    Report::Began { cached_tokens: cached } => cached_tokens = cached,
                    result @ Report::Scored(_) => return Scored { cached_tokens, result },
                    other => panic!("{other:?}"),
                }
            }
        }
    }

    async fn stop(self) {
        self.events.send(Event::Unlinked(0)).unwrap();
        self.events.send(Event::Stop).unwrap();
        tokio::task::spawn_blocking(move || self.driver.join().unwrap()).await.unwrap();
        self.transfers.tiers.flush().await;
    }
}

#[tokio::test]
async fn an_evicted_snapshot_comes_back_from_host_memory_if_that_has_room() {
    for (host_tokens, cached_tokens) in [(0, 0), (112, 96)] {
        let mut worker =
            Running::start(&WorkerConfig { kv_host_tokens: Some(host_tokens), ..hybrid() }).await;
        let computed = worker.score(10).await;
        worker.score(20).await;
        let again = worker.score(10).await;
        assert_eq!((again.cached_tokens, again.result), (cached_tokens, computed.result));
        worker.stop().await;
    }
}

#[tokio::test]
async fn a_snapshot_on_disk_outlives_a_restart_unless_one_of_its_pages_is_damaged() {
    let folder = tempfile::tempdir().unwrap();
    let config = WorkerConfig {
        kv_disk: Some(folder.path().into()),
        kv_disk_tokens: NonZeroUsize::new(112),
        ..hybrid()
    };
    let mut worker = Running::start(&config).await;
    let computed = worker.score(10).await;
    worker.stop().await;

    for (is_damaged, cached_tokens) in [(false, 96), (true, 0), (false, 96)] {
        if is_damaged {
            // The snapshot was written after the six pages of KV.
            let path = folder.path().join("kv-0.pages");
            let mut bytes = std::fs::read(&path).unwrap();
            *bytes.last_mut().unwrap() ^= 1;
            std::fs::write(&path, bytes).unwrap();
        }
        let mut worker = Running::start(&config).await;
        assert_eq!(worker.hello.disk_pages.len(), 6 + 1);
        let again = worker.score(10).await;
        assert_eq!((again.cached_tokens, &again.result), (cached_tokens, &computed.result));
        worker.stop().await;
    }
}

#[tokio::test]
async fn a_peer_with_more_ranks_gives_a_snapshot_from_its_pool_or_its_host_memory() {
    let tensor_parallel = NonZeroUsize::new(2).unwrap();
    let mut old =
        Running::start(&WorkerConfig { kv_host_tokens: Some(112), tensor_parallel, ..hybrid() }).await;
    let computed = [(10, old.score(10).await), (20, old.score(20).await)];
    let mut new = Running::start(&hybrid()).await;
    new.peer = Some(old.serve_pages());
    for (first, computed) in computed {
        let fetched = new.score(first).await;
        assert_eq!((fetched.cached_tokens, fetched.result), (96, computed.result));
    }
    new.stop().await;
    old.stop().await;
}
