//! Products of activations and packed weights, with what follows each fused into its edge.

pub(crate) mod code;
mod direct;
mod inputs;
mod matrix;
mod staged;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(crate) use inputs::{InputWriter, Inputs};
pub(crate) use matrix::{HostMatrix, Matrix, RowOrder};

use crate::CpuError;
use crate::elementwise::swiglu;
use crate::lanes::{LANES, Lanes, Line, TILE_ROWS, lines, prefetch_far};
use crate::memory::Buffer;
use crate::rows::Writer;
use crate::scratch::Threads;
use crate::tile::Strided;

/// The inputs that one block of a panel multiplies.
const BLOCK_INPUTS: usize = 4;
/// The inputs whose weights are staged at once.
const CHUNK_INPUTS: usize = 192;
/// The fewest panels that a thread takes: a gate panel and its up panel.
const UNIT_PANELS: usize = 2;
/// The most that it takes. Memory delivers four streams faster than one.
const TASK_PANELS: usize = 4;
/// The most rows for which staging does not pay.
const DIRECT_ROWS: usize = 4;
/// The fewest rows for which widening the staged weights pays.
const WIDE_ROWS: usize = 48;
/// The most rows of a task, so that a chunk of them stays in the second-level cache.
const TASK_ROWS: usize = 192;

/// One thread's working space.
pub(crate) struct MatmulScratch {
    sums: Buffer,
    staging: Buffer,
}

impl MatmulScratch {
    pub(crate) fn new() -> Result<Self, CpuError> {
        Ok(Self {
            sums: Buffer::new(TASK_ROWS * TASK_PANELS * LANES)?,
            staging: Buffer::new(staged::STAGING_WORDS)?,
        })
    }
}

/// Where products go. Its rows have room for the outputs rounded up to sixteen.
pub(crate) enum Sink<'a> {
    Plain(Writer<'a>),
    /// Adds one of these values to each finished sum.
    Biased(Writer<'a>, &'a [f32]),
    /// Takes SiLU(gate) × up, of a matrix in [`RowOrder::Gated`].
    Gated(Writer<'a>),
}

/// Multiplies every row of `inputs` by `matrix`.
pub(crate) fn multiply<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    matrix: &Matrix,
    inputs: &Inputs,
    sink: &Sink<'_>,
) {
    let (rows, units) = (inputs.rows(), matrix.panels / UNIT_PANELS);
    if rows == 0 || units == 0 {
        return;
    }
    assert_eq!(inputs.width(), matrix.inputs);
    // A narrow matrix has too few units for many threads, so its rows are cut finer.
    let bands_to_share = (2 * threads.threads()).div_ceil(units).min(rows / (4 * TILE_ROWS));
    let bands = rows.div_ceil(TASK_ROWS).max(bands_to_share);
    let band_rows = rows.div_ceil(bands).next_multiple_of(TILE_ROWS);
    let tasks = rows.div_ceil(band_rows) * units;
    let grain = if tasks >= 2 * threads.threads() { TASK_PANELS / UNIT_PANELS } else { 1 };
    threads.run(tasks, grain, &|scratch, mut claim| {
        while !claim.is_empty() {
            let (band, unit) = (claim.start / units, claim.start % units);
            let taken = claim.len().min(units - unit);
            claim.start += taken;
            let rows = band * band_rows..rows.min((band + 1) * band_rows);
            let panels = unit * UNIT_PANELS..(unit + taken) * UNIT_PANELS;
            compute(lanes, (matrix, panels.clone()), (inputs, rows.clone()), &mut scratch.matmul);
            let panels = panels.start..panels.end.min(matrix.outputs.div_ceil(LANES));
            let sums = lines(&scratch.matmul.sums);
            lanes.enter(
                #[inline(always)]
                move || {
                    for (row, sums) in rows.zip(sums.chunks_exact(TASK_PANELS)) {
                        // SAFETY: these rows of these panels are this task's alone.
                        unsafe { sink.put(lanes, row, panels.start * LANES, &sums[..panels.len()]) };
                    }
                },
            );
        }
    });
}

fn compute<L: Lanes>(
    lanes: L,
    (matrix, panels): (&Matrix, Range<usize>),
    (inputs, rows): (&Inputs, Range<usize>),
    scratch: &mut MatmulScratch,
) {
    assert!(
        rows.len() <= TASK_ROWS
            && rows.end <= inputs.rows()
            && panels.len() <= TASK_PANELS
            && panels.end <= matrix.panels
    );
    let next_patches = matrix.patches(panels.end.min(matrix.panels - 1)).0.as_ptr();
    for line in 0..4 {
        prefetch_far(next_patches.cast::<Line>().wrapping_add(line));
    }
    let sums = Strided { start: scratch.sums.as_mut_ptr(), stride: TASK_PANELS * LANES };
    // SAFETY: the assertions here and in `multiply`.
    unsafe {
        if inputs.rows() <= DIRECT_ROWS {
            direct::multiply(lanes, matrix, panels, inputs, sums);
        } else if const { !L::PAIRED } && rows.len() >= WIDE_ROWS {
            staged::multiply::<L, true>(lanes, (matrix, panels), (inputs, rows), sums, &mut scratch.staging);
        } else {
            staged::multiply::<L, false>(lanes, (matrix, panels), (inputs, rows), sums, &mut scratch.staging);
        }
    }
}

impl Sink<'_> {
    /// Takes the products of `row` from output `column` on.
    ///
    /// # Safety
    /// No other thread has the same ones.
    #[inline(always)]
    unsafe fn put<L: Lanes>(&self, lanes: L, row: usize, column: usize, sums: &[Line]) {
        match self {
            // SAFETY: the caller's promise.
            Self::Plain(to) => unsafe { to.write_all(lanes, row, column, sums.as_flattened()) },
            Self::Biased(to, bias) => {
                for (index, (sum, bias)) in sums.iter().zip(lines(&bias[column..])).enumerate() {
                    let biased = lanes.add(lanes.load(sum), lanes.load(bias));
                    // SAFETY: the caller's promise.
                    unsafe { to.write(lanes, row, column + index * LANES, biased) };
                }
            }
            Self::Gated(to) => {
                for (index, [gate, up]) in sums.as_chunks().0.iter().enumerate() {
                    let activated = swiglu(lanes, lanes.load(gate), lanes.load(up));
                    // SAFETY: the caller's promise.
                    unsafe { to.write(lanes, row, column / 2 + index * LANES, activated) };
                }
            }
        }
    }
}
