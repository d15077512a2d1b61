//! Moves objects into the cache, in ranges that are requested in parallel and written in order.
//!
//! A partial file is thus always the start of its object, and a download that was cut off resumes at its length.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::{StreamExt, stream};
use object_store::ObjectStore;

use super::failure::Failure;
use super::listing::Object;
use crate::HubSettings;
use crate::cache::partial;
use crate::progress::Progress;

pub(super) const RANGE_BYTES: u64 = 8 << 20;
/// How many ranges are requested, or wait to be written, at once. It bounds the memory of a download.
const RANGES_IN_FLIGHT: usize = 16;

/// An object on its way into the cache.
pub(super) struct Transfer<'a> {
    object: &'a Object,
    blob: PathBuf,
    partial: PathBuf,
    /// The length that an earlier attempt left in the partial file.
    resume_at: u64,
}

impl<'a> Transfer<'a> {
    /// `None` if the folder `blobs` has the object already.
    pub(super) fn new(object: &'a Object, blobs: &Path, settings: &HubSettings) -> Option<Self> {
        let name = object.blob_name();
        let blob = blobs.join(&name);
        if has_size(&blob, object.size) {
            return None;
        }
        // No checksum could show that a power cut has damaged a partial file, so only this boot's file is resumed.
        let partial = partial::own_path(settings, blobs, &name);
        let resume_at = Some(partial::length(&partial)).filter(|&length| length <= object.size).unwrap_or(0);
        Some(Self { object, blob, partial, resume_at })
    }

    pub(super) fn missing_bytes(&self) -> u64 {
        self.object.size - self.resume_at
    }

    fn missing_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let starts = (self.resume_at..self.object.size).step_by(RANGE_BYTES as usize);
        starts.map(|start| start..self.object.size.min(start + RANGE_BYTES))
    }

    fn open_partial(&self) -> io::Result<File> {
        let file = File::options().create(true).append(true).open(&self.partial)?;
        if file.metadata()?.len() != self.resume_at {
            file.set_len(self.resume_at)?;
        }
        Ok(file)
    }

    /// Turns the partial file into the blob. If another node has finished the blob meanwhile, that copy stays,
    /// because replacing a file fails its readers on NFS.
    fn publish(&self) -> io::Result<()> {
        if has_size(&self.blob, self.object.size) {
            fs::remove_file(&self.partial)
        } else {
            fs::rename(&self.partial, &self.blob)
        }
    }
}

/// Completes every transfer. Writing blocks the calling thread, while the requests go on as tasks of the runtime.
pub(super) async fn run_all(
    store: &Arc<dyn ObjectStore>,
    transfers: &[Transfer<'_>],
    progress: &Progress,
) -> Result<(), Failure> {
    let requests = transfers.iter().flat_map(|transfer| {
        transfer.missing_ranges().map(|range| {
            let store = Arc::clone(store);
            let object = transfer.object.clone();
            tokio::spawn(async move { object.read(store.as_ref(), range).await })
        })
    });
    let mut responses = stream::iter(requests).buffered(RANGES_IN_FLIGHT);
    for transfer in transfers {
        let bar = progress.begin_file(&transfer.object.name, transfer.missing_bytes());
        let mut file = transfer.open_partial()?;
        let mut own_responses = responses.by_ref().take(transfer.missing_ranges().count());
        while let Some(response) = own_responses.next().await {
            let bytes = response.unwrap_or_else(|error| resume_unwind(error.into_panic()))?;
            file.write_all(&bytes)?;
            bar.inc(bytes.len() as u64);
        }
        file.sync_all()?;
        transfer.publish()?;
        bar.finish();
    }
    Ok(())
}

fn has_size(path: &Path, size: u64) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.len() == size)
}
