//! The span of one request, and the log line and the count that report its end.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use baton_core::{Error, Generation, Priority, Reason};
use opentelemetry::{Array, StringValue, Value};
use tokio::time::Instant;
use tracing::Span;
use tracing::field::Empty;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::timings::{Timings, seconds};
use super::{CallLog, ModelMetrics, class_name, lock};
use crate::error_summary::ErrorSummary;
use crate::memory::Account;

/// What a request does, in the words of OpenTelemetry's GenAI conventions.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Chat,
    TextCompletion,
    Embeddings,
    Rerank,
    Score,
}

impl Operation {
    fn name(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::TextCompletion => "text_completion",
            Self::Embeddings => "embeddings",
            Self::Rerank => "rerank",
            Self::Score => "score",
        }
    }
}

/// The names of the model that serves a request.
pub(crate) struct ModelLabels {
    pub(crate) base_model: String,
    pub(crate) adapter: Option<String>,
    pub(crate) revision: String,
}

impl ModelLabels {
    /// The name that callers put in `model`.
    fn name(&self) -> &str {
        self.adapter.as_deref().unwrap_or(&self.base_model)
    }
}

enum End {
    Ok,
    Cancelled,
    Failed(ErrorSummary),
}

/// Whether a failure says nothing about the fleet's health, so that no alert should count it.
fn is_callers_fault(reason: Reason) -> bool {
    match reason {
        Reason::InvalidRequest
        | Reason::ContextTooLong
        | Reason::ModelNotFound
        | Reason::RevisionNotFound
        | Reason::WorkerNotFound
        | Reason::ResumeMismatch
        | Reason::Quota
        | Reason::SlowCaller
        | Reason::Unauthenticated
        | Reason::PermissionDenied => true,
        Reason::Overloaded
        | Reason::DeadlineExceeded
        | Reason::Unavailable
        | Reason::BadSource
        | Reason::Internal => false,
    }
}

/// What becomes known of a request while it is served.
#[derive(Default)]
struct Details {
    /// Unset if the fleet lacks the model that the request names.
    model: Option<ModelLabels>,
    tenant: Option<String>,
    class: Option<Priority>,
    /// The first and the latest worker to accept one of the request's jobs.
    first_worker: Option<SocketAddr>,
    worker: Option<SocketAddr>,
    /// Whether a worker has begun one of the request's jobs.
    has_begun: bool,
    input_tokens: u32,
    timings: Timings,
}

/// Shared by a request and its jobs. It reports the request when the last of them drops it.
pub(crate) struct RequestRecord {
    pub(super) call: Arc<CallLog>,
    pub(super) span: Span,
    operation: Operation,
    deadline: Option<Instant>,
    pub(crate) account: Account,
    /// The series of the request's model. Set when its first job is admitted.
    pub(super) admitted: OnceLock<Arc<ModelMetrics>>,
    details: Mutex<Details>,
    pub(super) output_tokens: AtomicU32,
    /// The first end that was reported. A request with none was cancelled, aborted, or past its deadline.
    end: OnceLock<End>,
}

impl RequestRecord {
    /// Opens the request's span. `model` is `None` if the fleet lacks the model that the request names.
    pub(crate) fn begin(
        call: Arc<CallLog>,
        account: Account,
        deadline: Option<Instant>,
        operation: Operation,
        model: Option<ModelLabels>,
    ) -> Arc<Self> {
        call.has_record.store(true, Relaxed);
        let request_id = call.request_id();
        let model_name = model.as_ref().map(ModelLabels::name);
        let span_name = match model_name {
            Some(model_name) => format!("{} {model_name}", operation.name()),
            None => operation.name().to_owned(),
        };
        let span = tracing::info_span!(
            parent: None,
            "request",
            otel.name = span_name,
            otel.kind = "server",
            otel.status_code = Empty,
            error.type = Empty,
            gen_ai.operation.name = operation.name(),
            gen_ai.provider.name = "baton",
            gen_ai.request.model = model_name,
            gen_ai.request.max_tokens = Empty,
            gen_ai.request.temperature = Empty,
            gen_ai.request.top_p = Empty,
            gen_ai.request.seed = Empty,
            gen_ai.response.id = request_id,
            gen_ai.response.model = model_name,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            baton.base_model = Empty,
            baton.adapter = Empty,
            baton.revision = Empty,
        );
        baton_edge::begin_request(&span, &request_id, call.traceparent.as_deref());
        Arc::new(Self {
            call,
            span,
            operation,
            deadline,
            account,
            admitted: OnceLock::new(),
            details: Mutex::new(Details { model, ..Details::default() }),
            output_tokens: AtomicU32::new(0),
            end: OnceLock::new(),
        })
    }

    /// Notes that the request is being prepared again, for another revision.
    pub(crate) fn set_model(&self, model: ModelLabels) {
        lock(&self.details).model = Some(model);
    }

    pub(crate) fn set_tenant_and_class(&self, tenant: &str, class: Priority) {
        let mut details = lock(&self.details);
        details.tenant = Some(tenant.to_owned());
        details.class = Some(class);
    }

    pub(crate) fn set_input_tokens(&self, tokens: usize) {
        lock(&self.details).input_tokens = tokens as u32;
    }

