//! The tiers below the pool, as the engine sees them.

use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::{Result, bail};
use baton_core::{END_SNAPSHOTS, PageEvent, Paging, TierPages};
use baton_engine::{CachedPage, DeviceError, Executor, PageName, TierIndex, Tiers};
use baton_model::{HostPage, HostPagePool, ModelExecutor, PageCopy};
use baton_proto::link::Hello;
use futures::FutureExt;
use futures::channel::oneshot;

use super::Page;
use super::disk::{DiskSettings, DiskTier, QueuedPages};
use super::format::PageFormat;
use super::host::HostTier;
use crate::WorkerConfig;
use crate::metrics::TierMetrics;

/// At least this many pages can be in transit, however large they are.
const MIN_TRANSIT_PAGES: usize = 16;
/// At least this many snapshots can be in transit, so that a peer reads one within a step or two.
const SNAPSHOTS_IN_TRANSIT: usize = 2;

/// The host memory for pages, counted in pages.
#[derive(Clone, Copy)]
pub(crate) struct TierSizes {
    /// The capacity of the host tier. Each cache group's page counts as one.
    host_pages: usize,
    /// For pages on their way to or from the disk and other workers.
    pub(super) transit_pages: usize,
    /// For snapshots that wait for the disk.
    queued_snapshot_pages: usize,
}

pub(crate) struct LowerTiers {
    /// The memory of the host tier and of all pages in transit.
    pub(super) buffers: HostPagePool,
    pub(super) sizes: TierSizes,
    /// `None` if pages may not leave the process.
    pub(super) format: Option<PageFormat>,
    pub(super) paging: Paging,
    pub(super) host: Option<HostTier>,
    pub(super) disk: Option<DiskTier>,
    pub(super) metrics: TierMetrics,
}

impl TierSizes {
    /// Pages in transit get at least `transit_bytes`.
    pub(crate) fn new(
        config: &WorkerConfig,
        executor: &ModelExecutor,
        host_pages: usize,
        transit_bytes: usize,
    ) -> Self {
        let state_pages = executor.cache_groups().iter().map(|group| group.kind.state_pages()).sum::<usize>();
        let min_pages = MIN_TRANSIT_PAGES.max(SNAPSHOTS_IN_TRANSIT * state_pages);
        let transit_pages = (transit_bytes / executor.page_layout().most_bytes()).max(min_pages);
        let writes_snapshots = config.kv_disk.is_some() && state_pages > 0;
        let queued_snapshot_pages =
            if writes_snapshots { (END_SNAPSHOTS * state_pages).max(transit_pages / 2) } else { 0 };
        Self { host_pages, transit_pages, queued_snapshot_pages }
    }

    /// Allocates the memory for all these pages. No step may be queued.
    pub(crate) fn allocate(&self, executor: &mut ModelExecutor) -> Result<HostPagePool, DeviceError> {
        executor.host_pool(self.host_pages + self.transit_pages + self.queued_snapshot_pages)
    }
}

impl LowerTiers {
    /// `buffers` come from [`TierSizes::allocate`], and `hello` has the worker's fingerprint and cache groups.
    pub(crate) fn open(
        config: &WorkerConfig,
        hello: &Hello,
        sizes: TierSizes,
        buffers: HostPagePool,
        metrics: TierMetrics,
    ) -> Result<Self> {
        let paging = Paging::new(hello.capacity.page_tokens, &hello.cache_groups);
        let mut tiers = Self::without_disk(&hello.fingerprint, paging, sizes, buffers, metrics);
        tiers.disk = tiers.open_disk(config)?;
        Ok(tiers)
    }

    /// Gives up these tiers' memory and files for empty ones of another fingerprint. It blocks.
    ///
    /// The engine must no longer use the old tiers. Reads that are still under way stay with them, and find nothing.
    pub(crate) fn reopen(&self, config: &WorkerConfig, fingerprint: &str) -> Self {
        if let Some(host) = &self.host {
            host.clear();
        }
        if let Some(disk) = &self.disk {
            futures::executor::block_on(disk.close());
        }
        let mut tiers = Self::without_disk(
            fingerprint,
            self.paging.clone(),
            self.sizes,
            self.buffers.clone(),
            self.metrics.clone(),
        );
        match tiers.open_disk(config) {
            Ok(disk) => tiers.disk = disk,
            Err(error) => tracing::warn!("going on without --kv-disk: {error}"),
        }
        tiers
    }

