//! The engine's pool as a store, for peers that read it. The driver answers between two steps.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use baton_engine::{DeviceError, Engine, PageName};
use baton_model::{HostPage, HostPool, ModelExecutor, PageCopy};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::oneshot;

use super::{Page, PageStore, with_buffers};
use crate::driver::{Event, TransferEvent};

/// One batch is copied while the one before it is sent.
const BATCHES_IN_FLIGHT: usize = 2;

pub(super) struct PoolStore {
    pub(super) events: Sender<Event>,
    /// That of the worker's hello. The driver takes no event from before a switch of weights.
    pub(super) instance: u64,
    pub(super) buffers: HostPool,
    /// The most pages in one [`Export`].
    pub(super) batch_pages: usize,
}

/// Asks the driver to copy out those of some pages that the pool has.
pub(crate) struct Export {
    /// Each name with the buffer for its page.
    wanted: Vec<(PageName, HostPage)>,
    reply: oneshot::Sender<Vec<Page>>,
}

impl Export {
    pub(crate) fn queue(self, engine: &mut Engine<ModelExecutor>) -> Result<(), DeviceError> {
        let names: Vec<PageName> = self.wanted.iter().map(|&(name, _)| name).collect();
        engine.send_pages(&names, |executor, places| {
            let found = self.wanted.into_iter().zip(places);
            let found =
                found.filter_map(|((name, host), &place)| Some((name, PageCopy { page: place?, host })));
            let (names, copies): (Vec<_>, Vec<_>) = found.unzip();
            executor.export(copies, move |pages| {
                let named =
                    names.into_iter().zip(pages).map(|(name, page)| Page { name, bytes: Arc::new(page) });
                self.reply.send(named.collect()).ok();
            })
        })
    }
}

impl PoolStore {
    /// If the driver has ended, the process is about to.
    pub(super) fn tell(&self, event: TransferEvent) {
        self.events.send(Event::Transfer { instance: self.instance, event }).ok();
    }

    /// Whether the pool has each of these pages. `None` if the worker is stopping, or switching its weights.
    pub(super) async fn find(&self, names: Vec<PageName>) -> Option<Vec<bool>> {
        let (reply, found) = oneshot::channel();
        self.tell(TransferEvent::Find { names, reply });
        found.await.ok()
    }

    async fn export(&self, wanted: Vec<(PageName, HostPage)>) -> Vec<Page> {
        let (reply, pages) = oneshot::channel();
        self.tell(TransferEvent::Export(Export { wanted, reply }));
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
