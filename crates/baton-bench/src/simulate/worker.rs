//! One worker: the real engine, with its tiers and its ends of the network.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use baton_core::{CopyRates, Load, PageHash, Role, Tier};
use baton_dispatch::WorkerSpec;
use baton_engine::{AdapterLoad, Arrival, Engine, EngineConfig, JobKey, LoadId, PageName};

use super::copies::{Channel, FETCH_LATENCY, MeasuredRate};
use super::device::Device;
use super::fleet::Hardware;
use super::router::{Command, Update};
use super::tiers::LowerTiers;

/// What waits for the end of a worker's step.
pub(super) enum Input {
    Command(Command),
    Pages(Delivery),
    /// A copy into a slot has ended.
    Adapter(AdapterLoad),
}

/// A copy from a worker's own host memory or disk.
pub(super) struct Copying {
    pub(super) ends: Duration,
    pub(super) input: Input,
}

/// Pages whose copy has ended.
pub(super) struct Delivery {
    pub(super) names: Vec<PageName>,
    pub(super) purpose: Purpose,
}

/// What a copy is for.
pub(super) enum Purpose {
    /// A sequence whose hit lies in the lower tiers.
    Load(LoadId),
    /// A job that is held for a fetch of this chain of pages.
    Start(JobKey, Vec<PageHash>),
    Prefetch(u64, Vec<PageHash>),
}

pub(super) struct Worker {
    pub(super) engine: Engine<Device>,
    pub(super) inbox: Vec<Input>,
    /// When its step in progress ends; `None` while it is idle.
    pub(super) step_ends: Option<Duration>,
    pub(super) spec: WorkerSpec,
    tiers: Arc<LowerTiers>,
    /// For its next update.
    pub(super) unsent: Update,
    from_host: Channel,
    from_disk: Channel,
    network_in: Channel,
    network_out: Channel,
    host_rate: MeasuredRate,
    disk_rate: MeasuredRate,
    peer_rate: MeasuredRate,
    adapter_bytes: f64,
    adapter_rate: MeasuredRate,
}

