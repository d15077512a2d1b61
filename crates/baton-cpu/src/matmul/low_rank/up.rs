//! The product of narrow rows and their adapters' `up`s, inside the tasks of the base product.
//!
//! Each unit of a rank makes a dot product of its own, which is then added to the sum. One that went on from the
//! sum would differ among kernel sets, since a quantized product's sum may be a denormal.

use std::ops::Range;

use baton_model::program::RANK_UNIT;

use super::weights::UNIT_LINES;
use super::{AdaptedRow, Group, LowRankSpace};
use crate::adapters::Adapters;
use crate::lanes::{Lanes, Line};
use crate::matmul::RowOrder;
use crate::matmul::lookahead::Lookahead;
use crate::tile::operand;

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

/// What one update adds to a task's sums.
struct Piece<'a> {
    /// The panels of `up` that the task has.
    up: &'a [Line],
    /// The line of a row's sums for the first of them, and the lines from one to the next.
    first_line: usize,
    line_step: usize,
    /// Those of the group's rows that the task has.
    rows: &'a [AdaptedRow],
    units: usize,
    /// Where the first unit of the first of those narrow rows lies, and the units from one to the row's next.
    first_unit: usize,
    unit_step: usize,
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

    /// Lists the weights that [`Self::add_to`] will read.
    pub(in crate::matmul) fn list_ups(&self, task: &TaskSums, lookahead: &mut Lookahead) {
        self.for_pieces(task, |piece| lookahead.push(piece.up));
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

    /// Adds the updates to the finished `sums` of a task.
    pub(in crate::matmul) fn add_to<L: Lanes>(&self, lanes: L, task: &TaskSums, sums: &mut [Line]) {
        let (narrow, first_row, stride) =
            (&self.space.narrow[..], self.first_row + task.rows.start, task.stride);
        let unit_words = L::words(RANK_UNIT);
        lanes.enter(
            #[inline(always)]
            move || {
                self.for_pieces(
                    task,
                    #[inline(always)]
                    |piece| {
                        let (mut line, mut unit) = (piece.first_line, 0);
                        for weights in piece.up.as_chunks().0 {
                            let weights = load_unit(lanes, weights);
                            let start = (piece.first_unit + unit * piece.unit_step) * unit_words;
                            for (row, inputs) in
                                piece.rows.iter().zip(narrow[start..].chunks_exact(unit_words))
                            {
                                let sum = &mut sums[(row.row as usize - first_row) * stride + line];
                                let updated = lanes.add(lanes.load(sum), dot_unit(lanes, &weights, inputs));
                                lanes.store(sum, updated);
                            }
                            unit += 1;
                            if unit == piece.units {
                                (line, unit) = (line + piece.line_step, 0);
                            }
                        }
                    },
                );
            },
        );
    }

    #[inline(always)]
    fn for_pieces(&self, task: &TaskSums, mut visit: impl FnMut(Piece<'a>)) {
        let wanted = self.first_row + task.rows.start..self.first_row + task.rows.end;
        for group in self.groups {
            let (adapter, rows) = (&self.adapters[group.slot], &self.space.rows[group.rows.clone()]);
            let within = rows_within(rows, &wanted);
            if within.is_empty() {
                continue;
            }
            for update in adapter.updates(group.product) {
                let Range { start, end } = update.panels;
                let (panels, first_line, line_step) = match task.order {
                    RowOrder::Plain => {
                        let first = task.panels.start.clamp(start, end);
                        let panels = first - start..task.panels.end.clamp(start, end) - start;
                        (panels, first.saturating_sub(task.panels.start), 1)
                    }
                    RowOrder::Gated => {
                        (task.panels.start / 2..task.panels.end / 2, usize::from(start > 0), 2)
                    }
                };
                if panels.is_empty() {
                    continue;
                }
                visit(Piece {
                    up: adapter.up(update, panels),
                    first_line,
                    line_step,
                    rows: &rows[within.clone()],
                    units: update.units.len(),
                    first_unit: group.first_unit + update.units.start * rows.len() + within.start,
                    unit_step: rows.len(),
                });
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

/// For each pair of a unit's inputs, its [`Lanes::PAIR_WORDS`] operands.
type UnitWeights<L> = [[<L as Lanes>::Vector; 2]; UNIT_LINES];

#[inline(always)]
fn load_unit<L: Lanes>(lanes: L, lines: &[Line; UNIT_LINES]) -> UnitWeights<L> {
    let mut weights = [[lanes.splat(0.0); 2]; UNIT_LINES];
    for (operands, line) in weights.iter_mut().zip(lines) {
        for (word, to) in operands[..L::PAIR_WORDS].iter_mut().enumerate() {
            *to = operand(lanes, lanes.load(line), word);
        }
    }
    weights
}

#[inline(always)]
fn dot_unit<L: Lanes>(lanes: L, weights: &UnitWeights<L>, inputs: &[f32]) -> L::Vector {
    let mut sum = lanes.splat(0.0);
    for (pair, operands) in weights.iter().enumerate() {
        for word in (0..L::PAIR_WORDS).rev() {
            sum = lanes.dot(sum, operands[word], lanes.splat(inputs[pair * L::PAIR_WORDS + word]));
        }
    }
    sum
}
