//! The tier on disk. It gets every page as it is computed, so that even a worker that is killed finds them again.

mod files;
#[cfg(test)]
mod tests;
mod writer;

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};

use baton_core::{Paging, Tier};
use baton_engine::PageName;
use baton_model::{HostPage, HostPagePool};
use futures::channel::oneshot;
use futures::stream::{BoxStream, StreamExt};

use self::files::{Files, Record};
use self::writer::{Writer, WriterCommand};
use super::format::{Checksum, PageFormat};
use super::index::LruIndex;
use super::{Page, PageStore, PendingPage, lock, with_buffers};

/// How many pages one load reads and checks at once.
const PARALLEL_READS: usize = 4;

#[derive(Clone)]
pub(super) struct Entry {
    slot: usize,
    contents: Contents,
}

#[derive(Clone)]
enum Contents {
    /// The page waits for the writer, so reads take it from memory.
    Queued(PendingPage),
    Written(Checksum),
}

/// Counts of pages that wait in memory for the writer. KV and snapshots are counted apart, so that neither can fill the
/// queue for the other.
#[derive(Clone, Copy, Default)]
pub(super) struct QueuedPages {
    pub(super) of_kv: usize,
    pub(super) of_snapshots: usize,
}

impl QueuedPages {
    fn of_kind(&mut self, is_of_snapshot: bool) -> &mut usize {
        if is_of_snapshot { &mut self.of_snapshots } else { &mut self.of_kv }
    }
}

pub(super) struct State {
    pub(super) index: LruIndex<Entry>,
    /// Slots whose page was damaged, or was evicted with the rest of its snapshot.
    free_slots: Vec<usize>,
    /// The slots from here on have never been used.
    used_slots: usize,
    /// Falls to `used_slots` when a write fails, as it does on a full disk.
    max_slots: usize,
    queued: QueuedPages,
}

pub(super) struct DiskSettings<'a> {
    pub(super) folder: &'a Path,
    pub(super) format: PageFormat,
    /// How many pages the tier holds at most. It is at least 1.
    pub(super) capacity: usize,
    /// While this many pages wait for a slow disk, further pages are not written.
    pub(super) max_queued: QueuedPages,
}

pub(super) struct DiskTier {
    pub(super) capacity: usize,
    max_queued: QueuedPages,
    files: Arc<Files>,
    buffers: HostPagePool,
    state: Arc<Mutex<State>>,
    writer: mpsc::Sender<WriterCommand>,
}

