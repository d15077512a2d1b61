//! Times kernels by the card's own clock.
//!
//! A kernel that only waits is launched first, and the host queues the work behind it. So the card never waits for
//! the host during the time that is measured.

use std::sync::Arc;
use std::time::Duration;

use baton_model::Profile;

use crate::Result;
use crate::arguments::{Delay, ReadAll};
use crate::driver::{Buffer, Gpu};
use crate::grid::{LOAD_BYTES, WARP};
use crate::kernels::Kernels;

/// A delay that is long enough for the host to queue one launch. `ONE_STEP` is enough for a whole step of a deep
/// model.
const ONE_LAUNCH: Duration = Duration::from_micros(60);
const ONE_STEP: Duration = Duration::from_millis(10);
/// The empty launches that show what a launch and its event cost.
const EMPTY_LAUNCHES: usize = 4;

/// What one block of `read_all` reads.
pub(crate) const BLOCK_BYTES: usize = 16 << 10;

/// Queues a kernel that reads `data`, in whole blocks. It may overwrite the first word.
pub(crate) fn read_all<T: bytemuck::Pod>(kernels: &Kernels, data: &Buffer<T>) -> Result<()> {
    let rows = data.address();
    let width = (BLOCK_BYTES / LOAD_BYTES) as u32;
    kernels.read_all.launch([data.len() * size_of::<T>() / BLOCK_BYTES, 1, 1], 256, ReadAll { rows, width })
}

fn delay(kernels: &Kernels, time: Duration) -> Result<()> {
    kernels.delay.launch([1, 1, 1], WARP, Delay { microseconds: time.as_micros() as u32 })
}

/// How long the one launch in `work` takes.
pub(crate) fn time_once(
    gpu: &Arc<Gpu>,
    kernels: &Kernels,
    work: impl FnOnce() -> Result<()>,
) -> Result<Duration> {
    let intervals = gpu.time_launches(|| delay(kernels, ONE_LAUNCH).and_then(|()| work()))?;
    Ok(intervals.iter().map(|interval| interval.time).sum())
}

/// Adds the time of each launch in `work` to `profile`, minus the overhead that even an empty launch has.
pub(crate) fn profile(
    gpu: &Gpu,
    kernels: &Kernels,
    profile: &Profile,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let intervals = gpu.time_launches(|| {
        delay(kernels, ONE_STEP)?;
        (0..EMPTY_LAUNCHES).try_for_each(|_| delay(kernels, Duration::ZERO))?;
        work()
    })?;
    let (empty, launches) = intervals.split_at(EMPTY_LAUNCHES);
    let gap = empty.iter().map(|interval| interval.time).min().unwrap_or_default();
    for launch in launches {
        profile.add(&launch.kernel, launch.time.saturating_sub(gap));
    }
    Ok(())
}
