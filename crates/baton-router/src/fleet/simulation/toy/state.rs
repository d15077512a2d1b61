//! The toy model's recurrent state: a count of the tokens that it has taken in, and a digest of them.
//!
//! Every place on every page of a state holds both. So a state that is stale, has taken a token twice, is pieced
//! together from two, or is another sequence's, differs from the one that its sequence's KV implies.

use std::collections::HashSet;

use baton_core::{PageId, Paging, TokenId};
use baton_engine::{MAX_STATE_WRITES, Step};

use super::{Entry, Pages, digest};

/// What each place holds on one page of the state after `tokens`.
fn entry(group: usize, tokens: &[Entry]) -> Entry {
    let token = TokenId(digest(tokens.iter().map(|entry| entry.token)) as u32);
    Entry { group, position: tokens.len(), token, weights: tokens.last().map_or(0, |entry| entry.weights) }
}

/// Runs the recurrent part of one step's rows, and checks that they keep to the executor's contract.
pub(super) struct Recurrence<'a> {
    step: &'a Step,
    paging: &'a Paging,
    /// The pages that the rows so far have read, and those that they have written.
    read: HashSet<PageId>,
    written: HashSet<PageId>,
}

impl<'a> Recurrence<'a> {
    pub(super) fn new(step: &'a Step, paging: &'a Paging) -> Self {
        assert_eq!(step.states.len(), if paging.has_state() { step.rows.len() } else { 0 });
        Self { step, paging, read: HashSet::new(), written: HashSet::new() }
    }

    /// `tokens` are those of the row's sequence, up to the row's last.
    pub(super) fn run_row(&mut self, index: usize, tokens: &[Entry], pool: &mut Pages) {
        let Some(state) = self.step.states.get(index) else { return };
        let start = self.step.rows[index].position as usize;
        assert_eq!(state.read.is_none(), start == 0, "a row starts from zeros at position 0 alone");
        let read: Vec<_> = state.read.into_iter().flat_map(|state| self.pages_of(state)).collect();
        for &(group, page) in &read {
            assert!(!self.written.contains(&page), "a row reads a state that another row writes");
            let expected = entry(group, &tokens[..start]);
            assert!(pool.page(page).iter().all(|&found| found == expected), "a row reads a wrong state");
        }

        let writes = self.step.writes_of(state);
        assert!(writes.len() <= MAX_STATE_WRITES && writes.is_sorted_by_key(|write| write.tokens));
        for write in writes {
            for (group, page) in self.pages_of(write.state) {
                assert!(!self.read.contains(&page), "a row writes a state that another row reads");
                assert!(self.written.insert(page), "a step writes a state twice");
                pool.page(page).fill(entry(group, &tokens[..start + write.tokens as usize]));
            }
        }
        self.read.extend(read.into_iter().map(|(_, page)| page));
    }

    /// Each page of a state, with the group number that names it.
    fn pages_of(&self, state: u32) -> impl Iterator<Item = (usize, PageId)> + use<'a> {
        self.paging.snapshot_groups().zip(self.step.state_pages[state as usize..].iter().copied())
    }
}
