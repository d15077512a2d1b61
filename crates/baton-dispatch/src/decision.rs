//! What the dispatcher tells its driver to do.

use std::time::Duration;

use baton_core::{Error, Priority};

/// Names an admitted request. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket {
    /// Rises with the time of arrival.
    pub(crate) serial: u64,
    pub(crate) pool: u64,
}

/// Names one link to a worker. Never reused, so a worker that links again has another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId {
    pub(crate) serial: u64,
    pub(crate) pool: u64,
    pub(crate) slot: u16,
}

/// One thing to do. Decisions must be carried out in their order.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// Send a request to a worker, with the tokens that it has so far.
    Start(Start),
    /// Cancel a job on a draining worker. The request's next start follows.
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
    /// The worker is draining, and is to accept the job since no other can take it over.
    pub even_if_draining: bool,
    /// With [`Request::explain`](crate::Request::explain): the chosen worker, then the next cheapest.
    pub candidates: Vec<Candidate>,
}

/// How one worker looked for one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// Which worker.
    pub worker: WorkerId,
    /// The prompt tokens that it has cached, or is about to.
    pub cached_tokens: u32,
    /// How long its first token would take from now.
    pub first_token: Duration,
    /// What placement minimises.
    pub cost: Duration,
}

/// Converts an estimate, which a worker's odd figures could have made negative, huge or NaN.
pub(crate) fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.min(1e9)).unwrap_or_default()
}
