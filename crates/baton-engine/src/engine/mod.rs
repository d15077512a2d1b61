//! The step-ahead loop.

mod images;
mod jobs;
mod pages;
mod weights;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use baton_core::{CacheKind, Capacity, Load, PageEvent, Paging, Report, StepCost};

use crate::cost::{CostModel, full_step_seconds, short_step_seconds, step_seconds};
use crate::drafts::{self, DraftLimits, DraftModel, RoundTrips};
use crate::images::TileQueue;
use crate::masks::{InlineMasks, MaskRunner};
use crate::picks::Picks;
use crate::scheduler::{PrefillBudget, Scheduler, StepPlan};
use crate::warm_up::{paging_of, warm_up};
use crate::{AdapterLoad, DeviceError, Executor, ImageOutput, JobKey, PageLoad, Readback, Step, Tiers};

/// How long a draw waits for a mask while the device has nothing to do. An ordinary mask takes far less.
const MASK_GRACE: Duration = Duration::from_micros(500);
/// While the device computes a step, waiting for masks costs nothing. The wait lasts at most this share of the step's
/// expected time.
const MASK_SHARE_OF_STEP: f64 = 0.75;
/// How long [`Engine::step`] waits when every running sequence lacks its mask. New jobs are noticed only afterwards.
const LATE_MASK_WAIT: Duration = Duration::from_millis(2);

/// How an engine runs. Nothing here changes a result.
#[derive(Clone, Debug)]
pub struct EngineConfig {
    /// Queues each step before the tokens of the one before have come back.
    pub step_ahead: bool,
    /// The prompt tokens in a step. By default, as many as the measured step times allow.
    pub prefill_tokens: Option<NonZeroUsize>,
    /// Fills steps with much less prefill, which keeps the gaps between tokens short and makes long prompts slow.
    pub short_steps: bool,
    /// Turns on speculative decoding, with drafts from n-grams of the context and from grammars.
    pub speculate: bool,
    /// The host memory that running choices may take in all. Others wait, and the largest are preempted.
    pub running_bytes: usize,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            step_ahead: true,
            prefill_tokens: None,
            short_steps: false,
            speculate: false,
            running_bytes: usize::MAX,
        }
    }
}

/// What has happened in an engine since its owner last called [`Engine::take_output`].
#[derive(Debug, Default)]
pub struct EngineOutput {
    /// The reports about jobs, in order. `Accepted`, `Refused` and `Ended` never come from the engine.
    pub reports: Vec<(JobKey, Report)>,
    /// The changes to the prefix cache, in order.
    pub pages: Vec<PageEvent>,
    /// The pages that the owner is to load from the lower tiers.
    pub loads: Vec<PageLoad>,
    /// The adapters that the owner is to load, in order.
    pub adapter_loads: Vec<AdapterLoad>,
    /// The images to decode, and the work of the image encoder.
    pub images: ImageOutput,
    /// How long the device worked on steps.
    pub busy: Duration,
    /// How long the device waited for the host between two steps, while there was work.
    pub idle: Duration,
    /// The number of drafts that were verified.
    pub drafts: u64,
    /// The number of drafts that were right.
    pub accepted_drafts: u64,
}

/// Runs jobs on one executor, a step at a time.
pub struct Engine<E> {
    executor: E,
    config: EngineConfig,
    paging: Paging,
    scheduler: Scheduler,
    cost_model: CostModel,
    round_trips: RoundTrips,
    draft_model: Option<DraftModel<E>>,
    masks: Box<dyn MaskRunner>,
    tiers: Option<Arc<dyn Tiers<E>>>,
    /// The step on the device whose tokens have not come back yet.
    in_flight: Option<StepPlan>,
    /// The plans of finished steps, kept to reuse their buffers.
    spare_plans: Vec<StepPlan>,
    step: Step,
    picks: Picks,
    readback: Readback,
    /// Whether the device has been without work since its last step. That idle time is not counted as a loss.
    was_idle: bool,
    /// Whether the last call of [`Self::step`] neither queued nor finished a step.
    did_nothing: bool,
    output: EngineOutput,
    next_sequence: u64,
}

