//! The id and the timings of one call, and the log line of a call that is refused before it has a record.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use tokio::time::Instant;

use super::timings::{CallTimings, Timings, seconds};
use super::{Metrics, lock};
use crate::error_summary::ErrorSummary;

/// The path of an unknown route is the caller's own text, so it is cut to this length.
const MAX_ROUTE_BYTES: usize = 128;

/// Shared by everything that works on one call. Each generation of a Session counts as a call of its own.
pub(crate) struct CallLog {
    pub(super) metrics: Arc<Metrics>,
    pub(crate) arrived: Instant,
    /// Such as `POST /v1/completions` or `/baton.v1.Inference/Generate`.
    pub(super) route: String,
    /// The caller's W3C trace context.
    pub(super) traceparent: Option<String>,
    /// The tenant of the call's API key, once the key has been accepted.
    pub(super) key_tenant: OnceLock<String>,
    request_id: Mutex<String>,
    /// Whether a `RequestRecord` will report how the call ends.
    pub(super) has_record: AtomicBool,
    /// Over all the jobs of the call.
    pub(super) timings: Mutex<Timings>,
}

impl CallLog {
    /// The call starts with a random id.
    pub(crate) fn new(
        metrics: Arc<Metrics>,
        arrived: Instant,
        route: &str,
        traceparent: Option<&str>,
    ) -> Self {
        Self {
            metrics,
            arrived,
            route: route[..route.floor_char_boundary(MAX_ROUTE_BYTES)].to_owned(),
            traceparent: traceparent.map(str::to_owned),
            key_tenant: OnceLock::new(),
            request_id: Mutex::new(format!("{:016x}", rand::random::<u64>())),
            has_record: AtomicBool::new(false),
            timings: Mutex::default(),
        }
    }

    /// The log of a message that has just arrived on this Session.
    pub(crate) fn for_session_message(&self) -> Self {
        let metrics = Arc::clone(&self.metrics);
        let log = Self::new(metrics, Instant::now(), &self.route, self.traceparent.as_deref());
        Self { key_tenant: self.key_tenant.clone(), ..log }
    }

    pub(crate) fn request_id(&self) -> String {
        lock(&self.request_id).clone()
    }

    /// Takes an id that the caller chose, unless that is empty or too long.
    pub(crate) fn set_request_id(&self, id: &str) {
        if !id.is_empty() && crate::limits::NAME_BYTES.allows(id.len()) {
            id.clone_into(&mut lock(&self.request_id));
        }
    }

    pub(crate) fn set_key_tenant(&self, tenant: &str) {
        self.key_tenant.get_or_init(|| tenant.to_owned());
    }

    pub(crate) fn timings(&self) -> CallTimings {
        CallTimings { jobs: *lock(&self.timings), total: self.arrived.elapsed() }
    }

    /// Logs and counts the call's refusal, unless a `RequestRecord` will.
    pub(crate) fn report_refusal(&self, error: &ErrorSummary) {
        if self.has_record.load(Relaxed) {
            return;
        }
        self.metrics.count_refusal(error);
        let reason = error.reason.name();
        let span = tracing::info_span!(
            parent: None,
            "refusal",
            otel.kind = "server",
            otel.status_code = "error",
            error.type = reason,
        );
        baton_edge::begin_request(&span, &self.request_id(), self.traceparent.as_deref());
        let _entered = span.enter();
        tracing::info!(
            outcome = "refused",
            reason,
            cause = error.cause(),
            field = error.field,
            detail = error.detail,
            route = self.route,
            tenant = self.key_tenant.get(),
            seconds = seconds(self.arrived.elapsed()),
            "request ended"
        );
    }
}
