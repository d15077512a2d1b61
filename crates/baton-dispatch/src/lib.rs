//! The router's decisions: admission, the fair queue, the prefix index and placement.
//!
//! The crate has no I/O, threads or clock. Its driver tells a [`Dispatcher`] what happened, with
//! the time as a [`Duration`](std::time::Duration) since any fixed moment, and carries out the
//! [`Decision`]s that [`Dispatcher::poll`] returns.
//!
//! Start reading at [`Dispatcher::submit`]. `revision/plan.rs` then chooses workers, by the costs in `cost.rs`.

mod adapters;
mod config;
mod cost;
mod decision;
mod dispatcher;
mod fair_queue;
mod footprint;
mod index;
mod queue;
mod quota;
mod request;
mod reuse;
mod revision;
mod search;
mod worker;
mod worker_spec;

pub use adapters::{AdapterCounts, AdapterNeed};
pub use config::{Config, TenantConfig};
pub use decision::{Candidate, Decision, Peer, Prefetch, Start, Ticket, WorkerId};
pub use dispatcher::{Counts, Dispatcher, spilled};
pub use index::{Matches, PrefixIndex};

pub use request::Request;
pub use reuse::Reuse;
pub use revision::{LinkEnd, RETRY_ADVICE};
pub use worker_spec::WorkerSpec;
