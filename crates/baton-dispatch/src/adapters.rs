//! Where each worker holds its adapters, and what it costs to bring one in.

use baton_core::{AdapterDigest, Residence};
use hashbrown::HashMap;

use crate::reuse::GUESSED_BYTES_PER_SECOND;

/// A guess at the fixed time and the speed of reading an adapter from its source. Workers do not measure these, as a
/// source may be anywhere.
const SOURCE_SECONDS: f64 = 0.1;
const SOURCE_BYTES_PER_SECOND: f64 = 200e6;
/// The cost that is added on a worker which has failed to read the adapter, so that it is tried again only when the
/// others are far behind.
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
    /// In host memory, including the adapters that are also in slots.
    pub host: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AdapterDemand {
    pub(crate) need: AdapterNeed,
    /// The number of unfinished requests for the adapter, over the whole revision.
    pub(crate) requests: u32,
}

/// What a request's adapter adds to its cost on one worker, in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AdapterCost {
    /// The time until the adapter is in a slot.
    pub(crate) load: f64,
    /// The time that requests for other adapters lose because this adapter takes a slot.
    pub(crate) crowding: f64,
}

/// A count of requests or jobs for each adapter. An adapter whose count is 0 has no entry.
#[derive(Debug, Default)]
pub(crate) struct AdapterUseCounts(HashMap<AdapterDigest, u32>);

impl AdapterUseCounts {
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

    /// The number of adapters whose count is above 0.
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}

/// One worker's adapters.
#[derive(Debug, Default)]
pub(crate) struct Adapters {
    slots: u32,
    /// Where the worker holds each adapter. [`Residence::Absent`] marks an adapter that the worker has failed to
    /// read.
    residences: HashMap<AdapterDigest, Residence>,
    /// This router's jobs on the worker, by adapter. Other routers' jobs keep slots busy too, but a worker does not
    /// report them.
    pub(crate) jobs: AdapterUseCounts,
}

impl Adapters {
    pub(crate) fn new(slots: u32) -> Self {
        Self { slots, ..Self::default() }
    }

    pub(crate) fn set_residence(&mut self, digest: AdapterDigest, residence: Residence) {
        match residence {
            Residence::Absent => self.residences.remove(&digest),
            Residence::Host | Residence::Device => self.residences.insert(digest, residence),
        };
    }

    /// Records that the worker could not read an adapter, unless it has reported holding it.
    pub(crate) fn note_failed_read(&mut self, digest: AdapterDigest) {
        self.residences.entry(digest).or_insert(Residence::Absent);
    }

    pub(crate) fn counts(&self) -> AdapterCounts {
        let mut counts = AdapterCounts::default();
        for &residence in self.residences.values() {
            counts.device += u32::from(residence == Residence::Device);
            counts.host += u32::from(residence >= Residence::Host);
        }
        counts
    }

    /// The cost of running a request's adapter on this worker. `copy_rate` is the worker's speed from host memory
    /// into a slot, and `stream_seconds` is how long a typical generation takes there.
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

        let busy = self.jobs.len() as f64;
        let slots = f64::from(self.slots);
        // If more adapters are in use than there are slots, each extra one must wait until the streams of another have
        // all ended.
        let turns = if residence == Some(&Residence::Device) { 0.0 } else { (busy + 1.0 - slots).max(0.0) };
        let slot_wait = turns * stream_seconds / 2.0;
        // The fuller the slots, the likelier that another adapter will wait for this one. All of the adapter's
        // requests share that cost, so a rare adapter stays on one worker and a popular one spreads.
        let crowding = stream_seconds * (busy / slots).min(1.0).powi(2) / f64::from(demand.requests.max(1));
        AdapterCost { load: load + slot_wait, crowding }
    }
}
