//! The commands and their flags.

use std::path::PathBuf;

use baton_router::RouterConfig;
use baton_worker::WorkerConfig;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use crate::client::{self, ClientConfig};
use crate::doctor;
use crate::serve::{self, ServeConfig};
use crate::settings::{Flags, LogConfig, Section};

/// Serves language models over gRPC. The same request and seed give the same tokens, whatever the
/// batch, the cache or the crash.
///
/// Settings come from flags, then from BATON_* variables (--kv-tokens is BATON_KV_TOKENS), then from
/// a TOML file whose keys are the flags' names.
#[derive(Parser)]
#[command(name = "baton", version)]
pub(crate) struct Cli {
    /// A TOML file of settings
    #[arg(long, global = true, value_name = "FILE", env = "BATON_CONFIG", help_heading = "General")]
    pub(crate) config: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) log: Flags<LogConfig>,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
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
    /// Run a file of requests in OpenAI's batch format, skipping those that an earlier run has answered
    Batch {
        #[command(flatten)]
        args: client::BatchArgs,
        #[command(flatten)]
        client: Flags<ClientConfig>,
    },
    /// Show a router's workers, queues, cache tiers and latencies
    Status {
        #[command(flatten)]
        args: client::StatusArgs,
        #[command(flatten)]
        client: Flags<ClientConfig>,
    },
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
    /// Simulate a fleet under a trace, or find the smallest one that meets latency goals
    Simulate(Box<baton_bench::simulate::Args>),
    /// Check this machine's devices and kernels, or say what a model needs
    Doctor(doctor::Args),
    /// Print a script that completes commands and flags in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the JSON Schemas of the router's and the worker's settings files
    #[command(hide = true)]
    SettingsSchema,
}

impl Cli {
    /// Parses the process's arguments, or prints the help or a usage error and exits.
    pub(crate) fn parse_or_exit() -> Self {
        Self::try_parse().unwrap_or_else(|error| {
            let lenient = Self::command().ignore_errors(true).try_get_matches();
            let is_serve = lenient.is_ok_and(|matches| matches.subcommand_name() == Some("serve"));
            if !is_serve || error.kind() == ErrorKind::DisplayHelp {
                error.exit();
            }
            // The last line of a `baton serve` that cannot start is the cause, and clap would end with the usage.
            eprintln!("{}", without_usage(&error));
            std::process::exit(error.exit_code());
        })
    }
}

/// The cause of a usage error and clap's tips, on one line.
fn without_usage(error: &clap::Error) -> String {
    let message = error.to_string();
    let is_footer = |line: &str| line.starts_with("Usage:") || line.starts_with("For more information");
    let lines = message.lines().take_while(|line| !is_footer(line));
    lines.map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join("; ")
}

/// The keys of every command's settings, since one file or environment may serve several commands.
pub(crate) fn known_keys() -> Vec<String> {
    let sections = [
        LogConfig::defaults(),
        ServeConfig::defaults(),
        RouterConfig::defaults(),
        WorkerConfig::defaults(),
        ClientConfig::defaults(),
    ];
    sections.into_iter().flat_map(|defaults| defaults.into_keys()).collect()
}

#[cfg(test)]
mod tests {
    use figment::value::Value;

    use super::*;

    fn check_flags_match_keys<S: Section>() {
        let mut flags: Vec<_> = S::flags().iter().map(|flag| flag.get_long().unwrap().to_owned()).collect();
        flags.sort();
        let without_tables = S::defaults().into_iter().filter(|(_, value)| !matches!(value, Value::Dict(..)));
        assert_eq!(flags, without_tables.map(|(key, _)| key).collect::<Vec<_>>());
    }

    #[test]
    fn every_setting_but_the_tables_has_a_flag_of_the_same_name() {
        check_flags_match_keys::<LogConfig>();
        check_flags_match_keys::<ServeConfig>();
        check_flags_match_keys::<RouterConfig>();
        check_flags_match_keys::<WorkerConfig>();
        check_flags_match_keys::<ClientConfig>();
        Cli::command().debug_assert();
    }
}
