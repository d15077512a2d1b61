//! How a worker gets a prefix without computing it: from its device, its lower tiers or a peer.

use baton_core::CopyRates;

use crate::WorkerSpec;
use crate::footprint::Footprint;

/// Used for a rate that has not been measured. It is optimistic, so that the copy is tried and the rate gets
/// measured.
pub(crate) const GUESSED_BYTES_PER_SECOND: f64 = 10e9;

/// The leading tokens of a sequence that a worker need not compute, by where they come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reuse {
    /// On its device already, or about to be.
    pub device: u32,
    /// From its host memory.
    pub host: u32,
    /// From its disk.
    pub disk: u32,
    /// From another worker.
    pub peer: u32,
}

impl Reuse {
    /// The tokens from all four places together.
    pub fn tokens(&self) -> u32 {
        self.device + self.host + self.disk + self.peer
    }
}

/// A [`Reuse`], and the seconds until all of it is on the device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CopyPlan {
    pub(crate) reuse: Reuse,
    pub(crate) seconds: f64,
}

/// A worker that others could fetch one request's pages from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FetchSource {
    pub(crate) worker_number: u16,
    /// The leading tokens of the prompt and the output that it holds.
    pub(crate) tokens: u32,
    /// How many of those tokens it has on its device or in host memory.
    pub(crate) memory_tokens: u32,
    pub(crate) disk_page_seconds: f64,
    /// Whether it goes on generating the request's tokens during the copy, so that no caller waits for the copy.
    pub(crate) is_generating: bool,
}

/// What it takes one worker to copy pages to its device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CopyCost {
    footprint: Footprint,
    page_tokens: u32,
    /// Pages enter and leave a device between its steps, so a copy waits about this long at each end.
    step_seconds: f64,
    host_page_seconds: f64,
    pub(crate) disk_page_seconds: f64,
    peer_page_seconds: f64,
}

impl CopyCost {
    pub(crate) fn new(spec: &WorkerSpec, footprint: Footprint, rates: CopyRates, step_seconds: f64) -> Self {
        let page_seconds =
            |rate: f64| spec.page_bytes as f64 / if rate > 0.0 { rate } else { GUESSED_BYTES_PER_SECOND };
        Self {
            footprint,
            page_tokens: spec.capacity.page_tokens,
            step_seconds,
            host_page_seconds: page_seconds(rates.host),
            disk_page_seconds: page_seconds(rates.disk),
            peer_page_seconds: page_seconds(rates.peer),
        }
    }

    /// The time to fetch this many tokens from a peer's memory, with the snapshot at their end.
    pub(crate) fn fetch_seconds(&self, tokens: u32) -> f64 {
        2.0 * self.step_seconds + (self.kv_pages(tokens) + self.snapshot_pages()) * self.peer_page_seconds
    }

    /// The cheapest way to get a prefix. `held` gives, for each tier, the tokens that the worker has there or in a
    /// faster tier. `computing` gives the cost of computing everything after a prefix of some length.
    ///
    /// A worker always loads what its own tiers hold, so the choice is whether to fetch more. A prefix needs only
    /// the snapshot at its end, which is taken to come from where its last pages do.
    #[inline]
    pub(crate) fn cheapest(
        &self,
        held: [u32; 3],
        source: Option<&FetchSource>,
        computing: impl Fn(u32) -> f64,
    ) -> CopyPlan {
        let [device, in_memory, local] = held;
        let reuse = Reuse { device, host: in_memory - device, disk: local - in_memory, peer: 0 };
        let mut own = CopyPlan { reuse, seconds: 0.0 };
        let mut loading_kv = 0.0;
        if local > device {
            loading_kv = self.step_seconds
                + self.kv_pages(reuse.host) * self.host_page_seconds
                + self.kv_pages(reuse.disk) * self.disk_page_seconds;
            let last_page_seconds =
                if reuse.disk > 0 { self.disk_page_seconds } else { self.host_page_seconds };
            own.seconds = loading_kv + self.snapshot_pages() * last_page_seconds;
        }
        let Some(source) = source.filter(|source| source.tokens > local) else { return own };
        let peer = source.tokens - local;
        // The peer reads its disk while it sends, so only the slower of the two counts.
        let slower_by = (source.disk_page_seconds - self.peer_page_seconds).max(0.0);
        let from_its_disk = match source.tokens - source.memory_tokens.max(local) {
            0 => 0.0,
            tokens => (self.kv_pages(tokens) + self.snapshot_pages()) * slower_by,
        };
        let fetching = self.fetch_seconds(peer) + from_its_disk;
        let loading_snapshot = own.seconds - loading_kv;
        if source.is_generating || fetching + computing(source.tokens) < loading_snapshot + computing(local) {
            CopyPlan { reuse: Reuse { peer, ..reuse }, seconds: loading_kv + fetching }
        } else {
            own
        }
    }

    fn kv_pages(&self, tokens: u32) -> f64 {
        self.footprint.kv_pages(tokens.div_ceil(self.page_tokens), 1).into()
    }

    fn snapshot_pages(&self) -> f64 {
        self.footprint.state_pages.into()
    }
}
