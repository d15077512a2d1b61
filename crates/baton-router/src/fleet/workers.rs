//! The linked workers, beside the addresses that are still being dialled.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use baton_core::{AdapterEntry, Error, Load, Reason, Result, Role};
use baton_dispatch::{AdapterCounts, WorkerId, WorkerSpec};
use baton_media::ImagePreprocessor;
use baton_proto::link::wire::admin_command::Kind;
use baton_proto::link::wire::link_request::Command;
use baton_proto::link::{Answer, Found, Hello, Peer, Version, wire};
use baton_proto::v1::{Candidate, TierStatus, WorkerRole, WorkerState, WorkerStatus};
use baton_text::TextModel;
use tokio::sync::{mpsc, oneshot};

use super::addresses::{Addresses, DialState};
use crate::time::wire_duration;

/// Closed with no answer if the link ends first.
pub(super) type AnswerReceiver = oneshot::Receiver<Result<Found>>;

/// A worker at the other end of a live link.
pub(crate) struct Worker {
    pub(super) address: SocketAddr,
    /// Its load and drain state are kept current. Its pages and adapters go to the dispatcher and the registry.
    pub(super) hello: Hello,
    pub(super) text: Arc<TextModel>,
    /// Set if its model takes images.
    pub(super) image_preprocessor: Option<ImagePreprocessor>,
    /// See [`WorkerSpec::longest_sequence`].
    pub(super) longest_sequence: usize,
    commands: mpsc::UnboundedSender<wire::LinkRequest>,
    /// The calls that wait for `hello.draining` to change.
    drain_calls: Vec<oneshot::Sender<Result<()>>>,
    /// Who waits for the answer to each admin command, by its id.
    questions: BTreeMap<u64, oneshot::Sender<Result<Found>>>,
    last_question: u64,
    /// What it was last told.
    is_switch_held: bool,
}

impl Worker {
    pub(crate) fn new(
        address: SocketAddr,
        hello: Hello,
        text: Arc<TextModel>,
        commands: mpsc::UnboundedSender<wire::LinkRequest>,
    ) -> Self {
        let longest_sequence = spec(&hello).longest_sequence();
        let (drain_calls, questions, last_question, is_switch_held) = Default::default();
        Self {
            address,
            hello,
            text,
            image_preprocessor: None,
            longest_sequence,
            commands,
            drain_calls,
            questions,
            last_question,
            is_switch_held,
        }
    }

    pub(crate) fn with_image_preprocessor(self, image_preprocessor: Option<ImagePreprocessor>) -> Self {
        Self { image_preprocessor, ..self }
    }

    pub(super) fn spec(&self) -> WorkerSpec {
        spec(&self.hello)
    }

    /// If the link has just broken, the news of that is on its way.
    pub(super) fn send(&self, command: Command) {
        self.commands.send(command.into()).ok();
    }

    pub(super) fn takes_adapters(&self) -> bool {
        self.hello.adapter_slots > 0
    }

    /// The stamp of the latest update that it has taken, or 0.
    pub(super) fn switched_at(&self) -> u64 {
        self.hello.switched_to.as_ref().map_or(0, |checkpoint| checkpoint.stamp)
    }

    /// Sends an admin command, which the worker's link version must have.
    pub(super) fn ask(&mut self, kind: Kind) -> AnswerReceiver {
        let (sender, receiver) = oneshot::channel();
        self.last_question += 1;
        self.questions.insert(self.last_question, sender);
        self.send(Command::Admin(wire::AdminCommand { id: self.last_question, kind: Some(kind) }));
        receiver
    }

    pub(super) fn answered(&mut self, Answer { id, outcome }: Answer) {
        if let Some(sender) = self.questions.remove(&id) {
            sender.send(outcome).ok();
        }
    }

    /// A worker of an earlier release is sent nothing.
    pub(super) fn register(&self, entries: &[AdapterEntry]) {
        if self.hello.version >= Version::ADAPTERS && !entries.is_empty() {
            let entries = entries.iter().cloned().map(Into::into).collect();
            self.send(Command::Register(wire::AdapterEntries { entries }));
        }
    }

    pub(super) fn is_switch_held(&self) -> bool {
        self.is_switch_held
    }

    /// A worker of an earlier release is never held, as it cannot switch.
    pub(super) fn hold_switch(&mut self, holds: bool) {
        if self.hello.version >= Version::ADAPTERS && self.is_switch_held != holds {
            self.is_switch_held = holds;
            self.send(Command::HoldSwitch(holds));
        }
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

    fn status(&self, adapters: AdapterCounts) -> WorkerStatus {
        let Hello { card, fingerprint, device, tensor_parallel, capacity, load, draining, .. } = &self.hello;
        let tier = |total_pages, cached_pages, bytes_per_second| {
            (total_pages > 0).then_some(TierStatus { total_pages, cached_pages, bytes_per_second })
        };
        let role = match self.hello.role {
            Role::Both => WorkerRole::Both,
            Role::Prefill => WorkerRole::Prefill,
            Role::Decode => WorkerRole::Decode,
        };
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
            role: role.into(),
            host: tier(self.hello.tier_capacity.host, load.tier_pages.host, load.copy_rates.host),
            disk: tier(self.hello.tier_capacity.disk, load.tier_pages.disk, load.copy_rates.disk),
            peer_bytes_per_second: load.copy_rates.peer,
            revision: card.revision.clone(),
            adapter_slots: self.hello.adapter_slots,
            device_adapters: adapters.device,
            host_adapters: adapters.host,
            loading_model: String::new(),
        }
    }
}

fn spec(hello: &Hello) -> WorkerSpec {
    let Hello { card, fingerprint, capacity, load, draining, .. } = hello;
    WorkerSpec {
        instance: hello.instance,
        link_version: hello.version.0,
        accepts_while_draining: hello.version >= Version::EVEN_IF_DRAINING,
        shares_pages: hello.version >= Version::PEER_FETCH && hello.page_bytes > 0,
        role: hello.role,
        tier_capacity: hello.tier_capacity,
        page_bytes: hello.page_bytes,
        revision: card.revision.clone(),
        fingerprint: fingerprint.clone(),
        capacity: *capacity,
        window_pages: hello.window_pages,
        max_length: hello.max_length,
        cache_groups: hello.cache_groups.clone(),
        adapter_slots: hello.adapter_slots,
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

    pub(super) fn at(&self, address: SocketAddr) -> Option<(WorkerId, &Worker)> {
        self.linked.iter().find(|(_, worker)| worker.address == address).map(|(&id, worker)| (id, worker))
    }

    /// Those of every revision of a base model.
    pub(super) fn of_model<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (WorkerId, &'a Worker)> {
        let own = self.linked.iter().filter(move |(_, worker)| worker.hello.card.name == name);
        own.map(|(&id, worker)| (id, worker))
    }

    /// Where another worker finds this peer.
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

    /// In order of address.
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
