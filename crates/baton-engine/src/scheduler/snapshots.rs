//! Where a sequence leaves snapshots of its recurrent state, and which of them it keeps.
//!
//! A recurrent state cannot be rebuilt from keys and values, so a cache hit can end only at a snapshot. A snapshot
//! may be as large as hundreds of pages, so they are taken only where another sequence is likely to start.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;

use baton_core::{PageHash, Paging};

use super::Scheduler;
use crate::PageName;
use crate::page_pool::PagePool;
use crate::sequence::{Sequence, Work};

/// How many snapshots of its reply a sequence keeps once it seems to be moving to another worker. That worker starts
/// from the tokens that the router has seen, and the sequence may have run some pages further by then.
const KEPT_FOR_HAND_OFF: usize = 8;

/// Why a row saves a copy of its recurrent state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SaveReason {
    /// A snapshot where another prompt diverges from this one.
    Divergence,
    /// A snapshot at the end of the prompt, or a periodic one.
    Permanent,
    /// A provisional snapshot of the reply so far, which the next one replaces.
    Rolling,
    /// The state that the other choices of the job start from.
    Fork,
    /// The state after the last draft, which becomes the runner's own if all were right.
    Drafts,
}

/// A point in a row at which its state is worth storing.
#[derive(Clone, Copy, Debug)]
pub(super) struct SavePoint {
    /// The number of tokens that the state has taken in there.
    pub(super) position: usize,
    pub(super) reason: SaveReason,
}

/// Where one sequence is to take snapshots, and which it has taken of its reply.
#[derive(Default)]
pub(super) struct SnapshotPolicy {
    /// The page counts after which other prompts diverge from this one.
    divergences: HashSet<usize>,
    /// The position at which the job's other choices will start, if they wait for this one.
    fork: Option<usize>,
    /// The snapshots that it keeps of its reply, the newest last.
    of_reply: VecDeque<PageHash>,
    /// Whether a peer has asked for the sequence's pages, as happens before a hand-off.
    is_moving: bool,
}

impl SnapshotPolicy {
    pub(super) fn want_divergence(&mut self, pages: usize) {
        self.divergences.insert(pages);
    }

    pub(super) fn want_fork(&mut self, position: usize) {
        self.fork = Some(position);
    }

    /// The points at which a row that computes the positions `row` should save its state, in order. Snapshots that
    /// the pool already has are left out.
    pub(super) fn save_points(
        &self,
        row: Range<usize>,
        sequence: &Sequence,
        paging: &Paging,
        pool: &mut PagePool,
    ) -> Vec<SavePoint> {
        let page_tokens = paging.page_tokens();
        let mut save_points = Vec::new();
        for pages in row.start / page_tokens + 1..=row.end / page_tokens {
            let Some(reason) = self.reason_to_save_after(pages, sequence, paging) else { continue };
            match sequence.text.hashes.get(pages - 1).filter(|&&hash| pool.has_snapshot(hash)) {
                None => save_points.push(SavePoint { position: pages * page_tokens, reason }),
                Some(_) if reason == SaveReason::Rolling => {}
                Some(&hash) => pool.keep_snapshot(hash),
            }
        }
        if let Some(position) = self.fork.filter(|&position| row.start < position && position <= row.end) {
            let place = save_points.partition_point(|point| point.position < position);
            save_points.insert(place, SavePoint { position, reason: SaveReason::Fork });
        }
        save_points
    }

    fn reason_to_save_after(&self, pages: usize, sequence: &Sequence, paging: &Paging) -> Option<SaveReason> {
        let is_last_known = (pages + 1) * paging.page_tokens() > sequence.text.len();
        if self.divergences.contains(&pages) {
            Some(SaveReason::Divergence)
        } else if prompt_ends(sequence, paging).contains(&pages)
            || pages.is_multiple_of(paging.snapshot_spacing())
        {
            Some(SaveReason::Permanent)
        } else if is_last_known && matches!(sequence.work, Work::Generate(_)) {
            Some(SaveReason::Rolling)
        } else {
            None
        }
    }

    /// Notes the newest snapshot of its reply, and discards the one that this replaces.
    pub(super) fn add_of_reply(&mut self, hash: PageHash, pool: &mut PagePool) {
        if self.of_reply.back() == Some(&hash) {
            return;
        }
        self.of_reply.push_back(hash);
        let kept = if self.is_moving { KEPT_FOR_HAND_OFF } else { 1 };
        if self.of_reply.len() > kept
            && let Some(oldest) = self.of_reply.pop_front()
        {
            pool.discard_snapshot(oldest);
        }
    }

    /// Called when the sequence stops running. It keeps the snapshots from which the sequence or its next turn would
    /// start, and marks them as recently used.
    pub(super) fn leave(self, sequence: &Sequence, paging: &Paging, pool: &mut PagePool) {
        let of_prompt = prompt_ends(sequence, paging).map(|pages| sequence.text.hashes[pages - 1]);
        for hash in of_prompt.chain(self.of_reply.back().copied()) {
            pool.keep_snapshot(hash);
            pool.touch_snapshot(hash);
        }
    }
}

/// The last two page boundaries of the prompt, as page counts. A chat template may rewrite the end of a prompt in the
/// next turn, so a snapshot at the last boundary alone would often miss. Empty for an input to embed, which nothing
/// continues.
fn prompt_ends(sequence: &Sequence, paging: &Paging) -> Range<usize> {
    if matches!(sequence.work, Work::Embed(_)) {
        return 0..0;
    }
    let last = (sequence.prompt_tokens - 1) / paging.page_tokens();
    last.saturating_sub(1).max(1)..last + 1
}

impl Scheduler {
    /// Keeps the snapshots that a peer may go on to read, now that it has asked for these pages.
    pub(crate) fn expect_fetch(&mut self, names: &[PageName]) {
        if !self.paging.has_state() {
            return;
        }
        let asked: HashSet<PageHash> = names.iter().map(|name| name.hash).collect();
        for runner in self.runners.iter_mut().flatten() {
            let Some(states) = &mut runner.states else { continue };
            // A peer that asks only for the start of the prompt is serving another request with the same prefix, so
            // that is no sign of a hand-off.
            let last_of_prompt = prompt_ends(&runner.sequence, &self.paging).end.saturating_sub(2);
            let own_hashes = &runner.sequence.text.hashes[last_of_prompt..];
            states.snapshots.is_moving |= own_hashes.iter().any(|hash| asked.contains(hash));
            if let Some(&newest) = states.snapshots.of_reply.iter().rfind(|hash| asked.contains(hash)) {
                self.pool.keep_snapshot(newest);
            }
        }
    }
}
