//! Decides which sequences hold slots and pages, and which of their tokens go into each step.
//!
//! A sequence is either a *waiter* ([`WaitingSequence`]) or a *runner* ([`RunningSequence`]). `admit` turns waiters
//! into runners, and `preempt` turns runners back into waiters. In each step, `plan` gives the runners their rows,
//! and `commit` takes in the results. The other modules each add one feature to those four.

mod adapters;
mod admit;
mod backlog;
mod bidirectional;
mod commit;
mod diffusion;
mod late_masks;
mod loads;
mod memory;
mod page_need;
mod plan;
mod preempt;
mod prompt_tails;
mod snapshots;
mod states;
mod step_plan;
mod tiles;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use baton_core::{AdapterSlot, Capacity, Error, Paging, Report, SequenceId, SlotId, TokenId};

use self::adapters::AdapterWait;
use self::loads::Loading;
pub(crate) use self::plan::PrefillBudget;
use self::states::RunnerStates;
pub(crate) use self::step_plan::StepPlan;

use self::tiles::EncoderTurns;
use crate::adapters::AdapterTable;
use crate::images::{HeldTiles, TileQueue};
use crate::page_pool::{PagePool, PageRef};
use crate::page_table::PageTables;
use crate::sequence::{Sequence, Work};
use crate::{JobKey, PageLoad, TierIndex, Transfer};

/// Work that higher classes have kept out of this many steps goes first in the next.
const MOST_STEPS_PASSED_OVER: u64 = 64;

/// A sequence that holds a slot and pages.
pub(crate) struct RunningSequence {
    pub(crate) sequence: Sequence,
    /// The slot of its adapter. No other adapter is loaded there while the sequence runs.
    adapter_slot: Option<AdapterSlot>,
    tables: PageTables,
    /// Set if the model has recurrent layers.
    states: Option<RunnerStates>,
    /// The number of positions that finished steps have computed.
    computed: usize,
    /// The number of positions that finished and queued steps compute. It exceeds the known tokens by one while a
    /// queued row reads its token from the device's slot.
    pub(crate) planned: usize,
    /// The number of leading pages that the sequence has published to the cache or taken from it.
    published: usize,
    /// The newest step that uses its slot and pages.
    last_step: u64,
    /// The step since which it has had no row.
    idle_since: u64,
    /// Guesses at the next tokens, set for one step and checked in it.
    pub(crate) drafts: Vec<TokenId>,
    /// Why the sequence cannot be given a row, if it cannot.
    pause: Option<Pause>,
    /// Set while its pause is [`Pause::Load`].
    loading: Option<Loading>,
    tiles: HeldTiles,
    /// How many tiles the encoder has finished for higher classes while this sequence waited for one.
    passed_by_tiles: u32,
}

/// Identifies a runner. The slot alone would not, as another sequence may take it later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct RunnerId {
    slot: SlotId,
    id: SequenceId,
}

/// What a runner waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pause {
    /// A grammar mask, to sample the logits that were set aside for it.
    Mask,
    /// Another choice of the same job, which computes the prompt's partial last page.
    PromptTail(RunnerId),
    /// The pages of its hit that only the lower tiers hold.
    Load,
}

impl RunningSequence {
    /// How many tokens the runner could compute in the next step, if it had the features of all its later tiles. 1
    /// means a decode, and more means prefill.
    pub(crate) fn ready_tokens(&self) -> usize {
        let known = self.sequence.text.len();
        match &self.sequence.work {
            _ if self.pause.is_some() || self.awaits_tile() => 0,
            // The newest token is still on the device. It needs a row unless it is sure to be the last.
            Work::Generate(choice) if self.planned == known => usize::from(known + 1 < choice.max_length),
            _ => self.sequence.needed_positions().saturating_sub(self.planned),
        }
    }

    /// How many of the [ready tokens](Self::ready_tokens) come before the first tile whose features it lacks.
    fn ready_with_features(&self) -> usize {
        self.ready_tokens().min(self.tiles.first_missing.saturating_sub(self.planned))
    }

