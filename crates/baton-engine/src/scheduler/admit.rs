//! Gives waiters their slots and pages.

use std::collections::HashMap;

use baton_core::{PageHash, Priority, Report, SlotId};

use super::adapters::SlotClaims;
use super::memory::{HeldBytes, MemoryRoom};
use super::page_need::PageNeed;
use super::states::RunnerStates;
use super::{Pause, RunnerId, RunningSequence, Scheduler, WaitingSequence};
use crate::images::HeldTiles;
use crate::page_table::PageTables;
use crate::sequence::Sequence;
use crate::state::PartialSnapshot;
use crate::{PageChain, PageName};

/// A waiter rises by one class once this many sequences of higher classes have started ahead of it, so that it cannot
/// starve.
const MOST_OVERTAKES: u32 = 256;

impl WaitingSequence {
    /// The order of admission, greatest first: by class, and then by `steps waited + log2(length)`.
    ///
    /// All waiters age at the same rate, so subtracting the step at which the wait began gives the same order, and
    /// that order never changes.
    fn rank(&self) -> (Priority, f64) {
        (self.sequence.priority, (self.sequence.text.len() as f64).log2() - self.since as f64)
    }
}

/// The pages with which a runner starts.
struct HitPages {
    tables: PageTables,
    states: Option<RunnerStates>,
    /// The pages that must be loaded from lower tiers, each with its index in the page table.
    missing: HashMap<PageName, usize>,
}

/// A runner that is computing a prefix which a waiter shares.
#[derive(Clone, Copy)]
struct Producer {
    runner: RunnerId,
    /// The length of the shared prefix.
    pages: usize,
}

/// What one pass over the waiters carries from each waiter to the next.
struct AdmissionPass {
    held: HeldBytes,
    has_many_idle_copies: bool,
    /// The bytes that are needed by the first waiter that lacks host memory.
    lacking_bytes: Option<usize>,
    claims: SlotClaims,
}

/// What a pass does after it has tried to admit a waiter.
enum Next {
    /// The waiter stays, and later ones may overtake it.
    Skip,
    /// The same index is tried again, because its waiter has started or a runner was preempted for it.
    Retry,
    /// The waiter lacks a slot or pages, so no later one may start.
    Stop,
}

impl Scheduler {
    pub(crate) fn add(&mut self, sequence: Sequence) {
        self.not_begun.insert(sequence.job);
        self.enqueue(sequence);
    }

    pub(super) fn enqueue(&mut self, sequence: Sequence) {
        let expected_hit = self.chain(&sequence).hit(|name| self.can_get(name, &sequence));
        let waiter = WaitingSequence {
            sequence,
            since: self.planned_steps,
            overtaken_by: 0,
            expected_hit,
            follows: None,
            lacks_memory: false,
            adapter_wait: None,
            has_preempted: false,
        };
        let rank = waiter.rank();
        self.waiting.insert(self.waiting.partition_point(|other| other.rank() >= rank), waiter);
    }

    /// Starts waiters in order of rank. None overtakes a waiter that lacks a slot or pages, so a long one cannot
    /// starve.
    pub(crate) fn admit(&mut self) {
        self.promote_starved_waiters();
        self.awaited_pages = 0;
        if self.waiting.is_empty() {
            return;
        }
        let mut pass = AdmissionPass {
            held: self.held_bytes(),
            has_many_idle_copies: self.has_many_idle_copies(),
            lacking_bytes: None,
            claims: SlotClaims::default(),
        };
        let mut index = 0;
        while index < self.waiting.len() {
            let preemptions = self.preemptions;
            match self.try_admit(index, &mut pass) {
                Next::Skip => index += 1,
                Next::Retry => {}
                Next::Stop => return,
            }
            if self.preemptions != preemptions {
                pass.held = self.held_bytes();
            }
        }
    }

