//! The fleet's copy of one job. It follows the job's progress, so that any worker can take the job over.

use std::net::SocketAddr;
use std::sync::Arc;

use baton_core::{Diffusion, Error, Job, JobSpec, PageHash, PageNamer, Reason, Report, Result, Task};
use baton_dispatch::{RETRY_ADVICE, Request, Start, WorkerId};
use baton_proto::link::{Version, wire};
use baton_proto::v1::Candidate;
use tokio::sync::mpsc::error::TrySendError;
use tokio::time::Instant;

use super::handle::{JobOutcome, JobSender, Placement, TokenTimes};
use crate::telemetry::{JobTelemetry, ModelMetrics, RequestRecord};

/// A job, with all that the fleet needs in order to run it.
#[derive(Clone)]
pub(crate) struct Submission {
    pub(crate) job: Job,
    /// The dispatcher's view of the job. The fleet fills in the deadline, and raises the link version to what
    /// the job's fields need.
    pub(crate) request: Request,
    pub(crate) deadline: Option<Instant>,
    pub(crate) request_id: String,
    pub(crate) record: Arc<RequestRecord>,
    pub(crate) metrics: Arc<ModelMetrics>,
    /// The most reports that may wait for the call. One more ends the job with SLOW_CALLER.
    pub(crate) max_unread: usize,
}

pub(super) struct TrackedJob {
    /// The work that remains. Each report updates it, so a start can be made from it at any time.
    spec: JobSpec,
    page_namer: PageNamer,
    /// The oldest link version whose workers can run the job.
    link_version: u32,
    pub(super) deadline: Option<Instant>,
    request_id: String,
    pub(super) telemetry: JobTelemetry,
    /// The worker that the job was last sent to. `None` while the job is in the queue.
    pub(super) worker: Option<WorkerId>,
    /// When the job was last sent to a worker.
    sent_at: Instant,
    /// The workers that were considered then, if the request has `explain`.
    candidates: Vec<Candidate>,
    outcome: JobOutcome,
    sender: JobSender,
}

impl TrackedJob {
    pub(super) fn new(submission: Submission, sender: JobSender) -> (Self, Request) {
        let Submission { job, mut request, deadline, request_id, record, metrics, .. } = submission;
        request.link_version = request.link_version.max(Version::needed_by(&job).0);
        let telemetry = JobTelemetry::new(record, metrics, job.priority);
        let submitted = Instant::now();
        let outcome = JobOutcome {
            submitted,
            placed: None,
            tokens: None,
            cached_tokens: None,
            handoffs: 0,
            fingerprint: (request.resumed_tokens > 0).then(|| request.fingerprint.clone()),
        };
        let tracked = Self {
            page_namer: job.page_namer(),
            link_version: request.link_version,
            spec: job.into_spec(),
            deadline,
            request_id,
            telemetry,
            worker: None,
            sent_at: submitted,
            candidates: Vec::new(),
            outcome,
            sender,
        };
        (tracked, request)
    }

    /// Notes that the job is sent to a worker, and returns the message that starts it from where it stands.
    pub(super) fn start(
        &mut self,
        now: Instant,
        start: &Start,
        address: SocketAddr,
        candidates: Vec<Candidate>,
    ) -> wire::Start {
        self.worker = Some(start.worker);
        self.telemetry.sent(address);
        self.sent_at = now;
        self.candidates = candidates;
        self.spec.priority = start.priority;
        let message = wire::Start {
            request_id: self.request_id.clone(),
            traceparent: self.telemetry.traceparent(),
            version: self.link_version,
            ..wire::Start::new(start.id, &self.spec)
        };
        if start.even_if_draining { message.even_if_draining() } else { message }
    }

    /// Extends `pages`, the hashes of the prompt's whole pages, with those of the first running choice's
    /// output. Other choices have few pages compared with the prompt, and the new worker fetches those when
    /// it starts the job.
    pub(super) fn add_output_pages(&self, pages: &mut Vec<PageHash>, page_tokens: usize) {
        let Task::Generate(generation) = &self.spec.task else { return };
        let Some((_, output)) = generation.running_choices().next() else { return };
        let Some(prompt_tail) = self.spec.prompt.get(pages.len() * page_tokens..) else { return };
        self.page_namer.extend(pages, &[prompt_tail, output].concat(), page_tokens);
    }

