//! A model with several revisions. Unpinned requests all go to the preferred one, and spill to another when it is full.

use std::time::Duration;

use baton_core::{Error, Priority, Reason};

use crate::entry::Entry;
use crate::pool::Pool;
use crate::{Dispatcher, Request};

/// A revision is full once requests have had to wait for it for this long, so that a short burst stays together.
const PATIENCE: Duration = Duration::from_millis(250);
/// It is also full if each of its workers runs this many sequences, and [`CROWDING`] times as many as a worker of
/// another revision. Else the first worker of a rolling upgrade would fill all its slots beside idle ones.
const MANY_SEQUENCES: f64 = 32.0;
const CROWDING: f64 = 2.0;

/// The error that sends an unpinned request to another revision. No caller sees it.
pub fn spilled() -> Error {
    Error::new(Reason::RevisionNotFound, "the request's revision is full; send it again")
}

impl Pool {
    fn queued(&self) -> impl Iterator<Item = &Entry> {
        let places = self.queue.classes().iter().flat_map(|class| class.places());
        places.filter_map(|place| self.entries.get(&place.serial))
    }

    fn review_backlog(&mut self, now: Duration) {
        let has_room =
            self.workers().any(|worker| !worker.draining && worker.outlook.has_room(Priority::Standard));
        let is_backed_up =
            !has_room || self.queued().any(|entry| !entry.has_begun() && entry.stranded.is_none());
        self.backed_up_since = is_backed_up.then(|| self.backed_up_since.unwrap_or(now));
    }

    /// The sequences of its quietest worker that keeps generations.
    fn fewest_sequences(&self) -> f64 {
        let keeping = self.workers().filter(|worker| !worker.draining && !worker.hands_off);
        keeping.map(|worker| worker.outlook.running).fold(f64::INFINITY, f64::min)
    }

    fn can_take(&self, request: &Request) -> bool {
        self.workers().any(|worker| worker.can_take(request))
    }
}

impl Dispatcher {
    /// Takes the ready revisions of one model, and says which of them are full. A waiting request that
    /// [may spill](Request::may_spill) fails with [`spilled`] if another revision would serve it better.
    /// The time that this takes grows with the queues.
    pub fn spill(&mut self, now: Duration, revisions: &[&str]) -> Vec<bool> {
        for pool in self.pools.values_mut().filter(|pool| revisions.contains(&pool.revision.as_str())) {
            pool.review_backlog(now);
        }
        let pools: Vec<_> = revisions.iter().map(|revision| self.pool_of(revision)).collect();
        let fewest = pools.iter().flatten().map(|pool| pool.fewest_sequences()).fold(f64::INFINITY, f64::min);
        let is_full = |pool: &Pool| {
            pool.backed_up_since.is_some_and(|since| since + PATIENCE <= now)
                || pool.fewest_sequences() >= MANY_SEQUENCES.max(CROWDING * fewest)
        };
        let with_room: Vec<_> = pools.iter().flatten().filter(|pool| !is_full(pool)).collect();

        let mut spilling = Vec::new();
        for pool in pools.iter().flatten() {
            let is_full = is_full(pool);
            for entry in pool.queued().filter(|entry| entry.request.may_spill && !entry.has_begun()) {
                let has_better = match entry.stranded {
                    Some(_) => pools
                        .iter()
                        .flatten()
                        .any(|other| other.id != pool.id && other.can_take(&entry.request)),
                    None => is_full && with_room.iter().any(|other| other.can_take(&entry.request)),
                };
                spilling.extend(has_better.then(|| pool.ticket(entry.place.serial)));
            }
        }
        let full = pools.iter().map(|pool| pool.is_none_or(is_full)).collect();
        for ticket in spilling {
            self.fail(ticket, spilled());
        }
        full
    }

    fn pool_of(&self, revision: &str) -> Option<&Pool> {
        self.pools.values().find(|pool| pool.revision == revision)
    }
}
