//! The fleet's record of one job, from which any worker can take it up.

use std::net::SocketAddr;
use std::sync::Arc;

use baton_core::{Diffusion, Error, Job, JobSpec, PageHash, PageNamer, Reason, Report, Result, Task};
use baton_dispatch::{RETRY_ADVICE, Request, Start, WorkerId};
use baton_proto::link::{Version, wire};
use baton_proto::v1::Candidate;
use tokio::sync::mpsc::error::TrySendError;
use tokio::time::Instant;

use super::run::{Outlet, Placement};
use crate::telemetry::{ModelMetrics, Record, Stages};

/// A job and the terms on which it is to run.
#[derive(Clone)]
pub(crate) struct Submission {
    pub(crate) job: Job,
    /// The fleet fills in its deadline, and raises its link version to what the job's fields need.
    pub(crate) request: Request,
    pub(crate) deadline: Option<Instant>,
    pub(crate) request_id: String,
    pub(crate) record: Arc<Record>,
    pub(crate) metrics: Arc<ModelMetrics>,
    /// The most reports that may wait for the call. One more ends the job.
    pub(crate) backlog: usize,
}

/// How a job went.
pub(crate) struct Outcome {
    pub(crate) submitted: Instant,
    /// When it was sent to the first worker that took it.
    pub(crate) placed: Option<Instant>,
    /// When its first and its latest token came.
    pub(crate) tokens: Option<(Instant, Instant)>,
    /// On the first worker that began it.
    pub(crate) cached_tokens: Option<u32>,
    pub(crate) handoffs: u32,
    /// That of all its workers, or empty if they differ. `None` before the first.
    pub(crate) fingerprint: Option<String>,
}

pub(super) struct Flight {
    /// What is left to do: each report moves it on.
    spec: JobSpec,
    page_namer: PageNamer,
    /// The least that its starts name.
    link_version: u32,
    pub(super) deadline: Option<Instant>,
    request_id: String,
    pub(super) stages: Stages,
    /// Where it was last sent, unless it has come back.
    pub(super) worker: Option<WorkerId>,
    /// The latest start's time and candidates.
    sent: (Instant, Vec<Candidate>),
    outcome: Outcome,
    outlet: Outlet,
}

impl Flight {
    pub(super) fn new(submission: Submission, outlet: Outlet) -> (Self, Request) {
        let Submission { job, mut request, deadline, request_id, record, metrics, .. } = submission;
        request.link_version = request.link_version.max(Version::needed_by(&job).0);
        let stages = Stages::new(record, metrics, job.priority);
        let submitted = Instant::now();
        let outcome = Outcome {
            submitted,
            placed: None,
            tokens: None,
            cached_tokens: None,
            handoffs: 0,
            fingerprint: (request.resumed_tokens > 0).then(|| request.fingerprint.clone()),
        };
        let sent = (submitted, Vec::new());
        (
            Self {
                page_namer: job.page_namer(),
                link_version: request.link_version,
                spec: job.into_spec(),
                deadline,
                request_id,
                stages,
                worker: None,
                sent,
                outcome,
                outlet,
            },
            request,
        )
    }

    /// The message that starts the job from where it stands.
    pub(super) fn start(
        &mut self,
        now: Instant,
        start: &Start,
        address: SocketAddr,
        candidates: Vec<Candidate>,
    ) -> wire::Start {
        self.worker = Some(start.worker);
        self.stages.sent(address);
        self.sent = (now, candidates);
        self.spec.priority = start.priority;
        let (request_id, traceparent) = (self.request_id.clone(), self.stages.traceparent());
        let version = self.link_version;
        let message =
            wire::Start { request_id, traceparent, version, ..wire::Start::new(start.id, &self.spec) };
        if start.even_if_draining { message.even_if_draining() } else { message }
    }

    /// Continues the hashes of the prompt's whole `pages` through the output of the first running choice.
    /// The pages of any other choice are few beside the prompt's, and are fetched at the start.
    pub(super) fn add_output_pages(&self, pages: &mut Vec<PageHash>, page_tokens: usize) {
        let Task::Generate(generation) = &self.spec.task else { return };
        let Some((_, output)) = generation.running_choices().next() else { return };
        let Some(prompt_tail) = self.spec.prompt.get(pages.len() * page_tokens..) else { return };
        self.page_namer.extend(pages, &[prompt_tail, output].concat(), page_tokens);
    }

