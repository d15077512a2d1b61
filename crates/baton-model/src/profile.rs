//! Where a device's time goes, kernel by kernel.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// All launches of one kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KernelTime {
    /// The number of launches.
    pub launches: usize,
    /// Their total running time, without the gaps between them.
    pub time: Duration,
}

/// The time that rank 0's device spends in each kernel, measured only inside [`Self::record`]. Clones share the
/// measurements.
#[derive(Clone, Default)]
pub struct Profile(Arc<Mutex<Option<BTreeMap<String, KernelTime>>>>);

impl Profile {
    /// Measures the kernels of the steps that `work` runs and waits for. Measuring slows the steps, so time whole steps
    /// in a separate run.
    pub fn record<E>(&self, work: impl FnOnce() -> Result<(), E>) -> Result<BTreeMap<String, KernelTime>, E> {
        *self.times() = Some(BTreeMap::new());
        let outcome = work();
        let times = self.times().take().unwrap_or_default();
        outcome.map(|()| times)
    }

    /// Whether a device should measure its kernels now.
    pub fn is_recording(&self) -> bool {
        self.times().is_some()
    }

    /// Counts one launch.
    pub fn add(&self, kernel: &str, time: Duration) {
        if let Some(times) = &mut *self.times() {
            let total = times.entry(kernel.to_owned()).or_default();
            total.launches += 1;
            total.time += time;
        }
    }

    fn times(&self) -> MutexGuard<'_, Option<BTreeMap<String, KernelTime>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
