//! The recurrent states that a draft model keeps of one sequence.

use std::ops::Range;

use baton_core::Paging;

use crate::page_pool::{PagePool, PageRef};
use crate::state::RecurrentState;
use crate::{RowState, StateWrite, Step};

/// Two states, of which only one ever takes in guesses. After a wrong guess, the draft model goes back to the other.
pub(super) struct DraftStates {
    /// The state after tokens that the sequence really has.
    sure: RecurrentState,
    /// The tokens that `sure` has taken in.
    sure_position: usize,
    /// The state after the guesses. It is stale unless the newest row fed a guess.
    guessed: RecurrentState,
}

impl DraftStates {
    /// `None` if the pool has no room for them.
    pub(super) fn allocate(paging: &Paging, pool: &mut PagePool) -> Option<Self> {
        let sure = RecurrentState::allocate(paging, pool, paging.state_pages())?;
        let guessed =
            RecurrentState::allocate(paging, pool, 0).expect("the first state left room for the second");
        Some(Self { sure, sure_position: 0, guessed })
    }

    /// Returns the position to continue from, given that rows have fed `fed` tokens and the first `right` of them
    /// were right.
    pub(super) fn resume(&mut self, fed: usize, right: usize) -> usize {
        if right == fed && fed > self.sure_position {
            std::mem::swap(&mut self.sure, &mut self.guessed);
            self.sure_position = fed;
        }
        self.sure_position
    }

    /// Adds a row's state read and state write to the step. The row feeds either real tokens or a guess.
    pub(super) fn add_row(&mut self, positions: Range<usize>, is_guess: bool, step: &mut Step) {
        let source = if positions.start == self.sure_position { &self.sure } else { &self.guessed };
        let read = (positions.start > 0).then(|| source.add_to(step));
        let target = if is_guess { &self.guessed } else { &self.sure };
        let write = StateWrite { tokens: positions.len() as u32, state: target.add_to(step) };
        let first_write = step.state_writes.len() as u32;
        step.state_writes.push(write);
        step.states.push(RowState { read, writes: first_write..first_write + 1 });
        if !is_guess {
            self.sure_position = positions.end;
        }
    }

    pub(super) fn into_pages(self) -> impl Iterator<Item = PageRef> {
        self.sure.into_iter().chain(self.guessed)
    }
}
