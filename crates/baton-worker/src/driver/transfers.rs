//! The driver's part in moving pages: it starts loads and fetches, and queues their copies between steps.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use baton_core::PageHash;
use baton_engine::{Arrival, DeviceError, JobKey, PageLoad};
use baton_model::PageCopy;
use baton_proto::link::Prefetch;

use super::{Driver, Event};
use crate::pages::{Arrivals, EventSender, Fetch, TimeLimits, TransferEvent, WantedPages};

/// A source may be silent for this long, and for a few steps more, since both workers copy between their steps.
const SILENCE: Duration = Duration::from_secs(3);
const SILENT_STEPS: f64 = 4.0;

/// Passes the events of transfers to the driver, marked with the worker's current `instance`.
pub(super) fn transfer_events(events: &Sender<Event>, instance: u64) -> EventSender {
    let events = events.clone();
    // A send fails only if the driver has ended, and the process is then about to exit.
    Box::new(move |event| _ = events.send(Event::Transfer { instance, event }))
}

/// Why pages are fetched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A job waits for the pages.
    Start,
    /// A router waits to hear that the fetch has ended.
    Prefetch,
}

/// A fetch that is running, or that waits for another fetch to end.
pub(super) struct ActiveFetch {
    key: JobKey,
    purpose: Purpose,
    peer: SocketAddr,
    chains: Arc<[Vec<PageHash>]>,
    /// The fetch that this one waits for, because it is already bringing the first missing page.
    follows: Option<JobKey>,
}

impl Driver {
    pub(super) fn handle_transfer(&mut self, event: TransferEvent) -> Result<(), DeviceError> {
        match event {
            TransferEvent::Find { names, reply } => {
                // A switch of weights has no deadline, so peers that kept asking could delay it for ever.
                if !self.drains_to_switch() {
                    self.restart_grace_period();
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
        let mut arrivals = Vec::new();
        let mut pages = Vec::new();
        let mut waiters = Vec::new();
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
        let limits = self.time_limits(load.names.len() * paging.page_tokens());
        let id = load.id;
        let transfers = Arc::clone(&self.served.transfers);
        self.runtime.spawn(async move {
            transfers.load(load, limits).await;
            transfers.send_event(TransferEvent::Loaded(id));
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
        let mut fetching = ActiveFetch { key, purpose, peer, chains: chains.into(), follows: None };
        fetching.follows = fetching.chains.first().and_then(|chain| self.fetch_that_brings(chain));
        if fetching.follows.is_none() {
            self.spawn_fetch(&fetching);
        }
        self.fetches.push(fetching);
    }

    fn fetch_that_brings(&self, chain: &[PageHash]) -> Option<JobKey> {
        let hit = self.engine.longest_hit(chain);
        let next = chain.get(hit)?;
        let brings = |other: &&ActiveFetch| other.chains.iter().any(|theirs| theirs.get(hit) == Some(next));
        self.fetches.iter().filter(|other| other.follows.is_none()).find(brings).map(|other| other.key)
    }

    fn spawn_fetch(&mut self, fetching: &ActiveFetch) {
        // The pages that arrive must not evict the start of their own prefix.
        for chain in fetching.chains.iter() {
            self.engine.touch(chain);
        }
        let paging = self.engine.paging();
        let in_pool =
            WantedPages { paging, chains: &fetching.chains }.held(|name| self.engine.has_page(name));
        let longest = fetching.chains.iter().map(Vec::len).max().unwrap_or(0);
        let fetch = Fetch {
            peer: fetching.peer,
            chains: Arc::clone(&fetching.chains),
            in_pool,
            is_prefetch: fetching.purpose == Purpose::Prefetch,
            limits: self.time_limits(longest * paging.page_tokens()),
        };
        let key = fetching.key;
        let transfers = Arc::clone(&self.served.transfers);
        self.runtime.spawn(async move {
            transfers.fetch(&fetch).await;
            transfers.send_event(TransferEvent::Fetched(key));
        });
    }

    fn finish_fetch(&mut self, key: JobKey) {
        let is_finished = |fetching: &ActiveFetch| fetching.key == key && fetching.follows.is_none();
        let Some(place) = self.fetches.iter().position(is_finished) else { return };
        let ActiveFetch { purpose, chains, .. } = self.fetches.swap_remove(place);
        // Pages arrive from the start of a sequence, but its last pages should be evicted first.
        for chain in chains.iter() {
            self.engine.touch(chain);
        }
        match purpose {
            Purpose::Start => self.engine.resume(key),
            Purpose::Prefetch => self.links.acknowledge_prefetch(key),
        }
        let followers: Vec<_> = self.fetches.extract_if(.., |other| other.follows == Some(key)).collect();
        for follower in followers {
            self.spawn_fetch(&follower);
            self.fetches.push(ActiveFetch { follows: None, ..follower });
        }
    }

    /// A transfer is given up once it has taken longer than computing its tokens would have.
    fn time_limits(&self, tokens: usize) -> TimeLimits {
        let load = self.engine.load();
        let duration = |seconds: f64| Duration::try_from_secs_f64(seconds.min(3600.0)).unwrap_or_default();
        let silence = SILENCE + duration(SILENT_STEPS * load.step_seconds);
        let computing = duration(load.cost.prefill_seconds(0, tokens));
        TimeLimits { silence, computing, deadline: Instant::now() + silence + computing }
    }
}
