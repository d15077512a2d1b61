//! The public API without its transport: validates requests into jobs, and renders the jobs' results.

mod complete;
mod compute;
mod context;
mod diffusion;
mod embed;
mod generate;
mod images;
mod inputs;
mod logprobs;
mod models;
mod prepare;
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
mod tools;

use std::sync::Arc;

use baton_core::{Error, Reason, Result, TokenId};

pub(crate) use crate::access::Call;
use crate::fleet::{Fleet, JobHandle, Submission};
pub(crate) use complete::{Completed, CompletedChoice};
use compute::WorkQueues;
use context::{CommonFields, RequestContext};
use images::Images;
pub(crate) use images::{ImageLoader, ImagePlace};
pub(crate) use logprobs::Logprobs;
pub(crate) use models::TokenizedPrompt;
use revision::ModelSelector;
pub(crate) use size::{RequestSize, event_bytes};
pub(crate) use stream::{GenerationStream, cancelling};

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) fleet: Fleet,
    image_loader: Arc<ImageLoader>,
    max_unread: usize,
    queues: Arc<WorkQueues>,
    score_budget: score::WindowBudget,
}

impl Api {
    /// `max_unread` is the most tokens that may wait for one caller. `memory` is the bytes for parsing and
    /// tokenizing.
    pub(crate) fn new(fleet: Fleet, images: ImageLoader, max_unread: usize, memory: usize) -> Self {
        Self {
            fleet,
            image_loader: Arc::new(images),
            max_unread,
            queues: Arc::new(WorkQueues::new(memory)),
            score_budget: score::WindowBudget::new(memory),
        }
    }

    /// Submits a job. If its request `is_admitted` already, the job is retried when a quota or a full queue
    /// refuses it, and may go to a draining worker.
    async fn submit_job(&self, mut submission: Submission, is_admitted: bool) -> Result<JobHandle> {
        if !is_admitted {
            return Ok(self.fleet.submit(submission));
        }
        submission.request.is_continuation = true;
        submission.request.may_spill = false;
        loop {
            let mut handle = self.fleet.submit(submission.clone());
            match handle.await_placement().await {
                Ok(()) => return Ok(handle),
                Err(error) => tokio::time::sleep(retry_pause(error)?).await,
            }
        }
    }
}

fn known_value<E: TryFrom<i32>>(field: &str, value: i32) -> Result<E> {
    E::try_from(value)
        .map_err(|_| Error::invalid(format!("{field} is {value}, which is not one of its values")))
}

/// How long to wait before retrying a later job of an admitted request, or the error itself if a retry cannot
/// help. A quota or a full queue only slows such a request, since failing would waste its earlier jobs.
fn retry_pause(error: Error) -> Result<std::time::Duration> {
    error.retry_after.filter(|_| matches!(error.reason, Reason::Quota | Reason::Overloaded)).ok_or(error)
}

fn token_ids(numbers: Vec<u32>) -> Vec<TokenId> {
    numbers.into_iter().map(TokenId).collect()
}
