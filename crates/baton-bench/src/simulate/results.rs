//! The figures of a simulation, and their table.

use std::fmt;

use anyhow::Result;
use serde::Serialize;

use super::design::FleetDesign;
use super::fleet::{Outcome, Pace, Replay, replay};
use super::goals::{Goals, Percentile};
use super::policy::Policy;
use super::workload::Workload;
use crate::table;

pub(super) const COLUMNS: [&str; 10] =
    ["load", "requests/s", "policy", "TTFT mean", "p50", "p99", "TPOT mean", "p99", "gap p99", "hit rate"];

#[derive(Debug, Serialize)]
pub(super) struct Results {
    /// Always true, so that a saved file cannot pass for a measurement.
    pub(super) simulated: bool,
    /// Each worker's model and device, in words.
    pub(super) device: String,
    /// Each worker's lower tiers and network, in words.
    pub(super) storage: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) adapters: Option<String>,
    pub(super) workers: u16,
    pub(super) prefill_workers: u16,
    /// The requests that were replayed.
    pub(super) requests: usize,
    /// The requests that were left out because they are longer than the model's context.
    pub(super) too_long: usize,
    /// The share of prompt tokens that one cache as large as all the workers' tiers together would serve.
    pub(super) pooled_hit_rate: f64,
    /// Empty when the trace is replayed at given speeds.
    pub(super) capacities: Vec<PolicyCapacity>,
    pub(super) runs: Vec<Run>,
    /// Set if the fleet is the answer to latency goals. `runs` then has that fleet's one run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) sizing: Option<Sizing>,
}

#[derive(Debug, Serialize)]
pub(super) struct Sizing {
    pub(super) goals: Goals,
    /// The fleet's size and roles, in words.
    pub(super) summary: String,
    pub(super) tensor_parallel: usize,
    pub(super) kv_host_tokens: u32,
    pub(super) kv_disk_tokens: u32,
    pub(super) helm_values: String,
    pub(super) warning: Option<String>,
    /// What the report plots. Empty without --html.
    pub(super) curves: Vec<Curve>,
}

/// The runs of one fleet and policy at several request rates.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Curve {
    pub(super) label: String,
    pub(super) runs: Vec<Run>,
}

#[derive(Debug, Serialize)]
pub(super) struct PolicyCapacity {
    pub(super) policy: Policy,
    pub(super) requests_per_second: f64,
}

/// How hard a run drives the fleet.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Point {
    /// The request rate in percent of the highest capacity, if --load set it.
    pub(super) load: Option<f64>,
    pub(super) speed_up: f64,
    pub(super) requests_per_second: f64,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Run {
    #[serde(flatten)]
    pub(super) point: Point,
    pub(super) policy: Policy,
    /// Over the time from the first arrival to the last token.
    pub(super) output_tokens_per_second: f64,
    /// From a request's arrival to its last token.
    pub(super) mean_request_seconds: f64,
    pub(super) first_token_seconds: Spread,
    /// Each request with two tokens or more gives one value: its own mean.
    pub(super) seconds_per_output_token: Spread,
    /// Every token but the first of each request gives one value.
    pub(super) seconds_between_tokens: Spread,
    pub(super) hit_rate: f64,
    /// The share of requests that moved to another worker.
    pub(super) handed_off: f64,
    /// The copies of an adapter into a slot, divided by the requests.
    pub(super) adapter_loads: f64,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Spread {
    pub(super) mean: f64,
    pub(super) p50: f64,
    pub(super) p90: f64,
    pub(super) p95: f64,
    pub(super) p99: f64,
}

impl Spread {
    fn new(mean: f64, value_at: impl Fn(Percentile) -> f64) -> Self {
        Self {
            mean,
            p50: value_at(Percentile::P50),
            p90: value_at(Percentile::P90),
            p95: value_at(Percentile::P95),
            p99: value_at(Percentile::P99),
        }
    }

    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let mean = values.iter().sum::<f64>() / values.len().max(1) as f64;
        Self::new(mean, |percentile| values[..percentile.rank(values.len())].last().copied().unwrap_or(0.0))
    }

    pub(super) fn at(&self, percentile: Percentile) -> f64 {
        match percentile {
            Percentile::P50 => self.p50,
            Percentile::P90 => self.p90,
            Percentile::P95 => self.p95,
            Percentile::P99 => self.p99,
        }
    }
}

impl Point {
    pub(super) fn new(workload: &Workload, speed_up: f64) -> Self {
        Self { load: None, speed_up, requests_per_second: workload.requests_per_second() * speed_up }
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.load {
            Some(load) => write!(f, "{load}%"),
            None => write!(f, "{}x", (self.speed_up * 1e3).round() / 1e3),
        }
    }
}

