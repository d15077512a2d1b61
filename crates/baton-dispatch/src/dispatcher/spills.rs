//! A model with several revisions. Unpinned requests all go to the preferred one, and spill to another when it is full.

use std::time::Duration;

use baton_core::{Error, Reason};

use super::Dispatcher;
use crate::revision::RevisionState;

/// A revision is full once requests have had to wait for it for this long, so that a short burst stays together.
const FULL_AFTER: Duration = Duration::from_millis(250);
/// A revision is also full if each of its workers runs this many sequences, and [`CROWDING`] times as many as a
/// worker of another revision. Otherwise the first worker of a rolling upgrade would fill all its slots beside idle
/// workers.
const MANY_SEQUENCES: f64 = 32.0;
const CROWDING: f64 = 2.0;

/// The error that sends an unpinned request to another revision. No caller sees it.
pub fn spilled() -> Error {
    Error::new(Reason::RevisionNotFound, "the request's revision is full; send it again")
}

impl Dispatcher {
    /// Given the `names` of one model's ready revisions, says which of them are full.
    ///
    /// A waiting request that [may spill](crate::Request::may_spill) fails with [`spilled`] if another revision would
    /// serve it better. The time that this takes grows with the queues.
    pub fn spill(&mut self, now: Duration, names: &[&str]) -> Vec<bool> {
        for revision in self.revisions.values_mut().filter(|revision| names.contains(&revision.name.as_str()))
        {
            revision.review_backlog(now);
        }
        let revisions: Vec<_> = names.iter().map(|name| self.find_revision(name)).collect();
        let fewest = revisions
            .iter()
            .flatten()
            .map(|revision| revision.fewest_sequences())
            .fold(f64::INFINITY, f64::min);
        let is_full = |revision: &RevisionState| {
            revision.backed_up_since.is_some_and(|since| since + FULL_AFTER <= now)
                || revision.fewest_sequences() >= MANY_SEQUENCES.max(CROWDING * fewest)
        };
        let with_room: Vec<_> = revisions.iter().flatten().filter(|revision| !is_full(revision)).collect();

        let mut spilling = Vec::new();
        for revision in revisions.iter().flatten() {
            let is_full = is_full(revision);
            for entry in revision.queued().filter(|entry| entry.request.may_spill && !entry.has_begun()) {
                let has_better = match entry.stranded_since {
                    Some(_) => revisions
                        .iter()
                        .flatten()
                        .any(|other| other.id != revision.id && other.can_take(&entry.request)),
                    None => is_full && with_room.iter().any(|other| other.can_take(&entry.request)),
                };
                spilling.extend(has_better.then(|| revision.ticket(entry.place.serial)));
            }
        }
        let full = revisions.iter().map(|revision| revision.is_none_or(is_full)).collect();
        for ticket in spilling {
            self.fail(ticket, spilled());
        }
        full
    }

    fn find_revision(&self, name: &str) -> Option<&RevisionState> {
        self.revisions.values().find(|revision| revision.name == name)
    }
}
