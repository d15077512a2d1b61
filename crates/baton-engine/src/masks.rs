//! Where grammar masks are computed.

use std::time::Duration;

use baton_core::{MaskTask, Priority};

use crate::JobKey;

/// Runs the engine's [`MaskTask`]s. The engine has no threads and no clock, so the implementation provides both.
pub trait MaskRunner: Send {
    /// Runs the task, now or later.
    fn spawn(&mut self, job: JobKey, priority: Priority, task: MaskTask);

    /// Blocks until `is_done` returns true, or for at most `patience`. Only the end of a task can change what
    /// `is_done` returns.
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
