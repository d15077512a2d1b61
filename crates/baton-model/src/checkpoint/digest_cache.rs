//! Remembers the hashes of large weight files between starts.
//!
//! An entry's key covers everything that identifies a file's contents short of reading them all, and the entry has a
//! checksum. So a stale or damaged entry is not found, and the file is hashed again.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::weights::WeightFile;

/// Changes whenever an entry's meaning does.
const FORMAT: &str = "baton weight file digests 1";
/// A smaller file is hashed too quickly to be worth an entry.
const LEAST_BYTES: u64 = 64 << 20;
/// The least age of a file that gets an entry. File times are coarse, so a newer file could change again and keep its
/// time.
const SETTLED: Duration = Duration::from_secs(2);
const SAMPLES: u64 = 16;
const SAMPLE_BYTES: usize = 4096;

pub(super) struct DigestCache {
    pub(super) folder: PathBuf,
    pub(super) least_bytes: u64,
    pub(super) settled: Duration,
}

/// Identifies one version of one file.
#[derive(Clone, Copy)]
pub(super) struct Key(blake3::Hash);

impl DigestCache {
    /// `None` for a user with no cache folder.
    pub(super) fn of_user() -> Option<Self> {
        let named = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
        let root = named.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
        Some(Self { folder: root.join("baton/digests"), least_bytes: LEAST_BYTES, settled: SETTLED })
    }

    /// `None` for a file that is small, or whose changes might go unseen.
    pub(super) fn key(&self, file: &WeightFile) -> Option<Key> {
        let metadata = file.metadata().ok()?;
        // Unlike mtime, ctime cannot be set by a program. A ctime of whole seconds suggests a container image or a
        // mount that does not keep it.
        let changed =
            UNIX_EPOCH + Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec() as u32);
        let has_settled = SystemTime::now().duration_since(changed).is_ok_and(|age| age >= self.settled);
        if file.bytes < self.least_bytes || metadata.ctime_nsec() == 0 || !has_settled {
            return None;
        }
        // The device's number is left out, as a network volume gets another on every mount.
        let mut key = blake3::Hasher::new_derive_key(FORMAT);
        key.update(blake3::hash(file.path.canonicalize().ok()?.as_os_str().as_encoded_bytes()).as_bytes());
        let times = [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
        for number in times.map(i64::cast_unsigned).into_iter().chain([metadata.ino(), file.bytes]) {
            key.update(&number.to_le_bytes());
        }
        let mut sample = [0; SAMPLE_BYTES];
        for index in 0..SAMPLES {
            file.read(file.bytes / SAMPLES * index, &mut sample).ok()?;
            key.update(&sample);
        }
        Some(Key(key.finalize()))
    }

    pub(super) fn get(&self, key: Key) -> Option<Vec<u8>> {
        let entry = fs::read(self.path(key)).ok()?;
        let (checksum, hashes) = entry.split_first_chunk()?;
        (key.checksum(hashes) == *checksum).then(|| hashes.to_vec())
    }

    pub(super) fn put(&self, key: Key, hashes: &[u8]) {
        let entry = [key.checksum(hashes).as_bytes(), hashes].concat();
        if let Err(error) = fs::create_dir_all(&self.folder).and_then(|()| fs::write(self.path(key), entry)) {
            tracing::debug!("cannot remember a digest in {}: {error}", self.folder.display());
        }
    }

    fn path(&self, key: Key) -> PathBuf {
        self.folder.join(key.0.to_hex().as_str())
    }
}

impl Key {
    fn checksum(self, hashes: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(self.0.as_bytes(), hashes)
    }
}
