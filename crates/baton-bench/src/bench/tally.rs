//! Turns the times at which tokens arrive into a run's figures.

use std::time::Duration;

use anyhow::Result;
use hdrhistogram::Histogram;
use tokio::time::Instant;

use super::plan::Plan;
use super::results::{Goal, Percentiles, Run};
use super::target::Usage;

/// One request in flight.
pub(super) struct Stream {
    /// When the plan wanted the request to be sent.
    due: Instant,
    prompt_tokens: u64,
    /// `None` until the first token has come.
    times: Option<TokenTimes>,
    tokens: u64,
}

#[derive(Clone, Copy)]
struct TokenTimes {
    first: Instant,
    latest: Instant,
}

impl Stream {
    pub(super) fn new(due: Instant, prompt_tokens: u64) -> Self {
        Self { due, prompt_tokens, times: None, tokens: 0 }
    }
}

/// The running totals of one run.
pub(super) struct Tally {
    goal: Goal,
    first_token_micros: Histogram<u64>,
    gap_micros: Histogram<u64>,
    /// The counts so far; `summarise` fills in the rest.
    run: Run,
    sent: u64,
    /// The completed requests that met the goal.
    good: u64,
    /// The prompt tokens of the requests for which the server reported its cache hits.
    reported_tokens: u64,
    /// How many of `reported_tokens` were cache hits.
    cached_tokens: u64,
}

impl Tally {
    pub(super) fn new(goal: Goal) -> Result<Self> {
        Ok(Self {
            goal,
            first_token_micros: Histogram::new(3)?,
            gap_micros: Histogram::new(3)?,
            run: Run::default(),
            sent: 0,
            good: 0,
            reported_tokens: 0,
            cached_tokens: 0,
        })
    }

    pub(super) fn sent(&mut self) {
        self.sent += 1;
    }

    /// Records one event of a stream. Tokens that come together count as one gap, which is what a reader sees.
    pub(super) fn tokens(&mut self, stream: &mut Stream, now: Instant, tokens: u64) {
        match stream.times {
            None => {
                self.first_token_micros += (now - stream.due).as_micros() as u64;
                self.run.prompt_tokens += stream.prompt_tokens;
            }
            Some(times) => self.gap_micros += (now - times.latest).as_micros() as u64,
        }
        let first = stream.times.map_or(now, |times| times.first);
        stream.times = Some(TokenTimes { first, latest: now });
        stream.tokens += tokens;
        self.run.output_tokens += tokens;
    }

    pub(super) fn end(&mut self, stream: &Stream, wanted_tokens: u32, outcome: Result<Usage>) {
        let (usage, TokenTimes { first, latest }) = match (outcome, stream.times) {
            (Ok(usage), Some(times)) => (usage, times),
            (outcome, _) => {
                let message =
                    outcome.map_or_else(|error| format!("{error:#}"), |_| "the answer held no token".into());
                self.run.failed += 1;
                self.run.first_error.get_or_insert(message);
                return;
            }
        };
        // An event of an OpenAI stream may hold any number of tokens, so the server's count wins.
        let tokens = usage.output_tokens.unwrap_or(stream.tokens);
        self.run.output_tokens = (self.run.output_tokens - stream.tokens).saturating_add(tokens);
        self.run.completed += 1;
        self.run.short += u64::from(tokens < u64::from(wanted_tokens));
        if let Some(cached) = usage.cached_tokens {
            self.reported_tokens += stream.prompt_tokens;
            self.cached_tokens += cached.min(stream.prompt_tokens);
        }
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        let per_token = milliseconds(latest - first) / tokens.saturating_sub(1).max(1) as f64;
        self.good += u64::from(
            milliseconds(first - stream.due) <= self.goal.first_token_ms
                && per_token <= self.goal.per_token_ms,
        );
    }

    pub(super) fn summarise(&self, plan: &Plan, elapsed: Duration, cut_off: bool) -> Run {
        let seconds = elapsed.as_secs_f64();
        let percentiles = |times: &Histogram<u64>| {
            let at = |quantile| times.value_at_quantile(quantile) as f64 / 1e3;
            (!times.is_empty()).then(|| Percentiles { p50: at(0.5), p99: at(0.99) })
        };
        Run {
            workload: plan.workload.clone(),
            pace: plan.pace.clone(),
            seconds,
            cut_off,
            unfinished: self.sent - self.run.completed - self.run.failed,
            output_tokens_per_second: self.run.output_tokens as f64 / seconds,
            prompt_tokens_per_second: self.run.prompt_tokens as f64 / seconds,
            requests_per_second: self.run.completed as f64 / seconds,
            goodput: self.good as f64 / seconds,
            cache_hit_rate: (self.reported_tokens > 0)
                .then(|| self.cached_tokens as f64 / self.reported_tokens as f64),
            first_token_ms: percentiles(&self.first_token_micros),
            between_tokens_ms: percentiles(&self.gap_micros),
            ..self.run.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_follow_from_the_times_of_tokens() {
        let began = Instant::now();
        let mut tally = Tally::new(Goal { first_token_ms: 100.0, per_token_ms: 15.0 }).unwrap();
        let usage = |output_tokens, cached_tokens| Some(Ok(Usage { output_tokens, cached_tokens }));
        let streams: [(&[u64], _); 5] = [
            (&[50, 60, 70], usage(Some(3), Some(30))),
            // Too late a start, and an event that held two tokens.
            (&[200, 210], usage(Some(3), Some(0))),
            // Too slow a pace, and a token short.
            (&[50, 90], usage(None, None)),
            (&[], Some(Err(anyhow::anyhow!("refused")))),
            (&[50], None),
        ];
        for (times, outcome) in streams {
            let mut stream = Stream::new(began, 100);
            tally.sent();
            for &time in times {
                tally.tokens(&mut stream, began + Duration::from_millis(time), 1);
            }
            if let Some(outcome) = outcome {
                tally.end(&stream, 3, outcome);
            }
        }
        let plan = Plan { workload: String::new(), pace: String::new(), callers: 1, sessions: Vec::new() };
        let run = tally.summarise(&plan, Duration::from_secs(2), true);
        assert_eq!((run.completed, run.short, run.failed, run.unfinished), (3, 1, 1, 1));
        assert_eq!(
            (run.output_tokens_per_second, run.prompt_tokens_per_second, run.goodput),
            (4.5, 200.0, 0.5)
        );
        assert_eq!((run.cache_hit_rate, run.first_error.as_deref()), (Some(0.15), Some("refused")));
        let rounded = |times: Option<Percentiles>| times.map(|times| (times.p50.round(), times.p99.round()));
        assert_eq!(
            [run.first_token_ms, run.between_tokens_ms].map(rounded),
            [Some((50.0, 200.0)), Some((10.0, 40.0))]
        );
    }
}
