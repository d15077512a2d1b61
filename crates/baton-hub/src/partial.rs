//! The file that holds a blob until it is whole.
//!
//! The cache's lock may keep out only the processes of this node, so each node has a file of its own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::HubSettings;

const EXTENSION: &str = "partial";
/// A live download writes or fails within the hub's time limit. Beyond that, this allows for clocks and
/// file caches that differ between nodes.
const MARGIN: Duration = Duration::from_secs(600);

/// The path of this node's file for the blob `etag`, which may not exist. It takes over the longest one
/// that another node, or an earlier boot, has abandoned, and removes the rest of those.
pub(crate) fn claim(settings: &HubSettings, blobs: &Path, etag: &str) -> PathBuf {
    let own = blobs.join(format!("{etag}.{}.{EXTENSION}", settings.node));
    let is_abandoned = |path: &Path| {
        let idle = fs::metadata(path).ok().and_then(|metadata| metadata.modified().ok()?.elapsed().ok());
        idle.is_some_and(|idle| idle > settings.patience.saturating_add(MARGIN))
    };
    for entry in fs::read_dir(blobs).into_iter().flatten().flatten() {
        let path = entry.path();
        let is_of_blob =
            path.file_prefix() == Some(etag.as_ref()) && path.extension() == Some(EXTENSION.as_ref());
        if is_of_blob && path != own && is_abandoned(&path) {
            // If this fails, another node was quicker.
            _ = if length(&path) > length(&own) { fs::rename(&path, &own) } else { fs::remove_file(&path) };
        }
    }
    // From now on no other node takes it for abandoned. If it does not exist yet, there is nothing to take.
    File::open(&own).and_then(|file| file.set_modified(SystemTime::now())).ok();
    own
}

/// 0 for a file that does not exist.
pub(crate) fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}
