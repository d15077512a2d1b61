//! The state of a request that its account and the budget share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use baton_core::Error;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::eviction::{Activity, Candidate};

/// A request counts as stalled once it has waited this long for its caller to send or to read.
pub(crate) const STALLED_AFTER: Duration = Duration::from_secs(1);

/// What the budget knows of a request, apart from its size.
#[derive(Default)]
pub(super) struct RequestStatus {
    pub(super) is_served: AtomicBool,
    /// The size of the request's largest job.
    pub(super) job_bytes: AtomicUsize,
    /// When the request counts as stalled unless more of its body arrives. Set while the body is open.
    input_due: Mutex<Option<Instant>>,
    /// Set while the caller has yet to take the latest part of the reply.
    unread_since: Mutex<Option<Instant>>,
    /// Set just before `aborted` is cancelled.
    pub(super) error: OnceLock<Error>,
    pub(super) aborted: CancellationToken,
}

fn lock(time: &Mutex<Option<Instant>>) -> MutexGuard<'_, Option<Instant>> {
    time.lock().unwrap_or_else(PoisonError::into_inner)
}

impl RequestStatus {
    /// Describes a request that holds `bytes`, for the choice of which request to abort.
    pub(super) fn candidate(&self, id: u64, bytes: isize, now: Instant) -> Candidate {
        let is_served = self.is_served.load(Relaxed);
        let input_due = lock(&self.input_due).filter(|&due| !is_served && due <= now);
        let activity = match self.overdue_read(now).or(input_due) {
            Some(since) => Activity::Stalled { since },
            None if is_served => Activity::Running,
            None => Activity::Waiting,
        };
        let job_bytes = if is_served { self.job_bytes.load(Relaxed) } else { 0 };
        Candidate { id, activity, bytes, weight: bytes - job_bytes as isize }
    }

    pub(super) fn set_input_due(&self, due: Option<Instant>) {
        *lock(&self.input_due) = due;
    }

    pub(super) fn set_unread(&self, is_unread: bool) {
        *lock(&self.unread_since) = is_unread.then(Instant::now);
    }

    pub(super) fn is_unread(&self, now: Instant) -> bool {
        self.overdue_read(now).is_some()
    }

    /// When the reply came to count as stalled because its caller stopped reading, if it has.
    fn overdue_read(&self, now: Instant) -> Option<Instant> {
        lock(&self.unread_since).map(|since| since + STALLED_AFTER).filter(|&due| due <= now)
    }

    pub(super) fn abort(&self, error: Error) {
        self.error.get_or_init(|| error);
        self.aborted.cancel();
    }
}
