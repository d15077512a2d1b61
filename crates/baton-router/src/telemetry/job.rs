//! Follows one job through the queue, its placements and its hand-offs, for the metrics and its request's record.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use baton_core::Priority;
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::Instant;
use tracing::{Span, info_span};

use super::{ModelMetrics, RequestRecord};

/// Adds one to a gauge until it is dropped.
struct GaugeGuard(Gauge);

impl GaugeGuard {
    fn new(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.dec();
    }
}

pub(crate) struct JobTelemetry {
    record: Arc<RequestRecord>,
    model: Arc<ModelMetrics>,
    /// The job's priority, as an index into the arrays of `model`.
    class: usize,
    /// When the job was admitted. Cleared once a worker has accepted it.
    unplaced_since: Option<Instant>,
    /// The worker that the job was last sent to.
    worker: Option<SocketAddr>,
    /// Counts the job from its admission to its end.
    backlog: Option<GaugeGuard>,
    /// Counts the job while it is in the queue.
    queued: Option<GaugeGuard>,
    /// Open while the job is in the queue.
    queue_span: Option<Span>,
    /// Open from when the job is sent to a worker until that worker answers.
    placement_span: Option<Span>,
    /// Open from when the job leaves a worker until another accepts it.
    hand_off_span: Option<Span>,
}

impl JobTelemetry {
    pub(crate) fn new(record: Arc<RequestRecord>, model: Arc<ModelMetrics>, priority: Priority) -> Self {
        Self {
            record,
            model,
            class: priority as usize,
            unplaced_since: None,
            worker: None,
            backlog: None,
            queued: None,
            queue_span: None,
            placement_span: None,
            hand_off_span: None,
        }
    }

    /// The request's span. A log line inside it carries the request's ids.
    pub(crate) fn span(&self) -> &Span {
        &self.record.span
    }

    /// The trace context that makes a worker's spans part of the request's trace.
    pub(crate) fn traceparent(&self) -> String {
        baton_edge::traceparent(&self.record.span)
    }

    pub(crate) fn admitted(&mut self, now: Instant) {
        self.record.admitted.get_or_init(|| Arc::clone(&self.model));
        self.unplaced_since = Some(now);
        self.backlog = Some(GaugeGuard::new(&self.model.backlog));
        self.queued();
    }

    /// The job has entered the queue, for the first time or again.
    pub(crate) fn queued(&mut self) {
        self.placement_span = None;
        self.queued = Some(GaugeGuard::new(&self.model.queued[self.class]));
        self.queue_span = Some(info_span!(parent: &self.record.span, "queue"));
    }

    pub(crate) fn sent(&mut self, worker: SocketAddr) {
        self.queued = None;
        self.queue_span = None;
        self.worker = Some(worker);
        self.placement_span =
            Some(info_span!(parent: &self.record.span, "placement", baton.worker = %worker));
    }

    /// The job is leaving a worker that had accepted it.
    pub(crate) fn leaving(&mut self, cause: &'static str) {
        self.hand_off_span
            .get_or_insert_with(|| info_span!(parent: &self.record.span, "hand-off", baton.cause = cause));
    }

    /// The job's first worker has accepted it, after it `waited` in the queue.
    pub(crate) fn placed(&mut self, now: Instant, waited: Duration) {
        self.accepted();
        self.unplaced_since = None;
        self.record.account.set_served(true);
        self.note_wait(waited);
        self.model.queue_time[self.class].observe(waited.as_secs_f64());
        self.model.recent.queue.record(now, waited);
    }

    /// A later worker has accepted the job.
    pub(crate) fn handed_off(&mut self) {
        self.accepted();
        self.hand_off_span = None;
        self.model.handoffs.inc();
        self.record.update_timings(|timings| timings.handoffs += 1);
    }

    /// The job's start names a peer to fetch KV pages from.
    pub(crate) fn fetching(&self) {
        self.model.peer_starts.inc();
    }

    /// The job's KV pages are being copied to another worker, ahead of a move.
    pub(crate) fn prefetching(&self) {
        self.model.prefetches.inc();
    }

    /// A worker has begun to compute the job, for the first time.
    pub(crate) fn began(&self, prompt_tokens: usize, cached_tokens: u32) {
        let cached_tokens = cached_tokens.min(prompt_tokens as u32);
        self.model.prompt_tokens.inc_by(prompt_tokens as u64);
        self.model.cached_tokens.inc_by(cached_tokens.into());
        self.record.add_cached_tokens(cached_tokens);
    }

    /// Counts a generated token. `previous` is when the job's last token came; the tokens of one step share a time.
    pub(crate) fn token(&self, now: Instant, previous: Option<Instant>) {
        self.model.output_tokens.inc();
        self.record.output_tokens.fetch_add(1, Relaxed);
        match previous {
            None => {
                let latency = now - self.record.call.arrived;
                self.model.first_token[self.class].observe(latency.as_secs_f64());
                self.model.recent.first_token.record(now, latency);
                self.record
                    .update_timings(|timings| timings.first_token = timings.first_token.or(Some(latency)));
            }
            Some(previous) if previous < now => {
                self.model.between_tokens.observe((now - previous).as_secs_f64());
                self.model.recent.per_token.record(now, now - previous);
            }
            Some(_) => {}
        }
    }

    fn accepted(&mut self) {
        self.placement_span = None;
        if let Some(worker) = self.worker {
            self.record.set_worker(worker);
        }
    }

    fn note_wait(&self, waited: Duration) {
        self.record.update_timings(|timings| timings.queue = timings.queue.max(Some(waited)));
    }
}

/// A job that ends in the queue has waited until then.
impl Drop for JobTelemetry {
    fn drop(&mut self) {
        if let Some(admitted) = self.unplaced_since {
            self.note_wait(admitted.elapsed());
        }
    }
}
