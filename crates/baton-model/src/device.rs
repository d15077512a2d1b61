//! The trait that the CPU and CUDA backends implement.

use std::time::Duration;

use baton_core::{AdapterSlot, Capacity, Drawn};
use baton_engine::{DeviceError, Pick, Step, Transfer};
use baton_quant::Packed;
use half::bf16;

use crate::program::{AdapterShard, MatrixId, VectorId};
use crate::{HostMemory, PinGuard, RankCopies};

type Result<T> = std::result::Result<T, DeviceError>;

/// A handle to the pending results of one [`Device::sample`]. The engine's thread waits on it, while the rank's thread
/// goes on to the next step.
pub trait Receipt: Send + 'static {
    /// Waits for the results, and replaces the contents of `drawn` and `hidden` with them, as in
    /// [`Readback`](baton_engine::Readback).
    ///
    /// An asynchronous device, such as a GPU, returns how long it was busy since the previous receipt. A device that
    /// computes on the rank's thread returns `None`, and that thread's busy time is used.
    fn wait(self, drawn: &mut Vec<Option<Drawn>>, hidden: &mut Vec<f32>) -> Result<Option<Duration>>;
}

/// Blocks until the copies of one [`Device::copy_pages`] have ended. It is not called on the rank's thread.
pub type CopyReceipt = Box<dyn FnOnce() -> Result<()> + Send>;

/// Copies an adapter into one slot. It runs beside the rank's thread, while steps go on, and returns once every step
/// that is queued later would find the adapter there.
pub type AdapterWriter = Box<dyn FnOnce(&AdapterShard) -> Result<()> + Send>;

/// One rank's device. It is made for one [`Program`](crate::Program), and lives on its rank's thread.
///
/// The device owns the program's buffers, and may fuse neighbouring operations if that changes no bit. A token's
/// results must not depend on what else is in its step, or on where its sequence was cut into rows. All ranks get the
/// same calls in the same order.
///
/// The weights may be loaded again after [`Self::reserve`], once every step has been waited for. The device then
/// overwrites them, and keeps its pool, its adapters and all that it has compiled, tuned or recorded.
pub trait Device {
    /// What [`Self::sample`] returns.
    type Receipt: Receipt;

    /// Copies in one of the program's bf16 matrices, given row after row.
    fn load_matrix(&mut self, id: MatrixId, values: &[bf16]) -> Result<()>;

    /// Copies in one of the program's quantized matrices. The device must keep it packed.
    fn load_packed(&mut self, id: MatrixId, matrix: Packed<'_>) -> Result<()>;

    /// Copies in one of the program's vectors.
    fn load_vector(&mut self, id: VectorId, values: &[f32]) -> Result<()>;

    /// The sizes that suit this device now that the weights are loaded. If `kv_tokens` is given, the page pool holds
    /// that many tokens. The executor reserves the smallest of all ranks' proposals.
    fn propose_capacity(&mut self, kv_tokens: Option<usize>) -> Result<Capacity>;

    /// Allocates the page pool, the slots for tokens and for adapters, and the memory that a step works in.
    fn reserve(&mut self, capacity: Capacity) -> Result<()>;

    /// Releases the adapter in `slot`, and returns the function that copies another into it. Steps that were queued
    /// before may still read the old adapter. No later step names the slot until that function has returned.
    fn adapter_writer(&mut self, _slot: AdapterSlot) -> Result<AdapterWriter> {
        Err(DeviceError("this device takes no adapters".into()))
    }

    /// A function that any thread may call to make this rank's collectives fail instead of waiting.
    fn aborter(&self) -> Box<dyn Fn() + Send + Sync>;

    /// Runs the program on `step`.
    fn run(&mut self, step: &Step) -> Result<()>;

    /// Copies a page or an output's logits within this rank's memory, after all work that was queued before.
    fn transfer(&mut self, transfer: Transfer) -> Result<()>;

    /// Pins host memory for every rank's copies, if that makes them faster. Only rank 0 is asked.
    fn pin(&mut self, _memory: &HostMemory) -> Option<PinGuard> {
        None
    }

    /// Copies whole pages to or from host memory. The copies may overlap later steps, as long as the results are those
    /// of running all calls in order. A device that is only a reference for tests need not implement this.
    fn copy_pages(&mut self, _copies: RankCopies) -> Result<CopyReceipt> {
        Err(DeviceError("this device cannot copy pages to or from the host".into()))
    }

    /// Waits for the step, and replaces `logits` with the logits of one output. Every rank is asked, since each may
    /// hold a part of the vocabulary, but only rank 0's answer is used.
    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<()>;

    /// Draws from the logits, and leaves each token in its slot on every rank. Only rank 0's receipt
    /// is waited for; the others are dropped.
    fn sample(&mut self, picks: &[Pick]) -> Result<Self::Receipt>;
}
