//! Runs the tasks of one matrix product, each on the kernel that suits it.

use std::ops::Range;

use super::inputs::InputView;
use super::low_rank::{Narrowed, TaskSums};
use super::packed::{self, BlockView, PackedMatrix};
use super::panels::Bf16Matrix;
use super::{
    DIRECT_ROWS, MatmulScratch, Matrix, RowOrder, Sink, TASK_PANELS, TASK_ROWS, UNIT_PANELS, WIDE_ROWS,
    direct, staged,
};
use crate::lanes::{LANES, Lanes, Line, TILE_ROWS, lines, lines_mut, prefetch_far};
use crate::tile::Strided;

/// How a product is cut into tasks. A task is one band of rows times one unit of the matrix.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub(super) rows: usize,
    pub(super) band_rows: usize,
    outputs: usize,
    units: usize,
    /// The most units that one call of the kernel takes. Each row of the kernel's sums has room for that many.
    most_units: usize,
}

impl Tiling {
    pub(super) fn new(matrix: &Matrix, rows: usize, threads: usize) -> Self {
        let (most_rows, tile_rows, most_units) = match matrix {
            Matrix::Bf16(_) => (TASK_ROWS, TILE_ROWS, TASK_PANELS / UNIT_PANELS),
            Matrix::Packed(_) => (packed::BAND_ROWS, packed::TILE_ROWS, 1),
        };
        let outputs = matrix.outputs();
        let units = outputs.div_ceil(UNIT_PANELS * LANES);
        // A narrow matrix has too few units for many threads, so its rows are cut finer.
        let bands_to_share = (2 * threads).div_ceil(units).min(rows / (4 * TILE_ROWS));
        let bands = rows.div_ceil(most_rows).max(bands_to_share);
        Self { rows, band_rows: rows.div_ceil(bands).next_multiple_of(tile_rows), outputs, units, most_units }
    }

    pub(super) fn tasks(self) -> usize {
        self.rows.div_ceil(self.band_rows) * self.units
    }

    /// How many of a job's `tasks` a thread takes at once.
    pub(super) fn grain(self, tasks: usize, threads: usize) -> usize {
        if tasks >= 2 * threads { self.most_units } else { 1 }
    }
}

/// A matrix, and its inputs in the form that it takes.
#[derive(Clone, Copy)]
pub(super) enum Operands<'a> {
    Bf16 { matrix: &'a Bf16Matrix, inputs: InputView<'a> },
    Packed { matrix: &'a PackedMatrix, inputs: BlockView<'a> },
}

pub(super) struct Product<'a> {
    pub(super) operands: Operands<'a>,
    /// Set if an adapter updates any of its rows.
    pub(super) narrowed: Option<Narrowed<'a>>,
    pub(super) sink: Sink<'a>,
    pub(super) tiling: Tiling,
}

impl Product<'_> {
    /// Runs `tasks`, which are at most [`Tiling::grain`] in number. `output_row` maps a row of the inputs to its
    /// row of the output.
    ///
    /// # Safety
    /// No other thread runs the same tasks, and no other row of this job maps to the same row of the output.
    pub(super) unsafe fn run<L: Lanes>(
        &self,
        lanes: L,
        mut tasks: Range<usize>,
        scratch: &mut MatmulScratch,
        sink_row: impl Fn(usize) -> usize + Copy,
    ) {
        let Self { ref operands, ref narrowed, sink, tiling } = *self;
        let most_units = tiling.most_units;
        while !tasks.is_empty() {
            let (band, unit) = (tasks.start / tiling.units, tasks.start % tiling.units);
            let taken = tasks.len().min(tiling.units - unit).min(most_units);
            let own_tasks = tasks.start..tasks.start + taken;
            tasks.start += taken;
            let rows = band * tiling.band_rows..tiling.rows.min((band + 1) * tiling.band_rows);
            let panels = unit * UNIT_PANELS..(unit + taken) * UNIT_PANELS;
            let task = TaskSums {
                rows: rows.clone(),
                panels: panels.clone(),
                order: if sink.gate.is_some() { RowOrder::Gated } else { RowOrder::Plain },
                stride: most_units * UNIT_PANELS,
            };
            if let Some(narrowed) = narrowed {
                narrowed.list_ups(&task, &mut scratch.lookahead);
                narrowed.list_next_downs(own_tasks, tiling.tasks(), &mut scratch.lookahead);
            }
            match operands {
                Operands::Bf16 { matrix, inputs } => {
                    multiply_bf16(lanes, (matrix, panels.clone()), (inputs, rows.clone()), scratch);
                }
                Operands::Packed { matrix, inputs } => {
                    // Each row's results go to different cache lines, and an integer product is too quick to hide
                    // those misses.
                    rows.clone().for_each(|row| sink.prefetch::<L>(sink_row(row), unit));
                    let sums = &mut lines_mut(&mut scratch.sums).as_chunks_mut().0[..rows.len()];
                    packed::multiply(
                        lanes,
                        matrix,
                        unit,
                        inputs.band(rows.clone()),
                        sums,
                        &scratch.lookahead,
                    );
                }
            }
            if let Some(narrowed) = narrowed {
                narrowed.add_to(lanes, &task, lines_mut(&mut scratch.sums));
                scratch.lookahead.clear();
            }
            let panels = panels.start..panels.end.min(tiling.outputs.div_ceil(LANES));
            let sums = lines(&scratch.sums);
            lanes.enter(
                #[inline(always)]
                move || {
                    for (row, sums) in rows.zip(sums.chunks_exact(most_units * UNIT_PANELS)) {
                        // SAFETY: the caller's promise.
                        unsafe { sink.put(lanes, sink_row(row), panels.start, &sums[..panels.len()]) };
                    }
                },
            );
        }
    }
}

fn multiply_bf16<L: Lanes>(
    lanes: L,
    (matrix, panels): (&Bf16Matrix, Range<usize>),
    (inputs, rows): (&InputView<'_>, Range<usize>),
    scratch: &mut MatmulScratch,
) {
    assert!(
        rows.len() <= TASK_ROWS
            && rows.end <= inputs.rows()
            && inputs.width() == matrix.inputs
            && panels.len() <= TASK_PANELS
            && panels.end <= matrix.panels
    );
    let next_patches = matrix.patches(panels.end.min(matrix.panels - 1)).0.as_ptr();
    for line in 0..4 {
        prefetch_far(next_patches.cast::<Line>().wrapping_add(line));
    }
    let sums = Strided { start: scratch.sums.as_mut_ptr(), stride: TASK_PANELS * LANES };
    let MatmulScratch { staging, lookahead, .. } = scratch;
    // SAFETY: the assertion above has checked the rows and the panels.
    unsafe {
        if inputs.rows() <= DIRECT_ROWS {
            lookahead.take_all();
            direct::multiply(lanes, matrix, panels, inputs, sums);
        } else if const { !L::PAIRED } && rows.len() >= WIDE_ROWS {
            staged::multiply::<L, true>(lanes, (matrix, panels), (inputs, rows), sums, staging, lookahead);
        } else {
            staged::multiply::<L, false>(lanes, (matrix, panels), (inputs, rows), sums, staging, lookahead);
        }
    }
}
