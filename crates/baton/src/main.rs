//! The `baton` command.
//!
//! `cli` declares the commands, and `settings` merges their flags with the environment and the settings file. `run`
//! starts a router or a worker, `serve` starts both, and `client` has the commands that call a router.

mod child;
mod cli;
mod client;
mod doctor;
mod run;
mod serve;
mod settings;
mod signals;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use baton_edge::Telemetry;
use baton_router::RouterConfig;
use baton_worker::WorkerConfig;
use clap::CommandFactory;
use serde_json::json;
use tokio::runtime::Builder;

use crate::cli::{Cli, Command};
use crate::settings::{Sources, schema};

fn main() -> ExitCode {
    match execute(Cli::parse_or_exit()) {
        Ok(code) => code,
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Whether the reader of standard output, such as `head`, has stopped reading.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn execute(cli: Cli) -> Result<ExitCode> {
    let sources = Sources::read(cli.config.as_deref(), std::env::vars_os(), &cli::known_keys())?;
    let service = if matches!(cli.command, Command::Worker { .. }) { "baton-worker" } else { "baton-router" };
    let _telemetry = Telemetry::start(service, sources.extract(&cli.log)?.log_format)?;

    match cli.command {
        Command::Serve { serve, router, worker } => {
            let mut worker_arguments = sources.worker_arguments(&worker)?;
            worker_arguments.extend(sources.worker_arguments(&cli.log)?);
            on_all_cores(serve::run(sources.extract(&serve)?, sources.extract(&router)?, worker_arguments))?
        }
        Command::Router(router) => on_all_cores(run::router(sources.extract(&router)?))?,
        // The model runs on threads of its own. The sockets are little work, and more threads would only wake each other.
        Command::Worker { worker, supervised } => {
            return on_one_thread(run::worker(sources.extract(&worker)?, supervised));
        }
        Command::Generate { args, client } => {
            on_one_thread(client::generate(&sources.extract(&client)?, args))?
        }
        Command::Chat { args, client } => on_one_thread(client::chat(&sources.extract(&client)?, args))?,
        Command::Batch { args, client } => on_one_thread(client::batch(&sources.extract(&client)?, args))?,
        Command::Status { args, client } => on_one_thread(client::status(&sources.extract(&client)?, args))?,
        Command::Adapter(command) => on_one_thread(client::adapter(&sources, command))?,
        Command::Update { args, client } => on_one_thread(client::update(&sources.extract(&client)?, args))?,
        Command::Bench { client, args } => on_one_thread(client::bench(&sources.extract(&client)?, &args))?,
        Command::Simulate(args) => baton_bench::simulate::run(&args)?,
        Command::Doctor(args) => return doctor::run(&args),
        Command::Completions { shell } => {
            // clap_complete panics on a closed pipe, so the script is built in memory first.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "baton", &mut script);
            io::stdout().write_all(&script)?;
        }
        Command::SettingsSchema => {
            let schemas = json!({ "router": schema::<RouterConfig>(), "worker": schema::<WorkerConfig>() });
            writeln!(io::stdout(), "{schemas:#}")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn on_all_cores<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    block_on(None, work)
}

fn on_one_thread<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    block_on(Some(1), work)
}

/// Runs `work` on a runtime with `threads` threads, or with one thread for each core.
fn block_on<T>(threads: Option<usize>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut builder = Builder::new_multi_thread();
    if let Some(threads) = threads {
        builder.worker_threads(threads);
    }
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(work);
    // Reading standard input or compiling a grammar cannot be cancelled, and must not delay the exit.
    // The short wait lets the other tasks be dropped, which ends their spans.
    runtime.shutdown_timeout(Duration::from_millis(100));
    result
}
