//! Matrix multiplication of activations by weights.
//!
//! A *panel* is sixteen outputs, whose weights share a vector, and a *unit* is two panels. A *band* is some rows of
//! inputs. A task multiplies one band by one or two units, and passes the sums to an [`Epilogue`], which applies
//! the bias and the activation and writes the results.
//!
//! `direct` is the bf16 kernel for a few rows, `staged` the one for many, and `packed` the one for quantized
//! weights.

mod direct;
mod grouped;

mod epilogue;
mod low_rank;
mod matrix;
mod packed;
mod panels;
mod prefetch_queue;
mod product;
mod row_order;
mod staged;
#[cfg(test)]
mod tests;
mod tiling;

pub(crate) use epilogue::Epilogue;
pub(crate) use grouped::{GroupedInputs, GroupedRow};
pub(crate) use low_rank::{AdapterContext, Adapters, LowRankSpace};
pub(crate) use matrix::Matrix;
pub(crate) use packed::{PackedMatrix, QuantizedInputs};
pub(crate) use panels::{Bf16Matrix, HostMatrix};
use prefetch_queue::PrefetchQueue;
use product::{Operands, Product};
pub(crate) use row_order::RowOrder;

use crate::CpuError;
use crate::kernels::Threads;
use crate::kernels::matmul_inputs::Inputs;
use crate::kernels::rows::{Writer, copy_rows};
use crate::lanes::{LANES, Lanes, TILE_ROWS};
use crate::memory::Buffer;

/// A panel's bf16 weights are stored in *blocks*, each with the weights for this many inputs.
const BLOCK_INPUTS: usize = 4;
/// The panels in a unit, which is the least that a thread takes. A gate panel and its up panel thus stay together.
const UNIT_PANELS: usize = 2;
/// The most panels that a thread takes at once. Memory delivers four streams faster than one.
const TASK_PANELS: usize = 4;
/// From this many rows on, the `staged` kernel gains by widening its weights to f32.
const WIDE_ROWS: usize = 48;
/// The most rows of a task, so that a chunk of them stays in the second-level cache.
const TASK_ROWS: usize = 192;

/// One thread's working space.
pub(crate) struct MatmulScratch {
    sums: Buffer,
    staging: Buffer,
    /// Holds the inputs of one tile of an adapter's rows, copied together.
    adapted_rows: Buffer,
    prefetch_queue: PrefetchQueue,
}

impl MatmulScratch {
    /// Makes room for matrices with up to `max_inputs` inputs.
    pub(crate) fn new(max_inputs: usize) -> Result<Self, CpuError> {
        Ok(Self {
            sums: Buffer::new(TASK_ROWS * TASK_PANELS * LANES)?,
            staging: Buffer::new(staged::STAGING_WORDS)?,
            adapted_rows: Buffer::new(TILE_ROWS * max_inputs)?,
            prefetch_queue: PrefetchQueue::default(),
        })
    }
}

/// Multiplies every row of `inputs` by `matrix`. For a quantized matrix, the inputs are first converted into
/// `quantized`. With `adapters`, each row is one token, and also gets the updates of that token's adapter.
pub(crate) fn multiply<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    matrix: &Matrix,
    inputs: &Inputs,
    quantized: &mut QuantizedInputs,
    epilogue: Epilogue<'_>,
    adapters: Option<AdapterContext<'_>>,
) {
    if inputs.rows() == 0 || matrix.outputs() == 0 {
        return;
    }
    let tiling = matrix.tiling(inputs.rows(), threads.threads());
    let inputs = inputs.view();
    let narrow_rows = adapters.and_then(|adapters| {
        let rows = adapters.batch.adapted.iter().copied();
        adapters.multiply_down(lanes, threads, rows, inputs.width(), &|row, to| {
            inputs.copy_row::<L>(row.row as usize, to)
        })
    });
    let operands = match matrix {
        Matrix::Bf16(matrix) => Operands::Bf16 { matrix, inputs },
        Matrix::Packed(matrix) => {
            Operands::Packed { matrix, inputs: quantized.fill(lanes, threads, matrix, inputs, tiling) }
        }
    };
    let product = Product { operands, narrow_rows, epilogue, tiling };
    let tasks = tiling.tasks();
    threads.run(tasks, tiling.grain(tasks, threads.threads()), &|scratch, claim| {
        // SAFETY: each task is claimed once.
        unsafe { product.run(lanes, claim, &mut scratch.matmul, |row| row) };
    });
}

/// The products of `rows` and `matrix`, row after row. It allocates, and is for checks.
pub(crate) fn products<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    matrix: &Matrix,
    rows: &[f32],
) -> Result<Vec<f32>, CpuError> {
    let width = matrix.inputs();
    let stride = matrix.outputs().next_multiple_of(LANES);
    let count = rows.len() / width;
    let mut inputs = Inputs::new(count, width)?;
    let mut quantized = QuantizedInputs::new(count, width)?;
    let to = Writer::Inputs(inputs.rewrite(lanes, count, width));
    copy_rows(lanes, threads, count, |row| &rows[row * width..][..width], &to);
    let mut sums = vec![f32::NAN; count * stride];
    multiply(
        lanes,
        threads,
        matrix,
        &inputs,
        &mut quantized,
        Epilogue::plain(&Writer::store(&mut sums, stride)),
        None,
    );
    Ok(sums.chunks(stride).flat_map(|row| &row[..matrix.outputs()]).copied().collect())
}
