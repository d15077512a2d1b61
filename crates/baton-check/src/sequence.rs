//! A sequence's tokens and pages, from which checks make the rows of their steps.

use std::cell::RefCell;
use std::ops::Range;

use baton_core::{AdapterSlot, CacheKind, PageId, TokenId};
use baton_engine::{CacheGroup, Input, Row, RowState, StateWrite, Step};
use baton_model::{PAGE_TOKENS, Program};

use crate::images::Images;

/// What a sequence of a model needs pages for.
#[derive(Clone, Copy)]
pub(crate) struct CacheShape {
    /// The number of cache groups that have page tables.
    pub(crate) groups: usize,
    /// The pages of one recurrent state, or 0.
    pub(crate) state_pages: usize,
}

impl CacheShape {
    pub(crate) fn of(program: &Program) -> Self {
        Self { groups: program.cache.groups.len(), state_pages: program.cache.state.pages() }
    }

    pub(crate) fn of_groups(groups: &[CacheGroup]) -> Self {
        match groups.last().map(|group| group.kind) {
            Some(CacheKind::State { pages }) => Self { groups: groups.len() - 1, state_pages: pages },
            _ => Self { groups: groups.len(), state_pages: 0 },
        }
    }

    /// How many tokens to add to a pool so that it has room for this many more states.
    pub(crate) fn tokens_for_states(self, states: usize) -> usize {
        (states * self.state_pages).div_ceil(self.groups) * PAGE_TOKENS
    }
}

/// Tokens, and the pages that hold their keys and values and their recurrent states.
#[derive(Clone)]
pub(crate) struct Sequence {
    pub(crate) tokens: Vec<TokenId>,
    /// A page table for each cache group.
    pub(crate) tables: Vec<Vec<PageId>>,
    /// The pages of each recurrent state. With two states, a row writes the one that it does not read, so the row can
    /// run again.
    pub(crate) states: Vec<Vec<PageId>>,
    pub(crate) block: u32,
    pub(crate) adapter: Option<AdapterSlot>,
    pub(crate) images: Images,
    is_recurrent: bool,
    /// How many tokens each state will have taken in, once the rows that have been added so far have run.
    state_positions: RefCell<Vec<usize>>,
}

/// A state that a row is to write.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot<'a> {
    /// How many of the row's tokens come before it.
    pub(crate) tokens: usize,
    pub(crate) pages: &'a [PageId],
}

impl Sequence {
    /// Takes as many of the `free` pages as the tokens need, and as `states` states do if the model is recurrent.
    pub(crate) fn new(
        tokens: Vec<TokenId>,
        shape: CacheShape,
        states: usize,
        free: &mut impl Iterator<Item = PageId>,
    ) -> Self {
        let pages = tokens.len().div_ceil(PAGE_TOKENS);
        let tables = (0..shape.groups).map(|_| free.take(pages).collect()).collect();
        let is_recurrent = shape.state_pages > 0;
        let count = if is_recurrent { states } else { 0 };
        let states = (0..count).map(|_| free.take(shape.state_pages).collect()).collect();
        let state_positions = RefCell::new(vec![0; count]);
        Self {
            tokens,
            tables,
            states,
            block: 1,
            adapter: None,
            images: Images::default(),
            is_recurrent,
            state_positions,
        }
    }

    pub(crate) fn in_blocks(self, block: u32) -> Self {
        Self { block, ..self }
    }

    pub(crate) fn with_adapter(self, adapter: Option<AdapterSlot>) -> Self {
        Self { adapter, ..self }
    }

    pub(crate) fn with_images(self, images: Images) -> Self {
        Self { images, ..self }
    }

    pub(crate) fn pages(&self) -> impl Iterator<Item = PageId> {
        self.tables.iter().chain(&self.states).flatten().copied()
    }

    /// Whether a row can start at `position`, once the tokens before it have been computed.
    pub(crate) fn can_start_at(&self, position: usize) -> bool {
        !self.is_recurrent || position == 0 || self.state_at(position).is_some()
    }

    /// The index of the state that has taken in `position` tokens.
    pub(crate) fn state_at(&self, position: usize) -> Option<usize> {
        self.state_positions.borrow().iter().position(|&taken| taken == position).filter(|_| position > 0)
    }

    /// Records that the first state has taken in `position` tokens, although no row of this value wrote it.
    pub(crate) fn assume_state_at(&self, position: usize) {
        if let Some(taken) = self.state_positions.borrow_mut().first_mut() {
            *taken = position;
        }
    }

    /// Adds a row of the tokens at `positions`, and returns its part of the step's inputs.
    pub(crate) fn add_row(&self, step: &mut Step, positions: Range<usize>) -> Range<u32> {
        assert!(self.can_start_at(positions.start), "a check lacks the state at {}", positions.start);
        let read = self.state_at(positions.start);
        let next = read.map_or(0, |read| (read + 1) % self.states.len());
        let write = self.states.get(next).map(|pages| Snapshot { tokens: positions.len(), pages });
        if write.is_some() {
            self.state_positions.borrow_mut()[next] = positions.end;
        }
        self.add_row_with(step, positions, read.map(|read| &self.states[read][..]), write.as_slice())
    }

    /// [`Self::add_row`], with the state to read and the states to write. They are ignored unless the model is
    /// recurrent.
    pub(crate) fn add_row_with(
        &self,
        step: &mut Step,
        positions: Range<usize>,
        read: Option<&[PageId]>,
        writes: &[Snapshot<'_>],
    ) -> Range<u32> {
        let first_input = step.inputs.len() as u32;
        let first_page = step.pages.len() as u32;
        step.inputs.extend(self.tokens[positions.clone()].iter().copied().map(Input::Token));
        let table_length = positions.end.div_ceil(PAGE_TOKENS);
        for table in &self.tables {
            step.pages.extend(&table[..table_length]);
        }
        let inputs = first_input..step.inputs.len() as u32;
        let pages = first_page..first_page + table_length as u32;
        step.rows.push(Row {
            position: positions.start as u32,
            inputs: inputs.clone(),
            pages,
            block: self.block,
        });
        step.set_adapter(self.adapter);
        self.images.add_to_newest_row(step);
        if self.is_recurrent {
            let read = read.map(|pages| list_state(step, pages));
            let first_write = step.state_writes.len() as u32;
            for write in writes {
                let state = list_state(step, write.pages);
                step.state_writes.push(StateWrite { tokens: write.tokens as u32, state });
            }
            step.states.push(RowState { read, writes: first_write..step.state_writes.len() as u32 });
        }
        inputs
    }
}

/// Adds a state's pages to the step, and returns where they start.
fn list_state(step: &mut Step, pages: &[PageId]) -> u32 {
    let start = step.state_pages.len() as u32;
    step.state_pages.extend(pages);
    start
}
