//! The recurrent states that a runner's rows read and write.
//!
//! A runner owns one state, and needs no other once it has begun. Each row overwrites that with the state after its
//! last token that is not a draft, so a wrong draft never enters it. Every other state that a row saves is optional,
//! and is left out if the pool has no room.

use std::cmp::Reverse;

use baton_core::{PageId, Paging};

use super::snapshots::{SavePoint, SaveReason, SnapshotPolicy};
use crate::page_pool::{PagePool, PageRef};
use crate::sequence::{Sequence, Work};
use crate::state::RecurrentState;
use crate::{MAX_STATE_WRITES, PageName, RowState, StateWrite, Step};

/// A copy of the state that a queued or finished row has saved at a [`SavePoint`].
struct SavedState {
    point: SavePoint,
    state: RecurrentState,
}

/// The positions at which a row ends.
#[derive(Clone, Copy)]
pub(super) struct RowEnds {
    /// One past its last token that is not a draft.
    pub(super) sure: usize,
    /// One past its last token.
    pub(super) last: usize,
}

pub(super) struct RunnerStates {
    own: RecurrentState,
    /// A snapshot or a fork that the next row must read, because `own` is out of date.
    borrowed: Option<RecurrentState>,
    /// The number of tokens that the state which the next row reads has taken in. After drafts of which only some
    /// were right, it is less than the runner's `planned`, and the next row feeds the right ones again.
    position: usize,
    /// The saved states, by rising position. Each stays until its position is computed or rejected, and a fork a
    /// little longer.
    saved: Vec<SavedState>,
    pub(super) snapshots: SnapshotPolicy,
}

impl RunnerStates {
    /// Makes the states of a runner that starts from `snapshot`, or from position 0. The pool must have room for one
    /// state.
    pub(super) fn new(snapshot: Option<RecurrentState>, paging: &Paging, pool: &mut PagePool) -> Self {
        let own = RecurrentState::allocate(paging, pool, 0).expect("admission has counted these pages");
        Self { own, borrowed: snapshot, position: 0, saved: Vec::new(), snapshots: SnapshotPolicy::default() }
    }

