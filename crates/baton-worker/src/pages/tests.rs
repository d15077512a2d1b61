//! A recurrent model's snapshots, on their way through the real tiers and to a peer.

use std::num::NonZeroUsize;

use baton_proto::link::Peer;
use baton_proto::link::wire::pages_server::PagesServer;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use super::*;
use crate::WorkerConfig;
use crate::testing::{Running, tiny_config};

/// Its pool holds one prompt, its state and one snapshot. A prompt takes one step however slow the machine is, since
/// an earlier step would fill that room with a snapshot of a shorter prefix.
fn hybrid() -> WorkerConfig {
    WorkerConfig {
        kv_tokens: NonZeroUsize::new(112),
        prefill_tokens: NonZeroUsize::new(112),
        ..tiny_config("qwen3_5")
    }
}

impl Running {
    /// Gives its pages to others, on a port of its own.
    fn serve_pages(&self) -> Peer {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = incoming.local_addr().unwrap();
        let service = PageService::default();
        let served = self.served.clone();
        service.attach(move || Arc::clone(&served.borrow().transfers));
        tokio::spawn(Server::builder().serve_with_incoming(PagesServer::new(service), incoming));
        Peer { address, tokens: 96 }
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
        assert_eq!(worker.link.hello.disk_pages.len(), 6 + 1);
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
