//! The threads that compute grammar masks.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use baton_core::{MaskTask, Priority};
use baton_engine::{JobKey, MaskRunner};

use crate::thread_pool::{FairThreadPool, PoolWidth};

/// Masks that are expected to take more work than this have their own threads, so ordinary masks never wait for them.
const SLOW_WORK: u64 = 1 << 20;

const ORDINARY_POOL: PoolWidth = PoolWidth { cores_per_thread: 2, min_threads: 2 };
const SLOW_POOL: PoolWidth = PoolWidth { cores_per_thread: 4, min_threads: 1 };

pub(crate) struct MaskThreads {
    ordinary: FairThreadPool<JobKey>,
    slow: FairThreadPool<JobKey>,
    finished: Arc<Signal>,
}

#[derive(Default)]
struct Signal {
    /// The engine holds this while it checks its masks, so that it cannot miss a notification.
    lock: Mutex<()>,
    changed: Condvar,
}

impl MaskThreads {
    pub(crate) fn new() -> Self {
        Self {
            ordinary: FairThreadPool::new("masks", ORDINARY_POOL.threads()),
            slow: FairThreadPool::new("slow-masks", SLOW_POOL.threads()),
            finished: Arc::default(),
        }
    }
}

impl MaskRunner for MaskThreads {
    fn spawn(&mut self, job: JobKey, priority: Priority, task: MaskTask) {
        let pool = if task.expected_work > SLOW_WORK { &self.slow } else { &self.ordinary };
        let finished = Arc::clone(&self.finished);
        pool.spawn(priority, job, task.expected_work, move || {
            (task.run)();
            drop(finished.lock.lock());
            finished.changed.notify_one();
        });
    }

    fn wait(&mut self, is_done: &mut dyn FnMut() -> bool, timeout: Duration) {
        let lock = self.finished.lock.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.finished.changed.wait_timeout_while(lock, timeout, |()| !is_done()));
    }
}
