//! Matmuls in which each row has its own matrix: that of an expert, or that of a head.
//!
//! Rows are sorted by matrix and copied together, so a step reads only the matrices that it needs, each once. Each
//! group of rows then goes through the ordinary matmul kernels, whose bits do not depend on a row's neighbours.

use super::low_rank::NarrowRows;
use super::packed::{RecordLayout, RecordView};
use super::product::{Operands, Product};
use super::tiling::Tiling;
use super::{AdapterContext, Epilogue, Matrix};
use crate::CpuError;
use crate::batch::AdaptedRow;
use crate::kernels::Threads;
use crate::kernels::matmul_inputs::{InputLayout, InputView};
use crate::kernels::rows::for_rows;
use crate::lanes::{LANES, Lanes, lines, operand};
use crate::memory::{Buffer, SharedSlice};

/// The inputs of a grouped matmul, sorted by matrix. Its memory is reused from one operation to the next.
pub(crate) struct GroupedInputs {
    words: Buffer,
    /// Sorted, so the rows of one matrix follow one another.
    entries: Vec<GroupedRow>,
    /// One for each matrix that has any rows.
    groups: Vec<Group>,
}

/// One row of inputs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GroupedRow {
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
    pub(crate) fn new(max_rows: usize, max_width: usize) -> Result<Self, CpuError> {
        let words = InputLayout::room(max_rows, max_width).max(RecordLayout::room(max_rows, max_width));
        Ok(Self {
            words: Buffer::new(words)?,
            entries: Vec::with_capacity(max_rows),
            groups: Vec::with_capacity(max_rows),
        })
    }

    /// Sorts `entries` by matrix, and copies in their inputs, which `row` gives. The results of no two entries may
    /// overlap.
    pub(crate) fn fill<'a, L: Lanes>(
        &mut self,
        lanes: L,
        threads: &mut Threads,
        entries: impl Iterator<Item = GroupedRow>,
        matrix: impl Fn(usize) -> &'a Matrix + Sync,
        row: impl Fn(GroupedRow) -> &'a [f32] + Sync,
    ) {
        self.sort::<L>(entries, &matrix, threads.threads());
        let words = SharedSlice::new(&mut self.words);
        let entries = &self.entries;
        let groups = &self.groups;
        for_rows(
            lanes,
            threads,
            entries.len(),
            #[inline(always)]
            |scratch, claim| {
                for index in claim {
                    let group = &groups[groups.partition_point(|group| group.first_entry <= index) - 1];
                    let values = row(entries[index]);
                    let place = index - group.first_entry;
                    if let Matrix::Packed(matrix) = matrix(group.matrix) {
                        let rounded = &mut scratch.row[..values.len()];
                        for (rounded, value) in rounded.iter_mut().zip(values) {
                            *rounded = operand::widen(operand::round(*value));
                        }
                        let layout = RecordLayout::new::<L>(matrix, group.first_word, group.tiling);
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
        entries: impl Iterator<Item = GroupedRow>,
        matrix: impl Fn(usize) -> &'a Matrix,
        threads: usize,
    ) {
        self.entries.clear();
        self.entries.extend(entries);
        self.entries.sort_unstable();
        self.groups.clear();
        let mut first_entry = 0;
        let mut first_task = 0;
        let mut first_word = 0;
        for members in self.entries.chunk_by(|a, b| a.matrix == b.matrix) {
            let number = members[0].matrix as usize;
            let tiling = matrix(number).tiling(members.len(), threads);
            self.groups.push(Group { matrix: number, first_entry, first_task, first_word, tiling });
            first_entry += members.len();
            first_task += tiling.tasks();
            first_word += match matrix(number) {
                Matrix::Bf16(matrix) => L::words(InputLayout::room(members.len(), matrix.inputs)),
                Matrix::Packed(matrix) => RecordLayout::new::<L>(matrix, 0, tiling).end(),
            };
        }
        assert!(first_word <= self.words.len());
    }

    /// Multiplies the entries that have adapters by those adapters' `down` matrices, in preparation for
    /// [`Self::multiply`]. A token has `rows_per_token` rows in the output, and `row` is as for [`Self::fill`].
    pub(crate) fn multiply_down<'a, 'b, L: Lanes>(
        &self,
        lanes: L,
        threads: &mut Threads,
        adapters: AdapterContext<'a>,
        rows_per_token: usize,
        row: impl Fn(GroupedRow) -> &'b [f32] + Sync,
    ) -> Option<NarrowRows<'a>> {
        let entries = &self.entries;
        let batch = adapters.batch;
        let adapted = entries.iter().zip(0..).filter_map(|(entry, place)| {
            let slot = batch.token_of(entry.row as usize / rows_per_token).adapter?;
            Some(AdaptedRow { matrix: entry.matrix, slot, row: place })
        });
        adapters.multiply_down(lanes, threads, adapted, row(*entries.first()?).len(), &|adapted, to| {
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
        narrow_rows: Option<NarrowRows<'_>>,
        find: impl Fn(usize) -> (&'a Matrix, Epilogue<'a>) + Sync,
    ) {
        let Self { words, entries, groups } = self;
        let Some(last) = groups.last() else { return };
        let tasks = last.first_task + last.tiling.tasks();
        threads.run(tasks, last.tiling.grain(tasks, threads.threads()), &|scratch, mut claim| {
            while !claim.is_empty() {
                let group = &groups[groups.partition_point(|group| group.first_task <= claim.start) - 1];
                let Group { first_entry, first_task, first_word, tiling, .. } = *group;
                let (matrix, epilogue) = find(group.matrix);
                let operands = match matrix {
                    Matrix::Bf16(matrix) => {
                        let layout = InputLayout::new::<L>(first_word, tiling.rows, matrix.inputs);
                        Operands::Bf16 { matrix, inputs: InputView { words, layout } }
                    }
                    Matrix::Packed(matrix) => {
                        let layout = RecordLayout::new::<L>(matrix, first_word, tiling);
                        Operands::Packed { matrix, inputs: RecordView { words, layout } }
                    }
                };
                let end = claim.end.min(first_task + tiling.tasks());
                let own = claim.start - first_task..end - first_task;
                let output_row = |row: usize| entries[first_entry + row].row as usize;
                let narrow_rows =
                    narrow_rows.and_then(|all| all.of_rows(first_entry..first_entry + tiling.rows));
                let product = Product { operands, narrow_rows, epilogue, tiling };
                // SAFETY: each task is claimed once, and no two entries have the same results.
                unsafe { product.run(lanes, own, &mut scratch.matmul, output_row) };
                claim.start = end;
            }
        });
    }
}
