//! Downloads files from the Hugging Face hub into the cache that `huggingface_hub` uses.
//!
//! A [`Repository`] says where a revision's files are cached, and begins a [`Download`] of those that are
//! missing. Every call blocks, and may be made inside or outside an async runtime.

mod cache;
mod client;
mod download;
mod error;
mod parallel;
mod partial;
mod repository;
mod settings;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod transfer;

pub use cache::stays_inside;
pub use download::Download;
pub use error::HubError;
pub use repository::Repository;
pub use settings::HubSettings;
