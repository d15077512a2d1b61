//! Rows whose grammar mask is not ready when their step is sampled.
//!
//! Such a row's logits are saved on the device, and its sequence gets no rows until a later step samples them. The
//! draw is the same whenever it happens, so a slow grammar delays its own tokens but changes none.

use std::time::Duration;

use baton_core::SlotId;

use super::step_plan::PlannedRow;
use super::{Pause, RunningSequence, Scheduler, StepPlan};
use crate::{MaskRunner, Step, Transfer};

impl RunningSequence {
    /// Whether its next token can be drawn without waiting for a mask.
    pub(crate) fn has_mask(&self) -> bool {
        self.sequence.rules().is_none_or(|rules| rules.is_ready())
    }

    pub(super) fn can_restore_logits(&self) -> bool {
        self.pause == Some(Pause::Mask) && self.has_mask()
    }

    /// Pauses the runner until its mask is ready, and drops its drafts. Returns the copy that saves the logits of
    /// `output`.
    pub(super) fn keep_logits(&mut self, row: &mut PlannedRow, output: u32) -> Transfer {
        self.pause = Some(Pause::Mask);
        self.planned = self.sequence.text.len();
        self.drafts.clear();
        row.end = self.planned;
        row.outputs = 0..0;
        Transfer::KeepLogits { output, slot: row.slot }
    }
}

impl Scheduler {
    /// Starts the work on every mask that a runner now needs.
    pub(crate) fn request_masks(&mut self, masks: &mut dyn MaskRunner) {
        for slot in &self.running {
            let Some(RunningSequence { sequence, .. }) = &mut self.runners[slot.index()] else { continue };
            if let Some(task) = sequence.rules_mut().and_then(|rules| rules.mask_task()) {
                masks.spawn(sequence.job, sequence.priority, task);
            }
        }
    }

    /// Waits at most `patience` for the masks of the rows that this step samples.
    pub(crate) fn await_draws(&self, plan: &StepPlan, masks: &mut dyn MaskRunner, patience: Duration) {
        let drawing = plan.rows.iter().filter(|row| !row.outputs.is_empty());
        self.await_masks(drawing.map(|row| row.slot), masks, patience);
    }

    /// Waits at most `patience` for the masks of the runners that decode next.
    pub(crate) fn await_decodes(&self, masks: &mut dyn MaskRunner, patience: Duration) {
        let decoding = self.runners().filter(|(_, runner)| runner.ready_tokens() == 1);
        self.await_masks(decoding.map(|(slot, _)| slot), masks, patience);
    }

    fn await_masks(
        &self,
        slots: impl Iterator<Item = SlotId>,
        masks: &mut dyn MaskRunner,
        patience: Duration,
    ) {
        let mut runners = slots.filter_map(|slot| self.runner(slot)).peekable();
        let mut is_done = || {
            while runners.next_if(|runner| runner.has_mask()).is_some() {}
            runners.peek().is_none()
        };
        if !is_done() {
            masks.wait(&mut is_done, patience);
        }
    }

    /// Waits at most `patience` for any late mask. Call it only when there is nothing else to do.
    pub(crate) fn await_late_mask(&self, masks: &mut dyn MaskRunner, patience: Duration) {
        if self.runners().any(|(_, runner)| runner.pause == Some(Pause::Mask)) {
            masks.wait(&mut || self.runners().any(|(_, runner)| runner.can_restore_logits()), patience);
        }
    }

    /// Adds a row for each of the plan's `restored` slots, after the step's forward pass is queued. Such a row
    /// computes nothing, and draws from its saved logits.
    pub(crate) fn plan_restores(&mut self, step: &Step, plan: &mut StepPlan) {
        for (output, &slot) in (step.outputs.len() as u32..).zip(&plan.restored) {
            let runner = self.runners[slot.index()].as_mut().expect("planning takes no runner off its slot");
            runner.pause = None;
            runner.queue(runner.planned, self.planned_steps);
            let hidden = step.hidden.len()..step.hidden.len();
            plan.rows.push(PlannedRow {
                slot,
                end: runner.planned,
                outputs: output..output + 1,
                hidden,
                picks: 0..0,
            });
            self.transfers.push(Transfer::RestoreLogits { slot, output });
        }
    }
}
