//! A bucket in memory, which answers for every bucket's name.

use std::path::Path;
use std::sync::Arc;

use futures::executor::block_on;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;

use crate::HubSettings;

/// A bucket that starts empty.
#[derive(Default)]
pub struct MockBucket(Arc<InMemory>);

impl MockBucket {
    /// Creates or replaces an object, which gets a new ETag either way.
    pub fn put(&self, key: &str, contents: impl Into<Vec<u8>>) {
        block_on(self.0.put(&key.into(), contents.into().into())).unwrap();
    }

    /// Removes an object.
    pub fn delete(&self, key: &str) {
        block_on(self.0.delete(&key.into())).unwrap();
    }

    /// The settings of a machine that uses this bucket, and keeps its cache in `cache`.
    pub fn settings(&self, cache: &Path) -> HubSettings {
        HubSettings {
            cache: cache.to_owned(),
            offline: true,
            show_progress: false,
            mock_bucket: Some(self.0.clone()),
            ..HubSettings::from_variables(|_| None)
        }
    }
}
