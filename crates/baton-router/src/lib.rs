//! Baton's router: the public services, and the links to workers.
//!
//! A request passes `access` and enters through `grpc` or `http`, which know a protocol and nothing else.
//! `api` validates it into a job and renders what comes back. `fleet`, one task, owns the dispatcher and
//! every running job, and so carries out hand-offs. `link` keeps a stream open to each worker.
//! `memory` counts what all of them hold for callers.

mod access;
mod api;
mod config;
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
