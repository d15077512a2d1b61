//! Where each worker holds its adapters, and what it costs to bring one in.

use std::time::Duration;

use baton_core::{AdapterDigest, Error, Residence};
use hashbrown::HashMap;

use crate::pool::Pool;
use crate::reuse::GUESSED_BYTES_PER_SECOND;
use crate::{Dispatcher, WorkerId};

/// What it takes to read an adapter from its source. Workers do not measure that, as a source may be anywhere.
const SOURCE_SECONDS: f64 = 0.1;
const SOURCE_BYTES_PER_SECOND: f64 = 200e6;
/// Added on a worker that has failed to read the adapter, so that it tries again only when others are far behind.
const FAILED_READ_SECONDS: f64 = 10.0;

/// The adapter that a request runs with.
#[derive(Clone, Copy, Debug)]
pub struct AdapterNeed {
    /// Which adapter.
    pub digest: AdapterDigest,
    /// The size of its weights.
    pub bytes: u64,
}

/// How many adapters a worker holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AdapterCounts {
    /// In its slots.
    pub device: u32,
    /// In host memory, which includes those.
    pub host: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AdapterDemand {
    pub(crate) need: AdapterNeed,
    /// The pool's requests for it that have not ended.
    pub(crate) requests: u32,
}

/// In seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AdapterCost {
    /// Until the adapter is in a slot.
    pub(crate) load: f64,
    /// What other adapters lose by its taking that slot.
    pub(crate) crowding: f64,
}

/// How many of something each adapter has. One with none has no entry.
#[derive(Debug, Default)]
pub(crate) struct Uses(HashMap<AdapterDigest, u32>);

impl Uses {
    pub(crate) fn of(&self, digest: AdapterDigest) -> u32 {
        self.0.get(&digest).copied().unwrap_or(0)
    }

    pub(crate) fn add(&mut self, digest: AdapterDigest) {
        *self.0.entry(digest).or_default() += 1;
    }

    pub(crate) fn remove(&mut self, digest: AdapterDigest) {
        match self.0.get_mut(&digest) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.0.remove(&digest),
        }
    }

    /// The adapters that have any.
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}

/// One worker's adapters.
#[derive(Debug, Default)]
pub(crate) struct Adapters {
    slots: u32,
    /// An absent adapter is here only if the worker has failed to read it.
    residences: HashMap<AdapterDigest, Residence>,
    /// This router's jobs. Those of other routers keep slots busy too, which a worker does not report.
    pub(crate) jobs: Uses,
}

impl Adapters {
    pub(crate) fn new(slots: u32) -> Self {
        Self { slots, ..Self::default() }
    }

    /// `copy_rate` is the worker's into a slot, and `stream_seconds` how long a usual generation takes on it.
    pub(crate) fn cost(&self, demand: &AdapterDemand, copy_rate: f64, stream_seconds: f64) -> AdapterCost {
        let AdapterNeed { digest, bytes } = demand.need;
        let residence = self.residences.get(&digest);
        let is_in_use = self.jobs.of(digest) > 0;
        let copying = bytes as f64 / if copy_rate > 0.0 { copy_rate } else { GUESSED_BYTES_PER_SECOND };
        let load = match residence {
            Some(Residence::Device) => 0.0,
            Some(Residence::Absent) => FAILED_READ_SECONDS,
            // An earlier job is bringing it in.
            _ if is_in_use => 0.0,
            Some(Residence::Host) => copying,
            None => SOURCE_SECONDS + bytes as f64 / SOURCE_BYTES_PER_SECOND + copying,
        };
        if is_in_use {
            return AdapterCost { load, crowding: 0.0 };
        }

        let (busy, slots) = (self.jobs.len() as f64, f64::from(self.slots));
        // Each adapter beyond the slots waits until the streams of another have all ended.
        let turns = if residence == Some(&Residence::Device) { 0.0 } else { (busy + 1.0 - slots).max(0.0) };
        let slot_wait = turns * stream_seconds / 2.0;
        // The fuller the slots, the likelier that another adapter will wait for this one. All of the adapter's
        // requests share that cost, so a rare adapter stays on one worker and a popular one spreads.
        let crowding = stream_seconds * (busy / slots).min(1.0).powi(2) / f64::from(demand.requests.max(1));
        AdapterCost { load: load + slot_wait, crowding }
    }
}

impl Pool {
    /// Takes a request back from a worker that cannot read its adapter, and keeps it away from that worker.
    pub(crate) fn avoid_worker(&mut self, now: Duration, serial: u64, id: WorkerId, error: &Error) {
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        entry.avoided.push(id);
        entry.source_error.get_or_insert_with(|| error.clone());
        if let Some(need) = entry.request.adapter
            && let Some(worker) = self.worker_mut(id)
        {
            worker.books.adapters.residences.entry(need.digest).or_default();
        }
        self.take_back(now, serial);
    }
}

impl Dispatcher {
    /// Takes a worker's word, from its hello or an update, on where it holds an adapter now.
    pub fn set_residence(&mut self, worker: WorkerId, digest: AdapterDigest, residence: Residence) {
        let Some(worker) = self.pools.get_mut(&worker.pool).and_then(|pool| pool.worker_mut(worker)) else {
            return;
        };
        let residences = &mut worker.books.adapters.residences;
        match residence {
            Residence::Absent => residences.remove(&digest),
            Residence::Host | Residence::Device => residences.insert(digest, residence),
        };
    }

    /// Counts a worker's adapters, in time that grows with their number.
    pub fn adapter_counts(&self, worker: WorkerId) -> AdapterCounts {
        let worker = self.pools.get(&worker.pool).and_then(|pool| pool.worker(worker));
        let mut counts = AdapterCounts::default();
        for &residence in worker.iter().flat_map(|worker| worker.books.adapters.residences.values()) {
            counts.device += u32::from(residence == Residence::Device);
            counts.host += u32::from(residence >= Residence::Host);
        }
        counts
    }
}