    /// Tries to give the waiter at `index` its host memory, its adapter, and then its slot and pages.
    fn try_admit(&mut self, index: usize, pass: &mut AdmissionPass) -> Next {
        let waiter = &self.waiting[index];
        if self.still_follows(waiter) || self.holds.contains_key(&waiter.sequence.job) {
            return Next::Skip;
        }
        let room = self.memory_room_in_pass(waiter, pass);
        let waiter = &mut self.waiting[index];
        waiter.follows = None;
        waiter.lacks_memory = matches!(room, MemoryRoom::Lacking);
        if waiter.lacks_memory {
            return Next::Skip;
        }

        let adapter_wait = self.provide_adapter(index, &mut pass.claims);
        self.waiting[index].adapter_wait = adapter_wait;
        if adapter_wait.is_some() {
            return Next::Skip;
        }
        pass.claims.runners_changed();

        let sequence = &self.waiting[index].sequence;
        let priority = sequence.priority;
        let need = self.page_need(sequence);
        if let Some(producer) = self.find_producer(sequence, need.pool_hit) {
            self.follow(index, producer);
            return Next::Skip;
        }
        self.waiting[index].expected_hit = need.hit;
        if matches!(room, MemoryRoom::AfterPreemption) {
            self.waiting[index].has_preempted = true;
            self.preempt_largest(|class| class < priority);
        } else if self.pool.available() >= need.available
            && let Some(slot) = self.free_slots.pop()
        {
            let waiter = self.waiting.remove(index).expect("the waiter was just read");
            pass.held.add(&waiter.sequence);
            self.start(slot, waiter.sequence, &need);
        } else if self.preemption_helps(priority, &need) {
            self.waiting[index].has_preempted = true;
            self.preempt(self.lowest_runner());
        } else {
            if self.paging.has_state() && self.can_start_soon(&need) {
                self.awaited_pages = need.available;
            }
            return Next::Stop;
        }
        Next::Retry
    }

    /// Whether there is host memory for a waiter, given the waiters before it in this pass.
    fn memory_room_in_pass(&self, waiter: &WaitingSequence, pass: &mut AdmissionPass) -> MemoryRoom {
        let sequence = &waiter.sequence;
        let would_copy_prompt = !sequence.has_output() && sequence.prompt_copy_bytes() > 0;
        // A waiter that has preempted a runner is exempt. If that runner's idle copy held it back, the runner would
        // start again and be preempted again for ever.
        if would_copy_prompt && pass.has_many_idle_copies && !waiter.has_preempted {
            return MemoryRoom::Lacking;
        }
        if pass.lacking_bytes.is_some_and(|lacking| !self.may_overtake(sequence, lacking)) {
            return MemoryRoom::Lacking;
        }
        let room = self.room_for(sequence, pass.held);
        if matches!(room, MemoryRoom::Lacking) {
            pass.lacking_bytes.get_or_insert(sequence.running_bytes());
            pass.claims.keep(self.adapter_slot(waiter));
        }
        room
    }

    /// Makes the waiter at `index` wait for a producer. A producer with a recurrent state is asked to save that state
    /// where the waiter will start.
    fn follow(&mut self, index: usize, producer: Producer) {
        let waiter = &mut self.waiting[index];
        waiter.follows = Some(producer.runner);
        waiter.expected_hit = producer.pages;
        let Some(RunningSequence { sequence, states: Some(states), .. }) =
            &mut self.runners[producer.runner.slot.index()]
        else {
            return;
        };
        states.snapshots.want_divergence(producer.pages);
        if sequence.job == waiter.sequence.job
            && let Some(position) = sequence.tail_end()
        {
            states.snapshots.want_fork(position);
        }
    }

    pub(super) fn chain<'a>(&'a self, sequence: &'a Sequence) -> PageChain<'a> {
        PageChain::new(&self.paging, sequence.cacheable())
    }

    fn promote_starved_waiters(&mut self) {
        while let Some(index) = self.waiting.iter().position(|waiter| waiter.overtaken_by >= MOST_OVERTAKES)
            && let Some(WaitingSequence { mut sequence, .. }) = self.waiting.remove(index)
        {
            sequence.priority = Priority::ALL[sequence.priority as usize + 1];
            self.enqueue(sequence);
        }
    }

