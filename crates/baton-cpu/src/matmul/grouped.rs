//! Matmuls in which each row has its own matrix: that of an expert, or that of a head.
//!
//! Rows are sorted by matrix and copied together, so a step reads only the matrices that it needs, each once. Each
//! group of rows then goes through the ordinary matmul kernels, whose bits do not depend on a row's neighbours.

use super::inputs::{InputLayout, InputView};
use super::low_rank::Narrowed;
use super::packed::{BlockLayout, BlockView};
use super::product::{Operands, Product, Tiling};
use super::{AdaptedRow, Adapting, Matrix, Sink};
use crate::CpuError;
use crate::lanes::{LANES, Lanes, lines, operand};
use crate::memory::{Buffer, Parts};
use crate::rows::for_rows;
use crate::scratch::Threads;

/// The inputs of a grouped matmul, sorted by matrix. Its memory is reused from one operation to the next.
pub(crate) struct GroupedInputs {
    words: Buffer,
    /// Sorted, so the rows of one matrix follow one another.
    entries: Vec<Entry>,
    /// One for each matrix that has any rows.
    groups: Vec<Group>,
}

/// One row of inputs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Entry {
    /// The number of the matrix that multiplies it.
    pub(crate) matrix: u32,
    /// The row of the output that takes its results.
    pub(crate) row: u32,
}

/// The rows that one matrix multiplies.
struct Group {
    matrix: usize,
    first_entry: usize,
    /// The number of its first task, counted over all groups.
    first_task: usize,
    first_word: usize,
    tiling: Tiling,
}

impl GroupedInputs {
    pub(crate) fn new(most_rows: usize, most_width: usize) -> Result<Self, CpuError> {
        let words = InputLayout::room(most_rows, most_width).max(BlockLayout::room(most_rows, most_width));
        Ok(Self {
            words: Buffer::new(words)?,
            entries: Vec::with_capacity(most_rows),
            groups: Vec::with_capacity(most_rows),
        })
    }

