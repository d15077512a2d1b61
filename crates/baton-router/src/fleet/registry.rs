//! What each adapter name stands for. The router merges the entries of all workers of a model, and remembers
//! them.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use baton_core::{AdapterDigest, AdapterEntry, AdapterSpec};
use baton_proto::link::Hello;
use hashbrown::HashMap;

use super::model::NamedAdapter;

/// How many adapters of a model are remembered by digest, so that a stream can resume after its adapter has
/// lost its name.
const MAX_REMEMBERED_ADAPTERS: usize = 4096;

/// The adapters of each base model, by its name. Catalogs share these tables, so publishing a catalog copies
/// none.
pub(super) type AdaptersByModel = BTreeMap<String, Arc<Adapters>>;

/// The adapters of one base model, whatever its revision.
#[derive(Clone, Default)]
pub(super) struct Adapters {
    /// The newest entry of each name that an admin call has added or removed.
    entries: BTreeMap<String, AdapterEntry>,
    /// The adapters that the workers' own settings name. An entry of the same name takes precedence.
    configured: BTreeMap<String, AdapterSpec>,
    seen: HashMap<AdapterDigest, KnownAdapter>,
    /// The keys of `seen`, oldest first.
    seen_order: VecDeque<AdapterDigest>,
}

/// An adapter that the fleet has or had.
#[derive(Clone)]
struct KnownAdapter {
    spec: AdapterSpec,
    /// Every name that the adapter has had. Empty, as is its source, if it lost its name before this router
    /// started and a worker still holds it.
    names: Vec<String>,
}

impl Adapters {
    pub(super) fn get(&self, name: &str) -> Option<&AdapterSpec> {
        match self.entries.get(name) {
            Some(entry) => entry.adapter.as_ref(),
            None => self.configured.get(name),
        }
    }

    /// The names that stand for an adapter now. A name may be listed twice.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        let names = self.entries.keys().chain(self.configured.keys());
        names.map(String::as_str).filter(|name| self.get(name).is_some())
    }

    /// The adapter with this digest, if it has or once had this name. An empty name matches any.
    pub(super) fn former(&self, name: &str, digest: AdapterDigest) -> Option<NamedAdapter> {
        if let Some(spec) = self.get(name).filter(|spec| spec.digest == digest) {
            return Some(NamedAdapter { name: name.to_owned(), spec: spec.clone() });
        }
        let KnownAdapter { spec, names } = self.seen.get(&digest)?;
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

    fn seen_mut(&mut self, digest: AdapterDigest) -> &mut KnownAdapter {
        if !self.seen.contains_key(&digest) {
            self.seen_order.push_back(digest);
        }
        if self.seen_order.len() > MAX_REMEMBERED_ADAPTERS
            && let Some(oldest) = self.seen_order.pop_front()
        {
            self.seen.remove(&oldest);
        }
        let spec = AdapterSpec { digest, source: String::new(), bytes: 0 };
        self.seen.entry(digest).or_insert(KnownAdapter { spec, names: Vec::new() })
    }
}

/// The adapters that one worker's settings name.
struct Settings {
    model: String,
    started_at: u64,
    adapters: Vec<NamedAdapter>,
}

#[derive(Default)]
pub(super) struct AdapterRegistry {
    pub(super) by_model: AdaptersByModel,
    /// The configured adapters of each worker that has any.
    settings: BTreeMap<SocketAddr, Settings>,
}

impl AdapterRegistry {
    /// Merges the adapters of a worker's hello, and returns the entries that are new to this router.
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
        let new_entries = self.merge(model, &hello.adapters);
        for held in &hello.residences {
            self.adapters_mut(model).seen_mut(held.digest);
        }
        new_entries
    }

    /// Stores the entries that supersede the known ones, and returns them.
    pub(super) fn merge(&mut self, model: &str, entries: &[AdapterEntry]) -> Vec<AdapterEntry> {
        let mut new_entries = Vec::new();
        for entry in entries.iter().filter(|entry| entry.stamp > 0) {
            if self.entry(model, &entry.name).is_some_and(|known| !entry.supersedes(known)) {
                continue;
            }
            let adapters = self.adapters_mut(model);
            if let Some(spec) = &entry.adapter {
                adapters.remember(&entry.name, spec);
            }
            adapters.entries.insert(entry.name.clone(), entry.clone());
            new_entries.push(entry.clone());
        }
        new_entries
    }

    /// The entries that the worker which sent this hello lacks, or has older versions of.
    pub(super) fn lacked_by(&self, hello: &Hello) -> Vec<AdapterEntry> {
        let own: HashMap<&str, _> = hello.adapters.iter().map(|entry| (entry.name.as_str(), entry)).collect();
        let is_lacked =
            |entry: &&AdapterEntry| own.get(entry.name.as_str()).is_none_or(|own| entry.supersedes(own));
        let adapters = self.by_model.get(&hello.card.name).into_iter();
        adapters.flat_map(|adapters| adapters.entries.values()).filter(is_lacked).cloned().collect()
    }

    /// Makes an entry that supersedes the current one of this name, even if that came from a router whose
    /// clock is ahead.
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

    /// Rebuilds a model's configured adapters. If workers' settings give one name to different adapters, the
    /// name goes to the adapter whose first worker started last. That way all routers agree, and in a rolling
    /// upgrade the name changes hands only once.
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