    pub(crate) fn set_sampling(&self, Generation { sampling, stopping, .. }: &Generation) {
        self.span
            .record("gen_ai.request.max_tokens", stopping.max_tokens.map(i64::from))
            .record("gen_ai.request.temperature", sampling.temperature)
            .record("gen_ai.request.top_p", sampling.top_p)
            .record("gen_ai.request.seed", sampling.seed as i64);
    }

    /// A field of `tracing` cannot hold an array, so this sets the attribute on the OpenTelemetry span itself.
    pub(crate) fn set_finish_reasons(&self, reasons: impl Iterator<Item = String>) {
        let reasons = Array::String(reasons.map(StringValue::from).collect());
        self.span.set_attribute("gen_ai.response.finish_reasons", Value::Array(reasons));
    }

    pub(crate) fn succeed(&self) {
        self.end.get_or_init(|| End::Ok);
    }

    pub(crate) fn fail(&self, error: &Error) {
        self.end.get_or_init(|| End::Failed(ErrorSummary::of(error)));
    }

    pub(super) fn set_worker(&self, worker: SocketAddr) {
        let mut details = lock(&self.details);
        details.first_worker.get_or_insert(worker);
        details.worker = Some(worker);
    }

    /// Counts the cached tokens of a job that has begun. Each input of Embed or Rerank has a prompt of its own.
    /// The later jobs of any other request find what its first job computed, so they do not count.
    pub(super) fn add_cached_tokens(&self, tokens: u32) {
        let is_first_job = !std::mem::replace(&mut lock(&self.details).has_begun, true);
        if is_first_job || matches!(self.operation, Operation::Embeddings | Operation::Rerank) {
            self.update_timings(|timings| timings.cached_tokens += tokens);
        }
    }

    /// Applies `change` to the timings of this request, and to those of its whole call.
    pub(super) fn update_timings(&self, change: impl Fn(&mut Timings)) {
        change(&mut lock(&self.details).timings);
        change(&mut lock(&self.call.timings));
    }

    fn take_end(&mut self, now: Instant) -> End {
        if let Some(end) = self.end.take() {
            end
        } else if let Some(error) = self.account.abort_error() {
            End::Failed(ErrorSummary::of(error))
        } else if self.deadline.is_some_and(|deadline| deadline <= now) {
            End::Failed(ErrorSummary::with_reason(Reason::DeadlineExceeded))
        } else {
            End::Cancelled
        }
    }

    /// Counts the request in the metrics, and returns the name of its outcome.
    fn count(&self, end: &End) -> &'static str {
        let (outcome, counter) = match (end, self.admitted.get()) {
            (End::Ok, model) => ("ok", model.map(|model| &model.ok)),
            (End::Cancelled, model) => ("cancelled", model.map(|model| &model.cancelled)),
            (End::Failed(error), Some(model)) if is_callers_fault(error.reason) => {
                ("caller_error", Some(&model.caller_failed))
            }
            (End::Failed(_), Some(model)) => ("error", Some(&model.failed)),
            (End::Failed(error), None) => {
                self.call.metrics.count_refusal(error);
                ("refused", None)
            }
        };
        if let Some(counter) = counter {
            counter.inc();
        }
        outcome
    }
}

impl Drop for RequestRecord {
    fn drop(&mut self) {
        let now = Instant::now();
        let end = self.take_end(now);
        let outcome = self.count(&end);
        let error = match &end {
            End::Failed(error) => Some(error),
            End::Ok | End::Cancelled => None,
        };
        let reason = error.map(|error| error.reason.name());
        let details = lock(&self.details);
        let model = details.model.as_ref();
        let base_model = model.map(|model| model.base_model.as_str());
        let adapter = model.and_then(|model| model.adapter.as_deref());
        let revision = model.map(|model| model.revision.as_str());
        let input_tokens = i64::from(details.input_tokens);
        let output_tokens = i64::from(self.output_tokens.load(Relaxed));
        self.span
            .record("baton.base_model", base_model)
            .record("baton.adapter", adapter)
            .record("baton.revision", revision)
            .record("gen_ai.usage.input_tokens", input_tokens)
            .record("gen_ai.usage.output_tokens", output_tokens)
            .record("error.type", reason)
            .record("otel.status_code", reason.map(|_| "error"));

        let Timings { queue, first_token, cached_tokens, handoffs } = details.timings;
        let _entered = self.span.enter();
        tracing::info!(
            outcome,
            reason,
            cause = error.map(ErrorSummary::cause),
            field = error.and_then(|error| error.field.as_deref()),
            detail = error.and_then(|error| error.detail.as_deref()),
            route = self.call.route,
            model = model.map(ModelLabels::name),
            base_model,
            adapter,
            revision,
            tenant = details.tenant.as_ref().or(self.call.key_tenant.get()),
            class = details.class.map(class_name),
            worker = details.worker.map(tracing::field::display),
            first_worker = details
                .first_worker
                .filter(|&first| Some(first) != details.worker)
                .map(tracing::field::display),
            input_tokens,
            cached_tokens,
            output_tokens,
            handoffs,
            queue = queue.map(seconds),
            first_token = first_token.map(seconds),
            seconds = seconds(now - self.call.arrived),
            "request ended"
        );
    }
}
