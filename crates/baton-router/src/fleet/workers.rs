//! The linked workers, beside the addresses that are still being dialled.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use baton_core::{Error, Load, Reason, Result};
use baton_dispatch::{WorkerId, WorkerSpec};
use baton_proto::link::wire::link_request::Command;
use baton_proto::link::{Hello, Version, wire};
use baton_proto::v1::{WorkerState, WorkerStatus};
use baton_text::TextModel;
use tokio::sync::{mpsc, oneshot};

use super::addresses::{Addresses, DialState};

/// A worker at the other end of a live link.
pub(crate) struct Worker {
    pub(super) address: SocketAddr,
    /// Its load and drain state are kept current. Its pages go to the dispatcher.
    pub(super) hello: Hello,
    pub(super) text: Arc<TextModel>,
    /// See [`WorkerSpec::longest_sequence`].
    pub(super) longest_sequence: usize,
    commands: mpsc::UnboundedSender<wire::LinkRequest>,
    /// The calls that wait for `hello.draining` to change.
    drain_calls: Vec<oneshot::Sender<Result<()>>>,
}

impl Worker {
    pub(crate) fn new(
        address: SocketAddr,
        hello: Hello,
        text: Arc<TextModel>,
        commands: mpsc::UnboundedSender<wire::LinkRequest>,
    ) -> Self {
        let longest_sequence = spec(&hello).longest_sequence();
        Self { address, hello, text, longest_sequence, commands, drain_calls: Vec::new() }
    }

    pub(super) fn spec(&self) -> WorkerSpec {
        spec(&self.hello)
    }

    /// If the link has just broken, the news of that is on its way.
    pub(super) fn send(&self, command: Command) {
        self.commands.send(command.into()).ok();
    }

    /// Takes its latest state, and says whether it began or ceased to drain.
    pub(super) fn update(&mut self, load: Load, draining: bool) -> bool {
        self.hello.load = load;
        let changed = std::mem::replace(&mut self.hello.draining, draining) != draining;
        if changed {
            let state = if draining { "draining" } else { "back at work" };
            tracing::info!("the worker at {} is {state}", self.address);
            self.drain_calls.drain(..).for_each(|call| _ = call.send(Ok(())));
        }
        changed
    }

    fn status(&self) -> WorkerStatus {
        let Hello { card, fingerprint, device, tensor_parallel, capacity, load, draining, .. } = &self.hello;
        WorkerStatus {
            address: self.address.to_string(),
            state: if *draining { WorkerState::Draining } else { WorkerState::Ready }.into(),
            model: card.name.clone(),
            device: device.clone(),
            tensor_parallel: *tensor_parallel,
            fingerprint: fingerprint.clone(),
            running: load.running(),
            waiting: load.waiting(),
            page_tokens: capacity.page_tokens,
            total_pages: capacity.pages,
            used_pages: load.used_pages,
            cached_pages: load.cached_pages,
            preemptions: load.preemptions,
        }
    }
}

fn spec(hello: &Hello) -> WorkerSpec {
    let Hello { card, fingerprint, capacity, load, draining, .. } = hello;
    WorkerSpec {
        instance: hello.instance,
        link_version: hello.version.0,
        accepts_while_draining: hello.version >= Version::EVEN_IF_DRAINING,
        revision: card.revision.clone(),
        fingerprint: fingerprint.clone(),
        capacity: *capacity,
        window_pages: hello.window_pages,
        max_length: hello.max_length,
        cache_groups: hello.cache_groups.clone(),
        load: *load,
        draining: *draining,
    }
}

#[derive(Default)]
pub(super) struct Workers {
    /// Oldest link first.
    pub(super) linked: BTreeMap<WorkerId, Worker>,
    pub(super) addresses: Addresses,
}

impl Workers {
    pub(super) fn add(&mut self, id: WorkerId, worker: Worker) {
        self.addresses.set(worker.address, None);
        self.linked.insert(id, worker);
    }

    pub(super) fn remove(&mut self, id: WorkerId) {
        let Some(worker) = self.linked.remove(&id) else { return };
        self.addresses.set(worker.address, Some(DialState::Down));
        worker.drain_calls.into_iter().for_each(|call| _ = call.send(Err(not_linked(worker.address))));
    }

    /// In order of address.
    pub(super) fn statuses(&self) -> Vec<WorkerStatus> {
        let connecting = self.addresses.unlinked().map(|address| {
            let state = WorkerState::Connecting.into();
            (address, WorkerStatus { address: address.to_string(), state, ..WorkerStatus::default() })
        });
        let mut statuses: BTreeMap<_, _> = connecting.collect();
        statuses.extend(self.linked.values().map(|worker| (worker.address, worker.status())));
        statuses.into_values().collect()
    }

    pub(super) fn drain(&mut self, address: &str, draining: bool, done: oneshot::Sender<Result<()>>) {
        let parsed = address.parse::<SocketAddr>().ok();
        let Some(worker) = self.linked.values_mut().find(|worker| Some(worker.address) == parsed) else {
            let error = self.addresses.unlinked().find(|&unlinked| Some(unlinked) == parsed).map_or_else(
                || {
                    let message = format!("address is {address:?}; it must be one that ListWorkers shows");
                    Error::new(Reason::WorkerNotFound, message)
                },
                not_linked,
            );
            done.send(Err(error)).ok();
            return;
        };
        worker.send(Command::Drain(draining));
        if worker.hello.draining == draining {
            done.send(Ok(())).ok();
        } else {
            worker.drain_calls.retain(|call| !call.is_closed());
            worker.drain_calls.push(done);
        }
    }
}

fn not_linked(address: SocketAddr) -> Error {
    Error::new(Reason::Unavailable, format!("the router has no link to the worker at {address} now"))
}
