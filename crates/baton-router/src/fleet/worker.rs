//! One linked worker: what it has said of itself, and the commands that it is sent.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use baton_core::{AdapterEntry, Error, Load, Result, Role};
use baton_dispatch::{AdapterCounts, WorkerSpec};
use baton_media::ImagePreprocessor;
use baton_proto::link::wire::admin_command::Kind;
use baton_proto::link::wire::link_request::Command;
use baton_proto::link::{Answer, Found, Hello, Version, wire};
use baton_proto::v1::{TierStatus, WorkerRole, WorkerState, WorkerStatus};
use baton_text::TextModel;
use tokio::sync::{mpsc, oneshot};

/// The answer to an admin command. The channel closes without one if the link ends first.
pub(super) type AnswerReceiver = oneshot::Receiver<Result<Found>>;

/// A worker at the other end of a live link.
pub(crate) struct Worker {
    pub(super) address: SocketAddr,
    /// The worker's hello, with its load and drain state kept current. Its pages and adapters have moved to
    /// the dispatcher and the registry.
    pub(super) hello: Hello,
    pub(super) text: Arc<TextModel>,
    /// Set if the worker's model takes images.
    pub(super) image_preprocessor: Option<ImagePreprocessor>,
    /// See [`WorkerSpec::longest_sequence`].
    pub(super) longest_sequence: usize,
    commands: mpsc::UnboundedSender<wire::LinkRequest>,
    /// The calls that wait for `hello.draining` to change.
    drain_calls: Vec<oneshot::Sender<Result<()>>>,
    /// Where to send the answer to each outstanding admin command, by the command's id.
    pending_commands: BTreeMap<u64, oneshot::Sender<Result<Found>>>,
    last_command_id: u64,
    /// The value of the last `HoldSwitch` that the worker was sent.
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
        Self {
            address,
            hello,
            text,
            image_preprocessor: None,
            longest_sequence,
            commands,
            drain_calls: Vec::new(),
            pending_commands: BTreeMap::new(),
            last_command_id: 0,
            is_switch_held: false,
        }
    }

    pub(crate) fn with_image_preprocessor(self, image_preprocessor: Option<ImagePreprocessor>) -> Self {
        Self { image_preprocessor, ..self }
    }

    pub(super) fn spec(&self) -> WorkerSpec {
        spec(&self.hello)
    }

    /// Sends a command. A failure is ignored: the link has broken, and the event that says so is on its way.
    pub(super) fn send(&self, command: Command) {
        self.commands.send(command.into()).ok();
    }

    pub(super) fn takes_adapters(&self) -> bool {
        self.hello.adapter_slots > 0
    }

    /// The timestamp of the latest update that the worker has taken, or 0.
    pub(super) fn switched_at(&self) -> u64 {
        self.hello.switched_to.as_ref().map_or(0, |checkpoint| checkpoint.stamp)
    }

    /// Sends an admin command. The caller must have checked that the worker's link version has it.
    pub(super) fn send_admin_command(&mut self, kind: Kind) -> AnswerReceiver {
        let (sender, receiver) = oneshot::channel();
        self.last_command_id += 1;
        self.pending_commands.insert(self.last_command_id, sender);
        self.send(Command::Admin(wire::AdminCommand { id: self.last_command_id, kind: Some(kind) }));
        receiver
    }

    pub(super) fn answered(&mut self, Answer { id, outcome }: Answer) {
        if let Some(sender) = self.pending_commands.remove(&id) {
            sender.send(outcome).ok();
        }
    }

    /// Sends adapter entries, unless the worker is too old to have adapters.
    pub(super) fn register(&self, entries: &[AdapterEntry]) {
        if self.hello.version >= Version::ADAPTERS && !entries.is_empty() {
            let entries = entries.iter().cloned().map(Into::into).collect();
            self.send(Command::Register(wire::AdapterEntries { entries }));
        }
    }

    pub(super) fn is_switch_held(&self) -> bool {
        self.is_switch_held
    }

    /// Holds or releases the worker's switch of weights. A worker that is too old to switch is sent nothing.
    pub(super) fn hold_switch(&mut self, holds: bool) {
        if self.hello.version >= Version::ADAPTERS && self.is_switch_held != holds {
            self.is_switch_held = holds;
            self.send(Command::HoldSwitch(holds));
        }
    }

    /// Asks the worker to drain or to stop draining. `done` is told once it has.
    pub(super) fn drain(&mut self, draining: bool, done: oneshot::Sender<Result<()>>) {
        self.send(Command::Drain(draining));
        if self.hello.draining == draining {
            done.send(Ok(())).ok();
        } else {
            self.drain_calls.retain(|call| !call.is_closed());
            self.drain_calls.push(done);
        }
    }

    /// Fails the calls that are waiting for the worker's drain state to change.
    pub(super) fn fail_drain_calls(self, error: &Error) {
        for call in self.drain_calls {
            call.send(Err(error.clone())).ok();
        }
    }

    /// Stores the worker's latest state. Returns whether it began or ceased to drain.
    pub(super) fn update(&mut self, load: Load, draining: bool) -> bool {
        self.hello.load = load;
        let changed = std::mem::replace(&mut self.hello.draining, draining) != draining;
        if changed {
            let state = if draining { "draining" } else { "back at work" };
            tracing::info!("the worker at {} is {state}", self.address);
            for call in self.drain_calls.drain(..) {
                call.send(Ok(())).ok();
            }
        }
        changed
    }

    pub(super) fn status(&self, adapters: AdapterCounts) -> WorkerStatus {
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
