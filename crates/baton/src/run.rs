//! `baton router` and `baton worker`. Each says on standard output where it listens, and when it is ready.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use baton_router::{Router, RouterConfig};
use baton_worker::{Share, Worker, WorkerConfig};

use crate::signals;

/// Starts the line that gives the gRPC address.
pub(crate) const LISTENING: &str = "listening on ";
/// The line that says that requests can be served.
pub(crate) const READY: &str = "ready";

/// How long a worker of `serve` may take to send its last spans, once its router is gone.
pub(crate) const LAST_WORDS: Duration = Duration::from_secs(3);

/// Prints a line. A server goes on when nobody reads its output any more.
pub(crate) fn say(line: impl std::fmt::Display) {
    writeln!(std::io::stdout(), "{line}").ok();
}

pub(crate) async fn router(config: RouterConfig) -> Result<()> {
    let shutdown = signals::shutdown()?;
    serve_router(Router::bind(config).await?, shutdown, || ()).await
}

pub(crate) async fn serve_router(
    router: Router,
    shutdown: tokio_util::sync::CancellationToken,
    on_ready: impl FnOnce() + Send + 'static,
) -> Result<()> {
    baton_edge::limit_kept_memory();
    say(format_args!("{LISTENING}{}", router.address()));
    say(format_args!("HTTP on {}", router.http_address()));
    let ready = router.ready();
    tokio::spawn(async move {
        if ready.await {
            say(READY);
            on_ready();
        }
    });
    Ok(router.serve(shutdown).await?)
}

pub(crate) async fn worker(mut config: WorkerConfig, supervised: Option<Share>) -> Result<()> {
    let shutdown = signals::shutdown()?;
    if let Some(share) = supervised {
        config.share = share;
        // The pipe closes however the parent ends, even by SIGKILL.
        let shutdown = shutdown.clone();
        std::thread::spawn(move || {
            std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).ok();
            shutdown.cancel();
            std::thread::sleep(LAST_WORDS);
            std::process::exit(0);
        });
    }
    let worker = Worker::bind(config).await?;
    say(format_args!("{LISTENING}{}", worker.address()));
    worker.http_address().inspect(|address| say(format_args!("HTTP on {address}")));
    worker.serve(shutdown, || say(READY)).await
}
