//! The workers and the jobs on them. One task owns both; calls and links send it messages.

mod addresses;
mod admin;
mod catalog;
mod flight;
mod model;
mod publisher;
mod registry;
mod run;
#[cfg(test)]
mod simulation;
mod spills;
mod state;
mod task;
mod workers;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use baton_core::{Error, Reason, Result};
use baton_dispatch::{Dispatcher, LinkEnd, RETRY_ADVICE, WorkerId};
use baton_proto::link::Update;
use baton_proto::v1::{
    AddAdapterRequest, AddAdapterResponse, ListWorkersResponse, UpdateWeightsRequest, UpdateWeightsResponse,
};
use futures::{Stream, stream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;

use crate::telemetry::Metrics;
pub(crate) use addresses::DialState;
pub(crate) use admin::Lease;
use admin::{AdminOrder, UpdateEvent};
pub(crate) use catalog::Catalog;
use flight::Flight;
pub(crate) use flight::{Outcome, Submission};
pub(crate) use model::Model;
use publisher::Publisher;
use run::TicketCell;
pub(crate) use run::{Canceller, Progress, Run};
use state::FleetState;
pub(crate) use task::FleetTask;
pub(crate) use workers::Worker;

/// Links wait beyond this, so that workers cannot get ahead of the router's memory.
const LINK_EVENTS: usize = 16;

/// What a call asks of the fleet.
enum Order {
    Submit(Box<(Flight, baton_dispatch::Request)>, TicketCell),
    Cancel(TicketCell),
    ListWorkers(oneshot::Sender<ListWorkersResponse>),
    Drain {
        address: String,
        draining: bool,
        done: oneshot::Sender<Result<()>>,
    },
    Admin {
        order: Box<AdminOrder>,
        unix_micros: u64,
    },
    /// Each with the revision of a base model.
    BeginLease(String),
    EndLease(String),
}

/// What a link tells the fleet.
enum LinkEvent {
    Discovered(BTreeSet<SocketAddr>),
    Dialling(SocketAddr, Option<DialState>),
    Linked(Box<Worker>, oneshot::Sender<WorkerId>),
    Updated(WorkerId, Box<Update>),
    Unlinked(WorkerId, LinkEnd),
}

/// The way to the [`FleetTask`]. Once that has stopped, calls fail and links are not heard.
#[derive(Clone)]
pub(crate) struct Fleet {
    orders: mpsc::UnboundedSender<Order>,
    link_events: mpsc::Sender<LinkEvent>,
    catalog: watch::Receiver<Catalog>,
}

impl Fleet {
    pub(crate) fn new(
        config: baton_dispatch::Config,
        metrics: Arc<Metrics>,
        now: Instant,
    ) -> Result<(Self, FleetTask)> {
        let (orders, order_inbox) = mpsc::unbounded_channel();
        let (link_events, link_inbox) = mpsc::channel(LINK_EVENTS);
        let (catalog_sender, catalog) = watch::channel(Catalog::default());
        let dispatcher = Dispatcher::new(config)?;
        let publisher = Publisher::new(catalog_sender, metrics, dispatcher.worker_wait());
        let state = FleetState::new(now, dispatcher, publisher);
        let task = FleetTask { orders: order_inbox, link_events: link_inbox, state };
        Ok((Self { orders, link_events, catalog }, task))
    }

    /// The models, as they are now and whenever they change.
    pub(crate) fn catalog(&self) -> &watch::Receiver<Catalog> {
        &self.catalog
    }

    /// Hands a job in. A refusal comes through the run, like any other failure.
    pub(crate) fn submit(&self, submission: Submission) -> Run {
        let (run, outlet) = Run::open(self.orders.clone(), submission.backlog, &submission.record.account);
        self.orders.send(Order::Submit(Box::new(Flight::new(submission, outlet)), run.ticket())).ok();
        run
    }

    /// For a request with several jobs, one after another: the last worker of its revision does not switch between
    /// two of them while this lives.
    pub(crate) fn lease(&self, model: &Model) -> Lease {
        Lease::new(self.orders.clone(), model.card.revision.clone())
    }

    pub(crate) async fn list_workers(&self) -> Result<ListWorkersResponse> {
        let (reply, answer) = oneshot::channel();
        self.orders.send(Order::ListWorkers(reply)).ok();
        answer.await.map_err(|_| stopping())
    }

    /// Returns once the worker has said that it is, or is not, draining.
    pub(crate) async fn drain(&self, address: String, draining: bool) -> Result<()> {
        let (done, answer) = oneshot::channel();
        self.orders.send(Order::Drain { address, draining, done }).ok();
        answer.await.map_err(|_| stopping())?
    }

    /// Returns once the ready workers that can hold the adapter do. `unix_micros` is the time now.
    pub(crate) async fn add_adapter(
        &self,
        request: AddAdapterRequest,
        unix_micros: u64,
    ) -> Result<AddAdapterResponse> {
        let (reply, answer) = oneshot::channel();
        self.send_admin(AdminOrder::AddAdapter(request, reply), unix_micros);
        answer.await.map_err(|_| stopping())?
    }

    /// Returns once the workers know of the removal.
    pub(crate) async fn remove_adapter(&self, name: String, unix_micros: u64) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        self.send_admin(AdminOrder::RemoveAdapter(name, reply), unix_micros);
        answer.await.map_err(|_| stopping())?
    }

    /// The progress of an update, which dropping the stream cancels.
    pub(crate) fn update_weights(
        &self,
        request: UpdateWeightsRequest,
        unix_micros: u64,
    ) -> impl Stream<Item = Result<UpdateWeightsResponse>> + use<> {
        let (progress, events) = mpsc::unbounded_channel();
        self.send_admin(AdminOrder::UpdateWeights(request, progress), unix_micros);
        stream::try_unfold(events, async |mut events| match events.recv().await.ok_or_else(stopping)? {
            UpdateEvent::Progress(progress) => Ok(Some((progress, events))),
            UpdateEvent::Ended(outcome) => outcome.map(|()| None),
        })
    }

    fn send_admin(&self, order: AdminOrder, unix_micros: u64) {
        self.orders.send(Order::Admin { order: Box::new(order), unix_micros }).ok();
    }

    /// Gives the addresses of the workers at the router's start, which is not ready until it has tried them.
    pub(crate) async fn discovered(&self, addresses: BTreeSet<SocketAddr>) {
        self.tell(LinkEvent::Discovered(addresses)).await;
    }

    /// Lists an address as connecting or, with `None`, no longer.
    pub(crate) async fn dialling(&self, address: SocketAddr, state: Option<DialState>) {
        self.tell(LinkEvent::Dialling(address, state)).await;
    }

    /// `None` if the fleet has this worker already.
    pub(crate) async fn linked(&self, worker: Worker) -> Option<WorkerId> {
        let (reply, answer) = oneshot::channel();
        self.tell(LinkEvent::Linked(Box::new(worker), reply)).await;
        answer.await.ok()
    }

    pub(crate) async fn updated(&self, worker: WorkerId, update: Update) {
        self.tell(LinkEvent::Updated(worker, Box::new(update))).await;
    }

    pub(crate) async fn unlinked(&self, worker: WorkerId, end: LinkEnd) {
        self.tell(LinkEvent::Unlinked(worker, end)).await;
    }

    async fn tell(&self, event: LinkEvent) {
        self.link_events.send(event).await.ok();
    }
}

pub(crate) fn stopping() -> Error {
    Error::new(Reason::Unavailable, format!("the router is stopping; on another router, {RETRY_ADVICE}"))
}
