//! Whether a revision is so busy that unpinned requests should go to another revision of its model.

use std::time::Duration;

use baton_core::Priority;

use super::RevisionState;
use super::entry::RequestEntry;
use crate::Request;

impl RevisionState {
    pub(crate) fn queued(&self) -> impl Iterator<Item = &RequestEntry> {
        let places = self.queue.classes().iter().flat_map(|class| class.places());
        places.filter_map(|place| self.entries.get(&place.serial))
    }

    /// Updates [`Self::backed_up_since`].
    pub(crate) fn review_backlog(&mut self, now: Duration) {
        let has_room =
            self.workers().any(|worker| !worker.draining && worker.load_summary.has_room(Priority::Standard));
        let is_backed_up =
            !has_room || self.queued().any(|entry| !entry.has_begun() && entry.stranded_since.is_none());
        self.backed_up_since = is_backed_up.then(|| self.backed_up_since.unwrap_or(now));
    }

    /// The number of sequences on the revision's quietest worker that keeps its generations.
    pub(crate) fn fewest_sequences(&self) -> f64 {
        let keeping = self.workers().filter(|worker| !worker.draining && !worker.hands_off);
        keeping.map(|worker| worker.load_summary.running).fold(f64::INFINITY, f64::min)
    }

    pub(crate) fn can_take(&self, request: &Request) -> bool {
        self.workers().any(|worker| worker.can_take(request))
    }
}
