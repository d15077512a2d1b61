//! Derives tracing spans and token counts from the starts and the reports of one link's jobs.
//! It runs in the link's tasks, so tracing costs the step loop nothing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_core::{JobSpec, Report, Task};
use baton_proto::link::wire;
use tracing::field::Empty;
use tracing::{Span, info_span};

use crate::metrics::Metrics;

/// Clones share the jobs: commands add them, and updates end them.
#[derive(Clone)]
pub(super) struct JobTracker {
    jobs: Arc<Mutex<HashMap<u64, TrackedJob>>>,
    metrics: Metrics,
}

struct TrackedJob {
    /// The span of the job's phase: `wait`, then `prefill`, then `decode`. Replacing the span ends it.
    phase: Span,
    span: Span,
    prompt_tokens: u32,
    output_tokens: u32,
    choices_left: usize,
    outcome: &'static str,
}

impl JobTracker {
    pub(super) fn new(metrics: Metrics) -> Self {
        Self { jobs: Arc::default(), metrics }
    }

    fn jobs(&self) -> MutexGuard<'_, HashMap<u64, TrackedJob>> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn start(&self, start: &wire::Start, spec: &JobSpec) {
        let prompt_tokens = spec.prompt.len() as u32;
        let span = info_span!(
            parent: None,
            "job",
            otel.kind = "server",
            otel.status_code = Empty,
            "error.type" = Empty,
            baton.outcome = Empty,
            baton.prompt_tokens = i64::from(prompt_tokens),
            baton.cached_tokens = Empty,
            baton.output_tokens = Empty,
        );
        baton_edge::begin_request(&span, &start.request_id, Some(&start.traceparent));
        let choices_left = match &spec.task {
            Task::Generate(generation) => generation.running_choices().count(),
            _ => 1,
        };
        let phase = info_span!(parent: &span, "wait");
        let job =
            TrackedJob { phase, span, prompt_tokens, output_tokens: 0, choices_left, outcome: "cancelled" };
        self.jobs().insert(start.id, job);
    }

    pub(super) fn cancel(&self, id: u64) {
        self.jobs().remove(&id);
    }

    pub(super) fn report(&self, reports: &[(u64, Report)]) {
        let mut jobs = self.jobs();
        for (id, report) in reports {
            if let Some(job) = jobs.get_mut(id)
                && let Some(outcome) = job.record(report, &self.metrics)
            {
                job.outcome = outcome;
                jobs.remove(id);
            }
        }
    }
}

impl TrackedJob {
    /// Records a report, and gives the job's outcome if this is the job's last report.
    fn record(&mut self, report: &Report, metrics: &Metrics) -> Option<&'static str> {
        let ends_a_choice = match report {
            Report::Accepted => false,
            Report::Refused => return Some("refused"),
            Report::Failed(error) => {
                self.span.record("otel.status_code", "error").record("error.type", error.reason.name());
                return Some("failed");
            }
            Report::Began { cached_tokens } => {
                let cached_tokens = self.prompt_tokens.min(*cached_tokens);
                metrics.prompt_tokens.inc_by(self.prompt_tokens.into());
                metrics.cached_tokens.inc_by(cached_tokens.into());
                self.span.record("baton.cached_tokens", i64::from(cached_tokens));
                self.phase = info_span!(parent: &self.span, "prefill");
                false
            }
            Report::Token { ending, .. } => {
                if self.output_tokens == 0 {
                    self.phase = info_span!(parent: &self.span, "decode");
                }
                self.output_tokens += 1;
                metrics.output_tokens.inc();
                ending.is_some()
            }
            Report::Scored(scored) => scored.position == self.prompt_tokens,
            Report::Ended { .. } | Report::Embedded(_) => true,
        };
        self.choices_left -= usize::from(ends_a_choice).min(self.choices_left);
        (self.choices_left == 0).then_some("ok")
    }
}

impl Drop for TrackedJob {
    fn drop(&mut self) {
        let Self { prompt_tokens, output_tokens, outcome, .. } = *self;
        self.span.record("baton.outcome", outcome).record("baton.output_tokens", i64::from(output_tokens));
        tracing::debug!(parent: &self.span, outcome, prompt_tokens, output_tokens, "a job has ended");
    }
}
