//! The public API apart from its transport: validates requests into jobs, and renders their results.

mod complete;
mod compute;
mod diffusion;
mod embed;
mod generate;
mod images;
mod inputs;
mod logprobs;
mod models;
mod prompt;
mod render;
mod request;
mod rerank;
mod rescore;
mod resume;
mod revision;
mod score;
mod size;
mod stream;
mod terms;
mod tools;

use std::sync::Arc;

use baton_core::{Error, Reason, Result, TokenId};

pub(crate) use crate::access::Call;
use crate::fleet::{Fleet, Run, Submission};
use crate::telemetry::Metrics;
pub(crate) use complete::{Completed, CompletedChoice};
use compute::Queues;
use images::Images;
pub(crate) use images::{ImageLoader, ImagePlace};
pub(crate) use logprobs::Logprobs;
pub(crate) use models::SpelledPrompt;
use revision::Wanted;
pub(crate) use size::{Size, event_bytes};
pub(crate) use stream::{Generating, cancelling};
pub(crate) use terms::new_request_id;
use terms::{Asked, Terms};

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) fleet: Fleet,
    metrics: Arc<Metrics>,
    image_loader: Arc<ImageLoader>,
    backlog: usize,
    queues: Arc<Queues>,
    score_windows: score::Windows,
}

impl Api {
    /// `backlog` is the most tokens that may wait for a caller, and `memory` the bytes for work on requests.
    pub(crate) fn new(
        fleet: Fleet,
        metrics: Arc<Metrics>,
        images: ImageLoader,
        backlog: usize,
        memory: usize,
    ) -> Self {
        let (queues, score_windows) = (Arc::new(Queues::new(memory)), score::Windows::new(memory));
        Self { fleet, metrics, image_loader: Arc::new(images), backlog, queues, score_windows }
    }

    /// Hands a job in. A later job of a request that `is_admitted` waits out its refusals, and may go to a
    /// draining worker.
    async fn run(&self, mut submission: Submission, is_admitted: bool) -> Result<Run> {
        if !is_admitted {
            return Ok(self.fleet.submit(submission));
        }
        submission.request.resumes = true;
        submission.request.may_spill = false;
        loop {
            let mut run = self.fleet.submit(submission.clone());
            match run.await_placement().await {
                Ok(()) => return Ok(run),
                Err(error) => tokio::time::sleep(pause_for(error)?).await,
            }
        }
    }
}

fn known_value<E: TryFrom<i32>>(field: &str, value: i32) -> Result<E> {
    E::try_from(value)
        .map_err(|_| Error::invalid(format!("{field} is {value}, which is not one of its values")))
}

/// How long to wait before trying again with a later job of a request that has been admitted.
/// Such a request is slowed by its quota or a full queue, since failing would waste its earlier jobs.
fn pause_for(error: Error) -> Result<std::time::Duration> {
    error.retry_after.filter(|_| matches!(error.reason, Reason::Quota | Reason::Overloaded)).ok_or(error)
}

fn token_ids(numbers: Vec<u32>) -> Vec<TokenId> {
    numbers.into_iter().map(TokenId).collect()
}
