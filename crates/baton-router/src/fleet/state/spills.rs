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
        // The dispatcher has failed the requests that spill.
        self.carry_out_decisions(now);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use baton_core::{Capacity, Job, JobSpec, ModelCard, PageHash, Pooling, Priority, Task, TokenId};
    use baton_dispatch::{Config, Request};
    use baton_proto::link::Hello;
    use tokio::sync::{mpsc, oneshot};

    use super::*;
    use crate::fleet::simulation::{address, text_model};
    use crate::fleet::{Fleet, FleetTask, LinkEvent, ServedModel, Submission, Worker};
    use crate::memory::Budget;
    use crate::telemetry::{CallLog, Metrics, Operation, RequestRecord};

    fn link(task: &mut FleetTask, now: Instant, index: usize) {
        let card = ModelCard {
            name: "model".into(),
            revision: index.to_string(),
            context_length: 64,
            vocab_size: 8,
            ..ModelCard::default()
        };
        let capacity = Capacity { page_tokens: 16, pages: 64, slots: 8, step_tokens: 64 };
        let hello = Hello { instance: index as u64, card, capacity, ..Hello::default() };
        let worker = Worker::new(address(index), hello, text_model(), mpsc::unbounded_channel().0);
        task.state.handle_link_event(now, LinkEvent::Linked(Box::new(worker), oneshot::channel().0));
    }

    fn submission(model: &ServedModel, metrics: &Arc<Metrics>, now: Instant) -> Submission {
        let spec = JobSpec {
            prompt: vec![TokenId(1)],
            cache_root: PageHash::root("", ""),
            media: Vec::new(),
            adapter: None,
            priority: Priority::Standard,
            task: Task::Embed(Pooling::Last),
        };
        let job = Job::new(spec, &model.card).unwrap();
        let log = Arc::new(CallLog::new(Arc::clone(metrics), now, "", None));
        let account = Budget::new(1 << 20, Default::default()).open();
        Submission {
            request: Request::new(&job, &model.card.revision, model.page_tokens),
            job,
            deadline: None,
            request_id: String::new(),
            record: RequestRecord::begin(log, account, None, Operation::TextCompletion, None),
            metrics: Arc::clone(&model.metrics),
            max_unread: 1,
        }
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
        link(&mut task, now, 0);
        link(&mut task, now, 1);
        let preferred = fleet.catalog().borrow().find("model", "").unwrap();

        // Each request ends before the next review is due, so every review sees one arrive.
        for _ in 0..3 {
            let handle = fleet.submit(submission(&preferred, &metrics, now));
            take_order(&mut task, now);
            assert!(!preferred.is_full());
            drop(handle);
            take_order(&mut task, now);
            now += Duration::from_secs(1);
        }
    }
}
