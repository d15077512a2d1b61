//! Baton's worker: one engine, and the link service that routers dial.
//!
//! - `server` binds the ports, and `load` brings a model up on a `device`.
//! - `driver` is the one thread that owns the engine and steps it.
//! - `link` turns a router's commands into the driver's events, and the driver's updates into messages.
//! - `prepare` checks jobs and compiles their grammars, and `masks` computes grammar masks. Both use a `thread_pool`.
//! - `pages` keeps KV pages outside the device, and fetches them from other workers.
//! - `adapters` keeps LoRA adapters in host memory, and `checkpoints` reads new weights. Both read only from the
//!   `sources` that the operator allows.
//! - `images` has the image encoder, and the threads that decode files for it.

mod adapters;
mod caller_memory;
mod checkpoints;
mod config;
mod device;
mod draft;
mod driver;
mod host_memory;
mod identity;
mod images;
mod link;
mod load;
mod masks;
mod metrics;
mod model;
mod pages;
mod prepare;
mod server;
mod sources;
#[cfg(test)]
mod testing;
mod thread_pool;
mod watchdog;

pub use baton_core::TokenId;
pub use baton_sampling::{LogitProcessor, Logits, ProcessorFactory};
pub use config::{DeviceKind, Quantize, Share, WorkerConfig};
pub use server::Worker;
