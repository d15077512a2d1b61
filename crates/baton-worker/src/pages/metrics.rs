//! What `/metrics` shows of the lower tiers and of other workers.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

type ByTier<M> = Family<[(&'static str, &'static str); 1], M>;

/// Of one tier, or of all peers together.
#[derive(Clone, Default)]
pub(super) struct Traffic {
    pub(super) hits: Counter,
    pub(super) misses: Counter,
    pub(super) read_bytes: Counter,
    pub(super) written_bytes: Counter,
}

/// Clones share their values.
#[derive(Clone, Default)]
pub(crate) struct TierMetrics {
    pub(super) host: Traffic,
    pub(super) disk: Traffic,
    pub(super) peer: Traffic,
    pub(crate) host_pages: Gauge,
    pub(crate) disk_pages: Gauge,
}

impl TierMetrics {
    pub(crate) fn new(registry: &mut Registry) -> Self {
        let mut counter = |name: &str, help: &str| {
            let family = ByTier::<Counter>::default();
            registry.register(name, help, family.clone());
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
        let pages = ByTier::<Gauge>::default();
        registry.register("tier_pages", "Pages in host memory or on disk", pages.clone());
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
