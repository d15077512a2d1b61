//! What the engine asks of the tiers below its pool. It names the pages to copy, and its owner moves their bytes.
//!
//! A copy that is queued on the executor takes effect in order with the steps. So a page may be overwritten as soon as
//! its copy out is queued, and read as soon as its copy in is.

use baton_core::{PageHash, PageId, Paging};

use crate::DeviceError;

/// Names a whole page wherever it is kept. The same tokens have another page in each cache group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageName {
    /// Of its tokens and all that precede them.
    pub hash: PageHash,
    /// An index into [`Executor::cache_groups`](crate::Executor::cache_groups). The pages of a snapshot, which
    /// has the hash of the page at whose end it was taken, count on from there: see [`Paging::snapshot_groups`].
    pub group: usize,
}

impl PageName {
    /// The pages of the snapshot with this hash. A model without a state has none.
    pub fn of_snapshot(paging: &Paging, hash: PageHash) -> impl Iterator<Item = Self> + use<> {
        paging.snapshot_groups().map(move |group| Self { hash, group })
    }

    /// Whether it is part of a snapshot.
    pub fn is_of_snapshot(self, paging: &Paging) -> bool {
        self.group >= paging.kv_groups().len()
    }
}

/// A whole page in the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CachedPage {
    /// What it holds.
    pub name: PageName,
    /// Where it lies until the next step or copy is queued.
    pub id: PageId,
}

/// Names a [`PageLoad`]. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoadId(pub(crate) u64);

/// The pages that a sequence waits for. The owner gives those that it can find to
/// [`Engine::receive_pages`](crate::Engine::receive_pages), and then calls [`Engine::finish_load`](crate::Engine::finish_load).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageLoad {
    /// For those two calls.
    pub id: LoadId,
    /// The earliest first.
    pub names: Vec<PageName>,
}

/// A page whose bytes are ready to be copied into the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// What it holds.
    pub name: PageName,
    /// The load that asked for it. Without one it becomes a free cached page.
    pub load: Option<LoadId>,
}

/// What the lower tiers hold.
pub trait TierIndex: Send + Sync {
    /// Whether a load of this page is likely to succeed. A wrong answer costs only time.
    fn holds(&self, name: PageName) -> bool;
}

/// The tiers below the pool of an engine whose executor is `E`. No method may wait.
///
/// A snapshot is offered whole, with its pages side by side and in order.
pub trait Tiers<E>: TierIndex {
    /// These pages have just entered the cache. Their copies may be queued on `executor`.
    fn stored(&self, executor: &mut E, pages: &[CachedPage]) -> Result<(), DeviceError>;

    /// These pages will soon be overwritten, in this order, so any copy of them must be queued now. A page is
    /// usually named twice: as it nears its eviction, and when that comes.
    fn evicting(&self, executor: &mut E, pages: &[CachedPage]) -> Result<(), DeviceError>;
}
