//! Carries the results of a draw to the engine's thread.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use baton_core::Drawn;
use baton_engine::DeviceError;
use baton_model::Receipt;

#[derive(Default)]
pub(super) struct Results {
    pub(super) drawn: Vec<Option<Drawn>>,
    pub(super) hidden: Vec<f32>,
}

/// The results of a draw, which are ready as soon as it returns.
#[derive(Default)]
pub struct CpuReceipt(Arc<Mutex<Results>>);

impl CpuReceipt {
    /// Returns a receipt for the next draw. It reuses the previous receipt's memory, unless the engine still holds
    /// that receipt.
    pub(super) fn next(&mut self) -> Self {
        if Arc::get_mut(&mut self.0).is_none() {
            *self = Self::default();
        }
        Self(self.0.clone())
    }

    pub(super) fn results(&self) -> MutexGuard<'_, Results> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Receipt for CpuReceipt {
    fn wait(
        self,
        drawn: &mut Vec<Option<Drawn>>,
        hidden: &mut Vec<f32>,
    ) -> Result<Option<Duration>, DeviceError> {
        // The caller's old buffers go back to the device for its next draw.
        let mut results = self.results();
        std::mem::swap(drawn, &mut results.drawn);
        std::mem::swap(hidden, &mut results.hidden);
        Ok(None)
    }
}
