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

use super::RequestContext;
use super::render::Renderer;
use super::resume::ResumeToken;
use super::revision::public_fingerprint;
use super::size::{TOKEN_BYTES, event_bytes};
use crate::fleet::{Canceller, JobHandle, JobOutcome, Progress};
use crate::memory::Charge;

/// After rendering this many bytes of events at once, other tasks get to run.
const YIELD_AFTER_BYTES: usize = 64 << 10;

/// Tokens are rendered only when the caller is ready for them, so a caller that lags gets larger Deltas.
/// Dropping the stream cancels the generation.
pub(crate) struct GenerationStream {
    handle: JobHandle,
    renderer: Renderer,
    pub(super) context: Arc<RequestContext>,
    /// The images of the prompt.
    pub(super) media: Vec<Media>,
    /// Empty between polls. It is a field so that its buffer is reused.
    reports: Vec<Report>,
    events: VecDeque<Event>,
    over: bool,
    /// The memory of the job, which grows with each token.
    job_charge: Charge,
    events_charge: Charge,
}

impl GenerationStream {
    pub(super) fn new(
        handle: JobHandle,
        renderer: Renderer,
        context: Arc<RequestContext>,
        media: Vec<Media>,
        job_charge: Charge,
    ) -> Self {
        let reports = Vec::new();
        let events = VecDeque::new();
        let events_charge = context.call.account.charge(0);
        Self { handle, renderer, context, media, reports, events, over: false, job_charge, events_charge }
    }

    /// Queues the Started event, once a worker with this `fingerprint` has taken the generation.
    pub(super) fn start(
        &mut self,
        mut token: ResumeToken,
        fingerprint: String,
        candidates: Vec<v1::Candidate>,
    ) {
        // The token holds the worker's own fingerprint, so that a resumed stream can prefer a worker that
        // computes alike.
        token.fingerprint = fingerprint;
        let model = &self.context.model;
        self.events.push_back(Event::Started(v1::Started {
            request_id: self.context.request_id.clone(),
            model: model.name().to_owned(),
            revision: model.revision(),
            seed: token.pinned.seed,
            resume_token: token.text(),
            candidates,
            fingerprint: public_fingerprint(model, &token.fingerprint),
            ..self.renderer.started()
        }));
    }

    /// A handle that ends the open choices as cancelled.
    pub(crate) fn canceller(&self) -> Canceller {
        self.handle.canceller.clone()
    }

    fn render(&mut self) {
        self.job_charge.add(TOKEN_BYTES * self.reports.len());
        self.renderer.render(self.reports.drain(..), &mut self.events);
        self.events_charge.set(self.events.iter().map(event_bytes).sum());
    }

    fn close(&mut self, mut outcome: JobOutcome) {
        outcome.fingerprint = outcome.fingerprint.map(|own| public_fingerprint(&self.context.model, &own));
        self.renderer.close(outcome, self.context.call.log.arrived, &mut self.events);
        let reasons = || self.renderer.finish_reasons();
        let name =
            |reason: FinishReason| reason.as_str_name().trim_start_matches("FINISH_REASON_").to_lowercase();
        self.context.record.set_finish_reasons(reasons().map(name));
        if reasons().all(|reason| reason != FinishReason::Cancelled) {
            self.context.record.succeed();
        }
    }
}

impl Stream for GenerationStream {
    type Item = Result<Event>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        while this.events.is_empty() && !this.over {
            this.events_charge.set(0);
            let progress = ready!(this.handle.poll(cx, &mut this.reports));
            this.over = !matches!(progress, Ok(Progress::More));
            match progress.inspect_err(|error| this.context.record.fail(error))? {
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

/// Runs `work` to its end. If `cancel` fires first, the job is cancelled through `canceller`, and `work`
/// still finishes.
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
