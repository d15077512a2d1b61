//! The router's decisions: admission, the fair queue, the prefix index and placement.
//!
//! The crate has no I/O, threads or clock. Its driver tells a [`Dispatcher`] what happened, with
//! the time as a [`Duration`](std::time::Duration) since any fixed moment, and carries out the
//! [`Decision`]s that [`Dispatcher::poll`] returns.

mod adapters;
mod admission;
mod config;
mod cost;
mod decision;
mod dispatcher;
mod entry;
mod expiry;
mod fair_queue;
mod footprint;
mod hit_rate;
mod holders;
mod hot_prefixes;
mod index;
mod losses;
mod moves;
mod page_sets;
mod plan;
mod pool;
mod promises;
mod queue;
mod quota;
mod refusals;
mod request;
mod reuse;
mod roles;
mod search;
mod spills;
mod switches;
mod worker;

pub use adapters::{AdapterCounts, AdapterNeed};
pub use config::{Config, TenantConfig};
pub use decision::{Candidate, Decision, Peer, Prefetch, Start, Ticket, WorkerId};
pub use dispatcher::{Counts, Dispatcher};
pub use expiry::RETRY_ADVICE;
pub use index::{Matches, PrefixIndex};
pub use losses::LinkEnd;
pub use request::Request;
pub use reuse::Reuse;
pub use spills::spilled;
pub use worker::WorkerSpec;
