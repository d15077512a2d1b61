//! What the CPU and the GPU each implement.

use std::time::Duration;

use baton_core::{AdapterSlot, Capacity, Drawn};
use baton_engine::{DeviceError, Pick, Step, Transfer};
use baton_quant::Packed;
use half::bf16;

use crate::program::{AdapterShard, MatrixId, VectorId};
use crate::{HostMemory, PinGuard, RankCopies};

type Result<T> = std::result::Result<T, DeviceError>;

/// The results of one [`Device::sample`], which the engine's thread collects while the rank goes on.
pub trait Receipt: Send + 'static {
    /// Waits for them, and replaces the contents of `drawn` and `hidden`, as in
    /// [`Readback`](baton_engine::Readback). A device that works apart from its rank's thread also
    /// returns how long it was busy since the last receipt; for another, that thread's time counts.
    fn wait(self, drawn: &mut Vec<Option<Drawn>>, hidden: &mut Vec<f32>) -> Result<Option<Duration>>;
}

/// Waits, on another thread than the rank's, until the copies of one [`Device::copy_pages`] have ended.
pub type CopyReceipt = Box<dyn FnOnce() -> Result<()> + Send>;

/// Fills one adapter slot, on another thread than the rank's and while its steps go on. It returns once any step that
/// is queued afterwards would find the adapter there.
pub type AdapterWriter = Box<dyn FnOnce(&AdapterShard) -> Result<()> + Send>;

/// One rank's device. It is made for one [`Program`](crate::Program), and lives on its rank's thread.
///
/// It owns the program's buffers, and may fuse neighbouring operations if that changes no bit. A token's bits
/// must not depend on what else is in its step, or on where its sequence was cut into rows. All ranks get
/// the same calls in the same order.
///
/// The weights may be loaded again after [`Self::reserve`], once every step has been waited for. The device then
/// overwrites them, and keeps its pool, its adapters and all that it has compiled, tuned or recorded.
pub trait Device {
    /// See [`Receipt`].
    type Receipt: Receipt;

    /// Copies in one of the program's bf16 matrices, given row after row.
    fn load_matrix(&mut self, id: MatrixId, values: &[bf16]) -> Result<()>;

    /// Copies in one of the matrices that have an encoding. It must stay packed.
    fn load_packed(&mut self, id: MatrixId, matrix: Packed<'_>) -> Result<()>;

    /// Copies in one of the program's vectors.
    fn load_vector(&mut self, id: VectorId, values: &[f32]) -> Result<()>;

    /// The sizes that suit this device now that the weights are loaded, with a pool of `kv_tokens`
    /// if that is given. The smallest proposal of all ranks counts.
    fn propose_capacity(&mut self, kv_tokens: Option<usize>) -> Result<Capacity>;

    /// Allocates the pool, the slots for tokens and for adapters, and all that a step needs.
    fn reserve(&mut self, capacity: Capacity) -> Result<()>;

    /// Gives up the adapter in `slot`, and returns the way to put another there. Steps that were queued before may
    /// still read the old one. No later step names the slot until the writer has returned.
    fn adapter_writer(&mut self, _slot: AdapterSlot) -> Result<AdapterWriter> {
        Err(DeviceError("this device takes no adapters".into()))
    }

    /// A function that any thread may call to make this rank's collectives fail instead of waiting.
    fn aborter(&self) -> Box<dyn Fn() + Send + Sync>;

    /// Runs the program on `step`.
    fn run(&mut self, step: &Step) -> Result<()>;

    /// Copies within this rank's memory, after all that was queued before.
    fn transfer(&mut self, transfer: Transfer) -> Result<()>;

    /// Pins host memory for every rank's copies, if that makes them faster. Only rank 0 is asked.
    fn pin(&mut self, _memory: &HostMemory) -> Option<PinGuard> {
        None
    }

    /// Copies whole pages to or from host memory. The copies may overlap later steps, as long as every result is
    /// the one that running all calls in their order would give. A device that serves as a reference needs none.
    fn copy_pages(&mut self, _copies: RankCopies) -> Result<CopyReceipt> {
        Err(DeviceError("this device cannot copy pages to or from the host".into()))
    }

    /// Waits for the step, and replaces `logits` with those of one output. Only rank 0's are
    /// used, but every rank is asked, since each may hold a part.
    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<()>;

    /// Draws from the logits, and leaves each token in its slot on every rank. Only rank 0's receipt
    /// is waited for; the others are dropped.
    fn sample(&mut self, picks: &[Pick]) -> Result<Self::Receipt>;
}
