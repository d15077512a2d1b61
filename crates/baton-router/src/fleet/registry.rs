//! What each adapter name stands for. The router merges what the workers of a model say, and remembers it.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use baton_core::{AdapterDigest, AdapterEntry, AdapterSpec};
use baton_proto::link::Hello;
use hashbrown::HashMap;

use super::model::NamedAdapter;

/// A stream can resume with any of a model's latest adapters, up to this many, after its name has changed.
const REMEMBERED: usize = 4096;

/// By the name of the base model. Catalogs share each table, so that publishing one does not copy it.
pub(super) type AdaptersByModel = BTreeMap<String, Arc<Adapters>>;

/// The adapters of one base model, whatever its revision.
#[derive(Clone, Default)]
pub(super) struct Adapters {
    /// The newest entry of each name that has been added or removed.
    entries: BTreeMap<String, AdapterEntry>,
    /// Those from the workers' own settings. An entry of the same name hides one.
    configured: BTreeMap<String, AdapterSpec>,
    seen: HashMap<AdapterDigest, Seen>,
    /// The keys of `seen`, oldest first.
    seen_order: VecDeque<AdapterDigest>,
}

/// An adapter that the fleet has or had.
#[derive(Clone)]
struct Seen {
    spec: AdapterSpec,
    /// Empty, as is the source, if it lost its name before this router started, and a worker still holds it.
    names: Vec<String>,
}

impl Adapters {
    pub(super) fn get(&self, name: &str) -> Option<&AdapterSpec> {
        match self.entries.get(name) {
            Some(entry) => entry.adapter.as_ref(),
            None => self.configured.get(name),
        }
    }

    /// A name may come twice.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        let names = self.entries.keys().chain(self.configured.keys());
        names.map(String::as_str).filter(|name| self.get(name).is_some())
    }

    /// The adapter with this digest, if it has or had this name. An empty name stands for any.
    pub(super) fn former(&self, name: &str, digest: AdapterDigest) -> Option<NamedAdapter> {
        if let Some(spec) = self.get(name).filter(|spec| spec.digest == digest) {
            return Some(NamedAdapter { name: name.to_owned(), spec: spec.clone() });
        }
        let Seen { spec, names } = self.seen.get(&digest)?;
        let name = if names.is_empty() {
            &self.entries.get(name)?.name
        } else {
            names.iter().find(|known| name.is_empty() || *known == name)?
        };
        Some(NamedAdapter { name: name.clone(), spec: spec.clone() })
    }

    fn remember(&mut self, name: &str, spec: &AdapterSpec) {
        let seen = self.seen_mut(spec.digest);
        seen.spec.clone_from(spec);
        if !seen.names.iter().any(|known| known == name) {
            seen.names.push(name.to_owned());
        }
    }

    fn seen_mut(&mut self, digest: AdapterDigest) -> &mut Seen {
        if !self.seen.contains_key(&digest) {
            self.seen_order.push_back(digest);
        }
        if self.seen_order.len() > REMEMBERED
            && let Some(oldest) = self.seen_order.pop_front()
        {
            self.seen.remove(&oldest);
        }
        let spec = AdapterSpec { digest, source: String::new(), bytes: 0 };
        self.seen.entry(digest).or_insert(Seen { spec, names: Vec::new() })
    }
}

/// The adapters that one worker's settings name.
struct Settings {
    model: String,
    started_at: u64,
    adapters: Vec<NamedAdapter>,
}

#[derive(Default)]
pub(super) struct Registry {
    pub(super) by_model: AdaptersByModel,
    /// Only those of workers that have any.
    settings: BTreeMap<SocketAddr, Settings>,
}

impl Registry {
    /// Takes a worker's hello, and returns those of its entries that are new to this router.
    pub(super) fn linked(&mut self, address: SocketAddr, hello: &Hello) -> Vec<AdapterEntry> {
        let model = &hello.card.name;
        let before = self.settings.remove(&address);
        let configured = hello.adapters.iter().filter(|entry| entry.stamp == 0);
        let adapters: Vec<_> = configured
            .filter_map(|entry| Some(NamedAdapter { name: entry.name.clone(), spec: entry.adapter.clone()? }))
            .collect();
        if !adapters.is_empty() {
            let settings = Settings { model: model.clone(), started_at: hello.started_at, adapters };
            self.settings.insert(address, settings);
            self.merge_settings(model);
        }
        if let Some(before) = before {
            self.merge_settings(&before.model);
        }
        let news = self.merge(model, &hello.adapters);
        for held in &hello.residences {
            self.adapters_mut(model).seen_mut(held.digest);
        }
        news
    }

