//! The paths that pages travel on, and the time that they take.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use baton_core::{Paging, TierPages};

/// From a worker's call to a peer until the first byte, apart from waiting for the peer's step.
pub(super) const FETCH_LATENCY: Duration = Duration::from_millis(1);
/// What a copy still counts for in a measured rate after each later one.
const RATE_DECAY: f64 = 0.8;
/// A rate is forgotten this long after its last copy.
const RATE_LIFETIME: Duration = Duration::from_secs(60);

/// The tiers below each worker's card, and its network.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Simulated tiers and network")]
pub(super) struct Storage {
    /// Tokens of KV in each worker's host memory. In bf16, 256 GB hold 1953125.
    #[arg(long, default_value_t = 0)]
    kv_host_tokens: u32,
    /// Tokens of KV on each worker's disk.
    #[arg(long, default_value_t = 0)]
    kv_disk_tokens: u32,
    /// From host memory to the card, in GB/s.
    #[arg(long, default_value_t = 50.0, value_parser = super::positive)]
    pub(super) host_bandwidth: f64,
    /// From the disk, in GB/s.
    #[arg(long, default_value_t = 6.0, value_parser = super::positive)]
    pub(super) disk_bandwidth: f64,
    /// Into and out of each worker, in GB/s. Only Baton fetches pages from other workers, and with 0 it does not.
    #[arg(long, default_value_t = 10.0, value_parser = zero_or_positive)]
    pub(super) network_bandwidth: f64,
}

fn zero_or_positive(text: &str) -> Result<f64, &'static str> {
    if text.trim().parse() == Ok(0.0) {
        return Ok(0.0);
    }
    super::positive(text).or(Err("it must be 0, or a number from 0.001 to 1000000"))
}

impl Storage {
    pub(super) fn capacity(&self, paging: &Paging) -> TierPages {
        let pages = |tokens: u32| (tokens as usize / paging.page_tokens() * paging.groups().len()) as u64;
        TierPages { host: pages(self.kv_host_tokens), disk: pages(self.kv_disk_tokens) }
    }

    pub(super) fn tokens(&self) -> u64 {
        u64::from(self.kv_host_tokens) + u64::from(self.kv_disk_tokens)
    }
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kv_host_tokens > 0 {
            write!(f, "{} tokens in host memory at {} GB/s, ", self.kv_host_tokens, self.host_bandwidth)?;
        }
        if self.kv_disk_tokens > 0 {
            write!(f, "{} tokens on disk at {} GB/s, ", self.kv_disk_tokens, self.disk_bandwidth)?;
        }
        write!(f, "{} GB/s to other workers", self.network_bandwidth)
    }
}

/// Carries one copy at a time, in the order that they were asked for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Channel {
    bytes_per_second: f64,
    free_at: Duration,
}

impl Channel {
    pub(super) fn new(gigabytes_per_second: f64) -> Self {
        Self { bytes_per_second: gigabytes_per_second * 1e9, free_at: Duration::ZERO }
    }

    /// When a copy that is ready at `ready` has passed through.
    pub(super) fn carry(&mut self, ready: Duration, bytes: f64) -> Duration {
        if bytes == 0.0 {
            return ready;
        }
        self.free_at = self.free_at.max(ready) + Duration::from_secs_f64(bytes / self.bytes_per_second);
        self.free_at
    }
}

/// A rate as a worker measures it, over its recent copies and with their waits.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct MeasuredRate {
    bytes: f64,
    seconds: f64,
    expires: Duration,
}

impl MeasuredRate {
    pub(super) fn observe(&mut self, bytes: f64, time: Range<Duration>) {
        if bytes > 0.0 {
            let kept = if time.start < self.expires { RATE_DECAY } else { 0.0 };
            self.bytes = kept * self.bytes + bytes;
            self.seconds = kept * self.seconds + (time.end - time.start).as_secs_f64();
            self.expires = time.end + RATE_LIFETIME;
        }
    }

    /// 0 if it is not known.
    pub(super) fn bytes_per_second(&self, now: Duration) -> f64 {
        if now < self.expires { self.bytes / self.seconds } else { 0.0 }
    }
}