    fn without_disk(
        fingerprint: &str,
        paging: Paging,
        sizes: TierSizes,
        buffers: HostPagePool,
        metrics: TierMetrics,
    ) -> Self {
        Self {
            sizes,
            format: PageFormat::new(fingerprint, buffers.layout()),
            host: (sizes.host_pages > 0).then(|| HostTier::new(sizes.host_pages, &paging)),
            disk: None,
            buffers,
            paging,
            metrics,
        }
    }

    /// A folder that cannot be created is an error in the settings. After any other failure, the worker runs without
    /// the disk tier.
    fn open_disk(&self, config: &WorkerConfig) -> Result<Option<DiskTier>> {
        let (Some(folder), Some(tokens)) = (&config.kv_disk, config.kv_disk_tokens) else { return Ok(None) };
        let Some(format) = self.format else {
            tracing::warn!(
                "going on without --kv-disk, since this device has no fingerprint to vouch for its pages"
            );
            return Ok(None);
        };
        let capacity = self.paging.tier_pages(tokens.get());
        let max_queued = QueuedPages {
            of_kv: self.sizes.transit_pages / 2,
            of_snapshots: self.sizes.queued_snapshot_pages,
        };
        let settings = DiskSettings { folder, format, capacity, max_queued };
        match DiskTier::open(&settings, &self.paging, &self.buffers) {
            Ok(disk) => Ok(Some(disk)),
            Err(error) if !folder.is_dir() && error.kind() != ErrorKind::StorageFull => {
                bail!("kv-disk is {}, which is no folder and cannot be made one: {error}", folder.display())
            }
            Err(error) => {
                tracing::warn!(
                    "going on without --kv-disk, since {} cannot be used: {error}",
                    folder.display()
                );
                Ok(None)
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.host.is_none() && self.disk.is_none()
    }

    /// Fills in the tiers' fields of a hello. The next [`Self::take_events`] gives the changes from that state.
    pub(crate) fn describe(&self, hello: &mut Hello) {
        hello.page_bytes = self.format.map_or(0, |_| self.buffers.layout().most_bytes() as u64);
        if let Some(host) = &self.host {
            hello.tier_capacity.host = host.capacity as u64;
            hello.host_pages = host.index().reported();
        }
        if let Some(disk) = &self.disk {
            hello.tier_capacity.disk = disk.capacity as u64;
            hello.disk_pages = disk.state().index.reported();
        }
    }

    pub(crate) fn held_pages(&self) -> TierPages {
        TierPages {
            host: self.host.as_ref().map_or(0, |host| host.index().len() as u64),
            disk: self.disk.as_ref().map_or(0, |disk| disk.state().index.len() as u64),
        }
    }

    pub(crate) fn take_events(&self) -> impl Iterator<Item = PageEvent> {
        let of_host = self.host.iter().flat_map(|host| host.index().take_events());
        of_host.chain(self.disk.iter().flat_map(|disk| disk.state().index.take_events()))
    }

    /// Whether a peer can read this page from a tier. A snapshot's page counts only if one tier has the whole snapshot.
    pub(super) fn can_give(&self, name: PageName) -> bool {
        if !name.is_of_snapshot(&self.paging) {
            return self.holds(name);
        }
        self.host.as_ref().is_some_and(|host| host.index().has_snapshot(name.hash))
            || self.disk.as_ref().is_some_and(|disk| disk.state().index.has_snapshot(name.hash))
    }

    /// Keeps a fetched page for which the pool has no room.
    pub(crate) fn keep(&self, Page { name, bytes }: Page) {
        let Some(host) = self.host.as_ref().filter(|host| !host.holds(name)) else { return };
        self.metrics.host.written_bytes.inc_by(bytes.len() as u64);
        let (sender, pending) = oneshot::channel();
        sender.send(bytes).ok();
        host.make_room();
        host.index().insert(name, pending.shared());
    }

    /// Waits for the writes to disk that are queued.
    pub(crate) async fn flush(&self) {
        if let Some(disk) = &self.disk {
            disk.flush().await;
        }
    }

    /// Whether two pages that the engine offers one after the other are of one snapshot.
    fn are_of_one_snapshot(&self, page: &CachedPage, next: &CachedPage) -> bool {
        page.name.is_of_snapshot(&self.paging)
            && next.name == PageName { group: page.name.group + 1, ..page.name }
    }

    /// Copies each page from the pool to the disk and to `host`, if they lack it and a buffer is free.
    fn save(
        &self,
        executor: &mut ModelExecutor,
        pages: &[CachedPage],
        host: Option<&HostTier>,
    ) -> Result<(), DeviceError> {
        let mut copies = Vec::new();
        let mut senders = Vec::new();
        for unit in pages.chunk_by(|page, next| self.are_of_one_snapshot(page, next)) {
            // The disk takes all of a snapshot or none.
            let disk = self.disk.as_ref().filter(|disk| disk.has_room(unit[0].name, unit.len()));
            for &CachedPage { name, id } in unit {
                let host = host.filter(|host| !host.holds(name));
                let is_on_disk = self.disk.as_ref().is_some_and(|disk| disk.holds(name));
                if let Some((buffer, sender)) = self.reserve(name, host, disk.filter(|_| !is_on_disk)) {
                    copies.push(PageCopy { page: id, host: buffer });
                    senders.push(sender);
                }
            }
        }
        executor.export(copies, |pages| {
            for (sender, page) in senders.into_iter().zip(pages) {
                sender.send(Arc::new(page)).ok();
            }
        })
    }

    /// Adds a pending page to the given tiers. Returns the buffer to copy the page into, and the channel on which to
    /// send the filled buffer.
    fn reserve(
        &self,
        name: PageName,
        host: Option<&HostTier>,
        disk: Option<&DiskTier>,
    ) -> Option<(HostPage, oneshot::Sender<Arc<HostPage>>)> {
        if host.is_none() && disk.is_none() {
            return None;
        }
        if let Some(host) = host {
            host.make_room();
        }
        let buffer = self.buffers.allocate(name.group)?;
        let (sender, pending) = oneshot::channel();
        let pending = pending.shared();
        if let Some(host) = host {
            host.index().insert(name, pending.clone());
            self.metrics.host.written_bytes.inc_by(buffer.len() as u64);
        }
        if let Some(disk) = disk {
            disk.write(name, pending);
            self.metrics.disk.written_bytes.inc_by(buffer.len() as u64);
        }
        Some((buffer, sender))
    }
}

impl TierIndex for LowerTiers {
    fn holds(&self, name: PageName) -> bool {
        self.host.as_ref().is_some_and(|host| host.holds(name))
            || self.disk.as_ref().is_some_and(|disk| disk.holds(name))
    }
}

impl Tiers<ModelExecutor> for LowerTiers {
    fn stored(&self, executor: &mut ModelExecutor, pages: &[CachedPage]) -> Result<(), DeviceError> {
        // The pool has these pages now, so the host's room is better spent on others.
        if let Some(host) = &self.host {
            host.demote(pages.iter().map(|page| page.name));
        }
        self.save(executor, pages, None)
    }

    fn evicting(&self, executor: &mut ModelExecutor, pages: &[CachedPage]) -> Result<(), DeviceError> {
        // The host tier gets only the last pages that fit, since they would push any earlier ones out again.
        let room = self.host.as_ref().map_or(0, |host| host.capacity);
        let units = pages.chunk_by(|page, next| self.are_of_one_snapshot(page, next));
        let totals = units.rev().scan(0, |total, unit| {
            *total += unit.len();
            Some(*total)
        });
        let fitting = totals.take_while(|&total| total <= room).last().unwrap_or(0);
        let (first, last) = pages.split_at(pages.len() - fitting);
        self.save(executor, last, self.host.as_ref())?;
        self.save(executor, first, None)
    }
}
