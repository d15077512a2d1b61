//! Which sequences hold slots and pages, and which of their tokens go into each step.

mod adapters;
mod admit;
mod blocks;
mod commit;
mod late;
mod loads;
mod memory;
mod plan;
mod shortage;
mod snapshots;
mod spans;
mod states;
mod tails;
mod tiles;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use baton_core::{
    AdapterSlot, Backlog, Capacity, Error, Paging, Report, SequenceId, SlotId, StepCost, TokenId,
};

use self::adapters::AdapterWait;
use self::loads::Loading;
pub(crate) use self::plan::{Budget, Flight};
use self::states::States;
use self::tails::Leader;
use self::tiles::Turns;
use crate::adapters::AdapterTable;
use crate::images::{HeldTiles, TileQueue};
use crate::pool::{Held, Pool};
use crate::sequence::{Sequence, Work};
use crate::table::PageTables;
use crate::{JobKey, PageLoad, TierIndex, Transfer};

/// A sequence that holds a slot and pages.
pub(crate) struct Runner {
    pub(crate) sequence: Sequence,
    /// Where its adapter is. No other is loaded there while it runs.
    adapter_slot: Option<AdapterSlot>,
    tables: PageTables,
    /// Set if the model has recurrent layers.
    states: Option<States>,
    /// Positions that retired steps have computed.
    computed: usize,
    /// Positions that retired and queued steps compute. One past the tokens when a queued row reads
    /// its token from the slot.
    pub(crate) planned: usize,
    /// The entries of its tables that it has offered to the cache or taken from it.
    published: usize,
    /// The newest step that names its slot and pages.
    last_step: u64,
    /// The step since which it has had no row.
    idle_since: u64,
    /// Guesses at the next tokens, set for one step and checked in it.
    pub(crate) drafts: Vec<TokenId>,
    /// Set while it can have no row.
    pause: Option<Pause>,
    /// Set while its pause is [`Pause::Load`].
    loading: Option<Loading>,
    tiles: HeldTiles,
    /// How many tiles the encoder has finished while it waited for one beside a higher class.
    passed_by_tiles: u32,
}

/// What a runner waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pause {
    /// The mask for the logits that it has kept.
    Mask,
    /// Another choice to compute the end of their prompt.
    PromptTail(Leader),
    /// The pages of its hit that only the lower tiers hold.
    Load,
}

impl Runner {
    /// The positions that could go into the next step, if it had the features of all its later tiles.
    pub(crate) fn ready(&self) -> usize {
        let known = self.sequence.text.len();
        match &self.sequence.work {
            _ if self.pause.is_some() || self.awaits_tile() => 0,
            // The newest token is still on the device. It needs a row unless it is sure to be the last.
            Work::Generate(choice) if self.planned == known => usize::from(known + 1 < choice.max_length),
            _ => self.sequence.extent().saturating_sub(self.planned),
        }
    }

    /// Those of them that come before the first tile that it lacks.
    fn ready_with_features(&self) -> usize {
        self.ready().min(self.tiles.frontier.saturating_sub(self.planned))
    }

    /// Where its next row starts. That is before `planned` if its state has yet to take in some accepted drafts.
    fn row_start(&self) -> usize {
        self.states.as_ref().map_or(self.planned, States::position)
    }

    fn held(&self) -> impl Iterator<Item = &Held> {
        self.tables.held().chain(self.states.iter().flat_map(States::held))
    }

    /// Notes that it has a row up to `end` in this step.
    fn queue(&mut self, end: usize, step: u64) {
        (self.planned, self.last_step, self.idle_since) = (end, step, step);
    }
}

/// A sequence that waits for a slot, for pages, for its adapter, or for another to compute its prefix.
struct Waiter {
    sequence: Sequence,
    /// The step at which it began to wait.
    since: u64,
    /// How many sequences of higher classes have started meanwhile.
    passed_by: u32,
    /// The pages that it expects to find cached.
    expected_hit: usize,
    /// The runner that is computing those pages.
    follows: Option<(SlotId, SequenceId)>,
    /// Whether it lacks host memory, which lets much smaller waiters pass it.
    lacks_memory: bool,
    /// Set if it lacks its adapter, which lets all others pass it.
    adapter_wait: Option<AdapterWait>,
    /// Whether a runner was preempted for it. Its pages may come free only a step later.
    has_preempted: bool,
}

/// What a runner gave up while a queued step still names it.
enum Leftover {
    Slot(SlotId),
    Page(Held),
}

