//! Validates a generation and hands it to the fleet.

use std::mem::take;
use std::sync::Arc;

use baton_core::{Generation, Job, Result, Task};
use baton_proto::v1;
use prost::Message;
use tokio_util::sync::CancellationToken;

use super::prompt::{Input, Rendering};
use super::render::{Renderer, Shown};
use super::request::{self, Delivery};
use super::resume::{self, Pins, ResumeToken};
use super::size::{TOKEN_BYTES, generation_bytes};
use super::stream::cancelling;
use super::{Api, Asked, Call, Generating, Size, Terms, Wanted, rescore, tools};
use crate::fleet::Submission;
use crate::memory::Charge;
use crate::telemetry::Operation;

/// A request that is ready to run.
struct Prepared {
    submission: Submission,
    renderer: Renderer,
    token: ResumeToken,
    /// For the job and the renderer.
    charge: Charge,
}

impl Api {
    /// Returns once a worker has taken the generation.
    pub(crate) async fn generate(&self, call: &Call, request: v1::GenerateRequest) -> Result<Generating> {
        self.start(call, request, Delivery::Streamed, None).await
    }

    /// The same, but `cancel` ends the wait for a worker. The choices then end as cancelled.
    pub(crate) async fn generate_unless(
        &self,
        call: &Call,
        request: v1::GenerateRequest,
        cancel: &CancellationToken,
    ) -> Result<Generating> {
        self.start(call, request, Delivery::Streamed, Some(cancel)).await
    }

    pub(super) async fn start(
        &self,
        call: &Call,
        mut request: v1::GenerateRequest,
        delivery: Delivery,
        cancel: Option<&CancellationToken>,
    ) -> Result<Generating> {
        let wanted = Wanted::new(&request.model, &request.revision);
        let first_try = request.resume.as_ref().map(|resume| ResumeToken::parse(&resume.resume_token));
        let model = match &first_try {
            None => self.find(call, &wanted),
            Some(Err(error)) => Err(error.clone()),
            Some(Ok(token)) => {
                if request.request_id.is_empty() {
                    request.request_id.clone_from(&token.request_id);
                }
                self.find_resumed(&wanted, &token.pins)
            }
        };
        let v1::GenerateRequest { priority, ref tenant, ref cache_salt, ref request_id, .. } = request;
        let operation = if request.messages.is_empty() { Operation::TextCompletion } else { Operation::Chat };
        let terms = self.terms(call, model, Asked { operation, priority, tenant, cache_salt, request_id })?;
        let images = terms.watch(self.load_images(call, &terms.model, &mut request.messages)).await?;
        let terms = terms.with_images(images);
        if let Some(Ok(token)) = first_try {
            let resumed = self.submit(Arc::clone(&terms), request, Some(token), delivery, cancel).await;
            return resumed
                .map_err(resume::if_revision_is_gone)
                .inspect_err(|error| terms.record.fail(error));
        }
        self.begin(terms, &wanted, request, |terms, request| {
            self.submit(terms, request, None, delivery, cancel)
        })
        .await
    }

    async fn submit(
        &self,
        terms: Arc<Terms>,
        request: v1::GenerateRequest,
        first_try: Option<ResumeToken>,
        delivery: Delivery,
        cancel: Option<&CancellationToken>,
    ) -> Result<Generating> {
        let choices = request::choices(&request, delivery)?;
        if request.explain {
            terms.call.access.check_admin("explain")?;
        }
        let size = Size::of_generate(&request).with_images(&terms.images);
        let (call, shared) = (&terms.call, Arc::clone(&terms));
        let backlog = self.backlog.div_ceil(call.prompts);
        let preparing =
            self.compute(call, size, move || prepare(&shared, request, first_try, choices, backlog));
        let Prepared { submission, mut renderer, token, charge } = preparing.await?;
        let submission = Arc::new(submission);
        let rescores = rescore::is_needed(generation_of(&submission.job));
        let _lease = rescores.then(|| self.fleet.lease(&terms.model));
        if rescores {
            self.rescore(&terms, &submission, &mut renderer, cancel).await?;
        }
        let media = submission.job.media.clone();
        let is_admitted = rescores || call.is_admitted;
        let mut run = self.run(Arc::unwrap_or_clone(submission), is_admitted).await?;
        let placement = cancelling(cancel, run.canceller.clone(), run.placed()).await?;
        let mut events = Generating::new(run, renderer, terms, media, charge);
        events.start(token, placement.fingerprint, placement.candidates);
        Ok(events)
    }
}

pub(super) fn generation_of(job: &Job) -> &Generation {
    let Task::Generate(generation) = &job.task else { unreachable!("the job was made from a generation") };
    generation
}

fn prepare(
    terms: &Terms,
    mut request: v1::GenerateRequest,
    first_try: Option<ResumeToken>,
    choices: usize,
    backlog: usize,
) -> Result<Prepared> {
    let model = &terms.model;
    let seed = request.sampling.as_ref().and_then(|sampling| sampling.seed);
    let mut pins = first_try.as_ref().map_or_else(|| Pins::new(model, seed), |token| token.pins.clone());
    pins.context_limit = pins.context_limit.min(model.card.context_length);
    let mut generation = request::generation(&request, &pins, model)?;

    let bytes = request.encoded_len();
    let (messages, ids) = (take(&mut request.messages), take(&mut request.prompt_token_ids));
    let input = Input::one_of("prompt, messages and prompt_token_ids", request.prompt.take(), messages, ids)?;
    let rendering = Rendering::of(&request, bytes, pins.context_limit, pins.clock);
    let prompt = Rendering { images: &terms.images, ..rendering }.render(input, model)?;
    let media = terms.images.media(prompt.images);
    if let Some(tool_use) = &mut generation.tools {
        tool_use.described = prompt.describes_tools;
    }
    tools::settle_grammar(&mut generation, &request, model)?;

    let (explain, shown) = (request.explain, Shown::of(&request));
    let mut received = request.resume.take().map(|resume| resume.choices).unwrap_or_default();
    let resumed: usize =
        received.iter().map(|choice| choice.token_ids.len() + choice.unmask_steps.len()).sum();
    let prompt_copies = 1 + usize::from(shown.prompt_tokens);
    let job_bytes =
        generation_bytes(&request, choices) + TOKEN_BYTES * (prompt_copies * prompt.tokens.len() + resumed);
    let mut token = ResumeToken::new(pins, request, &prompt.tokens, &media);
    if let Some(first_try) = first_try {
        first_try.check(&token, seed)?;
        token.fingerprint = first_try.fingerprint;
    }
    token.request_id.clone_from(&terms.request_id);
    if let Some(diffusion) = &mut generation.diffusion {
        diffusion.unmask_steps = received.iter_mut().map(|choice| take(&mut choice.unmask_steps)).collect();
    }
    generation.choices = resume::received(received, choices, &generation, prompt.tokens.len())?;
    generation.reasoning_open = prompt.reasoning_open;

    terms.record.input(prompt.tokens.len());
    terms.record.settings(&generation);
    let job = terms.job(prompt.tokens, media, Task::Generate(Box::new(generation)))?;
    let renderer = Renderer::new(model, &job.prompt, generation_of(&job), shown, prompt.dropped_messages);
    let mut submission = terms.submission(job, backlog);
    submission.request.explain = explain;
    submission.request.fingerprint.clone_from(&token.fingerprint);
    Ok(Prepared { submission, renderer, token, charge: terms.call.account.charge_job(job_bytes) })
}
