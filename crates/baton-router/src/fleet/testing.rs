//! What the fleet's tests use in place of a link and of a call.

use std::sync::Arc;

use baton_core::{Capacity, Job, ModelCard};
use baton_dispatch::{Request, WorkerId};
use baton_proto::link::Hello;
use baton_text::TextModel;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::simulation::address;
use super::{FleetState, LinkEvent, ServedModel, Submission, Worker};
use crate::memory::Budget;
use crate::telemetry::{CallLog, Metrics, Operation, RequestRecord};

/// Links an idle worker that never answers.
pub(super) fn link(
    state: &mut FleetState,
    now: Instant,
    index: usize,
    card: ModelCard,
    text: Arc<TextModel>,
) -> WorkerId {
    let capacity = Capacity { page_tokens: 16, pages: 64, slots: 8, step_tokens: 64 };
    let hello = Hello { instance: index as u64, card, capacity, ..Hello::default() };
    let worker = Worker::new(address(index), hello, text, mpsc::unbounded_channel().0);
    let (reply, mut id) = oneshot::channel();
    state.handle_link_event(now, LinkEvent::Linked(Box::new(worker), reply));
    id.try_recv().unwrap()
}

pub(super) fn submission(
    job: Job,
    model: &ServedModel,
    metrics: &Arc<Metrics>,
    now: Instant,
    deadline: Option<Instant>,
) -> Submission {
    let log = Arc::new(CallLog::new(Arc::clone(metrics), now, "", None));
    let account = Budget::new(1 << 30, Default::default()).open();
    Submission {
        request: Request::new(&job, &model.card.revision, model.page_tokens),
        job,
        deadline,
        request_id: String::new(),
        record: RequestRecord::begin(log, account, deadline, Operation::TextCompletion, None),
        metrics: Arc::clone(&model.metrics),
        max_unread: 12,
    }
}
