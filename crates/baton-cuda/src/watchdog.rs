//! Every wait for a card or a rank goes through here, so that none outlasts a failure.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use baton_engine::DeviceError;

use crate::Result;

/// The interval at which a wait polls. It must poll, since the driver's own waits cannot be interrupted. With
/// step-ahead the card already has its next step queued, so the delay costs nothing.
const POLL: Duration = Duration::from_micros(20);
const BARRIER_POLL: Duration = Duration::from_millis(1);
/// Connecting gets this many times the usual time limit, since NCCL takes far longer to connect many cards than any
/// step takes.
const CONNECTING_FACTOR: u32 = 4;

/// An NCCL communicator, as the watchdog sees it.
pub(crate) trait Watched: Send + Sync {
    /// Fails if a queued operation has failed.
    fn check(&self) -> Result<()>;
    /// Starts to end the operations in flight, without waiting for that.
    fn start_abort(self: Arc<Self>);
}

/// Times every wait, and fails all ranks together when one fails. The ranks of one worker share it.
pub(crate) struct Watchdog {
    stuck_after: Duration,
    cause: OnceLock<DeviceError>,
    communicators: Mutex<Vec<Weak<dyn Watched>>>,
    arrivals: AtomicUsize,
}

impl Watchdog {
    pub(crate) fn new(stuck_after: Duration) -> Arc<Self> {
        Arc::new(Self {
            stuck_after,
            cause: OnceLock::new(),
            communicators: Mutex::default(),
            arrivals: AtomicUsize::new(0),
        })
    }

    pub(crate) fn watch(&self, communicator: Weak<dyn Watched>) {
        self.communicators.lock().unwrap_or_else(PoisonError::into_inner).push(communicator);
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.cause.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Aborts every rank's communicator, and makes every wait fail from now on. Returns the first error that was
    /// reported, which may be earlier than `error`.
    pub(crate) fn fail(&self, error: DeviceError) -> DeviceError {
        let cause = self.cause.get_or_init(|| error).clone();
        let watched = std::mem::take(&mut *self.communicators.lock().unwrap_or_else(PoisonError::into_inner));
        for communicator in watched.iter().filter_map(Weak::upgrade) {
            communicator.start_abort();
        }
        cause
    }

    /// Polls `done` until it returns true. Fails if any rank has failed, or if the time limit passes. `card` is for
    /// the message.
    pub(crate) fn wait(&self, card: usize, done: impl Fn() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        let poll = || loop {
            self.check()?;
            if done()? {
                // An abort also ends the card's work, but with wrong results, so the failure must be checked again.
                return self.check();
            }
            self.check_communicators()?;
            if start.elapsed() > self.stuck_after {
                return Err(DeviceError(format!(
                    "GPU {card} did not finish its work in {:?}; it or another rank is stuck, so check nvidia-smi",
                    self.stuck_after
                )));
            }
            thread::sleep(POLL);
        };
        poll().map_err(|error| self.fail(error))
    }

    /// Runs NCCL calls that block the host until the other ranks make them too. Nothing can interrupt such calls,
    /// so they run on a thread of their own, which is abandoned after a failure or a timeout.
    pub(crate) fn connect<T: Send + 'static>(
        &self,
        calls: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let start = Instant::now();
        let timeout = self.stuck_after.saturating_mul(CONNECTING_FACTOR);
        let (sender, outcome) = mpsc::channel();
        let thread = thread::Builder::new().name("baton-nccl-connect".into());
        let spawned = thread.spawn(move || drop(sender.send(calls())));
        let wait = || {
            spawned.map_err(|error| DeviceError(format!("cannot start a thread for NCCL: {error}")))?;
            loop {
                match outcome.recv_timeout(BARRIER_POLL) {
                    Ok(result) => return result,
                    Err(RecvTimeoutError::Timeout) if start.elapsed() < timeout => self.check()?,
                    Err(_) => {
                        let advice =
                            "NCCL_DEBUG=INFO shows where it stops, and --stuck-seconds gives it longer";
                        return Err(DeviceError(format!(
                            "NCCL did not connect the GPUs in {timeout:?}; {advice}"
                        )));
                    }
                }
            }
        };
        wait().map_err(|error| self.fail(error))
    }

    /// Waits until all `ranks` have called this. Allocating memory can wait for other cards, so it would deadlock
    /// with a collective that is waiting for this rank. A barrier keeps the two apart.
    pub(crate) fn barrier(&self, ranks: usize) -> Result<()> {
        let everyone = (self.arrivals.fetch_add(1, Ordering::SeqCst) + 1).next_multiple_of(ranks);
        while self.arrivals.load(Ordering::SeqCst) < everyone {
            self.check()?;
            thread::sleep(BARRIER_POLL);
        }
        Ok(())
    }

    fn check_communicators(&self) -> Result<()> {
        // The list is read by index, so that no communicator is dropped while the lock is held.
        let nth =
            |index| self.communicators.lock().unwrap_or_else(PoisonError::into_inner).get(index).cloned();
        (0usize..)
            .map_while(nth)
            .filter_map(|weak: Weak<_>| weak.upgrade())
            .try_for_each(|found| found.check())
    }
}
