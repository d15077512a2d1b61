//! How fast bytes have lately come from one source.

use std::time::{Duration, Instant};

/// Each new copy multiplies the weight of all earlier copies by this.
const DECAY: f64 = 0.8;
/// Routers send no fetch to a worker whose rate is bad, so an old rate is forgotten and measured again.
const LIFETIME: Duration = Duration::from_secs(60);
/// A copy leaves the device to other work, so it may take this much longer than computing would.
const SLACK: Duration = Duration::from_secs(1);

/// A decaying sum of bytes over a decaying sum of seconds. A large copy thus counts for more than a small one, whose
/// time is mostly latency.
#[derive(Default)]
pub(crate) struct Rate {
    bytes: f64,
    seconds: f64,
    measured: Option<Instant>,
}

impl Rate {
    pub(crate) fn observe(&mut self, bytes: u64, began: Instant, now: Instant) {
        let kept = if self.is_fresh(now) { DECAY } else { 0.0 };
        self.bytes = kept * self.bytes + bytes as f64;
        self.seconds = kept * self.seconds + (now - began).as_secs_f64();
        self.measured = Some(now);
    }

    /// 0 if there is no recent measurement.
    pub(crate) fn bytes_per_second(&self, now: Instant) -> f64 {
        if self.is_fresh(now) && self.seconds > 0.0 { self.bytes / self.seconds } else { 0.0 }
    }

    /// Whether copying `bytes` is worth the wait, given the time that `computing` them would take. An unknown rate is
    /// worth a try.
    pub(super) fn is_worth_copying(&self, bytes: usize, computing: Duration, now: Instant) -> bool {
        let rate = self.bytes_per_second(now);
        rate == 0.0 || bytes as f64 / rate <= (computing + SLACK).as_secs_f64()
    }

    fn is_fresh(&self, now: Instant) -> bool {
        self.measured.is_some_and(|measured| now - measured < LIFETIME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_source_is_passed_over_for_large_copies_until_it_is_due_another_try() {
        let mut rate = Rate::default();
        let start = Instant::now();
        let second = Duration::from_secs(1);
        rate.observe(1000, start, start + second);
        let now = start + second;
        assert!(rate.is_worth_copying(500, Duration::ZERO, now));
        assert!(rate.is_worth_copying(5000, 5 * second, now));
        assert!(!rate.is_worth_copying(5000, second, now));
        assert!(rate.is_worth_copying(5000, second, now + LIFETIME));
    }

    #[test]
    fn a_rate_follows_the_large_copies_and_is_forgotten_in_time() {
        let mut rate = Rate::default();
        let start = Instant::now();
        let second = Duration::from_secs(1);
        assert_eq!(rate.bytes_per_second(start), 0.0);
        rate.observe(1000, start, start + second);
        rate.observe(1, start + second, start + second + second / 100);
        assert!((980.0..1000.0).contains(&rate.bytes_per_second(start + 2 * second)));
        assert_eq!(rate.bytes_per_second(start + 2 * LIFETIME), 0.0);
        rate.observe(50, start + 2 * LIFETIME, start + 2 * LIFETIME + second);
        assert_eq!(rate.bytes_per_second(start + 2 * LIFETIME + second), 50.0);
    }
}
