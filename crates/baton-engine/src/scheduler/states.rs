//! The recurrent states that a runner's rows read and write.
//!
//! A runner owns one state, and needs no other once it has begun. Each row leaves there the state after its last sure
//! token, so no draft ever enters it. All that a row writes beside that is optional, and is left out on shortage.

use std::cmp::Reverse;

use baton_core::{PageId, Paging};

use super::snapshots::{Purpose, Snapshots, Stop};
use crate::pool::{Held, Pool};
use crate::sequence::{Sequence, Work};
use crate::state::State;
use crate::{MAX_STATE_WRITES, PageName, RowState, StateWrite, Step};

/// A state that a queued or retired row has written for a [`Stop`].
struct Written {
    stop: Stop,
    state: State,
}

/// The positions at which a row ends.
#[derive(Clone, Copy)]
pub(super) struct RowEnds {
    /// One past its last token that is not a draft.
    pub(super) sure: usize,
    /// One past its last token.
    pub(super) last: usize,
}

pub(super) struct States {
    own: State,
    /// Set while the next row must read a snapshot or a fork, as `own` is out of date.
    borrowed: Option<State>,
    /// The tokens that the state which the next row reads has taken in. It lags behind the runner's planned positions
    /// after drafts of which only some were right, and the next row then feeds those again.
    position: usize,
    /// By rising position. Each stays until its position is computed or rejected, and a fork a little longer.
    written: Vec<Written>,
    pub(super) snapshots: Snapshots,
}

impl States {
    /// For a runner that will begin from this snapshot, or from position 0. The pool must have a state's pages.
    pub(super) fn new(snapshot: Option<State>, paging: &Paging, pool: &mut Pool) -> Self {
        let own = State::allocate(paging, pool, 0).expect("admission has counted these pages");
        Self { own, borrowed: snapshot, position: 0, written: Vec::new(), snapshots: Snapshots::default() }
    }

