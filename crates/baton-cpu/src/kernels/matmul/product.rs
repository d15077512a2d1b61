//! Runs the tasks of one matrix product, each on the kernel that suits it.

use std::ops::Range;

use super::low_rank::{NarrowRows, TaskSums};
use super::packed::{self, PackedMatrix, RecordView};
use super::panels::Bf16Matrix;
use super::staged::Bf16Task;
use super::tiling::Tiling;
use super::{
    Epilogue, MatmulScratch, RowOrder, TASK_PANELS, TASK_ROWS, UNIT_PANELS, WIDE_ROWS, direct, staged,
};
use crate::kernels::matmul_inputs::{DIRECT_ROWS, InputView};
use crate::kernels::tile::Strided;
use crate::lanes::{LANES, Lanes, Line, lines, lines_mut, prefetch_far};

/// A matrix, and its inputs in the form that it takes.
#[derive(Clone, Copy)]
pub(super) enum Operands<'a> {
    Bf16 { matrix: &'a Bf16Matrix, inputs: InputView<'a> },
    Packed { matrix: &'a PackedMatrix, inputs: RecordView<'a> },
}

pub(super) struct Product<'a> {
    pub(super) operands: Operands<'a>,
    /// Set if an adapter updates any of its rows.
    pub(super) narrow_rows: Option<NarrowRows<'a>>,
    pub(super) epilogue: Epilogue<'a>,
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
        output_row: impl Fn(usize) -> usize + Copy,
    ) {
        let Self { ref operands, ref narrow_rows, epilogue, tiling } = *self;
        let max_units = tiling.max_units;
        while !tasks.is_empty() {
            let band = tasks.start / tiling.units;
            let unit = tasks.start % tiling.units;
            let taken = tasks.len().min(tiling.units - unit).min(max_units);
            let own_tasks = tasks.start..tasks.start + taken;
            tasks.start += taken;
            let rows = band * tiling.band_rows..tiling.rows.min((band + 1) * tiling.band_rows);
            let panels = unit * UNIT_PANELS..(unit + taken) * UNIT_PANELS;
            let task = TaskSums {
                rows: rows.clone(),
                panels: panels.clone(),
                order: if epilogue.gate.is_some() { RowOrder::Gated } else { RowOrder::Plain },
                stride: max_units * UNIT_PANELS,
            };
            if let Some(narrow_rows) = narrow_rows {
                narrow_rows.list_ups(&task, &mut scratch.prefetch_queue);
                narrow_rows.list_next_downs(own_tasks, tiling.tasks(), &mut scratch.prefetch_queue);
            }
            match operands {
                Operands::Bf16 { matrix, inputs } => {
                    let task = Bf16Task { matrix, panels: panels.clone(), inputs, rows: rows.clone() };
                    multiply_bf16(lanes, task, scratch);
                }
                Operands::Packed { matrix, inputs } => {
                    // Each row's results go to different cache lines. An integer product is so quick that those
                    // misses would be a large part of its time, so the lines are fetched while it runs.
                    rows.clone().for_each(|row| epilogue.prefetch::<L>(output_row(row), unit));
                    let sums = &mut lines_mut(&mut scratch.sums).as_chunks_mut().0[..rows.len()];
                    packed::multiply(
                        lanes,
                        matrix,
                        unit,
                        inputs.band(rows.clone()),
                        sums,
                        &scratch.prefetch_queue,
                    );
                }
            }
            if let Some(narrow_rows) = narrow_rows {
                narrow_rows.add_to(lanes, &task, lines_mut(&mut scratch.sums));
                scratch.prefetch_queue.clear();
            }
            let panels = panels.start..panels.end.min(tiling.outputs.div_ceil(LANES));
            let sums = lines(&scratch.sums);
            lanes.enter(
                #[inline(always)]
                move || {
                    for (row, sums) in rows.zip(sums.chunks_exact(max_units * UNIT_PANELS)) {
                        // SAFETY: guaranteed by the caller.
                        unsafe {
                            epilogue.finish(lanes, output_row(row), panels.start, &sums[..panels.len()])
                        };
                    }
                },
            );
        }
    }
}

fn multiply_bf16<L: Lanes>(lanes: L, task: Bf16Task<'_>, scratch: &mut MatmulScratch) {
    let Bf16Task { matrix, ref panels, inputs, ref rows } = task;
    assert!(
        rows.len() <= TASK_ROWS
            && rows.end <= inputs.rows()
            && inputs.width() == matrix.inputs
            && panels.len() <= TASK_PANELS
            && panels.end <= matrix.panels
    );
    // The next task probably takes the following panels, so their patches are prefetched.
    let next_patches = matrix.patches(panels.end.min(matrix.panels - 1)).0.as_ptr();
    for line in 0..4 {
        prefetch_far(next_patches.cast::<Line>().wrapping_add(line));
    }
    let sums = Strided { start: scratch.sums.as_mut_ptr(), stride: TASK_PANELS * LANES };
    let MatmulScratch { staging, prefetch_queue, .. } = scratch;
    // SAFETY: the assertion above has checked the rows and the panels.
    unsafe {
        if inputs.rows() <= DIRECT_ROWS {
            prefetch_queue.issue_all();
            direct::multiply(lanes, matrix, task.panels, inputs, sums);
        } else if const { !L::PAIRED } && rows.len() >= WIDE_ROWS {
            staged::multiply::<L, true>(lanes, task, sums, staging, prefetch_queue);
        } else {
            staged::multiply::<L, false>(lanes, task, sums, staging, prefetch_queue);
        }
    }
}
