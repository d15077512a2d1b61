//! Gives waiters their slots and pages.

use std::collections::HashMap;

use baton_core::{GroupPaging, PageHash, Priority, Report, SequenceId, SlotId};

use super::adapters::SlotClaims;
use super::memory::Room;
use super::states::States;
use super::{Pause, Runner, Scheduler, Waiter};
use crate::images::HeldTiles;
use crate::sequence::Sequence;
use crate::state::PartialSnapshot;
use crate::table::{PageTable, PageTables, longest_hit};
use crate::{PageChain, PageName};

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

/// The pages with which a runner starts.
struct HitPages {
    tables: PageTables,
    states: Option<States>,
    /// Those that must be loaded, each with the index of its entry.
    missing: HashMap<PageName, usize>,
}

impl Scheduler {
    pub(crate) fn add(&mut self, sequence: Sequence) {
        self.not_begun.insert(sequence.job);
        self.enqueue(sequence);
    }

    pub(super) fn enqueue(&mut self, sequence: Sequence) {
        let expected_hit = self.chain(&sequence).hit(|name| self.can_get(name, &sequence));
        let waiter = Waiter {
            sequence,
            since: self.planned_steps,
            passed_by: 0,
            expected_hit,
            follows: None,
            lacks_memory: false,
            adapter_wait: None,
            has_preempted: false,
        };
        let rank = waiter.rank();
        self.waiting.insert(self.waiting.partition_point(|other| other.rank() >= rank), waiter);
    }

