//! The file that holds a blob until it is whole.
//!
//! The cache's lock may keep out only the processes of this node, so each node has a file of its own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::HubSettings;

const EXTENSION: &str = "partial";
/// A running download writes or fails within the download timeout. This margin is added to the timeout, for clocks
/// and file caches that differ between nodes.
const MARGIN: Duration = Duration::from_secs(600);

/// The path of this node's partial file for the blob `etag`. The file may not exist.
pub(crate) fn own_path(settings: &HubSettings, blobs: &Path, etag: &str) -> PathBuf {
    blobs.join(format!("{etag}.{}.{EXTENSION}", settings.node))
}

/// Like [`own_path`], but first takes over the longest partial file of the blob that another node, or an earlier
/// boot, has abandoned. The other abandoned files of the blob are removed.
pub(crate) fn claim(settings: &HubSettings, blobs: &Path, etag: &str) -> PathBuf {
    let own = own_path(settings, blobs, etag);
    for entry in fs::read_dir(blobs).into_iter().flatten().flatten() {
        let path = entry.path();
        let is_of_blob = path.file_prefix() == Some(etag.as_ref()) && is_partial(&path);
        if is_of_blob && path != own && is_abandoned(settings, &path) {
            // If this fails, another node was quicker.
            _ = if length(&path) > length(&own) { fs::rename(&path, &own) } else { fs::remove_file(&path) };
        }
    }
    // A fresh time keeps other nodes from taking the file over. The file may not exist yet.
    File::open(&own).and_then(|file| file.set_modified(SystemTime::now())).ok();
    own
}

pub(crate) fn is_partial(path: &Path) -> bool {
    path.extension() == Some(EXTENSION.as_ref())
}

/// Whether a partial file has been idle for too long to belong to a running download.
pub(crate) fn is_abandoned(settings: &HubSettings, path: &Path) -> bool {
    is_older_than(path, settings.timeout.saturating_add(MARGIN))
}

/// Whether a file or a folder was last modified more than `age` ago.
pub(crate) fn is_older_than(path: &Path, age: Duration) -> bool {
    let modified = fs::metadata(path).and_then(|metadata| metadata.modified());
    modified.is_ok_and(|modified| modified.elapsed().is_ok_and(|elapsed| elapsed > age))
}

/// The file's length, or 0 if it does not exist.
pub(crate) fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}
