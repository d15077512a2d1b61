//! Brings pages from the stores to the driver. Each load or fetch is a task, so a slow one holds up only its own job.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use baton_core::{CopyRates, PageHash};
use baton_edge::LinkDialler;
use baton_engine::{LoadId, PageLoad, PageName, TierIndex};
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::events::{Arrivals, EventSender, TransferEvent};
use super::peer::PeerStore;
use super::pool::PoolStore;
use super::rates::Rate;
use super::tiers::LowerTiers;
use super::wanted::WantedPages;
use super::{PageStore, lock};
use crate::metrics::Traffic;

/// One batch takes at most the transit buffers divided by this, so that several transfers can run at once.
const BATCHES_IN_TRANSIT: usize = 4;
/// The time of a smaller copy is mostly latency, and says little of the rate.
const MIN_MEASURED_PAGES: usize = 8;

/// The pages of some sequences, to be fetched from a peer.
pub(crate) struct Fetch {
    pub(crate) peer: SocketAddr,
    /// The hashes of each sequence's pages, from its first.
    pub(crate) chains: Arc<[Vec<PageHash>]>,
    /// The pages of `chains` that the pool already has.
    pub(crate) in_pool: HashSet<PageName>,
    /// Whether no job waits for the fetch. A prefetch also loads what the lower tiers hold, which a job would load
    /// for itself when it starts.
    pub(crate) is_prefetch: bool,
    pub(crate) limits: TimeLimits,
}

/// How long a transfer may take before what is left of it counts as a miss.
#[derive(Clone, Copy)]
pub(crate) struct TimeLimits {
    /// The longest wait between two pages.
    pub(crate) silence: Duration,
    /// An estimate of the time to compute the transfer's pages.
    pub(crate) computing: Duration,
    pub(crate) deadline: Instant,
}

impl TimeLimits {
    async fn wait<T>(self, work: impl Future<Output = T>) -> Option<T> {
        timeout(self.silence.min(self.deadline.saturating_duration_since(Instant::now())), work).await.ok()
    }
}

/// A store, with the counters and the rate that its reads update.
struct MeteredStore<'a> {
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
    /// How many reads by peers are in progress.
    serving: AtomicUsize,
}

/// Counts one read by a peer until it is dropped.
pub(super) struct PeerReadGuard<'a>(&'a AtomicUsize);

impl Drop for PeerReadGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Transfers {
    pub(crate) fn new(tiers: Arc<LowerTiers>, dialler: LinkDialler, events: EventSender) -> Self {
        let batch_pages = tiers.sizes.transit_pages / BATCHES_IN_TRANSIT;
        let pool = PoolStore { events, buffers: tiers.buffers.clone(), batch_pages };
        Self { tiers, pool, dialler, rates: Rates::default(), serving: AtomicUsize::new(0) }
    }

    /// The transfers that replace these after a switch of weights.
    pub(crate) fn successor(&self, tiers: Arc<LowerTiers>, events: EventSender) -> Self {
        Self::new(tiers, self.dialler.clone(), events)
    }

    /// The recent copy rates of pages. The rate for adapters is left at 0.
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

    pub(super) fn begin_serving(&self) -> PeerReadGuard<'_> {
        self.serving.fetch_add(1, Ordering::Relaxed);
        PeerReadGuard(&self.serving)
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.serving.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn send_event(&self, event: TransferEvent) {
        self.pool.send_event(event);
    }

    /// Brings in what the lower tiers have of the pages that a sequence waits for.
    pub(crate) async fn load(&self, PageLoad { id, names }: PageLoad, limits: TimeLimits) {
        self.copy_from_tiers(names, Some(id), limits).await;
    }

