//! What a pool keeps of each request that it has admitted.

use std::time::Duration;

use baton_core::{Error, Priority};

use crate::fair_queue::Place;
use crate::losses::Losses;
use crate::moves::Move;
use crate::refusals::Refusals;
use crate::search::Search;
use crate::worker::Worker;
use crate::{Request, WorkerId};

/// An admitted request. It waits, runs, or does both while it is to leave its worker.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) request: Request,
    pub(crate) place: Place,
    pub(crate) run: Option<Run>,
    /// The output tokens that it has gained through this router.
    pub(crate) output_tokens: u32,
    /// Whether any worker has accepted it.
    pub(crate) accepted: bool,
    pub(crate) losses: Losses,
    pub(crate) refusals: Refusals,
    /// The workers that could not read its adapter, and what the first of them said.
    pub(crate) avoided: Vec<WorkerId>,
    pub(crate) source_error: Option<Error>,
    /// The worker that it was moved off, until another has begun it.
    pub(crate) left: Option<WorkerId>,
    /// Since when it has waited with no worker that could ever take it.
    pub(crate) stranded: Option<Duration>,
    /// Its key in [`Pool::expiries`](crate::pool::Pool::expiries).
    pub(crate) expires: Option<Duration>,
    /// The last search of the index for its prompt.
    pub(crate) search: Option<Search>,
    /// Since when plans have held it back for a busy worker although another was open.
    pub(crate) held_since: Option<Duration>,
}

impl Entry {
    /// Whether its caller has had anything of it, so that it must stay on its revision.
    pub(crate) fn has_begun(&self) -> bool {
        self.accepted || self.request.resumes
    }

    /// Whether the worker could run it, draining or not.
    pub(crate) fn can_run_on(&self, worker: &Worker) -> bool {
        worker.can_run(&self.request) && !self.avoided.contains(&worker.id)
    }

    /// Whether it could run on this worker once that has room. A request that has begun and has no
    /// worker may go to a draining one, if none that can run it is ready or a ready one has refused it.
    pub(crate) fn may_go_to(&self, worker: &Worker, any_is_ready: bool) -> bool {
        let is_last_resort = || {
            let lacks_ready_worker = !any_is_ready || self.refusals.by_ready_worker;
            lacks_ready_worker
                && self.has_begun()
                && self.run.is_none()
                && worker.books.spec.accepts_while_draining
        };
        self.can_run_on(worker) && (!worker.draining || is_last_resort())
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub(crate) slot: u16,
    pub(crate) id: u64,
    pub(crate) priority: Priority,
    /// The service that its tenant was charged for this start.
    pub(crate) charged: f64,
    /// Whether its start named a peer.
    pub(crate) fetches: bool,
    /// Whether its worker has begun this job, and so has its adapter.
    pub(crate) has_begun: bool,
    /// Whether this job has given a token, so that its worker holds all of the request's pages.
    pub(crate) has_token: bool,
    /// A ready worker has refused the request for lack of memory, so it is not moved again.
    pub(crate) stays: bool,
    pub(crate) moving: Move,
}
