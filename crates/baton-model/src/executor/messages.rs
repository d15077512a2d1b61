//! The messages between the engine's thread and the ranks' threads.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use baton_core::{AdapterSlot, Capacity};
use baton_engine::{Picks, Step, Transfer};

use super::Result;
use crate::{AdapterWriter, Checkpoint, CopyReceipt, HostMemory, Program, RankCopies};

/// What the engine's thread asks of a rank. Most commands are calls of the [`Device`](crate::Device) method of the same name.
pub(super) enum Command {
    Reserve(Capacity),
    Forward(Arc<Step>),
    Transfer(Arc<[Transfer]>),
    Pin(Arc<HostMemory>),
    CopyPages(RankCopies, Sender<CopyReceipt>),
    AdapterWriter(AdapterSlot, Sender<(usize, AdapterWriter)>),
    /// Loads new weights. The program is this rank's shard of the new checkpoint's.
    Reload(Checkpoint, Box<Program>),
    ReadLogits(u32, Vec<f32>),
    Sample(Arc<Picks>),
}

/// What a rank tells the engine's thread.
pub(super) enum Reply {
    Loaded(Capacity),
    Reserved,
    Pinned,
    /// A failure here may be the fault of the checkpoint's files, so it does not fail the executor.
    Reloaded(Result<()>),
    Logits(Vec<f32>),
    /// Rank 0 has left a receipt in the `ReceiptSlot`.
    Sampled(ThreadTimes),
    /// Some thread has failed, and the executor's `failure` has the cause.
    Failed,
}

/// How rank 0's thread spent the time since its last receipt.
#[derive(Default)]
pub(super) struct ThreadTimes {
    pub(super) busy: Duration,
    pub(super) idle: Duration,
}
