//! The adapters in host memory, within their budget.
//!
//! An adapter that has a name or a job is never evicted, since its source may have changed or gone. Any other adapter
//! is a *spare*.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use baton_core::{AdapterDigest, AdapterEntry, AdapterSpec, Error, Reason, Residence, Result};
use baton_model::Adapter;
use baton_proto::link::AdapterResidence;

use super::mib;
use super::registry::Registry;
use crate::sources::bad_source;

/// Spares are kept for streams that may yet resume on them. Without this limit, a trainer that replaces an adapter at
/// each step would fill the whole budget.
const MAX_SPARE: usize = 32;

struct StoredAdapter {
    /// Each job that needs the adapter holds a clone, so the reference count shows whether it is in use.
    adapter: Arc<Adapter>,
    last_use: u64,
}

/// What routers have yet to hear of.
#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) entries: Vec<AdapterEntry>,
    pub(crate) residences: Vec<AdapterResidence>,
}

pub(crate) struct AdapterStore {
    budget: usize,
    /// The size of all adapters in `held`.
    pub(super) bytes: usize,
    held: HashMap<AdapterDigest, StoredAdapter>,
    /// The adapters in the device's slots. An adapter may stay in a slot after it has been evicted from host memory.
    in_slots: HashSet<AdapterDigest>,
    pub(super) registry: Registry,
    /// Counts the uses of adapters.
    clock: u64,
    pub(super) changes: Changes,
}

impl AdapterStore {
    pub(super) fn new(budget: usize) -> Self {
        Self {
            budget,
            bytes: 0,
            held: HashMap::new(),
            in_slots: HashSet::new(),
            registry: Registry::default(),
            clock: 0,
            changes: Changes::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.held.len()
    }

    pub(super) fn in_slots(&self) -> usize {
        self.in_slots.len()
    }

    pub(super) fn get(&mut self, digest: AdapterDigest) -> Option<Arc<Adapter>> {
        let held = self.held.get_mut(&digest)?;
        self.clock += 1;
        held.last_use = self.clock;
        Some(Arc::clone(&held.adapter))
    }

    /// Returns the stored copy, which is an earlier one if the store already had these weights.
    pub(super) fn insert(&mut self, adapter: Adapter) -> Result<Arc<Adapter>> {
        let digest = adapter.spec().digest;
        if let Some(held) = self.get(digest) {
            return Ok(held);
        }
        self.check_room(adapter.spec())?;
        self.bytes += adapter.spec().bytes as usize;
        let adapter = Arc::new(adapter);
        self.clock += 1;
        self.held.insert(digest, StoredAdapter { adapter: Arc::clone(&adapter), last_use: self.clock });
        self.record_residence(digest);
        self.evict_spares();
        Ok(adapter)
    }

    /// Checks that a new adapter fits. The error's reason is `Overloaded` if it will fit once some jobs have ended.
    pub(super) fn check_room(&self, spec: &AdapterSpec) -> Result<()> {
        let needed_beside = |stays: &dyn Fn(&StoredAdapter) -> bool| {
            let staying = self.held.values().filter(|held| stays(held));
            staying
                .fold(spec.bytes as usize, |sum, held| sum.saturating_add(held.adapter.spec().bytes as usize))
        };
        let needed = needed_beside(&|held| !self.is_spare(held));
        if needed <= self.budget {
            return Ok(());
        }
        let message = format!(
            "the adapter {} does not fit in the {} MiB of host memory for adapters; remove another, or raise \
             --adapter-host-mib to {}",
            spec.source,
            self.budget >> 20,
            mib(needed)
        );
        let fits_later = needed_beside(&|held| self.is_named(held)) <= self.budget;
        Err(if fits_later { Error::new(Reason::Overloaded, message) } else { bad_source(message) })
    }

    fn is_named(&self, held: &StoredAdapter) -> bool {
        self.registry.is_named(held.adapter.spec().digest)
    }

    fn is_spare(&self, held: &StoredAdapter) -> bool {
        !self.is_named(held) && Arc::strong_count(&held.adapter) == 1
    }

    /// Evicts the least recently used spares while there are too many, or while the store is over its budget.
    fn evict_spares(&mut self) {
        let spares = self.held.iter().filter(|(_, held)| self.is_spare(held));
        let mut spares: Vec<_> = spares.map(|(&digest, held)| (held.last_use, digest)).collect();
        spares.sort_unstable_by(|a, b| b.cmp(a));
        while (spares.len() > MAX_SPARE || self.bytes > self.budget)
            && let Some((_, digest)) = spares.pop()
            && let Some(held) = self.held.remove(&digest)
        {
            self.bytes -= held.adapter.spec().bytes as usize;
            self.record_residence(digest);
        }
    }

    /// Stores the entries that are newer than the registry's, and returns their adapters that are not in host memory.
    pub(super) fn register(&mut self, entries: Vec<AdapterEntry>) -> Vec<AdapterSpec> {
        let mut lacking = Vec::new();
        for entry in entries {
            if self.registry.insert(&entry) {
                lacking.extend(entry.adapter.clone().filter(|spec| !self.held.contains_key(&spec.digest)));
                self.changes.entries.push(entry);
            }
        }
        self.evict_spares();
        lacking
    }

    pub(super) fn set_in_slot(&mut self, digest: AdapterDigest, is_in_slot: bool) {
        let has_moved = if is_in_slot { self.in_slots.insert(digest) } else { self.in_slots.remove(&digest) };
        if has_moved && self.held.contains_key(&digest) {
            self.record_residence(digest);
        }
    }

    pub(super) fn residences(&self) -> Vec<AdapterResidence> {
        self.held.keys().map(|&digest| self.residence(digest)).collect()
    }

    fn residence(&self, digest: AdapterDigest) -> AdapterResidence {
        let residence = match (self.held.contains_key(&digest), self.in_slots.contains(&digest)) {
            (false, _) => Residence::Absent,
            (true, false) => Residence::Host,
            (true, true) => Residence::Device,
        };
        AdapterResidence { digest, residence }
    }

    fn record_residence(&mut self, digest: AdapterDigest) {
        self.changes.residences.push(self.residence(digest));
    }
}

#[cfg(test)]
mod tests {
    use baton_model::Checkpoint;

