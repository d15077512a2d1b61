//! Two worker processes behind a router that runs in this one.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use baton_proto::v1::admin_client::AdminClient;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{ListWorkersRequest, WorkerState};
use baton_router::{Router, RouterConfig};
use baton_worker::Share;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Channel, Endpoint};

use crate::child::{Process, worker_command};
use crate::run::{LISTENING, READY};

pub(super) const WORKERS: usize = 2;

pub(super) struct Fleet {
    pub(super) client: InferenceClient<Channel>,
    /// Each worker's address and process.
    workers: Vec<(String, Process)>,
}

impl Fleet {
    /// Returns once both workers are ready. Unless they `divide_machine` between them, both use its first cards.
    pub(super) async fn start(arguments: &[String], divide_machine: bool) -> Result<Self> {
        let count = NonZeroUsize::new(if divide_machine { WORKERS } else { 1 }).expect("it is 1 or 2");
        let starting =
            (0..WORKERS).map(|index| start_worker(arguments, Share { index: index % count, count }));
        let workers = futures::future::try_join_all(starting).await?;

        let mut config = RouterConfig::default();
        config.listen.set_port(0);
        config.http_listen.set_port(0);
        config.workers = workers.iter().map(|(address, _)| address.clone()).collect();
        let router = Router::bind(config).await?;
        let endpoint = Endpoint::from_shared(format!("http://{}", router.address()))?;
        tokio::spawn(router.serve(CancellationToken::new()));

        // h2 closes a connection whose unread small frames outweigh half its window.
        let channel = endpoint.initial_connection_window_size(1 << 30).connect().await?;
        await_links(AdminClient::new(channel.clone())).await?;
        Ok(Self { client: InferenceClient::new(channel).max_decoding_message_size(usize::MAX), workers })
    }

    /// Ends the worker at `address` with SIGKILL.
    pub(super) fn kill(&mut self, address: &str) -> Result<()> {
        let worker = self.workers.iter_mut().find(|(own, _)| own == address);
        let (_, process) =
            worker.with_context(|| format!("the router named an unknown worker, {address}"))?;
        Ok(process.child.start_kill()?)
    }

    /// Returns once the workers have freed the device.
    pub(super) async fn stop(mut self) {
        for (_, process) in &mut self.workers {
            process.child.kill().await.ok();
        }
    }
}

async fn start_worker(arguments: &[String], share: Share) -> Result<(String, Process)> {
    let mut process = Process::spawn(worker_command(arguments, share)?.kill_on_drop(true))?;
    if let Some(address) = process.await_line(LISTENING).await?
        && process.await_line(READY).await?.is_some()
    {
        return Ok((address, process));
    }
    bail!(
        "a worker ended before it was ready ({}); its own message is in the log",
        process.child.wait().await?
    )
}

async fn await_links(mut admin: AdminClient<Channel>) -> Result<()> {
    loop {
        let workers = admin.list_workers(ListWorkersRequest {}).await?.into_inner().workers;
        if workers.iter().filter(|worker| worker.state() == WorkerState::Ready).count() == WORKERS {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
