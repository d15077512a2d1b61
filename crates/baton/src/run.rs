//! `baton router` and `baton worker`. Each prints on standard output where it listens, and when it is ready.

use std::cell::Cell;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use baton_router::{Router, RouterConfig};
use baton_worker::{Share, Worker, WorkerConfig};
use tokio_util::sync::CancellationToken;

use crate::signals;

/// Starts the line that gives the gRPC address.
pub(crate) const LISTENING: &str = "listening on ";
/// Starts the line that gives the HTTP address.
pub(crate) const HTTP_ON: &str = "HTTP on ";
/// The line that says that requests can be served.
pub(crate) const READY: &str = "ready";
/// Starts the line with which a supervised worker tells its parent why it cannot start.
pub(crate) const FAILED: &str = "failed: ";

/// How long a supervised worker may take to exit once its parent is done with it. It sends its last spans then.
pub(crate) const WORKER_EXIT_TIME: Duration = Duration::from_secs(3);

/// Prints a line. Unlike `println!`, it does not panic when nobody reads the output any more.
pub(crate) fn say(line: impl std::fmt::Display) {
    writeln!(std::io::stdout(), "{line}").ok();
}

pub(crate) async fn router(config: RouterConfig) -> Result<()> {
    let shutdown = signals::shutdown()?;
    serve_router(Router::bind(config).await?, shutdown, async {}).await
}

/// Serves until `shutdown` is cancelled. `after_ready` runs once the router can serve requests.
pub(crate) async fn serve_router(
    router: Router,
    shutdown: CancellationToken,
    after_ready: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    baton_edge::limit_kept_memory();
    say(format_args!("{LISTENING}{}", router.address()));
    say(format_args!("{HTTP_ON}{}", router.http_address()));
    let ready = router.ready();
    tokio::spawn(async move {
        if ready.await {
            say(READY);
            after_ready.await;
        }
    });
    Ok(router.serve(shutdown).await?)
}

/// `supervised` is set in a child of `baton serve` or of the doctor, to the child's share of the machine.
pub(crate) async fn worker(mut config: WorkerConfig, supervised: Option<Share>) -> Result<ExitCode> {
    let shutdown = signals::shutdown()?;
    if let Some(share) = supervised {
        config.share = share;
        exit_with_parent(shutdown.clone());
    }
    let was_ready = Cell::new(false);
    match serve_worker(config, shutdown, || was_ready.set(true)).await {
        Ok(()) => Ok(ExitCode::SUCCESS),
        // The parent prints the error after it has stopped its other workers, so that the cause is its last line.
        Err(error) if supervised.is_some() && !was_ready.get() => {
            let cause = format!("{error:#}").replace('\n', " ");
            say(format_args!("{FAILED}{cause}"));
            Ok(ExitCode::FAILURE)
        }
        Err(error) => Err(error),
    }
}

async fn serve_worker(
    config: WorkerConfig,
    shutdown: CancellationToken,
    on_ready: impl FnOnce(),
) -> Result<()> {
    let worker = Worker::bind(config).await?;
    say(format_args!("{LISTENING}{}", worker.address()));
    if let Some(address) = worker.http_address() {
        say(format_args!("{HTTP_ON}{address}"));
    }
    let announce_ready = || {
        say(READY);
        on_ready();
    };
    worker.serve(shutdown, announce_ready).await
}

/// Stops this process when its standard input closes, which happens however the parent ends, even by SIGKILL.
fn exit_with_parent(shutdown: CancellationToken) {
    std::thread::spawn(move || {
        std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).ok();
        shutdown.cancel();
        std::thread::sleep(WORKER_EXIT_TIME);
        std::process::exit(0);
    });
}