    use super::*;

    fn adapter(seed: u64) -> Adapter {
        Adapter::random(Checkpoint::self_test().program(), seed, |place| usize::from(place == 0))
    }

    fn store_for(adapters: usize) -> AdapterStore {
        AdapterStore::new(adapters * adapter(0).spec().bytes as usize)
    }

    /// As AddAdapter does.
    fn add(store: &mut AdapterStore, name: &str, seed: u64) -> Result<AdapterDigest> {
        let spec = store.insert(adapter(seed))?.spec().clone();
        let entry = AdapterEntry { name: name.into(), stamp: seed, adapter: Some(spec.clone()) };
        assert_eq!(store.register(vec![entry]), []);
        Ok(spec.digest)
    }

    #[test]
    fn replacing_one_name_again_and_again_keeps_only_the_newest_and_routers_hear_of_each_move() {
        for (room, kept) in [(2, 2), (1000, MAX_SPARE + 1)] {
            let mut store = store_for(room);
            let digests: Vec<_> = (1..=100).map(|seed| add(&mut store, "policy", seed).unwrap()).collect();
            let mut known = HashSet::new();
            for AdapterResidence { digest, residence } in &store.changes.residences {
                assert!(if *residence == Residence::Host {
                    known.insert(digest)
                } else {
                    known.remove(digest)
                });
            }
            assert_eq!(known, digests[100 - kept..].iter().collect());
            assert_eq!((store.bytes, store.registry.entries().count()), (store_for(kept).budget, 1));
        }
    }

    #[test]
    fn an_adapter_with_a_name_or_a_job_is_never_evicted() {
        let mut store = store_for(2);
        let first = add(&mut store, "a", 1).unwrap();
        let job = store.get(first);
        add(&mut store, "a", 2).unwrap();
        assert_eq!(add(&mut store, "b", 3).unwrap_err().reason, Reason::Overloaded);
        drop(job);
        add(&mut store, "b", 3).unwrap();
        let error = add(&mut store, "c", 4).unwrap_err();
        assert!(
            error.reason == Reason::BadSource && error.message.ends_with("--adapter-host-mib to 1"),
            "{error}"
        );
        assert!(store.get(first).is_none());
    }
}
