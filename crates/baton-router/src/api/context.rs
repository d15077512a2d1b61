//! What all the jobs of one request have in common.

use std::sync::Arc;

use baton_core::{
    Error, Job, JobSpec, Media, ModelCard, ModelKind, PageHash, Priority, Reason, Result, Task, TokenId,
};
use baton_dispatch::Request;
use baton_proto::link::Version;
use baton_proto::v1;

use super::{Call, Images, known_value};
use crate::fleet::{ServedModel, Submission};
use crate::limits;
use crate::telemetry::{Operation, RequestRecord};

#[derive(Clone)]
pub(super) struct RequestContext {
    pub(super) call: Call,
    pub(super) model: Arc<ServedModel>,
    pub(super) request_id: String,
    pub(super) record: Arc<RequestRecord>,
    /// The images that were taken out of the request's messages. They stay charged while the context lives.
    pub(super) images: Arc<Images>,
    /// Whether the dispatcher may turn the first job away because another revision has more room. The request
    /// is then prepared again for that revision.
    may_spill: bool,
    priority: Priority,
    tenant: String,
    cache_root: PageHash,
}

/// The fields that every kind of request has.
pub(super) struct CommonFields<'a> {
    pub(super) operation: Operation,
    pub(super) priority: i32,
    pub(super) tenant: &'a str,
    pub(super) cache_salt: &'a str,
    pub(super) request_id: &'a str,
}

impl RequestContext {
    /// Begins a request's record, and checks the fields that all requests have. `model` is the outcome of looking up
    /// the request's model; a failure is passed in so that the record reports it.
    pub(super) fn begin(
        call: &Call,
        model: Result<Arc<ServedModel>>,
        fields: CommonFields,
    ) -> Result<Arc<Self>> {
        call.log.set_request_id(fields.request_id);
        let labels = model.as_ref().ok().map(|model| model.labels());
        let record = RequestRecord::begin(
            Arc::clone(&call.log),
            call.account.clone(),
            call.deadline,
            fields.operation,
            labels,
        );
        Self::checked(call, model, fields, Arc::clone(&record)).inspect_err(|error| record.fail(error))
    }

    fn checked(
        call: &Call,
        model: Result<Arc<ServedModel>>,
        fields: CommonFields,
        record: Arc<RequestRecord>,
    ) -> Result<Arc<Self>> {
        let CommonFields { operation, priority, tenant, cache_salt, request_id } = fields;
        limits::check_names([("tenant", tenant), ("cache_salt", cache_salt), ("request_id", request_id)])?;
        let model = model?;
        let (tenant, priority) = call.access.grant(tenant, class(priority)?)?;
        record.set_tenant_and_class(&tenant, priority);
        require_kind(&model.card, operation)?;
        Ok(Arc::new(Self {
            call: call.clone(),
            model,
            request_id: call.log.request_id(),
            record,
            images: Arc::default(),
            may_spill: false,
            priority,
            cache_root: PageHash::root(&tenant, cache_salt),
            tenant,
        }))
    }

    /// Runs one part of the request. If the part fails, the request's record gets the error.
    pub(super) async fn record_failure<T>(&self, part: impl Future<Output = Result<T>>) -> Result<T> {
        part.await.inspect_err(|error| self.record.fail(error))
    }

    pub(super) fn with_images(&self, images: Images) -> Arc<Self> {
        Arc::new(Self { images: Arc::new(images), ..self.clone() })
    }

    /// A copy of this context whose request may *spill*: move to another revision if this one is full. It is for the
    /// first try of a request that can be prepared again.
    pub(super) fn spilling(&self) -> Arc<Self> {
        Arc::new(Self { may_spill: true, ..self.clone() })
    }

    /// A copy of this context for a later try, on another revision.
    pub(super) fn moved_to(&self, model: Arc<ServedModel>) -> Arc<Self> {
        self.record.set_model(model.labels());
        Arc::new(Self { model, may_spill: false, ..self.clone() })
    }

    pub(super) fn job(&self, prompt: Vec<TokenId>, media: Vec<Media>, task: Task) -> Result<Job> {
        let Self { priority, cache_root, ref model, .. } = *self;
        let adapter = model.adapter.as_ref().map(|adapter| adapter.spec.clone());
        let job = Job::new(JobSpec { prompt, media, cache_root, adapter, priority, task }, &model.card)?;
        let length = job.prompt.len();
        let limit = model.context_limit;
        // A generation is checked against the context limit in its own settings.
        if length > limit as usize && !matches!(job.task, Task::Generate(_)) {
            let message = format!(
                "the prompt has {length} tokens; a worker's KV pool or --max-model-len holds {limit}"
            );
            return Err(Error::new(Reason::ContextTooLong, message));
        }
        Ok(job)
    }

    /// Wraps a job for the fleet. This hashes the prompt, so it belongs in `Api::compute`.
    pub(super) fn submission(&self, job: Job, max_unread: usize) -> Submission {
        let card = &self.model.card;
        let mut request = Request::new(&job, &card.revision, self.model.page_tokens);
        // This link version tells the worker that the input ends in the tokenizer's closing token. Routers of earlier
        // releases leave that token out.
        if matches!(job.task, Task::Embed(_)) && (card.embedding.is_some() || card.is_encoder) {
            request.link_version = Version::ENCODERS.0;
        }
        Submission {
            job,
            request: Request { tenant: self.tenant.clone(), may_spill: self.may_spill, ..request },
            deadline: self.call.deadline,
            request_id: self.request_id.clone(),
            record: Arc::clone(&self.record),
            metrics: Arc::clone(&self.model.metrics),
            max_unread,
        }
    }
}

/// Refuses a model that cannot do this operation. [`Job::new`] checks this too, but by then the request would
/// have failed with a misleading error, such as a missing chat template.
pub(super) fn require_kind(card: &ModelCard, operation: Operation) -> Result<()> {
    match operation {
        Operation::Chat | Operation::TextCompletion => card.require_kind("Generate", &[ModelKind::Generator]),
        Operation::Score => card.require_kind("Score", &[ModelKind::Generator]),
        Operation::Embeddings => card.require_kind("Embed", &[ModelKind::Generator, ModelKind::Embedder]),
        Operation::Rerank => card.require_kind("Rerank", &[ModelKind::Reranker]),
    }
}

fn class(priority: i32) -> Result<Option<Priority>> {
    Ok(match known_value("priority", priority)? {
        v1::Priority::Unspecified => None,
        v1::Priority::Batch => Some(Priority::Batch),
        v1::Priority::Standard => Some(Priority::Standard),
        v1::Priority::Interactive => Some(Priority::Interactive),
    })
}