impl<E: Executor> Engine<E> {
    /// Makes an engine. It runs a few short steps to warm the device up and measure it.
    pub fn new(mut executor: E, mut config: EngineConfig) -> Result<Self, DeviceError> {
        config.speculate &= executor.model_size().has_logits();
        let capacity = executor.capacity();
        let paging = paging_of(&executor)?;
        let adapter_slots = executor.adapter_slots();
        Ok(Self {
            cost_model: warm_up(&mut executor, &paging)?,
            executor,
            round_trips: RoundTrips::default(),
            draft_model: None,
            masks: Box::new(InlineMasks),
            tiers: None,
            scheduler: Scheduler::new(capacity, paging.clone(), config.running_bytes, adapter_slots),
            config,
            paging,
            in_flight: None,
            spare_plans: Vec::new(),
            step: Step::default(),
            picks: Picks::default(),
            readback: Readback::default(),
            was_idle: true,
            did_nothing: false,
            output: EngineOutput::default(),
            next_sequence: 0,
        })
    }

    /// Adds a smaller model with the same tokenizer as a source of drafts, for an engine that speculates.
    pub fn with_draft_model(mut self, executor: E, limits: DraftLimits) -> Result<Self, DeviceError> {
        self.draft_model = Some(DraftModel::new(executor, limits, self.capacity().slots as usize)?);
        Ok(self)
    }

    /// Makes `masks` compute the grammar masks. By default the step loop computes them itself.
    #[must_use]
    pub fn with_mask_runner(mut self, masks: impl MaskRunner + 'static) -> Self {
        self.masks = Box::new(masks);
        self
    }

    /// The executor.
    pub fn executor(&self) -> &E {
        &self.executor
    }

    /// How its cache groups map positions to pages.
    pub fn paging(&self) -> &Paging {
        &self.paging
    }

    /// The executor's sizes.
    pub fn capacity(&self) -> Capacity {
        self.executor.capacity()
    }

    /// What each of the model's cache groups keeps.
    pub fn cache_kinds(&self) -> Vec<CacheKind> {
        self.paging.groups().iter().map(|group| group.kind).collect()
    }

    /// The most pages that a sequence of any length holds at once. `None` unless every group has a window and the
    /// pool holds them all.
    pub fn window_pages(&self) -> Option<u32> {
        self.paging.window_pages(self.capacity().pages)
    }

    /// The job of each sequence that runs or waits. A job that is not among them holds nothing here.
    pub fn jobs(&self) -> impl Iterator<Item = JobKey> {
        self.scheduler.jobs()
    }

    /// The host memory that running choices take. See [`EngineConfig::running_bytes`].
    pub fn running_bytes(&self) -> usize {
        self.scheduler.running_bytes()
    }

    #[cfg(test)]
    pub(crate) fn idle_copy_bytes(&self) -> usize {
        self.scheduler.idle_copy_bytes()
    }

    /// The length in pages of the cache hit that a prompt with these page hashes would get from the pool alone.
    pub fn longest_hit(&self, hashes: &[baton_core::PageHash]) -> usize {
        crate::page_table::longest_hit(hashes, &self.paging, &self.scheduler.pool)
    }

    /// Cancels every job for which `ends` is true. No report is made.
    pub fn cancel(&mut self, ends: impl Fn(JobKey) -> bool) {
        self.scheduler.cancel(ends);
        self.scheduler.provide_tiles();
    }

    /// Whether a step would do nothing.
    pub fn is_idle(&self) -> bool {
        self.in_flight.is_none() && self.scheduler.is_empty()
    }

