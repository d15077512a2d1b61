//! What operators see: metrics, and a trace and a log line for each request. None holds a prompt or a key.

mod metrics;
mod recent;
mod record;
mod stages;

pub(crate) use metrics::{Metrics, ModelMetrics};
pub(crate) use record::{Operation, Record};
pub(crate) use stages::Stages;