impl Run {
    /// Replays the whole workload, and sums up what became of its requests.
    pub(super) fn simulate(
        workload: &Workload,
        fleet: &FleetDesign,
        policy: Policy,
        point: Point,
    ) -> Result<Self> {
        let Replay { outcomes, gaps, adapter_loads, .. } =
            replay(workload, fleet, policy, Pace::SpeedUp(point.speed_up))?;
        let requests = outcomes.len() as f64;
        let total = |value: fn(&Outcome) -> f64| outcomes.iter().map(value).sum::<f64>();
        let last_token = outcomes.iter().map(|outcome| outcome.last_token).max().unwrap_or_default();
        let gap_at = |percentile| gaps.value_at_quantile(percentile as usize as f64 / 100.0) as f64 / 1e6;
        Ok(Self {
            point,
            policy,
            output_tokens_per_second: total(|outcome| outcome.tokens.into()) / last_token.as_secs_f64(),
            mean_request_seconds: total(|outcome| (outcome.last_token - outcome.arrived).as_secs_f64())
                / requests,
            first_token_seconds: Spread::of(outcomes.iter().map(Outcome::first_token_seconds)),
            seconds_per_output_token: Spread::of(outcomes.iter().filter_map(Outcome::per_token_seconds)),
            seconds_between_tokens: Spread::new(gaps.mean() / 1e6, gap_at),
            hit_rate: total(|outcome| outcome.cached_tokens.into()) / workload.prompt_tokens() as f64,
            handed_off: outcomes.iter().filter(|outcome| outcome.workers > 1).count() as f64 / requests,
            adapter_loads: adapter_loads as f64 / requests,
        })
    }

    /// The run's row of the table, with a cell for each of [`COLUMNS`].
    pub(super) fn cells(&self) -> [String; 10] {
        let Self { point, first_token_seconds: first, seconds_per_output_token: later, .. } = self;
        [
            point.to_string(),
            format!("{:.1}", point.requests_per_second),
            self.policy.to_string(),
            format!("{:.2} s", first.mean),
            format!("{:.2} s", first.p50),
            format!("{:.2} s", first.p99),
            format!("{:.1} ms", 1e3 * later.mean),
            format!("{:.1} ms", 1e3 * later.p99),
            format!("{:.1} ms", 1e3 * self.seconds_between_tokens.p99),
            format!("{:.1}%", 100.0 * self.hit_rate),
        ]
    }
}

impl Sizing {
    /// A sentence that names the fleet, and the latencies of its `run`.
    pub(super) fn answer(&self, run: &Run) -> String {
        let percentile = self.goals.percentile;
        format!(
            "For {:.1} requests/s with {}, the smallest fleet is {}. Its {percentile} is {:.0} ms to the first token, \
             and {:.1} ms for each later one",
            run.point.requests_per_second,
            self.goals,
            self.summary,
            1e3 * run.first_token_seconds.at(percentile),
            1e3 * run.seconds_per_output_token.at(percentile)
        )
    }
}

impl Results {
    pub(super) fn new(workload: &Workload, fleet: &FleetDesign, runs: Vec<Run>) -> Self {
        let worker = &fleet.worker;
        Self {
            simulated: true,
            device: worker.description.clone(),
            storage: worker.storage.to_string(),
            adapters: (worker.adapters.count > 0).then(|| worker.adapters.to_string()),
            workers: fleet.workers,
            prefill_workers: fleet.prefill_workers,
            requests: workload.requests.len(),
            too_long: workload.too_long,
            pooled_hit_rate: workload.pooled_hit_rate(u64::from(fleet.workers) * worker.cache_tokens()),
            capacities: Vec::new(),
            runs,
            sizing: None,
        }
    }

    /// What a reader must know before trusting the figures.
    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        let too_long = (self.too_long > 0).then(|| {
            format!("{} requests are longer than the model's context, and were left out", self.too_long)
        });
        too_long.into_iter().chain(self.sizing.as_ref().and_then(|sizing| sizing.warning.clone()))
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let workers = if self.workers == 1 { "worker" } else { "workers" };
        writeln!(f, "Simulated: {} requests on {} {workers}.", self.requests, self.workers)?;
        writeln!(f, "Each is {}.", self.device)?;
        writeln!(f, "Each has {}.", self.storage)?;
        if let Some(adapters) = &self.adapters {
            writeln!(f, "Requests use {adapters}.")?;
        }
        if self.prefill_workers > 0 {
            writeln!(f, "Under Baton, {} of them prefill and the others decode.", self.prefill_workers)?;
        }
        if !self.capacities.is_empty() {
            let capacities: Vec<_> = self
                .capacities
                .iter()
                .map(|capacity| format!("{} {:.1}", capacity.policy, capacity.requests_per_second))
                .collect();
            writeln!(
                f,
                "Capacity in requests/s: {}. Load is a share of the highest.",
                capacities.join(", ")
            )?;
        }
        writeln!(f, "\n{}\n", table(COLUMNS, self.runs.iter().map(Run::cells)))?;
        writeln!(
            f,
            "TTFT is the simulated time to the first token, and TPOT a request's mean for each later one."
        )?;
        writeln!(f, "A gap is the time between any two tokens of a request that follow each other.")?;
        write!(f, "One pooled cache of the same size would hit {:.1}%.", 100.0 * self.pooled_hit_rate)?;
        for warning in self.warnings() {
            write!(f, "\nwarning: {warning}")?;
        }
        if let Some(sizing) = &self.sizing {
            write!(f, "\n\n{}.", sizing.answer(&self.runs[0]))?;
            write!(f, "\nIt has no worker to spare for failures or upgrades. Its Helm values are:")?;
            write!(f, "\n\n{}", sizing.helm_values.trim_end())?;
        }
        Ok(())
    }
}