    /// Finds the runner that will compute the most of a sequence's prefix beyond its first `hit` pages. Runners of
    /// lower classes do not count, as the sequence would then wait behind a lower class.
    fn find_producer(&self, sequence: &Sequence, hit: usize) -> Option<Producer> {
        let wanted = sequence.cacheable();
        let next = wanted.get(hit)?;
        self.runners()
            .filter(|(_, runner)| runner.sequence.text.hashes.get(hit) == Some(next))
            .filter(|(_, runner)| runner.sequence.priority >= sequence.priority)
            .filter_map(|(slot, runner)| {
                let theirs = &runner.sequence.text.hashes[hit..];
                let common = hit
                    + wanted[hit..].iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count();
                let id = RunnerId { slot, id: runner.sequence.id };
                (runner.published < common).then_some(Producer { runner: id, pages: common })
            })
            .max_by_key(|producer| producer.pages)
    }

    /// Whether the waiter's producer still runs and has not yet published the pages that they share.
    fn still_follows(&self, waiter: &WaitingSequence) -> bool {
        waiter.follows.is_some_and(|RunnerId { slot, id }| {
            let producer = self.runners[slot.index()].as_ref();
            producer.is_some_and(|runner| runner.sequence.id == id && runner.published < waiter.expected_hit)
        })
    }

    /// Turns a waiter into a runner. If it must load pages first, it stays paused until they arrive.
    fn start(&mut self, slot: SlotId, sequence: Sequence, need: &PageNeed) {
        let divergence = self.divergence(&sequence);
        let HitPages { mut tables, mut states, missing } = self.take_hit(&sequence.cacheable()[..need.hit]);
        tables.reserve(sequence.needed_positions(), &self.paging, &mut self.pool);
        if let Some((states, pages)) = states.as_mut().zip(divergence) {
            states.snapshots.want_divergence(pages);
        }
        let lower =
            self.waiting.iter_mut().rev().take_while(|waiter| waiter.sequence.priority < sequence.priority);
        for waiter in lower {
            waiter.overtaken_by += 1;
        }
        let pause = self.follow_leader(&sequence, need.hit).map(Pause::PromptTail);
        let loading = (!missing.is_empty()).then(|| self.begin_load(need.hit, missing));
        let has_its_pages = loading.is_none();
        self.running.push(slot);
        self.runners[slot.index()] = Some(RunningSequence {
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

    /// For a recurrent model, the number of pages after which the sequence diverges from all cached keys and values.
    /// A snapshot there is likely to serve a third sequence.
    fn divergence(&self, sequence: &Sequence) -> Option<usize> {
        self.paging.has_state().then(|| self.chain(sequence).kv_hit(|name| self.can_get(name, sequence)))
    }

    /// Takes references to the pages of a hit that the pool has, and allocates pages for the rest and for a recurrent
    /// state.
    fn take_hit(&mut self, hashes: &[PageHash]) -> HitPages {
        let paging = &self.paging;
        let pool = &mut self.pool;
        let last_hash = hashes.last().filter(|_| paging.has_state());
        let snapshot = last_hash.map(|&hash| {
            pool.keep_snapshot(hash);
            PartialSnapshot::share(hash, paging, pool)
        });
        let (tables, mut missing) = PageTables::from_partial_hit(hashes, paging, pool);
        missing
            .extend(snapshot.iter().flat_map(PartialSnapshot::missing).map(|name| (name, hashes.len() - 1)));
        let snapshot = snapshot.map(|snapshot| snapshot.complete(pool));
        let states = paging.has_state().then(|| RunnerStates::new(snapshot, paging, pool));
        HitPages { tables, states, missing }
    }

    /// Lets a runner start computing after its hit of `hit` pages, all of which must be in its tables.
    pub(super) fn begin(&mut self, slot: SlotId, hit: usize, pause: Option<Pause>) {
        let runner = self.runners[slot.index()].as_mut().expect("only a runner begins");
        let cached = hit * self.paging.page_tokens();
        runner.computed = cached;
        runner.planned = cached;
        runner.published = hit;
        runner.pause = pause;
        runner.idle_since = self.planned_steps;
        if let Some(states) = &mut runner.states {
            states.begin(cached);
        }
        let Sequence { job, prompt_tokens, .. } = runner.sequence;
        if self.not_begun.remove(&job) {
            self.reports.push((job, Report::Began { cached_tokens: cached.min(prompt_tokens) as u32 }));
        }
    }
}
