//! Where a sequence leaves snapshots of its recurrent state, and which of them it keeps.
//!
//! A state cannot be rebuilt from pages, so a hit can end only at a snapshot. Each is as large as hundreds of pages,
//! so they are taken only where another sequence is likely to start.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;

use baton_core::{PageHash, Paging};

use super::Scheduler;
use crate::PageName;
use crate::pool::Pool;
use crate::sequence::{Sequence, Work};

/// The snapshots of its reply that a sequence keeps once it seems to be moving to another worker. That worker starts
/// from the tokens that the router has seen, and the sequence may have run some pages further by then.
const KEPT_FOR_HAND_OFF: usize = 8;

/// Why a row stores a state beside its runner's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A snapshot where another prompt parts from this one.
    Parting,
    /// A snapshot at the end of the prompt, or a spaced one.
    Lasting,
    /// A snapshot of the reply so far, which the next replaces.
    Rolling,
    /// The state that the other choices of the job start from.
    Fork,
    /// The state after the last draft, which becomes the runner's own if all were right.
    Drafts,
}

/// A point in a row at which its state is worth storing.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stop {
    /// The tokens of the sequence before it.
    pub(super) position: usize,
    pub(super) purpose: Purpose,
}

#[derive(Default)]
pub(super) struct Snapshots {
    /// The page counts after which other prompts part from this one.
    partings: HashSet<usize>,
    /// The position from which other choices wait to go on.
    fork: Option<usize>,
    /// The snapshots that it keeps of its reply, the newest last.
    of_reply: VecDeque<PageHash>,
    is_moving: bool,
}

impl Snapshots {
    pub(super) fn want_parting(&mut self, pages: usize) {
        self.partings.insert(pages);
    }

    pub(super) fn want_fork(&mut self, position: usize) {
        self.fork = Some(position);
    }

    /// The stops of a row that computes these positions, in order. A snapshot that the pool has needs none.
    pub(super) fn stops(
        &self,
        row: Range<usize>,
        sequence: &Sequence,
        paging: &Paging,
        pool: &mut Pool,
    ) -> Vec<Stop> {
        let (page_tokens, mut stops) = (paging.page_tokens(), Vec::new());
        for pages in row.start / page_tokens + 1..=row.end / page_tokens {
            let Some(purpose) = self.purpose_after(pages, sequence, paging) else { continue };
            match sequence.text.names.get(pages - 1).filter(|&&hash| pool.has_snapshot(hash)) {
                None => stops.push(Stop { position: pages * page_tokens, purpose }),
                Some(_) if purpose == Purpose::Rolling => {}
                Some(&hash) => pool.keep_snapshot(hash),
            }
        }
        if let Some(position) = self.fork.filter(|&position| row.start < position && position <= row.end) {
            let place = stops.partition_point(|stop| stop.position < position);
            stops.insert(place, Stop { position, purpose: Purpose::Fork });
        }
        stops
    }

    fn purpose_after(&self, pages: usize, sequence: &Sequence, paging: &Paging) -> Option<Purpose> {
        let is_last_known = (pages + 1) * paging.page_tokens() > sequence.text.len();
        if self.partings.contains(&pages) {
            Some(Purpose::Parting)
        } else if prompt_ends(sequence, paging).contains(&pages)
            || pages.is_multiple_of(paging.snapshot_spacing())
        {
            Some(Purpose::Lasting)
        } else if is_last_known && matches!(sequence.work, Work::Generate(_)) {
            Some(Purpose::Rolling)
        } else {
            None
        }
    }

    /// Notes the newest snapshot of its reply, and discards the one that this replaces.
    pub(super) fn add_of_reply(&mut self, hash: PageHash, pool: &mut Pool) {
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

    /// Keeps the snapshots from which the sequence or its next turn would start, and makes them as fresh as its pages.
    pub(super) fn leave(self, sequence: &Sequence, paging: &Paging, pool: &mut Pool) {
        let of_prompt = prompt_ends(sequence, paging).map(|pages| sequence.text.names[pages - 1]);
        for hash in of_prompt.chain(self.of_reply.back().copied()) {
            pool.keep_snapshot(hash);
            pool.touch_snapshot(hash);
        }
    }
}

/// The last two page counts after which the same prompt could start. A chat template may rewrite the end of a prompt in
/// the next turn, so the last alone would not do. Nothing follows on from an embedding's input, so that has none.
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
            // A peer that wants only the start of the prompt has another request.
            let last_of_prompt = prompt_ends(&runner.sequence, &self.paging).end.saturating_sub(2);
            let own_hashes = &runner.sequence.text.names[last_of_prompt..];
            states.snapshots.is_moving |= own_hashes.iter().any(|hash| asked.contains(hash));
            if let Some(&newest) = states.snapshots.of_reply.iter().rfind(|hash| asked.contains(hash)) {
                self.pool.keep_snapshot(newest);
            }
        }
    }
}
