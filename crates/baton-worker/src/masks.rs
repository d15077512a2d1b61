//! The threads that compute grammar masks.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use baton_core::{MaskTask, Priority};
use baton_engine::{JobKey, MaskRunner};

use crate::pool::{Pool, width};

/// A mask that is expected to take more work has threads of its own, so that an ordinary one never waits for it.
const SLOW_WORK: u64 = 1 << 20;

pub(crate) struct MaskThreads {
    ordinary: Pool<JobKey>,
    slow: Pool<JobKey>,
    finished: Arc<Signal>,
}

#[derive(Default)]
struct Signal {
    /// Held by the engine while it looks at its masks, so that it misses no task's end.
    lock: Mutex<()>,
    changed: Condvar,
}

impl MaskThreads {
    pub(crate) fn new() -> Self {
        Self {
            ordinary: Pool::new("masks", width(2, 2)),
            slow: Pool::new("slow-masks", width(4, 1)),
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

    fn wait(&mut self, is_done: &mut dyn FnMut() -> bool, patience: Duration) {
        let lock = self.finished.lock.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.finished.changed.wait_timeout_while(lock, patience, |()| !is_done()));
    }
}
