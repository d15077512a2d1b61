//! Counts the pages that a waiter needs in order to start.

use baton_core::{GroupPaging, Priority};

use super::{RunningSequence, Scheduler};
use crate::PageName;
use crate::page_table::{PageTable, longest_hit};
use crate::sequence::Sequence;

/// A waiter starts only if it and the runners that it cannot preempt all have room for this many more
/// pages in each cache group. Otherwise it would soon be preempted, and its work lost.
const HEADROOM_PAGES: usize = 4;
/// What a waiter needs from the pool.
pub(super) struct PageNeed {
    /// Its cache hit in pages, including those that it must load from lower tiers.
    pub(super) hit: usize,
    /// Its cache hit in pages from the pool alone.
    pub(super) pool_hit: usize,
    /// How many pages must be available: the new ones, the cached ones that no sequence holds, and headroom.
    pub(super) available: usize,
}

impl Scheduler {
    pub(super) fn page_need(&self, sequence: &Sequence) -> PageNeed {
        let hashes = sequence.cacheable();
        let length = sequence.needed_positions();
        let pool_hit = longest_hit(hashes, &self.paging, &self.pool);
        let hit = match self.tiers_for(sequence) {
            Some(_) => self.chain(sequence).hit(|name| self.can_get(name, sequence)),
            None => pool_hit,
        };
        let is_unheld = |name| self.pool.holders_of(name).unwrap_or(0) == 0;
        let mut available = 0;
        let mut own_growth =
            self.bidirectional_pages(&sequence.layout, hit * self.paging.page_tokens(), length);
        for (group, &paging) in self.paging.kv_groups().iter().enumerate() {
            let mut cached = 0;
            let mut unheld = 0;
            for index in paging.seen(hit).into_iter().flatten() {
                cached += 1;
                unheld += usize::from(is_unheld(PageName { hash: hashes[index], group }));
            }
            let new_pages = (self.paging.pages_for(length) - hit).min(paging.most_pages(length) - cached);
            available += new_pages + unheld;
            own_growth += self.growth(sequence, paging, || cached - unheld);
        }
        let peers = self.runners().filter(|(_, peer)| peer.sequence.priority >= sequence.priority);
        // `None` if the sequence would run alone or only beside lower classes, in which case it needs no headroom.
        let their_growth = peers.map(|(_, peer)| self.runner_growth(peer)).reduce(|a, b| a + b);
        let headroom = their_growth.map_or(0, |theirs| theirs + own_growth);
        // A sequence releases the snapshot that it starts from after its first row, so those pages also serve as room
        // for new snapshots.
        let snapshot = self.chain(sequence).prefix(hit).snapshot_names().filter(|&name| is_unheld(name));
        let state = self.paging.state_pages();
        let for_snapshots = if their_growth.is_some() { state } else { snapshot.count() };
        PageNeed { hit, pool_hit, available: available + headroom + state + for_snapshots }
    }

    /// The further pages that a runner may need soon, over all groups.
    fn runner_growth(&self, runner: &RunningSequence) -> usize {
        let in_group = |(&paging, table): (_, &PageTable)| {
            self.growth(&runner.sequence, paging, || {
                table.held().filter(|page| self.pool.is_shared(page)).count()
            })
        };
        let in_groups: usize = self.paging.kv_groups().iter().zip(runner.tables.groups()).map(in_group).sum();
        in_groups
            + self.bidirectional_pages(
                &runner.sequence.layout,
                runner.planned,
                runner.sequence.needed_positions(),
            )
    }

    /// The further pages that a sequence may need soon in one group, given how many it shares there with others.
    fn growth(&self, sequence: &Sequence, group: GroupPaging, shared: impl FnOnce() -> usize) -> usize {
        let length = sequence.needed_positions();
        let max_length = sequence.max_length();
        let later = (length + HEADROOM_PAGES * self.paging.page_tokens()).min(max_length);
        let growth = group.most_pages(later).saturating_sub(group.most_pages(length));
        if group.unseen(later).is_empty() {
            return growth;
        }
        // As a window moves, it replaces each shared page with a page of its own, and that frees nothing.
        let pages_to_come = self.paging.pages_for(max_length).saturating_sub(self.paging.pages_for(length));
        (growth + shared()).min(pages_to_come)
    }

    /// Whether a waiter will have its slot and its pages once the queued steps finish.
    pub(super) fn can_start_soon(&self, need: &PageNeed) -> bool {
        self.running.len() < self.capacity.slots as usize && self.available_soon() >= need.available
    }

    /// Whether a waiter can start only by preempting runners of lower classes, and preempting them would free enough.
    pub(super) fn preemption_helps(&self, priority: Priority, need: &PageNeed) -> bool {
        if self.can_start_soon(need) {
            return false;
        }
        let lower = || self.runners().filter(|(_, runner)| runner.sequence.priority < priority);
        let theirs = lower().flat_map(|(_, runner)| runner.held()).chain(self.pages_pending_release());
        let freed = self.pool.freed_by(theirs);
        lower().next().is_some() && self.pool.available() + freed >= need.available
    }
}
