//! Every wait for a card or a rank goes through here, so that none outlasts a failure.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use baton_engine::DeviceError;

use crate::Result;
use crate::driver::Communicator;

/// A wait polls, as the driver's own waits cannot be interrupted. With step-ahead the card has its
/// next step queued, so this delay costs it nothing.
const POLL: Duration = Duration::from_micros(20);
const MEETING_POLL: Duration = Duration::from_millis(1);
/// NCCL takes far longer to connect many cards than any step does.
const CONNECTING_FACTOR: u32 = 4;

/// Shared by the ranks of one worker.
pub(crate) struct Watchdog {
    stuck_after: Duration,
    cause: OnceLock<DeviceError>,
    communicators: Mutex<Vec<Weak<Communicator>>>,
    arrivals: AtomicUsize,
}

impl Watchdog {
    pub(crate) fn new(stuck_after: Duration) -> Arc<Self> {
        let (cause, communicators, arrivals) = Default::default();
        Arc::new(Self { stuck_after, cause, communicators, arrivals })
    }

    pub(crate) fn watch(&self, communicator: &Arc<Communicator>) {
        self.communicators.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(communicator));
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.cause.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Aborts every rank's communicator and fails every wait. Returns the first cause.
    pub(crate) fn fail(&self, error: DeviceError) -> DeviceError {
        let cause = self.cause.get_or_init(|| error).clone();
        let watched = std::mem::take(&mut *self.communicators.lock().unwrap_or_else(PoisonError::into_inner));
        for communicator in watched.iter().filter_map(Weak::upgrade) {
            drop(communicator.abort());
        }
        cause
    }

    /// Waits until `done`, which asks a card.
    pub(crate) fn wait(&self, card: usize, done: impl Fn() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        let poll = || loop {
            self.check()?;
            if done()? {
                // An abort also ends the work, but with wrong results.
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

    /// Runs NCCL calls that block on the host until the other ranks make them too. Nothing can interrupt
    /// those, so they get a thread, which is left behind after a failure or when the time is up.
    pub(crate) fn connect<T: Send + 'static>(
        &self,
        calls: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (start, patience) = (Instant::now(), self.stuck_after.saturating_mul(CONNECTING_FACTOR));
        let (sender, outcome) = mpsc::channel();
        let thread = thread::Builder::new().name("baton-nccl-connect".into());
        let spawned = thread.spawn(move || drop(sender.send(calls())));
        let wait = || {
            spawned.map_err(|error| DeviceError(format!("cannot start a thread for NCCL: {error}")))?;
            loop {
                match outcome.recv_timeout(MEETING_POLL) {
                    Ok(result) => return result,
                    Err(RecvTimeoutError::Timeout) if start.elapsed() < patience => self.check()?,
                    Err(_) => {
                        let advice =
                            "NCCL_DEBUG=INFO shows where it stops, and --stuck-seconds gives it longer";
                        return Err(DeviceError(format!(
                            "NCCL did not connect the GPUs in {patience:?}; {advice}"
                        )));
                    }
                }
            }
        };
        wait().map_err(|error| self.fail(error))
    }

    /// Waits until all `ranks` have come. Allocating can wait for other cards, so it must not overlap
    /// a collective that is waiting for this rank.
    pub(crate) fn meet(&self, ranks: usize) -> Result<()> {
        let everyone = (self.arrivals.fetch_add(1, Ordering::SeqCst) + 1).next_multiple_of(ranks);
        while self.arrivals.load(Ordering::SeqCst) < everyone {
            self.check()?;
            thread::sleep(MEETING_POLL);
        }
        Ok(())
    }

    fn check_communicators(&self) -> Result<()> {
        // By index, so that no communicator is dropped under the lock.
        let nth =
            |index| self.communicators.lock().unwrap_or_else(PoisonError::into_inner).get(index).cloned();
        (0usize..)
            .map_while(nth)
            .filter_map(|weak: Weak<_>| weak.upgrade())
            .try_for_each(|found| found.check())
    }
}
