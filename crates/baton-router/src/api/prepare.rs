//! Turns a GenerateRequest into a job in two stages: validation, and then the checks and tokens of a resume.

use std::mem::take;

use baton_core::{Generation, Media, Result, Task, TokenId};
use baton_proto::v1;
use prost::Message;

use super::prompt::{Input, PromptOptions};
use super::render::{OutputOptions, Renderer};
use super::request::{self, generation_of};
use super::resume::{self, PinnedSettings, ResumeToken};
use super::size::{TOKEN_BYTES, generation_bytes};
use super::{RequestContext, tools};
use crate::fleet::Submission;
use crate::memory::Charge;

/// A generation that is ready to run.
pub(super) struct Prepared {
    pub(super) submission: Submission,
    pub(super) renderer: Renderer,
    /// The token with which the caller can resume this generation.
    pub(super) resume_token: ResumeToken,
    /// The memory of the job and the renderer.
    pub(super) charge: Charge,
}

/// A request whose settings have been read and whose prompt has been tokenized. Its generation has no choices yet.
struct Validated {
    generation: Generation,
    prompt: Vec<TokenId>,
    media: Vec<Media>,
    dropped_messages: usize,
}

/// Prepares a generation of this many `choices`, of which `max_unread_tokens` may wait for the caller.
/// `original_resume_token` is set if the request resumes a broken stream. This tokenizes, so it belongs in `Api::compute`.
pub(super) fn prepare(
    context: &RequestContext,
    mut request: v1::GenerateRequest,
    original_resume_token: Option<ResumeToken>,
    choices: usize,
    max_unread_tokens: usize,
) -> Result<Prepared> {
    let model = &context.model;
    let pinned = PinnedSettings::for_request(&request, original_resume_token.as_ref(), model);
    let Validated { mut generation, prompt, media, dropped_messages } =
        validate(context, &mut request, &pinned)?;

    let received = request.resume.take().map(|resume| resume.choices).unwrap_or_default();
    let output_options = OutputOptions::of(&request);
    let explain = request.explain;
    let prompt_copies = 1 + usize::from(output_options.prompt_tokens);
    let token_count = prompt_copies * prompt.len() + resume::count_numbers(&received);
    let job_bytes = generation_bytes(&request, choices) + TOKEN_BYTES * token_count;

    let seed = resume::requested_seed(&request);
    let mut resume_token = ResumeToken::new(pinned, request, &prompt, &media);
    resume_token.request_id.clone_from(&context.request_id);
    if let Some(original_resume_token) = original_resume_token {
        resume_token.continue_from(original_resume_token, seed)?;
    }
    resume::start_choices(&mut generation, received, choices, prompt.len())?;

    context.record.set_input_tokens(prompt.len());
    context.record.set_sampling(&generation);
    let job = context.job(prompt, media, Task::Generate(Box::new(generation)))?;
    let renderer = Renderer::new(model, &job.prompt, generation_of(&job), output_options, dropped_messages);
    let mut submission = context.submission(job, max_unread_tokens);
    submission.request.explain = explain;
    submission.request.fingerprint.clone_from(&resume_token.fingerprint);
    Ok(Prepared { submission, renderer, resume_token, charge: context.call.account.charge_job(job_bytes) })
}

/// Reads the request's settings, and takes its input out to tokenize it.
fn validate(
    context: &RequestContext,
    request: &mut v1::GenerateRequest,
    pinned: &PinnedSettings,
) -> Result<Validated> {
    let model = &context.model;
    let mut generation = request::generation(request, pinned, model)?;

    let request_bytes = request.encoded_len();
    let input = Input::one_of(
        "prompt, messages and prompt_token_ids",
        request.prompt.take(),
        take(&mut request.messages),
        take(&mut request.prompt_token_ids),
    )?;
    let options = PromptOptions::of(request, request_bytes, pinned.context_limit, pinned.clock);
    let prompt = PromptOptions { images: &context.images, ..options }.render(input, model)?;

    generation.reasoning_open = prompt.reasoning_open;
    if let Some(tool_use) = &mut generation.tools {
        tool_use.described = prompt.describes_tools;
    }
    tools::prepare_grammar(&mut generation, request, model)?;
    Ok(Validated {
        generation,
        prompt: prompt.tokens,
        media: context.images.media(prompt.images),
        dropped_messages: prompt.dropped_messages,
    })
}
