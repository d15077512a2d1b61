//! The two files of a disk tier: `kv-N.pages` has a slot for each page, and `kv-N.index` a header and a record for
//! each slot.
//!
//! Nothing is synced, and a crash may tear either file anywhere. That is safe, since a page is used only if it matches
//! the checksum in its record.

use std::fs::{DirBuilder, File, Permissions, TryLockError};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use baton_core::PageHash;
use baton_engine::PageName;

use crate::pages::format::{Checksum, PageFormat};

const MAGIC: &[u8; 32] = b"baton kv disk tier, version 1\n\0\0";
/// The size of a record, and of the header.
const RECORD_BYTES: usize = 64;
/// The part of a record before its own checksum.
const FIELD_BYTES: usize = 48;
/// The most workers that share one folder.
const MAX_WORKERS: usize = 256;

/// What the index says of one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Record {
    pub(super) name: PageName,
    pub(super) checksum: Checksum,
    /// Rises with each write, so that a restarted worker evicts the oldest pages first.
    pub(super) serial: u64,
}

impl Record {
    fn encode(self, format: PageFormat) -> Vec<u8> {
        let group = (self.name.group as u64).to_le_bytes();
        let serial = self.serial.to_le_bytes();
        let fields = [&self.name.hash.0[..], &self.checksum, &group, &serial].concat();
        [&fields[..], &format.checksum(self.name, &fields)].concat()
    }

    fn decode(bytes: &[u8; RECORD_BYTES], format: PageFormat) -> Option<Self> {
        let (hash, rest) = bytes.split_first_chunk()?;
        let (checksum, rest) = rest.split_first_chunk()?;
        let (group, rest) = rest.split_first_chunk()?;
        let (serial, own_checksum) = rest.split_first_chunk()?;
        let name = PageName { hash: PageHash(*hash), group: u64::from_le_bytes(*group) as usize };
        let record = Self { name, checksum: *checksum, serial: u64::from_le_bytes(*serial) };
        (format.checksum(name, &bytes[..FIELD_BYTES]) == own_checksum).then_some(record)
    }
}

pub(super) struct Files {
    /// Locked while it is open, so that each worker in a folder has files of its own.
    index: File,
    pages: File,
    /// The same file, for writes that bypass the page cache. Not every file system has those.
    direct_pages: Option<File>,
    pub(super) format: PageFormat,
    slot_bytes: u64,
}

impl Files {
    /// Takes a pair of files that no running worker has locked. It prefers a pair of this format, and otherwise empties
    /// the first free pair.
    pub(super) fn open(
        folder: &Path,
        format: PageFormat,
        slot_bytes: usize,
        slots: usize,
    ) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let header = [*MAGIC, format.0].concat();
        let path = |number: usize, ending: &str| folder.join(format!("kv-{number}.{ending}"));
        let has_header = |index: &File| {
            let mut found = [0; RECORD_BYTES];
            index.read_exact_at(&mut found, 0).is_ok() && found[..] == header
        };
        let lock = |number: usize| Some((number, open_locked(&path(number, "index")).transpose()?));
        let existing = (0..MAX_WORKERS).take_while(|&number| path(number, "index").exists());
        let ours = existing.filter_map(lock).find(|(_, index)| index.as_ref().is_ok_and(has_header));
        let (number, index) = ours
            .or_else(|| (0..MAX_WORKERS).find_map(lock))
            .ok_or_else(|| io::Error::other(format!("{MAX_WORKERS} other workers use it")))?;

        let index = index?;
        let pages = open_private(&path(number, "pages"), 0)?;
        let direct_pages = open_private(&path(number, "pages"), libc::O_DIRECT).ok();
        if !has_header(&index) {
            index.set_len(0)?;
            pages.set_len(0)?;
            index.write_all_at(&header, 0)?;
        }
        let files = Self { index, pages, direct_pages, format, slot_bytes: slot_bytes as u64 };
        shorten(&files.index, record_offset(slots))?;
        shorten(&files.pages, files.slot_offset(slots))?;
        Ok(files)
    }

    /// A failure is harmless, since the next tier then takes another pair of files.
    pub(super) fn unlock(&self) {
        self.index.unlock().ok();
    }

    /// The record of each slot that has been used, or `None` for a damaged record.
    pub(super) fn records(&self) -> Vec<Option<Record>> {
        let mut reader = BufReader::new(&self.index);
        let mut bytes = [0; RECORD_BYTES];
        let next = || reader.read_exact(&mut bytes).ok().map(|()| Record::decode(&bytes, self.format));
        std::iter::from_fn(next).skip(1).collect()
    }

    pub(super) fn write(&self, slot: usize, record: Record, page: &[u8]) -> io::Result<()> {
        // Copying into the page cache takes time from the steps. A direct write fails for a page that is not whole
        // blocks.
        let offset = self.slot_offset(slot);
        if self.direct_pages.as_ref().is_none_or(|direct| direct.write_all_at(page, offset).is_err()) {
            self.pages.write_all_at(page, offset)?;
        }
        self.index.write_all_at(&record.encode(self.format), record_offset(slot))
    }

    pub(super) fn read(&self, slot: usize, page: &mut [u8]) -> io::Result<()> {
        self.pages.read_exact_at(page, self.slot_offset(slot))
    }

    fn slot_offset(&self, slot: usize) -> u64 {
        (slot as u64).saturating_mul(self.slot_bytes)
    }
}

fn record_offset(slot: usize) -> u64 {
    (slot as u64).saturating_add(1).saturating_mul(RECORD_BYTES as u64)
}

fn shorten(file: &File, max_bytes: u64) -> io::Result<()> {
    if file.metadata()?.len() > max_bytes { file.set_len(max_bytes) } else { Ok(()) }
}

/// `None` if another worker has locked the file.
fn open_locked(path: &Path) -> io::Result<Option<File>> {
    let file = open_private(path, 0)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Pages reveal callers' prompts, so nobody else may own the file, read it, or point it elsewhere.
fn open_private(path: &Path, flags: i32) -> io::Result<File> {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW | flags);
    let file = options.open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other(format!("{} is not a plain file of this user", path.display())));
    }
    file.set_permissions(Permissions::from_mode(0o600))?;
    Ok(file)
}
