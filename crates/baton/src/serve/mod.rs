//! `baton serve`: a router in this process, and its workers as child processes that are restarted when they die.

mod example;
mod metrics;
mod supervisor;

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use baton_router::{Router, RouterConfig};
use baton_worker::Share;
use clap::Args;
use futures::future::{join_all, select_all};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use self::example::ExampleCall;
use self::supervisor::Supervisor;
use crate::run::serve_router;
use crate::signals;

/// The settings that `baton serve` has beside those of the router and the worker.
#[derive(Args, Serialize, Deserialize)]
#[command(next_help_heading = "General")]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct ServeConfig {
    /// The number of worker processes, which divide the cores, memory and GPUs among them
    #[arg(long, value_name = "N", default_value_t = Self::default().workers)]
    workers: NonZeroUsize,
}

impl Default for ServeConfig {
    fn default() -> Self {
        Self { workers: NonZeroUsize::MIN }
    }
}

/// Parses the `INDEX/COUNT` of `baton worker --supervised`.
pub(crate) fn parse_share(text: &str) -> Result<Share> {
    let (index, count) = text.split_once('/').context("it must be INDEX/COUNT")?;
    Ok(Share { index: index.parse()?, count: count.parse()? })
}

/// Returns only after every worker has exited, so that nothing is printed after the error that this returns.
pub(crate) async fn run(
    config: ServeConfig,
    router: RouterConfig,
    worker_arguments: Vec<String>,
) -> Result<()> {
    let shutdown = signals::shutdown()?;
    let mut workers = Vec::new();
    for index in 0..config.workers.get() {
        workers.push(Supervisor::start(&worker_arguments, Share { index, count: config.workers })?);
    }
    let outcome = route_and_supervise(router, &mut workers, shutdown).await;
    // The router has finished its streams by now, so the workers have nothing left to drain.
    join_all(workers.into_iter().map(Supervisor::stop)).await;
    outcome
}

/// Runs the router until `shutdown` is cancelled, or until a worker fails to start.
async fn route_and_supervise(
    mut config: RouterConfig,
    workers: &mut [Supervisor],
    shutdown: CancellationToken,
) -> Result<()> {
    let mut addresses = Vec::new();
    for worker in &mut *workers {
        addresses.push(worker.await_addresses().await?);
    }
    config.workers.extend(addresses.iter().map(|worker| worker.link.to_string()));
    metrics::include_workers(addresses)?;

    let router = Router::bind(config.clone()).await?;
    let example = ExampleCall::new(&config, router.address());
    let supervising = select_all(workers.iter_mut().map(|worker| Box::pin(worker.keep_alive())));
    tokio::select! {
        served = serve_router(router, shutdown, example.print()) => served,
        (Err(failure), ..) = supervising => Err(failure),
    }
}
