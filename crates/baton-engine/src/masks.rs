//! Where grammar masks are computed.

use std::time::Duration;

use baton_core::{MaskTask, Priority};

use crate::JobKey;

/// Runs the engine's [`MaskTask`]s. It holds the threads and the clock that the engine does without.
pub trait MaskRunner: Send {
    /// Runs the task, now or later.
    fn spawn(&mut self, job: JobKey, priority: Priority, task: MaskTask);

    /// Returns once `is_done` holds, which only the end of a task can bring about, or after `patience`.
    fn wait(&mut self, is_done: &mut dyn FnMut() -> bool, patience: Duration);
}

/// Computes each mask at once, so that none is ever late.
pub(crate) struct InlineMasks;

impl MaskRunner for InlineMasks {
    fn spawn(&mut self, _: JobKey, _: Priority, task: MaskTask) {
        (task.run)();
    }

    fn wait(&mut self, _: &mut dyn FnMut() -> bool, _: Duration) {}
}
