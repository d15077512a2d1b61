//! The paths that pages travel on, and the time that they take.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use baton_core::{Paging, TierPages};

use crate::positive;

const DEFAULT_HOST_BANDWIDTH: f64 = 50.0;
/// The time from a worker's call to a peer until the first byte. A wait for the peer's step comes on top.
pub(super) const FETCH_LATENCY: Duration = Duration::from_millis(1);
/// In a measured rate, each new copy scales the weight of all earlier copies by this factor.
const RATE_DECAY: f64 = 0.8;
/// A rate is forgotten this long after its last copy.
const RATE_LIFETIME: Duration = Duration::from_secs(60);

/// The tiers below each worker's card, and its network.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Simulated tiers and network")]
pub(super) struct Storage {
    /// Tokens of KV in each worker's host memory. For the default model, 256 GB hold 1953125.
    #[arg(long, default_value_t = 0)]
    pub(super) kv_host_tokens: u32,
    /// Tokens of KV on each worker's disk.
    #[arg(long, default_value_t = 0)]
    pub(super) kv_disk_tokens: u32,
    /// From host memory to the card, in GB/s. Default: 50, or 25 for a card on PCIe 4.
    #[arg(long, value_parser = positive)]
    pub(super) host_bandwidth: Option<f64>,
    /// From the disk, in GB/s.
    #[arg(long, default_value_t = 6.0, value_parser = positive)]
    pub(super) disk_bandwidth: f64,
    /// Into and out of each worker, in GB/s. Only Baton fetches pages from other workers, and with 0 it does not.
    #[arg(long, default_value_t = 10.0, value_parser = zero_or_positive)]
    pub(super) network_bandwidth: f64,
}

fn zero_or_positive(text: &str) -> Result<f64, &'static str> {
    if text.trim().parse() == Ok(0.0) {
        return Ok(0.0);
    }
    positive(text).or(Err("it must be 0, or a number from 0.001 to 1000000"))
}

impl Storage {
    pub(super) fn capacity(&self, paging: &Paging) -> TierPages {
        let pages = |tokens: u32| {
            paging.tier_pages(tokens as usize / paging.page_tokens() * paging.page_tokens()) as u64
        };
        TierPages { host: pages(self.kv_host_tokens), disk: pages(self.kv_disk_tokens) }
    }

    pub(super) fn host_bandwidth(&self) -> f64 {
        self.host_bandwidth.unwrap_or(DEFAULT_HOST_BANDWIDTH)
    }

    /// The tokens that both tiers hold together.
    pub(super) fn tokens(&self) -> u64 {
        u64::from(self.kv_host_tokens) + u64::from(self.kv_disk_tokens)
    }
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kv_host_tokens > 0 {
            write!(f, "{} tokens in host memory at {} GB/s, ", self.kv_host_tokens, self.host_bandwidth())?;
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

    /// Queues a copy that can start at `ready`, and returns when it will end.
    pub(super) fn carry(&mut self, ready: Duration, bytes: f64) -> Duration {
        if bytes == 0.0 {
            return ready;
        }
        self.free_at = self.free_at.max(ready) + Duration::from_secs_f64(bytes / self.bytes_per_second);
        self.free_at
    }
}

/// The speed of a worker's recent copies, including their time in queues, as the worker reports it to routers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CopyRate {
    bytes: f64,
    seconds: f64,
    expires: Duration,
}

impl CopyRate {
    pub(super) fn observe(&mut self, bytes: f64, time: Range<Duration>) {
        if bytes > 0.0 {
            let kept = if time.start < self.expires { RATE_DECAY } else { 0.0 };
            self.bytes = kept * self.bytes + bytes;
            self.seconds = kept * self.seconds + (time.end - time.start).as_secs_f64();
            self.expires = time.end + RATE_LIFETIME;
        }
    }

    /// Returns 0 if no copy is recent enough.
    pub(super) fn bytes_per_second(&self, now: Duration) -> f64 {
        if now < self.expires { self.bytes / self.seconds } else { 0.0 }
    }
}
