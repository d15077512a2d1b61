//! The cache on disk for compiled kernels and tuned matmuls. If it cannot be used, start-up only takes longer.

use std::env;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

/// One file of the cache, or `None` if it cannot be opened. The file is locked while it is open, so that when
/// several ranks or workers start together, only the first does the work.
pub(crate) struct Entry(Option<File>);

impl Entry {
    /// Opens the entry for `key`, which must be a hash of everything that the contents depend on.
    pub(crate) fn open(key: &blake3::Hash) -> Self {
        Self(folder().and_then(|folder| open_locked(&folder, key)).inspect_err(complain).ok())
    }

    /// Returns the contents, unless they are missing or damaged. The file starts with their hash.
    pub(crate) fn read(&mut self) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        self.0.as_mut()?.read_to_end(&mut bytes).ok()?;
        let (hash, contents) = bytes.split_first_chunk()?;
        (blake3::hash(contents).as_bytes() == hash).then(|| contents.to_vec())
    }

    pub(crate) fn write(self, contents: &[u8]) {
        let write = |mut file: File| {
            file.set_len(0)?;
            file.rewind()?;
            file.write_all(blake3::hash(contents).as_bytes())?;
            file.write_all(contents)
        };
        if let Some(Err(error)) = self.0.map(write) {
            complain(&error);
        }
    }
}

fn complain(error: &io::Error) {
    tracing::warn!("cannot write the CUDA cache, so the next start is as slow as this one: {error}");
}

fn folder() -> io::Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let root = variable("CUDA_CACHE_PATH")
        .or_else(|| variable("XDG_CACHE_HOME"))
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .ok_or_else(|| io::Error::other("there is no home folder; set CUDA_CACHE_PATH"))?;
    Ok(root.join("baton/kernels"))
}

fn open_locked(folder: &Path, key: &blake3::Hash) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let path = folder.join(key.to_hex().as_str());
    let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
    // A read-only cache, such as one that was built into a container image, can still be read.
    let file = file.or_else(|error| File::open(&path).map_err(|_| error))?;
    file.lock()?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_gives_back_only_what_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let key = blake3::hash(b"source");
        let open = || Entry(open_locked(folder.path(), &key).ok());
        assert_eq!(open().read(), None);
        open().write(b"machine code");
        assert_eq!(open().read().unwrap(), b"machine code");
        open().0.unwrap().set_len(40).unwrap();
        let mut damaged = open();
        assert_eq!(damaged.read(), None);
        damaged.write(b"new");
        assert_eq!(open().read().unwrap(), b"new");
    }
}