    /// Starts waiters in order of rank. None passes one that lacks a slot or pages, so a long one cannot starve.
    /// Any may pass one that lacks its adapter.
    pub(crate) fn admit(&mut self) {
        self.lift_the_passed();
        self.awaited_pages = 0;
        if self.waiting.is_empty() {
            return;
        }
        let (mut index, mut held) = (0, self.held_bytes());
        let has_many_idle_copies = self.has_many_idle_copies();
        // The bytes of the first waiter that lacks host memory.
        let mut lacking = None;
        let mut claims = SlotClaims::default();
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
                    claims.keep(self.adapter_slot(waiter));
                }
                let waiter = &mut self.waiting[index];
                (waiter.follows, waiter.lacks_memory) = (None, true);
                index += 1;
                continue;
            }
            let preemptions = self.preemptions;
            let adapter_wait = self.provide_adapter(index, &mut claims);
            let waiter = &mut self.waiting[index];
            (waiter.follows, waiter.lacks_memory, waiter.adapter_wait) = (None, false, adapter_wait);
            if adapter_wait.is_some() {
                if self.preemptions != preemptions {
                    held = self.held_bytes();
                }
                index += 1;
                continue;
            }
            claims.runners_changed();
            let sequence = &self.waiting[index].sequence;
            let need = self.need(sequence);
            let producer = self.producer(sequence, need.pool_hit);
            let waiter = &mut self.waiting[index];
            waiter.follows = producer.map(|(runner, _)| runner);
            waiter.expected_hit = producer.map_or(need.hit, |(_, pages)| pages);
            let priority = waiter.sequence.priority;
            if let Some(((slot, _), pages)) = producer {
                self.follow(index, slot, pages);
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
                self.preempt(self.lowest_runner());
                held = self.held_bytes();
            } else {
                if self.paging.has_state() && self.can_start_soon(&need) {
                    self.awaited_pages = need.available;
                }
                return;
            }
        }
    }

    /// Has the runner in `slot` store the states that a waiter needs of it, who shares its first `pages` pages.
    fn follow(&mut self, waiter: usize, slot: SlotId, pages: usize) {
        let Some(Runner { sequence, states: Some(states), .. }) = &mut self.runners[slot.index()] else {
            return;
        };
        states.snapshots.want_parting(pages);
        if sequence.job == self.waiting[waiter].sequence.job
            && let Some(position) = sequence.tail_end()
        {
            states.snapshots.want_fork(position);
        }
    }

    fn chain<'a>(&'a self, sequence: &'a Sequence) -> PageChain<'a> {
        PageChain::new(&self.paging, sequence.cacheable())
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
        let hit = match self.tiers_for(sequence) {
            Some(_) => self.chain(sequence).hit(|name| self.can_get(name, sequence)),
            None => pool_hit,
        };
        let is_unheld = |name| self.pool.holders_of(name).unwrap_or(0) == 0;
        let mut available = 0;
        let mut own_growth = self.span_pages(&sequence.layout, hit * self.paging.page_tokens(), length);
        for (group, &paging) in self.paging.kv_groups().iter().enumerate() {
            let (mut cached, mut unheld) = (0, 0);
            for index in paging.seen(hit).into_iter().flatten() {
                cached += 1;
                unheld += usize::from(is_unheld(PageName { hash: hashes[index], group }));
            }
            let new_pages = (self.paging.pages_for(length) - hit).min(paging.most_pages(length) - cached);
            available += new_pages + unheld;
            own_growth += self.growth(sequence, paging, || cached - unheld);
        }
        let peers = self.runners().filter(|(_, peer)| peer.sequence.priority >= sequence.priority);
        let their_growth = peers.map(|(_, peer)| self.runner_growth(peer)).reduce(|a, b| a + b);
        let headroom = their_growth.map_or(0, |theirs| theirs + own_growth);
        // It gives the snapshot back after its first row, so those pages also serve as room for taking snapshots.
        let snapshot = self.chain(sequence).prefix(hit).snapshot_names().filter(|&name| is_unheld(name));
        let state = self.paging.state_pages();
        let for_snapshots = if their_growth.is_some() { state } else { snapshot.count() };
        Need { hit, pool_hit, available: available + headroom + state + for_snapshots }
    }

    /// The further pages that a runner may need soon, over all groups.
    fn runner_growth(&self, runner: &Runner) -> usize {
        let in_group = |(&paging, table): (_, &PageTable)| {
            self.growth(&runner.sequence, paging, || {
                table.held().filter(|page| self.pool.is_shared(page)).count()
            })
        };
        let in_groups: usize = self.paging.kv_groups().iter().zip(runner.tables.groups()).map(in_group).sum();
        in_groups + self.span_pages(&runner.sequence.layout, runner.planned, runner.sequence.extent())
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
        let parting = self.parting(&sequence);
        let HitPages { mut tables, mut states, missing } = self.take_hit(&sequence.cacheable()[..need.hit]);
        tables.reserve(sequence.extent(), &self.paging, &mut self.pool);
        if let Some((states, pages)) = states.as_mut().zip(parting) {
            states.snapshots.want_parting(pages);
        }
        let lower =
            self.waiting.iter_mut().rev().take_while(|waiter| waiter.sequence.priority < sequence.priority);
        lower.for_each(|waiter| waiter.passed_by += 1);
        let pause = self.follow_leader(&sequence, need.hit).map(Pause::PromptTail);
        let loading = (!missing.is_empty()).then(|| self.begin_load(need.hit, missing));
        let has_its_pages = loading.is_none();
        self.running.push(slot);
        self.runners[slot.index()] = Some(Runner {
            adapter_slot: sequence.adapter.and_then(|adapter| self.adapters.slot_of(adapter)),
            tiles: HeldTiles::new(sequence.layout.images()),
            passed_by_tiles: 0,
            sequence,
            tables,
            states,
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

    /// After how many pages the sequence parts from all that have left their KV, if the model has a state. A third
    /// sequence may well part there too.
    fn parting(&self, sequence: &Sequence) -> Option<usize> {
        self.paging.has_state().then(|| self.chain(sequence).kv_hit(|name| self.can_get(name, sequence)))
    }

    /// Shares what the pool has of a hit, and allocates blank pages for the rest and for a state.
    fn take_hit(&mut self, hashes: &[PageHash]) -> HitPages {
        let (paging, pool) = (&self.paging, &mut self.pool);
        let last_hash = hashes.last().filter(|_| paging.has_state());
        let snapshot = last_hash.map(|&hash| {
            pool.keep_snapshot(hash);
            PartialSnapshot::share(hash, paging, pool)
        });
        let (tables, mut missing) = PageTables::from_partial_hit(hashes, paging, pool);
        missing
            .extend(snapshot.iter().flat_map(PartialSnapshot::missing).map(|name| (name, hashes.len() - 1)));
        let snapshot = snapshot.map(|snapshot| snapshot.complete(pool));
        let states = paging.has_state().then(|| States::new(snapshot, paging, pool));
        HitPages { tables, states, missing }
    }

    /// Lets a runner go on from the end of its hit, once all those pages are in its tables.
    pub(super) fn begin(&mut self, slot: SlotId, hit: usize, pause: Option<Pause>) {
        let runner = self.runners[slot.index()].as_mut().expect("only a runner begins");
        let cached = hit * self.paging.page_tokens();
        (runner.computed, runner.planned, runner.published) = (cached, cached, hit);
        (runner.pause, runner.idle_since) = (pause, self.planned_steps);
        if let Some(states) = &mut runner.states {
            states.begin(cached);
        }
        let Sequence { job, prompt_tokens, .. } = runner.sequence;
        if self.not_begun.remove(&job) {
            self.reports.push((job, Report::Began { cached_tokens: cached.min(prompt_tokens) as u32 }));
        }
    }

    /// Whether a waiter will have its slot and its pages once the queued steps retire.
    fn can_start_soon(&self, need: &Need) -> bool {
        self.running.len() < self.capacity.slots as usize && self.available_soon() >= need.available
    }

    /// Whether a waiter needs a runner of a lower class to be preempted, and such runners can free enough.
    fn preemption_helps(&self, priority: Priority, need: &Need) -> bool {
        if self.can_start_soon(need) {
            return false;
        }
        let lower = || self.runners().filter(|(_, runner)| runner.sequence.priority < priority);
        let theirs = lower().flat_map(|(_, runner)| runner.held()).chain(self.leftover_pages());
        let freed = self.pool.freed_by(theirs);
        lower().next().is_some() && self.pool.available() + freed >= need.available
    }
}
