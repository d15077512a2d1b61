//! Finds and checks checkpoints, turns each into a [`Program`], and runs that on any [`Device`].
//!
//! [`Checkpoint::open`] turns a folder, a GGUF file or a hub id into a checked model, and [`ModelExecutor::start`]
//! loads that model on one device for each rank. An [`Adapter`] is read for one checkpoint.
//!
//! To follow a model from its files to a device, read `checkpoint`, `config`, `models`, `program` and `executor`, in
//! that order. `docs/programs.md` explains programs, and how to add a family.

mod adapter;
mod checkpoint;
mod config;
mod decoder;
mod device;
mod error;
mod executor;
mod files;
#[cfg(test)]
mod fixtures;
mod keys;
mod layers;
mod load;
mod models;
mod open;
mod pages;
mod profile;
pub mod program;
mod source;
mod vision;

pub use adapter::Adapter;
pub use baton_core::Window;
pub use checkpoint::{Checkpoint, ImageEncoder, ModelOptions, TileEncoding};
pub use device::{AdapterWriter, CopyReceipt, Device, Receipt};
pub use error::ModelError;
pub use executor::ModelExecutor;
pub use layers::AttentionShape;
pub use pages::{Direction, HostMemory, HostPage, HostPagePool, PageCopy, Piece, PinGuard, RankCopies};
pub use profile::{KernelTime, Profile};
pub use program::{PAGE_TOKENS, Program, Rank};
pub use source::Source;
