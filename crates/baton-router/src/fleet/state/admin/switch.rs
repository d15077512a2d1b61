//! Tracks one worker's switch to new weights. The worker ends its link when it has switched, so this outlives
//! the link.

use std::net::SocketAddr;
use std::time::Duration;

use baton_core::{Error, Reason, Result};
use baton_dispatch::WorkerId;
use baton_proto::link::Checkpoint;
use baton_proto::link::wire::admin_command::Kind;
use tokio::time::Instant;

use crate::fleet::FleetState;
use crate::fleet::worker::AnswerReceiver;
use crate::fleet::workers::Workers;

/// A switching worker whose link has ended is awaited for this long or for `worker-wait-seconds`, whichever
/// is longer.
const MIN_RELINK_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Switch {
    pub(super) model: String,
    checkpoint: Checkpoint,
    /// The link on which the switch was requested. `instance` identifies the worker's process at that time.
    link: WorkerId,
    instance: u64,
    answer: AnswerReceiver,
    /// Whether an operator had already drained the worker. If so, its draining is no sign that the switch is
    /// still running.
    was_draining: bool,
    /// When to stop waiting for the worker. Set while it has no link.
    pub(super) given_up_at: Option<Instant>,
}

impl Switch {
    /// How the switch ended, or `None` while it is under way.
    fn outcome(
        &mut self,
        now: Instant,
        address: SocketAddr,
        workers: &Workers,
        wait: Duration,
    ) -> Option<Result<()>> {
        if let Ok(answer) = self.answer.try_recv() {
            return Some(answer.map(drop));
        }
        let unavailable = |cause: &str| Some(Err(Error::new(Reason::Unavailable, cause)));
        let Some((link, worker)) = workers.at(address) else {
            let given_up_at = *self.given_up_at.get_or_insert(now + wait);
            return if now < given_up_at { None } else { unavailable("it was lost, and has not come back") };
        };
        self.given_up_at = None;
        if link == self.link {
            None
        } else if worker.hello.card.revision == self.checkpoint.revision {
            Some(Ok(()))
        } else if worker.hello.instance != self.instance {
            unavailable("it came back with other weights, so it has died or been switched by another router")
        } else if worker.hello.draining && !self.was_draining {
            // Only the link broke, and the worker is still switching.
            None
        } else {
            unavailable("its link broke, and it has its old weights")
        }
    }
}

impl FleetState {
    pub(super) fn begin_switch(&mut self, now: Instant, id: WorkerId, checkpoint: Checkpoint) {
        let Some(worker) = self.workers.linked.get_mut(&id) else { return };
        let switch = Switch {
            model: worker.hello.card.name.clone(),
            answer: worker.send_admin_command(Kind::SwitchTo(checkpoint.clone().into())),
            checkpoint,
            link: id,
            instance: worker.hello.instance,
            was_draining: worker.hello.draining,
            given_up_at: None,
        };
        self.admin.switches.insert(worker.address, switch);
        self.dispatcher.set_switching(now - self.epoch, id, true);
    }

    pub(super) fn advance_switches(&mut self, now: Instant) {
        let wait = MIN_RELINK_WAIT.max(self.dispatcher.worker_wait());
        for (address, mut switch) in std::mem::take(&mut self.admin.switches) {
            match switch.outcome(now, address, &self.workers, wait) {
                Some(outcome) => self.end_switch(now, address, switch, outcome),
                None => {
                    self.admin.switches.insert(address, switch);
                }
            }
        }
    }

    fn end_switch(&mut self, now: Instant, address: SocketAddr, switch: Switch, outcome: Result<()>) {
        let Switch { model, checkpoint, link, .. } = switch;
        self.dispatcher.set_switching(now - self.epoch, link, false);
        match &outcome {
            Ok(()) => {
                tracing::info!(%model, "the worker at {address} has the revision {}", checkpoint.revision);
                self.admin.forget_attempts(&model, address);
                // A worker that already had the revision keeps its link, and so sends no new hello with the
                // update's timestamp.
                if let Some(worker) = self.workers.linked.get_mut(&link) {
                    worker.hello.switched_to = Some(checkpoint);
                    self.admin.note_switch(&worker.hello);
                    self.publish_catalog(now);
                }
            }
            Err(error) => tracing::warn!(%model, "the worker at {address} did not switch: {error}"),
        }
        self.admin.needs_review = true;
        self.report_switch(address, outcome);
    }
}
