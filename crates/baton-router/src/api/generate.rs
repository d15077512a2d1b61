//! Finds the model of a generation, prepares its job, and hands the job to the fleet.

use std::sync::Arc;

use baton_core::Result;
use baton_proto::v1;
use tokio_util::sync::CancellationToken;

use super::prepare::{Prepared, prepare};
use super::request::{self, Delivery, generation_of};
use super::resume::{self, ResumeToken};
use super::stream::cancelling;
use super::{Api, Call, CommonFields, GenerationStream, ModelSelector, RequestContext, RequestSize, rescore};
use crate::telemetry::Operation;

impl Api {
    /// Starts a streamed generation, and returns once a worker has taken it.
    pub(crate) async fn generate(
        &self,
        call: &Call,
        request: v1::GenerateRequest,
    ) -> Result<GenerationStream> {
        self.start(call, request, Delivery::Streamed, None).await
    }

    /// Like [`Self::generate`], but `cancel` ends the wait for a worker. The choices then end as cancelled.
    pub(crate) async fn generate_unless(
        &self,
        call: &Call,
        request: v1::GenerateRequest,
        cancel: &CancellationToken,
    ) -> Result<GenerationStream> {
        self.start(call, request, Delivery::Streamed, Some(cancel)).await
    }

    pub(super) async fn start(
        &self,
        call: &Call,
        mut request: v1::GenerateRequest,
        delivery: Delivery,
        cancel: Option<&CancellationToken>,
    ) -> Result<GenerationStream> {
        let selector = ModelSelector::new(&request.model, &request.revision);
        let original_resume_token =
            request.resume.as_ref().map(|resume| ResumeToken::parse(&resume.resume_token));
        let model = match &original_resume_token {
            None => self.find(call, &selector),
            Some(Err(error)) => Err(error.clone()),
            Some(Ok(resume_token)) => {
                if request.request_id.is_empty() {
                    request.request_id.clone_from(&resume_token.request_id);
                }
                self.find_resumed(&selector, &resume_token.pinned)
            }
        };
        let v1::GenerateRequest { priority, ref tenant, ref cache_salt, ref request_id, .. } = request;
        let operation = if request.messages.is_empty() { Operation::TextCompletion } else { Operation::Chat };
        let fields = CommonFields { operation, priority, tenant, cache_salt, request_id };
        let context = RequestContext::begin(call, model, fields)?;
        let images =
            context.record_failure(self.load_images(call, &context.model, &mut request.messages)).await?;
        let context = context.with_images(images);
        if let Some(Ok(resume_token)) = original_resume_token {
            let resumed =
                self.submit(Arc::clone(&context), request, Some(resume_token), delivery, cancel).await;
            return resumed
                .map_err(resume::if_revision_is_gone)
                .inspect_err(|error| context.record.fail(error));
        }
        self.try_revisions(context, &selector, request, |context, request| {
            self.submit(context, request, None, delivery, cancel)
        })
        .await
    }

    async fn submit(
        &self,
        context: Arc<RequestContext>,
        request: v1::GenerateRequest,
        original_resume_token: Option<ResumeToken>,
        delivery: Delivery,
        cancel: Option<&CancellationToken>,
    ) -> Result<GenerationStream> {
        let choices = request::choices(&request, delivery)?;
        if request.explain {
            context.call.access.check_admin("explain")?;
        }
        let size = RequestSize::of_generate(&request).with_images(&context.images);
        let call = &context.call;
        let shared = Arc::clone(&context);
        let max_unread_tokens = self.max_unread.div_ceil(call.prompts);
        let preparing = self.compute(call, size, move || {
            prepare(&shared, request, original_resume_token, choices, max_unread_tokens)
        });
        let Prepared { submission, mut renderer, resume_token, charge } = preparing.await?;
        let submission = Arc::new(submission);
        let rescores = rescore::is_needed(generation_of(&submission.job));
        let _lease = rescores.then(|| self.fleet.lease(&context.model));
        if rescores {
            self.rescore(&context, &submission, &mut renderer, cancel).await?;
        }
        let media = submission.job.media.clone();
        // A request that was rescored has passed admission with that job.
        let is_admitted = rescores || call.is_admitted;
        let mut handle = self.submit_job(Arc::unwrap_or_clone(submission), is_admitted).await?;
        let placement = cancelling(cancel, handle.canceller.clone(), handle.placed()).await?;
        let mut events = GenerationStream::new(handle, renderer, context, media, charge);
        events.start(resume_token, placement.fingerprint, placement.candidates);
        Ok(events)
    }
}
