//! Finds the states that a step's rows read and write in the pool.

use std::ops::Range;

use baton_core::PageId;
use baton_engine::{StateWrite, Step};
use baton_model::program::{BLOCK_BYTES, State, StateLayer};

use crate::CpuError;
use crate::kernels::attention::KvCache;
use crate::lanes::{LANES, Line, prefetch_far};

pub(super) type Block = [Line; BLOCK_BYTES / size_of::<Line>()];

/// A block of zeros, which stands for every block of the state before a sequence's first token.
static ZEROS: Block = [[0.0; LANES]; _];

/// A step's states. It keeps its memory from one step to the next.
#[derive(Default)]
pub(crate) struct StateTable {
    rows: Vec<StateRow>,
    writes: Vec<StateWrite>,
    pages: Vec<PageId>,
    /// Working space for [`Self::has_conflict`]: the row that writes each page. All entries are `None` between
    /// calls.
    writers: Vec<Option<u32>>,
}

pub(super) struct StateRow {
    /// The row's tokens, as indices into the rows of a buffer.
    pub(super) tokens: Range<usize>,
    /// The state before the row's first token, as the index of its first page in [`StateTable::pages`]. `None` stands
    /// for a state of zeros.
    pub(super) read: Option<u32>,
    /// Indices into [`StateTable::writes`].
    writes: Range<usize>,
}

impl StateTable {
    /// Replaces the contents with the states of `step`. The model's state has this `layout`.
    pub(crate) fn begin(&mut self, step: &Step, layout: &State) -> Result<(), CpuError> {
        self.rows.clear();
        if layout.layers.is_empty() {
            return Ok(());
        }
        if step.states.len() != step.rows.len() {
            return Err(CpuError::Misuse("a row of a recurrent model has no state"));
        }
        self.writes.clone_from(&step.state_writes);
        self.pages.clone_from(&step.state_pages);
        for (row, state) in step.rows.iter().zip(&step.states) {
            self.rows.push(StateRow {
                tokens: row.inputs.start as usize..row.inputs.end as usize,
                read: state.read,
                writes: state.writes.start as usize..state.writes.end as usize,
            });
        }
        if self.has_conflict(layout.pages()) {
            return Err(CpuError::Misuse("a row uses a page of a state that another row writes"));
        }
        Ok(())
    }

    /// Whether a row uses a page that another row writes. Threads run all rows at the same time, so that would be a
    /// data race.
    fn has_conflict(&mut self, state_pages: usize) -> bool {
        let Self { rows, writes, pages, writers } = self;
        let pages_of = |state: u32| &pages[state as usize..][..state_pages];
        let page_count = pages.iter().map(|page| page.index() + 1).max().unwrap_or(0);
        writers.resize(writers.len().max(page_count), None);

        let mut has_conflict = false;
        for (index, row) in (0..).zip(rows.iter()) {
            for page in writes[row.writes.clone()].iter().flat_map(|write| pages_of(write.state)) {
                has_conflict |= writers[page.index()].replace(index).is_some_and(|writer| writer != index);
            }
        }
        for (index, row) in (0..).zip(rows.iter()) {
            for page in row.read.into_iter().flat_map(pages_of) {
                has_conflict |= writers[page.index()].is_some_and(|writer| writer != index);
            }
        }
        for page in pages.iter() {
            writers[page.index()] = None;
        }
        has_conflict
    }
}

/// One layer's part of a step's states.
#[derive(Clone, Copy)]
pub(crate) struct States<'a> {
    pub(crate) table: &'a StateTable,
    pub(crate) cache: &'a KvCache,
    pub(crate) layout: &'a State,
    pub(crate) layer: &'a StateLayer,
}

/// Names a block within one layer's part of a state. [`State`] explains blocks and shares.
#[derive(Clone, Copy)]
pub(super) struct BlockIndex {
    pub(super) share: usize,
    /// Counted from the layer's first block in the share.
    pub(super) block: usize,
}

impl<'a> States<'a> {
    #[inline(always)]
    pub(super) fn rows(&self) -> &'a [StateRow] {
        &self.table.rows
    }

    #[inline(always)]
    pub(super) fn writes(&self, row: &StateRow) -> &'a [StateWrite] {
        &self.table.writes[row.writes.clone()]
    }

    /// The address of a block of `state`. For `None` it is a shared block of zeros, which must not be written.
    #[inline(always)]
    pub(super) fn locate(&self, state: Option<u32>, BlockIndex { share, block }: BlockIndex) -> *mut Block {
        let Some(state) = state else { return (&raw const ZEROS).cast_mut() };
        assert!(share < self.layout.shares && block < self.layer.blocks.len());
        let place = self.layout.place(share, self.layer.blocks.start + block);
        self.cache.part(self.table.pages[state as usize + place.page], place.offset)
    }
}

/// Prefetches all lines of a block.
#[inline(always)]
pub(super) fn prefetch_block(block: *const Block) {
    for line in 0..ZEROS.len() {
        prefetch_far(block.cast::<Line>().wrapping_add(line));
    }
}
