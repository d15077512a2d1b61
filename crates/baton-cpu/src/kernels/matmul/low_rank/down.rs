//! The first half of an adapter's update: multiplying input rows by its `down` matrix (`lora_A`).
//!
//! Each half of a row makes a dot product of its own, and the two are then added. Otherwise a few rows of one panel
//! would have too few independent sums to keep the multipliers busy.

use baton_model::program::RANK_UNIT;

use super::{Adapters, LowRankSpace};
use crate::batch::AdaptedRow;
use crate::kernels::Threads;
use crate::kernels::matmul::{MatmulScratch, TASK_PANELS};
use crate::kernels::tile::{Strided, Tile, Tiled, for_each_tile, row_tiles};
use crate::lanes::{LANES, Lanes, Line, lines, prefetch_near};
use crate::memory::SharedSlice;

/// The prefetch distance, in cache lines.
const PREFETCH_DISTANCE: usize = 16;

/// Writes a row's inputs to the given slice, in the form that [`Lanes::store_inputs`] writes.
pub(in crate::kernels::matmul) type ReadRow<'a> = dyn Fn(AdaptedRow, &mut [f32]) + Sync + 'a;

/// Computes the narrow rows of every group in `space`. A task is one tile of a group's rows and some units of its
/// rank.
pub(super) fn multiply<L: Lanes>(
    lanes: L,
    threads: &mut Threads,
    adapters: &Adapters,
    space: &mut LowRankSpace,
    width: usize,
    read_row: &ReadRow<'_>,
) {
    let LowRankSpace { rows, groups, narrow, .. } = space;
    let tiles: usize = groups.iter().map(|group| group.row_tiles()).sum();
    // Wide tasks are quicker, but when there are few rows, narrow tasks are needed to give every thread some work.
    let task_units = if tiles >= threads.threads() { TASK_PANELS } else { 1 };
    let mut tasks = 0;
    for group in groups.iter_mut() {
        group.first_task = tasks;
        tasks += group.row_tiles() * group.units.div_ceil(task_units);
    }

    let narrow = SharedSlice::new(narrow);
    let row_words = L::words(width);
    let unit_words = L::words(RANK_UNIT);
    threads.run(tasks, 1, &|scratch, claim| {
        let MatmulScratch { sums, adapted_rows, .. } = &mut scratch.matmul;
        let group = &groups[groups.partition_point(|group| group.first_task <= claim.start) - 1];
        let adapter = &adapters[group.slot];
        let task = claim.start - group.first_task;
        let tile =
            row_tiles(group.rows.len()).nth(task % group.row_tiles()).expect("the group has this tile");
        let first_unit = task / group.row_tiles() * task_units;
        let units = first_unit..group.units.min(first_unit + task_units);

        let inputs = &mut adapted_rows[..tile.len() * row_words];
        for (&row, to) in
            rows[group.rows.clone()][tile.clone()].iter().zip(inputs.chunks_exact_mut(row_words))
        {
            read_row(row, to);
        }
        let work = Down {
            panels: &adapter.down(group.product)[units.start * width / 2..units.end * width / 2],
            pairs: width / 2,
            inputs: Strided { start: inputs.as_mut_ptr(), stride: row_words },
            sums: Strided { start: sums.as_mut_ptr(), stride: TASK_PANELS * LANES },
        };
        // SAFETY: the slices above have those panels and rows, and `sums` has room for any task.
        unsafe { for_each_tile(lanes, &work, tile.len(), 0..units.len()) };

        lanes.enter(
            #[inline(always)]
            || {
                for update in adapter.updates(group.product) {
                    for unit in update.units.start.max(units.start)..update.units.end.min(units.end) {
                        for (row, sums) in tile.clone().zip(lines(sums).chunks_exact(TASK_PANELS)) {
                            let scaled =
                                lanes.mul(lanes.load(&sums[unit - units.start]), lanes.splat(update.scale));
                            let start = (group.first_unit + unit * group.rows.len() + row) * unit_words;
                            // SAFETY: only this task writes this unit of this row.
                            lanes.store_inputs(unsafe { narrow.part(start, unit_words) }, scaled);
                        }
                    }
                }
            },
        );
    });
}

struct Down<'a> {
    /// The panels of `down`. Each has one line for each of the `pairs` of inputs.
    panels: &'a [Line],
    pairs: usize,
    inputs: Strided,
    sums: Strided,
}

impl Tiled for Down<'_> {
    #[inline(always)]
    unsafe fn tile<L: Lanes, const R: usize, const P: usize>(&self, lanes: L, first: usize) {
        let Self { pairs, inputs, .. } = *self;
        let panels = Strided { start: self.panels.as_ptr().cast_mut().cast(), stride: pairs * LANES };
        let panels = panels.skip(first, 0);
        let sums = self.sums.skip(0, first * LANES);
        let half = pairs / 2;
        let mut early = Tile::<L, R, P>::zero(lanes);
        let mut late = Tile::<L, R, P>::zero(lanes);
        let has_room_for_both = const { 2 * P <= L::TILE_PANELS[R - 1] };
        // SAFETY: guaranteed by the caller.
        unsafe {
            for pair in 0..half {
                add_pair(&mut early, panels, inputs, pair);
                if has_room_for_both {
                    add_pair(&mut late, panels, inputs, half + pair);
                }
            }
            early.store(sums);
            if !has_room_for_both {
                for pair in half..pairs {
                    add_pair(&mut late, panels, inputs, pair);
                }
            }
            late.add_to(|row, panel| sums.line(row, panel));
        }
    }
}

/// # Safety
/// `P` of the `panels` and `R` rows of `inputs` reach that `pair`.
#[inline(always)]
unsafe fn add_pair<L: Lanes, const R: usize, const P: usize>(
    tile: &mut Tile<L, R, P>,
    panels: Strided,
    inputs: Strided,
    pair: usize,
) {
    for panel in 0..P {
        prefetch_near(panels.line(panel, pair + PREFETCH_DISTANCE));
    }
    // SAFETY: guaranteed by the caller.
    unsafe { tile.add_lines::<false>(|panel| panels.line(panel, pair), inputs, pair) };
}