    /// Keeps the entries that supersede those it has, and returns them.
    pub(super) fn merge(&mut self, model: &str, entries: &[AdapterEntry]) -> Vec<AdapterEntry> {
        let mut news = Vec::new();
        for entry in entries.iter().filter(|entry| entry.stamp > 0) {
            if self.entry(model, &entry.name).is_some_and(|known| !entry.supersedes(known)) {
                continue;
            }
            let adapters = self.adapters_mut(model);
            if let Some(spec) = &entry.adapter {
                adapters.remember(&entry.name, spec);
            }
            adapters.entries.insert(entry.name.clone(), entry.clone());
            news.push(entry.clone());
        }
        news
    }

    /// The entries that the worker which sent this hello should be given.
    pub(super) fn lacked_by(&self, hello: &Hello) -> Vec<AdapterEntry> {
        let own: HashMap<&str, _> = hello.adapters.iter().map(|entry| (entry.name.as_str(), entry)).collect();
        let is_lacked =
            |entry: &&AdapterEntry| own.get(entry.name.as_str()).is_none_or(|own| entry.supersedes(own));
        let adapters = self.by_model.get(&hello.card.name).into_iter();
        adapters.flat_map(|adapters| adapters.entries.values()).filter(is_lacked).cloned().collect()
    }

    /// An entry that supersedes the present one of this name, even if that came from a clock which is ahead.
    pub(super) fn next_entry(
        &self,
        model: &str,
        name: &str,
        adapter: Option<AdapterSpec>,
        unix_micros: u64,
    ) -> AdapterEntry {
        let present = self.entry(model, name).map_or(0, |entry| entry.stamp);
        AdapterEntry { name: name.to_owned(), stamp: unix_micros.max(present.saturating_add(1)), adapter }
    }

    /// The base models that have an adapter of this name, each with that adapter.
    pub(super) fn owners<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (&'a str, &'a AdapterSpec)> {
        self.by_model.iter().filter_map(move |(model, adapters)| Some((model.as_str(), adapters.get(name)?)))
    }

    /// Forgets the settings of workers that are gone. `keeps` takes a worker's address and its model's name.
    pub(super) fn retain_settings(&mut self, keeps: impl Fn(SocketAddr, &str) -> bool) {
        let gone = self.settings.extract_if(.., |&address, settings| !keeps(address, &settings.model));
        for (_, settings) in gone.collect::<Vec<_>>() {
            self.merge_settings(&settings.model);
        }
    }

    /// Where workers' settings give one name to different adapters, it stands for the one whose first worker started
    /// last. So routers agree, and a rolling upgrade passes the name on once.
    fn merge_settings(&mut self, model: &str) {
        let mut all: Vec<_> = self.settings.values().filter(|settings| settings.model == model).collect();
        all.sort_by_key(|settings| settings.started_at);
        let mut first_starts = BTreeMap::new();
        for Settings { started_at, adapters, .. } in all {
            for NamedAdapter { name, spec } in adapters {
                first_starts.entry((name, spec.digest)).or_insert((*started_at, spec));
            }
        }
        let mut claims: Vec<_> = first_starts.into_iter().collect();
        claims.sort_by_key(|&(_, (started_at, _))| started_at);

        let adapters = Arc::make_mut(self.by_model.entry(model.to_owned()).or_default());
        adapters.configured.clear();
        for ((name, digest), (_, spec)) in claims {
            adapters.remember(name, spec);
            if adapters.configured.insert(name.clone(), spec.clone()).is_some() {
                tracing::warn!(%model, "workers disagree on the adapter {name:?}; the newest, {digest}, is served");
            }
        }
    }

    fn entry(&self, model: &str, name: &str) -> Option<&AdapterEntry> {
        self.by_model.get(model)?.entries.get(name)
    }

    fn adapters_mut(&mut self, model: &str) -> &mut Adapters {
        Arc::make_mut(self.by_model.entry(model.to_owned()).or_default())
    }
}