    /// Advances the engine by one step.
    ///
    /// It queues the next forward pass, and then reads the tokens of the previous one while the device works. A step
    /// is waited for at once if the next one depends on its results, or if step-ahead is off.
    ///
    /// While images wait for the encoder, every other call runs a slice of the encoder instead. No step is queued
    /// meanwhile, since the two would compete for the device and neither could be timed.
    pub fn step(&mut self) -> Result<(), DeviceError> {
        let may_slice = self.in_flight.is_none() && self.scheduler.is_encoders_turn();
        if let Some(seconds) = self.encoder_seconds_due().filter(|_| may_slice) {
            self.scheduler.run_image_encoder(seconds)?;
            self.did_nothing = false;
            self.was_idle = true;
        } else {
            self.step_model()?;
            self.scheduler.end_models_turn();
        }
        self.scheduler.provide_tiles();
        self.was_idle |= self.is_idle() || self.is_waiting_for_loads();
        self.scheduler.pool.offer_coldest();
        self.offload()
    }

    /// One turn of the language model: launch the next step, finish the previous one, and sample the next.
    fn step_model(&mut self) -> Result<(), DeviceError> {
        let must_wait =
            self.in_flight.is_some() && (self.encoder_seconds_due().is_some() || self.drafts_are_due());
        let next = if must_wait { None } else { self.launch()? };
        self.did_nothing = next.is_none() && self.in_flight.is_none();
        if let Some(previous) = self.in_flight.take() {
            self.finish_step(previous)?;
        } else if next.is_none() && self.encoder_seconds_due().is_none() {
            self.scheduler.await_late_mask(self.masks.as_mut(), LATE_MASK_WAIT);
        }
        if let Some(mut next) = next {
            let computing =
                if next.shape.tokens > 0 { self.cost_model.cost().seconds(&next.shape) } else { 0.0 };
            let patience = Duration::try_from_secs_f64(MASK_SHARE_OF_STEP * computing).unwrap_or_default();
            self.sample(&mut next, patience.max(MASK_GRACE))?;
            if self.config.step_ahead && !next.blocks_next && self.encoder_seconds_due().is_none() {
                self.in_flight = Some(next);
            } else {
                self.finish_step(next)?;
            }
        }
        Ok(())
    }

    /// The time to aim for in a step with prefill.
    fn step_seconds(&self, cost: &StepCost) -> f64 {
        if !self.executor.model_size().has_logits() {
            full_step_seconds(cost, self.capacity().step_tokens)
        } else if self.config.short_steps {
            short_step_seconds(cost)
        } else {
            step_seconds(cost)
        }
    }

    fn drafts_are_due(&mut self) -> bool {
        self.config.speculate
            && drafts::are_due(
                &mut self.scheduler,
                &self.cost_model.cost(),
                self.round_trips,
                self.draft_model.as_mut(),
            )
    }

    /// Plans the next step and queues its forward pass. Returns `None` if no sequence can make progress.
    fn launch(&mut self) -> Result<Option<StepPlan>, DeviceError> {
        let cost = self.cost_model.cost();
        self.scheduler.preempt_for_memory();
        self.scheduler.grow_or_preempt();
        self.scheduler.admit();
        self.scheduler.copy_prompt_tails();
        self.scheduler.provide_tiles();
        self.scheduler.request_masks(self.masks.as_mut());
        if self.config.speculate && self.in_flight.is_none() {
            self.scheduler.await_decodes(self.masks.as_mut(), MASK_GRACE);
            drafts::propose(&mut self.scheduler, &cost, self.round_trips, self.draft_model.as_mut())?;
        }
        let budget = PrefillBudget {
            cost,
            step_seconds: self.step_seconds(&cost),
            prefill_tokens: self.config.prefill_tokens,
        };
        let mut plan = self.spare_plans.pop().unwrap_or_default();
        self.scheduler.plan(&budget, &mut self.step, &mut plan);
        self.transfer()?;
        if plan.has_pending_rows() {
            self.executor.forward(&self.step)?;
        }
        // Now that this pass is queued, a job's other choices can copy the last pages of the prompt that it computes.
        self.scheduler.copy_prompt_tails();
        // Logits that were saved for a late mask are sampled with this step, if that mask has arrived.
        self.scheduler.plan_restores(&self.step, &mut plan);
        self.transfer()?;
        if !plan.has_pending_rows() {
            self.spare_plans.push(plan);
            return Ok(None);
        }
        Ok(Some(plan))
    }

