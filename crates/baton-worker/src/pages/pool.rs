//! The device's KV pool as a [`PageStore`], for peers that read it. The driver answers between two steps.

use baton_engine::PageName;
use baton_model::{HostPage, HostPagePool};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::oneshot;

use super::events::{EventSender, Export, TransferEvent};
use super::{Page, PageStore, with_buffers};

/// One batch is copied while the one before it is sent.
const BATCHES_IN_FLIGHT: usize = 2;

pub(super) struct PoolStore {
    pub(super) events: EventSender,
    pub(super) buffers: HostPagePool,
    /// The most pages in one [`Export`].
    pub(super) batch_pages: usize,
}

impl PoolStore {
    pub(super) fn send_event(&self, event: TransferEvent) {
        (self.events)(event);
    }

    /// Whether the pool has each of these pages. `None` if the worker is stopping, or switching its weights.
    pub(super) async fn find(&self, names: Vec<PageName>) -> Option<Vec<bool>> {
        let (reply, found) = oneshot::channel();
        self.send_event(TransferEvent::Find { names, reply });
        found.await.ok()
    }

    async fn export(&self, wanted: Vec<(PageName, HostPage)>) -> Vec<Page> {
        let (reply, pages) = oneshot::channel();
        self.send_event(TransferEvent::Export(Export { wanted, reply }));
        pages.await.unwrap_or_default()
    }
}

impl PageStore for PoolStore {
    fn read(&self, names: Vec<PageName>) -> BoxStream<'_, Page> {
        with_buffers(&self.buffers, names)
            .ready_chunks(self.batch_pages)
            .map(|wanted| self.export(wanted))
            .buffered(BATCHES_IN_FLIGHT)
            .flat_map(stream::iter)
            .boxed()
    }
}
