//! KV pages outside the pool: in host memory, on disk, and on other workers.
//!
//! Each of these places is a [`PageStore`], and so is the device's `pool` when a peer reads it. A page's contents
//! follow from its name and the worker's fingerprint. So any copy is as good as computing the page, and a read that
//! fails is only a cache miss.
//!
//! `tiers` stores the pages that the engine offers, and `transfers` brings pages back, outside the step loop. `peer`
//! reads another worker's pages, and `service` gives this worker's pages to others.

mod disk;
mod events;
mod format;
mod host;
mod index;
mod messages;
mod peer;
mod pool;
mod rates;
mod service;
#[cfg(test)]
mod tests;
mod tiers;
mod transfers;
mod wanted;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use baton_engine::PageName;
use baton_model::{HostPage, HostPagePool};
use futures::channel::oneshot;
use futures::future::Shared;
use futures::stream::{self, BoxStream, Stream, StreamExt};

pub(crate) use self::events::{Arrivals, EventSender, TransferEvent};
pub(crate) use self::rates::Rate;
pub(crate) use self::service::PageService;
pub(crate) use self::tiers::{LowerTiers, TierSizes};
pub(crate) use self::transfers::{Fetch, TimeLimits, Transfers};
pub(crate) use self::wanted::WantedPages;

/// How often a read that lacks a buffer looks for one.
const BUFFER_POLL: Duration = Duration::from_millis(2);

/// A whole page in host memory.
pub(crate) struct Page {
    pub(crate) name: PageName,
    pub(crate) bytes: Arc<HostPage>,
}

/// The bytes of a page whose copy from the pool may not have ended yet. It fails only if the device fails.
type PendingPage = Shared<oneshot::Receiver<Arc<HostPage>>>;

/// A place that pages can be read from.
trait PageStore: Send + Sync {
    /// Reads the named pages. It never fails, but leaves out any page that is missing or damaged.
    fn read(&self, names: Vec<PageName>) -> BoxStream<'_, Page>;
}

/// Waits for room for a page. Buffers come free as other copies end, so this paces a fast source.
async fn buffer_for(buffers: &HostPagePool, name: PageName) -> HostPage {
    loop {
        match buffers.allocate(name.group) {
            Some(buffer) => return buffer,
            None => tokio::time::sleep(BUFFER_POLL).await,
        }
    }
}

/// Each name with a buffer for its page. Buffers are taken in order, so that later pages cannot starve the first.
fn with_buffers(buffers: &HostPagePool, names: Vec<PageName>) -> impl Stream<Item = (PageName, HostPage)> {
    stream::iter(names).then(move |name| async move { (name, buffer_for(buffers, name).await) })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
