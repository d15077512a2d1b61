//! Makes the first failure of any thread stop all the others.

use std::sync::mpsc::SyncSender;
use std::sync::{Mutex, OnceLock, PoisonError};

use baton_engine::DeviceError;

use super::rank::Reply;

type Aborter = Box<dyn Fn() + Send + Sync>;

/// Spreads the first failure to every rank and to the engine's thread, so that none waits for a thread that has
/// stopped.
pub(super) struct Alarm {
    cause: OnceLock<DeviceError>,
    aborters: Mutex<Vec<Aborter>>,
    host: SyncSender<Reply>,
}

impl Alarm {
    pub(super) fn new(host: SyncSender<Reply>) -> Self {
        Self { cause: OnceLock::new(), aborters: Mutex::default(), host }
    }

    /// Returns the first failure, if there has been one.
    pub(super) fn check(&self) -> Result<(), DeviceError> {
        self.cause.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Registers a function to call on the first failure. Returns an error if that failure has already happened, as
    /// `aborter` would then never be called.
    pub(super) fn enlist(&self, aborter: Aborter) -> Result<(), DeviceError> {
        self.aborters.lock().unwrap_or_else(PoisonError::into_inner).push(aborter);
        self.check()
    }

    /// Reports a failure, and returns the first one that was reported. Later failures are only its consequences.
    pub(super) fn raise(&self, error: DeviceError) -> DeviceError {
        let cause = self.cause.get_or_init(|| error).clone();
        // If the channel is full, the engine's thread is about to wake anyway.
        let _ = self.host.try_send(Reply::Failed);
        let aborters = std::mem::take(&mut *self.aborters.lock().unwrap_or_else(PoisonError::into_inner));
        for abort in aborters {
            abort();
        }
        cause
    }
}
