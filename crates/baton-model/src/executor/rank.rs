//! The thread of one rank.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use baton_core::Drawn;
use baton_engine::DeviceError;

use super::failure::FirstFailure;
use super::messages::{Command, Reply, ThreadTimes};
use crate::{Checkpoint, Device, Program, Receipt};

type Result<T> = std::result::Result<T, DeviceError>;

/// How long a rank polls for its next command before it blocks. That covers the engine's work between two steps when
/// step-ahead is off, and so saves a wake-up in each step.
const POLL_BEFORE_BLOCKING: Duration = Duration::from_micros(200);

/// Carries rank 0's receipt, a handle on which to wait for a step's results, to the engine's thread.
/// The trait hides the device's type without boxing each receipt.
pub(super) trait ReceiptSlot: Send + Sync {
    fn wait(&self, drawn: &mut Vec<Option<Drawn>>, hidden: &mut Vec<f32>) -> Result<Option<Duration>>;
}

impl<R: Receipt> ReceiptSlot for Mutex<Option<R>> {
    fn wait(&self, drawn: &mut Vec<Option<Drawn>>, hidden: &mut Vec<f32>) -> Result<Option<Duration>> {
        let receipt = self.lock().unwrap_or_else(PoisonError::into_inner).take();
        receipt.ok_or_else(|| DeviceError("rank 0 left no receipt".to_owned()))?.wait(drawn, hidden)
    }
}

pub(super) struct RankThread<D: Device> {
    pub(super) shard: Program,
    pub(super) commands: Receiver<Command>,
    pub(super) replies: SyncSender<Reply>,
    pub(super) receipt: Arc<Mutex<Option<D::Receipt>>>,
    pub(super) failure: Arc<FirstFailure>,
}

impl<D: Device> RankThread<D> {
    /// Runs until the executor is dropped or a rank fails.
    pub(super) fn run(
        self,
        checkpoint: Checkpoint,
        kv_tokens: Option<usize>,
        make_device: impl FnOnce(&Program) -> Result<D>,
    ) {
        // The device is dropped only after a failure has been reported, since freeing it may wait for a collective that
        // the report aborts.
        let mut device = None;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let device = device.insert(make_device(&self.shard)?);
            self.failure.add_aborter(device.aborter())?;
            checkpoint.load(&self.shard, device, || self.failure.check())?;
            drop(checkpoint);
            self.reply(Reply::Loaded(device.propose_capacity(kv_tokens)?));
            self.serve(device)
        }));
        let cause = match outcome {
            Ok(Ok(())) => return,
            Ok(Err(DeviceError(cause))) => cause,
            Err(panic) => {
                let owned = panic.downcast_ref::<String>().map(String::as_str);
                let message = owned.or(panic.downcast_ref::<&str>().copied());
                format!("the device panicked: {}", message.unwrap_or("it gave no message"))
            }
        };
        let rank = self.shard.rank;
        self.failure.report(DeviceError(if rank.count == 1 {
            cause
        } else {
            format!("rank {}: {cause}", rank.index)
        }));
    }

    fn serve(&self, device: &mut D) -> Result<()> {
        let mut times = ThreadTimes::default();
        let mut clock = Instant::now();
        let mut lap = || {
            let last = mem::replace(&mut clock, Instant::now());
            clock - last
        };
        while let Some(command) = self.next_command() {
            self.failure.check()?;
            times.idle += lap();
            match command {
                Command::Reserve(capacity) => {
                    device.reserve(capacity)?;
                    lap();
                    times = ThreadTimes::default();
                    self.reply(Reply::Reserved);
                }
                Command::Forward(step) => device.run(&step)?,
                Command::Transfer(transfers) => {
                    transfers.iter().try_for_each(|&transfer| device.transfer(transfer))?;
                }
                Command::Pin(memory) => {
                    if let Some(guard) = device.pin(&memory) {
                        memory.keep_pinned(guard);
                    }
                    lap();
                    self.reply(Reply::Pinned);
                }
                Command::CopyPages(copies, receipts) => {
                    // If the waiting thread has ended, a rank has failed, and this thread is about to end too.
                    receipts.send(device.copy_pages(copies)?).ok();
                    // The engine estimates the cost of steps from the busy time, so copies must not count as busy.
                    lap();
                }
                Command::AdapterWriter(slot, writers) => {
                    writers.send((self.shard.rank.index, device.adapter_writer(slot)?)).ok();
                    lap();
                }
                Command::Reload(checkpoint, shard) => {
                    let outcome = checkpoint.load(&shard, device, || self.failure.check());
                    lap();
                    times = ThreadTimes::default();
                    self.reply(Reply::Reloaded(outcome));
                }
                Command::ReadLogits(output, mut logits) => {
                    device.read_logits(output, &mut logits)?;
                    if self.shard.rank.index == 0 {
                        self.reply(Reply::Logits(logits));
                    }
                }
                Command::Sample(picks) => {
                    let receipt = device.sample(picks.as_slice())?;
                    if self.shard.rank.index == 0 {
                        *self.receipt.lock().unwrap_or_else(PoisonError::into_inner) = Some(receipt);
                        times.busy += lap();
                        self.reply(Reply::Sampled(mem::take(&mut times)));
                    }
                }
            }
            times.busy += lap();
        }
        Ok(())
    }

    fn next_command(&self) -> Option<Command> {
        let start = Instant::now();
        loop {
            match self.commands.try_recv() {
                // Yielding lets the engine's thread run, if it shares this core.
                Err(TryRecvError::Empty) if start.elapsed() < POLL_BEFORE_BLOCKING => thread::yield_now(),
                Err(_) => return self.commands.recv().ok(),
                Ok(command) => return Some(command),
            }
        }
    }

    fn reply(&self, reply: Reply) {
        // Sending fails only if the executor was dropped. That closes the command queue too, which ends this thread.
        let _ = self.replies.send(reply);
    }
}
