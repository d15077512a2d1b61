//! Follows one job through the queue, its placements and its hand-offs.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use baton_core::Priority;
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::Instant;
use tracing::{Span, info_span};

use super::{ModelMetrics, Record};

/// Counts as one in a gauge until it is dropped.
struct Counted(Gauge);

impl Counted {
    fn new(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

pub(crate) struct Stages {
    record: Arc<Record>,
    model: Arc<ModelMetrics>,
    class: usize,
    /// From admission on.
    backlog: Option<Counted>,
    /// While no worker has it.
    queued: Option<Counted>,
    /// The spans that are open: a wait in the queue, a start with no answer yet, and a move.
    queue: Option<Span>,
    placement: Option<Span>,
    hand_off: Option<Span>,
}

impl Stages {
    pub(crate) fn new(record: Arc<Record>, model: Arc<ModelMetrics>, priority: Priority) -> Self {
        let (backlog, queued, queue, placement, hand_off) = Default::default();
        Self { record, model, class: priority as usize, backlog, queued, queue, placement, hand_off }
    }

    /// What makes a worker's spans part of the request's trace.
    pub(crate) fn traceparent(&self) -> String {
        baton_edge::traceparent(&self.record.span)
    }

    pub(crate) fn admitted(&mut self) {
        self.record.admitted.get_or_init(|| Arc::clone(&self.model));
        self.backlog = Some(Counted::new(&self.model.backlog));
        self.waiting();
    }

    /// It is in the queue, for the first time or again.
    pub(crate) fn waiting(&mut self) {
        self.placement = None;
        self.queued = Some(Counted::new(&self.model.queued[self.class]));
        self.queue = Some(info_span!(parent: &self.record.span, "queue"));
    }

    pub(crate) fn sent(&mut self, worker: SocketAddr) {
        (self.queued, self.queue) = (None, None);
        self.placement = Some(info_span!(parent: &self.record.span, "placement", baton.worker = %worker));
    }

    /// It is leaving the worker that had accepted it.
    pub(crate) fn moving(&mut self, cause: &'static str) {
        self.hand_off
            .get_or_insert_with(|| info_span!(parent: &self.record.span, "hand-off", baton.cause = cause));
    }

    /// The first worker took it, after this long in the queue.
    pub(crate) fn placed(&mut self, now: Instant, waited: Duration) {
        self.placement = None;
        self.record.account.set_served(true);
        self.model.queue_time[self.class].observe(waited.as_secs_f64());
        self.model.recent.queue.record(now, waited);
    }

    /// Its start names a peer to fetch pages from.
    pub(crate) fn fetching(&self) {
        self.model.peer_starts.inc();
    }

    /// Its pages are being copied ahead of a move.
    pub(crate) fn prefetching(&self) {
        self.model.prefetches.inc();
    }

    pub(crate) fn handed_off(&mut self) {
        (self.placement, self.hand_off) = (None, None);
        self.model.handoffs.inc();
    }

    pub(crate) fn began(&self, prompt_tokens: usize, cached_tokens: u32) {
        self.model.prompt_tokens.inc_by(prompt_tokens as u64);
        self.model.cached_tokens.inc_by(u64::from(cached_tokens).min(prompt_tokens as u64));
    }

    /// The tokens of one step all have the same `now`.
    pub(crate) fn token(&self, now: Instant, previous: Option<Instant>) {
        self.model.output_tokens.inc();
        self.record.output_tokens.fetch_add(1, Relaxed);
        match previous {
            None => {
                let latency = now - self.record.arrived;
                self.model.first_token[self.class].observe(latency.as_secs_f64());
                self.model.recent.first_token.record(now, latency);
            }
            Some(previous) if previous < now => {
                self.model.between_tokens.observe((now - previous).as_secs_f64());
                self.model.recent.per_token.record(now, now - previous);
            }
            Some(_) => {}
        }
    }
}
