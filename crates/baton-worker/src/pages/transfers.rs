//! Brings pages from the stores to the driver. Each load or fetch is a task, so a slow one holds up only its own job.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use baton_core::{CopyRates, PageHash};
use baton_edge::LinkDialler;
use baton_engine::{LoadId, PageLoad, PageName, TierIndex};
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::metrics::Traffic;
use super::peer::PeerStore;
use super::pool::PoolStore;
use super::rates::Rate;
use super::{LowerTiers, Page, PageStore, Wanted, lock};
use crate::driver::{Event, TransferEvent};

/// One batch takes at most this part of the pages in transit, so that several transfers can run at once.
const BATCHES_IN_TRANSIT: usize = 4;
/// The time of a smaller copy is mostly latency, and says little of the rate.
const FEWEST_MEASURED_PAGES: usize = 8;

/// Pages that wait for the driver to copy them into the pool.
pub(crate) struct Arrivals {
    /// The load that asked for them, if any did.
    pub(crate) load: Option<LoadId>,
    pub(crate) pages: Vec<Page>,
    /// To be dropped once they are in the pool. Nothing is sent.
    pub(crate) copied: mpsc::Sender<()>,
}

/// The pages of some sequences, to be fetched from a peer.
pub(crate) struct Fetch {
    pub(crate) peer: SocketAddr,
    /// The hashes of each sequence's pages, from its first.
    pub(crate) chains: Arc<[Vec<PageHash>]>,
    /// Those of their pages that the pool has.
    pub(crate) in_pool: HashSet<PageName>,
    /// Whether no job waits for it. It then also brings in what the lower tiers hold, which a job loads as it starts.
    pub(crate) is_prefetch: bool,
    pub(crate) patience: Patience,
}

/// How long a transfer may take before what is left of it counts as a miss.
#[derive(Clone, Copy)]
pub(crate) struct Patience {
    /// Between two pages.
    pub(crate) silence: Duration,
    /// About what computing its pages would take.
    pub(crate) computing: Duration,
    pub(crate) deadline: Instant,
}

impl Patience {
    async fn wait<T>(self, work: impl Future<Output = T>) -> Option<T> {
        timeout(self.silence.min(self.deadline.saturating_duration_since(Instant::now())), work).await.ok()
    }
}

/// One store, with where its reads are counted.
struct Source<'a> {
    store: &'a dyn PageStore,
    traffic: &'a Traffic,
    rate: &'a Mutex<Rate>,
}

#[derive(Default)]
struct Rates {
    host: Mutex<Rate>,
    disk: Mutex<Rate>,
    peer: Mutex<Rate>,
}

pub(crate) struct Transfers {
    pub(crate) tiers: Arc<LowerTiers>,
    pub(super) pool: PoolStore,
    dialler: LinkDialler,
    rates: Rates,
    /// The reads by peers that are in progress.
    serving: AtomicUsize,
}

/// Counts one read by a peer until it is dropped.
pub(super) struct Serving<'a>(&'a AtomicUsize);

impl Drop for Serving<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Transfers {
    pub(crate) fn new(
        tiers: Arc<LowerTiers>,
        dialler: LinkDialler,
        events: Sender<Event>,
        instance: u64,
    ) -> Self {
        let batch_pages = tiers.sizes.transit_pages / BATCHES_IN_TRANSIT;
        let pool = PoolStore { events, instance, buffers: tiers.buffers.clone(), batch_pages };
        Self { tiers, pool, dialler, rates: Rates::default(), serving: AtomicUsize::new(0) }
    }

    /// Those of the worker once it has switched its weights, and become this instance.
    pub(crate) fn successor(&self, tiers: Arc<LowerTiers>, instance: u64) -> Self {
        Self::new(tiers, self.dialler.clone(), self.pool.events.clone(), instance)
    }

    /// It knows no rate for adapters.
    pub(crate) fn rates(&self) -> CopyRates {
        let now = Instant::now();
        let of = |rate: &Mutex<Rate>| lock(rate).bytes_per_second(now);
        CopyRates {
            host: of(&self.rates.host),
            disk: of(&self.rates.disk),
            peer: of(&self.rates.peer),
            adapter: 0.0,
        }
    }

    pub(super) fn begin_serving(&self) -> Serving<'_> {
        self.serving.fetch_add(1, Ordering::Relaxed);
        Serving(&self.serving)
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.serving.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn tell(&self, event: TransferEvent) {
        self.pool.tell(event);
    }

    /// Brings in what the lower tiers have of the pages that a sequence waits for.
    pub(crate) async fn load(&self, PageLoad { id, names }: PageLoad, patience: Patience) {
        self.copy_from_tiers(names, Some(id), patience).await;
    }

