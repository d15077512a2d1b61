//! Makes the first failure of any thread stop all the others.

use std::sync::mpsc::SyncSender;
use std::sync::{Mutex, OnceLock, PoisonError};

use baton_engine::DeviceError;

use super::messages::Reply;

type Aborter = Box<dyn Fn() + Send + Sync>;

/// Spreads the first failure to every rank and to the engine's thread, so that none waits for a thread that has
/// stopped.
pub(super) struct FirstFailure {
    cause: OnceLock<DeviceError>,
    aborters: Mutex<Vec<Aborter>>,
    replies: SyncSender<Reply>,
}

impl FirstFailure {
    pub(super) fn new(replies: SyncSender<Reply>) -> Self {
        Self { cause: OnceLock::new(), aborters: Mutex::default(), replies }
    }

    /// Returns the first failure, if there has been one.
    pub(super) fn check(&self) -> Result<(), DeviceError> {
        self.cause.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Registers a function to call on the first failure. Returns an error if that failure has already happened, as
    /// `aborter` would then never be called.
    pub(super) fn add_aborter(&self, aborter: Aborter) -> Result<(), DeviceError> {
        self.aborters.lock().unwrap_or_else(PoisonError::into_inner).push(aborter);
        self.check()
    }

    /// Reports a failure, and returns the first one that was reported. Later failures are only its consequences.
    pub(super) fn report(&self, error: DeviceError) -> DeviceError {
        let cause = self.cause.get_or_init(|| error).clone();
        // If the channel is full, the engine's thread is about to wake anyway.
        let _ = self.replies.try_send(Reply::Failed);
        let aborters = std::mem::take(&mut *self.aborters.lock().unwrap_or_else(PoisonError::into_inner));
        for abort in aborters {
            abort();
        }
        cause
    }
}
