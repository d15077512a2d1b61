//! Decides whether a call is tried again, and when.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use crate::{Error, ErrorKind, Options, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The tries of one call.
pub(crate) struct Tries {
    pub(crate) deadline: Option<Instant>,
    patience: Duration,
    routers: u32,
    /// False while a refusal is to go straight to the caller.
    waits: bool,
    /// The failures since the call last made progress, and when the first of them was.
    failures: u32,
    failing_since: Option<Instant>,
}

impl Tries {
    pub(crate) fn new(options: &Options, routers: usize) -> Self {
        Self {
            deadline: options.timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            patience: options.patience,
            routers: routers as u32,
            waits: options.retry_refusals,
            failures: 0,
            failing_since: None,
        }
    }

    /// A router has taken the request, so giving up would now lose work.
    pub(crate) fn started(&mut self) {
        self.waits = true;
    }

    pub(crate) fn progressed(&mut self) {
        (self.failures, self.failing_since) = (0, None);
    }

    /// Runs a part of a try until the deadline.
    pub(crate) async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(deadline) = self.deadline else { return work.await };
        let passed = || Error::new(ErrorKind::DeadlineExceeded, "the deadline passed");
        match timeout_at(deadline, work).await {
            // tonic has a timer of its own, which it reports as a cancellation.
            Ok(Err(error)) if error.kind == ErrorKind::Unreachable && Instant::now() >= deadline => {
                Err(passed())
            }
            result => result.unwrap_or_else(|_| Err(passed())),
        }
    }

    /// Waits until the next try is due, or gives the error back if none is worth making.
    pub(crate) async fn pause_after(&mut self, error: Error) -> Result<()> {
        let now = Instant::now();
        self.failures += 1;
        let (failing_since, rounds) = (*self.failing_since.get_or_insert(now), self.failures / self.routers);
        let pause = match error.kind {
            // Another router may well be there, so each gets a try at once.
            ErrorKind::Unreachable | ErrorKind::Unavailable if rounds == 0 => Duration::ZERO,
            ErrorKind::Unreachable | ErrorKind::Unavailable | ErrorKind::Quota | ErrorKind::Overloaded
                if self.waits =>
            {
                let backoff =
                    FIRST_PAUSE.saturating_mul(1 << rounds.saturating_sub(1).min(16)).min(LONGEST_PAUSE);
                // The jitter keeps the callers of a router that died from all coming back at once.
                error
                    .retry_after
                    .unwrap_or(backoff)
                    .saturating_add(backoff.mul_f64(rand::random_range(0.0..0.5)))
            }
            _ => return Err(error),
        };
        let is_too_late =
            self.deadline.is_some_and(|deadline| pause >= deadline.saturating_duration_since(now));
        if is_too_late
            || rounds > 0 && (now - failing_since).saturating_add(pause) > self.patience
            || pause > self.patience
        {
            return Err(error);
        }
        sleep(pause).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(kind: ErrorKind, retry_after: Option<u64>) -> Error {
        Error { retry_after: retry_after.map(Duration::from_secs), ..Error::new(kind, "no") }
    }

    /// The pauses before each further try, until the call gives up.
    async fn pauses(mut tries: Tries, error: Error) -> Vec<f64> {
        let (mut pauses, mut last) = (Vec::new(), Instant::now());
        while tries.pause_after(error.clone()).await.is_ok() {
            pauses.push((Instant::now() - std::mem::replace(&mut last, Instant::now())).as_secs_f64());
        }
        pauses
    }

    #[tokio::test(start_paused = true)]
    async fn each_router_is_tried_at_once_and_then_ever_more_slowly_until_patience_ends() {
        let pauses = pauses(Tries::new(&Options::default(), 3), error(ErrorKind::Unreachable, None)).await;
        assert_eq!(pauses[..2], [0.0; 2]);
        assert!((0.05..0.08).contains(&pauses[2]) && (2.0..3.1).contains(&pauses[pauses.len() - 1]));
        assert!((56.0..60.1).contains(&pauses.iter().sum::<f64>()), "{pauses:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_is_waited_out_for_as_long_as_it_says_within_the_deadline() {
        let options = Options { timeout: Some(Duration::from_secs(10)), ..Options::default() };
        let pauses = pauses(Tries::new(&options, 2), error(ErrorKind::Quota, Some(4))).await;
        assert!(pauses.len() == 2 && pauses.iter().all(|pause| (4.0..4.1).contains(pause)), "{pauses:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_call_that_has_started_waits_if_refusals_are_not_retried() {
        let tries = || Tries::new(&Options { retry_refusals: false, ..Options::default() }, 2);
        assert_eq!(pauses(tries(), error(ErrorKind::Overloaded, Some(1))).await, [0.0; 0]);
        assert_eq!(pauses(tries(), error(ErrorKind::Unreachable, None)).await, [0.0]);
        let started = || {
            let mut tries = tries();
            tries.started();
            tries
        };
        assert!(pauses(started(), error(ErrorKind::Overloaded, Some(1))).await.len() > 10);
        assert_eq!(pauses(started(), error(ErrorKind::Internal, None)).await, [0.0; 0]);
    }
}
