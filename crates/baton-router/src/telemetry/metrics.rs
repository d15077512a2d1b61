//! The router's Prometheus metrics. No label's value comes from a caller.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use baton_core::{Priority, Reason};
use baton_edge::latency_histogram;
use baton_proto::v1::ModelStatus;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use tokio::time::Instant;

use super::recent::RecentLatencies;
use super::{class_name, lock};
use crate::error_summary::{ErrorSummary, InvalidKind};

type Labels = Vec<(&'static str, String)>;
type Series<M> = Family<Labels, M, fn() -> M>;

pub(crate) struct Metrics {
    requests: Series<Counter>,
    refusals: Series<Counter>,
    invalid_requests: Series<Counter>,
    handoffs: Series<Counter>,
    peer_starts: Series<Counter>,
    prefetches: Series<Counter>,
    prompt_tokens: Series<Counter>,
    cached_tokens: Series<Counter>,
    output_tokens: Series<Counter>,
    first_token: Series<Histogram>,
    between_tokens: Series<Histogram>,
    queue_time: Series<Histogram>,
    queued: Series<Gauge>,
    backlog: Series<Gauge>,
    ready_workers: Series<Gauge>,
    pub(crate) caller_memory: Gauge,
    /// The recent latencies of each model, by its name.
    recent: Mutex<HashMap<String, Arc<RecentLatencies>>>,
}

/// The series of one model, so that counting needs no look-up. The arrays are indexed by [`Priority`].
pub(crate) struct ModelMetrics {
    pub(super) ok: Counter,
    pub(super) cancelled: Counter,
    pub(super) caller_failed: Counter,
    pub(super) failed: Counter,
    pub(super) handoffs: Counter,
    pub(super) peer_starts: Counter,
    pub(super) prefetches: Counter,
    pub(super) prompt_tokens: Counter,
    pub(super) cached_tokens: Counter,
    pub(super) output_tokens: Counter,
    pub(super) first_token: [Histogram; 3],
    pub(super) between_tokens: Histogram,
    pub(super) queue_time: [Histogram; 3],
    pub(super) queued: [Gauge; 3],
    pub(super) backlog: Gauge,
    pub(crate) ready_workers: Gauge,
    pub(super) recent: Arc<RecentLatencies>,
}

impl ModelMetrics {
    /// The model's entry in the reply of `ListWorkers`.
    pub(crate) fn status(&self, name: &str, now: Instant) -> ModelStatus {
        let queued = |class: Priority| self.queued[class as usize].get() as u32;
        let all_queued = Priority::ALL.into_iter().map(queued).sum();
        ModelStatus {
            name: name.to_owned(),
            ready_workers: self.ready_workers.get() as u32,
            queued_interactive: queued(Priority::Interactive),
            queued_standard: queued(Priority::Standard),
            queued_batch: queued(Priority::Batch),
            running: (self.backlog.get() as u32).saturating_sub(all_queued),
            first_token: self.recent.first_token.percentiles(now),
            per_token: self.recent.per_token.percentiles(now),
            queue: self.recent.queue.percentiles(now),
            prompt_tokens: self.prompt_tokens.get(),
            cached_tokens: self.cached_tokens.get(),
            output_tokens: self.output_tokens.get(),
        }
    }
}

fn register<M>(registry: &mut Registry, name: &str, help: &str, new: fn() -> M) -> Series<M>
where
    Series<M>: Metric + Clone,
{
    let series = Family::new_with_constructor(new);
    registry.register(name, help, series.clone());
    series
}

impl Metrics {
    pub(crate) fn new() -> (Arc<Self>, Registry) {
        let mut registry = Registry::with_prefix("baton_router");
        let r = &mut registry;
        let counter = Counter::default;
        let gauge = Gauge::default;
        let seconds = latency_histogram;
        let caller_memory = gauge();
        r.register("caller_memory_bytes", "What the router holds for open calls", caller_memory.clone());
        let metrics = Self {
            caller_memory,
            recent: Mutex::default(),
            requests: register(r, "requests", "Admitted requests that have ended", counter),
            refusals: register(r, "refusals", "Requests that were not admitted", counter),
            invalid_requests: register(
                r,
                "invalid_requests",
                "Refusals as INVALID_REQUEST, by cause",
                counter,
            ),
            handoffs: register(r, "handoffs", "Moves of a request to another worker", counter),
            peer_starts: register(r, "peer_starts", "Starts that name a worker to fetch pages from", counter),
            prefetches: register(
                r,
                "prefetches",
                "Copies of a running request's pages ahead of its move",
                counter,
            ),
            prompt_tokens: register(r, "prompt_tokens", "Prompt tokens that workers began", counter),
            cached_tokens: register(r, "cached_tokens", "Prompt tokens from the prefix cache", counter),
            output_tokens: register(r, "output_tokens", "Generated tokens", counter),
            first_token: register(
                r,
                "time_to_first_token_seconds",
                "From arrival to the first token",
                seconds,
            ),
            between_tokens: register(r, "time_between_tokens_seconds", "Between a request's steps", seconds),
            queue_time: register(
                r,
                "queue_seconds",
                "From admission to the start that a worker took",
                seconds,
            ),
            queued: register(r, "queued_requests", "Requests that wait for a worker", gauge),
            backlog: register(r, "backlog_requests", "Requests that wait or run", gauge),
            ready_workers: register(r, "ready_workers", "Workers that take new requests", gauge),
        };
        // Prometheus computes no rate for a series that first appears at 1, so these all start at 0.
        for &reason in Reason::ALL {
            metrics.refusals_for(reason);
        }
        for kind in InvalidKind::ALL {
            metrics.invalid_requests_for(kind);
        }
        (Arc::new(metrics), registry)
    }

    pub(super) fn count_refusal(&self, error: &ErrorSummary) {
        self.refusals_for(error.reason).inc();
        if let Some(kind) = error.invalid_kind {
            self.invalid_requests_for(kind).inc();
        }
    }

    fn invalid_requests_for(&self, kind: InvalidKind) -> Counter {
        self.invalid_requests.get_or_create_owned(&vec![("cause", kind.name().into())])
    }

    fn refusals_for(&self, reason: Reason) -> Counter {
        self.refusals.get_or_create_owned(&vec![("reason", reason.name().into())])
    }

    /// Removes the `ready_workers` series of a model that is gone. Left at 0, it would raise an alert for
    /// ever.
    pub(crate) fn forget_model(&self, name: &str) {
        self.ready_workers.remove(&vec![("model", name.to_owned())]);
        lock(&self.recent).remove(name);
    }

    /// The series of a model. `name` comes from a worker's hello, never from a caller.
    pub(crate) fn model(&self, name: &str) -> ModelMetrics {
        let model = &vec![("model", name.to_owned())];
        let with = |label, value: &str| [&model[..], &[(label, value.to_owned())]].concat();
        let classes = Priority::ALL.map(|class| with("priority", class_name(class)));
        let outcome = |outcome| self.requests.get_or_create_owned(&with("outcome", outcome));
        ModelMetrics {
            ok: outcome("ok"),
            cancelled: outcome("cancelled"),
            caller_failed: outcome("caller_error"),
            failed: outcome("error"),
            handoffs: self.handoffs.get_or_create_owned(model),
            peer_starts: self.peer_starts.get_or_create_owned(model),
            prefetches: self.prefetches.get_or_create_owned(model),
            prompt_tokens: self.prompt_tokens.get_or_create_owned(model),
            cached_tokens: self.cached_tokens.get_or_create_owned(model),
            output_tokens: self.output_tokens.get_or_create_owned(model),
            first_token: classes.each_ref().map(|class| self.first_token.get_or_create_owned(class)),
            between_tokens: self.between_tokens.get_or_create_owned(model),
            queue_time: classes.each_ref().map(|class| self.queue_time.get_or_create_owned(class)),
            queued: classes.each_ref().map(|class| self.queued.get_or_create_owned(class)),
            backlog: self.backlog.get_or_create_owned(model),
            ready_workers: self.ready_workers.get_or_create_owned(model),
            recent: Arc::clone(lock(&self.recent).entry(name.to_owned()).or_default()),
        }
    }
}
