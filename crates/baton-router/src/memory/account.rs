//! One request's share of the memory budget.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use baton_core::{Error, Result};
use tokio::time::Instant;

use super::Budget;
use super::status::RequestStatus;

/// Charges reach the budget in whole blocks, so a stream that keeps up with its tokens never takes the
/// budget's lock.
const BLOCK_BYTES: usize = 2 << 10;

/// An account stays open until its last clone and its last charge are dropped.
#[derive(Clone)]
pub(crate) struct Account(Arc<Inner>);

struct Inner {
    budget: Budget,
    id: u64,
    status: Arc<RequestStatus>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.budget.close(self.id);
    }
}

impl Budget {
    /// Opens the account of a new request.
    pub(crate) fn open(&self) -> Account {
        let status = Arc::<RequestStatus>::default();
        let id = self.register(Arc::clone(&status));
        Account(Arc::new(Inner { budget: self.clone(), id, status }))
    }
}

impl Account {
    pub(crate) fn budget(&self) -> &Budget {
        &self.0.budget
    }

    /// Counts `bytes` until the charge is dropped.
    pub(crate) fn charge(&self, bytes: usize) -> Charge {
        Charge::new(self, bytes, false)
    }

    /// Charges for a job. Once the request is being served, its largest job no longer counts when a request
    /// is chosen to be aborted. Its other jobs do, since they may be far more than the workers have taken.
    pub(crate) fn charge_job(&self, bytes: usize) -> Charge {
        Charge::new(self, bytes, true)
    }

    /// Says whether a worker is serving the request. Such a request is among the last to be aborted.
    pub(crate) fn set_served(&self, is_served: bool) {
        self.0.status.is_served.store(is_served, Relaxed);
    }

    /// Sets when the request counts as stalled unless more of its body arrives. This does not apply while it
    /// is being served.
    pub(crate) fn set_input_due(&self, due: Option<Instant>) {
        self.0.status.set_input_due(due);
    }

    /// Says whether the reply is waiting for its caller to read.
    pub(crate) fn set_unread(&self, is_unread: bool) {
        self.0.status.set_unread(is_unread);
    }

    pub(super) fn abort(&self, error: Error) {
        self.0.status.abort(error);
    }

    /// Why the request was aborted, if it was.
    pub(crate) fn abort_error(&self) -> Option<&Error> {
        self.0.status.error.get()
    }

    /// Completes when the request is aborted. The future does not keep the account open.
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
    is_job: bool,
}

impl Charge {
    fn new(account: &Account, bytes: usize, is_job: bool) -> Self {
        let charge = Self { account: account.clone(), bytes: AtomicUsize::new(0), is_job };
        charge.add(bytes);
        charge
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn add(&self, bytes: usize) {
        let before = self.bytes.fetch_add(bytes, Relaxed);
        self.record_change(before, before + bytes);
    }

    pub(crate) fn subtract(&self, bytes: usize) {
        let before = self.bytes.fetch_sub(bytes, Relaxed);
        self.record_change(before, before - bytes);
    }

    pub(crate) fn set(&self, bytes: usize) {
        self.record_change(self.bytes.swap(bytes, Relaxed), bytes);
    }

    /// Raises the charge to at least `bytes`, for a buffer that grows and never shrinks.
    pub(crate) fn raise_to(&self, bytes: usize) {
        let before = self.bytes.fetch_max(bytes, Relaxed);
        self.record_change(before, before.max(bytes));
    }

    fn record_change(&self, before: usize, after: usize) {
        let blocks = (after / BLOCK_BYTES) as isize - (before / BLOCK_BYTES) as isize;
        if blocks != 0 {
            let Inner { budget, id, status, .. } = &*self.account.0;
            if self.is_job {
                status.job_bytes.fetch_max(after, Relaxed);
            }
            budget.record_change(*id, blocks * BLOCK_BYTES as isize);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