    /// The position at which its next row starts. That is before `planned` if its recurrent state must first take in
    /// some accepted drafts.
    fn row_start(&self) -> usize {
        self.states.as_ref().map_or(self.planned, RunnerStates::position)
    }

    fn held(&self) -> impl Iterator<Item = &PageRef> {
        self.tables.held().chain(self.states.iter().flat_map(RunnerStates::held))
    }

    /// Records that the runner has a row up to position `end` in this step.
    fn queue(&mut self, end: usize, step: u64) {
        self.planned = end;
        self.last_step = step;
        self.idle_since = step;
    }
}

/// A sequence that waits for a slot, for pages, for its adapter, or for another to compute its prefix.
struct WaitingSequence {
    sequence: Sequence,
    /// The step at which it began to wait.
    since: u64,
    /// How many sequences of higher classes have started meanwhile.
    overtaken_by: u32,
    /// The pages that it expects to find cached.
    expected_hit: usize,
    /// The runner that is computing those pages, if there is one.
    follows: Option<RunnerId>,
    /// Whether it lacks host memory, which lets much smaller waiters pass it.
    lacks_memory: bool,
    /// Set if it lacks its adapter, which lets all others pass it.
    adapter_wait: Option<AdapterWait>,
    /// Whether a runner was preempted for it. Its pages may come free only a step later.
    has_preempted: bool,
}

/// A slot or page that a runner has given up, but that a queued step still uses.
enum PendingRelease {
    Slot(SlotId),
    Page(PageRef),
}

pub(crate) struct Scheduler {
    capacity: Capacity,
    paging: Paging,
    /// The host memory that runners may take in all.
    most_bytes: usize,
    pub(crate) pool: PagePool,
    pub(crate) adapters: AdapterTable,
    /// Set if the model takes images.
    pub(crate) tile_queue: Option<TileQueue>,
    turns: EncoderTurns,
    /// The running sequences, by slot.
    runners: Vec<Option<RunningSequence>>,
    /// The slots in use, in the order that they were given out.
    running: Vec<SlotId>,
    free_slots: Vec<SlotId>,
    /// The waiting sequences, with the next to start at the front.
    waiting: VecDeque<WaitingSequence>,
    /// What is to be released later, each with the step that must finish first.
    pending_releases: Vec<(u64, PendingRelease)>,
    /// Jobs none of whose sequences has run yet.
    not_begun: HashSet<JobKey>,
    pub(crate) tiers: Option<Arc<dyn TierIndex>>,
    /// The jobs that may not start until their pages are fetched, each with the number of pages that it expects.
    pub(crate) holds: HashMap<JobKey, usize>,
    /// The number of pages that the first waiter needs, while it waits only for queued steps to free them. Snapshots
    /// may not take these pages, or a steady flow of snapshots could keep the waiter out.
    awaited_pages: usize,
    begun_loads: u64,
    planned_steps: u64,
    finished_steps: u64,
    pub(crate) preemptions: u64,
    /// The copies to queue. The engine takes them before each forward pass and each draw.
    pub(crate) transfers: Vec<Transfer>,
    /// The reports about jobs. The engine takes them after each step.
    pub(crate) reports: Vec<(JobKey, Report)>,
    /// The pages to load from the lower tiers. The engine takes them after each step.
    pub(crate) loads: Vec<PageLoad>,
}

