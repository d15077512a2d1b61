//! What `/metrics` shows of adapters.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::{ByLabel, Outcomes, add};

/// Clones share their values.
#[derive(Clone)]
pub(crate) struct AdapterMetrics {
    pub(crate) in_host_memory: Gauge,
    pub(crate) in_slots: Gauge,
    pub(crate) host_bytes: Gauge,
    pub(crate) loads: Counter,
    pub(crate) reads: Outcomes,
}

impl AdapterMetrics {
    pub(super) fn new(registry: &mut Registry) -> Self {
        let adapters: ByLabel<Gauge> =
            add(registry, "adapters", "Adapters in host memory, or in the device's slots");
        let of_tier = |tier| adapters.get_or_create(&[("tier", tier)]).clone();
        Self {
            in_host_memory: of_tier("host"),
            in_slots: of_tier("device"),
            host_bytes: add(registry, "adapter_host_bytes", "The size of the adapters in host memory"),
            loads: add(registry, "adapter_loads", "Copies of an adapter from host memory into a slot"),
            reads: Outcomes::new(
                registry,
                "adapter_reads",
                "Reads of an adapter from its source, while serving",
            ),
        }
    }
}
