//! One worker: the real engine, with its tiers and its ends of the network.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use baton_core::{CopyRates, Load, PageHash, Role, Tier};
use baton_dispatch::WorkerSpec;
use baton_engine::{AdapterLoad, Arrival, Engine, EngineConfig, JobKey, LoadId, PageChain, PageName};

use super::copies::{Channel, CopyRate, FETCH_LATENCY};
use super::design::WorkerDesign;
use super::device::SimulatedDevice;
use super::router::{Command, Update};
use super::tiers::LowerTiers;

/// A message for a worker, which takes it once its current step has ended.
pub(super) enum Input {
    Command(Command),
    Pages(Delivery),
    /// The copy of an adapter into a slot has ended.
    Adapter(AdapterLoad),
}

/// A copy from a worker's own host memory or disk, which has started and becomes an input when it ends.
pub(super) struct LocalCopy {
    pub(super) ends: Duration,
    pub(super) input: Input,
}

/// Pages whose copy has ended.
pub(super) struct Delivery {
    pub(super) names: Vec<PageName>,
    /// For a fetch from a peer, the prefix that the pages belong to. Otherwise it is empty.
    pub(super) chain: Vec<PageHash>,
    pub(super) purpose: Purpose,
}

/// What a copy of pages is for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// A sequence whose hit lies in the lower tiers.
    Load(LoadId),
    /// A job that waits for a fetch from a peer.
    Start(JobKey),
    /// A fetch that no job waits for yet, by the router's id for it.
    Prefetch(u64),
}

pub(super) struct Worker {
    pub(super) engine: Engine<SimulatedDevice>,
    pub(super) inbox: Vec<Input>,
    /// When its step in progress ends; `None` while it is idle.
    pub(super) step_ends: Option<Duration>,
    pub(super) spec: WorkerSpec,
    tiers: Arc<LowerTiers>,
    /// What the worker will tell the router in its next update.
    pub(super) unsent: Update,
    from_host: Channel,
    from_disk: Channel,
    network_in: Channel,
    network_out: Channel,
    host_rate: CopyRate,
    disk_rate: CopyRate,
    peer_rate: CopyRate,
    adapter_bytes: f64,
    adapter_rate: CopyRate,
}

impl Worker {
    pub(super) fn new(design: &WorkerDesign, role: Role) -> Result<Self> {
        let WorkerDesign { storage, adapters, .. } = *design;
        let paging = design.paging();
        let tier_capacity = storage.capacity(&paging);
        let tiers = Arc::new(LowerTiers::new(&paging, tier_capacity));
        let config = EngineConfig { short_steps: role == Role::Decode, ..EngineConfig::default() };
        let mut engine = Engine::new(SimulatedDevice::new(design), config)?;
        if storage.tokens() > 0 {
            engine = engine.with_tiers(Arc::clone(&tiers));
        }
        let spec = WorkerSpec {
            shares_pages: storage.network_bandwidth > 0.0,
            role,
            fingerprint: "simulated".into(),
            capacity: engine.capacity(),
            tier_capacity,
            page_bytes: design.costs.page_bytes(design.page_tokens),
            cache_groups: engine.cache_kinds(),
            adapter_slots: adapters.slots(),
            load: engine.load(),
            ..WorkerSpec::default()
        };
        Ok(Self {
            engine,
            inbox: Vec::new(),
            step_ends: None,
            spec,
            tiers,
            unsent: Update::default(),
            from_host: Channel::new(storage.host_bandwidth()),
            from_disk: Channel::new(storage.disk_bandwidth),
            network_in: Channel::new(storage.network_bandwidth),
            network_out: Channel::new(storage.network_bandwidth),
            host_rate: CopyRate::default(),
            disk_rate: CopyRate::default(),
            peer_rate: CopyRate::default(),
            adapter_bytes: adapters.bytes() as f64,
            adapter_rate: CopyRate::default(),
        })
    }

    /// Returns what has happened since the last update, and how long the device worked meanwhile.
    /// It also starts the copies that the engine has asked for, and adds them to `copies`.
    pub(super) fn take_update(&mut self, now: Duration, copies: &mut Vec<LocalCopy>) -> (Update, Duration) {
        let mut update = std::mem::take(&mut self.unsent);
        let output = self.engine.take_output();
        update.reports.extend(output.reports);
        update.pages = output.pages;
        update.pages.extend(self.tiers.take_events());
        let copy_rates = CopyRates {
            host: self.host_rate.bytes_per_second(now),
            disk: self.disk_rate.bytes_per_second(now),
            peer: self.peer_rate.bytes_per_second(now),
            adapter: self.adapter_rate.bytes_per_second(now),
        };
        update.load = Load { copy_rates, ..self.engine.load() };
        for load in output.adapter_loads {
            let ends = self.from_host.carry(now, self.adapter_bytes);
            self.adapter_rate.observe(self.adapter_bytes, now..ends);
            copies.push(LocalCopy { ends, input: Input::Adapter(load) });
        }
        for mut load in output.loads {
            let ends = self.load(now, &mut load.names);
            let delivery = Delivery { names: load.names, chain: Vec::new(), purpose: Purpose::Load(load.id) };
            copies.push(LocalCopy { ends, input: Input::Pages(delivery) });
        }
        (update, output.busy)
    }

