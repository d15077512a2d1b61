//! Baton's worker: one engine, and the link service that routers dial.
//!
//! `load` brings a model up on a `device`. `driver`, one thread, owns the engine and steps it. Each
//! `link` turns a router's commands into that thread's events, and its updates into messages. Jobs
//! are prepared in `start` and grammar masks computed in `masks`, both on threads of a `pool`. `pages` keeps KV
//! pages outside the device, and fetches them from other workers. `adapters` keeps LoRA adapters in host memory, and
//! `checkpoints` reads the weights that the driver switches to, both from the `sources` that the operator allows. `images`
//! has the image encoder, and the threads that decode files for it.

mod adapters;
mod checkpoints;
mod config;
mod device;
mod draft;
mod driver;
mod identity;
mod images;
mod link;
mod load;
mod masks;
mod memory;
mod metrics;
mod model;
mod pages;
mod pool;
mod progress;
mod server;
mod sources;
mod start;
#[cfg(test)]
mod testing;
mod watchdog;

pub use baton_core::TokenId;
pub use baton_sampling::{LogitProcessor, Logits, ProcessorFactory};
pub use config::{DeviceKind, Quantize, Share, WorkerConfig};
pub use server::Worker;
