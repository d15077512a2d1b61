//! What the engine asks of the tiers below its pool. It names the pages to copy, and its owner moves their bytes.
//!
//! A copy that is queued on the executor takes effect in order with the steps. So a page may be overwritten as soon as
//! its copy out is queued, and read as soon as its copy in is.

use baton_core::{PageHash, PageId, Paging};

use crate::DeviceError;

/// Identifies a whole page in any tier. The same tokens have a different page in each cache group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageName {
    /// The hash of the page's tokens and all before them. A snapshot has the hash of the page at whose end it was
    /// taken.
    pub hash: PageHash,
    /// An index into [`Executor::cache_groups`](crate::Executor::cache_groups), or for a page of a snapshot, one of
    /// [`Paging::snapshot_groups`].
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
    /// Its place in the pool, which is valid until the next step or copy is queued.
    pub id: PageId,
}

/// Identifies a [`PageLoad`]. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoadId(pub(crate) u64);

/// The pages that a sequence waits for. The owner gives those that it can find to
/// [`Engine::receive_pages`](crate::Engine::receive_pages), and then calls [`Engine::finish_load`](crate::Engine::finish_load).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageLoad {
    /// The id to pass to both calls.
    pub id: LoadId,
    /// The pages, in the order of the sequence.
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
    /// Called when pages have entered the prefix cache. The tiers may queue copies of them on `executor`.
    fn stored(&self, executor: &mut E, pages: &[CachedPage]) -> Result<(), DeviceError>;

    /// Called for pages that will soon be overwritten, in this order, so any copy must be queued now. A page is
    /// usually announced twice: when its eviction is near, and when it happens.
    fn evicting(&self, executor: &mut E, pages: &[CachedPage]) -> Result<(), DeviceError>;
}
