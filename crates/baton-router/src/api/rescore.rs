//! Recomputes the log-probs of the tokens that a resumed generation had received. They have the same bits as
//! when they were drawn, so `Finished.logprob` equals that of an unbroken stream.

use std::future::poll_fn;
use std::sync::Arc;

use baton_core::{Drawn, Generation, Job, Report, Result, Scored, Scoring, Task, TokenId, TokenLogprob};
use tokio_util::sync::CancellationToken;

use super::render::Renderer;
use super::request::generation_of;
use super::size::TOKEN_BYTES;
use super::{Api, RequestContext, RequestSize, cancelling};
use crate::fleet::{JobHandle, Progress, Submission};

pub(super) fn is_needed(generation: &Generation) -> bool {
    generation.logprobs.is_some() && generation.running_choices().any(|(_, received)| !received.is_empty())
}

impl Api {
    /// Gives `renderer` the log-probs of the received tokens.
    pub(super) async fn rescore(
        &self,
        context: &Arc<RequestContext>,
        resumed: &Arc<Submission>,
        renderer: &mut Renderer,
        cancel: Option<&CancellationToken>,
    ) -> Result<()> {
        let generation = generation_of(&resumed.job);
        // A Score cannot reproduce these: it knows neither the denoising pass that revealed a token, nor the
        // penalties and masks that applied to it.
        if generation.diffusion.is_some() || generation.processed_logprobs {
            self.replay_received(context, resumed, renderer, cancel).await
        } else {
            self.score_received(context, resumed, renderer).await
        }
    }

    async fn score_received(
        &self,
        context: &Arc<RequestContext>,
        resumed: &Arc<Submission>,
        renderer: &mut Renderer,
    ) -> Result<()> {
        let call = &context.call;
        let mut is_admitted = call.is_admitted;
        let choices = generation_of(&resumed.job).running_choices();
        let choices: Vec<_> = choices.filter(|(_, received)| !received.is_empty()).collect();
        // Each job has a copy of the prompt, so only one is made at a time.
        for (choice, received) in choices {
            let job_bytes = TOKEN_BYTES * (resumed.job.prompt.len() + received.len());
            let context = Arc::clone(context);
            let resumed = Arc::clone(resumed);
            let scoring = self.compute(call, RequestSize::plain(job_bytes), move || {
                scoring(&context, &resumed.job, choice)
            });
            let scoring = scoring.await?;
            let _charge = call.account.charge(job_bytes + size_of::<Report>() * received.len());
            for report in self.submit_job(scoring, is_admitted).await?.collect().await? {
                if let Report::Scored(Scored { token: Some(TokenLogprob { logprob, .. }), .. }) = report {
                    renderer.add_logprob(choice as usize, logprob);
                }
            }
            is_admitted = true;
        }
        Ok(())
    }

    /// Generates the received tokens again. If other tokens come, as they may on a worker with another
    /// fingerprint, that choice gets no sum.
    async fn replay_received(
        &self,
        context: &Arc<RequestContext>,
        resumed: &Arc<Submission>,
        renderer: &mut Renderer,
        cancel: Option<&CancellationToken>,
    ) -> Result<()> {
        let call = &context.call;
        let generation = generation_of(&resumed.job);
        let job_bytes = TOKEN_BYTES * resumed.job.prompt.len() + generation.bytes();
        let replaying = {
            let context = Arc::clone(context);
            let resumed = Arc::clone(resumed);
            self.compute(call, RequestSize::plain(job_bytes), move || replay(&context, &resumed))
        };
        let submission = replaying.await?;
        let _charge = call.account.charge(job_bytes);
        let handle = self.submit_job(submission, call.is_admitted).await?;
        cancelling(cancel, handle.canceller.clone(), add_replayed(handle, generation, renderer)).await
    }
}

/// Adds the log-probs of the tokens that the job of `handle` has in common with the resumed `generation`.
async fn add_replayed(mut handle: JobHandle, generation: &Generation, renderer: &mut Renderer) -> Result<()> {
    let mut awaited: Vec<&[TokenId]> =
        generation.choices.iter().map(|received| received.as_deref().unwrap_or_default()).collect();
    let mut reports = Vec::new();
    while let Progress::More = poll_fn(|cx| handle.poll(cx, &mut reports)).await? {
        for report in reports.drain(..) {
            let Report::Token { choice, drawn, .. } = report else { continue };
            let choice = choice as usize;
            let Drawn { token, logprob, .. } = drawn;
            match awaited[choice].split_off_first() {
                Some(&received) if received == token => {
                    renderer.add_logprob(choice, logprob.unwrap_or_default());
                }
                Some(_) => renderer.forget_logprob(choice),
                None => {}
            }
        }
    }
    for (choice, _) in awaited.iter().enumerate().filter(|(_, rest)| !rest.is_empty()) {
        renderer.forget_logprob(choice);
    }
    Ok(())
}

/// A Score of one choice's received tokens.
fn scoring(context: &RequestContext, resumed: &Job, choice: u32) -> Result<Submission> {
    let received = generation_of(resumed).choices[choice as usize].as_deref().unwrap_or_default();
    let scoring = Scoring { first_position: resumed.prompt.len() as u32, ..Scoring::default() };
    let job =
        context.job([&resumed.prompt, received].concat(), resumed.media.clone(), Task::Score(scoring))?;
    let mut submission = context.submission(job, received.len() + 1);
    submission.request.is_continuation = true;
    Ok(submission)
}

/// A job that repeats the generation from its start. It has only the choices that received tokens, and stops
/// at the length of the longest.
fn replay(context: &RequestContext, resumed: &Submission) -> Result<Submission> {
    let fingerprint = resumed.request.fingerprint.clone();
    let resumed = &resumed.job;
    let mut generation = generation_of(resumed).clone();
    let longest = generation.running_choices().map(|(_, received)| received.len()).max().unwrap_or(0);
    for choice in &mut generation.choices {
        *choice = choice.take().filter(|received| !received.is_empty()).map(|_| Vec::new());
    }
    if let Some(diffusion) = &mut generation.diffusion {
        diffusion.unmask_steps.clear();
    }
    generation.logprobs = Some(0);
    generation.stopping.max_tokens = Some(longest as u32);
    generation.stopping.min_tokens = generation.stopping.min_tokens.min(longest as u32);
    let max_unread = longest * generation.running_choices().count() + 1;
    let job =
        context.job(resumed.prompt.clone(), resumed.media.clone(), Task::Generate(Box::new(generation)))?;
    let mut submission = context.submission(job, max_unread);
    submission.request.is_continuation = true;
    submission.request.fingerprint = fingerprint;
    Ok(submission)
}
