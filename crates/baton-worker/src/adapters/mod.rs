//! LoRA adapters outside the device: their names, their weights in host memory, and the threads that read them.

mod metrics;
mod reader;
mod registry;
mod settings;
mod store;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_core::{AdapterDigest, AdapterEntry, AdapterSpec, Priority, Result};
use baton_model::Adapter;
use baton_proto::link::Hello;
use tokio::sync::oneshot;

pub(crate) use self::metrics::AdapterMetrics;
use self::reader::AdapterReader;
pub(crate) use self::settings::{AdapterSettings, AdapterSetup};
use self::store::{Changes, Store};
use crate::driver::{AdapterEvent, Event};
use crate::pool::Pool;
use crate::sources::{bad_source, without_panic};

/// The reads that run at once for those who wait, and again in the background.
const READS: usize = 3;
/// The pool's classes for those two.
const AWAITED: Priority = Priority::Standard;
const BACKGROUND: Priority = Priority::Batch;

fn mib(bytes: usize) -> usize {
    bytes.div_ceil(1 << 20)
}

/// The pool leaves a thread to each of these, so that slow downloads hold up no read of a folder.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Origin {
    Folder,
    Hub,
}

impl Origin {
    /// A guess that touches no file.
    fn of(source: &str) -> Self {
        if source.starts_with(['/', '.']) { Self::Folder } else { Self::Hub }
    }
}

/// A read that has been queued, and which all jobs that need its adapter share.
#[derive(Default)]
struct Read {
    waiters: Vec<oneshot::Sender<Result<Arc<Adapter>>>>,
    has_begun: bool,
}

struct State {
    store: Store,
    reads: BTreeMap<AdapterSpec, Read>,
}

pub(crate) struct Adapters {
    state: Mutex<State>,
    reader: AdapterReader,
    pool: Pool<Origin>,
    metrics: AdapterMetrics,
    events: Sender<Event>,
}

impl Adapters {
    pub(crate) fn new(setup: AdapterSetup, metrics: AdapterMetrics, events: Sender<Event>) -> Arc<Self> {
        let state = Mutex::new(State { store: setup.store, reads: BTreeMap::new() });
        Arc::new(Self { state, reader: setup.reader, pool: Pool::new("adapters", READS), metrics, events })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The adapter, which is read first if it must be. It stays in host memory for as long as the result is held.
    pub(crate) async fn get(self: &Arc<Self>, spec: &AdapterSpec) -> Result<Arc<Adapter>> {
        let (sender, adapter) = oneshot::channel();
        {
            let mut state = self.state();
            if let Some(adapter) = state.store.get(spec.digest) {
                return Ok(adapter);
            }
            let read = state.reads.entry(spec.clone()).or_default();
            // A read that is only queued in the background is queued again, and whichever task comes first does it.
            if read.waiters.is_empty() && !read.has_begun {
                self.queue_read(spec.clone(), AWAITED);
            }
            read.waiters.push(sender);
        }
        adapter.await.map_err(|_| bad_source("the worker is stopping"))?
    }

    /// Takes the entries that supersede its own, and reads their adapters in the background.
    pub(crate) fn register(self: &Arc<Self>, entries: Vec<AdapterEntry>) {
        let mut state = self.state();
        for spec in state.store.register(entries) {
            if self.reader.has_slots() && !state.reads.contains_key(&spec) {
                state.reads.insert(spec.clone(), Read::default());
                self.queue_read(spec, BACKGROUND);
            }
        }
    }

    /// Reads whatever a source holds now into host memory, and calls `on_done` on another thread.
    pub(crate) fn read_source(
        self: &Arc<Self>,
        source: String,
        on_done: impl FnOnce(Result<AdapterSpec>) + Send + 'static,
    ) {
        let this = Arc::clone(self);
        self.pool.spawn(AWAITED, Origin::of(&source), 1, move || {
            let outcome = without_panic(|| this.reader.read_newest(&source)).and_then(|adapter| {
                // The store may have the same weights from another source.
                let spec = adapter.spec().clone();
                this.state().store.insert(adapter).map(|_| spec)
            });
            this.metrics.reads.count(&outcome);
            on_done(outcome);
        });
    }

    fn queue_read(self: &Arc<Self>, spec: AdapterSpec, priority: Priority) {
        let this = Arc::clone(self);
        self.pool.spawn(priority, Origin::of(&spec.source), 1, move || {
            if this.begin_read(&spec) {
                this.read(&spec);
            }
        });
    }

    /// False if another task has taken the read, or if its adapter is no longer wanted.
    fn begin_read(&self, spec: &AdapterSpec) -> bool {
        let State { store, reads } = &mut *self.state();
        let Some(read) = reads.get_mut(spec).filter(|read| !read.has_begun) else { return false };
        let is_awaited = read.waiters.iter().any(|waiter| !waiter.is_closed());
        if !is_awaited && !store.registry.is_named(spec.digest) {
            reads.remove(spec);
            return false;
        }
        read.has_begun = true;
        true
    }

    fn read(&self, spec: &AdapterSpec) {
        let held = self.state().store.get(spec.digest);
        let outcome = held.map_or_else(|| self.read_into_store(spec), Ok);
        let read = self.state().reads.remove(spec).unwrap_or_default();
        if let (Err(error), true) = (&outcome, read.waiters.is_empty()) {
            tracing::warn!("cannot get an adapter that a router has registered: {error}");
        }
        for waiter in read.waiters {
            waiter.send(outcome.clone()).ok();
        }
        self.events.send(Event::Adapter(AdapterEvent::Read)).ok();
    }

    fn read_into_store(&self, spec: &AdapterSpec) -> Result<Arc<Adapter>> {
        let outcome = without_panic(|| {
            if self.reader.has_slots() {
                self.state().store.check_room(spec)?;
            }
            let adapter = self.reader.read_again(spec)?;
            self.state().store.insert(adapter)
        });
        self.metrics.reads.count(&outcome);
        outcome
    }

    pub(crate) fn entered_slot(&self, digest: AdapterDigest) {
        self.metrics.loads.inc();
        self.state().store.set_in_slot(digest, true);
    }

    pub(crate) fn left_slot(&self, digest: AdapterDigest) {
        self.state().store.set_in_slot(digest, false);
    }

    /// Fills in the parts of a hello that tell of adapters. The next changes may repeat some of it.
    pub(crate) fn describe(&self, hello: &mut Hello) {
        let store = &self.state().store;
        hello.adapters = store.registry.entries().cloned().collect();
        hello.residences = store.residences();
    }

    /// Also brings the metrics up to date. It comes after every step, so its time does not depend on what is held.
    pub(crate) fn take_changes(&self) -> Changes {
        let store = &mut self.state().store;
        self.metrics.in_host_memory.set(store.len() as i64);
        self.metrics.in_slots.set(store.in_slots() as i64);
        self.metrics.host_bytes.set(store.bytes as i64);
        std::mem::take(&mut store.changes)
    }
}
