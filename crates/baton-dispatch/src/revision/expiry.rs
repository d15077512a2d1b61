//! When a waiting request fails, and what it is told.

use std::time::Duration;

use baton_core::{Error, Reason};

use super::entry::RequestEntry;
use super::{RETRY_ADVICE, RevisionState};
use crate::Request;

impl RevisionState {
    pub(crate) fn next_expiry(&self) -> Option<Duration> {
        Some(self.expiries.first()?.0)
    }

    /// A waiting request whose time is up, and why.
    pub(crate) fn expired(&self, now: Duration) -> Option<(u64, Error)> {
        let &(_, serial) = self.expiries.first().filter(|(expires, _)| *expires <= now)?;
        let entry = self.entries.get(&serial)?;
        let error = if entry.request.deadline.is_some_and(|deadline| deadline <= now) {
            let message = "the deadline passed while the request waited for a worker; allow more time";
            Error::new(Reason::DeadlineExceeded, message)
        } else if entry.losses.fails_at.is_some() {
            entry.losses.blame()
        } else if self.retired && !entry.has_begun() {
            let message = format!(
                "the fleet no longer serves the revision {:?}; pin one that it lists, or none",
                self.name
            );
            Error::new(Reason::RevisionNotFound, message)
        } else if let Some(error) = entry.source_error.as_ref().filter(|_| !self.retired) {
            Error::new(Reason::BadSource, format!("no worker can read the request's adapter: {error}"))
        } else {
            Error::new(Reason::Unavailable, self.lack_of_workers(&entry.request))
        };
        Some((serial, error))
    }

    /// The message for a request that no worker could take. It says what was lacking, and what the caller can do.
    fn lack_of_workers(&self, request: &Request) -> String {
        if self.retired {
            let message = "the fleet no longer serves the model revision that the request was for; send it \
                           again from the start, without resume, to a model that the fleet lists";
            return message.into();
        }
        let wait = self.worker_wait;
        let ready = self.workers().filter(|worker| !worker.draining);
        if !self.has_ready_worker {
            format!("no worker of this model became ready within {wait:?}; once one is, {RETRY_ADVICE}")
        } else if ready.clone().all(|worker| worker.link_version < request.link_version) {
            format!(
                "the request needs version {} of the link, and no worker with it became ready within {wait:?}; \
                 upgrade the workers",
                request.link_version
            )
        } else if request.adapter.is_some()
            && ready.clone().all(|worker| worker.details.spec.adapter_slots == 0)
        {
            format!(
                "no worker with slots for adapters became ready within {wait:?}; once one is, {RETRY_ADVICE}"
            )
        } else {
            format!(
                "no worker whose KV pool holds {} tokens became ready within {wait:?}; once one is, \
                 {RETRY_ADVICE}",
                request.max_length
            )
        }
    }

    /// How long a request waits while no worker can take it. `None` means no limit, while a worker switches its
    /// weights.
    fn longest_wait_of(&self, entry: &RequestEntry) -> Option<Duration> {
        // Only a new request fails at once if no worker can read its adapter. A stream waits, since the worker that
        // had the adapter may link again.
        let is_new = entry.output_tokens == 0 && !entry.request.is_continuation;
        let is_unreadable =
            is_new && entry.source_error.is_some() && !self.workers().any(|worker| entry.can_run_on(worker));
        if self.retired || is_unreadable {
            return Some(Duration::ZERO);
        }
        self.workers().all(|worker| !worker.details.is_switching).then_some(self.worker_wait)
    }

    /// Updates the time at which a waiting request fails. A request that still runs somewhere has no such time.
    pub(crate) fn set_expiry(&mut self, now: Duration, serial: u64) {
        let Some(entry) = self.entries.get(&serial) else { return };
        let any_is_ready = self.has_ready_worker_for(entry);
        let servable = any_is_ready || self.workers().any(|worker| entry.may_go_to(worker, false));
        let stranded_since = if servable { None } else { entry.stranded_since.or(Some(now)) };
        let waits_until =
            stranded_since.and_then(|since| Some(since.max(self.waits_from) + self.longest_wait_of(entry)?));
        // A blamed request must not end with the advice to retry it.
        let given_up = entry.losses.fails_at.or(waits_until);
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        entry.stranded_since = stranded_since;
        let expires =
            entry.request.deadline.into_iter().chain(given_up).min().filter(|_| entry.job.is_none());
        if entry.expires == expires {
            return;
        }
        if let Some(old) = std::mem::replace(&mut entry.expires, expires) {
            self.expiries.remove(&(old, serial));
        }
        self.expiries.extend(expires.map(|expires| (expires, serial)));
    }
}
