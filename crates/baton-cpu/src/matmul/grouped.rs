//! Products in which each row picks its own matrix, as the choices of experts do.
//!
//! The rows of one matrix are copied together, so a step reads only the matrices that it needs, each once.
//! They then go through the kernels of any other product, whose bits do not depend on a row's neighbours.

use super::inputs::{InputLayout, InputView};
use super::{Matrix, Product, Sink, Tiling};
use crate::CpuError;
use crate::lanes::{LANES, Lanes, lines};
use crate::memory::{Buffer, Parts};
use crate::rows::for_rows;
use crate::scratch::Threads;

pub(crate) struct GroupedInputs {
    words: Buffer,
    /// Sorted, so the rows of one matrix follow one another.
    entries: Vec<Entry>,
    /// One for each matrix that has any rows.
    groups: Vec<Group>,
    /// Where each group's tasks end, counted over all groups.
    task_ends: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    matrix: u32,
    /// As the caller numbers it.
    row: u32,
}

struct Group {
    matrix: usize,
    first_entry: usize,
    layout: InputLayout,
}

impl GroupedInputs {
    pub(crate) fn new(most_rows: usize, most_width: usize) -> Result<Self, CpuError> {
        Ok(Self {
            words: Buffer::new(InputLayout::room(most_rows, most_width))?,
            entries: Vec::with_capacity(most_rows),
            groups: Vec::with_capacity(most_rows),
            task_ends: Vec::with_capacity(most_rows),
        })
    }

    /// Starts over. `matrices` has the number of each row's matrix, and `row` gives a row's `width` inputs.
    pub(crate) fn fill<'a, L: Lanes>(
        &mut self,
        lanes: L,
        threads: &mut Threads,
        matrices: impl Iterator<Item = usize>,
        width: usize,
        row: impl Fn(usize) -> &'a [f32] + Sync,
    ) {
        self.sort::<L>(matrices, width);
        let (words, entries, groups) = (Parts::new(&mut self.words), &self.entries, &self.groups);
        for_rows(
            lanes,
            threads,
            entries.len(),
            #[inline(always)]
            |_, claim| {
                for index in claim {
                    let group = &groups[groups.partition_point(|group| group.first_entry <= index) - 1];
                    for (line, values) in lines(row(entries[index].row as usize)).iter().enumerate() {
                        let start = group.layout.word::<L>(index - group.first_entry, line * LANES);
                        // SAFETY: each row is one task's, and the groups' layouts do not overlap.
                        lanes.store_inputs(unsafe { words.part(start, L::words(LANES)) }, lanes.load(values));
                    }
                }
            },
        );
    }

    fn sort<L: Lanes>(&mut self, matrices: impl Iterator<Item = usize>, width: usize) {
        self.entries.clear();
        self.entries.extend(matrices.zip(0..).map(|(matrix, row)| Entry { matrix: matrix as u32, row }));
        self.entries.sort_unstable();
        assert!(InputLayout::room(self.entries.len(), width) <= self.words.len());
        self.groups.clear();
        let mut first_entry = 0;
        for members in self.entries.chunk_by(|a, b| a.matrix == b.matrix) {
            let start = L::words(InputLayout::room(first_entry, width));
            let layout = InputLayout::new::<L>(start, members.len(), width);
            self.groups.push(Group { matrix: members[0].matrix as usize, first_entry, layout });
            first_entry += members.len();
        }
    }

    /// Multiplies each row by its matrix, all in one job. `find` gives the matrix of a number, and its sink.
    pub(crate) fn multiply<'a, L: Lanes>(
        &mut self,
        lanes: L,
        threads: &mut Threads,
        find: impl Fn(usize) -> (&'a Matrix, Sink<'a>) + Sync,
    ) {
        let Self { words, entries, groups, task_ends } = self;
        let (words, thread_count) = (&words[..], threads.threads());
        let product_of = |group: &Group| {
            let (matrix, sink) = find(group.matrix);
            let inputs = InputView { words, layout: group.layout };
            Product { matrix, inputs, sink, tiling: Tiling::new(matrix, inputs, thread_count) }
        };
        let mut tasks = 0;
        task_ends.clear();
        for group in groups.iter() {
            tasks += product_of(group).tiling.tasks();
            task_ends.push(tasks);
        }
        threads.run(tasks, Tiling::grain(tasks, thread_count), &|scratch, mut claim| {
            while !claim.is_empty() {
                let index = task_ends.partition_point(|&end| end <= claim.start);
                let (product, entries) = (product_of(&groups[index]), &entries[groups[index].first_entry..]);
                let first_task = task_ends[index] - product.tiling.tasks();
                let end = claim.end.min(task_ends[index]);
                let own = claim.start - first_task..end - first_task;
                // SAFETY: each task is claimed once, and each of the caller's rows is in one entry.
                unsafe { product.run(lanes, own, &mut scratch.matmul, |row| entries[row].row as usize) };
                claim.start = end;
            }
        });
    }
}