    /// Notes where the snapshot that it was given lies, once that is whole.
    pub(super) fn begin(&mut self, position: usize) {
        self.position = position;
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    /// The references that it keeps for as long as it has no row.
    pub(super) fn held(&self) -> impl Iterator<Item = &Held> {
        self.own.held().chain(self.borrowed.iter().flat_map(State::held))
    }

    /// The references that it gives up once its queued rows have retired.
    pub(super) fn written_pages(&self) -> impl Iterator<Item = &Held> {
        self.written.iter().flat_map(|written| written.state.held())
    }

    /// Where a page of the snapshot that it loads belongs.
    pub(super) fn loading_page(&self, name: PageName, paging: &Paging) -> Option<PageId> {
        Some(self.borrowed.as_ref()?.page(name, paging))
    }

    /// Offers that page to the cache. It returns the page if the cache already has one of that name.
    pub(super) fn publish_loaded(
        &mut self,
        name: PageName,
        paging: &Paging,
        pool: &mut Pool,
    ) -> Option<Held> {
        self.borrowed.as_mut()?.publish_one(name, paging, pool)
    }

    /// Allocates a state for as many stops of the next row as it has writes and the pool has room for.
    pub(super) fn provide(
        &mut self,
        mut stops: Vec<Stop>,
        ends: RowEnds,
        paging: &Paging,
        pool: &mut Pool,
        spare_pages: usize,
    ) {
        stops.retain(|stop| stop.position <= ends.last);
        if ends.last > ends.sure && stops.last().is_none_or(|stop| stop.position < ends.last) {
            stops.push(Stop { position: ends.last, purpose: Purpose::Drafts });
        }
        // Others wait for a parting. Of the rest, a later state saves more work.
        stops.sort_by_key(|stop| (stop.purpose != Purpose::Parting, Reverse(stop.position)));
        // One write is always at the sure end.
        let mut free_writes = MAX_STATE_WRITES - 1;
        for stop in stops {
            let is_further_write = stop.position != ends.sure;
            if is_further_write && free_writes == 0 {
                continue;
            }
            let Some(state) = State::allocate(paging, pool, spare_pages) else { break };
            free_writes -= usize::from(is_further_write);
            self.written.push(Written { stop, state });
        }
        self.written.sort_by_key(|written| written.stop.position);
    }

    /// Adds the reads and writes of the next row to the step. Returns the state that only this row still needs.
    pub(super) fn add_row(&mut self, ends: RowEnds, pool: &mut Pool, step: &mut Step) -> Option<State> {
        let (start, source) = (self.position, self.borrowed.take());
        let own = self.own.add_to(step);
        let read = (start > 0).then(|| source.as_ref().map_or(own, |source| source.add_to(step)));

        let first_write = step.state_writes.len();
        for Written { stop, state } in self.written.iter().filter(|written| written.stop.position > start) {
            let write = StateWrite { tokens: (stop.position - start) as u32, state: state.add_to(step) };
            step.state_writes.push(write);
            // The next row reads this one, which saves writing the same state twice.
            if stop.position == ends.sure {
                self.borrowed = Some(state.share(pool));
            }
        }
        if self.borrowed.is_none() {
            step.state_writes.push(StateWrite { tokens: (ends.sure - start) as u32, state: own });
            step.state_writes[first_write..].sort_unstable_by_key(|write| write.tokens);
        }
        step.states.push(RowState { read, writes: first_write as u32..step.state_writes.len() as u32 });
        self.position = ends.sure;
        source
    }

    /// Gives up the states that took in a wrong draft, which lie beyond `planned`, and goes on from the latest other one.
    pub(super) fn resolve_drafts(&mut self, planned: usize, pool: &mut Pool, surplus: &mut Vec<Held>) {
        while let Some(wrong) = self.written.pop_if(|written| written.stop.position > planned) {
            surplus.extend(wrong.state);
        }
        let Some(latest) = self.written.pop_if(|written| written.stop.position > self.position) else {
            return;
        };
        self.position = latest.stop.position;
        surplus.extend(self.borrowed.take().into_iter().flatten());
        if latest.stop.purpose == Purpose::Drafts {
            surplus.extend(std::mem::replace(&mut self.own, latest.state));
        } else {
            self.borrowed = Some(latest.state.share(pool));
            self.written.push(latest);
        }
    }

    /// Offers the cache the snapshots that lie within the first `computed` positions.
    pub(super) fn publish(
        &mut self,
        computed: usize,
        sequence: &Sequence,
        paging: &Paging,
        pool: &mut Pool,
        surplus: &mut Vec<Held>,
    ) {
        let is_due = |written: &mut Written| {
            written.stop.position <= computed && written.stop.purpose != Purpose::Fork
        };
        for Written { stop, state } in self.written.extract_if(.., is_due) {
            let hash = sequence.hash_at(stop.position);
            if stop.purpose == Purpose::Rolling {
                pool.expect_provisional(hash);
            } else {
                pool.keep_snapshot(hash);
            }
            state.publish(hash, paging, pool, surplus);
            if stop.position >= sequence.prompt_tokens {
                self.snapshots.add_of_reply(hash, pool);
            }
        }
    }

    /// References to the state that it has written for the other choices of its job, if it still has that.
    pub(super) fn share_fork(&self, pool: &mut Pool) -> Option<State> {
        let fork = self.written.iter().find(|written| written.stop.purpose == Purpose::Fork)?;
        Some(fork.state.share(pool))
    }

    /// Goes on from another choice's state after `position` tokens. Returns the one that it would have read.
    pub(super) fn join_fork(&mut self, fork: State, position: usize) -> Option<State> {
        self.position = position;
        self.borrowed.replace(fork)
    }

    /// Gives up its fork, if that lies within the first `computed` positions.
    pub(super) fn take_fork(&mut self, computed: usize) -> Option<State> {
        let is_over =
            |written: &Written| written.stop.purpose == Purpose::Fork && written.stop.position <= computed;
        let place = self.written.iter().position(is_over)?;
        Some(self.written.remove(place).state)
    }

    /// Gives up all its pages. `published` counts the sequence's pages that are in the cache.
    pub(super) fn leave(
        self,
        sequence: &Sequence,
        published: usize,
        paging: &Paging,
        pool: &mut Pool,
    ) -> Vec<Held> {
        let Self { own, borrowed, position, written, mut snapshots } = self;
        let mut pages: Vec<Held> = written.into_iter().flat_map(|written| written.state).collect();
        // A generation that stops at the end of a page leaves a snapshot at no cost.
        let ends_a_page = position > 0 && position == published * paging.page_tokens();
        if ends_a_page && borrowed.is_none() && matches!(sequence.work, Work::Generate(_)) {
            let hash = sequence.hash_at(position);
            own.publish(hash, paging, pool, &mut pages);
            snapshots.add_of_reply(hash, pool);
        } else {
            pages.extend(own);
        }
        pages.extend(borrowed.into_iter().flatten());
        snapshots.leave(sequence, paging, pool);
        pages
    }
}
