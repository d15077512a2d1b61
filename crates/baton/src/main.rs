//! The `baton` command.

mod child;
mod client;
mod doctor;
mod run;
mod serve;
mod settings;
mod signals;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use baton_edge::Telemetry;
use baton_router::RouterConfig;
use baton_worker::WorkerConfig;
use clap::{CommandFactory, Parser, Subcommand};

use crate::client::ClientConfig;
use crate::serve::ServeConfig;
use crate::settings::{Flags, LogConfig, Sources};

/// Serves language models over gRPC. The same request and seed give the same tokens, whatever the
/// batch, the cache or the crash.
///
/// Settings come from flags, then from BATON_* variables (--kv-tokens is BATON_KV_TOKENS), then from
/// a TOML file whose keys are the flags' names.
#[derive(Parser)]
#[command(name = "baton", version)]
struct Cli {
    /// A TOML file of settings
    #[arg(long, global = true, value_name = "FILE", env = "BATON_CONFIG", help_heading = "General")]
    config: Option<PathBuf>,
    #[command(flatten)]
    log: Flags<LogConfig>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a router and its workers on this machine
    Serve {
        #[command(flatten)]
        serve: Flags<ServeConfig>,
        #[command(flatten)]
        router: Flags<RouterConfig>,
        #[command(flatten)]
        worker: Flags<WorkerConfig>,
    },
    /// Take requests from callers and place them on workers
    Router(Flags<RouterConfig>),
    /// Run one model for routers
    Worker {
        #[command(flatten)]
        worker: Flags<WorkerConfig>,
        /// Run as part INDEX/COUNT of `baton serve`, and stop when standard input closes
        #[arg(long, hide = true, value_parser = serve::parse_share)]
        supervised: Option<baton_worker::Share>,
    },
    /// Stream one answer from a router
    Generate {
        #[command(flatten)]
        args: client::GenerateArgs,
        #[command(flatten)]
        client: Flags<ClientConfig>,
    },
    /// Talk with a model through a router
    Chat {
        #[command(flatten)]
        args: client::RequestArgs,
        #[command(flatten)]
        client: Flags<ClientConfig>,
    },
    /// Run a file of requests in OpenAI's batch format, or what an earlier run left of it
    Batch {
        #[command(flatten)]
        args: client::BatchArgs,
        #[command(flatten)]
        client: Flags<ClientConfig>,
    },
    /// Show a router's workers
    Status(Flags<ClientConfig>),
    /// Add, remove or list LoRA adapters while the fleet serves
    #[command(subcommand)]
    Adapter(client::AdapterCommand),
    /// Move a model's workers to new weights, one after another, and print the new revision
    Update {
        #[command(flatten)]
        args: client::UpdateArgs,
        #[command(flatten)]
        client: Flags<ClientConfig>,
    },
    /// Put load on a router or an OpenAI-compatible server, and report throughput and latency
    Bench {
        #[command(flatten)]
        client: Flags<ClientConfig>,
        #[command(flatten)]
        args: Box<baton_bench::bench::Args>,
    },
    /// Replay a trace on a simulated fleet, and compare placement policies
    Simulate(baton_bench::simulate::Args),
    /// Show this machine's devices and libraries, and check their kernels
    Doctor(doctor::Args),
    /// Print a script that completes commands and flags in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    match execute(Cli::parse()) {
        Ok(code) => code,
        // The reader of a pipe, such as `head`, has seen enough.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|io: &std::io::Error| io.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(cli: Cli) -> Result<ExitCode> {
    let sources = Sources::read(cli.config.as_deref(), std::env::vars_os())?;
    let LogConfig { log_format } = sources.extract(&cli.log)?;
    let service = if matches!(cli.command, Command::Worker { .. }) { "baton-worker" } else { "baton-router" };
    let _telemetry = Telemetry::start(service, log_format)?;

    match cli.command {
        Command::Serve { serve, router, worker } => {
            let mut worker = sources.worker_arguments(&worker)?;
            worker.extend(sources.worker_arguments(&cli.log)?);
            return block_on(None, serve::run(sources.extract(&serve)?, sources.extract(&router)?, worker));
        }
        Command::Router(router) => block_on(None, run::router(sources.extract(&router)?))?,
        // A worker's sockets are little work, and more threads would only wake each other.
        Command::Worker { worker, supervised } => {
            block_on(Some(1), run::worker(sources.extract(&worker)?, supervised))?
        }
        Command::Generate { args, client } => {
            block_on(Some(1), client::generate(&sources.extract(&client)?, args))?
        }
        Command::Chat { args, client } => block_on(Some(1), client::chat(&sources.extract(&client)?, args))?,
        Command::Batch { args, client } => {
            block_on(Some(1), client::batch(&sources.extract(&client)?, args))?
        }
        Command::Status(client) => block_on(Some(1), client::status(&sources.extract(&client)?))?,
        Command::Adapter(command) => block_on(Some(1), client::adapter(&sources, command))?,
        Command::Update { args, client } => {
            block_on(Some(1), client::update(&sources.extract(&client)?, args))?
        }
        Command::Bench { client, args } => {
            block_on(Some(1), client::bench(&sources.extract(&client)?, &args))?
        }
        Command::Simulate(args) => baton_bench::simulate::run(&args)?,
        Command::Doctor(args) => return doctor::run(&args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "baton", &mut script);
            std::io::Write::write_all(&mut std::io::stdout(), &script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs `work` on a runtime of `threads` threads, or of one for each core.
fn block_on<T>(threads: Option<usize>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if let Some(threads) = threads {
        builder.worker_threads(threads);
    }
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(work);
    // A read of standard input or a grammar's compiling cannot be cancelled, and must not hold the exit up.
    // The short wait lets the other tasks be dropped, which ends their spans.
    runtime.shutdown_timeout(std::time::Duration::from_millis(100));
    result
}
