//! Score: what the model predicted at each position of a prompt.
//!
//! A worker never waits for a caller, and raw logits can come to gigabytes. So a prompt is scored in windows.
//! Each window is a job that starts once the caller has read the one before, and finds its prefix in the
//! cache.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use baton_core::{Job, Media, Report, Result, Scored, Scoring, Task};
use baton_proto::v1;
use futures::Stream;

use super::images::extent;
use super::prompt::{Input, plain_tokens};
use super::render::public_logprob;
use super::size::TOKEN_BYTES;
use super::{Api, Call, CommonFields, ModelSelector, RequestContext, RequestSize, request};
use crate::fleet::{JobHandle, Lease, Progress};
use crate::memory::Charge;
use crate::telemetry::Operation;

/// The most router memory that the reports of one window may take.
const WINDOW_BYTES: usize = 16 << 20;

/// The memory for windows: a quarter of the router's budget, shared evenly by the running Scores.
#[derive(Clone)]
pub(super) struct WindowBudget {
    bytes: usize,
    scorers: Arc<AtomicUsize>,
}

impl WindowBudget {
    pub(super) fn new(budget_bytes: usize) -> Self {
        Self { bytes: budget_bytes / 4, scorers: Arc::default() }
    }

    fn next_bytes(&self) -> usize {
        (self.bytes / self.scorers.load(Relaxed)).min(WINDOW_BYTES)
    }
}

struct Window {
    handle: JobHandle,
    last_position: u32,
}

struct Scorer {
    api: Api,
    context: Arc<RequestContext>,
    /// The model's revision, which every response repeats.
    revision: String,
    /// The job of the whole prompt. It is never submitted; the windows' jobs are cut from it.
    job: Arc<Job>,
    /// The settings of the Score. `first_position` advances to the next position to report.
    scoring: Scoring,
    /// The tokens of earlier windows, which have already been counted against the tenant's quota.
    paid_tokens: u32,
    /// Unset between two windows.
    window: Option<Window>,
    /// Keeps the revision in the fleet while another window is still to come.
    lease: Option<Lease>,
    reports: VecDeque<Report>,
    /// The memory of the whole prompt's job and of one window's.
    _charge: Charge,
}

impl Drop for Scorer {
    fn drop(&mut self) {
        self.api.score_budget.scorers.fetch_sub(1, Relaxed);
    }
}

impl Api {
    /// Starts a Score, and returns once a worker has taken its first window.
    pub(crate) async fn score(
        &self,
        call: &Call,
        request: v1::ScoreRequest,
    ) -> Result<impl Stream<Item = Result<v1::ScoreResponse>> + use<>> {
        self.score_with_media(call, request, Vec::new()).await
    }

    /// Like [`Self::score`], for the prompt of a generation whose placeholder tokens stand for `media`.
    pub(crate) async fn score_with_media(
        &self,
        call: &Call,
        request: v1::ScoreRequest,
        media: Vec<Media>,
    ) -> Result<impl Stream<Item = Result<v1::ScoreResponse>> + use<>> {
        let v1::ScoreRequest { priority, ref tenant, ref cache_salt, ref request_id, .. } = request;
        let fields = CommonFields { operation: Operation::Score, priority, tenant, cache_salt, request_id };
        let selector = ModelSelector::new(&request.model, &request.revision);
        let context = RequestContext::begin(call, self.find(call, &selector), fields)?;
        let attempt = |context, request| self.scorer(context, request, media.clone());
        let scorer = self.try_revisions(context, &selector, request, attempt).await?;
        Ok(futures::stream::try_unfold(scorer, |mut scorer| async {
            let context = Arc::clone(&scorer.context);
            Ok(context
                .record_failure(context.call.within_deadline(scorer.next()))
                .await?
                .map(|response| (response, scorer)))
        }))
    }

    /// Makes the scorer of a request, and waits until a worker has taken its first window.
    async fn scorer(
        &self,
        context: Arc<RequestContext>,
        request: v1::ScoreRequest,
        media: Vec<Media>,
    ) -> Result<Scorer> {
        let size = RequestSize::of_score(&request);
        let shared = Arc::clone(&context);
        let job =
            Arc::new(self.compute(&context.call, size, move || whole_job(&shared, request, media)).await?);
        context.record.set_input_tokens(job.prompt.len());
        let mut scorer = Scorer::new(self.clone(), context, job);
        scorer.start_window().await?;
        Ok(scorer)
    }
}

fn whole_job(context: &RequestContext, request: v1::ScoreRequest, media: Vec<Media>) -> Result<Job> {
    let model = &context.model;
    let processed = request::score_filters(&request, model)?;
    let v1::ScoreRequest { prompt, prompt_token_ids, first_position, top_logprobs, raw_logits, .. } = request;
    let scoring = Scoring { first_position: first_position.max(1), top_logprobs, raw_logits, processed };
    let input = Input::one_of("prompt and prompt_token_ids", prompt, Vec::new(), prompt_token_ids)?;
    context.job(plain_tokens(input, true, model)?, media, Task::Score(scoring))
}

