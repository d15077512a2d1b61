//! What follows when a request loses its workers: it is handed off, kept apart from other suspects, or
//! failed as the likely cause, so that one request cannot take a fleet down.

use std::time::Duration;

use baton_core::{Error, Reason};

use super::{RETRY_ADVICE, RevisionState};
use crate::WorkerId;

/// A request becomes a *suspect* once this many workers in a row have died while they held it.
const SUSPICIOUS_DEATHS: usize = 2;
/// A request fails once it has lost this many links in a row, whatever the cause.
const MOST_LOST_LINKS: u32 = 5;
/// How long a blamed request waits for one of its workers to link again, which shows that it did not die.
const RELINK_WAIT: Duration = Duration::from_secs(3);

/// How a link ended. Either way the worker is taken to have died, unless the same process links again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkEnd {
    /// The worker closed the link.
    Closed,
    /// The router gave the link up, because it was silent, slow or garbled. Only the jobs that the worker had
    /// accepted count as present at its death, as the others may never have reached it.
    GivenUp,
}

/// What a request has lost since it last gained a token.
#[derive(Debug, Default)]
pub(crate) struct Losses {
    links: u32,
    /// The instances of the workers that died while they held it.
    deaths: Vec<u64>,
    /// Set while the request is blamed for those deaths. It is then not placed, and fails at this time.
    pub(crate) fails_at: Option<Duration>,
}

impl Losses {
    /// Whether the request may be what kills its workers. No two suspects share a worker, so the next death tells
    /// which of them is the cause.
    pub(crate) fn is_suspect(&self) -> bool {
        self.deaths.len() >= SUSPICIOUS_DEATHS
    }

    /// The error of a request that is blamed.
    pub(crate) fn blame(&self) -> Error {
        let count = if self.deaths.len() == SUSPICIOUS_DEATHS { "two" } else { "three" };
        let message = format!(
            "{count} workers in a row died or froze while they held this request, and it gained no token in between; \
             it may be the cause, so do not retry it unchanged"
        );
        Error::new(Reason::Internal, message)
    }
}

impl RevisionState {
    /// Hands a worker's requests off, and returns those that have to fail instead.
    pub(crate) fn remove_worker(&mut self, now: Duration, id: WorkerId, end: LinkEnd) -> Vec<(u64, Error)> {
        let Some(worker) = self.worker_mut(id) else { return Vec::new() };
        let held: Vec<u64> = worker.details.jobs.values().copied().collect();
        let was_switching = worker.details.is_switching;
        // A draining worker is expected to exit.
        if !worker.draining {
            let instance = worker.details.spec.instance;
            let accepted = worker.accepted();
            // An unanswered start may have killed the worker, but not if another worker once accepted the request.
            // It more likely went to a worker that was dead already, as when one machine takes several with it.
            let may_kill_on_arrival = |serial: &u64| {
                end == LinkEnd::Closed && self.entries.get(serial).is_some_and(|entry| !entry.accepted)
            };
            let is_present = |serial: &u64| accepted.contains(serial) || may_kill_on_arrival(serial);
            let present: Vec<u64> = held.iter().copied().filter(is_present).collect();
            self.record_death(now, instance, &present);
        }
        if was_switching {
            self.waits_from = now;
        }
        let mut failures = Vec::new();
        for serial in held {
            self.end_job(serial);
            self.enqueue(now, serial, true);
            let Some(entry) = self.entries.get_mut(&serial) else { continue };
            entry.losses.links += 1;
            if entry.losses.links >= MOST_LOST_LINKS {
                let message = format!(
                    "the link to the request's worker broke {MOST_LOST_LINKS} times in a row, and it gained no \
                     token in between; {RETRY_ADVICE}"
                );
                failures.push((serial, Error::new(Reason::Unavailable, message)));
            }
        }
        self.workers[usize::from(id.number)] = None;
        self.index.clear(id.number);
        self.give_up_prefetches_to(now, id);
        self.fleet_changed(now);
        failures
    }

    /// Counts a worker's death against the `held` requests. If one of them is a suspect and has seen more deaths than
    /// every other, it is blamed.
    fn record_death(&mut self, now: Duration, instance: u64, held: &[u64]) {
        for serial in held {
            if let Some(entry) = self.entries.get_mut(serial) {
                entry.losses.deaths.push(instance);
            }
        }
        let deaths = |serial: &u64| self.entries.get(serial).map_or(0, |entry| entry.losses.deaths.len());
        let most = held.iter().map(deaths).max().unwrap_or(0);
        let likeliest: Vec<&u64> = held.iter().filter(|serial| deaths(serial) == most).collect();
        if let [serial] = likeliest[..]
            && let Some(entry) = self.entries.get_mut(serial)
            && entry.losses.is_suspect()
        {
            entry.losses.fails_at = Some(now + RELINK_WAIT);
        }
    }

    /// Takes back the death of a worker that has linked again.
    pub(crate) fn forget_death(&mut self, instance: u64) {
        for entry in self.entries.values_mut().filter(|entry| entry.losses.deaths.contains(&instance)) {
            entry.losses.deaths.retain(|&dead| dead != instance);
            entry.losses.fails_at = None;
        }
    }
}
