//! The second half of an adapter's update: multiplying narrow rows by its `up` matrix (`lora_B`). This runs inside
//! the tasks of the base matmul.
//!
//! Each unit of the rank makes a dot product that starts from zero, and is then added to the base sum. Starting
//! from the base sum instead would give different bits in different kernel sets: a quantized matmul's sum may be a
//! denormal, which only some sets flush to zero.

use std::ops::Range;

use baton_model::program::RANK_UNIT;

use super::weights::UNIT_LINES;
use super::{Group, GroupUpdate, LowRankSpace};
use crate::batch::AdaptedRow;
use crate::kernels::matmul::RowOrder;
use crate::kernels::matmul::prefetch_queue::PrefetchQueue;
use crate::kernels::tile::{Strided, Tile, Tiled, for_each_tile};
use crate::lanes::{LANES, Lanes, Line};

/// The narrow rows of one operation, or of one of its products.
#[derive(Clone, Copy)]
pub(crate) struct NarrowRows<'a> {
    space: &'a LowRankSpace,
    groups: &'a [Group],
    /// The updates of all the `groups`.
    updates: &'a [GroupUpdate],
    /// The place of the product's first row among the operation's.
    first_row: usize,
}

/// The rows and panels that one task of the base matmul has computed, and the layout of its sums.
pub(in crate::kernels::matmul) struct TaskSums {
    pub(in crate::kernels::matmul) rows: Range<usize>,
    pub(in crate::kernels::matmul) panels: Range<usize>,
    pub(in crate::kernels::matmul) order: RowOrder,
    /// The lines from one row's sums to the next.
    pub(in crate::kernels::matmul) stride: usize,
}

/// The part of a [`GroupUpdate`] that falls within one task.
struct Piece {
    /// The panels, counted from the update's first panel.
    panels: Range<usize>,
    /// Within a row of the task's sums, the line that belongs to the first of the `panels`.
    first_line: usize,
    /// The rows, counted from the group's first row.
    rows: Range<usize>,
}

impl<'a> NarrowRows<'a> {
    /// # Safety
    /// The adapters that `space` was sorted for stay in their slots while this lives.
    pub(super) unsafe fn new(space: &'a LowRankSpace) -> Self {
        Self { space, groups: &space.groups, updates: &space.updates, first_row: 0 }
    }

    /// Selects the part for one expert or head, which multiplies these `rows` of the operation. Returns `None` if
    /// no adapter updates them.
    pub(in crate::kernels::matmul) fn of_rows(self, rows: Range<usize>) -> Option<Self> {
        let before = |edge| {
            self.groups.partition_point(|group| (self.space.rows[group.rows.start].row as usize) < edge)
        };
        let groups = &self.groups[before(rows.start)..before(rows.end)];
        let updates = &self.space.updates[groups.first()?.updates.start..groups.last()?.updates.end];
        Some(Self { groups, updates, first_row: rows.start, ..self })
    }

    /// Queues prefetches for the `up` weights that [`Self::add_to`] will read for `task`.
    pub(in crate::kernels::matmul) fn list_ups(&self, task: &TaskSums, prefetch_queue: &mut PrefetchQueue) {
        for update in self.updates {
            let Some(Piece { panels, .. }) = self.piece(update, task) else { continue };
            let panel_lines = update.units * UNIT_LINES;
            prefetch_queue
                .push(update.up.start.wrapping_add(panels.start * panel_lines), panels.len() * panel_lines);
        }
    }

    /// Queues prefetches for a share of the next product's `down` weights. This product has `count` tasks, and the
    /// share is in proportion to `tasks`. Threads divide both jobs in order, so most lines are prefetched by the
    /// thread that will read them.
    pub(in crate::kernels::matmul) fn list_next_downs(
        &self,
        tasks: Range<usize>,
        count: usize,
        prefetch_queue: &mut PrefetchQueue,
    ) {
        // The groups' weights are laid end to end and divided evenly among the tasks. To avoid fractions, a group
        // is `count` long on that line, and a task is as long as the number of groups.
        let share = tasks.start * self.groups.len()..tasks.end * self.groups.len();
        for index in share.start / count..share.end.div_ceil(count) {
            let down = self.groups[index].next_down;
            let line = |point: usize| point.saturating_sub(index * count).min(count) * down.count / count;
            let start = line(share.start);
            let end = line(share.end);
            prefetch_queue.push(down.start.wrapping_add(start), end - start);
        }
    }

