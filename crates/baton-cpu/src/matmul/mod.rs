//! Products of activations and packed weights, with what follows each fused into its edge.

pub(crate) mod code;
mod direct;
mod grouped;
mod inputs;
mod matrix;
mod sink;
mod staged;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(crate) use grouped::GroupedInputs;
use inputs::InputView;
pub(crate) use inputs::{InputWriter, Inputs};
pub(crate) use matrix::{HostMatrix, Matrix, RowOrder};
pub(crate) use sink::Sink;

use crate::CpuError;
use crate::lanes::{LANES, Lanes, Line, TILE_ROWS, lines, prefetch_far};
use crate::memory::Buffer;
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

/// Multiplies every row of `inputs` by `matrix`.
pub(crate) fn multiply<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    matrix: &Matrix,
    inputs: &Inputs,
    sink: Sink<'_>,
) {
    if inputs.rows() == 0 || matrix.panels == 0 {
        return;
    }
    let inputs = inputs.view();
    let product = Product { matrix, inputs, sink, tiling: Tiling::new(matrix, inputs, threads.threads()) };
    let tasks = product.tiling.tasks();
    threads.run(tasks, Tiling::grain(tasks, threads.threads()), &|scratch, claim| {
        // SAFETY: each task is claimed once.
        unsafe { product.run(lanes, claim, &mut scratch.matmul, |row| row) };
    });
}

/// How a product is cut into tasks. Each is a band of rows by a unit of panels.
#[derive(Clone, Copy)]
struct Tiling {
    bands: usize,
    band_rows: usize,
    units: usize,
}

impl Tiling {
    fn new(matrix: &Matrix, inputs: InputView<'_>, threads: usize) -> Self {
        assert_eq!(inputs.width(), matrix.inputs);
        let (rows, units) = (inputs.rows(), matrix.panels / UNIT_PANELS);
        // A narrow matrix has too few units for many threads, so its rows are cut finer.
        let bands_to_share = (2 * threads).div_ceil(units).min(rows / (4 * TILE_ROWS));
        let bands = rows.div_ceil(TASK_ROWS).max(bands_to_share);
        let band_rows = rows.div_ceil(bands).next_multiple_of(TILE_ROWS);
        Self { bands: rows.div_ceil(band_rows), band_rows, units }
    }

    fn tasks(self) -> usize {
        self.bands * self.units
    }

    /// How many of a job's `tasks` a thread takes at once.
    fn grain(tasks: usize, threads: usize) -> usize {
        if tasks >= 2 * threads { TASK_PANELS / UNIT_PANELS } else { 1 }
    }
}

struct Product<'a> {
    matrix: &'a Matrix,
    inputs: InputView<'a>,
    sink: Sink<'a>,
    tiling: Tiling,
}

impl Product<'_> {
    /// Does `tasks`, which are at most one grain. `sink_row` says where each row of the inputs goes.
    ///
    /// # Safety
    /// No other thread does the same tasks, and no other row of this job goes to the same row of the sink.
    unsafe fn run<L: Lanes>(
        &self,
        lanes: L,
        mut tasks: Range<usize>,
        scratch: &mut MatmulScratch,
        sink_row: impl Fn(usize) -> usize + Copy,
    ) {
        let Self { matrix, ref inputs, sink, tiling: Tiling { band_rows, units, .. } } = *self;
        while !tasks.is_empty() {
            let (band, unit) = (tasks.start / units, tasks.start % units);
            let taken = tasks.len().min(units - unit);
            tasks.start += taken;
            let rows = band * band_rows..inputs.rows().min((band + 1) * band_rows);
            let panels = unit * UNIT_PANELS..(unit + taken) * UNIT_PANELS;
            compute(lanes, (matrix, panels.clone()), (inputs, rows.clone()), scratch);
            let panels = panels.start..panels.end.min(matrix.outputs.div_ceil(LANES));
            let sums = lines(&scratch.sums);
            lanes.enter(
                #[inline(always)]
                move || {
                    for (row, sums) in rows.zip(sums.chunks_exact(TASK_PANELS)) {
                        // SAFETY: the caller's promise.
                        unsafe { sink.put(lanes, sink_row(row), panels.start, &sums[..panels.len()]) };
                    }
                },
            );
        }
    }
}

fn compute<L: Lanes>(
    lanes: L,
    (matrix, panels): (&Matrix, Range<usize>),
    (inputs, rows): (&InputView<'_>, Range<usize>),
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
    // SAFETY: the assertions here and in `Tiling::new`.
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
