//! What the tasks that move pages ask of the driver. Only the driver can reach the pool, between two steps.

use std::sync::Arc;

use baton_engine::{DeviceError, Engine, JobKey, LoadId, PageName};
use baton_model::{HostPage, ModelExecutor, PageCopy};
use tokio::sync::{mpsc, oneshot};

use super::Page;

/// Sends an event to the driver. The driver drops the events of a sender from before a switch of weights.
pub(crate) type EventSender = Box<dyn Fn(TransferEvent) + Send + Sync>;

pub(crate) enum TransferEvent {
    /// A peer asks which of these pages the pool has.
    Find {
        names: Vec<PageName>,
        reply: oneshot::Sender<Vec<bool>>,
    },
    /// A peer reads pages of the pool.
    Export(Export),
    Arrived(Arrivals),
    /// All pages that came for this load are in the pool.
    Loaded(LoadId),
    /// All pages that came for this fetch or prefetch are in the pool.
    Fetched(JobKey),
}

/// Pages that wait for the driver to copy them into the pool.
pub(crate) struct Arrivals {
    /// The engine's load that asked for the pages. `None` for a fetch.
    pub(crate) load: Option<LoadId>,
    pub(crate) pages: Vec<Page>,
    /// The driver drops this once the pages are in the pool. Nothing is ever sent on it.
    pub(crate) copied: mpsc::Sender<()>,
}

/// Asks the driver to copy pages out of the pool. Pages that the pool lacks are skipped.
pub(crate) struct Export {
    /// Each name with the buffer for its page.
    pub(super) wanted: Vec<(PageName, HostPage)>,
    pub(super) reply: oneshot::Sender<Vec<Page>>,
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
