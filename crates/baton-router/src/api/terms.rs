//! What all the jobs of one request have in common.

use std::sync::Arc;

use baton_core::{
    Error, Job, JobSpec, Media, ModelCard, ModelKind, PageHash, Priority, Reason, Result, Task, TokenId,
};
use baton_dispatch::Request;
use baton_proto::link::Version;
use baton_proto::v1;

use super::{Api, Call, Images, known_value};
use crate::fleet::{Model, Submission};
use crate::limits;
use crate::telemetry::{Operation, Record};

#[derive(Clone)]
pub(super) struct Terms {
    pub(super) call: Call,
    pub(super) model: Arc<Model>,
    pub(super) request_id: String,
    pub(super) record: Arc<Record>,
    /// Taken out of the request's messages. They stay charged for as long as this lives.
    pub(super) images: Arc<Images>,
    /// Whether its first job may fail in order to be prepared for a revision that has more room.
    may_spill: bool,
    priority: Priority,
    tenant: String,
    cache_root: PageHash,
}

/// What every kind of request says of its [`Terms`].
pub(super) struct Asked<'a> {
    pub(super) operation: Operation,
    pub(super) priority: i32,
    pub(super) tenant: &'a str,
    pub(super) cache_salt: &'a str,
    pub(super) request_id: &'a str,
}

impl Api {
    /// Begins a request's record, which is also where a failure to find its `model` goes.
    pub(super) fn terms(&self, call: &Call, model: Result<Arc<Model>>, asked: Asked) -> Result<Arc<Terms>> {
        let Asked { operation, priority, tenant, cache_salt, request_id } = asked;
        let names =
            limits::check_names([("tenant", tenant), ("cache_salt", cache_salt), ("request_id", request_id)]);
        let request_id = match request_id.is_empty() || names.is_err() {
            true => new_request_id(),
            false => request_id.to_owned(),
        };
        let record = Record::begin(&self.metrics, call, operation, model.as_deref().ok(), &request_id);
        let terms = names.and(model).and_then(|model| {
            let (tenant, priority) = call.access.grant(tenant, class(priority)?)?;
            require_kind(&model.card, operation)?;
            let (call, record, cache_root) =
                (call.clone(), Arc::clone(&record), PageHash::root(&tenant, cache_salt));
            Ok(Arc::new(Terms {
                call,
                model,
                request_id,
                record,
                images: Arc::default(),
                may_spill: false,
                priority,
                tenant,
                cache_root,
            }))
        });
        terms.inspect_err(|error| record.fail(error))
    }
}

pub(crate) fn new_request_id() -> String {
    format!("{:016x}", rand::random::<u64>())
}

/// [`Job::new`] checks this too, but a wrong model would first fail for its lack of a template or the like.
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

impl Terms {
    /// Runs a part of the request, whose failure is the request's.
    pub(super) async fn watch<T>(&self, part: impl Future<Output = Result<T>>) -> Result<T> {
        part.await.inspect_err(|error| self.record.fail(error))
    }

    pub(super) fn with_images(&self, images: Images) -> Arc<Self> {
        Arc::new(Self { images: Arc::new(images), ..self.clone() })
    }

    /// The same terms, for the first try of a request that can be prepared again.
    pub(super) fn spilling(&self) -> Arc<Self> {
        Arc::new(Self { may_spill: true, ..self.clone() })
    }

    /// The same terms, for a later try on another revision.
    pub(super) fn moved_to(&self, model: Arc<Model>) -> Arc<Self> {
        self.record.moved_to(&model);
        Arc::new(Self { model, may_spill: false, ..self.clone() })
    }

    pub(super) fn job(&self, prompt: Vec<TokenId>, media: Vec<Media>, task: Task) -> Result<Job> {
        let Self { priority, cache_root, ref model, .. } = *self;
        let adapter = model.adapter.as_ref().map(|adapter| adapter.spec.clone());
        let job = Job::new(JobSpec { prompt, media, cache_root, adapter, priority, task }, &model.card)?;
        let (length, limit) = (job.prompt.len(), model.context_limit);
        // A generation carries a limit of its own.
        if length > limit as usize && !matches!(job.task, Task::Generate(_)) {
            let message = format!(
                "the prompt has {length} tokens; a worker's KV pool or --max-model-len holds {limit}"
            );
            return Err(Error::new(Reason::ContextTooLong, message));
        }
        Ok(job)
    }

    /// Hashes the prompt, so it belongs in [`Api::compute`].
    pub(super) fn submission(&self, job: Job, backlog: usize) -> Submission {
        let card = &self.model.card;
        let mut request = Request::new(&job, &card.revision, self.model.page_tokens);
        // By this the worker knows that the input has its closing token, which earlier routers leave out.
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
            backlog,
        }
    }
}
