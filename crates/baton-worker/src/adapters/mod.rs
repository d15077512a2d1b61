//! LoRA adapters outside the device: their names, their weights in host memory, and the threads that read them.

mod reader;
mod registry;
mod settings;
mod store;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_core::{AdapterDigest, AdapterEntry, AdapterSpec, Priority, Result};
use baton_model::Adapter;
use baton_proto::link::Hello;
use tokio::sync::oneshot;

use self::reader::AdapterReader;
pub(crate) use self::settings::{AdapterSettings, AdapterSetup};
use self::store::{AdapterStore, Changes};
use crate::metrics::AdapterMetrics;
use crate::sources::{bad_source, guard_read};
use crate::thread_pool::FairThreadPool;

/// How many awaited reads run at once. As many background reads may run beside them.
const READ_THREADS: usize = 3;
/// The priority of a read that a job or a router waits for.
const AWAITED: Priority = Priority::Standard;
/// The priority of a read of an adapter that has only been registered.
const BACKGROUND: Priority = Priority::Batch;

fn mib(bytes: usize) -> usize {
    bytes.div_ceil(1 << 20)
}

/// The owner of a read in the thread pool. No owner gets every thread, so slow downloads never hold up a folder.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Origin {
    Folder,
    /// The hub, or a bucket.
    Network,
}

impl Origin {
    /// Guesses from the text alone, without touching the file system.
    fn of(source: &str) -> Self {
        if source.starts_with(['/', '.']) { Self::Folder } else { Self::Network }
    }
}

/// A read that has been queued, and which all jobs that need its adapter share.
#[derive(Default)]
struct Read {
    waiters: Vec<oneshot::Sender<Result<Arc<Adapter>>>>,
    has_begun: bool,
}

struct State {
    store: AdapterStore,
    reads: BTreeMap<AdapterSpec, Read>,
}

pub(crate) struct Adapters {
    state: Mutex<State>,
    reader: AdapterReader,
    pool: FairThreadPool<Origin>,
    metrics: AdapterMetrics,
    /// Called after each queued read, since routers may need to hear of the adapter.
    on_read: Box<dyn Fn() + Send + Sync>,
}

impl Adapters {
    pub(crate) fn new(
        setup: AdapterSetup,
        metrics: AdapterMetrics,
        on_read: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        let state = Mutex::new(State { store: setup.store, reads: BTreeMap::new() });
        Arc::new(Self {
            state,
            reader: setup.reader,
            pool: FairThreadPool::new("adapters", READ_THREADS),
            metrics,
            on_read: Box::new(on_read),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gets an adapter, and first reads it if host memory lacks it. It stays in host memory for as long as the result
    /// is held.
    pub(crate) async fn get(self: &Arc<Self>, spec: &AdapterSpec) -> Result<Arc<Adapter>> {
        let (sender, adapter) = oneshot::channel();
        {
            let mut state = self.state();
            if let Some(adapter) = state.store.get(spec.digest) {
                return Ok(adapter);
            }
            let read = state.reads.entry(spec.clone()).or_default();
            // A background read is queued again at the higher priority. The task that starts first does the reading.
            if read.waiters.is_empty() && !read.has_begun {
                self.queue_read(spec.clone(), AWAITED);
            }
            read.waiters.push(sender);
        }
        adapter.await.map_err(|_| bad_source("the worker is stopping"))?
    }

    /// Stores the entries that are newer than the worker's own, and reads their adapters in the background.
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
            let outcome = guard_read(|| this.reader.read_newest(&source)).and_then(|adapter| {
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
        if let Err(error) = &outcome
            && read.waiters.is_empty()
        {
            tracing::warn!("cannot get an adapter that a router has registered: {error}");
        }
        for waiter in read.waiters {
            waiter.send(outcome.clone()).ok();
        }
        (self.on_read)();
    }

    fn read_into_store(&self, spec: &AdapterSpec) -> Result<Arc<Adapter>> {
        let outcome = guard_read(|| {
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

    /// Fills in the adapter fields of a hello. The next [`Self::take_changes`] may repeat some of their contents.
    pub(crate) fn describe(&self, hello: &mut Hello) {
        let store = &self.state().store;
        hello.adapters = store.registry.entries().cloned().collect();
        hello.residences = store.residences();
    }

    /// Takes what routers have yet to hear of, and updates the metrics. This runs after every step, so its cost must
    /// not grow with the number of adapters.
    pub(crate) fn take_changes(&self) -> Changes {
        let store = &mut self.state().store;
        self.metrics.in_host_memory.set(store.len() as i64);
        self.metrics.in_slots.set(store.in_slots() as i64);
        self.metrics.host_bytes.set(store.bytes as i64);
        std::mem::take(&mut store.changes)
    }
}
