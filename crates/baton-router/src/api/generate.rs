//! Validates a generation and hands it to the fleet.

use std::mem::{replace, take};
use std::sync::Arc;

use baton_core::{Drawn, Generation, Job, Report, Result, Scored, Scoring, Task, TokenId, TokenLogprob};
use baton_proto::v1;
use prost::Message;

use super::prompt::{Input, Rendering};
use super::render::{Renderer, Shown};
use super::request::{self, Delivery};
use super::resume::{self, Pins, ResumeToken};
use super::size::{TOKEN_BYTES, generation_bytes};
use super::{Api, Asked, Call, Generating, Size, Terms, tools};
use crate::fleet::Submission;
use crate::limits;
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
    /// Starts a generation, which may yet be refused: see [`Generating::placed`].
    pub(crate) async fn generate(&self, call: &Call, request: v1::GenerateRequest) -> Result<Generating> {
        self.start(call, request, Delivery::Streamed).await
    }

    pub(super) async fn start(
        &self,
        call: &Call,
        mut request: v1::GenerateRequest,
        delivery: Delivery,
    ) -> Result<Generating> {
        let first_try = request.resume.as_ref().map(|resume| ResumeToken::parse(&resume.resume_token));
        let model = match &first_try {
            None => self.model(&request.model),
            Some(Err(error)) => Err(error.clone()),
            Some(Ok(token)) => {
                if request.request_id.is_empty() {
                    request.request_id.clone_from(&token.request_id);
                }
                let name = limits::NAME_BYTES.check("model", request.model.len());
                name.and_then(|()| {
                    self.fleet.catalog().borrow().find_revision(&request.model, &token.pins.revision)
                })
            }
        };
        let v1::GenerateRequest { priority, ref tenant, ref cache_salt, ref request_id, .. } = request;
        let operation = if request.messages.is_empty() { Operation::TextCompletion } else { Operation::Chat };
        let terms = self.terms(call, model, Asked { operation, priority, tenant, cache_salt, request_id })?;
        terms.watch(self.submit(&terms, request, first_try.and_then(Result::ok), delivery)).await
    }

    async fn submit(
        &self,
        terms: &Arc<Terms>,
        request: v1::GenerateRequest,
        first_try: Option<ResumeToken>,
        delivery: Delivery,
    ) -> Result<Generating> {
        let choices = request::choices(&request, delivery)?;
        if request.explain {
            terms.call.access.check_admin("explain")?;
        }
        let (call, size, shared) = (&terms.call, Size::of_generate(&request), Arc::clone(terms));
        let backlog = self.backlog.div_ceil(call.prompts);
        let preparing =
            self.compute(call, size, move || prepare(&shared, request, first_try, choices, backlog));
        let Prepared { submission, mut renderer, token, charge } = preparing.await?;
        let submission = Arc::new(submission);
        let is_admitted = self.rescore(terms, &submission, &mut renderer).await?;
        let run = self.run(Arc::unwrap_or_clone(submission), is_admitted).await?;
        Ok(Generating::new(run, renderer, token, Arc::clone(terms), charge))
    }

    /// Finds the log-probs of a resumed generation's received tokens, if they are wanted. A score has the same
    /// bits as the draw had, so the sum comes out as in an unbroken stream. Says if the request is now admitted.
    async fn rescore(
        &self,
        terms: &Arc<Terms>,
        resumed: &Arc<Submission>,
        renderer: &mut Renderer,
    ) -> Result<bool> {
        let (call, generation) = (&terms.call, generation_of(&resumed.job));
        let is_wanted =
            |(_, received): &(u32, &[TokenId])| generation.logprobs.is_some() && !received.is_empty();
        let choices: Vec<_> = generation.running_choices().filter(is_wanted).collect();
        let mut is_admitted = call.is_admitted;
        // Each job has a copy of the prompt, so only one is made at a time.
        for (choice, received) in choices {
            let job_bytes = TOKEN_BYTES * (resumed.job.prompt.len() + received.len());
            let (terms, resumed) = (Arc::clone(terms), Arc::clone(resumed));
            let rescoring =
                self.compute(call, Size::plain(job_bytes), move || rescoring(&terms, &resumed.job, choice));
            let rescoring = rescoring.await?;
            let _charge = call.account.charge(job_bytes + size_of::<Report>() * received.len());
            for report in self.run(rescoring, replace(&mut is_admitted, true)).await?.collect().await? {
                if let Report::Scored(Scored { token: Some(TokenLogprob { logprob, .. }), .. })
                | Report::Token { drawn: Drawn { logprob: Some(logprob), .. }, .. } = report
                {
                    renderer.add_logprob(choice as usize, logprob);
                }
            }
        }
        Ok(is_admitted)
    }
}

fn generation_of(job: &Job) -> &Generation {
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
    let prompt = Rendering::of(&request, bytes, pins.context_limit, pins.clock).render(input, model)?;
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
    let mut token = ResumeToken::new(pins, request, &prompt.tokens);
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
    let job = terms.job(prompt.tokens, Task::Generate(Box::new(generation)))?;
    let renderer = Renderer::new(model, &job.prompt, generation_of(&job), shown, prompt.dropped_messages);
    let mut submission = terms.submission(job, backlog);
    submission.request.explain = explain;
    submission.request.fingerprint.clone_from(&token.fingerprint);
    Ok(Prepared { submission, renderer, token, charge: terms.call.account.charge_job(job_bytes) })
}

fn rescoring(terms: &Terms, resumed: &Job, choice: u32) -> Result<Submission> {
    let received = generation_of(resumed).choices[choice as usize].as_deref().unwrap_or_default();
    let job = if let Some(mut generation) = resumed.diffusion().map(|_| generation_of(resumed).clone())
        && let Some(diffusion) = &mut generation.diffusion
    {
        // A token's log-prob depends on the pass that revealed it, so the passes run again.
        diffusion.unmask_steps.clear();
        generation.choices.fill(None);
        generation.choices[choice as usize] = Some(Vec::new());
        generation.stopping.max_tokens = Some(received.len() as u32);
        terms.job(resumed.prompt.clone(), Task::Generate(Box::new(generation)))?
    } else {
        let scoring = Scoring { first_position: resumed.prompt.len() as u32, ..Scoring::default() };
        terms.job([&resumed.prompt, received].concat(), Task::Score(scoring))?
    };
    let mut submission = terms.submission(job, received.len() + 1);
    submission.request.resumes = true;
    Ok(submission)
}
