//! What is kept of each request that has been admitted.

use std::time::Duration;

use baton_core::{Error, Priority};

use super::losses::Losses;
use super::refusals::Refusals;
use crate::fair_queue::QueueEntry;
use crate::search::PrefixSearch;
use crate::worker::Worker;
use crate::{Request, WorkerId};

/// An admitted request. It waits in the queue or runs on a worker. While it is about to move to another worker, it
/// does both.
#[derive(Debug)]
pub(crate) struct RequestEntry {
    pub(crate) request: Request,
    pub(crate) place: QueueEntry,
    pub(crate) job: Option<PlacedJob>,
    /// The output tokens that it has gained through this router.
    pub(crate) output_tokens: u32,
    /// Whether any worker has accepted it.
    pub(crate) accepted: bool,
    pub(crate) losses: Losses,
    pub(crate) refusals: Refusals,
    /// The workers that could not read its adapter, and what the first of them said.
    pub(crate) avoided: Vec<WorkerId>,
    pub(crate) source_error: Option<Error>,
    /// The worker that the request was moved off, until another worker has begun it.
    pub(crate) left: Option<WorkerId>,
    /// Since when the request has waited with no worker that could ever take it.
    pub(crate) stranded_since: Option<Duration>,
    /// When the request fails if it still waits. This is its key in `RevisionState::expiries`.
    pub(crate) expires: Option<Duration>,
    /// The last search of the index for its prompt.
    pub(crate) search: Option<PrefixSearch>,
    /// Since when plans have held it back for a busy worker although another was open.
    pub(crate) held_since: Option<Duration>,
}

impl RequestEntry {
    /// Whether a worker has accepted the request or it resumes an earlier call. It must then stay on its revision.
    pub(crate) fn has_begun(&self) -> bool {
        self.accepted || self.request.is_continuation
    }

    /// Whether the worker could run it, draining or not.
    pub(crate) fn can_run_on(&self, worker: &Worker) -> bool {
        worker.can_run(&self.request) && !self.avoided.contains(&worker.id)
    }

    /// Whether the request could run on this worker once that has room.
    ///
    /// A draining worker is a last resort, for a request that has begun and has no job. It is used if no ready worker
    /// can run the request, or if a ready worker has refused it.
    pub(crate) fn may_go_to(&self, worker: &Worker, any_is_ready: bool) -> bool {
        let is_last_resort = || {
            let lacks_ready_worker = !any_is_ready || self.refusals.by_ready_worker;
            lacks_ready_worker
                && self.has_begun()
                && self.job.is_none()
                && worker.details.spec.accepts_while_draining
        };
        self.can_run_on(worker) && (!worker.draining || is_last_resort())
    }
}

/// A request's current job on a worker.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PlacedJob {
    pub(crate) worker_number: u16,
    /// The job's id on the link.
    pub(crate) id: u64,
    pub(crate) priority: Priority,
    /// The service that its tenant was charged for this start.
    pub(crate) charged: f64,
    /// Whether the worker was told to fetch the job's pages from a peer.
    pub(crate) fetches: bool,
    /// Whether its worker has begun this job, and so has its adapter.
    pub(crate) has_begun: bool,
    /// Whether this job has given a token, so that its worker holds all of the request's pages.
    pub(crate) has_token: bool,
    /// Set if the job must not be moved again, because a ready worker has refused the request for lack of memory.
    pub(crate) stays: bool,
    pub(crate) moving: Move,
}

/// After this many prefetches, a move goes ahead without another.
const MOST_PREFETCHES: u32 = 3;

/// The progress of a running job's move to another worker.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Move {
    /// The id of the prefetch that the move waits for. The request is not in the queue meanwhile.
    pub(crate) awaited: Option<u64>,
    pub(super) prefetches: u32,
    /// Where the latest prefetch went, once that has ended.
    pub(super) prefetched_to: Option<WorkerId>,
    /// Until this time, the request may go only to `prefetched_to`.
    pub(super) bound_until: Duration,
}

impl Move {
    /// The only worker that the request may go to now, if it is bound to one.
    pub(crate) fn bound_to(&self, now: Duration) -> Option<WorkerId> {
        self.prefetched_to.filter(|_| now < self.bound_until)
    }

    pub(crate) fn wants_prefetch_to(&self, worker: WorkerId) -> bool {
        self.prefetched_to != Some(worker) && self.prefetches < MOST_PREFETCHES
    }
}
