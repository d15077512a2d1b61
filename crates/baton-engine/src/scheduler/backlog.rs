//! The scheduler's part of the load that a worker reports to routers.

use std::collections::HashSet;

use baton_core::{Backlog, StepCost};

use super::adapters::AdapterWait;
use super::{Scheduler, WaitingSequence};
use crate::sequence::{Sequence, Work};

impl Scheduler {
    /// The work in each priority class, lowest first.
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
            let class = &mut classes[runner.sequence.priority as usize];
            let length = runner.sequence.text.len();
            class.running += 1;
            class.context_tokens += length.min(cost.wide.reach()) as u64;
            let loaded = runner.loading.as_ref().map(|loading| loading.hit * self.paging.page_tokens());
            let done = loaded.unwrap_or(runner.planned);
            if length > done + 1 {
                class.prefill_seconds += cost.prefill_seconds(done, length - done);
            }
            class.prefill_seconds += encoder_seconds(&runner.sequence, done);
        }
        // An input to embed leaves its slot within a step or two. So while only such inputs run, one more for each slot
        // may wait without counting as blocked.
        let has_short_line = (1..=self.capacity.slots as usize).contains(&self.waiting.len())
            && self.runners().all(|(_, runner)| matches!(runner.sequence.work, Work::Embed(_)));
        for WaitingSequence { sequence, expected_hit, follows, lacks_memory, adapter_wait, .. } in
            &self.waiting
        {
            let class = &mut classes[sequence.priority as usize];
            class.waiting += 1;
            // Other jobs may overtake a waiter that lacks host memory or an adapter slot, so it must not make the
            // worker look full.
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