    /// Drops the `names` that no lower tier holds, starts to copy the others, and returns when they will arrive.
    fn load(&mut self, now: Duration, names: &mut Vec<PageName>) -> Duration {
        names.retain(|&name| self.tiers.tier_of(name).is_some());
        let host_bytes = self.bytes_in(Tier::Host, names);
        let disk_bytes = self.bytes_in(Tier::Disk, names);
        let from_host = self.from_host.carry(now, host_bytes);
        let from_disk = self.from_disk.carry(now, disk_bytes);
        self.host_rate.observe(host_bytes, now..from_host);
        self.disk_rate.observe(disk_bytes, now..from_disk);
        from_host.max(from_disk)
    }

    /// The pages that this worker lacks of the longest prefix of `chain` that it and `peer` hold between them.
    pub(super) fn pages_to_fetch(
        &mut self,
        peer: &Self,
        chain: &[PageHash],
        purpose: Purpose,
    ) -> Vec<PageName> {
        // The pages that arrive must not evict the start of their own prefix.
        self.engine.touch(chain);
        let chain = PageChain::new(self.engine.paging(), chain);
        let is_held = |name| self.tier_of(name).or(peer.tier_of(name)).is_some();
        let resumable = chain.prefix(chain.hit(is_held));
        // A recurrent model resumes only at a snapshot. A prefetch also takes the KV beyond the last snapshot,
        // because the sequence is still running on the peer and will have a later one when it moves.
        let with_kv =
            if let Purpose::Prefetch(_) = purpose { chain.prefix(chain.kv_hit(is_held)) } else { resumable };
        let names = with_kv.seen_kv_names().chain(resumable.snapshot_names());
        names.filter(|&name| self.tier_of(name).is_none()).collect()
    }

    /// Starts to copy pages from `peer`, and returns when they will arrive.
    pub(super) fn begin_fetch(&mut self, now: Duration, peer: &mut Self, names: &[PageName]) -> Duration {
        // Pages leave a device only between its steps.
        let waits_for_step = peer.bytes_in(Tier::Device, names) > 0.0;
        let ready = peer.step_ends.filter(|_| waits_for_step).unwrap_or(now) + FETCH_LATENCY;
        let bytes = (names.len() as u64 * self.spec.page_bytes) as f64;
        let disk_bytes = peer.bytes_in(Tier::Disk, names);
        let read = peer.from_disk.carry(ready, disk_bytes);
        let arrival = read.max(peer.network_out.carry(ready, bytes)).max(self.network_in.carry(ready, bytes));
        peer.tiers.served(names);
        self.peer_rate.observe(bytes, now..arrival);
        arrival
    }

    /// Puts pages in the pool, and wakes whatever waited for them.
    pub(super) fn receive(&mut self, Delivery { names, chain, purpose }: Delivery) -> Result<()> {
        let load = if let Purpose::Load(load) = purpose { Some(load) } else { None };
        let arrivals: Vec<_> = names.into_iter().map(|name| Arrival { name, load }).collect();
        self.engine.receive_pages(&arrivals, |_, _| Ok(()))?;
        for arrival in arrivals.iter().filter(|arrival| !self.engine.has_page(arrival.name)) {
            self.tiers.keep(arrival.name);
        }
        if !chain.is_empty() {
            // The pages arrived from the prefix's start on, but its end should be evicted first.
            self.engine.touch(&chain);
        }
        match purpose {
            Purpose::Load(load) => self.engine.finish_load(load),
            Purpose::Start(job) => self.engine.resume(job),
            Purpose::Prefetch(id) => self.unsent.prefetched.push(id),
        }
        Ok(())
    }

    fn tier_of(&self, name: PageName) -> Option<Tier> {
        if self.engine.has_page(name) { Some(Tier::Device) } else { self.tiers.tier_of(name) }
    }

    /// The bytes of the pages among `names` whose fastest tier on this worker is `tier`.
    fn bytes_in(&self, tier: Tier, names: &[PageName]) -> f64 {
        let pages = names.iter().filter(|&&name| self.tier_of(name) == Some(tier)).count();
        (pages as u64 * self.spec.page_bytes) as f64
    }
}
