//! `baton serve`: a router in this process, and its workers as children that are kept alive.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::process::{ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use baton_router::{Router, RouterConfig};
use baton_worker::Share;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::child::{Process, worker_command};
use crate::run::{LAST_WORDS, LISTENING, READY, say, serve_router};
use crate::signals;

/// The pause before a restart doubles from the first to the second while a worker keeps dying young.
const RESTART_PAUSES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(30));
/// A worker that dies sooner after it was ready has died young.
const HEALTHY_AFTER: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct ServeConfig {
    workers: NonZeroUsize,
}

impl Default for ServeConfig {
    fn default() -> Self {
        Self { workers: NonZeroUsize::MIN }
    }
}

/// Reads `INDEX/COUNT`.
pub(crate) fn parse_share(text: &str) -> Result<Share> {
    let (index, count) = text.split_once('/').context("it must be INDEX/COUNT")?;
    Ok(Share { index: index.parse()?, count: count.parse()? })
}

pub(crate) async fn run(
    config: ServeConfig,
    mut router: RouterConfig,
    worker_arguments: Vec<String>,
) -> Result<ExitCode> {
    let shutdown = signals::shutdown()?;
    let mut workers = Vec::new();
    for index in 0..config.workers.get() {
        let share = Share { index, count: config.workers };
        workers.push(Supervisor::start(&worker_arguments, share)?);
    }
    let served = async {
        for worker in &mut workers {
            let Some(address) = worker.await_address().await? else { return worker.failure().await };
            router.workers.push(address.to_string());
        }
        let flags = grpcurl_flags(&router);
        let router = Router::bind(router).await?;
        let address = router.address();
        let supervising = futures::future::select_all(workers.iter_mut().map(|worker| Box::pin(worker.keep_alive())));
        tokio::select! {
            served = serve_router(router, shutdown, move || suggest_a_request(address, &flags)) => served.map(|()| ExitCode::SUCCESS),
            (failure, ..) = supervising => failure,
        }
    }
    .await;
    // The router has finished its streams, so there is nothing left to drain.
    for worker in &mut workers {
        worker.process.lifeline = None;
    }
    for Supervisor { process, .. } in &mut workers {
        tokio::time::timeout(LAST_WORDS, process.child.wait()).await.ok();
        process.child.kill().await.ok();
    }
    served
}

fn grpcurl_flags(router: &RouterConfig) -> String {
    let flags = [
        Some(if router.tls_cert.is_some() { "-cacert CA_FILE" } else { "-plaintext" }),
        router.tls_client_ca.as_ref().map(|_| "-cert CERT_FILE -key KEY_FILE"),
        router.api_keys_file.as_ref().map(|_| r#"-H "authorization: Bearer $BATON_API_KEY""#),
    ];
    flags.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn suggest_a_request(address: SocketAddr, flags: &str) {
    let local = address.ip().is_unspecified() || address.ip() == std::net::Ipv4Addr::LOCALHOST;
    let target = if local { format!("localhost:{}", address.port()) } else { address.to_string() };
    let request = r#"{"messages":[{"role":"user","content":"Hi"}]}"#;
    say(format_args!("Try:\n  grpcurl {flags} -d '{request}' {target} baton.v1.Inference/Generate"));
}

struct Supervisor {
    command: Command,
    process: Process,
}

impl Supervisor {
    fn start(arguments: &[String], share: Share) -> Result<Self> {
        let mut command = worker_command(arguments, share)?;
        Ok(Self { process: Process::spawn(&mut command)?, command })
    }

    /// Learns where the worker listens. Restarts take the same address, as the router dials that.
    async fn await_address(&mut self) -> Result<Option<SocketAddr>> {
        let Some(address) = self.process.await_line(LISTENING).await? else { return Ok(None) };
        self.command.env("BATON_LISTEN", &address);
        Ok(Some(address.parse()?))
    }

    /// Returns only if the worker never gets ready.
    async fn keep_alive(&mut self) -> Result<ExitCode> {
        if self.process.await_line(READY).await?.is_none() {
            return self.failure().await;
        }
        let (shortest, longest) = RESTART_PAUSES;
        let (mut pause, mut ready_since) = (shortest / 2, Some(Instant::now()));
        loop {
            let status = self.process.child.wait().await?;
            let was_healthy = ready_since.is_some_and(|since| since.elapsed() > HEALTHY_AFTER);
            pause = if was_healthy { shortest } else { longest.min(2 * pause) };
            tracing::warn!(%status, ?pause, "a worker has ended; restarting it");
            tokio::time::sleep(pause).await;
            self.process = Process::spawn(&mut self.command)?;
            ready_since = self.process.await_line(READY).await?.map(|_| Instant::now());
        }
    }

    /// A worker that exits by itself has printed its error.
    async fn failure(&mut self) -> Result<ExitCode> {
        let status: ExitStatus = self.process.child.wait().await?;
        match status.code() {
            Some(code @ 1..=255) => Ok(ExitCode::from(code as u8)),
            _ => bail!(
                "a worker ended before it was ready ({status}); if it was killed, it may have run out of memory"
            ),
        }
    }
}
