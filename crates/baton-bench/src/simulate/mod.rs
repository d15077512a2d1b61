//! `baton simulate`: replays a trace in virtual time through the real dispatcher and real engines.
//!
//! Without latency goals it compares placement policies on a given fleet (`compare`). With them, it searches for
//! the smallest fleet that meets them (`sizing`).

mod adapters;
mod compare;
mod copies;
mod design;
mod device;
mod fleet;
mod goals;
mod hardware;
mod helm;
mod parallel;
mod policy;
mod report;
mod results;
mod rivals;
mod router;
mod sizing;
#[cfg(test)]
mod tests;
mod tiers;
mod worker;
mod workload;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use self::goals::Goals;
use self::hardware::{Hardware, HardwareFlags};
use self::policy::Policy;
use self::results::{Point, Results};
use self::workload::Workload;
use crate::trace::{Shape, Trace};
use crate::{positive, write_file};

const SYNTHETIC_REQUESTS: usize = 8000;

/// Replays a trace on a simulated fleet, to compare placement policies or to find the smallest fleet for it.
#[derive(Clone, Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("goal")
    .args(["first_token_ms", "per_token_ms"])
    .multiple(true)
    .conflicts_with_all(["load", "policy", "prefill_workers", "weight_bits", "sliding_window"]))]
pub struct Args {
    /// A trace in Mooncake's format: JSON Lines, or a JSON array.
    #[arg(required_unless_present = "synthetic")]
    trace: Option<PathBuf>,
    /// Makes up a trace of this shape instead.
    #[arg(long, value_name = "SHAPE", conflicts_with_all = ["trace", "block_tokens"])]
    synthetic: Option<Shape>,
    /// The tokens that each of the trace's hash_ids stands for.
    #[arg(long, default_value_t = 512, value_parser = value_parser!(u32).range(8..))]
    block_tokens: u32,
    /// Takes only this many requests from the start of the trace.
    #[arg(long)]
    requests: Option<NonZeroUsize>,
    /// Lays this many copies of the trace over each other. They share no prefix.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=1000))]
    multiply: u32,
    /// Speeds the trace up to these percentages of the fleet's capacity.
    #[arg(long, value_name = "PERCENT", value_delimiter = ',', default_value = "50,80,95", value_parser = positive)]
    load: Vec<f64>,
    /// Speeds the trace up by these factors instead.
    #[arg(long, value_name = "FACTOR", value_delimiter = ',', conflicts_with = "load", value_parser = positive)]
    speed_up: Vec<f64>,
    /// Speeds the trace up, or slows it down, to these mean rates in requests a second instead.
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["load", "speed_up"], value_parser = positive)]
    rate: Vec<f64>,
    /// The policies to compare.
    #[arg(long, value_delimiter = ',', default_value = "baton,round-robin,least-loaded,sglang,dynamo")]
    policy: Vec<Policy>,
    /// The number of workers, or with goals the most to try. Default: 8, or with goals 256.
    #[arg(long, value_parser = value_parser!(u16).range(1..=10_000))]
    workers: Option<u16>,
    /// Gives this many workers the role prefill, and the others decode. Only Baton knows roles.
    #[arg(long, value_name = "WORKERS", default_value_t = 0)]
    prefill_workers: u16,
    /// Prints JSON instead of a table.
    #[arg(long)]
    json: bool,
    /// Writes a self-contained report, which plots latency against the request rate, to this file.
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Writes the Helm values of the smallest fleet to this file.
    #[arg(long, value_name = "FILE", requires = "goal")]
    helm_values: Option<PathBuf>,
    #[command(flatten)]
    goals: Goals,
    #[command(flatten)]
    hardware: HardwareFlags,
}

/// Runs the simulation on all cores, and prints its results.
pub fn run(args: &Args) -> Result<()> {
    let results = simulate(args)?;
    let text = if args.json { serde_json::to_string_pretty(&results)? } else { results.to_string() };
    writeln!(std::io::stdout(), "{text}")?;
    if let Some(path) = &args.html {
        write_file(path, &report::render(&results, args.goals)?)?;
    }
    if let (Some(path), Some(sizing)) = (&args.helm_values, &results.sizing) {
        write_file(path, &sizing.helm_values)?;
    }
    Ok(())
}

fn simulate(args: &Args) -> Result<Results> {
    let trace = args.trace()?;
    let hardware = Hardware::open(&args.hardware, trace.block_tokens)?;
    let workload = Workload::new(trace, hardware.job_settings())?;
    if args.goals.are_set() {
        sizing::run(args, &hardware, &workload)
    } else {
        compare::run(args, &hardware, &workload)
    }
}

impl Args {
    fn trace(&self) -> Result<Trace> {
        let most = self.requests.map(NonZeroUsize::get);
        let mut trace = match self.synthetic {
            Some(shape) => Trace::synthetic(shape, most.unwrap_or(SYNTHETIC_REQUESTS)),
            None => Trace::read(
                self.trace.as_deref().context("give a trace, or --synthetic")?,
                self.block_tokens,
            )?,
        };
        trace.records.truncate(most.unwrap_or(usize::MAX));
        Ok(trace.multiply(self.multiply))
    }

    /// The paces that --speed-up or --rate asks for. The list is empty if neither flag is given.
    fn given_points(&self, workload: &Workload) -> Result<Vec<Point>> {
        let own_rate = workload.requests_per_second();
        ensure!(
            self.rate.is_empty() || own_rate.is_finite(),
            "all requests of the trace come at one time, so --rate cannot pace it; give --speed-up 1"
        );
        let speed_ups = self.speed_up.iter().copied().chain(self.rate.iter().map(|rate| rate / own_rate));
        Ok(speed_ups.map(|speed_up| Point::new(workload, speed_up)).collect())
    }
}
