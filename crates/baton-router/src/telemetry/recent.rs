//! Percentiles of the latencies of the last minute, which `ListWorkers` reports.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use baton_proto::v1::Latency;
use hdrhistogram::Histogram;
use tokio::time::Instant;

use super::lock;
use crate::time::wire_duration;

const WINDOW: Duration = Duration::from_secs(60);
/// Samples leave the window in groups of this length.
const INTERVAL: Duration = Duration::from_secs(5);
/// Longer samples count as this long.
const LONGEST: Duration = Duration::from_secs(3600);
const SIGNIFICANT_DIGITS: u8 = 2;

/// The latencies of one model.
#[derive(Default)]
pub(super) struct RecentLatencies {
    pub(super) first_token: LatencyWindow,
    pub(super) per_token: LatencyWindow,
    pub(super) queue: LatencyWindow,
}

/// The samples of one latency from the last [`WINDOW`].
#[derive(Default)]
pub(super) struct LatencyWindow {
    /// Oldest first.
    intervals: Mutex<VecDeque<Interval>>,
}

struct Interval {
    start: Instant,
    microseconds: Histogram<u32>,
}

fn empty_histogram() -> Histogram<u32> {
    Histogram::new_with_max(LONGEST.as_micros() as u64, SIGNIFICANT_DIGITS).expect("the bounds are valid")
}

impl LatencyWindow {
    pub(super) fn record(&self, now: Instant, latency: Duration) {
        let mut intervals = lock(&self.intervals);
        if intervals.back().is_none_or(|newest| now - newest.start >= INTERVAL) {
            intervals.retain(|interval| now - interval.start < WINDOW);
            intervals.push_back(Interval { start: now, microseconds: empty_histogram() });
        }
        if let Some(newest) = intervals.back_mut() {
            newest.microseconds.saturating_record(latency.min(LONGEST).as_micros() as u64);
        }
    }

    /// Returns `None` if the window has no sample.
    pub(super) fn percentiles(&self, now: Instant) -> Option<Latency> {
        let intervals = lock(&self.intervals);
        let mut all = empty_histogram();
        for interval in intervals.iter().filter(|interval| now - interval.start < WINDOW) {
            all.add(&interval.microseconds).expect("all histograms have the same bounds");
        }
        let at = |quantile| wire_duration(Duration::from_micros(all.value_at_quantile(quantile)));
        (!all.is_empty()).then(|| Latency { samples: all.len(), p50: at(0.5), p90: at(0.9), p99: at(0.99) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_cover_only_the_last_minute() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let window = LatencyWindow::default();
        window.record(start, Duration::MAX);
        for millis in 1..=100 {
            window.record(after(30), Duration::from_millis(millis));
        }
        assert_eq!(window.percentiles(after(59)).unwrap().samples, 101);

        let latency = window.percentiles(after(60)).unwrap();
        assert_eq!(latency.samples, 100);
        for (found, expected) in [(latency.p50, 0.050), (latency.p90, 0.090), (latency.p99, 0.099)] {
            let found = Duration::try_from(found.unwrap()).unwrap().as_secs_f64();
            assert!((found / expected - 1.0).abs() < 0.01, "{found} for {expected}");
        }
        assert_eq!(window.percentiles(after(90)), None);
    }
}
