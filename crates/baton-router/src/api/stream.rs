//! A running generation, as the stream of its events.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use baton_core::{Media, Report, Result};
use baton_proto::v1::generate_response::Event;
use baton_proto::v1::{self, FinishReason};
use futures::Stream;
use tokio_util::sync::CancellationToken;

use super::Terms;
use super::render::Renderer;
use super::resume::ResumeToken;
use super::revision::shown_fingerprint;
use super::size::{TOKEN_BYTES, event_bytes};
use crate::fleet::{Canceller, Outcome, Progress, Run};
use crate::memory::Charge;

/// After rendering this many bytes of events at once, other tasks get to run.
const YIELD_AFTER_BYTES: usize = 64 << 10;

/// Tokens are rendered when the caller is ready for them, so one that is behind gets larger Deltas.
/// Dropping it cancels the generation.
pub(crate) struct Generating {
    run: Run,
    renderer: Renderer,
    pub(super) terms: Arc<Terms>,
    /// That of its prompt.
    pub(super) media: Vec<Media>,
    /// Empty between polls, and kept for its buffer.
    reports: Vec<Report>,
    events: VecDeque<Event>,
    over: bool,
    /// For the job, which grows by each token.
    job_charge: Charge,
    events_charge: Charge,
}

impl Generating {
    pub(super) fn new(
        run: Run,
        renderer: Renderer,
        terms: Arc<Terms>,
        media: Vec<Media>,
        job_charge: Charge,
    ) -> Self {
        let (reports, events, events_charge) = (Vec::new(), VecDeque::new(), terms.call.account.charge(0));
        Self { run, renderer, terms, media, reports, events, over: false, job_charge, events_charge }
    }

    /// Adds the Started, once a worker with this fingerprint has taken the generation.
    pub(super) fn start(
        &mut self,
        mut token: ResumeToken,
        fingerprint: String,
        candidates: Vec<v1::Candidate>,
    ) {
        // The token keeps the worker's own fingerprint, by which a resumed stream finds an equal worker.
        token.fingerprint = fingerprint;
        let model = &self.terms.model;
        self.events.push_back(Event::Started(v1::Started {
            request_id: self.terms.request_id.clone(),
            model: model.name().to_owned(),
            revision: model.revision(),
            seed: token.pins.seed,
            resume_token: token.text(),
            candidates,
            fingerprint: shown_fingerprint(model, &token.fingerprint),
            ..self.renderer.started()
        }));
    }

    /// What makes the choices that are still open end as cancelled.
    pub(crate) fn canceller(&self) -> Canceller {
        self.run.canceller.clone()
    }

    fn render(&mut self) {
        self.job_charge.add(TOKEN_BYTES * self.reports.len());
        self.renderer.render(self.reports.drain(..), &mut self.events);
        self.events_charge.set(self.events.iter().map(event_bytes).sum());
    }

    fn close(&mut self, mut outcome: Outcome) {
        outcome.fingerprint = outcome.fingerprint.map(|own| shown_fingerprint(&self.terms.model, &own));
        self.renderer.close(outcome, self.terms.call.arrived, &mut self.events);
        let reasons = || self.renderer.finish_reasons();
        let name =
            |reason: FinishReason| reason.as_str_name().trim_start_matches("FINISH_REASON_").to_lowercase();
        self.terms.record.finish_reasons(reasons().map(name).collect());
        if reasons().all(|reason| reason != FinishReason::Cancelled) {
            self.terms.record.succeed();
        }
    }
}

impl Stream for Generating {
    type Item = Result<Event>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        while this.events.is_empty() && !this.over {
            this.events_charge.set(0);
            let progress = ready!(this.run.poll(cx, &mut this.reports));
            this.over = !matches!(progress, Ok(Progress::More));
            match progress.inspect_err(|error| this.terms.record.fail(error))? {
                Progress::More => this.render(),
                Progress::Over(outcome) => this.close(outcome),
            }
            if this.events_charge.bytes() > YIELD_AFTER_BYTES {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        Poll::Ready(this.events.pop_front().map(Ok))
    }
}

/// Runs `work` to its end, and has `canceller` cancel its job if `cancel` fires before that.
pub(crate) async fn cancelling<T>(
    cancel: Option<&CancellationToken>,
    canceller: Canceller,
    work: impl Future<Output = T>,
) -> T {
    let Some(cancel) = cancel else { return work.await };
    let watching = async {
        cancel.cancelled().await;
        canceller.cancel();
        std::future::pending().await
    };
    tokio::select! {
        biased;
        never = watching => never,
        output = work => output,
    }
}