    /// Brings in the longest prefix of each chain that this worker and the peer can make up between them.
    pub(crate) async fn fetch(&self, fetch: &Fetch) {
        let Fetch { peer, chains, in_pool, limits, .. } = fetch;
        let began = Instant::now();
        let wanted = WantedPages { paging: &self.tiers.paging, chains };
        let is_local = |name| in_pool.contains(&name) || self.tiers.holds(name);
        let lacking = wanted.to_ask_about(is_local);
        let mut found = None;
        if !lacking.is_empty() {
            let answer = limits.wait(self.ask_peer(*peer, &lacking)).await;
            match answer.unwrap_or_else(|| Err(anyhow!("it did not answer in time"))) {
                Ok(answer) => found = Some(answer),
                Err(error) => {
                    tracing::warn!(%peer, "cannot fetch KV pages, so they are computed: {error:#}");
                    self.tiers.metrics.peer.misses.inc_by(lacking.len() as u64);
                }
            }
        }

        let on_peer = |name| found.as_ref().is_some_and(|(_, confirmed)| wanted.is_on_peer(name, confirmed));
        let is_held = |name| on_peer(name) || is_local(name);
        let mut needed =
            if fetch.is_prefetch { wanted.to_prefetch(is_held) } else { wanted.to_start(is_held) };
        needed.retain(|name| !in_pool.contains(name));
        let (from_peer, from_tiers): (Vec<_>, Vec<_>) = needed.into_iter().partition(|&name| on_peer(name));
        if let Some((store, _)) = &found {
            let source = MeteredStore { store, traffic: &self.tiers.metrics.peer, rate: &self.rates.peer };
            self.copy(source, from_peer, None, began, *limits).await;
        }
        if fetch.is_prefetch {
            self.copy_from_tiers(from_tiers, None, *limits).await;
        }
    }

    /// Connects, and learns which of `names` the peer holds.
    async fn ask_peer(&self, peer: SocketAddr, names: &[PageName]) -> Result<(PeerStore, HashSet<PageName>)> {
        let format = self.tiers.format.context("this worker has no fingerprint")?;
        let store = PeerStore::connect(peer, &self.dialler, format, &self.tiers.buffers).await?;
        let held = store.find(names).await?;
        Ok((store, held.into_iter().collect()))
    }

    async fn copy_from_tiers(&self, mut names: Vec<PageName>, load: Option<LoadId>, limits: TimeLimits) {
        let LowerTiers { host, disk, metrics, buffers, .. } = &*self.tiers;
        if let Some(host) = host {
            let held = names.extract_if(.., |name| host.holds(*name)).collect();
            let source = MeteredStore { store: host, traffic: &metrics.host, rate: &self.rates.host };
            names.extend(self.copy(source, held, load, Instant::now(), limits).await);
        }
        if let Some(disk) = disk {
            names.retain(|&name| disk.holds(name));
            let bytes = names.iter().map(|name| buffers.layout().bytes(name.group)).sum();
            if !lock(&self.rates.disk).is_worth_copying(bytes, limits.computing, Instant::now()) {
                return;
            }
            let source = MeteredStore { store: disk, traffic: &metrics.disk, rate: &self.rates.disk };
            self.copy(source, names, load, Instant::now(), limits).await;
        }
    }

    /// Copies pages from `source` into the pool, waits until they are there, and returns the names of the missing
    /// pages.
    async fn copy(
        &self,
        source: MeteredStore<'_>,
        names: Vec<PageName>,
        load: Option<LoadId>,
        began: Instant,
        limits: TimeLimits,
    ) -> HashSet<PageName> {
        let mut missing: HashSet<PageName> = names.iter().copied().collect();
        if missing.is_empty() {
            return missing;
        }
        let (copied, mut all_copied) = mpsc::channel(1);
        let wanted = missing.len();
        let mut bytes = 0;
        let mut batches = source.store.read(names).ready_chunks(self.pool.batch_pages);
        while let Some(Some(mut pages)) = limits.wait(batches.next()).await {
            pages.retain(|page| missing.remove(&page.name));
            bytes += pages.iter().map(|page| page.bytes.len() as u64).sum::<u64>();
            self.send_event(TransferEvent::Arrived(Arrivals { load, pages, copied: copied.clone() }));
        }
        drop((batches, copied));
        all_copied.recv().await;

        let hits = wanted - missing.len();
        source.traffic.hits.inc_by(hits as u64);
        source.traffic.misses.inc_by(missing.len() as u64);
        source.traffic.read_bytes.inc_by(bytes);
        if hits >= MIN_MEASURED_PAGES {
            lock(source.rate).observe(bytes, began, Instant::now());
        }
        missing
    }
}
