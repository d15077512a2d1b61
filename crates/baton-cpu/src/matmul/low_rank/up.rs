//! The product of narrow rows and their adapters' `up`s, inside the tasks of the base product.
//!
//! Each unit of a rank makes a dot product of its own, which is then added to the sum. One that went on from the
//! sum would differ among kernel sets, since a quantized product's sum may be a denormal.

use std::ops::Range;

use baton_model::program::RANK_UNIT;

use super::weights::UNIT_LINES;
use super::{AdaptedRow, Group, LowRankSpace};
use crate::adapters::Adapters;
use crate::lanes::{LANES, Lanes, Line, TILE_ROWS};
use crate::matmul::RowOrder;
use crate::matmul::lookahead::Lookahead;
use crate::tile::{Strided, Tile, Tiled, cover};

/// The narrow rows of one operation, or of one of its products.
#[derive(Clone, Copy)]
pub(crate) struct Narrowed<'a> {
    adapters: &'a Adapters,
    first_product: usize,
    space: &'a LowRankSpace,
    groups: &'a [Group],
    /// The place of the product's first row among the operation's.
    first_row: usize,
}

/// Which sums one task of a product has, and how they lie.
pub(in crate::matmul) struct TaskSums {
    pub(in crate::matmul) rows: Range<usize>,
    pub(in crate::matmul) panels: Range<usize>,
    pub(in crate::matmul) order: RowOrder,
    /// The lines from one row's sums to the next.
    pub(in crate::matmul) stride: usize,
}

/// What the adapters add to one task's sums. It is listed before the task, so that its weights can be prefetched.
#[derive(Default)]
pub(in crate::matmul) struct Pieces(Vec<Piece>);

// SAFETY: its pointers are read only within the task that listed them.
unsafe impl Send for Pieces {}

/// What one update adds to some rows. A decode has dozens for each task, so all is worked out in advance.
#[derive(Clone, Copy)]
struct Piece {
    /// The first of the `panels` of `up` that the task has.
    up: *const Line,
    panels: usize,
    /// The line of a row's sums for the first of them.
    first_line: usize,
    /// Those of the group's rows that the task has.
    rows: *const [AdaptedRow],
    units: usize,
    /// The first unit of the first of those narrow rows, and the words from there to the row's next unit.
    narrow: *const f32,
    unit_stride: usize,
}

impl<'a> Narrowed<'a> {
    pub(super) fn new(adapters: &'a Adapters, first_product: usize, space: &'a LowRankSpace) -> Self {
        Self { adapters, first_product, space, groups: &space.groups, first_row: 0 }
    }

    /// The part for one expert or head, whose rows start at `first_row`. `None` if no adapter updates them.
    pub(in crate::matmul) fn of_matrix(self, matrix: usize, first_row: usize) -> Option<Self> {
        let before =
            |matrix| self.groups.partition_point(|group| group.product < self.first_product + matrix);
        let groups = &self.groups[before(matrix)..before(matrix + 1)];
        (!groups.is_empty()).then_some(Self { groups, first_row, ..self })
    }

    /// Lists the `pieces` of a task, and their weights.
    pub(in crate::matmul) fn list_pieces<L: Lanes>(
        &self,
        task: &TaskSums,
        pieces: &mut Pieces,
        lookahead: &mut Lookahead,
    ) {
        let wanted = self.first_row + task.rows.start..self.first_row + task.rows.end;
        let unit_words = L::words(RANK_UNIT);
        pieces.0.clear();
        for group in self.groups {
            let (adapter, rows) = (&self.adapters[group.slot], &self.space.rows[group.rows.clone()]);
            let within = rows_within(rows, &wanted);
            if within.is_empty() {
                continue;
            }
            for update in adapter.updates(group.product) {
                let Range { start, end } = update.panels;
                let (panels, first_line) = match task.order {
                    RowOrder::Plain => {
                        let first = task.panels.start.max(start);
                        (
                            first - start..task.panels.end.min(end).saturating_sub(start),
                            first - task.panels.start,
                        )
                    }
                    RowOrder::Gated => (task.panels.start / 2..task.panels.end / 2, usize::from(start > 0)),
                };
                if panels.is_empty() {
                    continue;
                }
                let up = adapter.up(update, panels.clone());
                let first_unit = group.first_unit + update.units.start * rows.len() + within.start;
                lookahead.push(up);
                pieces.0.push(Piece {
                    up: up.as_ptr(),
                    panels: panels.len(),
                    first_line,
                    rows: &rows[within.clone()],
                    units: update.units.len(),
                    narrow: self.space.narrow.as_ptr().wrapping_add(first_unit * unit_words),
                    unit_stride: rows.len() * unit_words,
                });
            }
        }
    }

