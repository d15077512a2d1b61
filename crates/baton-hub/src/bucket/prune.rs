//! Removes old versions from the cache, so that a trainer which overwrites one URL does not fill the disk.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::listing::Listing;
use crate::HubSettings;
use crate::cache::{Cache, partial};

/// A process opens a snapshot's files only after it has released the cache's lock. This is ample time for that.
const TIME_TO_OPEN: Duration = Duration::from_secs(60);

/// Keeps the files of `listing`, of the snapshot `previous`, which workers may be serving, and of any snapshot that
/// was finished a moment ago. A file that cannot be removed stays until the next time.
pub(super) fn prune(cache: &Cache, listing: &Listing, previous: &str, settings: &HubSettings) {
    let kept_snapshots = [cache.snapshot(previous), cache.snapshot(&listing.snapshot_name())];
    let mut kept_blobs: HashSet<OsString> =
        listing.objects().map(|object| object.blob_name().into()).collect();
    for snapshot in entries(&cache.snapshots()) {
        if kept_snapshots.contains(&snapshot) || !partial::is_older_than(&snapshot, TIME_TO_OPEN) {
            add_linked_blobs(&snapshot, &mut kept_blobs);
        } else {
            fs::remove_dir_all(snapshot).ok();
        }
    }
    for path in entries(&cache.blobs()) {
        let is_needed = path.file_prefix().is_some_and(|blob| kept_blobs.contains(blob));
        let is_being_written = partial::is_partial(&path) && !partial::is_abandoned(settings, &path);
        if !is_needed && !is_being_written {
            fs::remove_file(path).ok();
        }
    }
}

fn add_linked_blobs(folder: &Path, blobs: &mut HashSet<OsString>) {
    for path in entries(folder) {
        match fs::read_link(&path) {
            Ok(target) => blobs.extend(target.file_name().map(OsString::from)),
            Err(_) => add_linked_blobs(&path, blobs),
        }
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
