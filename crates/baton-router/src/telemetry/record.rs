//! One request's span, and the count and the log line of its end.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use baton_core::{Error, Generation, Reason};
use tokio::time::Instant;
use tracing::Span;
use tracing::field::Empty;

use super::{Metrics, ModelMetrics};
use crate::access::Call;
use crate::fleet::Model;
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

#[derive(Clone, Copy)]
enum End {
    Ok,
    Cancelled,
    Failed(Reason),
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

/// What serves a request, as its log line and its span say.
struct Served {
    base_model: String,
    adapter: Option<String>,
    revision: String,
}

impl Served {
    fn by(model: &Model) -> Self {
        let adapter = model.adapter.as_ref().map(|adapter| adapter.name.clone());
        Self { base_model: model.card.name.clone(), adapter, revision: model.revision() }
    }
}

/// Shared by a call and its jobs, and reported when the last lets go. A request that was given no
/// end was cancelled, unless it was aborted or late.
pub(crate) struct Record {
    pub(super) span: Span,
    pub(super) arrived: Instant,
    deadline: Option<Instant>,
    pub(crate) account: Account,
    metrics: Arc<Metrics>,
    /// `None` if the fleet lacks what the request names.
    served: Mutex<Option<Served>>,
    /// Set when its first job is admitted.
    pub(super) admitted: OnceLock<Arc<ModelMetrics>>,
    input_tokens: AtomicU32,
    pub(super) output_tokens: AtomicU32,
    end: OnceLock<End>,
}

impl Record {
    /// `model` is what the request names, if the fleet has it.
    pub(crate) fn begin(
        metrics: &Arc<Metrics>,
        call: &Call,
        operation: Operation,
        model: Option<&Model>,
        request_id: &str,
    ) -> Arc<Self> {
        let operation = match operation {
            Operation::Chat => "chat",
            Operation::TextCompletion => "text_completion",
            Operation::Embeddings => "embeddings",
            Operation::Rerank => "rerank",
            Operation::Score => "score",
        };
        let served = Mutex::new(model.map(Served::by));
        let model = model.map(Model::name);
        let span = tracing::info_span!(
            parent: None,
            "request",
            otel.name = model.map_or_else(|| operation.to_owned(), |model| format!("{operation} {model}")),
            otel.kind = "server",
            otel.status_code = Empty,
            error.type = Empty,
            gen_ai.operation.name = operation,
            gen_ai.provider.name = "baton",
            gen_ai.request.model = model,
            gen_ai.request.max_tokens = Empty,
            gen_ai.request.temperature = Empty,
            gen_ai.request.top_p = Empty,
            gen_ai.request.seed = Empty,
            gen_ai.response.id = request_id,
            gen_ai.response.model = model,
            gen_ai.response.finish_reasons = Empty,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            baton.base_model = Empty,
            baton.adapter = Empty,
            baton.revision = Empty,
        );
        baton_edge::begin_request(&span, request_id, call.traceparent.as_deref());
        let (admitted, input_tokens, output_tokens, end) = Default::default();
        let (arrived, deadline, metrics) = (call.arrived, call.deadline, Arc::clone(metrics));
        let account = call.account.clone();
        account.set_has_record();
        Arc::new(Self {
            span,
            arrived,
            deadline,
            account,
            metrics,
            served,
            admitted,
            input_tokens,
            output_tokens,
            end,
        })
    }

    /// The request is being prepared again, for another revision.
    pub(crate) fn moved_to(&self, model: &Model) {
        *self.served.lock().unwrap_or_else(PoisonError::into_inner) = Some(Served::by(model));
    }

    pub(crate) fn input(&self, tokens: usize) {
        self.input_tokens.store(tokens as u32, Relaxed);
    }

    pub(crate) fn settings(&self, Generation { sampling, stopping, .. }: &Generation) {
        self.span
            .record("gen_ai.request.max_tokens", stopping.max_tokens.map(i64::from))
            .record("gen_ai.request.temperature", sampling.temperature)
            .record("gen_ai.request.top_p", sampling.top_p)
            .record("gen_ai.request.seed", sampling.seed as i64);
    }

    pub(crate) fn finish_reasons(&self, reasons: Vec<String>) {
        self.span.record("gen_ai.response.finish_reasons", tracing::field::debug(reasons));
    }

    pub(crate) fn succeed(&self) {
        self.end.get_or_init(|| End::Ok);
    }

    /// Only the reason is kept, as a message may quote a prompt.
    pub(crate) fn fail(&self, error: &Error) {
        self.end.get_or_init(|| End::Failed(error.reason));
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let now = Instant::now();
        let is_late = self.deadline.is_some_and(|deadline| deadline <= now);
        let aborted = self.account.abort_error().map(|error| error.reason);
        let failure = aborted.or(is_late.then_some(Reason::DeadlineExceeded));
        let end = self.end.take().or(failure.map(End::Failed)).unwrap_or(End::Cancelled);
        let (outcome, counter, reason) = match (end, self.admitted.get()) {
            (End::Ok, model) => ("ok", model.map(|model| &model.ok), None),
            (End::Cancelled, model) => ("cancelled", model.map(|model| &model.cancelled), None),
            (End::Failed(reason), Some(model)) if is_callers_fault(reason) => {
                ("caller_error", Some(&model.caller_failed), Some(reason.name()))
            }
            (End::Failed(reason), Some(model)) => ("error", Some(&model.failed), Some(reason.name())),
            (End::Failed(reason), None) => {
                self.metrics.refused(reason);
                ("refused", None, Some(reason.name()))
            }
        };
        counter.inspect(|counter| _ = counter.inc());
        let [input_tokens, output_tokens] =
            [&self.input_tokens, &self.output_tokens].map(|n| i64::from(n.load(Relaxed)));
        let served = self.served.get_mut().unwrap_or_else(PoisonError::into_inner).as_ref();
        let base_model = served.map(|served| served.base_model.as_str());
        let adapter = served.and_then(|served| served.adapter.as_deref());
        let revision = served.map(|served| served.revision.as_str());
        self.span
            .record("baton.base_model", base_model)
            .record("baton.adapter", adapter)
            .record("baton.revision", revision)
            .record("gen_ai.usage.input_tokens", input_tokens)
            .record("gen_ai.usage.output_tokens", output_tokens)
            .record("error.type", reason)
            .record("otel.status_code", reason.map(|_| "error"));
        let seconds = (now - self.arrived).as_millis() as f64 / 1000.0;
        self.span.in_scope(|| {
            tracing::info!(
                outcome,
                reason,
                base_model,
                adapter,
                revision,
                input_tokens,
                output_tokens,
                seconds,
                "request ended"
            )
        });
    }
}
