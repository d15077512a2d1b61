//! Gives runners the features of their images, and shares the device's time between steps and the encoder's slices.
//!
//! A sequence with images is admitted like any other, and gets rows up to the first tile whose features it lacks.

use std::cmp::Reverse;

use baton_core::{Error, Priority, SlotId, StepCost, StepShape};

use super::{MOST_STEPS_PASSED_OVER, RunningSequence, Scheduler};
use crate::DeviceError;
use crate::images::{ImageKey, TileRequest};

/// A runner's tile goes first once the encoder has finished this many tiles ahead of it for higher classes.
const MOST_TILES_PASSED_OVER: u32 = 64;
/// The least length of a slice while nothing else could run. A job that arrives meanwhile waits for its end.
const LONE_SLICE_SECONDS: f64 = 0.25;

/// Whose turn it is on the device: the image encoder's or the language model's.
#[derive(Default)]
pub(super) struct EncoderTurns {
    /// Set while a slice can run: the highest class that waits for a tile.
    pub(super) class: Option<Priority>,
    /// How often the language model has had its turn since the last slice.
    steps_since_slice: u64,
    /// The time of the last slice. The next step is shortened by it, and then it is reset to 0.
    pub(super) slice_seconds: f64,
}

impl RunningSequence {
    fn tile_request(&self) -> Option<TileRequest<'_>> {
        let images = self
            .sequence
            .layout
            .images()
            .filter(|_| self.pause.is_none() && self.tiles.first_missing < usize::MAX)?;
        Some(TileRequest { priority: self.sequence.priority, images, held: &self.tiles })
    }

    /// Whether all that keeps it from having a row is its next tile.
    pub(super) fn awaits_tile(&self) -> bool {
        self.pause.is_none() && self.tiles.first_missing <= self.planned
    }
}

impl Scheduler {
    /// Gives runners the cached features of their next tiles, and queues the other tiles for the encoder.
    pub(crate) fn provide_tiles(&mut self) {
        let Some(queue) = &mut self.tile_queue else { return };
        for slot in &self.running {
            let Some(runner) = self.runners[slot.index()].as_mut().filter(|runner| runner.pause.is_none())
            else {
                continue;
            };
            if let Some(images) = runner.sequence.layout.images() {
                queue.refill(&mut runner.tiles, images, runner.planned);
            }
        }
        let runners = self.running.iter().filter_map(|slot| self.runners[slot.index()].as_ref());
        let mut waiting: Vec<&RunningSequence> =
            runners.filter(|runner| runner.tile_request().is_some()).collect();
        waiting.sort_by_key(|RunningSequence { sequence, passed_by_tiles, .. }| {
            (*passed_by_tiles < MOST_TILES_PASSED_OVER, Reverse(sequence.priority), sequence.id)
        });
        let requests: Vec<TileRequest> =
            waiting.into_iter().filter_map(RunningSequence::tile_request).collect();
        queue.plan(&requests);
        self.turns.class =
            requests.iter().map(|request| request.priority).max().filter(|_| queue.can_encode());
    }

    /// Fails every job that waits for an image which cannot be decoded.
    pub(crate) fn fail_image(&mut self, image: ImageKey, error: &Error) {
        let find = |(_, runner): (_, &RunningSequence)| {
            let tiles = runner.tile_request()?.images.tiles_from(runner.tiles.first_missing);
            Some((runner.sequence.job, tiles.iter().find(|tile| tile.key.image == image)?.media))
        };
        loop {
            let Some((job, place)) = self.runners().find_map(find) else { return };
            let message = format!("image {} of the prompt: {}", place + 1, error.message);
            self.fail(job, Error::new(error.reason, message));
        }
    }

    /// The highest class that has enough prefill ready to justify a step of `seconds`.
    ///
    /// A prompt that waits for more tiles counts only once it can fill the step. Otherwise each tile would cost a
    /// reading of the weights.
    pub(super) fn class_of_due_prefill(&self, cost: &StepCost, seconds: f64) -> Option<Priority> {
        let is_due = |&(slot, runner): &(SlotId, &RunningSequence)| {
            let tokens = runner.ready_with_features();
            tokens == runner.ready_tokens()
                || tokens >= self.capacity.step_tokens as usize
                || cost.prefill_seconds(runner.planned, tokens) >= seconds
                || self.has_follower_within(slot, runner.planned + tokens)
        };
        let prefilling = self.runners().filter(|(_, runner)| runner.ready_tokens() > 1);
        prefilling.filter(is_due).map(|(_, runner)| runner.sequence.priority).max()
    }

    /// Whether a waiter could start once the runner in `slot` has computed the positions up to `end`.
    fn has_follower_within(&self, slot: SlotId, end: usize) -> bool {
        self.waiting.iter().any(|waiter| {
            waiter.follows.is_some_and(|producer| producer.slot == slot)
                && waiter.expected_hit * self.paging.page_tokens() <= end
        })
    }

    /// The length of the slice that should come before the next step, if one should. `step_seconds` is the time that
    /// the two may take together while sequences decode.
    pub(crate) fn encoder_seconds_due(&self, cost: &StepCost, step_seconds: f64) -> Option<f64> {
        let class = self.turns.class?;
        let prefill = self.class_of_due_prefill(cost, step_seconds);
        if prefill > Some(class) && self.turns.steps_since_slice < MOST_STEPS_PASSED_OVER {
            return None;
        }
        let mut decodes = StepShape::default();
        for (_, runner) in self.runners().filter(|(_, runner)| runner.ready_tokens() == 1) {
            cost.add_row(&mut decodes, runner.planned, 1, 1);
        }
        let is_shared = prefill >= Some(class);
        if decodes.rows == 0 {
            return Some(if is_shared { step_seconds } else { step_seconds.max(LONE_SLICE_SECONDS) });
        }
        // Like prefill, the encoder keeps a share even when the decodes alone fill the step.
        let decoding = cost.seconds(&decodes);
        let room = (step_seconds - decoding).max(decoding / 3.0);
        Some(if is_shared { room / 2.0 } else { room })
    }

    /// Whether the language model has had its turn since the last slice.
    pub(crate) fn is_encoders_turn(&self) -> bool {
        self.turns.steps_since_slice > 0
    }

    pub(crate) fn end_models_turn(&mut self) {
        self.turns.steps_since_slice += 1;
        self.turns.slice_seconds = 0.0;
    }

    /// Runs the slice that [`Self::encoder_seconds_due`] has called for.
    pub(crate) fn run_image_encoder(&mut self, seconds: f64) -> Result<(), DeviceError> {
        let queue = self.tile_queue.as_mut().expect("only an engine with an encoder has slices");
        let progress = queue.encode(seconds)?;
        self.turns.steps_since_slice = 0;
        self.turns.slice_seconds = progress.seconds;
        if progress.has_ended {
            let class = self.turns.class;
            let is_passed = |runner: &&mut RunningSequence| {
                runner.tile_request().is_some_and(|request| Some(request.priority) < class)
            };
            for runner in self.runners_mut().filter(is_passed) {
                runner.passed_by_tiles += 1;
            }
        }
        Ok(())
    }
}
