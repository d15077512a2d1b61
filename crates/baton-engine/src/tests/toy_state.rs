//! The toy model's recurrent state: a running hash of the tokens that it has taken in.
//!
//! It is spread over all the pages of a state, and each says where it belongs. So a page that is stale or out of place
//! panics, and a token that was taken in twice, wrongly or never changes every later result.

use std::collections::HashMap;

use baton_core::{PageId, TokenId};

use super::toy::{Entry, State, Toy, mix};
use crate::{MAX_STATE_WRITES, Step};

pub(super) fn take_in(running: u64, token: TokenId) -> u64 {
    mix(running, token.0.into())
}

impl Toy {
    fn pages_of<'a>(&self, step: &'a Step, state: u32) -> &'a [PageId] {
        &step.state_pages[state as usize..][..self.paging().state_pages()]
    }

    /// The running hash before a row's first token.
    pub(super) fn read_state(&self, step: &Step, row: usize) -> u64 {
        let position = step.rows[row].position as usize;
        let read = step.states[row].read;
        assert_eq!(read.is_none(), position == 0, "only a first row starts from zeros");
        let pages = read.map_or(&[][..], |state| self.pages_of(step, state));
        let part = |(&page, group): (&PageId, usize)| {
            let entry = self.first_entry(page).expect("a read of a blank state");
            assert_eq!(entry.group, group, "a read of a page that is not this part of a state");
            assert_eq!(entry.position, position, "a read of a stale state");
            entry.state.hash
        };
        pages.iter().zip(self.paging().snapshot_groups()).map(part).fold(0, |all, part| all ^ part)
    }

    /// `running` has the hash after each of the row's tokens.
    pub(super) fn write_states(&mut self, step: &Step, row: usize, running: &[u64]) {
        let writes = step.writes_of(&step.states[row]);
        assert!(writes.len() <= MAX_STATE_WRITES && writes.is_sorted_by(|a, b| a.tokens < b.tokens));
        for write in writes {
            let position = (step.rows[row].position + write.tokens) as usize;
            let whole = running[write.tokens as usize - 1];
            let groups = self.paging().snapshot_groups();
            // The parts are such that only all of them together give the hash.
            let mut parts: Vec<u64> = groups.clone().skip(1).map(|group| mix(whole, group as u64)).collect();
            parts.push(parts.iter().fold(whole, |all, part| all ^ part));
            for ((&page, group), hash) in self.pages_of(step, write.state).iter().zip(groups).zip(parts) {
                self.fill_page(page, Entry { group, position, state: State { hash, ..State::default() } });
            }
        }
    }

    /// Panics unless each page of a written state is written once, and read by no other row.
    pub(super) fn check_state_pages(&self, step: &Step) {
        assert_eq!(step.states.len(), if self.paging().has_state() { step.rows.len() } else { 0 });
        let mut writers = HashMap::new();
        for (row, state) in step.states.iter().enumerate() {
            for page in step.writes_of(state).iter().flat_map(|write| self.pages_of(step, write.state)) {
                assert!(writers.insert(page, row).is_none(), "two states that share a page");
            }
        }
        assert!(step.pages.iter().all(|page| !writers.contains_key(page)), "a state on a page of KV");
        for (row, state) in step.states.iter().enumerate() {
            let mut read = state.read.iter().flat_map(|&state| self.pages_of(step, state));
            assert!(
                read.all(|page| writers.get(page).is_none_or(|&writer| writer == row)),
                "a state that another row writes"
            );
        }
    }
}