impl Scheduler {
    pub(crate) fn new(capacity: Capacity, paging: Paging, most_bytes: usize, adapter_slots: usize) -> Self {
        Self {
            capacity,
            pool: PagePool::new(capacity.pages as usize, &paging),
            adapters: AdapterTable::new(adapter_slots),
            tile_queue: None,
            turns: EncoderTurns::default(),
            paging,
            most_bytes,
            runners: (0..capacity.slots).map(|_| None).collect(),
            running: Vec::new(),
            free_slots: (0..capacity.slots).rev().map(SlotId).collect(),
            waiting: VecDeque::new(),
            pending_releases: Vec::new(),
            not_begun: HashSet::new(),
            tiers: None,
            holds: HashMap::new(),
            awaited_pages: 0,
            begun_loads: 0,
            planned_steps: 0,
            finished_steps: 0,
            preemptions: 0,
            transfers: Vec::new(),
            reports: Vec::new(),
            loads: Vec::new(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// The running sequences, in the order that they were admitted.
    pub(crate) fn runners(&self) -> impl Iterator<Item = (SlotId, &RunningSequence)> {
        self.running.iter().filter_map(|&slot| Some((slot, self.runners[slot.index()].as_ref()?)))
    }

    pub(crate) fn runner(&self, slot: SlotId) -> Option<&RunningSequence> {
        self.runners[slot.index()].as_ref()
    }

    pub(crate) fn runner_mut(&mut self, slot: SlotId) -> Option<&mut RunningSequence> {
        self.runners[slot.index()].as_mut()
    }

    pub(crate) fn runners_mut(&mut self) -> impl Iterator<Item = &mut RunningSequence> {
        self.runners.iter_mut().flatten()
    }

    /// The job of every sequence.
    pub(crate) fn jobs(&self) -> impl Iterator<Item = JobKey> {
        let waiting = self.waiting.iter().map(|waiter| waiter.sequence.job);
        self.runners().map(|(_, runner)| runner.sequence.job).chain(waiting)
    }

    /// Drops every sequence of the jobs for which `ends` is true.
    pub(crate) fn cancel(&mut self, ends: impl Fn(JobKey) -> bool) {
        self.waiting.retain(|waiter| !ends(waiter.sequence.job));
        self.not_begun.retain(|&job| !ends(job));
        self.holds.retain(|&job, _| !ends(job));
        let slots: Vec<_> =
            self.runners().filter(|(_, runner)| ends(runner.sequence.job)).map(|(slot, _)| slot).collect();
        for slot in slots {
            self.remove_runner(slot);
        }
    }

    fn fail(&mut self, job: JobKey, error: Error) {
        self.cancel(|other| other == job);
        self.reports.push((job, Report::Failed(error)));
    }

    /// Takes a sequence off its slot and pages. If it has rows in queued steps, the slot stays empty until those
    /// finish, so their results are discarded.
    fn remove_runner(&mut self, slot: SlotId) -> Option<Sequence> {
        let RunningSequence { sequence, tables, states, published, last_step, .. } =
            self.runners[slot.index()].take()?;
        self.running.retain(|&other| other != slot);
        if let Some(states) = states {
            let pages = states.leave(&sequence, published, &self.paging, &mut self.pool);
            self.release_pages_after(last_step, pages);
        }
        self.release_pages_after(last_step, tables.into_pages());
        self.release_after(last_step, PendingRelease::Slot(slot));
        Some(sequence)
    }

    fn release_pages_after(&mut self, step: u64, pages: impl IntoIterator<Item = PageRef>) {
        for page in pages {
            self.release_after(step, PendingRelease::Page(page));
        }
    }

    /// Releases a slot or a page as soon as `step` has finished.
    fn release_after(&mut self, step: u64, pending: PendingRelease) {
        match pending {
            _ if step > self.finished_steps => self.pending_releases.push((step, pending)),
            PendingRelease::Slot(slot) => self.free_slots.push(slot),
            PendingRelease::Page(page) => self.pool.release(page),
        }
    }

    /// Records that the oldest queued step has finished, and releases what was waiting for it.
    pub(crate) fn finish_step(&mut self) {
        self.finished_steps += 1;
        for (step, pending) in std::mem::take(&mut self.pending_releases) {
            self.release_after(step, pending);
        }
    }

    /// The page references that will be released once the queued steps finish.
    fn pages_pending_release(&self) -> impl Iterator<Item = &PageRef> {
        let given_up = self.pending_releases.iter().filter_map(|(_, pending)| match pending {
            PendingRelease::Page(page) => Some(page),
            PendingRelease::Slot(_) => None,
        });
        let states = self.runners().filter_map(|(_, runner)| runner.states.as_ref());
        given_up.chain(states.flat_map(RunnerStates::saved_pages))
    }

    /// The number of pages that will be available once the queued steps finish.
    fn available_soon(&self) -> usize {
        self.pool.available() + self.pool.freed_by(self.pages_pending_release())
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.finished_steps = self.planned_steps;
        self.cancel(|_| true);
        self.finish_step();
    }
}
