//! UpdateWeights: has the workers of a model check a checkpoint, and then switch to it one after another.

use std::net::SocketAddr;

use baton_core::{Error, Reason, Result};
use baton_proto::link::{Checkpoint, Found, Version};
use baton_proto::v1::{UpdateWeightsRequest, UpdateWeightsResponse};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::source_check::{SourceCheck, Subject, WorkerAnswer, unanswered};
use crate::fleet::FleetState;

/// The most workers that an error names.
const MAX_NAMED_WORKERS: usize = 8;

pub(in crate::fleet) enum UpdateEvent {
    Progress(UpdateWeightsResponse),
    Ended(Result<()>),
}

/// Closed when the caller cancels the update.
pub(in crate::fleet) type ProgressSender = mpsc::UnboundedSender<UpdateEvent>;

pub(super) struct WeightsUpdate {
    pub(super) model: String,
    unix_micros: u64,
    stage: Stage,
    /// The worker whose switch the update is waiting for.
    step: Option<UpdateStep>,
    progress: ProgressSender,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct UpdateStep {
    /// Steps sort by these fields. A draining worker comes last, since it may be about to exit.
    is_draining: bool,
    /// False if the worker already has the revision. It then only records the update's timestamp, which makes
    /// the revision the preferred one.
    moves: bool,
    address: SocketAddr,
}

enum Stage {
    Checking(SourceCheck),
    Switching(Checkpoint),
}

impl FleetState {
    pub(super) fn begin_update(
        &mut self,
        request: UpdateWeightsRequest,
        progress: ProgressSender,
        unix_micros: u64,
    ) {
        let UpdateWeightsRequest { model, source } = request;
        self.drop_cancelled_updates();
        let checked = self.base_model_name("model", &model).and_then(|model| {
            if self.admin.updates.iter().any(|update| update.model == model) {
                let message = format!("an update of {model:?} is under way; call again once it has ended");
                return Err(Error::new(Reason::Unavailable, message));
            }
            self.check_versions(&model)?;
            let readers = self.workers.of_model(&model).map(|(id, _)| id).collect();
            Ok((model, Stage::Checking(SourceCheck::new(Subject::Checkpoint, source, readers)?)))
        });
        match checked {
            Ok((model, stage)) => {
                self.admin.updates.push(WeightsUpdate { model, unix_micros, stage, step: None, progress })
            }
            Err(error) => {
                progress.send(UpdateEvent::Ended(Err(error))).ok();
            }
        }
    }

    pub(super) fn advance_updates(&mut self, now: Instant) {
        self.drop_cancelled_updates();
        for mut update in std::mem::take(&mut self.admin.updates) {
            match self.advance_update(now, &mut update) {
                Ok(false) => self.admin.updates.push(update),
                ended => self.end_update(&update, ended.map(drop)),
            }
        }
    }

    /// Passes the outcome of a switch to the update that asked for it, if any did.
    pub(super) fn report_switch(&mut self, address: SocketAddr, outcome: Result<()>) {
        let has_asked = |update: &mut WeightsUpdate| update.step.is_some_and(|step| step.address == address);
        let Some(mut update) = self.admin.updates.extract_if(.., has_asked).next() else { return };
        if let Err(error) = outcome {
            let UpdateWeightsResponse { updated_workers, total_workers, .. } = self.progress_of(&update);
            let message = format!(
                "the worker at {address} did not switch: {error}; {updated_workers} of the {total_workers} linked \
                 workers have the new revision; call again to move the rest"
            );
            return self.end_update(&update, Err(Error::new(error.reason, message)));
        }
        if update.step.take().is_some_and(|step| step.moves) {
            let progress = UpdateWeightsResponse { worker: address.to_string(), ..self.progress_of(&update) };
            update.progress.send(UpdateEvent::Progress(progress)).ok();
        }
        self.admin.updates.push(update);
    }

    /// Forgets the updates whose callers have gone. A worker that is already switching finishes, and no other
    /// follows.
    fn drop_cancelled_updates(&mut self) {
        for update in self.admin.updates.extract_if(.., |update| update.progress.is_closed()) {
            tracing::warn!(model = %update.model, "the update was cancelled");
            self.admin.needs_review = true;
        }
    }

