//! The log-probs of the tokens that a resumed generation has received. They come out with the bits that the
//! draws had, so `Finished.logprob` is that of an unbroken stream.

use std::future::poll_fn;
use std::sync::Arc;

use baton_core::{Drawn, Generation, Job, Report, Result, Scored, Scoring, Task, TokenId, TokenLogprob};
use tokio_util::sync::CancellationToken;

use super::generate::generation_of;
use super::render::Renderer;
use super::size::TOKEN_BYTES;
use super::{Api, Size, Terms, cancelling};
use crate::fleet::{Progress, Run, Submission};

pub(super) fn is_needed(generation: &Generation) -> bool {
    generation.logprobs.is_some() && generation.running_choices().any(|(_, received)| !received.is_empty())
}

impl Api {
    /// Gives `renderer` the log-probs of the received tokens.
    pub(super) async fn rescore(
        &self,
        terms: &Arc<Terms>,
        resumed: &Arc<Submission>,
        renderer: &mut Renderer,
        cancel: Option<&CancellationToken>,
    ) -> Result<()> {
        let generation = generation_of(&resumed.job);
        // A Score knows neither the pass that revealed a token, nor the penalties and masks that it was drawn under.
        if generation.diffusion.is_some() || generation.processed_logprobs {
            self.replay_received(terms, resumed, renderer, cancel).await
        } else {
            self.score_received(terms, resumed, renderer).await
        }
    }

    async fn score_received(
        &self,
        terms: &Arc<Terms>,
        resumed: &Arc<Submission>,
        renderer: &mut Renderer,
    ) -> Result<()> {
        let call = &terms.call;
        let mut is_admitted = call.is_admitted;
        let choices = generation_of(&resumed.job).running_choices();
        let choices: Vec<_> = choices.filter(|(_, received)| !received.is_empty()).collect();
        // Each job has a copy of the prompt, so only one is made at a time.
        for (choice, received) in choices {
            let job_bytes = TOKEN_BYTES * (resumed.job.prompt.len() + received.len());
            let (terms, resumed) = (Arc::clone(terms), Arc::clone(resumed));
            let scoring =
                self.compute(call, Size::plain(job_bytes), move || scoring(&terms, &resumed.job, choice));
            let scoring = scoring.await?;
            let _charge = call.account.charge(job_bytes + size_of::<Report>() * received.len());
            for report in self.run(scoring, is_admitted).await?.collect().await? {
                if let Report::Scored(Scored { token: Some(TokenLogprob { logprob, .. }), .. }) = report {
                    renderer.add_logprob(choice as usize, logprob);
                }
            }
            is_admitted = true;
        }
        Ok(())
    }

    /// Generates the received tokens again. A choice gets no sum if other tokens come, as they may on a worker
    /// with another fingerprint.
    async fn replay_received(
        &self,
        terms: &Arc<Terms>,
        resumed: &Arc<Submission>,
        renderer: &mut Renderer,
        cancel: Option<&CancellationToken>,
    ) -> Result<()> {
        let (call, generation) = (&terms.call, generation_of(&resumed.job));
        let job_bytes = TOKEN_BYTES * resumed.job.prompt.len() + generation.bytes();
        let replaying = {
            let (terms, resumed) = (Arc::clone(terms), Arc::clone(resumed));
            self.compute(call, Size::plain(job_bytes), move || replay(&terms, &resumed))
        };
        let submission = replaying.await?;
        let _charge = call.account.charge(job_bytes);
        let run = self.run(submission, call.is_admitted).await?;
        cancelling(cancel, run.canceller.clone(), add_replayed(run, generation, renderer)).await
    }
}

/// Adds the log-probs of the tokens that `run` has in common with the resumed `generation`.
async fn add_replayed(mut run: Run, generation: &Generation, renderer: &mut Renderer) -> Result<()> {
    let mut awaited: Vec<&[TokenId]> =
        generation.choices.iter().map(|received| received.as_deref().unwrap_or_default()).collect();
    let mut reports = Vec::new();
    while let Progress::More = poll_fn(|cx| run.poll(cx, &mut reports)).await? {
        for report in reports.drain(..) {
            let Report::Token { choice, drawn, .. } = report else { continue };
            let (choice, Drawn { token, logprob, .. }) = (choice as usize, drawn);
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
fn scoring(terms: &Terms, resumed: &Job, choice: u32) -> Result<Submission> {
    let received = generation_of(resumed).choices[choice as usize].as_deref().unwrap_or_default();
    let scoring = Scoring { first_position: resumed.prompt.len() as u32, ..Scoring::default() };
    let job = terms.job([&resumed.prompt, received].concat(), resumed.media.clone(), Task::Score(scoring))?;
    let mut submission = terms.submission(job, received.len() + 1);
    submission.request.resumes = true;
    Ok(submission)
}

/// The generation from its start, for the choices that have received tokens, and as far as the longest has come.
fn replay(terms: &Terms, resumed: &Submission) -> Result<Submission> {
    let (fingerprint, resumed) = (resumed.request.fingerprint.clone(), &resumed.job);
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
    let backlog = longest * generation.running_choices().count() + 1;
    let job =
        terms.job(resumed.prompt.clone(), resumed.media.clone(), Task::Generate(Box::new(generation)))?;
    let mut submission = terms.submission(job, backlog);
    submission.request.resumes = true;
    submission.request.fingerprint = fingerprint;
    Ok(submission)
}
