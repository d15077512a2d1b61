//! What one request holds of the budget.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use baton_core::{Error, Result};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Budget;
use super::eviction::{Candidate, Standing};

/// Charges are booked in whole blocks, so a stream that keeps up with its tokens never locks the budget.
const BLOCK_BYTES: usize = 2 << 10;
/// A request counts as stalled once it has waited this long for its caller to send or to read.
pub(crate) const STALLED_AFTER: Duration = Duration::from_secs(1);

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
    /// The size of its largest job.
    job_bytes: AtomicUsize,
    /// While its body is open, when it counts as stalled unless more comes.
    input_due: Mutex<Option<Instant>>,
    /// Set while the caller has yet to take the latest part of the reply.
    unread_since: Mutex<Option<Instant>>,
    /// Set just before `aborted` is cancelled.
    error: OnceLock<Error>,
    aborted: CancellationToken,
}

fn lock(time: &Mutex<Option<Instant>>) -> MutexGuard<'_, Option<Instant>> {
    time.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Status {
    /// How a request that holds `bytes` stands when the budget is full.
    pub(super) fn candidate(&self, id: u64, bytes: isize, now: Instant) -> Candidate {
        let is_served = self.is_served.load(Relaxed);
        let input_due = lock(&self.input_due).filter(|&due| !is_served && due <= now);
        let standing = match self.overdue_read(now).or(input_due) {
            Some(since) => Standing::Stalled { since },
            None if is_served => Standing::Running,
            None => Standing::Waiting,
        };
        let job_bytes = if is_served { self.job_bytes.load(Relaxed) } else { 0 };
        Candidate { id, standing, bytes, weight: bytes - job_bytes as isize }
    }

    pub(super) fn is_unread(&self, now: Instant) -> bool {
        self.overdue_read(now).is_some()
    }

    /// When the caller should have read on, if that time has passed.
    fn overdue_read(&self, now: Instant) -> Option<Instant> {
        lock(&self.unread_since).map(|since| since + STALLED_AFTER).filter(|&due| due <= now)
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
        Charge::new(self, bytes, false)
    }

    /// The same for a job. Once the request is served, its largest job is no reason to abort it. Its other jobs
    /// are, since they may be far more than the workers have taken.
    pub(crate) fn charge_job(&self, bytes: usize) -> Charge {
        Charge::new(self, bytes, true)
    }

    /// A request that is being served is among the last to be aborted.
    pub(crate) fn set_served(&self, is_served: bool) {
        self.0.status.is_served.store(is_served, Relaxed);
    }

    /// Says when the request, unless it is being served, counts as stalled for want of input.
    pub(crate) fn set_input_due(&self, due: Option<Instant>) {
        *lock(&self.0.status.input_due) = due;
    }

    /// Says whether the reply is waiting for its caller.
    pub(crate) fn set_unread(&self, is_unread: bool) {
        *lock(&self.0.status.unread_since) = is_unread.then(Instant::now);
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
            let Inner { budget, id, status, .. } = &*self.account.0;
            if self.is_job {
                status.job_bytes.fetch_max(after, Relaxed);
            }
            budget.book(*id, blocks * BLOCK_BYTES as isize);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
