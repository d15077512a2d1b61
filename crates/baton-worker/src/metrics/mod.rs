//! What a worker shows at `/metrics`.

mod adapters;
mod images;
mod tiers;

use std::sync::atomic::AtomicU64;

use baton_core::{Capacity, Load};
use baton_engine::EngineOutput;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

pub(crate) use self::adapters::AdapterMetrics;
use self::images::ImageMetrics;
pub(crate) use self::tiers::{TierMetrics, Traffic};

/// A family of metrics that differ in the value of one label.
type ByLabel<M> = Family<[(&'static str, &'static str); 1], M>;
type Seconds = Counter<f64, AtomicU64>;

/// Registers a new metric, and returns a handle to it.
fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// Counts attempts by how they ended.
#[derive(Clone)]
pub(crate) struct Outcomes {
    pub(crate) ok: Counter,
    pub(crate) failed: Counter,
}

impl Outcomes {
    fn new(registry: &mut Registry, name: &str, help: &str) -> Self {
        let family: ByLabel<Counter> = add(registry, name, help);
        let of = |outcome| family.get_or_create(&[("outcome", outcome)]).clone();
        Self { ok: of("ok"), failed: of("failed") }
    }

    pub(crate) fn count<T, E>(&self, outcome: &Result<T, E>) {
        let counter = if outcome.is_ok() { &self.ok } else { &self.failed };
        counter.inc();
    }
}

/// Clones share their values.
#[derive(Clone)]
pub(crate) struct Metrics {
    pub(crate) prompt_tokens: Counter,
    pub(crate) cached_tokens: Counter,
    pub(crate) output_tokens: Counter,
    pub(crate) tiers: TierMetrics,
    pub(crate) adapters: AdapterMetrics,
    pub(crate) images: ImageMetrics,
    pub(crate) switches: Outcomes,
    used_pages: Gauge,
    cached_pages: Gauge,
    free_pages: Gauge,
    running_sequences: Gauge,
    waiting_sequences: Gauge,
    preemptions: Counter,
    drafts: Counter,
    accepted_drafts: Counter,
    step: Histogram,
    busy: Seconds,
    idle: Seconds,
}

impl Metrics {
    pub(crate) fn new(model: String) -> (Self, Registry) {
        let label = [("model".into(), model.into())];
        let mut registry = Registry::with_prefix_and_labels("baton_worker", label.into_iter());
        let to = &mut registry;
        let pages: ByLabel<Gauge> =
            add(to, "kv_pages", "Pages that sequences use, that only the cache holds, or free");
        let sequences: ByLabel<Gauge> = add(to, "sequences", "Sequences that run, or that wait for room");
        let of_state = |family: &ByLabel<Gauge>, state| family.get_or_create(&[("state", state)]).clone();
        let metrics = Self {
            prompt_tokens: add(to, "prompt_tokens", "Prompt tokens of the jobs that began"),
            cached_tokens: add(to, "cached_tokens", "Prompt tokens that came from the prefix cache"),
            output_tokens: add(to, "output_tokens", "Tokens that were generated"),
            tiers: TierMetrics::new(to),
            adapters: AdapterMetrics::new(to),
            images: ImageMetrics::new(to),
            switches: Outcomes::new(to, "weight_switches", "Switches to the weights of another checkpoint"),
            used_pages: of_state(&pages, "used"),
            cached_pages: of_state(&pages, "cached"),
            free_pages: of_state(&pages, "free"),
            running_sequences: of_state(&sequences, "running"),
            waiting_sequences: of_state(&sequences, "waiting"),
            preemptions: add(to, "preemptions", "Sequences that gave up their pages"),
            drafts: add(to, "draft_tokens", "Guessed tokens that were checked"),
            accepted_drafts: add(to, "accepted_draft_tokens", "Guessed tokens that were right"),
            step: baton_edge::latency_histogram(),
            busy: add(to, "device_busy_seconds", "Time that the device worked"),
            idle: add(
                to,
                "device_idle_seconds",
                "Time that the device waited for the host while there was work",
            ),
        };
        registry.register("step_seconds", "The device's time for one step", metrics.step.clone());
        (metrics, registry)
    }

    /// Updates the metrics from what the engine reports. `output` must cover at most one step.
    pub(crate) fn record(&self, output: &EngineOutput, load: &Load, capacity: Capacity) {
        let free = capacity.pages.saturating_sub(load.used_pages + load.cached_pages);
        self.used_pages.set(load.used_pages.into());
        self.cached_pages.set(load.cached_pages.into());
        self.free_pages.set(free.into());
        self.running_sequences.set(load.running().into());
        self.waiting_sequences.set(load.waiting().into());
        self.tiers.host_pages.set(load.tier_pages.host as i64);
        self.tiers.disk_pages.set(load.tier_pages.disk as i64);
        self.preemptions.inc_by(load.preemptions - self.preemptions.get());
        self.images.record(&output.images);
        self.drafts.inc_by(output.drafts);
        self.accepted_drafts.inc_by(output.accepted_drafts);
        self.idle.inc_by(output.idle.as_secs_f64());
        if !output.busy.is_zero() {
            self.busy.inc_by(output.busy.as_secs_f64());
            self.step.observe(output.busy.as_secs_f64());
        }
    }
}