    /// Adds the updates to the finished `sums` of a task.
    pub(in crate::kernels::matmul) fn add_to<L: Lanes>(&self, lanes: L, task: &TaskSums, sums: &mut [Line]) {
        assert!(task.panels.len() <= task.stride && task.rows.len() * task.stride <= sums.len());
        let sums = Strided { start: sums.as_mut_ptr().cast(), stride: task.stride * LANES };
        let narrow = Strided { start: self.space.narrow.as_ptr().cast_mut(), stride: L::words(RANK_UNIT) };
        let line_step = if task.order == RowOrder::Gated { 2 } else { 1 };
        for update in self.updates {
            let Some(Piece { panels, first_line, rows }) = self.piece(update, task) else { continue };
            let up = Strided {
                start: update.up.start.cast_mut().cast(),
                stride: update.units * UNIT_LINES * LANES,
            };
            for first in rows.clone().step_by(Up::MAX_ROWS) {
                let work = Up {
                    update,
                    up: up.skip(panels.start, 0),
                    narrow: narrow.skip(update.first_unit + first, 0),
                    rows: &self.space.rows[update.rows.start + first..],
                    first_row: self.first_row + task.rows.start,
                    sums: sums.skip(0, first_line * LANES),
                    line_step,
                };
                // SAFETY: the piece lies inside its update, and inside the task, whose sums the assertion has checked.
                unsafe { for_each_tile(lanes, &work, Up::MAX_ROWS.min(rows.end - first), 0..panels.len()) };
            }
        }
    }

    #[inline(always)]
    fn piece(&self, update: &GroupUpdate, task: &TaskSums) -> Option<Piece> {
        let wanted = self.first_row + task.rows.start..self.first_row + task.rows.end;
        let Range { start, end } = update.panels;
        let (panels, first_line) = match task.order {
            RowOrder::Plain => {
                let first = task.panels.start.max(start);
                (first - start..task.panels.end.min(end).saturating_sub(start), first - task.panels.start)
            }
            RowOrder::Gated => (task.panels.start / 2..task.panels.end / 2, usize::from(start > 0)),
        };
        if panels.is_empty() {
            return None;
        }
        let rows = rows_within(&self.space.rows[update.rows.clone()], &wanted);
        (!rows.is_empty()).then_some(Piece { panels, first_line, rows })
    }
}

/// Which of a group's `rows` lie in the `wanted` range of the operation's rows, as indices into `rows`.
#[inline(always)]
fn rows_within(rows: &[AdaptedRow], wanted: &Range<usize>) -> Range<usize> {
    // In a decode step every task has all rows, and is so short that a binary search would slow it.
    if wanted.start <= rows[0].row as usize && (rows[rows.len() - 1].row as usize) < wanted.end {
        return 0..rows.len();
    }
    let before = |edge: usize| rows.partition_point(|row| (row.row as usize) < edge);
    before(wanted.start)..before(wanted.end)
}

/// Multiplies one tile of narrow rows by `up`, and adds the results to the task's sums.
struct Up<'a> {
    update: &'a GroupUpdate,
    up: Strided,
    /// The first unit of each of the `rows`.
    narrow: Strided,
    rows: &'a [AdaptedRow],
    /// The row of the operation that `sums` starts with.
    first_row: usize,
    sums: Strided,
    /// The lines of a row's sums from one of the piece's panels to the next.
    line_step: usize,
}

impl Tiled for Up<'_> {
    /// Four rows have enough sums to keep the multipliers busy, and each taller tile would be much more code to
    /// compile.
    const MAX_ROWS: usize = 4;

    #[inline(always)]
    unsafe fn tile<L: Lanes, const R: usize, const P: usize>(&self, lanes: L, first: usize) {
        let Self { update, first_row, line_step, .. } = *self;
        let rows = &self.rows[..R];
        let sums = self.sums.skip(0, first * line_step * LANES);
        let mut up = self.up.skip(first, 0);
        let mut narrow = self.narrow.with_stride(L::words(RANK_UNIT));
        for _ in 0..update.units {
            let mut tile = Tile::<L, R, P>::zero(lanes);
            // SAFETY: guaranteed by the caller.
            unsafe {
                for pair in 0..UNIT_LINES {
                    tile.add_lines::<false>(|panel| up.line(panel, pair), narrow, pair);
                    for panel in 0..P {
                        tile.compiler_barrier(panel);
                    }
                }
                tile.add_to(|row, panel| sums.line(rows[row].row as usize - first_row, panel * line_step));
            }
            up = up.skip(0, UNIT_LINES * LANES);
            narrow = narrow.skip(update.rows.len(), 0);
        }
    }
}
