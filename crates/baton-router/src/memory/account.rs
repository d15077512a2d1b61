//! What one request holds of the budget.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use baton_core::{Error, Result};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Budget;

/// Charges are booked in whole blocks, so a stream that keeps up with its tokens never locks the budget.
const BLOCK_BYTES: usize = 2 << 10;
/// A reply counts as unread once its caller has taken none of it for this long.
const UNREAD_AFTER: Duration = Duration::from_secs(1);

/// Open until its last clone and its last charge are dropped.
#[derive(Clone)]
pub(crate) struct Account(Arc<Inner>);

struct Inner {
    budget: Budget,
    id: u64,
    status: Arc<Status>,
    has_record: AtomicBool,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.budget.close(self.id);
    }
}

/// What the budget knows of a request, apart from its size.
#[derive(Default)]
pub(super) struct Status {
    is_served: AtomicBool,
    /// Set while the caller has yet to take the latest part of the reply.
    unread_since: Mutex<Option<Instant>>,
    /// Set just before `aborted` is cancelled.
    error: OnceLock<Error>,
    aborted: CancellationToken,
}

impl Status {
    pub(super) fn is_served(&self, now: Instant) -> bool {
        self.is_served.load(Relaxed) && !self.is_unread(now)
    }

    pub(super) fn is_unread(&self, now: Instant) -> bool {
        let since = *self.unread_since.lock().unwrap_or_else(PoisonError::into_inner);
        since.is_some_and(|since| now >= since + UNREAD_AFTER)
    }

    pub(super) fn abort(&self, error: Error) {
        self.error.get_or_init(|| error);
        self.aborted.cancel();
    }
}

impl Account {
    pub(super) fn new(budget: Budget, id: u64, status: Arc<Status>) -> Self {
        Self(Arc::new(Inner { budget, id, status, has_record: false.into() }))
    }

    /// The budget that it is part of.
    pub(crate) fn budget(&self) -> &Budget {
        &self.0.budget
    }

    /// Counts `bytes` until the charge is dropped.
    pub(crate) fn charge(&self, bytes: usize) -> Charge {
        let charge = Charge { account: self.clone(), bytes: AtomicUsize::new(0) };
        charge.add(bytes);
        charge
    }

    /// A request that is being served is among the last to be aborted.
    pub(crate) fn set_served(&self, is_served: bool) {
        self.0.status.is_served.store(is_served, Relaxed);
    }

    /// Says whether the reply is waiting for its caller.
    pub(crate) fn set_unread(&self, is_unread: bool) {
        *self.0.status.unread_since.lock().unwrap_or_else(PoisonError::into_inner) =
            is_unread.then(Instant::now);
    }

    /// Notes that the request's own record will count an abort in the metrics.
    pub(crate) fn set_has_record(&self) {
        self.0.has_record.store(true, Relaxed);
    }

    pub(crate) fn has_record(&self) -> bool {
        self.0.has_record.load(Relaxed)
    }

    pub(super) fn abort(&self, error: Error) {
        self.0.status.abort(error);
    }

    /// Why the request was aborted, if it was.
    pub(crate) fn abort_error(&self) -> Option<&Error> {
        self.0.status.error.get()
    }

    /// Ends when the request is aborted. It does not keep the account open.
    pub(super) fn aborted(&self) -> impl Future<Output = ()> + use<> {
        self.0.status.aborted.clone().cancelled_owned()
    }

    /// Runs `work`, and drops it if the request is aborted.
    pub(crate) async fn unless_aborted<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let output = self.0.status.aborted.run_until_cancelled(work).await;
        match self.abort_error() {
            Some(error) => Err(error.clone()),
            None => Ok(output.expect("only an abort cancels, and it sets the error first")),
        }
    }
}

/// Bytes that count against an account until this is dropped.
pub(crate) struct Charge {
    account: Account,
    bytes: AtomicUsize,
}

impl Charge {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn add(&self, bytes: usize) {
        let before = self.bytes.fetch_add(bytes, Relaxed);
        self.book(before, before + bytes);
    }

    pub(crate) fn subtract(&self, bytes: usize) {
        let before = self.bytes.fetch_sub(bytes, Relaxed);
        self.book(before, before - bytes);
    }

    pub(crate) fn set(&self, bytes: usize) {
        self.book(self.bytes.swap(bytes, Relaxed), bytes);
    }

    /// For a buffer that keeps the size of the most that it has held.
    pub(crate) fn raise_to(&self, bytes: usize) {
        let before = self.bytes.fetch_max(bytes, Relaxed);
        self.book(before, before.max(bytes));
    }

    fn book(&self, before: usize, after: usize) {
        let blocks = (after / BLOCK_BYTES) as isize - (before / BLOCK_BYTES) as isize;
        if blocks != 0 {
            let Inner { budget, id, .. } = &*self.account.0;
            budget.book(*id, blocks * BLOCK_BYTES as isize);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
