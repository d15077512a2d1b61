//! What the hub and buckets have in common.

use std::path::PathBuf;

use crate::HubError;

/// A download in progress: a fixed list of remote files, of which the caller fetches the ones that it needs.
pub trait Download {
    /// The local folder that the files go to.
    fn folder(&self) -> PathBuf;

    /// The names of the remote files, such as `1_Pooling/config.json`.
    fn files(&self) -> Vec<&str>;

    /// Whether there is a remote file with this name.
    fn has(&self, name: &str) -> bool {
        self.files().contains(&name)
    }

    /// Fetches the named files that the folder lacks. It begins only if the disk has room for them all.
    fn fetch(&self, names: &[&str]) -> Result<(), HubError>;

    /// Like [`Self::fetch`], but skips each name that has no remote file.
    fn fetch_optional(&self, names: &[&str]) -> Result<(), HubError>;

    /// The first `bytes` bytes of each named file, or all of a shorter file. Nothing is saved.
    fn peek(&self, names: &[&str], bytes: u64) -> Result<Vec<Vec<u8>>, HubError>;
}
