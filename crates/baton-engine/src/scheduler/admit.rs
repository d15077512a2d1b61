//! Gives out slots and pages, and takes them back on shortage.

use baton_core::{GroupPaging, Priority, Report, SequenceId, SlotId};

use super::memory::Room;
use super::{Pause, Runner, Scheduler, Waiter};
use crate::PageName;
use crate::sequence::Sequence;
use crate::table::{PageTable, PageTables, longest_hit};

/// A waiter starts only if it and the runners that it cannot preempt all have room for this many more
/// pages in each cache group. Otherwise it would soon be preempted, and its work lost.
const HEADROOM_PAGES: usize = 4;
/// A waiter that this many of higher classes have passed rises by one class, so that none starves.
const MOST_PASSES: u32 = 256;

impl Waiter {
    /// The class, then `passes waited + log2(length)`. All waiters age at one rate, so the pass at
    /// which one began to wait gives the same order, and the order never changes while they wait.
    fn rank(&self) -> (Priority, f64) {
        (self.sequence.priority, (self.sequence.text.len() as f64).log2() - self.since as f64)
    }
}

/// What stands between a waiter and running.
struct Need {
    /// The pages after which it can start, with those that it must load.
    hit: usize,
    /// The pages after which it could start with no load.
    pool_hit: usize,
    /// The pages that must be available: the new ones, the hits that no sequence holds, and headroom.
    available: usize,
}

impl Scheduler {
    pub(crate) fn add(&mut self, sequence: Sequence) {
        self.not_begun.insert(sequence.job);
        self.enqueue(sequence);
    }

    fn enqueue(&mut self, sequence: Sequence) {
        let pool_hit = || longest_hit(sequence.cacheable(), &self.paging, &self.pool);
        let expected_hit = self.hit_with_tiers(&sequence).unwrap_or_else(pool_hit);
        let waiter = Waiter {
            sequence,
            since: self.planned_steps,
            passed_by: 0,
            expected_hit,
            follows: None,
            lacks_memory: false,
            has_preempted: false,
        };
        let rank = waiter.rank();
        self.waiting.insert(self.waiting.partition_point(|other| other.rank() >= rank), waiter);
    }

    /// Starts waiters in order of rank. None passes one that lacks a slot or pages, so a long one cannot starve.
    pub(crate) fn admit(&mut self) {
        self.lift_the_passed();
        if self.waiting.is_empty() {
            return;
        }
        let (mut index, mut held) = (0, self.held_bytes());
        let has_many_idle_copies = self.has_many_idle_copies();
        // The bytes of the first waiter that lacks host memory.
        let mut lacking = None;
        while let Some(waiter) = self.waiting.get(index) {
            if self.still_follows(waiter) || self.holds.contains_key(&waiter.sequence.job) {
                index += 1;
                continue;
            }
            let sequence = &waiter.sequence;
            let room = self.room_for(sequence, held);
            let would_copy = !sequence.has_output() && sequence.prompt_copy_bytes() > 0;
            // If the copy of the runner that it preempted held it back, that one would start and be preempted forever.
            let is_held_back = would_copy && has_many_idle_copies && !waiter.has_preempted
                || lacking.is_some_and(|lacking| !self.may_pass(sequence, lacking));
            if is_held_back || matches!(room, Room::Lacking) {
                if !is_held_back {
                    lacking.get_or_insert(sequence.running_bytes());
                }
                let waiter = &mut self.waiting[index];
                (waiter.follows, waiter.lacks_memory) = (None, true);
                index += 1;
                continue;
            }
            let need = self.need(&waiter.sequence);
            let producer = self.producer(&waiter.sequence, need.pool_hit);
            let waiter = &mut self.waiting[index];
            waiter.lacks_memory = false;
            waiter.follows = producer.map(|(runner, _)| runner);
            waiter.expected_hit = producer.map_or(need.hit, |(_, pages)| pages);
            let priority = waiter.sequence.priority;
            if producer.is_some() {
                index += 1;
            } else if matches!(room, Room::AfterPreemption) {
                waiter.has_preempted = true;
                self.preempt_largest(|class| class < priority);
                held = self.held_bytes();
            } else if self.pool.available() >= need.available
                && let Some(slot) = self.free_slots.pop()
            {
                let waiter = self.waiting.remove(index).expect("the waiter was just read");
                held.add(&waiter.sequence);
                self.start(slot, waiter.sequence, &need);
            } else if self.preemption_helps(priority, &need) {
                self.waiting[index].has_preempted = true;
                self.preempt_lowest();
                held = self.held_bytes();
            } else {
                return;
            }
        }
    }

