//! `baton bench`: puts one load on a router, or on any OpenAI-compatible server, and times it.

mod drive;
mod plan;
mod report;
mod results;
mod tally;
mod target;

use std::io::Write;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::value_parser;

use self::plan::Workload;
use self::results::{Goal, Results};
use self::target::Target;
use crate::{positive, write_file};

/// Puts load on a router, or on an OpenAI-compatible server, and reports throughput and latency.
#[derive(Clone, Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Drives this OpenAI-compatible server, such as http://localhost:8000/v1, instead of a router.
    #[arg(long)]
    url: Option<String>,
    /// The API key of that server.
    #[arg(long, value_name = "KEY", env = "OPENAI_API_KEY", hide_env_values = true)]
    url_key: Option<String>,
    /// The model to ask for, or several that callers take in turn, such as adapters. Needed only where several base
    /// models are served.
    #[arg(long, value_delimiter = ',')]
    model: Vec<String>,
    /// Prompts use token ids below this. Default: a router's vocabulary, or 30000 with --url.
    #[arg(long, value_parser = value_parser!(u32).range(2..))]
    vocab_size: Option<u32>,
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Debug, clap::Subcommand)]
enum Command {
    /// Draws saved results over each other in one HTML report.
    Report {
        /// Files that --json wrote.
        #[arg(required = true)]
        files: Vec<PathBuf>,
        /// Where to write the report.
        #[arg(long, value_name = "FILE", default_value = "report.html")]
        html: PathBuf,
    },
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Load")]
struct Load {
    /// The workloads to run.
    #[arg(long, value_delimiter = ',', default_value = "solo,crowd,long-prompt,long-context")]
    workload: Vec<Workload>,
    /// Replays this trace, in Mooncake's format, instead of the workloads.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["workload", "concurrency", "rate", "prompt_tokens", "output_tokens"])]
    trace: Option<PathBuf>,
    /// The tokens that each of the trace's hash_ids stands for.
    #[arg(long, default_value_t = 512, requires = "trace", value_parser = value_parser!(u32).range(8..))]
    block_tokens: u32,
    /// One run of the trace at each of these multiples of its own speed.
    #[arg(long, value_name = "FACTOR", value_delimiter = ',', default_value = "1", requires = "trace", value_parser = positive)]
    speed_up: Vec<f64>,
    /// One run with each of these numbers of callers. Default: the workload's.
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u32).range(1..=100_000))]
    concurrency: Vec<u32>,
    /// One run with Poisson arrivals at each of these rates, in requests a second.
    #[arg(long, value_delimiter = ',', conflicts_with = "concurrency", value_parser = positive)]
    rate: Vec<f64>,
    /// The length of each prompt, or of a chat's system prompt. Default: the workload's.
    #[arg(long, value_parser = value_parser!(u32).range(1..=10_000_000))]
    prompt_tokens: Option<u32>,
    /// The length of each answer. Default: the workload's.
    #[arg(long)]
    output_tokens: Option<NonZeroU32>,
    /// The requests in a run. Default: a round for each caller, 100 with --rate, or the whole trace.
    #[arg(long)]
    requests: Option<NonZeroUsize>,
    /// Cuts a run off after this long.
    #[arg(long, default_value_t = 120.0, value_parser = positive)]
    max_seconds: f64,
    /// Decides the prompts' tokens. Default: new ones for each run, so that no earlier run's cache helps.
    #[arg(long)]
    seed: Option<u64>,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Results")]
struct Output {
    #[command(flatten)]
    goal: Goal,
    /// Names these results in reports. Default: the model and the protocol.
    #[arg(long)]
    label: Option<String>,
    /// Writes the results to this JSON file.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Writes a self-contained report with plots to this HTML file.
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// Runs the benchmark, and prints its results. `router` is called only if no --url is given.
pub async fn run(args: &Args, router: impl FnOnce() -> Result<baton_client::Client>) -> Result<()> {
    if let Some(Command::Report { files, html }) = &args.command {
        let all: Vec<_> = files.iter().map(|file| Results::read(file)).collect::<Result<_>>()?;
        return write_file(html, &report::render(&all)?);
    }
    let plans = plan::plans(&args.load)?;
    let output = &args.output;
    let target = match &args.url {
        Some(url) => Target::openai(url, args.url_key.as_deref(), &args.model).await?,
        None => Target::router(router()?, &args.model).await?,
    };
    let vocab_size = args.vocab_size.unwrap_or(target.vocab_size);
    drive::warm_up(&target, vocab_size).await?;

    let model = target.models.join(", ");
    let label = output.label.clone().unwrap_or_else(|| format!("{model} over {}", target.protocol()));
    let mut results = Results { label, model, goal: output.goal, runs: Vec::new() };
    // Saving now reports a bad path before any time is spent. Saving after each run keeps results from an interrupt.
    output.save(&results)?;
    for plan in &plans {
        results.runs.push(drive::run(&target, plan, &args.load, vocab_size, output.goal).await?);
        output.save(&results)?;
    }
    writeln!(std::io::stdout(), "{results}")?;
    match results.runs.iter().find(|run| run.completed == 0 && run.failed > 0) {
        Some(run) => bail!(
            "no request of {} succeeded: {}",
            run.workload,
            run.first_error.as_deref().unwrap_or_default()
        ),
        None => Ok(()),
    }
}

impl Output {
    fn save(&self, results: &Results) -> Result<()> {
        if let Some(path) = &self.json {
            write_file(path, &(serde_json::to_string_pretty(results)? + "\n"))?;
        }
        if let Some(path) = &self.html {
            write_file(path, &report::render(std::slice::from_ref(results))?)?;
        }
        Ok(())
    }
}
