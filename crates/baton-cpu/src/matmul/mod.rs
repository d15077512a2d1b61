//! Matrix multiplication of activations by weights.
//!
//! A *panel* is sixteen outputs, whose weights share a vector, and a *unit* is two panels. A *band* is some rows of
//! inputs. A task multiplies one band by one or two units, and passes the sums to an [`Epilogue`], which applies
//! the bias and the activation and writes the results.
//!
//! `direct` is the bf16 kernel for a few rows, `staged` the one for many, and `packed` the one for quantized
//! weights.

pub(crate) mod code;
mod direct;
mod grouped;
mod inputs;
mod lookahead;
mod low_rank;
mod matrix;
mod packed;
mod panels;
mod product;
mod sink;
mod staged;
#[cfg(test)]
mod tests;

pub(crate) use grouped::{Entry, GroupedInputs};
use inputs::InputView;
pub(crate) use inputs::{InputWriter, Inputs};
use lookahead::Lookahead;
pub(crate) use low_rank::{AdaptedRow, AdapterWeights, Adapting, LowRankSpace, ProductTable};
pub(crate) use matrix::{Matrix, RowOrder};
pub(crate) use packed::{Blocks, PackedMatrix};
pub(crate) use panels::{Bf16Matrix, HostMatrix};
use product::{Operands, Product, Tiling};
pub(crate) use sink::Sink;

use crate::CpuError;
use crate::lanes::{LANES, Lanes, TILE_ROWS};
use crate::memory::Buffer;
use crate::rows::{Writer, copy_rows};
use crate::scratch::Threads;

/// The inputs that one block of a panel multiplies.
const BLOCK_INPUTS: usize = 4;
/// The number of inputs whose weights the `staged` kernel decodes at once.
const CHUNK_INPUTS: usize = 192;
/// The panels in a unit, which is the least that a thread takes. A gate panel and its up panel thus stay together.
const UNIT_PANELS: usize = 2;
/// The most panels that a thread takes at once. Memory delivers four streams faster than one.
const TASK_PANELS: usize = 4;
/// Up to this many rows, the `direct` kernel is faster than the `staged` one.
const DIRECT_ROWS: usize = 4;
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
    lookahead: Lookahead,
}

impl MatmulScratch {
    /// Makes room for matrices with up to `max_inputs` inputs.
    pub(crate) fn new(most_inputs: usize) -> Result<Self, CpuError> {
        Ok(Self {
            sums: Buffer::new(TASK_ROWS * TASK_PANELS * LANES)?,
            staging: Buffer::new(staged::STAGING_WORDS)?,
            adapted_rows: Buffer::new(TILE_ROWS * most_inputs)?,
            lookahead: Lookahead::default(),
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
    blocks: &mut Blocks,
    sink: Sink<'_>,
    adapting: Option<Adapting<'_>>,
) {
    if inputs.rows() == 0 || matrix.outputs() == 0 {
        return;
    }
    let (inputs, tiling) = (inputs.view(), Tiling::new(matrix, inputs.rows(), threads.threads()));
    let narrowed = adapting.and_then(|adapting| {
        let rows = adapting.batch.adapted.iter().copied();
        adapting.narrow(lanes, threads, rows, inputs.width(), &|row, to| {
            inputs.copy_row::<L>(row.row as usize, to)
        })
    });
    let operands = match matrix {
        Matrix::Bf16(matrix) => Operands::Bf16 { matrix, inputs },
        Matrix::Packed(matrix) => {
            Operands::Packed { matrix, inputs: blocks.fill(lanes, threads, matrix, inputs, tiling) }
        }
    };
    let (product, tasks) = (Product { operands, narrowed, sink, tiling }, tiling.tasks());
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
    let (width, stride) = (matrix.inputs(), matrix.outputs().next_multiple_of(LANES));
    let count = rows.len() / width;
    let (mut inputs, mut blocks) = (Inputs::new(count, width)?, Blocks::new(count, width)?);
    let to = Writer::Inputs(inputs.rewrite(lanes, count, width));
    copy_rows(lanes, threads, count, |row| &rows[row * width..][..width], &to);
    let mut sums = vec![f32::NAN; count * stride];
    multiply(
        lanes,
        threads,
        matrix,
        &inputs,
        &mut blocks,
        Sink::plain(&Writer::store(&mut sums, stride)),
        None,
    );
    Ok(sums.chunks(stride).flat_map(|row| &row[..matrix.outputs()]).copied().collect())
}