    /// Notes that the job has left its worker. `cause` goes into the trace.
    pub(super) fn record_hand_off(&mut self, cause: &'static str) {
        if self.outcome.placed.is_some() {
            self.telemetry.leaving(cause);
        }
        self.worker = None;
    }

    /// Notes that the job's worker refused it or was lost, and that the dispatcher has queued it again.
    pub(super) fn requeue(&mut self) {
        self.record_hand_off("lost");
        self.telemetry.queued();
    }

    /// Handles a report from a worker with this `fingerprint`. Returns whether the job is complete.
    pub(super) fn handle_report(&mut self, now: Instant, report: Report, fingerprint: &str) -> Result<bool> {
        match report {
            Report::Accepted => self.accepted(now, fingerprint),
            Report::Refused => self.requeue(),
            Report::Began { cached_tokens } if self.outcome.cached_tokens.is_none() => {
                self.outcome.cached_tokens = Some(cached_tokens);
                self.telemetry.began(self.spec.prompt.len(), cached_tokens);
            }
            Report::Began { .. } => {}
            // The dispatcher tries another worker, and fails the job when none is left.
            Report::Failed(Error { reason: Reason::BadSource, .. }) => self.requeue(),
            Report::Failed(error) => return Err(error),
            result => {
                let complete = self.advance(now, &result).ok_or_else(|| {
                    Error::new(Reason::Internal, "a worker sent a result that does not belong to the request")
                })?;
                return self.forward(result).map(|()| complete);
            }
        }
        Ok(false)
    }

    fn accepted(&mut self, now: Instant, fingerprint: &str) {
        let common = self.outcome.fingerprint.get_or_insert_with(|| fingerprint.to_owned());
        if common != fingerprint {
            common.clear();
        }
        let Some(placed) = self.sender.placed.take() else {
            self.outcome.handoffs += 1;
            return self.telemetry.handed_off();
        };
        self.outcome.placed = Some(self.sent_at);
        self.telemetry.placed(now, self.sent_at - self.outcome.submitted);
        placed
            .send(Placement { candidates: std::mem::take(&mut self.candidates), fingerprint: common.clone() })
            .ok();
    }

    /// Applies a token, score or embedding to the job. Returns whether it was the job's last, or `None` if
    /// the job could not have produced it next.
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
                self.telemetry.token(now, self.outcome.tokens.map(|times| times.latest));
                let first = self.outcome.tokens.map_or(now, |times| times.first);
                self.outcome.tokens = Some(TokenTimes { first, latest: now });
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

    fn forward(&self, result: Report) -> Result<()> {
        match self.sender.reports.try_send(result) {
            // A call that has dropped its handle has already sent a cancel.
            Ok(()) | Err(TrySendError::Closed(_)) => Ok(()),
            Err(TrySendError::Full(_)) => {
                let max_unread = self.sender.reports.max_capacity();
                let message =
                    format!("the caller fell over {max_unread} tokens behind its stream; {RETRY_ADVICE}");
                Err(Error::new(Reason::SlowCaller, message))
            }
        }
    }

    /// Tells the call how the job ended. A cancelled job ends with `Ok`.
    pub(super) fn end(self, result: Result<()>) {
        let result = result.map_err(|error| self.without_adapter_source(error));
        // The gauges drop first, so that the metrics are right by the time that the caller sees the end.
        drop(self.telemetry);
        self.sender.outcome.send(result.map(|()| self.outcome)).ok();
    }

    /// A worker's error may say where an adapter is stored, which only the operator should see. This logs such an error,
    /// and returns the one for the caller.
    fn without_adapter_source(&self, error: Error) -> Error {
        let source = self.spec.adapter.as_ref().map_or("", |adapter| &adapter.source);
        let problem = if error.reason == Reason::BadSource {
            "no worker can read the request's adapter"
        } else if !source.is_empty() && error.message.contains(source) {
            "a worker cannot load the request's adapter"
        } else {
            return error;
        };
        let _entered = self.telemetry.span().enter();
        tracing::warn!(source, "{error}");
        Error { message: format!("{problem}; the router's log has the cause"), ..error }
    }
}
