//! From a worker's settings to its slots, its budget and the adapters that it starts with.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use baton_core::AdapterEntry;
use baton_model::program::AdapterSlots;
use baton_model::{Adapter, Checkpoint, Source};

use super::mib;
use super::reader::{AdapterReader, slot_bytes_for, too_large};
use super::store::AdapterStore;
use crate::WorkerConfig;
use crate::host_memory::own_memory;
use crate::sources::AllowedSources;

const DEFAULT_SLOTS: usize = 8;
const MAX_SLOTS: usize = 1024;
/// By default a slot holds an adapter of this LoRA rank.
const DEFAULT_LORA_RANK: usize = 64;
const MAX_SLOT_MIB: usize = 64 << 10;
/// By default adapters may take the worker's memory divided by this.
const HOST_MEMORY_DIVISOR: usize = 8;
/// The default budget if the worker's memory is unknown.
const FALLBACK_HOST_BYTES: usize = 1 << 30;
/// The longest name that routers accept in a request's `model`.
const MAX_NAME_BYTES: usize = 256;

/// The settings for adapters, checked as far as that is possible before the model is opened.
pub(crate) struct AdapterSettings {
    own: Vec<NamedSource>,
    pub(crate) allowed: Arc<AllowedSources>,
    slots: usize,
    slot_bytes: Option<usize>,
    /// The budget for adapters in host memory. It is 0 without slots.
    pub(crate) host_bytes: usize,
}

struct NamedSource {
    name: String,
    source: Source,
}

/// The adapters of a worker that is starting.
pub(crate) struct AdapterSetup {
    pub(crate) slots: AdapterSlots,
    pub(super) reader: AdapterReader,
    pub(super) store: AdapterStore,
}

impl AdapterSettings {
    pub(crate) fn new(config: &WorkerConfig) -> Result<Self> {
        let own = own_adapters(config)?;
        let is_used = !own.is_empty() || !config.allow_source.is_empty();
        let slots = config.adapter_slots.unwrap_or(if is_used { DEFAULT_SLOTS } else { 0 });
        ensure!(slots <= MAX_SLOTS, "adapter-slots is {slots}; it must be at most {MAX_SLOTS}");
        ensure!(
            slots > 0 || own.is_empty(),
            "adapter-slots is 0, but there is an adapter; it must be at least 1"
        );
        ensure!(
            slots == 0 || is_used,
            "adapter-slots is {slots}, but no adapter could be read; set adapter or allow-source too"
        );
        let slot_mib = config.adapter_mib.map(usize::from);
        if let Some(slot_mib) = slot_mib.filter(|&slot_mib| slot_mib > MAX_SLOT_MIB) {
            bail!("adapter-mib is {slot_mib}; it must be at most {MAX_SLOT_MIB}");
        }
        let sources = own.iter().map(|adapter| adapter.source.clone()).collect();
        Ok(Self {
            allowed: Arc::new(AllowedSources::new(&config.allow_source, sources)?),
            own,
            slots,
            slot_bytes: slot_mib.map(|slot_mib| slot_mib << 20),
            host_bytes: if slots == 0 { 0 } else { host_bytes(config)? },
        })
    }

    /// Reads the worker's own adapters, and sizes the slots of a model that is split over `ranks`.
    pub(crate) fn read(&self, base: &Checkpoint, ranks: usize) -> Result<AdapterSetup> {
        let shards = base.program().shards(ranks)?;
        let mut store = AdapterStore::new(self.host_bytes);
        let mut sizes = HashMap::new();
        let mut largest_bytes = 0;
        let mut largest_name = "";
        for NamedSource { name, source } in &self.own {
            let adapter = Adapter::open(source, base, |_| Ok(()));
            let adapter = adapter.with_context(|| format!("the adapter {name} cannot be served"))?;
            let spec = adapter.spec().clone();
            let slot_bytes = slot_bytes_for(&adapter, &shards);
            if slot_bytes > largest_bytes {
                largest_bytes = slot_bytes;
                largest_name = name;
            }
            sizes.insert(spec.digest, spec.bytes as usize);
            // An adapter that does not fit is reported below, where the error can give the size of all of them.
            store.insert(adapter).ok();
            store.register(vec![AdapterEntry { name: name.clone(), stamp: 0, adapter: Some(spec) }]);
        }
        let total: usize = sizes.values().sum();
        ensure!(
            total <= self.host_bytes,
            "the adapters do not fit in the {} MiB of host memory for them; raise --adapter-host-mib to {}",
            self.host_bytes >> 20,
            mib(total)
        );
        let usual = shards.iter().map(|shard| shard.adapter_bytes(DEFAULT_LORA_RANK));
        let bytes = self.slot_bytes.unwrap_or(usual.fold(largest_bytes, usize::max));
        ensure!(largest_bytes <= bytes, too_large(largest_name, largest_bytes, bytes));

        let slots =
            if self.slots == 0 { AdapterSlots::default() } else { AdapterSlots { count: self.slots, bytes } };
        let base = base.with_other_weights().with_adapter_slots(slots);
        Ok(AdapterSetup {
            slots,
            reader: AdapterReader { base, shards, allowed: Arc::clone(&self.allowed) },
            store,
        })
    }
}

fn own_adapters(config: &WorkerConfig) -> Result<Vec<NamedSource>> {
    let model = config.served_name();
    let mut names = HashSet::new();
    let mut adapters = Vec::new();
    for text in &config.adapter {
        let pair = text.split_once('=').filter(|(name, source)| !name.is_empty() && !source.is_empty());
        let Some((name, source)) = pair else {
            bail!("adapter is {text:?}; it must be NAME=SOURCE, such as support=./adapters/support");
        };
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            "an adapter's name has {} bytes; it may have at most {MAX_NAME_BYTES}",
            name.len()
        );
        ensure!(name != model, "an adapter is named {name:?}, as the model is; give it a name of its own");
        ensure!(names.insert(name), "two adapters are named {name:?}; give each a name of its own");
        let source = Source::parse(source).with_context(|| format!("the adapter {name} cannot be served"))?;
        adapters.push(NamedSource { name: name.into(), source });
    }
    Ok(adapters)
}

fn host_bytes(config: &WorkerConfig) -> Result<usize> {
    let memory = own_memory(config);
    let Some(host_mib) = config.adapter_host_mib else {
        return Ok(memory.map_or(FALLBACK_HOST_BYTES, |bytes| bytes / HOST_MEMORY_DIVISOR));
    };
    let bytes = host_mib.get().saturating_mul(1 << 20);
    let memory = memory.unwrap_or(usize::MAX);
    ensure!(
        bytes < memory,
        "adapter-host-mib is {host_mib}, and this worker may use {} MiB in all; lower it",
        memory >> 20
    );
    Ok(bytes)
}