/// Moves the end of a window past any image that `last` falls in, since a job must hold an image whole.
fn window_end(media: &[Media], mut last: usize) -> usize {
    for item in media {
        let image = extent(&item.spans);
        if image.contains(&last) {
            last = image.end;
        }
    }
    last
}

impl Scorer {
    fn new(api: Api, context: Arc<RequestContext>, job: Arc<Job>) -> Self {
        let Task::Score(scoring) = job.task else { unreachable!("the job was made from a Score") };
        api.score_budget.scorers.fetch_add(1, Relaxed);
        let file_bytes: usize = job.media.iter().map(|item| item.bytes.len()).sum();
        let _charge = context.call.account.charge_job(2 * TOKEN_BYTES * job.prompt.len() + file_bytes);
        let revision = context.model.revision();
        Self {
            api,
            context,
            revision,
            job,
            scoring,
            paid_tokens: 0,
            window: None,
            lease: None,
            reports: VecDeque::new(),
            _charge,
        }
    }

    async fn start_window(&mut self) -> Result<()> {
        let Scoring { first_position, top_logprobs, raw_logits, .. } = self.scoring;
        let logits = if raw_logits { self.context.model.card.vocab_size } else { 0 };
        let position_bytes = size_of::<Report>() + 8 * top_logprobs as usize + 4 * logits as usize;
        let positions = (self.api.score_budget.next_bytes() / position_bytes).max(1);
        let last =
            window_end(&self.job.media, first_position as usize + positions - 1).min(self.job.prompt.len());
        let max_unread = last + 2 - first_position as usize;

        let context = Arc::clone(&self.context);
        let job = Arc::clone(&self.job);
        let scoring = self.scoring;
        let submission = self.api.compute(&self.context.call, RequestSize::plain(4 * last), move || {
            // The job needs the token at the window's last position in order to score it. That makes the
            // worker report one more position, which is dropped.
            let prompt = job.prompt[..job.prompt.len().min(last + 1)].to_vec();
            let media = job.media.iter().filter(|item| extent(&item.spans).start < prompt.len());
            let media = media.cloned().collect();
            Ok(context.submission(context.job(prompt, media, Task::Score(scoring))?, max_unread))
        });
        let mut submission = submission.await?;
        let paid_tokens = std::mem::replace(&mut self.paid_tokens, submission.request.prompt_tokens);
        submission.request.paid_tokens = paid_tokens;
        let mut handle =
            self.api.submit_job(submission, paid_tokens > 0 || self.context.call.is_admitted).await?;
        handle.placed().await?;
        self.lease = (last < self.job.prompt.len()).then(|| self.api.fleet.lease(&self.context.model));
        self.window = Some(Window { handle, last_position: last as u32 });
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<v1::ScoreResponse>> {
        while self.scoring.first_position as usize <= self.job.prompt.len() {
            let Some(Window { handle, last_position }) = &mut self.window else {
                self.start_window().await?;
                continue;
            };
            match self.reports.pop_front() {
                Some(Report::Scored(scored)) if scored.position <= *last_position => {
                    self.scoring.first_position = scored.position + 1;
                    return Ok(Some(self.response(scored)));
                }
                Some(_) => {}
                None => {
                    let mut reports = Vec::new();
                    match poll_fn(|cx| handle.poll(cx, &mut reports)).await? {
                        Progress::More => self.reports = reports.into(),
                        Progress::Over(_) => self.window = None,
                    }
                }
            }
        }
        self.context.record.succeed();
        Ok(None)
    }

    fn response(&self, Scored { position, token, top, logits }: Scored) -> v1::ScoreResponse {
        let public = |logprob| public_logprob(self.context.model.text.tokenizer(), logprob);
        v1::ScoreResponse {
            position,
            token: token.map(public),
            top: top.into_iter().map(public).collect(),
            logits: logits.into_iter().map(f32::to_le_bytes).collect::<Vec<_>>().into_flattened(),
            revision: self.revision.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use baton_core::{MediaDigest, MediaKind, MediaSpan};

    use super::*;

    #[test]
    fn a_window_never_ends_inside_an_image() {
        let image = |starts: &[u32]| Media {
            kind: MediaKind::Image,
            digest: MediaDigest::of(b""),
            bytes: Arc::default(),
            spans: starts.iter().map(|&start| MediaSpan { start, rows: 1, columns: 2 }).collect(),
        };
        // The second image has two tiles, and the third follows it at once.
        let media = [image(&[2]), image(&[5, 8]), image(&[10])];
        let ends: Vec<_> = (1..14).map(|last| window_end(&media, last)).collect();
        assert_eq!(ends, [1, 4, 4, 4, 12, 12, 12, 12, 12, 12, 12, 12, 13]);
    }
}