impl DiskTier {
    /// Finds the pages that an earlier worker of this format left.
    pub(super) fn open(settings: &DiskSettings, paging: &Paging, buffers: &HostPagePool) -> io::Result<Self> {
        let &DiskSettings { folder, format, capacity, max_queued } = settings;
        let files = Arc::new(Files::open(folder, format, buffers.layout().most_bytes(), capacity)?);
        let mut records: Vec<_> = files.records().into_iter().enumerate().collect();
        records.sort_by_key(|(_, record)| record.map(|record| record.serial));
        let serial = records.last().and_then(|(_, record)| *record).map_or(0, |record| record.serial);
        let mut state = State {
            index: LruIndex::new(Tier::Disk, paging),
            free_slots: Vec::new(),
            used_slots: records.len(),
            max_slots: capacity,
            queued: QueuedPages::default(),
        };
        for (slot, record) in records {
            match record.filter(|record| record.name.group < paging.snapshot_groups().end) {
                Some(Record { name, checksum, .. }) => {
                    let older =
                        state.index.insert(name, Entry { slot, contents: Contents::Written(checksum) });
                    state.free_slots.extend(older.map(|entry| entry.slot));
                }
                None => state.free_slots.push(slot),
            }
        }
        state.index.take_events();

        let state = Arc::new(Mutex::new(state));
        let writer = Writer::new(&files, &state, serial).start()?;
        Ok(Self { capacity, max_queued, files, buffers: buffers.clone(), state, writer })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Also marks the page as recently used.
    pub(super) fn holds(&self, name: PageName) -> bool {
        self.state().index.get(name).is_some()
    }

    /// Whether the tier can take `count` more pages of the same kind as `name` now.
    pub(super) fn has_room(&self, name: PageName, count: usize) -> bool {
        let mut state = self.state();
        let mut max_queued = self.max_queued;
        let limit = *max_queued.of_kind(state.index.is_of_snapshot(name));
        *state.queued_like(name) + count <= limit && state.has_slots()
    }

    /// Queues the write of a page. The tier must lack the page, and [have room](Self::has_room) for it.
    pub(super) fn write(&self, name: PageName, page: PendingPage) {
        let mut state = self.state();
        let Some(slot) = state.take_slot() else { return };
        state.index.insert(name, Entry { slot, contents: Contents::Queued(page.clone()) });
        *state.queued_like(name) += 1;
        self.writer.send(WriterCommand::Write { name, slot, page }).ok();
    }

    /// Waits for the writes that are queued.
    pub(super) async fn flush(&self) {
        let (flushed, wait) = oneshot::channel();
        self.writer.send(WriterCommand::Flush(flushed)).ok();
        wait.await.ok();
    }

    /// Finishes the queued writes, and lets another tier take the files. A later read of a slot that the other tier has
    /// overwritten fails its checksum.
    pub(super) async fn close(&self) {
        self.flush().await;
        self.files.unlock();
    }

    async fn read_one(&self, name: PageName, mut buffer: HostPage) -> Option<Page> {
        let Entry { slot, contents } = self.state().index.get(name)?.clone();
        let checksum = match contents {
            Contents::Queued(page) => return Some(Page { name, bytes: page.await.ok()? }),
            Contents::Written(checksum) => checksum,
        };
        let files = Arc::clone(&self.files);
        let read = tokio::task::spawn_blocking(move || {
            let is_intact =
                files.read(slot, &mut buffer).is_ok() && files.format.checksum(name, &buffer) == checksum;
            is_intact.then_some(buffer)
        });
        let page = read.await.ok()?.map(|buffer| Page { name, bytes: Arc::new(buffer) });
        if page.is_none() && self.state().remove(name, slot) {
            tracing::debug!(slot, "a page on disk is damaged");
            self.state().free_slots.push(slot);
        }
        page
    }
}

impl PageStore for DiskTier {
    fn read(&self, names: Vec<PageName>) -> BoxStream<'_, Page> {
        with_buffers(&self.buffers, names)
            .map(|(name, buffer)| self.read_one(name, buffer))
            .buffered(PARALLEL_READS)
            .filter_map(std::future::ready)
            .boxed()
    }
}

impl State {
    /// The count of queued pages of the same kind as `name`.
    fn queued_like(&mut self, name: PageName) -> &mut usize {
        self.queued.of_kind(self.index.is_of_snapshot(name))
    }

    /// False once failed writes have taken every slot out of use.
    fn has_slots(&self) -> bool {
        self.index.len() + self.free_slots.len() > 0 || self.used_slots < self.max_slots
    }

    fn take_slot(&mut self) -> Option<usize> {
        if let Some(slot) = self.free_slots.pop() {
            return Some(slot);
        }
        if self.used_slots < self.max_slots {
            self.used_slots += 1;
            return Some(self.used_slots - 1);
        }
        self.free_slots.extend(self.index.evict().into_iter().map(|entry| entry.slot));
        self.free_slots.pop()
    }

    /// `None` if the page has been evicted from that slot meanwhile.
    fn entry(&mut self, name: PageName, slot: usize) -> Option<&mut Entry> {
        self.index.peek_mut(name).filter(|entry| entry.slot == slot)
    }

    /// Returns whether the page was still in that slot.
    fn remove(&mut self, name: PageName, slot: usize) -> bool {
        self.entry(name, slot).is_some() && self.index.remove(name).is_some()
    }
}
