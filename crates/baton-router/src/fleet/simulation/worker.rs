//! One worker process: the real engine on the toy model, and its side of the link and of transfers.

use std::sync::Arc;

use baton_core::{CacheKind, Job, Load, PageHash, Report, Residence, Rules, Task, TierPages};
use baton_engine::{AdapterLoad, Arrival, Engine, EngineConfig, JobKey, PageChain, PageName, TierIndex};
use baton_proto::link::wire::link_request::Command;
use baton_proto::link::{Hello, Peer, Prefetch, Update, Version};

use super::images::{self, ToyEncoder};
use super::pages::{HostTier, Page, Purpose, Transfer, Wanted};
use super::settings::Settings;
use super::toy::{ToyDevice, ToyRules, card};
use super::weights::{FIRST_REVISION, Weights};

/// The cost of a token of prefill that a worker reports to routers. The toy's real steps take the same time
/// whatever they hold, and with that cost no fetch or hand-off would ever be worthwhile.
const SECONDS_PER_TOKEN: f64 = 0.005;

pub(super) struct ToyWorker {
    pub(super) engine: Engine<ToyDevice>,
    pub(super) draining: bool,
    pub(super) refusals: u64,
    pub(super) instance: u64,
    /// The transfers that the worker has asked for since the world last collected them.
    pub(super) transfers: Vec<Transfer>,
    pub(super) adapter_loads: Vec<AdapterLoad>,
    pub(super) bad_sources: u64,
    pub(super) weights: Weights,
    settings: Settings,
    host: Arc<HostTier>,
    reports: Vec<(JobKey, Report)>,
    prefetched: Vec<JobKey>,
}

fn new_engine(
    kinds: &[CacheKind],
    settings: &Settings,
    revision: &str,
) -> (Engine<ToyDevice>, Arc<HostTier>) {
    let mut engine = Engine::new(ToyDevice::new(kinds, settings, revision), EngineConfig::default()).unwrap();
    if settings.version >= Version::ENCODERS {
        engine = engine.with_image_encoder(ToyEncoder::default(), images::LIMITS).unwrap();
    }
    let host = Arc::new(HostTier::new(settings.host_pages, engine.paging()));
    if settings.host_pages > 0 {
        engine = engine.with_tiers(Arc::clone(&host));
    }
    (engine, host)
}

impl ToyWorker {
    pub(super) fn new(kinds: &[CacheKind], settings: Settings, instance: u64) -> Self {
        let (engine, host) = new_engine(kinds, &settings, FIRST_REVISION);
        let (draining, refusals, transfers, adapter_loads, bad_sources, reports, prefetched) =
            Default::default();
        let weights = Weights::new(settings.adapters);
        Self {
            engine,
            draining,
            refusals,
            instance,
            transfers,
            adapter_loads,
            bad_sources,
            weights,
            settings,
            host,
            reports,
            prefetched,
        }
    }

    pub(super) fn hello(&self) -> Hello {
        Hello {
            version: self.settings.version,
            instance: self.instance,
            card: card(&self.weights.revision),
            fingerprint: self.weights.revision.clone(),
            capacity: self.engine.capacity(),
            cache_groups: self.engine.cache_kinds(),
            load: self.load(),
            draining: self.is_draining(),
            pages: self.engine.shareable_pages().collect(),
            role: self.settings.role,
            page_bytes: 1000,
            tier_capacity: TierPages { host: self.host.capacity as u64, disk: 0 },
            host_pages: self.host.reported(),
            ..if self.can_switch() { self.weights.hello() } else { Hello::default() }
        }
    }

    pub(super) fn can_switch(&self) -> bool {
        self.settings.version >= Version::ADAPTERS
    }

    fn is_draining(&self) -> bool {
        self.draining || self.weights.is_switching()
    }

    /// Returns whether the worker has new weights. If so, it has an empty cache and the new `instance`.
    pub(super) fn finish_switch(&mut self, instance: u64) -> bool {
        if !self.weights.finish_loading() {
            return false;
        }
        (self.engine, self.host) =
            new_engine(&self.engine.cache_kinds(), &self.settings, &self.weights.revision);
        self.instance = instance;
        true
    }

