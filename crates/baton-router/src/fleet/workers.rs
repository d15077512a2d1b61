//! The linked workers, and the addresses that are still being dialled.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use baton_core::{Error, Reason, Result};
use baton_dispatch::{AdapterCounts, WorkerId};
use baton_proto::link::Peer;
use baton_proto::v1::{Candidate, WorkerState, WorkerStatus};
use tokio::sync::oneshot;

use super::Worker;
use super::addresses::{Addresses, DialState};
use crate::time::wire_duration;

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
        let error = not_linked(worker.address);
        worker.fail_drain_calls(&error);
    }

    pub(super) fn at(&self, address: SocketAddr) -> Option<(WorkerId, &Worker)> {
        self.linked.iter().find(|(_, worker)| worker.address == address).map(|(&id, worker)| (id, worker))
    }

    /// The workers of a base model, over all its revisions.
    pub(super) fn of_model<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (WorkerId, &'a Worker)> {
        let own = self.linked.iter().filter(move |(_, worker)| worker.hello.card.name == name);
        own.map(|(&id, worker)| (id, worker))
    }

    /// The address at which other workers reach this peer.
    pub(super) fn locate(&self, peer: baton_dispatch::Peer) -> Option<Peer> {
        Some(Peer { address: self.linked.get(&peer.worker)?.address, tokens: peer.tokens })
    }

    /// A candidate as `explain` shows it.
    pub(super) fn explain(&self, candidate: &baton_dispatch::Candidate) -> Option<Candidate> {
        let address = |worker| Some(self.linked.get(&worker)?.address.to_string());
        Some(Candidate {
            worker: address(candidate.worker)?,
            cached_tokens: candidate.cached_tokens,
            predicted_first_token: wire_duration(candidate.first_token),
            cost: wire_duration(candidate.cost),
            host_tokens: candidate.reuse.host,
            disk_tokens: candidate.reuse.disk,
            peer_tokens: candidate.reuse.peer,
            peer: candidate.peer.and_then(address).unwrap_or_default(),
            predicted_copy: wire_duration(candidate.copying),
            predicted_adapter_load: wire_duration(candidate.adapter_load),
            hands_off: candidate.hands_off,
        })
    }

    /// The status of every linked or dialled worker, in order of address.
    pub(super) fn statuses(&self, adapters: impl Fn(WorkerId) -> AdapterCounts) -> Vec<WorkerStatus> {
        let connecting = self.addresses.unlinked().map(|address| {
            let status = WorkerStatus {
                address: address.to_string(),
                state: WorkerState::Connecting.into(),
                loading_model: self.addresses.loading_model(address).unwrap_or_default().to_owned(),
                ..WorkerStatus::default()
            };
            (address, status)
        });
        let mut statuses: BTreeMap<_, _> = connecting.collect();
        statuses
            .extend(self.linked.iter().map(|(&id, worker)| (worker.address, worker.status(adapters(id)))));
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
        worker.drain(draining, done);
    }
}

fn not_linked(address: SocketAddr) -> Error {
    Error::new(Reason::Unavailable, format!("the router has no link to the worker at {address} now"))
}
