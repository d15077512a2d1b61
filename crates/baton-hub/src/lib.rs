//! Downloads a model's files from the Hugging Face hub, or from a bucket in S3, Google Cloud Storage or Azure.
//!
//! A [`Repository`] says where the files of a hub revision are cached, and begins a [`HubDownload`] of the missing
//! ones. A [`BucketUrl`] names the objects of a [`BucketDownload`]. Both are a [`Download`], and both write into the
//! cache folder that `huggingface_hub` uses. Every call blocks, and may be made inside or outside an async runtime.

mod bucket;
mod cache;
mod download;
mod error;
mod parallel;
mod progress;
mod repository;
mod settings;
#[cfg(any(test, feature = "testing"))]
pub mod testing;

pub use bucket::{BucketDownload, BucketUrl};
pub use cache::stays_inside;
pub use download::Download;
pub use error::HubError;
pub use repository::{HubDownload, Repository};
pub use settings::HubSettings;