    /// Queues the copies that the scheduler has asked for.
    fn transfer(&mut self) -> Result<(), DeviceError> {
        self.offload()?;
        if !self.scheduler.transfers.is_empty() {
            self.executor.transfer(&self.scheduler.transfers)?;
            self.scheduler.transfers.clear();
        }
        Ok(())
    }

    /// Queues the step's next draws, after waiting at most `patience` for their grammar masks.
    fn sample(&mut self, plan: &mut StepPlan, patience: Duration) -> Result<(), DeviceError> {
        self.scheduler.await_draws(plan, self.masks.as_mut(), patience);
        self.scheduler.pick(plan, &mut self.picks, &mut self.executor)?;
        self.transfer()?;
        self.executor.sample(self.picks.as_slice())
    }

    /// Waits for a step's tokens and commits them. After each accepted draft it samples the same step again.
    fn finish_step(&mut self, mut plan: StepPlan) -> Result<(), DeviceError> {
        let mut busy = Duration::ZERO;
        for draw in 0.. {
            self.executor.wait(&mut self.readback)?;
            busy += self.readback.busy;
            if !std::mem::take(&mut self.was_idle) {
                self.output.idle += self.readback.idle;
                self.time_round_trip(&plan, draw);
            }
            self.scheduler.commit(&mut plan, &mut self.readback, self.executor.pooled_head());
            self.scheduler.request_masks(self.masks.as_mut());
            if !plan.has_pending_rows() {
                break;
            }
            self.sample(&mut plan, MASK_GRACE)?;
        }
        self.scheduler.finish_step();
        if plan.shape.tokens > 0 {
            self.cost_model.observe(&plan.shape, plan.adapter_work, busy.as_secs_f64());
        }
        self.output.busy += busy;
        self.output.drafts += plan.drafts;
        self.output.accepted_drafts += plan.accepted_drafts;
        self.spare_plans.push(plan);
        Ok(())
    }

    /// Learns what drafts cost beyond their arithmetic, from the readback of the step's draw number `draw`, counted
    /// from 0.
    fn time_round_trip(&mut self, plan: &StepPlan, draw: usize) {
        let Readback { busy, idle, .. } = self.readback;
        match (plan.drafts, draw) {
            (0, _) => self.round_trips.decay(),
            // Without step-ahead the device idles before every step, with drafts or without.
            (_, 0) if !self.config.step_ahead => {}
            (_, 0) => self.round_trips.observe_restart(idle),
            _ => self.round_trips.observe_redraw(busy + idle),
        }
    }

    /// Takes what has happened since the last call.
    pub fn take_output(&mut self) -> EngineOutput {
        EngineOutput {
            reports: std::mem::take(&mut self.scheduler.reports),
            pages: std::mem::take(&mut self.scheduler.pool.events),
            loads: std::mem::take(&mut self.scheduler.loads),
            adapter_loads: std::mem::take(&mut self.scheduler.adapters.loads),
            images: self.scheduler.tile_queue.as_mut().map(TileQueue::take_output).unwrap_or_default(),
            ..std::mem::take(&mut self.output)
        }
    }

    /// The load now.
    pub fn load(&self) -> Load {
        let cost = self.cost_model.cost();
        Load {
            classes: self.scheduler.backlog(&cost),
            used_pages: self.scheduler.pool.used() as u32,
            cached_pages: self.scheduler.pool.cached() as u32,
            preemptions: self.scheduler.preemptions,
            cost,
            step_seconds: self.step_seconds(&cost),
            encoder_cost: self.scheduler.tile_queue.as_ref().map(TileQueue::cost).unwrap_or_default(),
            ..Load::default()
        }
    }

    /// The pages that can be shared now, named as in a [`PageEvent`].
    pub fn shareable_pages(&self) -> impl Iterator<Item = u64> {
        self.scheduler.pool.reported()
    }
}