    pub(super) fn finish_adapter_load(&mut self, load: AdapterLoad) {
        self.engine.executor_mut().adapters[load.slot.index()].get_or_insert(load.adapter);
        self.weights.move_adapter(load.adapter, Residence::Device);
        self.engine.finish_adapter_load(load.slot);
    }

    fn load(&self) -> Load {
        let mut load = self.engine.load();
        load.cost.per_token = SECONDS_PER_TOKEN;
        load
    }

    pub(super) fn handle_command(&mut self, link: u64, command: Command) {
        match command {
            Command::Start(mut start) => {
                assert!(start.version <= self.settings.version.0, "a start needs a later version");
                let job = Job::new(start.take_job().unwrap(), &card(&self.weights.revision)).unwrap();
                self.start(JobKey { link, id: start.id }, &job, start.even_if_draining, start.take_peer());
            }
            Command::Cancel(id) => self.engine.cancel(|job| job == JobKey { link, id }),
            Command::Drain(draining) => self.draining = draining,
            Command::Prefetch(prefetch) => {
                assert!(self.settings.version >= Version::PEER_FETCH, "a prefetch needs a later version");
                let Prefetch { id, peer, pages } = prefetch.try_into().unwrap();
                self.fetch(peer, vec![pages], Purpose::Prefetch(JobKey { link, id }));
            }
            Command::FilePiece(_) => panic!("only a real link cuts files into pieces"),
            _ if !self.can_switch() => panic!("a command needs a later version"),
            Command::Admin(command) => self.weights.handle_command(link, command),
            Command::Register(register) => {
                register
                    .entries
                    .into_iter()
                    .for_each(|entry| self.weights.register(entry.try_into().unwrap()));
            }
            Command::HoldSwitch(true) => {
                self.weights.holds.insert(link);
            }
            Command::HoldSwitch(false) => {
                self.weights.holds.remove(&link);
            }
        }
    }

    fn start(&mut self, key: JobKey, job: &Job, even_if_draining: bool, peer: Option<Peer>) {
        let is_closed = self.weights.is_loading() || (self.is_draining() && !even_if_draining);
        if is_closed || !self.engine.load().has_room(job.priority) {
            self.refusals += 1;
            return self.reports.push((key, Report::Refused));
        }
        self.reports.push((key, Report::Accepted));
        if let Some(Err(error)) = job.adapter.as_ref().map(|spec| self.weights.provide(spec)) {
            self.bad_sources += 1;
            return self.reports.push((key, Report::Failed(error)));
        }
        let Task::Generate(generation) = &job.task else { panic!("callers only generate") };
        let mut running: Vec<(u32, Box<dyn Rules>)> = Vec::new();
        for (choice, given) in generation.running_choices() {
            let mut rules = ToyRules::new(job, generation, choice);
            match given.iter().find_map(|&token| rules.take(token)) {
                Some(ending) => self.reports.push((key, Report::Ended { choice, ending })),
                None => running.push((choice, Box::new(rules))),
            }
        }
        if running.is_empty() {
            return;
        }
        let Some(peer) = peer else { return self.engine.add(key, job, running) };
        self.engine.hold(key, peer.tokens as usize);
        self.engine.add(key, job, running);
        self.fetch(peer, self.engine.cacheable_chains(key), Purpose::Start(key));
    }

    fn fetch(&mut self, peer: Peer, chains: Vec<Vec<PageHash>>, purpose: Purpose) {
        let groups = self.engine.paging().snapshot_groups().end;
        let names =
            chains.iter().flatten().flat_map(|&hash| (0..groups).map(move |group| PageName { hash, group }));
        let has = names.filter(|&name| self.engine.has_page(name)).collect();
        self.ask(Wanted::FromPeer { peer: peer.address, chains, has }, purpose);
    }

    fn ask(&mut self, wanted: Wanted, purpose: Purpose) {
        let paging = self.engine.paging().clone();
        let revision = self.weights.revision.clone();
        self.transfers.push(Transfer { wanted, purpose, instance: self.instance, revision, paging });
    }

