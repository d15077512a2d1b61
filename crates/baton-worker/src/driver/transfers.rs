//! The driver's part in moving pages: it starts loads and fetches, and queues their copies between steps.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_core::PageHash;
use baton_engine::{Arrival, DeviceError, JobKey, LoadId, PageLoad, PageName};
use baton_model::PageCopy;
use baton_proto::link::Prefetch;
use tokio::sync::oneshot;

use super::Driver;
use crate::pages::{Arrivals, Export, Fetch, Patience, Wanted};

/// A source may be silent for this long, and for a few steps more, since both workers copy between their steps.
const SILENCE: Duration = Duration::from_secs(3);
const SILENT_STEPS: f64 = 4.0;

/// What the tasks that move pages tell the driver.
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
    /// The same for the fetch of a job or a prefetch.
    Fetched(JobKey),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A job waits for it.
    Start,
    /// A router waits to hear that it has ended.
    Prefetch,
}

/// A fetch that is running, or that waits for one.
pub(super) struct Fetching {
    pub(super) key: JobKey,
    pub(super) purpose: Purpose,
    pub(super) peer: SocketAddr,
    pub(super) chains: Arc<[Vec<PageHash>]>,
    /// The fetch that is already bringing its first pages.
    pub(super) follows: Option<JobKey>,
}

impl Driver {
    pub(super) fn handle_transfer(&mut self, event: TransferEvent) -> Result<(), DeviceError> {
        match event {
            TransferEvent::Find { names, reply } => {
                // Only a stop has a deadline, so peers must not put a switch off.
                if !self.drains_to_switch() {
                    self.stay();
                }
                reply.send(self.engine.find_pages(&names)).ok();
            }
            TransferEvent::Export(export) => export.queue(&mut self.engine)?,
            TransferEvent::Arrived(arrivals) => self.arrivals.push(arrivals),
            TransferEvent::Loaded(load) => self.engine.finish_load(load),
            TransferEvent::Fetched(key) => self.finish_fetch(key),
        }
        Ok(())
    }

    /// Queues one copy of all that has arrived since the last step.
    pub(super) fn import_arrivals(&mut self) -> Result<(), DeviceError> {
        if self.arrivals.is_empty() {
            return Ok(());
        }
        let (mut arrivals, mut pages, mut waiters) = (Vec::new(), Vec::new(), Vec::new());
        for Arrivals { load, pages: batch, copied } in self.arrivals.drain(..) {
            arrivals.extend(batch.iter().map(|page| Arrival { name: page.name, load }));
            pages.extend(batch);
            waiters.push(copied);
        }
        let mut unplaced = Vec::new();
        self.engine.receive_pages(&arrivals, |executor, places| {
            let mut copies = Vec::new();
            for (page, &place) in pages.into_iter().zip(places) {
                match place {
                    Some(place) => copies.push(PageCopy { page: place, host: page.bytes }),
                    None => unplaced.push(page),
                }
            }
            executor.import(copies, move || drop(waiters))
        })?;
        for page in unplaced.into_iter().filter(|page| !self.engine.has_page(page.name)) {
            self.served.transfers.tiers.keep(page);
        }
        Ok(())
    }

    pub(super) fn start_load(&self, load: PageLoad) {
        let paging = self.engine.paging();
        let patience = self.patience(load.names.len() * paging.page_tokens());
        let (id, transfers) = (load.id, Arc::clone(&self.served.transfers));
        self.runtime.spawn(async move {
            transfers.load(load, patience).await;
            transfers.tell(TransferEvent::Loaded(id));
        });
    }

    pub(super) fn prefetch(&mut self, link: u64, Prefetch { id, peer, mut pages }: Prefetch) {
        let paging = self.engine.paging();
        pages.truncate(paging.longest_sequence(self.engine.capacity().pages) / paging.page_tokens());
        self.fetch(JobKey { link, id }, Purpose::Prefetch, peer.address, vec![pages]);
    }

    /// Fetches the pages of `chains`. If another fetch is bringing the first that is missing, it waits for that one,
    /// so that jobs which arrive together copy their prefix once.
    pub(super) fn fetch(
        &mut self,
        key: JobKey,
        purpose: Purpose,
        peer: SocketAddr,
        chains: Vec<Vec<PageHash>>,
    ) {
        let mut fetching = Fetching { key, purpose, peer, chains: chains.into(), follows: None };
        fetching.follows = fetching.chains.first().and_then(|chain| self.fetch_that_brings(chain));
        if fetching.follows.is_none() {
            self.spawn_fetch(&fetching);
        }
        self.fetches.push(fetching);
    }

    fn fetch_that_brings(&self, chain: &[PageHash]) -> Option<JobKey> {
        let hit = self.engine.longest_hit(chain);
        let next = chain.get(hit)?;
        let brings = |other: &&Fetching| other.chains.iter().any(|theirs| theirs.get(hit) == Some(next));
        self.fetches.iter().filter(|other| other.follows.is_none()).find(brings).map(|other| other.key)
    }

    fn spawn_fetch(&mut self, fetching: &Fetching) {
        // The pages that arrive must not evict the start of their own prefix.
        fetching.chains.iter().for_each(|chain| self.engine.touch(chain));
        let paging = self.engine.paging();
        let in_pool = Wanted { paging, chains: &fetching.chains }.held(|name| self.engine.has_page(name));
        let longest = fetching.chains.iter().map(Vec::len).max().unwrap_or(0);
        let fetch = Fetch {
            peer: fetching.peer,
            chains: Arc::clone(&fetching.chains),
            in_pool,
            is_prefetch: fetching.purpose == Purpose::Prefetch,
            patience: self.patience(longest * paging.page_tokens()),
        };
        let (key, transfers) = (fetching.key, Arc::clone(&self.served.transfers));
        self.runtime.spawn(async move {
            transfers.fetch(&fetch).await;
            transfers.tell(TransferEvent::Fetched(key));
        });
    }

    fn finish_fetch(&mut self, key: JobKey) {
        let is_it = |fetching: &Fetching| fetching.key == key && fetching.follows.is_none();
        let Some(place) = self.fetches.iter().position(is_it) else { return };
        let Fetching { purpose, chains, .. } = self.fetches.swap_remove(place);
        // They came earliest first, and should be evicted deepest first.
        chains.iter().for_each(|chain| self.engine.touch(chain));
        match purpose {
            Purpose::Start => self.engine.resume(key),
            Purpose::Prefetch => self.links.acknowledge_prefetch(key),
        }
        let followers: Vec<_> = self.fetches.extract_if(.., |other| other.follows == Some(key)).collect();
        for follower in followers {
            self.spawn_fetch(&follower);
            self.fetches.push(Fetching { follows: None, ..follower });
        }
    }

    /// A transfer is given up once it has taken longer than computing its tokens would have.
    fn patience(&self, tokens: usize) -> Patience {
        let load = self.engine.load();
        let duration = |seconds: f64| Duration::try_from_secs_f64(seconds.min(3600.0)).unwrap_or_default();
        let silence = SILENCE + duration(SILENT_STEPS * load.step_seconds);
        let computing = duration(load.cost.prefill_seconds(0, tokens));
        Patience { silence, computing, deadline: Instant::now() + silence + computing }
    }
}
