//! Marks which revisions of a model are full, and spills waiting requests from those to a revision with room.

use std::time::Duration;

use tokio::time::Instant;

use super::FleetState;

/// A review scans the queues, so it runs at this interval and not for every event.
const REVIEW_EVERY: Duration = Duration::from_millis(20);

impl FleetState {
    pub(super) fn review_spills(&mut self, now: Instant) {
        if self.publisher.alternatives.is_empty() || now < self.next_spill {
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
        // A request spills by failing with an error that makes its call try another revision.
        self.carry_out_decisions(now);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use baton_core::{Job, JobSpec, ModelCard, PageHash, Pooling, Priority, Task, TokenId};
    use baton_dispatch::Config;

    use super::*;
    use crate::fleet::simulation::text_model;
    use crate::fleet::testing::{link, submission};
    use crate::fleet::{Fleet, FleetTask};
    use crate::telemetry::Metrics;

    fn card(revision: usize) -> ModelCard {
        ModelCard {
            name: "model".into(),
            revision: revision.to_string(),
            context_length: 64,
            vocab_size: 8,
            ..ModelCard::default()
        }
    }

    fn job(card: &ModelCard) -> Job {
        let spec = JobSpec {
            prompt: vec![TokenId(1)],
            cache_root: PageHash::root("", ""),
            media: Vec::new(),
            adapter: None,
            priority: Priority::Standard,
            task: Task::Embed(Pooling::Last),
        };
        Job::new(spec, card).unwrap()
    }

    fn take_order(task: &mut FleetTask, now: Instant) {
        let order = task.orders.try_recv().unwrap();
        task.state.handle_order(now, order);
        task.state.decide(now);
    }

    #[test]
    fn rare_requests_that_start_at_once_do_not_make_their_revision_full() {
        let mut now = Instant::now();
        let (metrics, _registry) = Metrics::new();
        let (fleet, mut task) = Fleet::new(Config::default(), Arc::clone(&metrics), now).unwrap();
        for index in 0..2 {
            link(&mut task.state, now, index, card(index), text_model());
        }
        let preferred = fleet.catalog().borrow().find("model", "").unwrap();

        // Each request ends before the next review is due, so every review sees one arrive.
        for _ in 0..3 {
            let handle = fleet.submit(submission(job(&preferred.card), &preferred, &metrics, now, None));
            take_order(&mut task, now);
            assert!(!preferred.is_full());
            drop(handle);
            take_order(&mut task, now);
            now += Duration::from_secs(1);
        }
    }
}
