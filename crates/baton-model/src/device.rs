//! The operations that the forward pass is written over.

use std::time::Duration;

use baton_core::{Capacity, Drawn};
use baton_engine::{DeviceError, Pick, Step, Transfer};
use half::bf16;

type Result<T> = std::result::Result<T, DeviceError>;

/// One rank's shard of a weight: `outputs` rows of `inputs` values, as transformers stores them.
#[derive(Clone, Copy, Debug)]
pub struct HostMatrix<'a> {
    /// The number of rows.
    pub outputs: usize,
    /// The length of a row.
    pub inputs: usize,
    /// The rows, one after another.
    pub values: &'a [bf16],
}

/// What a matrix is for, so that a device can lay it out for that use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The rows of `Shape::vocab_slice`, for `embed`, for `project_logits`, or for both when tied.
    Vocabulary,
    /// All query rows, then all key rows, then all value rows.
    Qkv,
    /// All gate rows, then all up rows.
    GateUp,
    /// The attention's output or the MLP's down projection, with this rank's share of the inputs.
    Projection,
}

/// What turns the residual into queries, keys and values.
pub struct QkvWeights<D: Device> {
    /// The RMS norm of the residual.
    pub norm: D::Vector,
    /// Of [`Role::Qkv`].
    pub matrix: D::Matrix,
    /// One value for each row of `matrix`.
    pub bias: Option<D::Vector>,
    /// The RMS norms of each query head and each key head, before the rotation.
    pub head_norms: Option<(D::Vector, D::Vector)>,
}

/// The results of one [`Device::sample`], which the engine's thread collects while the rank goes on.
pub trait Receipt: Send + 'static {
    /// Waits for them, and replaces the contents of `drawn` and `hidden`, as in
    /// [`Readback`](baton_engine::Readback). A device that works apart from its rank's thread also
    /// returns how long it was busy since the last receipt; for another, that thread's time counts.
    fn wait(self, drawn: &mut Vec<Option<Drawn>>, hidden: &mut Vec<f32>) -> Result<Option<Duration>>;
}

/// One rank's device. It is made for one [`Shape`](crate::Shape), and lives on its rank's thread.
///
/// It owns the activations, so operations name only weights. The residual is f32; matmul inputs,
/// keys and values may be rounded to bf16. A token's bits must not depend on what else is in its
/// step, or on where its sequence was cut into rows. All ranks get the same calls in the same order.
pub trait Device: Sized {
    /// A matrix in the device's own layout.
    type Matrix;
    /// A vector in the device's own layout.
    type Vector;
    /// See [`Receipt`].
    type Receipt: Receipt;

    /// Copies a matrix in.
    fn load_matrix(&mut self, role: Role, matrix: HostMatrix<'_>) -> Result<Self::Matrix>;

    /// Copies a vector in.
    fn load_vector(&mut self, values: &[f32]) -> Result<Self::Vector>;

    /// The sizes that suit this device now that the weights are loaded, with a pool of `kv_tokens`
    /// if that is given. The smallest proposal of all ranks counts.
    fn propose_capacity(&mut self, kv_tokens: Option<usize>) -> Result<Capacity>;

    /// Allocates the pool, the slots and all that a step needs.
    fn reserve(&mut self, capacity: Capacity) -> Result<()>;

    /// A function that any thread may call to make this rank's collectives fail instead of waiting.
    fn aborter(&self) -> Box<dyn Fn() + Send + Sync>;

    /// Takes in `step` and runs `pass`, which makes the same calls for every step. So a device may
    /// record them once and replay them without calling `pass`.
    fn run(&mut self, step: &Step, pass: impl FnMut(&mut Self) -> Result<()>) -> Result<()>;

    /// Sets the residual to each input's row of `table`, from whichever rank holds it.
    fn embed(&mut self, table: &Self::Matrix) -> Result<()>;

    /// Norms the residual, projects it, adds the bias, norms the heads and rotates them. Keeps the
    /// queries, and writes the keys and values to `layer` of their pages.
    fn project_qkv(&mut self, layer: usize, weights: &QkvWeights<Self>) -> Result<()>;

    /// Attends from the queries to `layer` of the pages, under the layer's window and each row's block.
    fn attend(&mut self, layer: usize) -> Result<()>;

    /// Norms the residual, projects it, and keeps SiLU(gate) × up.
    fn project_gated(&mut self, norm: &Self::Vector, gate_up: &Self::Matrix) -> Result<()>;

    /// Projects what `attend` or `project_gated` last kept, sums that over the ranks in their order,
    /// and adds it to the residual.
    fn add_projection(&mut self, matrix: &Self::Matrix) -> Result<()>;

    /// Norms the residual, keeps the states that the step wants read back, and computes the logits of
    /// the step's outputs, gathering every rank's slice.
    fn project_logits(&mut self, norm: &Self::Vector, head: &Self::Matrix) -> Result<()>;

    /// Copies within this rank's memory, after all that was queued before.
    fn transfer(&mut self, transfer: Transfer) -> Result<()>;

    /// Waits for the step, and replaces `logits` with those of one output. Only rank 0's are
    /// used, but every rank is asked, since each may hold a part.
    fn read_logits(&mut self, output: u32, logits: &mut Vec<f32>) -> Result<()>;

    /// Draws from the logits, and leaves each token in its slot on every rank. Only rank 0's receipt
    /// is waited for; the others are dropped.
    fn sample(&mut self, picks: &[Pick]) -> Result<Self::Receipt>;
}
