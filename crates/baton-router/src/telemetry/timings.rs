//! Where the time of a request went. Its log line and its HTTP reply give the same figures.

use std::time::Duration;

use serde_json::{Value, json};

/// The figures of one or more jobs.
#[derive(Clone, Copy, Default)]
pub(super) struct Timings {
    /// The longest time that a job waited for its first worker. Unset if no job was admitted.
    pub(super) queue: Option<Duration>,
    /// From the call's arrival to the first generated token.
    pub(super) first_token: Option<Duration>,
    /// Prompt tokens that came from the prefix cache.
    pub(super) cached_tokens: u32,
    /// Moves of a job to another worker.
    pub(super) handoffs: u32,
}

/// The figures of a whole call up to one moment, as a reply gives them.
pub(crate) struct CallTimings {
    pub(super) jobs: Timings,
    pub(super) total: Duration,
}

impl CallTimings {
    /// The `timings` object of an HTTP reply.
    pub(crate) fn json(&self) -> Value {
        let Timings { queue, first_token, cached_tokens, handoffs } = self.jobs;
        json!({
            "queue": queue.map(seconds),
            "first_token": first_token.map(seconds),
            "total": seconds(self.total),
            "cached_tokens": cached_tokens,
            "handoffs": handoffs,
        })
    }

    /// The value of the `Server-Timing` header, whose durations are in milliseconds.
    pub(crate) fn server_timing(&self) -> String {
        let Timings { queue, first_token, cached_tokens, handoffs } = self.jobs;
        let durations = [("queue", queue), ("first_token", first_token), ("total", Some(self.total))];
        let entry = |(name, duration): (&str, Option<Duration>)| {
            Some(format!("{name};dur={:.1}", 1000.0 * seconds(duration?)))
        };
        let mut entries: Vec<_> = durations.into_iter().filter_map(entry).collect();
        if queue.is_some() {
            entries.push(format!("cached_tokens;desc={cached_tokens}, handoffs;desc={handoffs}"));
        }
        entries.join(", ")
    }
}

/// A duration in seconds, cut to a tenth of a millisecond so that it prints briefly.
pub(super) fn seconds(duration: Duration) -> f64 {
    (duration.as_micros() / 100) as f64 / 10_000.0
}
