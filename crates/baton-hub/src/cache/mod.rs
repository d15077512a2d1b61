//! The part of the cache that belongs to one hub repository or one bucket URL.
//!
//! The layout is that of `huggingface_hub`:
//!
//! - `blobs/` holds each file's contents, named by ETag.
//! - `snapshots/COMMIT/` has a link to a blob under each file's name.
//! - `refs/` names the commit of each branch or tag.
//! - `.no_exist/COMMIT/` has an empty file for each file that the commit is known to lack.

mod error;
pub(crate) mod partial;

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Component, Path, PathBuf};

pub(crate) use self::error::CacheError;
use crate::HubSettings;

/// Whether joining `name` to a folder gives a path inside that folder.
pub fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

pub(crate) struct Cache<'a> {
    settings: &'a HubSettings,
    root: PathBuf,
    locks: PathBuf,
}

impl<'a> Cache<'a> {
    /// `name` is that of a folder in the cache.
    pub(crate) fn new(settings: &'a HubSettings, name: &str) -> Self {
        Self { settings, root: settings.cache.join(name), locks: settings.cache.join(".locks").join(name) }
    }

    pub(crate) fn blobs(&self) -> PathBuf {
        self.root.join("blobs")
    }

    pub(crate) fn snapshots(&self) -> PathBuf {
        self.root.join("snapshots")
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.snapshots().join(commit)
    }

    /// The commit that `revision` named when it was downloaded. An unknown revision is taken to be a commit.
    pub(crate) fn commit_of(&self, revision: &str) -> String {
        let named = fs::read_to_string(self.root.join("refs").join(revision));
        named.as_deref().map_or(revision, str::trim).to_owned()
    }

    pub(crate) fn set_commit_of(&self, revision: &str, commit: &str) -> io::Result<()> {
        self.replace(&self.root.join("refs").join(revision), |path| fs::write(path, commit))
    }

    /// Whether the cache has this file, or knows that the commit lacks it.
    pub(crate) fn knows(&self, commit: &str, name: &str) -> bool {
        self.snapshot(commit).join(name).exists() || self.absence_marker(commit, name).exists()
    }

    pub(crate) fn note_absent(&self, commit: &str, name: &str) -> io::Result<()> {
        self.replace(&self.absence_marker(commit, name), |path| fs::write(path, ""))
    }

    fn absence_marker(&self, commit: &str, name: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(name)
    }

    /// Points a snapshot's file at a blob. The link is relative, so that the cache can be moved.
    pub(crate) fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<()> {
        let place = Path::new("snapshots").join(commit).join(name);
        let up: PathBuf = place.components().skip(1).map(|_| "..").collect();
        let blob = up.join("blobs").join(etag);
        self.replace(&self.root.join(place), |path| std::os::unix::fs::symlink(&blob, path))
    }

    /// Has `make` create a file beside `path`, and renames that file, so that a reader on another node never finds it
    /// half made.
    fn replace(&self, path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        fs::create_dir_all(path.parent().unwrap_or(&self.root))?;
        let draft = path.with_added_extension(format!("{}.draft", self.settings.node));
        // A process that was killed may have left its draft behind.
        fs::remove_file(&draft).ok();
        make(&draft)?;
        fs::rename(draft, path)
    }

    /// Lets one of several workers download while the others wait. On a network file system, the lock may
    /// hold back only the workers of this node.
    pub(crate) fn lock(&self) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        let file = File::create(self.locks.join("baton.lock"))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                tracing::info!("waiting for another process's download into {}", self.root.display());
                file.lock()?;
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
        Ok(file)
    }

    /// Makes the folder of blobs, and checks that `needed` more bytes fit there.
    pub(crate) fn prepare_for(&self, needed: u64) -> Result<(), CacheError> {
        fs::create_dir_all(self.blobs())?;
        let disk = rustix::fs::statvfs(self.blobs()).map_err(io::Error::from)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        // Some file systems over object stores report no size at all.
        if disk.f_blocks > 0 && free < needed { Err(CacheError::NoSpace { needed, free }) } else { Ok(()) }
    }
}
