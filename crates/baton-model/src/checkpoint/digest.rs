//! The digest of the weight files, computed on several cores.

use std::ops::Range;
use std::thread;

use super::digest_cache::DigestCache;
use super::weights::WeightFile;
use crate::ModelError;

/// Each piece is hashed alone, so the digest does not depend on the number of threads.
const PIECE_BYTES: u64 = 16 << 20;
/// Small enough to be hashed while it is still in the core's cache.
const READ_BYTES: usize = 128 << 10;
const MAX_THREADS: usize = 16;

/// Adds the hash of every piece of every file, in order. A file that `cache` knows is not read.
pub(super) fn add_files(
    digest: &mut blake3::Hasher,
    files: &[WeightFile],
    cache: Option<&DigestCache>,
) -> Result<(), ModelError> {
    for file in files {
        let hashes = match cache {
            Some(cache) => recall_or_hash(file, cache)?,
            None => hash_file(file)?,
        };
        digest.update(&hashes);
    }
    Ok(())
}

fn recall_or_hash(file: &WeightFile, cache: &DigestCache) -> Result<Vec<u8>, ModelError> {
    let Some(key) = cache.key(file) else { return hash_file(file) };
    if let Some(hashes) = cache.get(key) {
        return Ok(hashes);
    }
    // If the file changes while it is hashed, its key changes too, so the stale entry is never found.
    let hashes = hash_file(file)?;
    cache.put(key, &hashes);
    Ok(hashes)
}

fn hash_file(file: &WeightFile) -> Result<Vec<u8>, ModelError> {
    let starts = (0..file.bytes).step_by(PIECE_BYTES as usize);
    let pieces: Vec<Range<u64>> = starts.map(|start| start..file.bytes.min(start + PIECE_BYTES)).collect();
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    thread::scope(|scope| {
        let shares = pieces.chunks(pieces.len().div_ceil(threads).max(1));
        let workers: Vec<_> = shares.map(|share| scope.spawn(move || hash_pieces(file, share))).collect();
        let mut hashes = Vec::new();
        for worker in workers {
            hashes.extend(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(hashes)
    })
}

/// The pieces' hashes, one after another.
fn hash_pieces(file: &WeightFile, pieces: &[Range<u64>]) -> Result<Vec<u8>, ModelError> {
    let mut buffer = vec![0; READ_BYTES];
    let mut hashes = Vec::new();
    for range in pieces {
        let mut hasher = blake3::Hasher::new();
        for offset in range.clone().step_by(READ_BYTES) {
            let bytes = &mut buffer[..READ_BYTES.min((range.end - offset) as usize)];
            file.read(offset, bytes)?;
            hasher.update(bytes);
        }
        hashes.extend(hasher.finalize().as_bytes());
    }
    Ok(hashes)
}