    fn lift_the_passed(&mut self) {
        while let Some(index) = self.waiting.iter().position(|waiter| waiter.passed_by >= MOST_PASSES)
            && let Some(Waiter { mut sequence, .. }) = self.waiting.remove(index)
        {
            sequence.priority = Priority::ALL[sequence.priority as usize + 1];
            self.enqueue(sequence);
        }
    }

    fn need(&self, sequence: &Sequence) -> Need {
        let (hashes, length) = (sequence.cacheable(), sequence.extent());
        let pool_hit = longest_hit(hashes, &self.paging, &self.pool);
        let hit = self.hit_with_tiers(sequence).unwrap_or(pool_hit);
        let (mut available, mut own_growth) = (0, 0);
        for (group, &paging) in self.paging.groups().iter().enumerate() {
            let (mut cached, mut unheld) = (0, 0);
            for index in paging.seen(hit).into_iter().flatten() {
                cached += 1;
                let holders = self.pool.holders_of(PageName { hash: hashes[index], group });
                unheld += usize::from(holders.unwrap_or(0) == 0);
            }
            let new_pages = (self.paging.pages_for(length) - hit).min(paging.most_pages(length) - cached);
            available += new_pages + unheld;
            own_growth += self.growth(sequence, paging, || cached - unheld);
        }
        let peers = self.runners().filter(|(_, peer)| peer.sequence.priority >= sequence.priority);
        let their_growth = peers.map(|(_, peer)| self.runner_growth(peer)).reduce(|a, b| a + b);
        let headroom = their_growth.map_or(0, |theirs| theirs + own_growth);
        Need { hit, pool_hit, available: available + headroom }
    }

    /// The further pages that a runner may need soon, over all groups.
    fn runner_growth(&self, runner: &Runner) -> usize {
        let in_group = |(&paging, table): (_, &PageTable)| {
            self.growth(&runner.sequence, paging, || {
                table.held().filter(|page| self.pool.is_shared(page)).count()
            })
        };
        self.paging.groups().iter().zip(runner.tables.groups()).map(in_group).sum()
    }

    /// The further pages that a sequence may need soon in one group, given how many it shares there with others.
    fn growth(&self, sequence: &Sequence, group: GroupPaging, shared: impl FnOnce() -> usize) -> usize {
        let (length, max_length) = (sequence.extent(), sequence.max_length());
        let later = (length + HEADROOM_PAGES * self.paging.page_tokens()).min(max_length);
        let growth = group.most_pages(later).saturating_sub(group.most_pages(length));
        if group.unseen(later).is_empty() {
            return growth;
        }
        // A moving window trades each page that it shares for one of its own, and frees none by that.
        let pages_to_come = self.paging.pages_for(max_length).saturating_sub(self.paging.pages_for(length));
        (growth + shared()).min(pages_to_come)
    }

    /// The runner that will compute most of the sequence's prefix beyond `hit`, and up to which page.
    /// A lower class does not count, as the sequence would then wait behind that class.
    fn producer(&self, sequence: &Sequence, hit: usize) -> Option<((SlotId, SequenceId), usize)> {
        let wanted = sequence.cacheable();
        let next = wanted.get(hit)?;
        self.runners()
            .filter(|(_, runner)| runner.sequence.text.names.get(hit) == Some(next))
            .filter(|(_, runner)| runner.sequence.priority >= sequence.priority)
            .filter_map(|(slot, runner)| {
                let theirs = &runner.sequence.text.names[hit..];
                let common = hit
                    + wanted[hit..].iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count();
                (runner.published < common).then_some(((slot, runner.sequence.id), common))
            })
            .max_by_key(|&(_, common)| common)
    }

    fn still_follows(&self, waiter: &Waiter) -> bool {
        waiter.follows.is_some_and(|(slot, id)| {
            let producer = self.runners[slot.index()].as_ref();
            producer.is_some_and(|runner| runner.sequence.id == id && runner.published < waiter.expected_hit)
        })
    }

