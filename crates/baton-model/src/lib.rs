//! Finds, checks and shards checkpoints, and runs the forward pass on any [`Device`].
//!
//! [`Checkpoint::open`] turns a folder or a hub id into a checked model, and [`ModelExecutor::start`]
//! loads that on one device for each rank.

mod architectures;
mod checkpoint;
mod config;
mod device;
mod error;
mod executor;
mod files;
mod forward;
mod layout;
mod profile;
mod shape;
mod source;
#[cfg(any(test, feature = "testing"))]
pub mod testing;

pub use checkpoint::{Checkpoint, ModelOptions};
pub use device::{Device, HostMatrix, QkvWeights, Receipt, Role};
pub use error::ModelError;
pub use executor::ModelExecutor;
pub use profile::{KernelTime, Profile};
pub use shape::{PAGE_TOKENS, Rank, Rope, Shape, Window};
