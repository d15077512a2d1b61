//! Has workers read and check a source before anything changes.

use std::net::SocketAddr;

use baton_core::{Error, Reason, Result};
use baton_dispatch::WorkerId;
use baton_proto::link::Found;
use baton_proto::link::wire::admin_command::Kind;
use tokio::sync::oneshot::error::TryRecvError;

use crate::fleet::worker::AnswerReceiver;
use crate::fleet::workers::Workers;

/// The most bytes of a source.
const SOURCE_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Subject {
    Adapter,
    Checkpoint,
}

/// One worker reads the source first. That fixes which commit a hub id stands for, and spares the other
/// workers a bad source.
pub(super) struct SourceCheck {
    subject: Subject,
    source: String,
    unasked: Vec<WorkerId>,
    awaited: Vec<PendingAnswer>,
    answers: Vec<WorkerAnswer>,
}

struct PendingAnswer {
    address: SocketAddr,
    answer: AnswerReceiver,
}

/// What one worker found.
pub(super) struct WorkerAnswer {
    pub(super) address: SocketAddr,
    pub(super) outcome: Result<Found>,
}

impl SourceCheck {
    pub(super) fn new(subject: Subject, source: String, readers: Vec<WorkerId>) -> Result<Self> {
        if source.is_empty() || source.len() > SOURCE_BYTES {
            return Err(Error::invalid(format!(
                "source has {} bytes; it must be a path, a hub id or a bucket URL of 1 to {SOURCE_BYTES}",
                source.len()
            )));
        }
        Ok(Self { subject, source, unasked: readers, awaited: Vec::new(), answers: Vec::new() })
    }

    /// Collects answers and asks the next workers. Returns all answers once none is outstanding. A worker
    /// whose link has ended gives none.
    pub(super) fn advance(&mut self, workers: &mut Workers) -> Option<Vec<WorkerAnswer>> {
        self.awaited.retain_mut(|PendingAnswer { address, answer }| match answer.try_recv() {
            Ok(outcome) => {
                self.answers.push(WorkerAnswer { address: *address, outcome });
                false
            }
            Err(error) => error == TryRecvError::Empty,
        });
        while self.awaited.is_empty() {
            if self.unasked.is_empty() || self.has_failed() {
                return Some(std::mem::take(&mut self.answers));
            }
            self.ask_next(workers);
        }
        None
    }

    /// Whether the first answer makes it pointless to ask the rest. A checkpoint needs every worker, while an
    /// adapter needs only one that can read it.
    fn has_failed(&self) -> bool {
        let failure = self.answers.first().and_then(|read| read.outcome.as_ref().err());
        failure.is_some_and(|error| self.subject == Subject::Checkpoint || error.reason != Reason::BadSource)
    }

    fn ask_next(&mut self, workers: &mut Workers) {
        let source = match self.answers.first().map(|read| &read.outcome) {
            Some(Ok(Found::Adapter(adapter))) => &adapter.source,
            Some(Ok(Found::Checkpoint(checkpoint))) => &checkpoint.source,
            Some(Err(_)) | None => &self.source,
        };
        let count = if self.answers.is_empty() { 1 } else { self.unasked.len() };
        for id in self.unasked.drain(..count) {
            let Some(worker) = workers.linked.get_mut(&id) else { continue };
            let answer = worker.send_admin_command(match self.subject {
                Subject::Adapter => Kind::ReadAdapter(source.clone()),
                Subject::Checkpoint => Kind::ReadCheckpoint(source.clone()),
            });
            self.awaited.push(PendingAnswer { address: worker.address, answer });
        }
    }
}

/// The error of a check that no worker answered.
pub(super) fn unanswered() -> Error {
    Error::new(Reason::Unavailable, "the links to the workers ended while they read the source; call again")
}
