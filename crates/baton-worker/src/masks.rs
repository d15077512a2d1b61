//! The threads that compute grammar masks.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use baton_core::{MaskTask, Priority};
use baton_engine::{JobKey, MaskRunner};

use crate::thread_pool::{FairThreadPool, thread_count};

/// Masks that are expected to take more work than this have their own threads, so ordinary masks never wait for them.
const SLOW_WORK: u64 = 1 << 20;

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
            ordinary: FairThreadPool::new("masks", thread_count(2, 2)),
            slow: FairThreadPool::new("slow-masks", thread_count(4, 1)),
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