    /// Brings in the longest prefix of each chain that this worker and the peer can make up between them.
    pub(crate) async fn fetch(&self, fetch: &Fetch) {
        let Fetch { peer, chains, in_pool, patience, .. } = fetch;
        let (wanted, began) = (Wanted { paging: &self.tiers.paging, chains }, Instant::now());
        let is_local = |name| in_pool.contains(&name) || self.tiers.holds(name);
        let lacking = wanted.questions(is_local);
        let mut found = None;
        if !lacking.is_empty() {
            let answer = patience.wait(self.ask_peer(*peer, &lacking)).await;
            match answer.unwrap_or_else(|| Err(anyhow!("it did not answer in time"))) {
                Ok(answer) => found = Some(answer),
                Err(error) => {
                    tracing::warn!(%peer, "cannot fetch KV pages, so they are computed: {error:#}");
                    self.tiers.metrics.peer.misses.inc_by(lacking.len() as u64);
                }
            }
        }

        let on_peer = |name| found.as_ref().is_some_and(|(_, affirmed)| wanted.is_on_peer(name, affirmed));
        let is_held = |name| on_peer(name) || is_local(name);
        let mut needed =
            if fetch.is_prefetch { wanted.to_prefetch(is_held) } else { wanted.to_start(is_held) };
        needed.retain(|name| !in_pool.contains(name));
        let (from_peer, from_tiers): (Vec<_>, Vec<_>) = needed.into_iter().partition(|&name| on_peer(name));
        if let Some((store, _)) = &found {
            let source = Source { store, traffic: &self.tiers.metrics.peer, rate: &self.rates.peer };
            self.copy(source, from_peer, None, began, *patience).await;
        }
        if fetch.is_prefetch {
            self.copy_from_tiers(from_tiers, None, *patience).await;
        }
    }

    /// Connects, and learns which of `names` the peer holds.
    async fn ask_peer(&self, peer: SocketAddr, names: &[PageName]) -> Result<(PeerStore, HashSet<PageName>)> {
        let format = self.tiers.format.context("this worker has no fingerprint")?;
        let store = PeerStore::connect(peer, &self.dialler, format, &self.tiers.buffers).await?;
        let held = store.find(names).await?;
        Ok((store, held.into_iter().collect()))
    }

    async fn copy_from_tiers(&self, mut names: Vec<PageName>, load: Option<LoadId>, patience: Patience) {
        let LowerTiers { host, disk, metrics, buffers, .. } = &*self.tiers;
        if let Some(host) = host {
            let held;
            (held, names) = names.into_iter().partition(|&name| host.holds(name));
            let source = Source { store: host, traffic: &metrics.host, rate: &self.rates.host };
            names.extend(self.copy(source, held, load, Instant::now(), patience).await);
        }
        if let Some(disk) = disk {
            names.retain(|&name| disk.holds(name));
            let bytes = names.iter().map(|name| buffers.layout().bytes(name.group)).sum();
            if !lock(&self.rates.disk).is_worth_copying(bytes, patience.computing, Instant::now()) {
                return;
            }
            let source = Source { store: disk, traffic: &metrics.disk, rate: &self.rates.disk };
            self.copy(source, names, load, Instant::now(), patience).await;
        }
    }

    /// Ends once all that the source gave is in the pool, and returns the names that it did not give.
    async fn copy(
        &self,
        source: Source<'_>,
        names: Vec<PageName>,
        load: Option<LoadId>,
        began: Instant,
        patience: Patience,
    ) -> HashSet<PageName> {
        let mut missing: HashSet<PageName> = names.iter().copied().collect();
        if missing.is_empty() {
            return missing;
        }
        let (copied, mut all_copied) = mpsc::channel(1);
        let (wanted, mut bytes) = (missing.len(), 0);
        let mut batches = source.store.read(names).ready_chunks(self.pool.batch_pages);
        while let Some(Some(mut pages)) = patience.wait(batches.next()).await {
            pages.retain(|page| missing.remove(&page.name));
            bytes += pages.iter().map(|page| page.bytes.len() as u64).sum::<u64>();
            self.tell(TransferEvent::Arrived(Arrivals { load, pages, copied: copied.clone() }));
        }
        drop((batches, copied));
        all_copied.recv().await;

        let hits = wanted - missing.len();
        source.traffic.hits.inc_by(hits as u64);
        source.traffic.misses.inc_by(missing.len() as u64);
        source.traffic.read_bytes.inc_by(bytes);
        if hits >= FEWEST_MEASURED_PAGES {
            lock(source.rate).observe(bytes, began, Instant::now());
        }
        missing
    }
}
