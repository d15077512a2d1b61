//! The engine's [`Executor`] over any [`Device`]: one thread for each rank, fed through a queue.

mod copies;
mod failure;
mod limits;
mod messages;
mod rank;
mod stages;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{mem, thread};

use baton_core::{Capacity, PooledHead};
use baton_engine::{
    CacheGroup, DeviceError, Executor, ModelSize, Pick, Picks, Readback, Row, Step, Transfer,
};

use self::failure::FirstFailure;
use self::limits::{AdapterSlotLoads, StepLimits};
use self::messages::{Command, Reply};
use self::rank::{RankThread, ReceiptSlot};
use self::stages::StageLimits;
use crate::checkpoint::PositionFeatures;
use crate::program::{PageLayout, RankStrips, costs};
use crate::{Checkpoint, Device, Program};

type Result<T> = std::result::Result<T, DeviceError>;

/// A steady step has two commands in flight. The rest is slack for copies of pages, and for a rank that lags.
const COMMAND_QUEUE_LENGTH: usize = 8;
/// How long dropping the executor waits for the ranks' threads to end.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const SHUTDOWN_TIMEOUT_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// A model loaded on its devices. After one call has failed, every call returns the same error.
pub struct ModelExecutor {
    /// The command queue of each rank's thread.
    ranks: Vec<SyncSender<Command>>,
    replies: Receiver<Reply>,
    receipt: Arc<dyn ReceiptSlot>,
    failure: Arc<FirstFailure>,
    /// Nothing is ever sent on this channel. It disconnects once every rank has freed its device.
    running: Receiver<()>,
    steps: SharedBuffers<Step>,
    picks: SharedBuffers<Picks>,
    limits: StepLimits,
    size: ModelSize,
    cache_groups: Vec<CacheGroup>,
    page_layout: PageLayout,
    /// Each rank's part of a whole page.
    strips: Vec<Arc<RankStrips>>,
    /// The queue of the thread that waits for copies of pages.
    copies: Sender<copies::QueuedCopies>,
    shards: Arc<[Program]>,
    pooled_head: PooledHead,
    /// Set for a text encoder.
    position_features: Option<PositionFeatures>,
    /// The queue of the thread that fills adapter slots.
    adapters: Sender<weights::QueuedAdapter>,
    /// The number of outputs that can be sampled: the newest step's, and any logits that were restored after them.
    outputs: usize,
    /// True from a call of `sample` until the matching `wait`.
    sampling: bool,
    last_readback: Instant,
}

