//! One mapping of host memory, handed out a page at a time.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use baton_engine::DeviceError;
use memmap2::{MmapOptions, MmapRaw};

use crate::program::PageLayout;

/// Keeps memory pinned for a device until it is dropped.
pub type PinGuard = Box<dyn Send + Sync>;

/// The memory of a [`HostPagePool`]. Unless it is pinned, only the pages that have been used are resident.
pub struct HostMemory {
    /// Declared before the mapping, so that it is dropped first.
    pin: OnceLock<PinGuard>,
    mapping: MmapRaw,
    layout: PageLayout,
    free: Mutex<FreePages>,
}

struct FreePages {
    /// Pages that were used and freed. They are reused first, since they are already resident.
    returned: Vec<usize>,
    untouched: std::ops::Range<usize>,
}

impl HostMemory {
    /// The first byte. The memory stays mapped for as long as its [`PinGuard`] lives.
    pub fn start(&self) -> *mut u8 {
        self.mapping.as_mut_ptr()
    }

    /// The size of the mapping.
    pub fn bytes(&self) -> usize {
        self.mapping.len()
    }

    pub(crate) fn keep_pinned(&self, guard: PinGuard) {
        self.pin.get_or_init(|| guard);
    }

    fn free(&self) -> MutexGuard<'_, FreePages> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Host memory for pages that are outside the devices. Clones share it.
#[derive(Clone)]
pub struct HostPagePool(pub(crate) Arc<HostMemory>);

impl HostPagePool {
    /// Maps memory that is not pinned. [`ModelExecutor::host_pool`](crate::ModelExecutor::host_pool) also pins it.
    pub fn new(layout: &PageLayout, pages: usize) -> Result<Self, DeviceError> {
        let bytes = pages.max(1).saturating_mul(layout.most_bytes());
        let mapping = MmapOptions::new().len(bytes).no_reserve_swap().map_anon().map_err(|error| {
            DeviceError(format!(
                "cannot map {bytes} bytes of host memory for KV pages: {error}; lower --kv-host-tokens"
            ))
        })?;
        let free = Mutex::new(FreePages { returned: Vec::new(), untouched: 0..pages });
        let pin = OnceLock::new();
        let layout = layout.clone();
        Ok(Self(Arc::new(HostMemory { pin, mapping: mapping.into(), layout, free })))
    }

    /// The sizes of the pool's pages.
    pub fn layout(&self) -> &PageLayout {
        &self.0.layout
    }

    /// Takes a page for cache group `group`, or returns `None` if all are in use. The page is not cleared.
    pub fn allocate(&self, group: usize) -> Option<HostPage> {
        let layout = self.layout();
        let mut free = self.0.free();
        let bytes = layout.bytes(group);
        let index = free.returned.pop().or_else(|| free.untouched.next())?;
        Some(HostPage { memory: Arc::clone(&self.0), index, group, bytes })
    }
}

/// The bytes of one page, laid out as [`PageLayout`] says. Dropping it returns the page to its pool.
pub struct HostPage {
    memory: Arc<HostMemory>,
    index: usize,
    group: usize,
    bytes: usize,
}

impl HostPage {
    /// The page's cache group.
    pub fn group(&self) -> usize {
        self.group
    }

    pub(crate) fn layout(&self) -> &PageLayout {
        &self.memory.layout
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.memory.start().wrapping_add(self.index * self.memory.layout.most_bytes())
    }
}

impl Deref for HostPage {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: this part of the mapping belongs to this page alone. Ranks write to it only while a batch owns it.
        unsafe { std::slice::from_raw_parts(self.start(), self.bytes) }
    }
}

impl DerefMut for HostPage {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.bytes) }
    }
}

impl Drop for HostPage {
    fn drop(&mut self) {
        self.memory.free().returned.push(self.index);
    }
}
