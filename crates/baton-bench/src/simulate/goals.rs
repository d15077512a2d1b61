//! The latencies that a fleet is sized for.

use std::fmt;

use serde::Serialize;

use super::fleet::Outcome;
use crate::positive;

#[derive(Clone, Copy, Debug, Serialize, clap::Args)]
#[command(next_help_heading = "Goals, to find the smallest fleet")]
pub(super) struct Goals {
    /// The longest time to the first token, in milliseconds.
    #[arg(long = "goal-first-token", value_name = "MS", value_parser = positive)]
    pub(super) first_token_ms: Option<f64>,
    /// The longest mean time for each later token of a request, in milliseconds.
    #[arg(long = "goal-per-token", value_name = "MS", value_parser = positive)]
    pub(super) per_token_ms: Option<f64>,
    /// The percentage of requests that must meet each goal.
    #[arg(long = "goal-percentile", default_value = "99", requires = "goal")]
    pub(super) percentile: Percentile,
}

#[derive(Clone, Copy, Debug, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Percentile {
    #[value(name = "50")]
    P50 = 50,
    #[value(name = "90")]
    P90 = 90,
    #[value(name = "95")]
    P95 = 95,
    #[value(name = "99")]
    P99 = 99,
}

impl Percentile {
    /// How many of `count` values lie at or below this percentile.
    pub(super) fn rank(self, count: usize) -> usize {
        (count * self as usize).div_ceil(100)
    }
}

impl fmt::Display for Percentile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "p{}", *self as usize)
    }
}

impl Goals {
    pub(super) fn are_set(self) -> bool {
        self.first_token_ms.is_some() || self.per_token_ms.is_some()
    }

    /// Returns a function to call with each request as it ends, which says whether the goals can still be met.
    /// `output_tokens` has the length of every request's output.
    pub(super) fn tracker(self, output_tokens: &[u32]) -> impl FnMut(&Outcome) -> bool + use<> {
        let allowed_misses = |requests: usize| requests - self.percentile.rank(requests);
        let most_late = allowed_misses(output_tokens.len());
        let most_slow = allowed_misses(output_tokens.iter().filter(|&&tokens| tokens > 1).count());
        let misses = |seconds: f64, goal_ms: Option<f64>| goal_ms.is_some_and(|goal| 1e3 * seconds > goal);
        let mut late = 0;
        let mut slow = 0;
        move |outcome| {
            late += usize::from(misses(outcome.first_token_seconds(), self.first_token_ms));
            slow +=
                usize::from(outcome.per_token_seconds().is_some_and(|time| misses(time, self.per_token_ms)));
            late <= most_late && slow <= most_slow
        }
    }
}

impl fmt::Display for Goals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first_token = self.first_token_ms.map(|ms| format!("a first token within {ms} ms"));
        let per_token = self.per_token_ms.map(|ms| format!("{ms} ms for each later token"));
        let goals: Vec<_> = first_token.into_iter().chain(per_token).collect();
        write!(f, "{} at {}", goals.join(" and "), self.percentile)
    }
}
