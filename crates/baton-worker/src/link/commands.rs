//! Turns the commands of one link into the driver's events.

use std::collections::HashMap;
use std::sync::Arc;

use baton_core::{Error, JobSpec, Reason, Task};
use baton_engine::JobKey;
use baton_proto::link::wire;
use baton_proto::link::wire::admin_command::Kind;
use baton_proto::link::wire::link_request::Command;
use baton_proto::link::{IncomingFiles, Peer, Version};
use tokio::task::{AbortHandle, JoinSet};
use tonic::Streaming;

use super::Backend;
use super::job_tracker::JobTracker;
use crate::driver::{AdapterEvent, Event, SwitchEvent};
use crate::prepare::{self, NotPrepared, Prepared, Preparer};

/// Reads one link's commands. Dropping it tells the driver that the link has ended.
pub(super) struct CommandReader {
    backend: Arc<Backend>,
    /// Belongs to the revision that was served when the link began. A switch of weights ends the link, and the driver
    /// then drops any job that was prepared for the old revision.
    preparer: Arc<Preparer>,
    link: u64,
    tracker: JobTracker,
    preparing: JoinSet<(StartedJob, Result<Prepared, NotPrepared>)>,
    /// Each job's task in `preparing`, by job id. Cancelling a job removes its entry.
    jobs: HashMap<u64, AbortHandle>,
    files: IncomingFiles,
}

/// The parts of a start that the driver needs beside the prepared job.
#[derive(Clone, Copy)]
struct StartedJob {
    key: JobKey,
    even_if_draining: bool,
    peer: Option<Peer>,
}

impl StartedJob {
    fn event(self, prepared: Result<Prepared, NotPrepared>) -> Event {
        Event::Start { key: self.key, prepared, even_if_draining: self.even_if_draining, peer: self.peer }
    }
}

impl CommandReader {
    pub(super) fn new(backend: Arc<Backend>, link: u64, tracker: JobTracker) -> Self {
        Self {
            preparer: backend.preparer(),
            backend,
            link,
            tracker,
            preparing: JoinSet::new(),
            jobs: HashMap::new(),
            files: IncomingFiles::default(),
        }
    }

    pub(super) async fn read(mut self, mut commands: Streaming<wire::LinkRequest>) {
        loop {
            tokio::select! {
                message = commands.message() => match message {
                    Ok(Some(wire::LinkRequest { command: Some(command) })) => self.handle_command(command),
                    // An unknown command means a broken router, since even a newer one sends only what the hello
                    // allows.
                    Ok(Some(_)) | Ok(None) | Err(_) => break,
                },
                Some(joined) = self.preparing.join_next() => {
                    if let Ok((job, prepared)) = joined
                        && self.jobs.remove(&job.key.id).is_some()
                    {
                        self.backend.send_event(job.event(prepared));
                    }
                }
            }
        }
    }

    fn key(&self, id: u64) -> JobKey {
        JobKey { link: self.link, id }
    }

    /// Takes the job out of a start. It refuses an embedding job from a router that predates embedding models, because
    /// such a router leaves out the closing token and the vectors would be wrong.
    fn take_job(&self, start: &mut wire::Start) -> Result<JobSpec, Error> {
        let spec = start.take_job()?;
        let card = &self.preparer.model.card;
        let needs_own_tokens =
            matches!(spec.task, Task::Embed(_)) && (card.embedding.is_some() || card.is_encoder);
        if needs_own_tokens && Version(start.version) < Version::ENCODERS {
            let message = format!(
                "{} is an embedding model, which this router is too old to tokenize for; upgrade the routers",
                card.name
            );
            return Err(Error::new(Reason::Unavailable, message));
        }
        Ok(spec)
    }

    fn handle_command(&mut self, command: Command) {
        let event = match command {
            Command::FilePiece(piece) => return self.files.add(piece),
            Command::Start(mut start) => {
                self.files.complete(&mut start);
                let job = StartedJob {
                    key: self.key(start.id),
                    even_if_draining: start.even_if_draining,
                    peer: start.take_peer(),
                };
                match self.take_job(&mut start).inspect(|spec| self.tracker.start(&start, spec)) {
                    Err(error) => job.event(Err(error.into())),
                    Ok(spec) if prepare::is_quick(&spec) => job.event(self.preparer.prepare(spec)),
                    Ok(spec) => {
                        let prepared = self.preparer.queue(spec);
                        let task = self.preparing.spawn(async move { (job, prepared.await) });
                        self.jobs.insert(job.key.id, task);
                        return;
                    }
                }
            }
            Command::Cancel(id) => {
                self.tracker.cancel(id);
                self.files.cancel(id);
                if let Some(task) = self.jobs.remove(&id) {
                    task.abort();
                }
                Event::Cancel(self.key(id))
            }
            Command::Drain(draining) => Event::Drain(draining),
            Command::Prefetch(prefetch) => {
                Event::Prefetch { key: self.key(prefetch.id), prefetch: prefetch.try_into().ok() }
            }
            Command::Register(wire::AdapterEntries { entries }) => {
                let readable = entries.into_iter().filter_map(|entry| entry.try_into().ok());
                Event::Adapter(AdapterEvent::Register(readable.collect()))
            }
            Command::HoldSwitch(holds) => Event::HoldSwitch { link: self.link, holds },
            Command::Admin(wire::AdminCommand { id, kind }) => admin_event(self.key(id), kind),
        };
        self.backend.send_event(event);
    }
}

fn admin_event(key: JobKey, kind: Option<Kind>) -> Event {
    match kind {
        Some(Kind::ReadAdapter(source)) => Event::Adapter(AdapterEvent::ReadSource { key, source }),
        Some(Kind::ReadCheckpoint(source)) => Event::Switch(SwitchEvent::ReadSource { key, source }),
        Some(Kind::SwitchTo(target)) => Event::Switch(SwitchEvent::Requested { key, target: target.into() }),
        None => {
            Event::Answer { key, outcome: Err(Error::invalid("the worker does not know this admin command")) }
        }
    }
}

impl Drop for CommandReader {
    fn drop(&mut self) {
        self.backend.send_event(Event::Unlinked(self.link));
    }
}
