//! Changes the weights on the devices while they serve: an adapter into a slot, or a whole new checkpoint.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use baton_core::AdapterSlot;
use baton_engine::DeviceError;

use super::failure::FirstFailure;
use super::messages::{Command, Reply};
use super::{ModelExecutor, Result, require, unexpected_reply};
use crate::{Adapter, AdapterWriter, Checkpoint, Program};

/// An adapter that is to be loaded, once each rank has released its slot.
pub(super) struct QueuedAdapter {
    adapter: Arc<Adapter>,
    /// Each rank sends its index and its writer.
    writers: Receiver<(usize, AdapterWriter)>,
    on_done: Box<dyn FnOnce(Duration) + Send>,
}

/// Starts the thread that fills adapter slots in order. The thread ends when the sender is dropped or a rank fails.
pub(super) fn start_loader(
    shards: Arc<[Program]>,
    failure: Arc<FirstFailure>,
) -> Result<Sender<QueuedAdapter>> {
    let (sender, queue) = mpsc::channel();
    let load_all = move || {
        for QueuedAdapter { adapter, writers, on_done } in queue {
            let writers: Vec<_> = writers.iter().take(shards.len()).collect();
            // A rank that sent no writer reports its own failure, which has the real cause.
            if writers.len() < shards.len() {
                return;
            }
            let began = Instant::now();
            let write =
                || writers.into_iter().try_for_each(|(rank, write)| write(&adapter.shard(&shards[rank])));
            let panicked = |_| Err(DeviceError("the device panicked while it loaded an adapter".to_owned()));
            if let Err(error) = catch_unwind(AssertUnwindSafe(write)).unwrap_or_else(panicked) {
                failure.report(error);
                return;
            }
            on_done(began.elapsed());
        }
    };
    let spawned = thread::Builder::new().name("baton-adapters".into()).spawn(load_all);
    spawned.map_err(|error| DeviceError(format!("cannot start the thread for adapters: {error}")))?;
    Ok(sender)
}

impl ModelExecutor {
    /// Each rank's program.
    pub fn shards(&self) -> &Arc<[Program]> {
        &self.shards
    }

    /// Starts to load `adapter` into `slot`, and returns at once. The adapter must [fit](Adapter::shard_bytes) the
    /// slot.
    ///
    /// Steps that are already queued still get the slot's old adapter, and no later step may name the slot until
    /// `on_done` has been called. Unless the device fails, `on_done` is called on another thread, with the time that
    /// the copy took.
    pub fn load_adapter(
        &mut self,
        slot: AdapterSlot,
        adapter: Arc<Adapter>,
        on_done: impl FnOnce(Duration) + Send + 'static,
    ) -> Result<()> {
        self.run_or_fail(|this| {
            let ticket = this.limits.slots.begin_load(slot)?;
            let (writer, writers) = mpsc::channel();
            this.broadcast(|| Command::AdapterWriter(slot, writer.clone()))?;
            let on_done = Box::new(move |took| {
                drop(ticket);
                on_done(took);
            });
            this.adapters.send(QueuedAdapter { adapter, writers, on_done }).map_err(|_| unexpected_reply())
        })
    }

    /// [`Self::load_adapter`], for a caller that can wait.
    pub fn load_adapter_now(&mut self, slot: AdapterSlot, adapter: Arc<Adapter>) -> Result<()> {
        let (done, loaded) = mpsc::channel();
        self.load_adapter(slot, adapter, move |_| _ = done.send(()))?;
        self.run_or_fail(|_| loaded.recv().map_err(|_| unexpected_reply()))
    }

    /// Overwrites the weights with those of a checkpoint that [can replace](Checkpoint::check_replaces) them, and
    /// blocks until that is done. Every step must have been waited for. The pool and the adapters stay as they are.
    ///
    /// After a failure the devices may hold a mix of old and new weights, and must be loaded again before they run a
    /// step.
    pub fn reload(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let shards = checkpoint.program().shards(self.ranks.len())?;
        self.pooled_head = checkpoint.pooled_head()?;
        self.position_features = checkpoint.position_features()?;
        let mut outcome = Ok(());
        self.run_or_fail(|this| {
            require(!this.sampling, "new weights while a step runs")?;
            require(shards[0].shape() == this.shards[0].shape(), "weights of another shape")?;
            for (rank, shard) in this.ranks.iter().zip(shards) {
                rank.send(Command::Reload(checkpoint.clone(), Box::new(shard)))
                    .map_err(|_| unexpected_reply())?;
            }
            for _ in &this.ranks {
                let Reply::Reloaded(own) = this.receive()? else { return Err(unexpected_reply()) };
                outcome = outcome.clone().and(own);
            }
            this.last_readback = Instant::now();
            Ok(())
        })?;
        outcome
    }
}