    /// The pages with which the worker answers a transfer.
    fn offer(&mut self, transfer: &Transfer) -> Vec<PageName> {
        let (chains, has) = match &transfer.wanted {
            Wanted::FromHost(names) => return names.clone(),
            Wanted::FromPeer { chains, has, .. } => (chains, has),
        };
        let mut names = Vec::new();
        for hashes in chains {
            let chain = PageChain::new(&transfer.paging, hashes);
            // Looking the pages up tells a running sequence that it is about to move, so that it keeps its
            // snapshots.
            let own_hit = chain.hit(|name| has.contains(&name));
            let asked = chain.kv_names().chain(chain.snapshots_after(own_hit));
            self.engine.find_pages(&asked.filter(|name| !has.contains(name)).collect::<Vec<_>>());

            let is_held = |name| has.contains(&name) || self.engine.has_page(name) || self.host.holds(name);
            let mut needed: Vec<_> = chain.prefix(chain.hit(is_held)).names_to_start().collect();
            if matches!(transfer.purpose, Purpose::Prefetch(_)) {
                needed.extend(chain.prefix(chain.kv_hit(is_held)).seen_kv_names());
            }
            for name in needed {
                if !has.contains(&name) && !names.contains(&name) {
                    names.push(name);
                }
            }
        }
        names
    }

    /// The requested pages that the worker has. It may be a newer process than the one that the router named,
    /// with another model.
    pub(super) fn send(&mut self, transfer: &Transfer) -> Vec<Page> {
        let mut pages = Vec::new();
        let is_alike = *self.engine.paging() == transfer.paging && self.weights.revision == transfer.revision;
        if self.settings.version < Version::PEER_FETCH || !is_alike {
            return pages;
        }
        let names = self.offer(transfer);
        let sent = self.engine.send_pages(&names, |device, places| {
            for (&name, place) in names.iter().zip(places) {
                pages.extend(
                    place.map(|id| Page::new(name, device.pool.page(id).to_vec())).or(self.host.read(name)),
                );
            }
            Ok(())
        });
        sent.unwrap();
        pages
    }

    pub(super) fn receive(&mut self, purpose: Purpose, pages: &[Page]) {
        let load = if let Purpose::Load(load) = purpose { Some(load) } else { None };
        let arrivals: Vec<_> = pages.iter().map(|page| Arrival { name: page.name, load }).collect();
        let received = self.engine.receive_pages(&arrivals, |device, places| {
            for (page, &place) in pages.iter().zip(places) {
                if let Some(id) = place {
                    device.pool.page(id).copy_from_slice(&page.entries);
                }
            }
            Ok(())
        });
        received.unwrap();
        match purpose {
            Purpose::Load(load) => self.engine.finish_load(load),
            Purpose::Start(job) => self.engine.resume(job),
            Purpose::Prefetch(key) => self.prefetched.push(key),
        }
    }

    /// What has happened since the last call, as the update for any link.
    pub(super) fn output(&mut self) -> impl Fn(u64) -> Update + use<> {
        let output = self.engine.take_output();
        for decoding in output.images.decodings {
            self.engine.finish_decoding(&decoding, Ok(images::decode(&decoding.media)));
        }
        for load in output.loads {
            self.ask(Wanted::FromHost(load.names), Purpose::Load(load.id));
        }
        for replaced in output.adapter_loads.iter().filter_map(|load| load.replaces) {
            self.weights.move_adapter(replaced, Residence::Host);
        }
        self.adapter_loads.extend(output.adapter_loads);
        let weights_news = self.weights.take_news();
        let reports = [std::mem::take(&mut self.reports), output.reports].concat();
        let pages = [output.pages, self.host.take_events()].concat();
        let prefetched = std::mem::take(&mut self.prefetched);
        let load = self.load();
        let draining = self.is_draining();
        move |link| {
            let own = reports.iter().filter(|(key, _)| key.link == link);
            let reports = own.map(|(key, report)| (key.id, report.clone())).collect();
            let prefetched = prefetched.iter().filter(|key| key.link == link).map(|key| key.id).collect();
            Update { reports, pages: pages.clone(), load, draining, prefetched, ..weights_news(link) }
        }
    }
}