impl Worker {
    pub(super) fn new(hardware: &Hardware, page_tokens: u32, role: Role) -> Result<Self> {
        let Hardware { card, storage, adapters, .. } = *hardware;
        let paging = card.paging(page_tokens);
        let tier_capacity = storage.capacity(&paging);
        let tiers = Arc::new(LowerTiers::new(paging, tier_capacity));
        let config = EngineConfig { short_steps: role == Role::Decode, ..EngineConfig::default() };
        let mut engine = Engine::new(Device::new(card, adapters, page_tokens), config)?;
        if storage.tokens() > 0 {
            engine = engine.with_tiers(Arc::clone(&tiers));
        }
        let spec = WorkerSpec {
            shares_pages: storage.network_bandwidth > 0.0,
            role,
            fingerprint: "simulated".into(),
            capacity: engine.capacity(),
            tier_capacity,
            page_bytes: card.page_bytes(page_tokens),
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
            from_host: Channel::new(storage.host_bandwidth),
            from_disk: Channel::new(storage.disk_bandwidth),
            network_in: Channel::new(storage.network_bandwidth),
            network_out: Channel::new(storage.network_bandwidth),
            host_rate: MeasuredRate::default(),
            disk_rate: MeasuredRate::default(),
            peer_rate: MeasuredRate::default(),
            adapter_bytes: adapters.bytes() as f64,
            adapter_rate: MeasuredRate::default(),
        })
    }

    /// What has happened since its last update, and how long its device worked for that.
    /// The copies that its engine has asked for begin, and are added to `copies`.
    pub(super) fn take_update(&mut self, now: Duration, copies: &mut Vec<Copying>) -> (Update, Duration) {
        let (mut update, news) = (std::mem::take(&mut self.unsent), self.engine.take_news());
        update.reports.extend(news.reports);
        update.pages = news.pages;
        update.pages.extend(self.tiers.take_events());
        let rates = [self.host_rate, self.disk_rate, self.peer_rate, self.adapter_rate];
        let [host, disk, peer, adapter] = rates.map(|rate| rate.bytes_per_second(now));
        update.load = Load { copy_rates: CopyRates { host, disk, peer, adapter }, ..self.engine.load() };
        for load in news.adapter_loads {
            let ends = self.from_host.carry(now, self.adapter_bytes);
            self.adapter_rate.observe(self.adapter_bytes, now..ends);
            copies.push(Copying { ends, input: Input::Adapter(load) });
        }
        for mut load in news.loads {
            let ends = self.load(now, &mut load.names);
            let delivery = Delivery { names: load.names, purpose: Purpose::Load(load.id) };
            copies.push(Copying { ends, input: Input::Pages(delivery) });
        }
        (update, news.busy)
    }

    /// Begins to copy those of `names` that its lower tiers hold. Leaves only them, and says when they arrive.
    fn load(&mut self, now: Duration, names: &mut Vec<PageName>) -> Duration {
        names.retain(|&name| self.tiers.tier_of(name).is_some());
        let [host_bytes, disk_bytes] = [Tier::Host, Tier::Disk].map(|tier| self.bytes_in(tier, names));
        let (from_host, from_disk) =
            (self.from_host.carry(now, host_bytes), self.from_disk.carry(now, disk_bytes));
        self.host_rate.observe(host_bytes, now..from_host);
        self.disk_rate.observe(disk_bytes, now..from_disk);
        from_host.max(from_disk)
    }

    /// Begins to fetch what it lacks of the longest prefix of `chain` that the two have between them.
    /// Returns those pages, and when they arrive.
    pub(super) fn fetch(
        &mut self,
        now: Duration,
        peer: &mut Self,
        chain: &[PageHash],
    ) -> (Vec<PageName>, Duration) {
        // The pages that arrive must not evict the start of their own prefix.
        self.engine.touch(chain);
        let paging = self.engine.paging();
        let name = |group, index: usize| PageName { hash: chain[index], group };
        let hit = paging.longest_hit(chain.len(), |group, mut indices| {
            indices.find(|&index| {
                self.tier_of(name(group, index)).or(peer.tier_of(name(group, index))).is_none()
            })
        });
        let mut names = Vec::new();
        for (group, group_paging) in paging.groups().iter().enumerate() {
            let needed = group_paging.seen(hit).into_iter().flatten().map(|index| name(group, index));
            names.extend(needed.filter(|&name| self.tier_of(name).is_none()));
        }
        if names.is_empty() {
            return (names, now);
        }
        // Pages leave a device only between its steps.
        let waits_for_step = peer.bytes_in(Tier::Device, &names) > 0.0;
        let ready = peer.step_ends.filter(|_| waits_for_step).unwrap_or(now) + FETCH_LATENCY;
        let bytes = (names.len() as u64 * self.spec.page_bytes) as f64;
        let disk_bytes = peer.bytes_in(Tier::Disk, &names);
        let read = peer.from_disk.carry(ready, disk_bytes);
        let arrival = read.max(peer.network_out.carry(ready, bytes)).max(self.network_in.carry(ready, bytes));
        peer.tiers.served(&names);
        self.peer_rate.observe(bytes, now..arrival);
        (names, arrival)
    }

    /// Puts pages in its pool, and lets what waited for them go on.
    pub(super) fn receive(&mut self, Delivery { names, purpose }: Delivery) -> Result<()> {
        let load = if let Purpose::Load(load) = purpose { Some(load) } else { None };
        let arrivals: Vec<_> = names.into_iter().map(|name| Arrival { name, load }).collect();
        self.engine.receive_pages(&arrivals, |_, _| Ok(()))?;
        for arrival in arrivals.iter().filter(|arrival| !self.engine.has_page(arrival.name)) {
            self.tiers.keep(arrival.name);
        }
        if let Purpose::Start(_, chain) | Purpose::Prefetch(_, chain) = &purpose {
            // They came earliest first, and should be evicted deepest first.
            self.engine.touch(chain);
        }
        match purpose {
            Purpose::Load(load) => self.engine.finish_load(load),
            Purpose::Start(job, _) => self.engine.resume(job),
            Purpose::Prefetch(id, _) => self.unsent.prefetched.push(id),
        }
        Ok(())
    }

    fn tier_of(&self, name: PageName) -> Option<Tier> {
        if self.engine.has_page(name) { Some(Tier::Device) } else { self.tiers.tier_of(name) }
    }

    /// The bytes of those of `names` whose fastest tier here is `tier`.
    fn bytes_in(&self, tier: Tier, names: &[PageName]) -> f64 {
        let pages = names.iter().filter(|&&name| self.tier_of(name) == Some(tier)).count();
        (pages as u64 * self.spec.page_bytes) as f64
    }
}
