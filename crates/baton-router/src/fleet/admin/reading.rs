//! Has workers read one source before anything changes.

use std::net::SocketAddr;

use baton_core::{Error, Reason, Result};
use baton_dispatch::WorkerId;
use baton_proto::link::Found;
use baton_proto::link::wire::admin_command::Kind;
use tokio::sync::oneshot::error::TryRecvError;

use crate::fleet::workers::{AnswerReceiver, Workers};

/// The most bytes of a source.
const SOURCE_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Subject {
    Adapter,
    Checkpoint,
}

/// One worker reads first. That settles which commit a hub id stands for, and spares the rest a bad source.
pub(super) struct Reading {
    subject: Subject,
    source: String,
    unasked: Vec<WorkerId>,
    awaited: Vec<Question>,
    answers: Vec<Read>,
}

struct Question {
    address: SocketAddr,
    answer: AnswerReceiver,
}

/// What one worker found.
pub(super) struct Read {
    pub(super) address: SocketAddr,
    pub(super) outcome: Result<Found>,
}

impl Reading {
    pub(super) fn new(subject: Subject, source: String, readers: Vec<WorkerId>) -> Result<Self> {
        if source.is_empty() || source.len() > SOURCE_BYTES {
            return Err(Error::invalid(format!(
                "source has {} bytes; it must be a path or a hub id of 1 to {SOURCE_BYTES}",
                source.len()
            )));
        }
        Ok(Self { subject, source, unasked: readers, awaited: Vec::new(), answers: Vec::new() })
    }

    /// The answers, once all have come. A worker whose link has ended gives none.
    pub(super) fn advance(&mut self, workers: &mut Workers) -> Option<Vec<Read>> {
        self.awaited.retain_mut(|Question { address, answer }| match answer.try_recv() {
            Ok(outcome) => {
                self.answers.push(Read { address: *address, outcome });
                false
            }
            Err(error) => error == TryRecvError::Empty,
        });
        while self.awaited.is_empty() {
            if self.unasked.is_empty() || self.is_in_vain() {
                return Some(std::mem::take(&mut self.answers));
            }
            self.ask_next(workers);
        }
        None
    }

    /// An adapter needs only one worker that may read it, and a checkpoint needs them all.
    fn is_in_vain(&self) -> bool {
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
            let answer = worker.ask(match self.subject {
                Subject::Adapter => Kind::ReadAdapter(source.clone()),
                Subject::Checkpoint => Kind::ReadCheckpoint(source.clone()),
            });
            self.awaited.push(Question { address: worker.address, answer });
        }
    }
}

/// The error of a reading that no worker answered.
pub(super) fn unanswered() -> Error {
    Error::new(Reason::Unavailable, "the links to the workers ended while they read the source; call again")
}
