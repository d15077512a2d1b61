//! Marks which revisions of a model are full, and spills waiting requests from those to a revision with room.

use std::time::Duration;

use tokio::time::Instant;

use super::FleetState;

/// A review scans the queues, so it runs at this interval and not for every event.
const REVIEW_EVERY: Duration = Duration::from_millis(20);

impl FleetState {
    pub(super) fn review_spills(&mut self, now: Instant) {
        if now < self.next_spill {
            return;
        }
        self.next_spill = now + REVIEW_EVERY;
        for models in &self.publisher.alternatives {
            let revisions: Vec<_> = models.iter().map(|model| model.card.revision.as_str()).collect();
            let full = self.dispatcher.spill(now - self.epoch, &revisions);
            for (model, is_full) in models.iter().zip(full) {
                model.set_full(is_full);
            }
        }
    }
}
