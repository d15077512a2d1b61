//! Decides whether a call is tried again, and when.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use crate::{Error, ErrorKind, Options, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// What one call needs to know to decide on its next attempt.
pub(crate) struct RetryState {
    pub(crate) deadline: Option<Instant>,
    patience: Duration,
    routers: u32,
    /// Whether the call may pause and retry. While this is false, a refusal goes straight to the caller.
    may_wait: bool,
    /// The failures since the call last made progress.
    failures: u32,
    /// When the first of those failures happened.
    failing_since: Option<Instant>,
}

impl RetryState {
    pub(crate) fn new(options: &Options, routers: usize) -> Self {
        Self {
            deadline: options.timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            patience: options.patience,
            routers: routers as u32,
            may_wait: options.retry_refusals,
            failures: 0,
            failing_since: None,
        }
    }

    /// A router has taken the request, so giving up would now lose work.
    pub(crate) fn started(&mut self) {
        self.may_wait = true;
    }

    pub(crate) fn progressed(&mut self) {
        self.failures = 0;
        self.failing_since = None;
    }

    /// Runs `work`, and fails if the call's deadline passes first.
    pub(crate) async fn within_deadline<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(deadline) = self.deadline else { return work.await };
        let passed = || Error::new(ErrorKind::DeadlineExceeded, "the deadline passed");
        match timeout_at(deadline, work).await {
            // tonic's own timer for the deadline may fire first, and then looks like a broken connection.
            Ok(Err(error)) if error.kind == ErrorKind::Unreachable && Instant::now() >= deadline => {
                Err(passed())
            }
            result => result.unwrap_or_else(|_| Err(passed())),
        }
    }

    /// Waits until the next attempt is due, or returns `error` if the call should give up.
    pub(crate) async fn pause_after(&mut self, error: Error) -> Result<()> {
        let now = Instant::now();
        self.failures += 1;
        let failing_for = now - *self.failing_since.get_or_insert(now);
        // In one round, every router is tried once.
        let rounds = self.failures / self.routers;
        let pause = match error.kind {
            // Another router may well be up, so the first round has no pauses.
            ErrorKind::Unreachable | ErrorKind::Unavailable if rounds == 0 => Duration::ZERO,
            ErrorKind::Unreachable | ErrorKind::Unavailable | ErrorKind::Quota | ErrorKind::Overloaded
                if self.may_wait =>
            {
                backoff(rounds, error.retry_after)
            }
            _ => return Err(error),
        };
        let misses_deadline =
            self.deadline.is_some_and(|deadline| pause >= deadline.saturating_duration_since(now));
        // Every router gets its first attempt, however long the attempts before it took to fail.
        let time_without_progress = if rounds == 0 { pause } else { failing_for.saturating_add(pause) };
        if misses_deadline || time_without_progress > self.patience {
            return Err(error);
        }
        sleep(pause).await;
        Ok(())
    }
}

/// The pause that the router asked for, or else one that doubles with each round.
fn backoff(rounds: u32, retry_after: Option<Duration>) -> Duration {
    let doublings = rounds.saturating_sub(1).min(16);
    let exponential = FIRST_PAUSE.saturating_mul(1 << doublings).min(LONGEST_PAUSE);
    // The jitter keeps the callers of a router that died from all coming back at once.
    let jitter = exponential.mul_f64(rand::random_range(0.0..0.5));
    retry_after.unwrap_or(exponential).saturating_add(jitter)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(kind: ErrorKind, retry_after: Option<u64>) -> Error {
        Error { retry_after: retry_after.map(Duration::from_secs), ..Error::new(kind, "no") }
    }

    /// The pauses before each further attempt, until the call gives up.
    async fn pauses(mut retries: RetryState, error: Error) -> Vec<f64> {
        let mut pauses = Vec::new();
        let mut last = Instant::now();
        while retries.pause_after(error.clone()).await.is_ok() {
            pauses.push(last.elapsed().as_secs_f64());
            last = Instant::now();
        }
        pauses
    }

    #[tokio::test(start_paused = true)]
    async fn each_router_is_tried_at_once_and_then_ever_more_slowly_until_patience_ends() {
        let pauses =
            pauses(RetryState::new(&Options::default(), 3), error(ErrorKind::Unreachable, None)).await;
        assert_eq!(pauses[..2], [0.0; 2]);
        assert!((0.05..0.08).contains(&pauses[2]) && (2.0..3.1).contains(&pauses[pauses.len() - 1]));
        assert!((56.0..60.1).contains(&pauses.iter().sum::<f64>()), "{pauses:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_is_waited_out_for_as_long_as_it_says_within_the_deadline() {
        let options = Options { timeout: Some(Duration::from_secs(10)), ..Options::default() };
        let pauses = pauses(RetryState::new(&options, 2), error(ErrorKind::Quota, Some(4))).await;
        assert!(pauses.len() == 2 && pauses.iter().all(|pause| (4.0..4.1).contains(pause)), "{pauses:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_call_that_has_started_may_wait_if_refusals_are_not_retried() {
        let retries = || RetryState::new(&Options { retry_refusals: false, ..Options::default() }, 2);
        assert_eq!(pauses(retries(), error(ErrorKind::Overloaded, Some(1))).await, [0.0; 0]);
        assert_eq!(pauses(retries(), error(ErrorKind::Unreachable, None)).await, [0.0]);
        let started = || {
            let mut retries = retries();
            retries.started();
            retries
        };
        assert!(pauses(started(), error(ErrorKind::Overloaded, Some(1))).await.len() > 10);
        assert_eq!(pauses(started(), error(ErrorKind::Internal, None)).await, [0.0; 0]);
    }
}