    fn start(&mut self, slot: SlotId, sequence: Sequence, need: &Need) {
        let (mut tables, missing) =
            PageTables::from_partial_hit(&sequence.cacheable()[..need.hit], &self.paging, &mut self.pool);
        tables.reserve(sequence.extent(), &self.paging, &mut self.pool);
        let lower =
            self.waiting.iter_mut().rev().take_while(|waiter| waiter.sequence.priority < sequence.priority);
        lower.for_each(|waiter| waiter.passed_by += 1);
        let pause = self.leader(&sequence, need.hit).map(Pause::PromptTail);
        let loading = (!missing.is_empty()).then(|| self.begin_load(need.hit, missing));
        let has_its_pages = loading.is_none();
        self.running.push(slot);
        self.runners[slot.index()] = Some(Runner {
            sequence,
            tables,
            computed: 0,
            planned: 0,
            published: need.pool_hit,
            last_step: 0,
            idle_since: self.planned_steps,
            drafts: Vec::new(),
            pause: Some(Pause::Load),
            loading,
        });
        if has_its_pages {
            self.begin(slot, need.hit, pause);
        }
    }

    /// Lets a runner go on from the end of its hit, once all those pages are in its tables.
    pub(super) fn begin(&mut self, slot: SlotId, hit: usize, pause: Option<Pause>) {
        let runner = self.runners[slot.index()].as_mut().expect("only a runner begins");
        let cached = hit * self.paging.page_tokens();
        (runner.computed, runner.planned, runner.published) = (cached, cached, hit);
        (runner.pause, runner.idle_since) = (pause, self.planned_steps);
        let Sequence { job, prompt_tokens, .. } = runner.sequence;
        if self.not_begun.remove(&job) {
            self.reports.push((job, Report::Began { cached_tokens: cached.min(prompt_tokens) as u32 }));
        }
    }

    /// Whether a waiter needs a runner of a lower class to be preempted, and such runners can free enough.
    fn preemption_helps(&self, priority: Priority, need: &Need) -> bool {
        let has_slot = self.running.len() < self.capacity.slots as usize;
        if has_slot && self.available_soon() >= need.available {
            return false;
        }
        let lower = || self.runners().filter(|(_, runner)| runner.sequence.priority < priority);
        let theirs = lower().flat_map(|(_, runner)| runner.tables.held()).chain(self.leftover_pages());
        let freed = self.pool.freed_by(theirs);
        lower().next().is_some() && self.pool.available() + freed >= need.available
    }

    /// A runner is not waiting, so the lowest of a class is the shortest, which loses the least work.
    fn preempt_lowest(&mut self) {
        let lowest = self.runners().min_by_key(|(_, Runner { sequence, .. })| {
            (sequence.priority, sequence.text.len(), std::cmp::Reverse(sequence.id))
        });
        let (slot, _) = lowest.expect("only runners cause a shortage");
        self.preempt(slot);
    }

    pub(super) fn preempt(&mut self, slot: SlotId) {
        let sequence = self.vacate(slot).expect("only a runner is preempted");
        self.preemptions += 1;
        self.requeue(Sequence { failed_loads: 0, ..sequence });
    }

    /// Has a sequence that was running wait again.
    pub(super) fn requeue(&mut self, mut sequence: Sequence) {
        if let Some(rules) = sequence.rules_mut() {
            rules.suspend();
        }
        self.enqueue(sequence);
    }

    /// Gives each runner the pages for its next position. One that gets none sits a step out, while
    /// preemption frees pages for the step after.
    pub(crate) fn provision(&mut self) {
        loop {
            let mut lacking = 0;
            for slot in &self.running {
                let Some(runner) = self.runners[slot.index()].as_mut().filter(|runner| runner.ready() > 0)
                else {
                    continue;
                };
                let entries = self.paging.pages_for(runner.planned + 1);
                runner.tables.grow(entries, &mut self.pool, 0);
                lacking += runner.tables.lacking(entries);
            }
            // A lone runner always fits, once its queued step lets its windows move on.
            if lacking == 0 || self.running.len() == 1 || self.available_once_windows_move() >= lacking {
                return;
            }
            self.preempt_lowest();
        }
    }

    /// The pages that will be available once the queued steps retire, with those that their rows leave behind
    /// windows. A chunk of a long prompt may borrow most of the pool for one step, and that is no shortage.
    fn available_once_windows_move(&self) -> usize {
        let queued = self.runners().filter(|(_, runner)| runner.last_step > self.retired_steps);
        let left_behind = queued.flat_map(|(_, runner)| runner.tables.unseen(runner.planned));
        self.pool.available() + self.pool.freed_by(left_behind.chain(self.leftover_pages()))
    }
}