impl ModelExecutor {
    /// Loads the model on `ranks` devices, with a pool of `kv_tokens` if that is given.
    ///
    /// Each rank's thread calls `make_device` once, with that rank's program, and all do so at the same
    /// time. Meanwhile this thread computes [`Checkpoint::revision`].
    pub fn start<D: Device + 'static>(
        checkpoint: &Checkpoint,
        ranks: usize,
        kv_tokens: Option<usize>,
        make_device: impl Fn(&Program) -> Result<D> + Send + Sync + 'static,
    ) -> Result<Self> {
        let shards: Arc<[Program]> = checkpoint.program().shards(ranks)?.into();
        let (reply_sender, replies) = mpsc::sync_channel(2 * ranks + 2);
        let (running_sender, running) = mpsc::channel();
        let receipt = Arc::new(Mutex::new(None));
        let Program { vocab, context, .. } = *checkpoint.program();
        let failure = Arc::new(FirstFailure::new(reply_sender.clone()));
        let mut executor = Self {
            ranks: Vec::new(),
            replies,
            receipt: receipt.clone(),
            copies: copies::start_waiter(ranks, Arc::clone(&failure))?,
            adapters: weights::start_loader(Arc::clone(&shards), Arc::clone(&failure))?,
            shards: Arc::clone(&shards),
            pooled_head: checkpoint.pooled_head()?,
            position_features: checkpoint.position_features()?,
            failure,
            running,
            steps: SharedBuffers::default(),
            picks: SharedBuffers::default(),
            limits: StepLimits {
                capacity: Capacity::default(),
                vocab,
                context,
                groups: shards[0].cache.groups.len(),
                state_pages: shards[0].cache.state.pages(),
                takes_blocks: shards[0].cache.takes_blocks(),
                stages: StageLimits::of(&shards[0]),
                slots: AdapterSlotLoads::new(shards[0].adapter_slots.count),
            },
            size: costs::model_size(&shards),
            cache_groups: costs::cache_groups(&shards),
            page_layout: PageLayout::of(checkpoint.program()),
            strips: shards
                .iter()
                .map(|shard| Arc::new(RankStrips::of(checkpoint.program(), shard)))
                .collect(),
            outputs: 0,
            sampling: false,
            last_readback: Instant::now(),
        };
        let make_device = Arc::new(make_device);
        let spawned = shards.iter().cloned().try_for_each(|shard| {
            let (sender, commands) = mpsc::sync_channel(COMMAND_QUEUE_LENGTH);
            executor.ranks.push(sender);
            let name = format!("baton-rank-{}", shard.rank.index);
            let rank = RankThread::<D> {
                shard,
                commands,
                replies: reply_sender.clone(),
                receipt: receipt.clone(),
                failure: executor.failure.clone(),
            };
            let checkpoint = checkpoint.clone();
            let make_device = make_device.clone();
            let running = running_sender.clone();
            let body = move || {
                rank.run(checkpoint, kv_tokens, move |shard| make_device(shard));
                drop(running);
            };
            let spawned = thread::Builder::new().name(name).spawn(body);
            spawned.map(drop).map_err(|error| DeviceError(format!("cannot start a rank's thread: {error}")))
        });
        drop(running_sender);
        executor.run_or_fail(|executor| {
            spawned?;
            checkpoint.revision()?;
            executor.reserve()
        })?;
        Ok(executor)
    }

    /// Returns a function with which a watchdog on another thread can fail this executor. That aborts every rank's
    /// collectives, and wakes the engine if it is waiting for a stuck rank.
    pub fn aborter(&self) -> impl Fn(DeviceError) + Send + Sync + use<> {
        let failure = Arc::clone(&self.failure);
        move |cause| drop(failure.report(cause))
    }

    /// Makes every rank allocate the smallest of the capacities that they propose.
    fn reserve(&mut self) -> Result<()> {
        let mut proposals = Vec::new();
        for _ in &self.ranks {
            let Reply::Loaded(proposal) = self.receive()? else { return Err(unexpected_reply()) };
            proposals.push(proposal);
        }
        let least = |size: fn(&Capacity) -> u32| proposals.iter().map(size).min().unwrap_or(0);
        let capacity = Capacity {
            page_tokens: least(|capacity| capacity.page_tokens),
            pages: least(|capacity| capacity.pages),
            slots: least(|capacity| capacity.slots),
            step_tokens: least(|capacity| capacity.step_tokens),
        };
        self.broadcast(|| Command::Reserve(capacity))?;
        for _ in &self.ranks {
            let Reply::Reserved = self.receive()? else { return Err(unexpected_reply()) };
        }
        self.limits.capacity = capacity;
        self.last_readback = Instant::now();
        Ok(())
    }

    /// Runs `action`, unless the executor has already failed. If `action` fails, every rank is made to fail too.
    fn run_or_fail(&mut self, action: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.failure.check()?;
        action(self).map_err(|error| self.failure.report(error))
    }

    fn broadcast(&self, mut command: impl FnMut() -> Command) -> Result<()> {
        self.ranks.iter().try_for_each(|rank| rank.send(command()).map_err(|_| unexpected_reply()))
    }

    fn receive(&self) -> Result<Reply> {
        let reply = self.replies.recv().map_err(|_| unexpected_reply())?;
        self.failure.check().map(|()| reply)
    }
}

/// The error for a closed channel or a wrong reply. A rank that stops reports its own error first, and callers see that
/// one instead.
fn unexpected_reply() -> DeviceError {
    DeviceError("a rank stopped, or answered out of turn".to_owned())
}

/// Fails unless `holds`. `fault` describes what the engine gave the device.
fn require(holds: bool, fault: &str) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(DeviceError(format!("the engine gave the device {fault}, which is a bug")))
    }
}

impl Executor for ModelExecutor {
    fn capacity(&self) -> Capacity {
        self.limits.capacity
    }

    fn model_size(&self) -> ModelSize {
        self.size
    }

    fn cache_groups(&self) -> &[CacheGroup] {
        &self.cache_groups
    }

