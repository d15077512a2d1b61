//! The figures of a benchmark, as they are saved and printed.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{figure, positive, table};

pub(super) const COLUMNS: [&str; 10] =
    ["pace", "done", "out tok/s", "in tok/s", "goodput", "cached", "TTFT p50", "p99", "gap p50", "p99"];

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Results {
    pub(super) label: String,
    pub(super) model: String,
    pub(super) goal: Goal,
    pub(super) runs: Vec<Run>,
}

/// What a request must meet to count towards goodput.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, clap::Args)]
pub(super) struct Goal {
    /// Goodput counts the requests whose first token comes within this many milliseconds.
    #[arg(long = "goal-first-token", value_name = "MS", default_value_t = 2000.0, value_parser = positive)]
    pub(super) first_token_ms: f64,
    /// Their later tokens must also take at most this many milliseconds each, on average.
    #[arg(long = "goal-per-token", value_name = "MS", default_value_t = 100.0, value_parser = positive)]
    pub(super) per_token_ms: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) workload: String,
    pub(super) pace: String,
    pub(super) seconds: f64,
    /// Whether --max-seconds ended the run.
    pub(super) cut_off: bool,
    pub(super) completed: u64,
    /// The completed requests that had fewer tokens than they asked for.
    pub(super) short: u64,
    pub(super) failed: u64,
    /// The requests that were still open when the run was cut off. Their tokens count towards throughput.
    pub(super) unfinished: u64,
    pub(super) first_error: Option<String>,
    /// The prompt tokens of the requests that got a first token.
    pub(super) prompt_tokens: u64,
    pub(super) output_tokens: u64,
    pub(super) prompt_tokens_per_second: f64,
    pub(super) output_tokens_per_second: f64,
    pub(super) requests_per_second: f64,
    /// Requests a second that met the [`Goal`].
    pub(super) goodput: f64,
    /// The share of prompt tokens that came from a cache, if the server tells.
    pub(super) cache_hit_rate: Option<f64>,
    pub(super) first_token_ms: Option<Percentiles>,
    pub(super) between_tokens_ms: Option<Percentiles>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Percentiles {
    pub(super) p50: f64,
    pub(super) p99: f64,
}

impl Results {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let text = baton_core::read_text(path).with_context(|| format!("cannot read {}", path.display()))?;
        serde_json::from_str(&text)
            .with_context(|| format!("{} was not written by `baton bench --json`", path.display()))
    }
}

impl Run {
    /// The run's row of the table, with a cell for each of [`COLUMNS`].
    pub(super) fn cells(&self) -> Vec<String> {
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        let mut cells = vec![
            self.pace.clone(),
            format!("{}/{}", self.completed, self.completed + self.failed + self.unfinished),
            figure(self.output_tokens_per_second),
            figure(self.prompt_tokens_per_second),
            figure(self.goodput),
            or_dash(self.cache_hit_rate.map(|rate| format!("{:.0}%", 100.0 * rate))),
        ];
        for times in [self.first_token_ms, self.between_tokens_ms] {
            cells.extend(
                [times.map(|times| figure(times.p50)), times.map(|times| figure(times.p99))].map(or_dash),
            );
        }
        cells
    }

    /// What a reader must know before trusting the run's figures.
    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        let Self { workload, pace, seconds, unfinished, short, failed, .. } = self;
        let warnings = [
            self.first_error.as_ref().map(|error| format!("{failed} failed, the first with: {error}")),
            self.cut_off.then(|| {
                format!("cut off after {seconds:.1} s with {unfinished} unfinished, so latency may read low")
            }),
            (*short > 0).then(|| {
                format!("{short} ended early; the server may not know ignore_eos, or its context is full")
            }),
        ];
        warnings.into_iter().flatten().map(move |warning| format!("{workload}, {pace}: {warning}"))
    }
}

impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "a first token within {} ms and {} ms for each later one",
            self.first_token_ms, self.per_token_ms
        )
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.runs.iter().map(|run| [vec![run.workload.clone()], run.cells()].concat());
        writeln!(f, "{}\n\n{}\n", self.label, table(["workload"].into_iter().chain(COLUMNS), rows))?;
        writeln!(f, "TTFT is the time to the first token and gap that between tokens, in ms.")?;
        write!(f, "Goodput is requests a second with {}.", self.goal)?;
        for warning in self.runs.iter().flat_map(Run::warnings) {
            write!(f, "\nwarning: {warning}")?;
        }
        Ok(())
    }
}
