//! Notices a step that never ends. Heartbeats go on during a step, so routers cannot notice it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use baton_engine::DeviceError;

/// A warm-up may take as long as this many steps. It runs several, and on a GPU it also captures graphs.
const WARM_UP_STEPS: u64 = 10;

/// Fails every device that a step may wait for, giving the cause. See `ModelExecutor::aborter`.
pub(crate) type Abort = Arc<dyn Fn(DeviceError) + Send + Sync>;

/// Runs an engine's warm-up, and aborts its device if the warm-up takes too long.
pub(crate) fn warm_up<T>(
    stuck_seconds: u32,
    abort: impl Fn(DeviceError) + Send,
    work: impl FnOnce() -> T,
) -> T {
    let seconds = WARM_UP_STEPS * u64::from(stuck_seconds);
    std::thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            if ended.recv_timeout(Duration::from_secs(seconds)) == Err(RecvTimeoutError::Timeout) {
                abort(DeviceError(format!(
                    "the warm-up has run for over {seconds} s, so the device is taken to be stuck; raise \
                     --stuck-seconds if it is only slow, or on GPUs try --cuda-graphs false"
                )));
            }
        });
        work()
    })
}

/// Counts the starts and the ends of steps, so the count is odd during a step. Clones share the count.
#[derive(Clone, Default)]
pub(crate) struct StepWatchdog(Arc<AtomicU64>);

impl StepWatchdog {
    pub(crate) fn during<T>(&self, step: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, Ordering::Relaxed);
        let result = step();
        self.0.fetch_add(1, Ordering::Relaxed);
        result
    }

    /// Ends once one step has run for `seconds`. It counts its own ticks instead of reading the clock,
    /// so a process that was paused and continued is not taken for stuck.
    pub(crate) async fn stuck_for(&self, seconds: u32) {
        let mut last = 0;
        let mut ticks = 0;
        while ticks < seconds {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let now = self.0.load(Ordering::Relaxed);
            ticks = if now == last && now % 2 == 1 { ticks + 1 } else { 0 };
            last = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_warm_up_that_overruns_is_aborted() {
        let (abort, aborted) = mpsc::channel();
        let abort = |cause| _ = abort.send(cause);
        warm_up(3600, abort, || ());
        assert!(aborted.try_recv().is_err());
        assert!(warm_up(0, abort, || aborted.recv()).is_ok_and(|cause| cause.0.contains("warm-up")));
    }
}
