//! `baton simulate`: replays a trace in virtual time through the real dispatcher and real engines.

mod adapters;
mod copies;
mod device;
mod fleet;
mod results;
mod rivals;
mod router;
#[cfg(test)]
mod tests;
mod tiers;
mod worker;
mod workload;

use std::fmt;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};
use serde::Serialize;

use self::device::Card;
use self::fleet::{Hardware, Pace, replay};
use self::results::{Point, PolicyCapacity, Results, Run};
use self::rivals::Rule;
use self::workload::Workload;
use crate::positive;
use crate::trace::{Shape, Trace};

const SYNTHETIC_REQUESTS: usize = 8000;

/// Replays a trace on a simulated fleet, and compares placement policies.
#[derive(Clone, Debug, clap::Args)]
pub struct Args {
    /// A trace in Mooncake's JSON Lines format.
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
    /// The policies to compare.
    #[arg(long, value_delimiter = ',', default_value = "baton,round-robin,least-loaded,sglang,dynamo")]
    policy: Vec<Policy>,
    /// Prints JSON instead of a table.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hardware: Hardware,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum Policy {
    Baton,
    RoundRobin,
    LeastLoaded,
    Sglang,
    Dynamo,
}

impl Policy {
    fn rival(self) -> Option<Rule> {
        match self {
            Self::Baton => None,
            Self::RoundRobin => Some(Rule::RoundRobin),
            Self::LeastLoaded => Some(Rule::LeastLoaded),
            Self::Sglang => Some(Rule::Sglang),
            Self::Dynamo => Some(Rule::Dynamo),
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

/// Runs the simulation on all cores, and prints its results.
pub fn run(args: &Args) -> Result<()> {
    let results = simulate(args)?;
    let text = if args.json { serde_json::to_string_pretty(&results)? } else { results.to_string() };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

fn simulate(args: &Args) -> Result<Results> {
    let hardware = &args.hardware;
    let Hardware { workers, prefill_workers, card, storage, adapters } = *hardware;
    ensure!(
        prefill_workers < workers,
        "--prefill-workers is {prefill_workers}; it must be less than --workers, {workers}"
    );
    let workload = Workload::new(trace(args)?, hardware)?;
    let requests = workload.requests.len();
    let own_rate = requests as f64 / workload.trace.seconds();

    let mut capacities = Vec::new();
    let mut points: Vec<_> = args
        .speed_up
        .iter()
        .map(|&speed_up| Point { load: None, speed_up, requests_per_second: own_rate * speed_up })
        .collect();
    if points.is_empty() {
        ensure!(
            own_rate.is_finite(),
            "all requests of the trace come at one time, so --load cannot pace it; give --speed-up 1"
        );
        capacities = on_all_cores(&args.policy, |&policy| measure_capacity(&workload, hardware, policy))?;
        let highest = capacities.iter().map(|capacity| capacity.requests_per_second).fold(0.0, f64::max);
        points.extend(args.load.iter().map(|&load| {
            let requests_per_second = highest * load / 100.0;
            Point { load: Some(load), speed_up: requests_per_second / own_rate, requests_per_second }
        }));
    }
    let cases: Vec<_> =
        points.iter().flat_map(|&point| args.policy.iter().map(move |&policy| (point, policy))).collect();
    let runs = on_all_cores(&cases, |&(point, policy)| {
        let replay = replay(&workload, hardware, policy, Pace::SpeedUp(point.speed_up))?;
        Ok(Run::new(point, policy, &replay, workload.prompt_tokens()))
    })?;
    let tier_blocks = (storage.tokens() / u64::from(workload.trace.block_tokens)) as usize;
    let pooled_hit_rate =
        workload.pooled_hit_rate(usize::from(workers) * (cached_blocks(&workload, card) + tier_blocks));
    Ok(Results {
        simulated: true,
        device: card.to_string(),
        storage: storage.to_string(),
        adapters: (adapters.count > 0).then(|| adapters.to_string()),
        workers,
        prefill_workers,
        requests,
        pooled_hit_rate,
        capacities,
        runs,
    })
}

fn trace(args: &Args) -> Result<Trace> {
    let most = args.requests.map(NonZeroUsize::get);
    let mut trace = match args.synthetic {
        Some(shape) => Trace::synthetic(shape, most.unwrap_or(SYNTHETIC_REQUESTS)),
        None => {
            Trace::read(args.trace.as_deref().context("give a trace, or --synthetic")?, args.block_tokens)?
        }
    };
    trace.records.truncate(most.unwrap_or(usize::MAX));
    Ok(trace.multiply(args.multiply))
}

/// The blocks of the trace that one worker's pool holds in all its layers.
fn cached_blocks(workload: &Workload, card: Card) -> usize {
    (card.kv_tokens / workload.trace.block_tokens) as usize
}

/// The rate at which requests get in while enough are kept in flight to fill the workers one and a half times.
fn measure_capacity(workload: &Workload, hardware: &Hardware, policy: Policy) -> Result<PolicyCapacity> {
    let (workers, requests) = (usize::from(hardware.workers), workload.requests.len());
    let capacity = hardware.card.capacity(workload.trace.block_tokens);
    let unshared_tokens = workload.prompt_tokens() as f64
        * (1.0 - workload.pooled_hit_rate(cached_blocks(workload, hardware.card)));
    let mean_tokens = unshared_tokens / requests as f64;
    let paging = hardware.card.paging(workload.trace.block_tokens);
    let mean_held: f64 = paging.groups().iter().map(|group| mean_tokens.min(group.kind.reach() as f64)).sum();
    let per_worker = (capacity.tokens() as f64 / mean_held).min(capacity.slots.into());
    let in_flight = (1.5 * per_worker * workers as f64).ceil() as usize;
    // The fleet fills up and settles during the first two rounds.
    let settled = 2 * in_flight;
    ensure!(
        requests > settled + in_flight / 2,
        "{requests} requests are too few to find the capacity of {workers} workers, which takes over {}; give --multiply or --speed-up",
        settled + in_flight / 2
    );
    let outcomes = replay(workload, hardware, policy, Pace::InFlight(in_flight))?.outcomes;
    let seconds = (outcomes[requests - 1].arrived - outcomes[settled - 1].arrived).as_secs_f64();
    Ok(PolicyCapacity { policy, requests_per_second: (requests - settled) as f64 / seconds })
}

/// Maps `cases` in order. Each is deterministic, so the number of cores changes no result.
fn on_all_cores<C: Sync, T: Send + Sync>(
    cases: &[C],
    work: impl Fn(&C) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let results: Vec<_> = cases.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(cases.len()) {
            scope.spawn(|| {
                let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                for index in indices.take_while(|&index| index < cases.len()) {
                    results[index].get_or_init(|| work(&cases[index]));
                }
            });
        }
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
