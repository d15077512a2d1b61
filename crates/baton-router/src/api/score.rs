//! What the model predicted at each position of a prompt.
//!
//! A worker never waits for a caller, and raw logits can come to gigabytes. So a prompt is scored
//! in windows, each a job that starts once the caller has read the last, and finds its prefix cached.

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
use super::render::shown;
use super::size::TOKEN_BYTES;
use super::{Api, Asked, Call, Size, Terms, Wanted, request};
use crate::fleet::{Lease, Progress, Run};
use crate::memory::Charge;
use crate::telemetry::Operation;

/// The most that one window's reports take of the router's memory.
const WINDOW_BYTES: usize = 16 << 20;

/// A quarter of the router's budget, which the running Scores share evenly.
#[derive(Clone)]
pub(super) struct Windows {
    bytes: usize,
    scorers: Arc<AtomicUsize>,
}

impl Windows {
    pub(super) fn new(budget_bytes: usize) -> Self {
        Self { bytes: budget_bytes / 4, scorers: Arc::default() }
    }

    fn next_bytes(&self) -> usize {
        (self.bytes / self.scorers.load(Relaxed)).min(WINDOW_BYTES)
    }
}

struct Scorer {
    api: Api,
    terms: Arc<Terms>,
    /// Every response repeats it.
    revision: String,
    /// The whole prompt's, which is never run as it is.
    job: Arc<Job>,
    /// Its first position is the next to be reported.
    scoring: Scoring,
    /// The tokens of earlier windows, which the tenant has paid for.
    paid_tokens: u32,
    /// The running window and its last position.
    window: Option<(Run, u32)>,
    /// Set while there is a window after that one.
    lease: Option<Lease>,
    reports: VecDeque<Report>,
    /// For the whole prompt's job and a window's.
    _charge: Charge,
}

impl Drop for Scorer {
    fn drop(&mut self) {
        self.api.score_windows.scorers.fetch_sub(1, Relaxed);
    }
}

impl Api {
    /// Returns once a worker has taken the first window.
    pub(crate) async fn score(
        &self,
        call: &Call,
        request: v1::ScoreRequest,
    ) -> Result<impl Stream<Item = Result<v1::ScoreResponse>> + use<>> {
        self.score_with_media(call, request, Vec::new()).await
    }

    /// The same for the prompt of a generation, whose placeholder tokens stand for `media`.
    pub(crate) async fn score_with_media(
        &self,
        call: &Call,
        request: v1::ScoreRequest,
        media: Vec<Media>,
    ) -> Result<impl Stream<Item = Result<v1::ScoreResponse>> + use<>> {
        let v1::ScoreRequest { priority, ref tenant, ref cache_salt, ref request_id, .. } = request;
        let asked = Asked { operation: Operation::Score, priority, tenant, cache_salt, request_id };
        let wanted = Wanted::new(&request.model, &request.revision);
        let terms = self.terms(call, self.find(call, &wanted), asked)?;
        let attempt = |terms, request| self.scorer(terms, request, media.clone());
        let scorer = self.begin(terms, &wanted, request, attempt).await?;
        Ok(futures::stream::try_unfold(scorer, |mut scorer| async {
            let terms = Arc::clone(&scorer.terms);
            Ok(terms.watch(terms.call.in_time(scorer.next())).await?.map(|response| (response, scorer)))
        }))
    }

    /// One whose first window a worker has taken.
    async fn scorer(
        &self,
        terms: Arc<Terms>,
        request: v1::ScoreRequest,
        media: Vec<Media>,
    ) -> Result<Scorer> {
        let (size, shared) = (Size::of_score(&request), Arc::clone(&terms));
        let job =
            Arc::new(self.compute(&terms.call, size, move || whole_job(&shared, request, media)).await?);
        terms.record.input(job.prompt.len());
        let mut scorer = Scorer::new(self.clone(), terms, job);
        scorer.start_window().await?;
        Ok(scorer)
    }
}