    /// Takes the update's next step. Returns whether every worker has the new revision.
    fn advance_update(&mut self, now: Instant, update: &mut WeightsUpdate) -> Result<bool> {
        if let Stage::Checking(source_check) = &mut update.stage {
            let Some(answers) = source_check.advance(&mut self.workers) else { return Ok(false) };
            let latest = self.admin.latest_checkpoint(&update.model).map_or(0, |latest| latest.stamp);
            let stamp = update.unix_micros.max(latest.saturating_add(1));
            update.stage = Stage::Switching(Checkpoint { stamp, ..agreed_checkpoint(&answers)? });
            update.progress.send(UpdateEvent::Progress(self.progress_of(update))).ok();
        }
        let Stage::Switching(checkpoint) = &update.stage else { return Ok(false) };
        let model = &update.model;
        if self.admin.switches.values().any(|switch| switch.model == *model) {
            return Ok(false);
        }
        if let Some(later) =
            self.admin.latest_checkpoint(model).filter(|latest| latest.stamp > checkpoint.stamp)
            && later.revision != checkpoint.revision
        {
            let message = format!("a later update, to {}, has taken this one's place", later.source);
            return Err(Error::new(Reason::Unavailable, message));
        }
        self.check_versions(model)?;

        let steps = self.workers.of_model(model).filter_map(|(id, worker)| {
            let moves = worker.hello.card.revision != checkpoint.revision;
            let step = UpdateStep { is_draining: worker.hello.draining, moves, address: worker.address };
            (moves || worker.switched_at() < checkpoint.stamp).then_some((step, id))
        });
        if let Some((step, id)) = steps.min() {
            update.step = Some(step);
            self.begin_switch(now, id, checkpoint.clone());
            return Ok(false);
        }
        if self.workers.of_model(model).next().is_none() {
            return Err(Error::new(Reason::Unavailable, "the model's workers were all lost; call again"));
        }
        self.admin.mark_update_complete(model);
        Ok(true)
    }

    fn end_update(&mut self, update: &WeightsUpdate, outcome: Result<()>) {
        match &outcome {
            Ok(()) => tracing::info!(model = %update.model, "the update is complete"),
            Err(error) => tracing::warn!(model = %update.model, "the update failed: {error}"),
        }
        update.progress.send(UpdateEvent::Ended(outcome)).ok();
        self.admin.needs_review = true;
    }

    fn check_versions(&self, model: &str) -> Result<()> {
        let old = self.workers.of_model(model).filter(|(_, worker)| worker.hello.version < Version::ADAPTERS);
        let old: Vec<_> = old.map(|(_, worker)| worker.address).collect();
        if old.is_empty() {
            return Ok(());
        }
        let message = format!("{} cannot switch weights without an upgrade to this release", named(&old));
        Err(Error::new(Reason::BadSource, message))
    }

    fn progress_of(&self, update: &WeightsUpdate) -> UpdateWeightsResponse {
        let mut progress = UpdateWeightsResponse::default();
        if let Stage::Switching(checkpoint) = &update.stage {
            progress.revision.clone_from(&checkpoint.revision);
        }
        for (_, worker) in self.workers.of_model(&update.model) {
            progress.updated_workers += u32::from(worker.hello.card.revision == progress.revision);
            progress.total_workers += 1;
        }
        progress
    }
}

/// The checkpoint that the workers have read, if all found the same revision.
fn agreed_checkpoint(answers: &[WorkerAnswer]) -> Result<Checkpoint> {
    let failed = answers.iter().filter_map(|answer| Some((answer.address, answer.outcome.as_ref().err()?)));
    let (addresses, errors): (Vec<_>, Vec<_>) = failed.unzip();
    if let Some(error) = errors.first() {
        let message = format!("{} cannot switch to the checkpoint, so none has: {error}", named(&addresses));
        return Err(Error::new(error.reason, message));
    }
    let mut found = answers.iter().filter_map(|answer| match &answer.outcome {
        Ok(Found::Checkpoint(checkpoint)) => Some((answer.address, checkpoint)),
        Ok(Found::Adapter(_)) | Err(_) => None,
    });
    let (first, checkpoint) = found.next().ok_or_else(unanswered)?;
    let unlike = found.filter(|(_, other)| other.revision != checkpoint.revision);
    let unlike: Vec<_> = unlike.map(|(address, _)| address).collect();
    if unlike.is_empty() {
        return Ok(checkpoint.clone());
    }
    let message = format!(
        "{} would get another revision from the source than the worker at {first}, so none has switched; \
         give them the same files and settings",
        named(&unlike)
    );
    Err(Error::new(Reason::BadSource, message))
}

/// Names some workers in a phrase such as "the workers at A, B and 3 more".
fn named(addresses: &[SocketAddr]) -> String {
    let listed: Vec<_> = addresses.iter().take(MAX_NAMED_WORKERS).map(ToString::to_string).collect();
    let listed = listed.join(", ");
    match addresses.len() {
        1 => format!("the worker at {listed}"),
        ..=MAX_NAMED_WORKERS => format!("the workers at {listed}"),
        count => format!("the workers at {listed} and {} more", count - MAX_NAMED_WORKERS),
    }
}
