//! What `/metrics` shows of the lower tiers and of other workers.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::{ByLabel, add};

/// The pages and bytes that moved to and from one tier, or all peers together.
#[derive(Clone, Default)]
pub(crate) struct Traffic {
    pub(crate) hits: Counter,
    pub(crate) misses: Counter,
    pub(crate) read_bytes: Counter,
    pub(crate) written_bytes: Counter,
}

/// Clones share their values.
#[derive(Clone, Default)]
pub(crate) struct TierMetrics {
    pub(crate) host: Traffic,
    pub(crate) disk: Traffic,
    pub(crate) peer: Traffic,
    pub(crate) host_pages: Gauge,
    pub(crate) disk_pages: Gauge,
}

impl TierMetrics {
    pub(super) fn new(registry: &mut Registry) -> Self {
        let mut counter = |name: &str, help: &str| {
            let family: ByLabel<Counter> = add(registry, name, help);
            move |tier| family.get_or_create(&[("tier", tier)]).clone()
        };
        let hits = counter("tier_hits", "Pages that came from host memory, disk or a peer");
        let misses =
            counter("tier_misses", "Pages that were expected from there, and were lost, late or damaged");
        let read_bytes = counter("tier_read_bytes", "The bytes of those hits");
        let written_bytes = counter("tier_written_bytes", "Bytes that went to host memory, disk or a peer");
        let traffic = |tier| Traffic {
            hits: hits(tier),
            misses: misses(tier),
            read_bytes: read_bytes(tier),
            written_bytes: written_bytes(tier),
        };
        let pages: ByLabel<Gauge> = add(registry, "tier_pages", "Pages in host memory or on disk");
        let pages = |tier| pages.get_or_create(&[("tier", tier)]).clone();
        Self {
            host: traffic("host"),
            disk: traffic("disk"),
            peer: traffic("peer"),
            host_pages: pages("host"),
            disk_pages: pages("disk"),
        }
    }
}
