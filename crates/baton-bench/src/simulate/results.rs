//! The figures of a simulation, and their table.

use std::fmt;

use serde::Serialize;

use super::Policy;
use super::fleet::Replay;
use crate::table;

#[derive(Debug, Serialize)]
pub(super) struct Results {
    /// Always true, so that a saved file cannot pass for a measurement.
    pub(super) simulated: bool,
    pub(super) device: String,
    /// Each worker's lower tiers and network.
    pub(super) storage: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) adapters: Option<String>,
    pub(super) workers: u16,
    pub(super) prefill_workers: u16,
    pub(super) requests: usize,
    /// The share of prompt tokens that one cache as large as all the workers' tiers together would serve.
    pub(super) pooled_hit_rate: f64,
    /// Empty when the trace is replayed at given speeds.
    pub(super) capacities: Vec<PolicyCapacity>,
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
    /// In percent of the highest capacity.
    pub(super) load: Option<f64>,
    pub(super) speed_up: f64,
    pub(super) requests_per_second: f64,
}

#[derive(Debug, Serialize)]
pub(super) struct Run {
    #[serde(flatten)]
    pub(super) point: Point,
    pub(super) policy: Policy,
    pub(super) first_token_seconds: Spread,
    /// Over the requests with two tokens or more, each taken as its own mean.
    pub(super) seconds_per_output_token: Spread,
    /// Over every token but the first of each request.
    pub(super) seconds_between_tokens: Spread,
    pub(super) hit_rate: f64,
    /// The share of requests that moved to another worker.
    pub(super) handed_off: f64,
    /// The copies of an adapter into a slot, for each request.
    pub(super) adapter_loads: f64,
}

#[derive(Debug, Serialize)]
pub(super) struct Spread {
    pub(super) mean: f64,
    pub(super) p50: f64,
    pub(super) p99: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let percentile =
            |percent: usize| values.get((values.len() * percent).div_ceil(100).saturating_sub(1));
        Self {
            mean: values.iter().sum::<f64>() / values.len().max(1) as f64,
            p50: percentile(50).copied().unwrap_or(0.0),
            p99: percentile(99).copied().unwrap_or(0.0),
        }
    }
}

impl Run {
    pub(super) fn new(point: Point, policy: Policy, replay: &Replay, prompt_tokens: u64) -> Self {
        let Replay { outcomes, gaps, adapter_loads } = replay;
        let [p50, p99] = [0.5, 0.99].map(|share| gaps.value_at_quantile(share) as f64 / 1e6);
        let first_token = outcomes.iter().map(|it| (it.first_token - it.arrived).as_secs_f64());
        let streams = outcomes.iter().filter(|it| it.tokens > 1);
        let per_token =
            streams.map(|it| (it.ended - it.first_token).as_secs_f64() / f64::from(it.tokens - 1));
        Self {
            point,
            policy,
            first_token_seconds: Spread::of(first_token),
            seconds_per_output_token: Spread::of(per_token),
            seconds_between_tokens: Spread { mean: gaps.mean() / 1e6, p50, p99 },
            handed_off: outcomes.iter().filter(|it| it.workers > 1).count() as f64 / outcomes.len() as f64,
            adapter_loads: *adapter_loads as f64 / outcomes.len() as f64,
            hit_rate: outcomes.iter().map(|it| f64::from(it.cached_tokens)).sum::<f64>()
                / prompt_tokens as f64,
        }
    }

    fn row(&self) -> [String; 10] {
        let Self { point, first_token_seconds: first, seconds_per_output_token: later, .. } = self;
        [
            point.load.map_or_else(|| format!("{}x", point.speed_up), |load| format!("{load}%")),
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

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Simulated: {} requests on {} workers, each {}.",
            self.requests, self.workers, self.device
        )?;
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
                .map(|it| format!("{} {:.1}", it.policy, it.requests_per_second))
                .collect();
            writeln!(
                f,
                "Capacity in requests/s: {}. Load is a share of the highest.",
                capacities.join(", ")
            )?;
        }
        let header = [
            "load",
            "requests/s",
            "policy",
            "TTFT mean",
            "p50",
            "p99",
            "TPOT mean",
            "p99",
            "gap p99",
            "hit rate",
        ];
        let table = table(header, self.runs.iter().map(Run::row));
        writeln!(f, "\n{table}\n")?;
        writeln!(
            f,
            "TTFT is the simulated time to the first token, and TPOT a request's mean for each later one."
        )?;
        writeln!(f, "A gap is the time between any two tokens of a request that follow each other.")?;
        write!(f, "One pooled cache of the same size would hit {:.1}%.", 100.0 * self.pooled_hit_rate)
    }
}
