//! What operators see: metrics, and a trace and a log line for each request. None holds a prompt or a key.
//!
//! A call on either port has one [`CallLog`]. A request that has been decoded gets a [`RequestRecord`]; a text
//! completion with several prompts has one for each. Each job of a request has a [`JobTelemetry`].

mod call_log;
mod job;
mod metrics;
mod recent;
mod record;
mod timings;

use std::sync::{Mutex, MutexGuard, PoisonError};

use baton_core::Priority;

pub(crate) use call_log::CallLog;
pub(crate) use job::JobTelemetry;
pub(crate) use metrics::{Metrics, ModelMetrics};
pub(crate) use record::{ModelLabels, Operation, RequestRecord};

/// The name of a priority class in logs, metrics and the keys file.
pub(crate) fn class_name(class: Priority) -> &'static str {
    match class {
        Priority::Batch => "batch",
        Priority::Standard => "standard",
        Priority::Interactive => "interactive",
    }
}

/// Locks a mutex whose value stays valid even if a thread has panicked while holding it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