pub(crate) struct Scheduler {
    capacity: Capacity,
    paging: Paging,
    /// The host memory that runners may take in all.
    most_bytes: usize,
    pub(crate) pool: Pool,
    pub(crate) adapters: AdapterTable,
    /// Set if the model takes images.
    pub(crate) tile_queue: Option<TileQueue>,
    turns: Turns,
    /// By slot.
    runners: Vec<Option<Runner>>,
    /// The slots in use, in the order that they were given out.
    running: Vec<SlotId>,
    free_slots: Vec<SlotId>,
    /// The first in line at the front.
    waiting: VecDeque<Waiter>,
    /// Each with the step that must retire before it is reused.
    leftovers: Vec<(u64, Leftover)>,
    /// Jobs none of whose sequences has run yet.
    not_begun: HashSet<JobKey>,
    pub(crate) tiers: Option<Arc<dyn TierIndex>>,
    /// Jobs that may not start yet, each with the pages that it expects to find cached by then.
    pub(crate) holds: HashMap<JobKey, usize>,
    /// The pages that the first waiter needs, while it waits only for queued steps to free them. No optional state
    /// may take them, or a steady flow of snapshots could keep it out.
    awaited_pages: usize,
    begun_loads: u64,
    planned_steps: u64,
    retired_steps: u64,
    pub(crate) preemptions: u64,
    /// Taken by the engine before each forward pass and each draw.
    pub(crate) transfers: Vec<Transfer>,
    /// Taken by the engine after each step.
    pub(crate) reports: Vec<(JobKey, Report)>,
    /// Taken with the reports.
    pub(crate) loads: Vec<PageLoad>,
}

