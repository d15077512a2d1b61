//! Waiting for another thread: spinning while the wait is likely to be short, and then asleep.

use std::sync::atomic::{AtomicUsize, Ordering, fence};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A waiting thread spins for this long, which covers the gaps between the operations of a step.
const SPIN: Duration = Duration::from_micros(20);
/// After spinning, a thread yields its core until it has waited this long, and then sleeps. This covers the last task
/// of an operation, and the gap between steps.
const YIELD: Duration = Duration::from_micros(1000);

/// Wakes the threads that wait for a condition which is stored elsewhere.
#[derive(Default)]
pub(crate) struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    /// Returns once `ready` is true. Whoever makes it true calls [`Self::notify`] afterwards.
    pub(crate) fn wait_until(&self, ready: impl Fn() -> bool) {
        if ready() {
            return;
        }
        let start = Instant::now();
        loop {
            for _ in 0..32 {
                if ready() {
                    return;
                }
                std::hint::spin_loop();
            }
            match start.elapsed() {
                waited if waited > YIELD => break,
                waited if waited > SPIN => std::thread::yield_now(),
                _ => {}
            }
        }
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, Ordering::Relaxed);
        // This pairs with the fence in `notify`: either `notify` sees this sleeper, or `ready` sees the notifier's
        // change.
        fence(Ordering::SeqCst);
        drop(self.changed.wait_while(guard, |()| !ready()));
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
    }

    pub(crate) fn notify(&self) {
        fence(Ordering::SeqCst);
        if self.sleepers.load(Ordering::Relaxed) > 0 {
            drop(self.lock.lock());
            self.changed.notify_all();
        }
    }
}