    fn is_encoder(&self) -> bool {
        self.position_features.is_some()
    }

    fn pooled_head(&self) -> &PooledHead {
        &self.pooled_head
    }

    fn adapter_slots(&self) -> usize {
        self.shards[0].adapter_slots.count
    }

    fn forward(&mut self, step: &Step) -> Result<()> {
        self.run_or_fail(|this| {
            this.limits.check_step(step)?;
            this.outputs = step.outputs.len();
            if this.position_features.is_some() {
                let is_whole = |(row, range): (&Row, _)| row.position == 0 && &row.inputs == range;
                let are_whole = step.bidirectional.len() == step.rows.len()
                    && step.rows.iter().zip(&step.bidirectional).all(is_whole);
                require(
                    are_whole && step.fed.is_empty(),
                    "an encoder's input that is not one row and one bidirectional range",
                )?;
            }
            let step = this.steps.share(|copy| {
                copy.copy_from(step);
                if let Some(features) = &this.position_features {
                    features.feed(copy);
                }
            });
            this.limits.stages.check(&step)?;
            this.broadcast(|| Command::Forward(step.clone()))
        })
    }

    fn transfer(&mut self, transfers: &[Transfer]) -> Result<()> {
        self.run_or_fail(|this| {
            for &transfer in transfers {
                this.limits.check_transfer(transfer, this.outputs)?;
                if let Transfer::RestoreLogits { output, .. } = transfer {
                    this.outputs = this.outputs.max(output as usize + 1);
                }
            }
            let transfers = Arc::<[Transfer]>::from(transfers);
            this.broadcast(|| Command::Transfer(transfers.clone()))
        })
    }

    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<()> {
        self.run_or_fail(|this| {
            require(!this.sampling, "a read of logits between a sample and its wait")?;
            require((output as usize) < this.outputs, "a read of an output that the step lacks")?;
            // Rank 0 gets its command first, and so gets the caller's buffer. The other ranks get an empty one.
            this.broadcast(|| Command::ReadLogits(output, mem::take(logits)))?;
            let Reply::Logits(read) = this.receive()? else { return Err(unexpected_reply()) };
            *logits = read;
            Ok(())
        })
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<()> {
        self.run_or_fail(|this| {
            require(!this.sampling, "two samples with no wait between")?;
            this.sampling = true;
            this.limits.check_picks(picks, this.outputs)?;
            let picks = this.picks.share(|copy| copy.copy_from(picks));
            this.broadcast(|| Command::Sample(picks.clone()))
        })
    }

    fn wait(&mut self, readback: &mut Readback) -> Result<()> {
        self.run_or_fail(|this| {
            require(this.sampling, "a wait with no sample")?;
            this.sampling = false;
            let Reply::Sampled(times) = this.receive()? else { return Err(unexpected_reply()) };
            let device_busy = this.receipt.wait(&mut readback.drawn, &mut readback.hidden)?;
            // After a collective was aborted, a step can still end, but its values are wrong.
            this.failure.check()?;
            let start = mem::replace(&mut this.last_readback, Instant::now());
            (readback.busy, readback.idle) = match device_busy {
                Some(busy) => (busy, (this.last_readback - start).saturating_sub(busy)),
                None => (times.busy, times.idle),
            };
            Ok(())
        })
    }
}

impl Drop for ModelExecutor {
    fn drop(&mut self) {
        self.ranks.clear();
        let timeout =
            if self.failure.check().is_ok() { SHUTDOWN_TIMEOUT } else { SHUTDOWN_TIMEOUT_AFTER_FAILURE };
        if self.running.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            self.failure.report(DeviceError("the executor was dropped".to_owned()));
        }
    }
}

/// Buffers that all ranks read. Each is reused once no rank holds it, so that a step allocates nothing.
#[derive(Default)]
struct SharedBuffers<T>(Vec<Arc<T>>);

impl<T: Default> SharedBuffers<T> {
    fn share(&mut self, fill: impl FnOnce(&mut T)) -> Arc<T> {
        for shared in &mut self.0 {
            if let Some(free) = Arc::get_mut(shared) {
                fill(free);
                return Arc::clone(shared);
            }
        }
        self.0.push(Arc::default());
        self.share(fill)
    }
}