impl Scheduler {
    pub(crate) fn new(capacity: Capacity, paging: Paging, most_bytes: usize, adapter_slots: usize) -> Self {
        Self {
            capacity,
            pool: Pool::new(capacity.pages as usize, &paging),
            adapters: AdapterTable::new(adapter_slots),
            tile_queue: None,
            turns: Turns::default(),
            paging,
            most_bytes,
            runners: (0..capacity.slots).map(|_| None).collect(),
            running: Vec::new(),
            free_slots: (0..capacity.slots).rev().map(SlotId).collect(),
            waiting: VecDeque::new(),
            leftovers: Vec::new(),
            not_begun: HashSet::new(),
            tiers: None,
            holds: HashMap::new(),
            awaited_pages: 0,
            begun_loads: 0,
            planned_steps: 0,
            retired_steps: 0,
            preemptions: 0,
            transfers: Vec::new(),
            reports: Vec::new(),
            loads: Vec::new(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// In the order that they were admitted.
    pub(crate) fn runners(&self) -> impl Iterator<Item = (SlotId, &Runner)> {
        self.running.iter().filter_map(|&slot| Some((slot, self.runners[slot.index()].as_ref()?)))
    }

    pub(crate) fn runner(&self, slot: SlotId) -> Option<&Runner> {
        self.runners[slot.index()].as_ref()
    }

    pub(crate) fn runner_mut(&mut self, slot: SlotId) -> Option<&mut Runner> {
        self.runners[slot.index()].as_mut()
    }

    pub(crate) fn runners_mut(&mut self) -> impl Iterator<Item = &mut Runner> {
        self.runners.iter_mut().flatten()
    }

    /// The job of every sequence.
    pub(crate) fn jobs(&self) -> impl Iterator<Item = JobKey> {
        let waiting = self.waiting.iter().map(|waiter| waiter.sequence.job);
        self.runners().map(|(_, runner)| runner.sequence.job).chain(waiting)
    }

    /// Drops every sequence of the jobs that `ends` picks.
    pub(crate) fn cancel(&mut self, ends: impl Fn(JobKey) -> bool) {
        self.waiting.retain(|waiter| !ends(waiter.sequence.job));
        self.not_begun.retain(|&job| !ends(job));
        self.holds.retain(|&job, _| !ends(job));
        let slots: Vec<_> =
            self.runners().filter(|(_, runner)| ends(runner.sequence.job)).map(|(slot, _)| slot).collect();
        for slot in slots {
            self.vacate(slot);
        }
    }

    fn fail(&mut self, job: JobKey, error: Error) {
        self.cancel(|other| other == job);
        self.reports.push((job, Report::Failed(error)));
    }

    /// Takes a sequence off its slot and pages. Its queued rows become over-runs: the slot stays
    /// empty until they retire, so their results go nowhere.
    fn vacate(&mut self, slot: SlotId) -> Option<Sequence> {
        let Runner { sequence, tables, states, published, last_step, .. } =
            self.runners[slot.index()].take()?;
        self.running.retain(|&other| other != slot);
        if let Some(states) = states {
            let pages = states.leave(&sequence, published, &self.paging, &mut self.pool);
            self.release_pages_after(last_step, pages);
        }
        self.release_pages_after(last_step, tables.into_pages());
        self.release_after(last_step, Leftover::Slot(slot));
        Some(sequence)
    }

    fn release_pages_after(&mut self, step: u64, pages: impl IntoIterator<Item = Held>) {
        for page in pages {
            self.release_after(step, Leftover::Page(page));
        }
    }

    fn release_after(&mut self, step: u64, leftover: Leftover) {
        match leftover {
            _ if step > self.retired_steps => self.leftovers.push((step, leftover)),
            Leftover::Slot(slot) => self.free_slots.push(slot),
            Leftover::Page(page) => self.pool.release(page),
        }
    }

    /// Counts the oldest queued step as done, and frees what only it still named.
    pub(crate) fn retire(&mut self) {
        self.retired_steps += 1;
        for (step, leftover) in std::mem::take(&mut self.leftovers) {
            self.release_after(step, leftover);
        }
    }

    /// The references to pages that go once the queued steps retire.
    fn leftover_pages(&self) -> impl Iterator<Item = &Held> {
        let given_up = self.leftovers.iter().filter_map(|(_, leftover)| match leftover {
            Leftover::Page(page) => Some(page),
            Leftover::Slot(_) => None,
        });
        let states = self.runners().filter_map(|(_, runner)| runner.states.as_ref());
        given_up.chain(states.flat_map(States::written_pages))
    }

    /// The pages that will be available by then.
    fn available_soon(&self) -> usize {
        self.pool.available() + self.pool.freed_by(self.leftover_pages())
    }

    pub(crate) fn backlog(&self, cost: &StepCost) -> [Backlog; 3] {
        let mut classes = [Backlog::default(); 3];
        // Sequences that share an image wait for its tiles together.
        let mut counted = HashSet::new();
        let mut encoder_seconds =
            |sequence: &Sequence, position| match (&self.tile_queue, sequence.layout.images()) {
                (Some(queue), Some(images)) => queue.seconds_for(images.tiles_from(position), &mut counted),
                _ => 0.0,
            };
        for (_, runner) in self.runners() {
            let (class, length) =
                (&mut classes[runner.sequence.priority as usize], runner.sequence.text.len());
            class.running += 1;
            class.context_tokens += length.min(cost.wide.reach()) as u64;
            let loaded = runner.loading.as_ref().map(|loading| loading.hit * self.paging.page_tokens());
            let done = loaded.unwrap_or(runner.planned);
            if length > done + 1 {
                class.prefill_seconds += cost.prefill_seconds(done, length - done);
            }
            class.prefill_seconds += encoder_seconds(&runner.sequence, done);
        }
        // Inputs that are embedded leave their slots within a step or two, so as many again may wait for those.
        let has_short_line = (1..=self.capacity.slots as usize).contains(&self.waiting.len())
            && self.runners().all(|(_, runner)| matches!(runner.sequence.work, Work::Embed(_)));
        for Waiter { sequence, expected_hit, follows, lacks_memory, adapter_wait, .. } in &self.waiting {
            let class = &mut classes[sequence.priority as usize];
            class.waiting += 1;
            // Jobs that need no such memory or adapter pass this one, so it must not close the worker to them.
            if *lacks_memory || *adapter_wait == Some(AdapterWait::Slot) {
                continue;
            }
            let fetched = self.holds.get(&sequence.job).map(|&pages| pages.min(sequence.cacheable().len()));
            let cached = fetched.unwrap_or(0).max(*expected_hit) * self.paging.page_tokens();
            let lacks_room = follows.is_none() && fetched.is_none() && adapter_wait.is_none();
            let starts_soon = has_short_line && matches!(sequence.work, Work::Embed(_));
            class.blocked += u32::from(lacks_room && !starts_soon);
            class.prefill_seconds += cost.prefill_seconds(cached, sequence.text.len() - cached);
            class.prefill_seconds += encoder_seconds(sequence, cached);
        }
        classes
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.retired_steps = self.planned_steps;
        self.cancel(|_| true);
        self.retire();
    }
}
