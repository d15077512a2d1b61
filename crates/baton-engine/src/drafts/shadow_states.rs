//! The recurrent states that a draft model keeps of one sequence.

use std::ops::Range;

use baton_core::Paging;

use crate::pool::{Held, Pool};
use crate::state::State;
use crate::{RowState, StateWrite, Step};

/// Guesses enter only one of the two states, so that the other is there to go back to.
pub(super) struct ShadowStates {
    sure: State,
    /// The tokens that `sure` has taken in.
    sure_position: usize,
    /// Out of date unless the newest row fed a guess.
    guessed: State,
}

impl ShadowStates {
    /// `None` if the pool has no room for them.
    pub(super) fn allocate(paging: &Paging, pool: &mut Pool) -> Option<Self> {
        let sure = State::allocate(paging, pool, paging.state_pages())?;
        let guessed = State::allocate(paging, pool, 0).expect("the first state left room for the second");
        Some(Self { sure, sure_position: 0, guessed })
    }

    /// The position to go on from, if rows have fed `fed` tokens of which the first `right` may stay.
    pub(super) fn resume(&mut self, fed: usize, right: usize) -> usize {
        if right == fed && fed > self.sure_position {
            std::mem::swap(&mut self.sure, &mut self.guessed);
            self.sure_position = fed;
        }
        self.sure_position
    }

    /// Adds the read and the write of a row, which feeds either tokens of the sequence or a guess.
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

    pub(super) fn into_pages(self) -> impl Iterator<Item = Held> {
        self.sure.into_iter().chain(self.guessed)
    }
}