fn whole_job(terms: &Terms, request: v1::ScoreRequest, media: Vec<Media>) -> Result<Job> {
    let model = &terms.model;
    let processed = request::filters(&request, model)?;
    let v1::ScoreRequest { prompt, prompt_token_ids, first_position, top_logprobs, raw_logits, .. } = request;
    let scoring = Scoring { first_position: first_position.max(1), top_logprobs, raw_logits, processed };
    let input = Input::one_of("prompt and prompt_token_ids", prompt, Vec::new(), prompt_token_ids)?;
    terms.job(plain_tokens(input, true, model)?, media, Task::Score(scoring))
}

/// The last position of a window that has room up to `last`. Its job takes each image whole or not at all.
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
    fn new(api: Api, terms: Arc<Terms>, job: Arc<Job>) -> Self {
        let Task::Score(scoring) = job.task else { unreachable!("the job was made from a Score") };
        api.score_windows.scorers.fetch_add(1, Relaxed);
        let file_bytes: usize = job.media.iter().map(|item| item.bytes.len()).sum();
        let _charge = terms.call.account.charge_job(2 * TOKEN_BYTES * job.prompt.len() + file_bytes);
        let revision = terms.model.revision();
        Self {
            api,
            terms,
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
        let logits = if raw_logits { self.terms.model.card.vocab_size } else { 0 };
        let position_bytes = size_of::<Report>() + 8 * top_logprobs as usize + 4 * logits as usize;
        let positions = (self.api.score_windows.next_bytes() / position_bytes).max(1);
        let last =
            window_end(&self.job.media, first_position as usize + positions - 1).min(self.job.prompt.len());
        let backlog = last + 2 - first_position as usize;

        let (terms, job, scoring) = (Arc::clone(&self.terms), Arc::clone(&self.job), self.scoring);
        let submission = self.api.compute(&self.terms.call, Size::plain(4 * last), move || {
            // With the token at its last position, which makes one more position that is not passed on.
            let prompt = job.prompt[..job.prompt.len().min(last + 1)].to_vec();
            let media = job.media.iter().filter(|item| extent(&item.spans).start < prompt.len());
            let media = media.cloned().collect();
            Ok(terms.submission(terms.job(prompt, media, Task::Score(scoring))?, backlog))
        });
        let mut submission = submission.await?;
        let paid_tokens = std::mem::replace(&mut self.paid_tokens, submission.request.prompt_tokens);
        submission.request.paid_tokens = paid_tokens;
        let mut run = self.api.run(submission, paid_tokens > 0 || self.terms.call.is_admitted).await?;
        run.placed().await?;
        self.lease = (last < self.job.prompt.len()).then(|| self.api.fleet.lease(&self.terms.model));
        self.window = Some((run, last as u32));
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<v1::ScoreResponse>> {
        while self.scoring.first_position as usize <= self.job.prompt.len() {
            let Some((run, last)) = &mut self.window else {
                self.start_window().await?;
                continue;
            };
            match self.reports.pop_front() {
                Some(Report::Scored(scored)) if scored.position <= *last => {
                    self.scoring.first_position = scored.position + 1;
                    return Ok(Some(self.response(scored)));
                }
                Some(_) => {}
                None => {
                    let mut reports = Vec::new();
                    match poll_fn(|cx| run.poll(cx, &mut reports)).await? {
                        Progress::More => self.reports = reports.into(),
                        Progress::Over(_) => self.window = None,
                    }
                }
            }
        }
        self.terms.record.succeed();
        Ok(None)
    }

    fn response(&self, Scored { position, token, top, logits }: Scored) -> v1::ScoreResponse {
        let shown = |logprob| shown(self.terms.model.text.tokenizer(), logprob);
        v1::ScoreResponse {
            position,
            token: token.map(shown),
            top: top.into_iter().map(shown).collect(),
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
