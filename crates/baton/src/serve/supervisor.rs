//! Starts one worker process, and restarts it whenever it dies.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use baton_worker::Share;
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use crate::child::{Process, any_loopback_port, worker_command};
use crate::run::{HTTP_ON, LISTENING, READY, WORKER_EXIT_TIME};

/// The pause before a restart starts at this, and doubles while the worker keeps dying early.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A worker that was ready for this long has not died early, and is restarted after the shortest pause.
const HEALTHY_AFTER: Duration = Duration::from_secs(5);

/// Where a worker listens. A restarted worker takes the same addresses.
#[derive(Clone, Copy)]
pub(super) struct WorkerAddresses {
    /// Where the router connects.
    pub(super) link: SocketAddr,
    /// Where the worker serves `/metrics`.
    pub(super) http: SocketAddr,
}

pub(super) struct Supervisor {
    command: Command,
    process: Process,
}

impl Supervisor {
    pub(super) fn start(arguments: &[String], share: Share) -> Result<Self> {
        let mut command = worker_command(arguments, share)?;
        command.env("BATON_HTTP_LISTEN", any_loopback_port().to_string());
        let process = Process::spawn(&mut command)?;
        Ok(Self { command, process })
    }

    /// Waits until the worker has taken its ports, and makes later restarts take the same ones.
    pub(super) async fn await_addresses(&mut self) -> Result<WorkerAddresses> {
        let link = self.await_startup_line(LISTENING).await?;
        let http = self.await_startup_line(HTTP_ON).await?;
        self.command.env("BATON_LISTEN", &link).env("BATON_HTTP_LISTEN", &http);
        Ok(WorkerAddresses { link: link.parse()?, http: http.parse()? })
    }

    /// Fails if the worker's first start fails. Once the worker has been ready, it is restarted without end.
    pub(super) async fn keep_alive(&mut self) -> Result<Infallible> {
        self.await_startup_line(READY).await?;
        let mut ready_since = Some(Instant::now());
        let mut pause = Duration::ZERO;
        loop {
            let status = self.process.child.wait().await?;
            let was_healthy = ready_since.is_some_and(|since| since.elapsed() > HEALTHY_AFTER);
            pause =
                if was_healthy { SHORTEST_PAUSE } else { (2 * pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE) };
            tracing::warn!(%status, ?pause, "a worker has ended; restarting it");
            sleep(pause).await;
            self.process = Process::spawn(&mut self.command)?;
            ready_since = match self.await_startup_line(READY).await {
                Ok(_) => Some(Instant::now()),
                Err(error) => {
                    tracing::error!("a worker could not restart: {error:#}");
                    None
                }
            };
        }
    }

    /// Asks the worker to exit, and kills it if it takes too long.
    pub(super) async fn stop(mut self) {
        self.process.request_exit();
        timeout(WORKER_EXIT_TIME, self.process.child.wait()).await.ok();
        self.process.child.kill().await.ok();
    }

    /// Gives the rest of the worker's next line that starts with `prefix`, or the reason why the worker ended first.
    async fn await_startup_line(&mut self, prefix: &str) -> Result<String> {
        if let Some(rest) = self.process.await_line(prefix).await? {
            return Ok(rest);
        }
        let status = self.process.child.wait().await?;
        bail!(
            "a worker ended before it was ready ({status}); if it was killed, it may have run out of memory"
        )
    }
}