    /// Sorts `entries` by matrix, and copies in their inputs, which `row` gives. The results of no two entries may
    /// overlap.
    pub(crate) fn fill<'a, L: Lanes>(
        &mut self,
        lanes: L,
        threads: &mut Threads,
        entries: impl Iterator<Item = Entry>,
        matrix: impl Fn(usize) -> &'a Matrix + Sync,
        row: impl Fn(Entry) -> &'a [f32] + Sync,
    ) {
        self.sort::<L>(entries, &matrix, threads.threads());
        let (words, entries, groups) = (Parts::new(&mut self.words), &self.entries, &self.groups);
        for_rows(
            lanes,
            threads,
            entries.len(),
            #[inline(always)]
            |scratch, claim| {
                for index in claim {
                    let group = &groups[groups.partition_point(|group| group.first_entry <= index) - 1];
                    let (values, place) = (row(entries[index]), index - group.first_entry);
                    if let Matrix::Packed(matrix) = matrix(group.matrix) {
                        let rounded = &mut scratch.row[..values.len()];
                        for (rounded, value) in rounded.iter_mut().zip(values) {
                            *rounded = operand::widen(operand::round(*value));
                        }
                        let layout = BlockLayout::new::<L>(matrix, group.first_word, group.tiling);
                        // SAFETY: only this task writes this row, and the groups' layouts do not overlap.
                        unsafe { layout.write_row(lanes, matrix, place, rounded, &words) };
                        continue;
                    }
                    let layout = InputLayout::new::<L>(group.first_word, group.tiling.rows, values.len());
                    for (line, values) in lines(values).iter().enumerate() {
                        let start = layout.word::<L>(place, line * LANES);
                        // SAFETY: as above.
                        lanes.store_inputs(unsafe { words.part(start, L::words(LANES)) }, lanes.load(values));
                    }
                }
            },
        );
    }

    fn sort<'a, L: Lanes>(
        &mut self,
        entries: impl Iterator<Item = Entry>,
        matrix: impl Fn(usize) -> &'a Matrix,
        threads: usize,
    ) {
        self.entries.clear();
        self.entries.extend(entries);
        self.entries.sort_unstable();
        self.groups.clear();
        let (mut first_entry, mut first_task, mut first_word) = (0, 0, 0);
        for members in self.entries.chunk_by(|a, b| a.matrix == b.matrix) {
            let number = members[0].matrix as usize;
            let tiling = Tiling::new(matrix(number), members.len(), threads);
            self.groups.push(Group { matrix: number, first_entry, first_task, first_word, tiling });
            first_entry += members.len();
            first_task += tiling.tasks();
            first_word += match matrix(number) {
                Matrix::Bf16(matrix) => L::words(InputLayout::room(members.len(), matrix.inputs)),
                Matrix::Packed(matrix) => BlockLayout::new::<L>(matrix, 0, tiling).end(),
            };
        }
        assert!(first_word <= self.words.len());
    }

    /// Multiplies the entries that have adapters by those adapters' `down` matrices, in preparation for
    /// [`Self::multiply`]. A token has `rows_per_token` rows in the output, and `row` is as for [`Self::fill`].
    pub(crate) fn narrow<'a, 'b, L: Lanes>(
        &self,
        lanes: L,
        threads: &mut Threads,
        adapting: Adapting<'a>,
        rows_per_token: usize,
        row: impl Fn(Entry) -> &'b [f32] + Sync,
    ) -> Option<Narrowed<'a>> {
        let (entries, batch) = (&self.entries, adapting.batch);
        let adapted = entries.iter().zip(0..).filter_map(|(entry, place)| {
            let slot = batch.token_of(entry.row as usize / rows_per_token).adapter?;
            Some(AdaptedRow { matrix: entry.matrix, slot, row: place })
        });
        adapting.narrow(lanes, threads, adapted, row(*entries.first()?).len(), &|adapted, to| {
            let values = lines(row(entries[adapted.row as usize]));
            lanes.enter(
                #[inline(always)]
                || {
                    for (values, to) in values.iter().zip(to.chunks_exact_mut(L::words(LANES))) {
                        lanes.store_inputs(to, lanes.load(values));
                    }
                },
            );
        })
    }

    /// Multiplies each row by its matrix, in one job for the threads. Given a matrix's number, `find` returns the
    /// matrix and its epilogue.
    pub(crate) fn multiply<'a, L: Lanes>(
        &self,
        lanes: L,
        threads: &mut Threads,
        narrowed: Option<Narrowed<'_>>,
        find: impl Fn(usize) -> (&'a Matrix, Sink<'a>) + Sync,
    ) {
        let Self { words, entries, groups } = self;
        let Some(last) = groups.last() else { return };
        let tasks = last.first_task + last.tiling.tasks();
        threads.run(tasks, last.tiling.grain(tasks, threads.threads()), &|scratch, mut claim| {
            while !claim.is_empty() {
                let group = &groups[groups.partition_point(|group| group.first_task <= claim.start) - 1];
                let Group { first_entry, first_task, first_word, tiling, .. } = *group;
                let (matrix, sink) = find(group.matrix);
                let operands = match matrix {
                    Matrix::Bf16(matrix) => {
                        let layout = InputLayout::new::<L>(first_word, tiling.rows, matrix.inputs);
                        Operands::Bf16 { matrix, inputs: InputView { words, layout } }
                    }
                    Matrix::Packed(matrix) => {
                        let layout = BlockLayout::new::<L>(matrix, first_word, tiling);
                        Operands::Packed { matrix, inputs: BlockView { words, layout } }
                    }
                };
                let end = claim.end.min(first_task + tiling.tasks());
                let own = claim.start - first_task..end - first_task;
                let sink_row = |row: usize| entries[first_entry + row].row as usize;
                let narrowed = narrowed.and_then(|all| all.of_rows(first_entry..first_entry + tiling.rows));
                let product = Product { operands, narrowed, sink, tiling };
                // SAFETY: each task is claimed once, and no two entries have the same results.
                unsafe { product.run(lanes, own, &mut scratch.matmul, sink_row) };
                claim.start = end;
            }
        });
    }
}
