//! Baton's router: the public services, and the links to workers.
//!
//! A request takes this path:
//!
//! 1. `access` checks its API key, and opens its account with `memory`, which bounds what the router holds for callers.
//! 2. `grpc` or `http` decodes it. Those two know their protocol and nothing else; `protocol` encodes their errors.
//! 3. `api` validates and tokenizes it into a job, and later renders the job's tokens as text.
//! 4. `fleet`, a single task, owns the dispatcher and every job. It sends each job to a worker, and to another if that
//!    worker is lost.
//! 5. `link` keeps one stream open to each worker.
//!
//! `telemetry` writes the request's log line, trace and metrics.

mod access;
mod api;
mod config;
mod error_summary;
mod fleet;
mod grpc;
mod http;
mod json_size;
mod limits;
mod link;
mod memory;
mod protocol;
mod server;
mod telemetry;
mod time;

pub use baton_dispatch::TenantConfig;
pub use config::RouterConfig;
pub use server::{Router, RouterError};