    /// Lists the `down`s of the next product, or the share of them that falls to some `tasks` of this one's `count`.
    /// Threads share out both jobs in order, so most are asked for by the thread that will read them.
    pub(in crate::matmul) fn list_next_downs(
        &self,
        tasks: Range<usize>,
        count: usize,
        lookahead: &mut Lookahead,
    ) {
        // On this scale, each group has a length of `count`.
        let share = tasks.start * self.groups.len()..tasks.end * self.groups.len();
        for index in share.start / count..share.end.div_ceil(count) {
            let group = &self.groups[index];
            let down = self.adapters[group.slot].down(group.product + 1);
            let line = |point: usize| point.saturating_sub(index * count).min(count) * down.len() / count;
            lookahead.push(&down[line(share.start)..line(share.end)]);
        }
    }

    /// Adds the `pieces` of a task to its finished `sums`.
    ///
    /// # Safety
    /// [`Self::list_pieces`] has listed them for this task and this kernel set.
    pub(in crate::matmul) unsafe fn add_pieces<L: Lanes>(
        &self,
        lanes: L,
        task: &TaskSums,
        pieces: &Pieces,
        sums: &mut [Line],
    ) {
        assert!(task.panels.len() <= task.stride && task.rows.len() * task.stride <= sums.len());
        let sums = Strided { start: sums.as_mut_ptr().cast(), stride: task.stride * LANES };
        let (first_row, line_step) =
            (self.first_row + task.rows.start, if task.order == RowOrder::Gated { 2 } else { 1 });
        for piece in &pieces.0 {
            // SAFETY: the caller's promise, and `self` still borrows the rows.
            let rows = unsafe { &*piece.rows };
            for (tile, rows) in rows.chunks(TILE_ROWS).enumerate() {
                let narrow = piece.narrow.wrapping_add(tile * TILE_ROWS * L::words(RANK_UNIT));
                let work = Up { piece, narrow, rows, first_row, sums, line_step };
                // SAFETY: the piece lies inside the task, whose sums the assertion has checked.
                unsafe { cover(lanes, &work, rows.len(), 0..piece.panels) };
            }
        }
    }
}

/// The indices of those of a group's `rows` that are `wanted`.
#[inline(always)]
fn rows_within(rows: &[AdaptedRow], wanted: &Range<usize>) -> Range<usize> {
    let is_wanted = |row: &AdaptedRow| wanted.contains(&(row.row as usize));
    // A decode step has one band, and short tasks that a search would slow.
    if is_wanted(&rows[0]) && is_wanted(&rows[rows.len() - 1]) {
        return 0..rows.len();
    }
    let before = |edge: usize| rows.partition_point(|row| (row.row as usize) < edge);
    before(wanted.start)..before(wanted.end)
}

/// One tile of a piece's rows.
struct Up<'a> {
    piece: &'a Piece,
    narrow: *const f32,
    rows: &'a [AdaptedRow],
    /// The row of the operation that `sums` starts with.
    first_row: usize,
    sums: Strided,
    /// The lines of a row's sums from one of the piece's panels to the next.
    line_step: usize,
}

impl Tiled for Up<'_> {
    #[inline(always)]
    unsafe fn tile<L: Lanes, const R: usize, const P: usize>(&self, lanes: L, first: usize) {
        let Piece { up, units, unit_stride, first_line, .. } = *self.piece;
        let Self { first_row, sums, line_step, .. } = *self;
        let sums = sums.skip(0, (first_line + first * line_step) * LANES);
        let rows = &self.rows[..R];
        let mut weights =
            Strided { start: up.cast_mut().cast(), stride: units * UNIT_LINES * LANES }.skip(first, 0);
        let mut narrow = Strided { start: self.narrow.cast_mut(), stride: L::words(RANK_UNIT) };
        for _ in 0..units {
            let mut tile = Tile::<L, R, P>::zero(lanes);
            // SAFETY: the caller's promise.
            unsafe {
                for pair in 0..UNIT_LINES {
                    tile.add_lines::<false>(|panel| weights.line(panel, pair), narrow, pair);
                }
                tile.add_to(|row, panel| sums.line(rows[row].row as usize - first_row, panel * line_step));
            }
            (weights, narrow) = (weights.skip(0, UNIT_LINES * LANES), narrow.skip(0, unit_stride));
        }
    }
}