    /// Sets the position of the snapshot that the runner starts from, once all its pages have arrived.
    pub(super) fn begin(&mut self, position: usize) {
        self.position = position;
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    /// The page references that the runner keeps between its rows.
    pub(super) fn held(&self) -> impl Iterator<Item = &PageRef> {
        self.own.held().chain(self.borrowed.iter().flat_map(RecurrentState::held))
    }

    /// The page references that are released once the runner's queued rows have finished.
    pub(super) fn saved_pages(&self) -> impl Iterator<Item = &PageRef> {
        self.saved.iter().flat_map(|saved| saved.state.held())
    }

    /// The page into which the snapshot page `name` is to be loaded.
    pub(super) fn loading_page(&self, name: PageName, paging: &Paging) -> Option<PageId> {
        Some(self.borrowed.as_ref()?.page(name, paging))
    }

    /// Publishes a loaded page of the snapshot. See [`PagePool::publish`] for the result.
    pub(super) fn publish_loaded(
        &mut self,
        name: PageName,
        paging: &Paging,
        pool: &mut PagePool,
    ) -> Option<PageRef> {
        self.borrowed.as_mut()?.publish_one(name, paging, pool)
    }

    /// Allocates a state for each save point of the next row, as far as the row's writes and the pool allow.
    pub(super) fn provide(
        &mut self,
        mut save_points: Vec<SavePoint>,
        ends: RowEnds,
        paging: &Paging,
        pool: &mut PagePool,
        spare_pages: usize,
    ) {
        save_points.retain(|point| point.position <= ends.last);
        if ends.last > ends.sure && save_points.last().is_none_or(|point| point.position < ends.last) {
            save_points.push(SavePoint { position: ends.last, reason: SaveReason::Drafts });
        }
        // Divergences come first, since other sequences wait for them. Among the rest, a later state saves more work.
        save_points.sort_by_key(|point| (point.reason != SaveReason::Divergence, Reverse(point.position)));
        // One write is always used for the state at `ends.sure`.
        let mut free_writes = MAX_STATE_WRITES - 1;
        for point in save_points {
            let is_further_write = point.position != ends.sure;
            if is_further_write && free_writes == 0 {
                continue;
            }
            let Some(state) = RecurrentState::allocate(paging, pool, spare_pages) else { break };
            free_writes -= usize::from(is_further_write);
            self.saved.push(SavedState { point, state });
        }
        self.saved.sort_by_key(|saved| saved.point.position);
    }

    /// Adds the next row's state reads and writes to the step. Returns the borrowed state that the row reads, which
    /// must be released once the step finishes.
    pub(super) fn add_row(
        &mut self,
        ends: RowEnds,
        pool: &mut PagePool,
        step: &mut Step,
    ) -> Option<RecurrentState> {
        let start = self.position;
        let source = self.borrowed.take();
        let own = self.own.add_to(step);
        let read = (start > 0).then(|| source.as_ref().map_or(own, |source| source.add_to(step)));

        let first_write = step.state_writes.len();
        for SavedState { point, state } in self.saved.iter().filter(|saved| saved.point.position > start) {
            let write = StateWrite { tokens: (point.position - start) as u32, state: state.add_to(step) };
            step.state_writes.push(write);
            // The next row reads this copy, so `own` need not be written too.
            if point.position == ends.sure {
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

    /// Releases the saved states beyond `planned`, which took in a wrong draft, and continues from the latest
    /// remaining one.
    pub(super) fn resolve_drafts(&mut self, planned: usize, pool: &mut PagePool, surplus: &mut Vec<PageRef>) {
        while let Some(wrong) = self.saved.pop_if(|saved| saved.point.position > planned) {
            surplus.extend(wrong.state);
        }
        let Some(latest) = self.saved.pop_if(|saved| saved.point.position > self.position) else {
            return;
        };
        self.position = latest.point.position;
        surplus.extend(self.borrowed.take().into_iter().flatten());
        if latest.point.reason == SaveReason::Drafts {
            surplus.extend(std::mem::replace(&mut self.own, latest.state));
        } else {
            self.borrowed = Some(latest.state.share(pool));
            self.saved.push(latest);
        }
    }

    /// Publishes the snapshots that lie within the first `computed` positions.
    pub(super) fn publish(
        &mut self,
        computed: usize,
        sequence: &Sequence,
        paging: &Paging,
        pool: &mut PagePool,
        surplus: &mut Vec<PageRef>,
    ) {
        let is_due = |saved: &mut SavedState| {
            saved.point.position <= computed && saved.point.reason != SaveReason::Fork
        };
        for SavedState { point, state } in self.saved.extract_if(.., is_due) {
            let hash = sequence.hash_at(point.position);
            if point.reason == SaveReason::Rolling {
                pool.expect_provisional(hash);
            } else {
                pool.keep_snapshot(hash);
            }
            state.publish(hash, paging, pool, surplus);
            if point.position >= sequence.prompt_tokens {
                self.snapshots.add_of_reply(hash, pool);
            }
        }
    }

    /// Takes references to the state that the runner has saved for the other choices of its job, if it still has
    /// that.
    pub(super) fn share_fork(&self, pool: &mut PagePool) -> Option<RecurrentState> {
        let fork = self.saved.iter().find(|saved| saved.point.reason == SaveReason::Fork)?;
        Some(fork.state.share(pool))
    }

    /// Continues from `fork`, another choice's state after `position` tokens. Returns the state that the runner would
    /// have read, for the caller to release.
    pub(super) fn join_fork(&mut self, fork: RecurrentState, position: usize) -> Option<RecurrentState> {
        self.position = position;
        self.borrowed.replace(fork)
    }

    /// Removes and returns the fork, if it lies within the first `computed` positions.
    pub(super) fn take_fork(&mut self, computed: usize) -> Option<RecurrentState> {
        let is_over =
            |saved: &SavedState| saved.point.reason == SaveReason::Fork && saved.point.position <= computed;
        let place = self.saved.iter().position(is_over)?;
        Some(self.saved.remove(place).state)
    }

    /// Called when the sequence stops running, and returns all its pages to release. `published` is the number of the
    /// sequence's pages that are in the cache.
    pub(super) fn leave(
        self,
        sequence: &Sequence,
        published: usize,
        paging: &Paging,
        pool: &mut PagePool,
    ) -> Vec<PageRef> {
        let Self { own, borrowed, position, saved, mut snapshots } = self;
        let mut pages: Vec<PageRef> = saved.into_iter().flat_map(|saved| saved.state).collect();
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