    /// It is no longer on its worker, for a `cause` that its trace shows.
    pub(super) fn leave(&mut self, cause: &'static str) {
        if self.outcome.placed.is_some() {
            self.stages.moving(cause);
        }
        self.worker = None;
    }

    /// Its worker refused it or was lost, and the dispatcher has queued it again.
    pub(super) fn come_back(&mut self) {
        self.leave("lost");
        self.stages.waiting();
    }

    /// Takes a report from a worker with this fingerprint, and says whether the job is complete.
    pub(super) fn take(&mut self, now: Instant, report: Report, fingerprint: &str) -> Result<bool> {
        match report {
            Report::Accepted => self.accepted(now, fingerprint),
            Report::Refused => self.come_back(),
            Report::Began { cached_tokens } if self.outcome.cached_tokens.is_none() => {
                self.outcome.cached_tokens = Some(cached_tokens);
                self.stages.began(self.spec.prompt.len(), cached_tokens);
            }
            Report::Began { .. } => {}
            // The dispatcher tries another worker, and fails the job when none is left.
            Report::Failed(Error { reason: Reason::BadSource, .. }) => self.come_back(),
            Report::Failed(error) => return Err(error),
            result => {
                let complete = self.advance(now, &result).ok_or_else(|| {
                    Error::new(Reason::Internal, "a worker sent a result that does not belong to the request")
                })?;
                return self.pass_on(result).map(|()| complete);
            }
        }
        Ok(false)
    }

    fn accepted(&mut self, now: Instant, fingerprint: &str) {
        let common = self.outcome.fingerprint.get_or_insert_with(|| fingerprint.to_owned());
        if common != fingerprint {
            common.clear();
        }
        let Some(placed) = self.outlet.placed.take() else {
            self.outcome.handoffs += 1;
            return self.stages.handed_off();
        };
        self.outcome.placed = Some(self.sent.0);
        self.stages.placed(now, self.sent.0 - self.outcome.submitted);
        placed
            .send(Placement { candidates: std::mem::take(&mut self.sent.1), fingerprint: common.clone() })
            .ok();
    }

    /// Whether this result is the last, or `None` if it is not one that can come next.
    fn advance(&mut self, now: Instant, result: &Report) -> Option<bool> {
        self.outcome.placed?;
        match (&mut self.spec.task, result) {
            (Task::Generate(generation), Report::Token { choice, drawn, ending, unmask_step }) => {
                let tokens = generation.choices.get_mut(*choice as usize)?;
                tokens.as_mut()?.push(drawn.token);
                if let Some(Diffusion { unmask_steps, .. }) = &mut generation.diffusion {
                    unmask_steps.resize(unmask_steps.len().max(*choice as usize + 1), Vec::new());
                    unmask_steps[*choice as usize].push((*unmask_step)?);
                }
                self.stages.token(now, self.outcome.tokens.map(|(_, latest)| latest));
                self.outcome.tokens = Some((self.outcome.tokens.map_or(now, |(first, _)| first), now));
                let ended = tokens.take_if(|_| ending.is_some()).is_some();
                Some(ended && generation.running_choices().next().is_none())
            }
            (Task::Generate(generation), Report::Ended { choice, .. }) => {
                generation.choices.get_mut(*choice as usize)?.take()?;
                Some(generation.running_choices().next().is_none())
            }
            (Task::Score(scoring), Report::Scored(scored))
                if scored.position == scoring.first_position.max(1) =>
            {
                scoring.first_position = scored.position + 1;
                Some(scored.position as usize == self.spec.prompt.len())
            }
            (Task::Embed(_), Report::Embedded(_)) => Some(true),
            (Task::Rerank { .. }, Report::Embedded(score)) if score.len() == 1 => Some(true),
            _ => None,
        }
    }

    fn pass_on(&self, result: Report) -> Result<()> {
        match self.outlet.reports.try_send(result) {
            // A call that is gone has sent its cancel.
            Ok(()) | Err(TrySendError::Closed(_)) => Ok(()),
            Err(TrySendError::Full(_)) => {
                let backlog = self.outlet.reports.max_capacity();
                let message =
                    format!("the caller fell over {backlog} tokens behind its stream; {RETRY_ADVICE}");
                Err(Error::new(Reason::SlowCaller, message))
            }
        }
    }

    /// Tells the call how the job ended. A cancelled job ends well.
    pub(super) fn end(self, result: Result<()>) {
        // First, so that the metrics are right by the time that the caller hears.
        drop(self.stages);
        self.outlet.outcome.send(result.map(|()| self.outcome)).ok();
    }
}
