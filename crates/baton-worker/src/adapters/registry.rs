//! What each adapter name stands for, as far as this worker has heard.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use baton_core::{AdapterDigest, AdapterEntry};

/// Removed names are remembered so that a worker which missed the removal cannot bring them back. Only the newest are
/// kept.
const MAX_REMOVED: usize = 1024;

#[derive(Default)]
pub(super) struct Registry {
    entries: BTreeMap<String, AdapterEntry>,
    /// How many names each adapter has. An adapter without a name has no entry.
    names: HashMap<AdapterDigest, usize>,
    /// The stamp and the name of each entry without an adapter.
    removed: BTreeSet<(u64, String)>,
}

impl Registry {
    pub(super) fn entries(&self) -> impl Iterator<Item = &AdapterEntry> {
        self.entries.values()
    }

    pub(super) fn is_named(&self, digest: AdapterDigest) -> bool {
        self.names.contains_key(&digest)
    }

    /// Stores the entry and returns true, unless the name already has an entry that is at least as new.
    pub(super) fn insert(&mut self, entry: &AdapterEntry) -> bool {
        if self.entries.get(&entry.name).is_some_and(|own| !entry.supersedes(own)) {
            return false;
        }
        if let Some(old) = self.entries.insert(entry.name.clone(), entry.clone()) {
            self.forget(old);
        }
        match &entry.adapter {
            Some(adapter) => *self.names.entry(adapter.digest).or_default() += 1,
            None => drop(self.removed.insert((entry.stamp, entry.name.clone()))),
        }
        if self.removed.len() > MAX_REMOVED
            && let Some((_, oldest)) = self.removed.pop_first()
        {
            self.entries.remove(&oldest);
        }
        true
    }

    fn forget(&mut self, old: AdapterEntry) {
        let Some(adapter) = old.adapter else {
            self.removed.remove(&(old.stamp, old.name));
            return;
        };
        if let Some(count) = self.names.remove(&adapter.digest).filter(|&count| count > 1) {
            self.names.insert(adapter.digest, count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use baton_core::AdapterSpec;

    use super::*;

    fn entry(name: impl ToString, stamp: u64, adapter: Option<u8>) -> AdapterEntry {
        let spec = |byte| AdapterSpec { digest: AdapterDigest([byte; 16]), source: String::new(), bytes: 0 };
        AdapterEntry { name: name.to_string(), stamp, adapter: adapter.map(spec) }
    }

    #[test]
    fn the_newest_entry_counts_and_an_adapter_is_named_until_its_last_name_goes() {
        let mut registry = Registry::default();
        for (entry, is_taken, is_named) in [
            (entry("a", 0, Some(1)), true, true),
            (entry("b", 5, Some(1)), true, true),
            (entry("a", 7, Some(2)), true, true),
            (entry("b", 4, None), false, true),
            (entry("b", 6, None), true, false),
            (entry("b", 5, Some(1)), false, false),
            (entry("b", 8, Some(1)), true, true),
        ] {
            assert_eq!(registry.insert(&entry), is_taken, "{entry:?}");
            assert_eq!(registry.is_named(AdapterDigest([1; 16])), is_named, "{entry:?}");
        }
        assert!(registry.removed.is_empty());
    }

    #[test]
    fn only_the_newest_removals_are_remembered() {
        let mut registry = Registry::default();
        registry.insert(&entry("kept", 0, Some(1)));
        for stamp in 1..=2000 {
            registry.insert(&entry(stamp, stamp, None));
        }
        let stamps: BTreeSet<_> = registry.entries().map(|entry| entry.stamp).collect();
        assert_eq!(stamps, (2001 - MAX_REMOVED as u64..=2000).chain([0]).collect());
    }
}
