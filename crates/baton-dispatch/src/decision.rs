//! What the dispatcher tells its driver to do.

use std::time::Duration;

use baton_core::{Error, PageHash, Priority};

use crate::Reuse;

/// Identifies an admitted request. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket {
    /// Rises with the time of arrival.
    pub(crate) serial: u64,
    pub(crate) revision_id: u64,
}

/// Identifies one link to a worker. Never reused, so a worker that links again gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId {
    pub(crate) serial: u64,
    pub(crate) revision_id: u64,
    /// The worker's index within its revision. A later worker may reuse it.
    pub(crate) number: u16,
}

/// One thing to do. Decisions must be carried out in their order.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// Send a request to a worker, with the tokens that it has so far.
    Start(Start),
    /// Have a worker copy pages from another, with no job.
    Prefetch(Prefetch),
    /// Cancel a job that is moving. The request's next start follows.
    Cancel {
        /// Where the job runs.
        worker: WorkerId,
        /// The job's [`Start::id`].
        id: u64,
    },
    /// End a request that no worker holds. The dispatcher has already forgotten it.
    Fail {
        /// The request.
        ticket: Ticket,
        /// What to tell its caller.
        error: Error,
    },
}

impl Decision {
    /// Whether it is a prefetch with this worker at either end.
    pub(crate) fn is_prefetch_with(&self, worker: WorkerId) -> bool {
        matches!(self, Self::Prefetch(prefetch) if prefetch.worker == worker || prefetch.peer.worker == worker)
    }
}

/// A request's placement.
#[derive(Clone, Debug, PartialEq)]
pub struct Start {
    /// The request.
    pub ticket: Ticket,
    /// Where it goes.
    pub worker: WorkerId,
    /// The job's id on the link. Never reused.
    pub id: u64,
    /// The class to give the job: the request's own, or a higher one that it has aged into.
    pub priority: Priority,
    /// Asks a draining worker to accept the job all the same, because no other worker can take it over.
    pub even_if_draining: bool,
    /// The worker to fetch its pages from.
    pub peer: Option<Peer>,
    /// With [`Request::explain`](crate::Request::explain): the chosen worker, then the next cheapest.
    pub candidates: Vec<Candidate>,
}

/// A worker to fetch a sequence's pages from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// Which worker.
    pub worker: WorkerId,
    /// How many leading tokens it is expected to hold.
    pub tokens: u32,
}

/// A copy of one sequence's pages. Tell [`Dispatcher::prefetched`](crate::Dispatcher::prefetched) when it has ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Prefetch {
    /// Where the pages go.
    pub worker: WorkerId,
    /// Its id on the link, which no job has.
    pub id: u64,
    /// Where they come from.
    pub peer: Peer,
    /// The whole pages of the prompt.
    pub pages: Vec<PageHash>,
    /// The request that is about to move, whose output the driver adds to `pages`. `None` when a new worker is warmed.
    pub ticket: Option<Ticket>,
}

/// The estimate for one request on one worker, as `explain` reports it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// Which worker.
    pub worker: WorkerId,
    /// The prompt tokens that it would not compute.
    pub cached_tokens: u32,
    /// Where the worker would get those tokens, and any cached tokens of the output.
    pub reuse: Reuse,
    /// The worker that it would fetch from.
    pub peer: Option<WorkerId>,
    /// How long it would copy pages for.
    pub copying: Duration,
    /// How long the request's adapter would take to get into one of its slots.
    pub adapter_load: Duration,
    /// Whether it would only prefill, and hand the request off after its first token.
    pub hands_off: bool,
    /// How long its first token would take from now.
    pub first_token: Duration,
    /// What placement minimises.
    pub cost: Duration,
}

/// Converts an estimate in seconds. A worker's odd figures could have made it negative, huge or NaN.
pub(crate) fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.min(1e9)).unwrap_or_default()
}
