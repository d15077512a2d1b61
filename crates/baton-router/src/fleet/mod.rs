//! The workers and the jobs on them. One task owns both; calls and links send it messages.

mod addresses;
mod catalog;
mod handle;
mod job;
mod lease;
mod model;
mod publisher;
mod registry;
#[cfg(test)]
mod simulation;
mod state;
mod task;
#[cfg(test)]
mod testing;
mod worker;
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
pub(crate) use catalog::Catalog;
use handle::TicketCell;
pub(crate) use handle::{Canceller, JobHandle, JobOutcome, Progress, TokenTimes};
pub(crate) use job::Submission;
use job::TrackedJob;
pub(crate) use lease::Lease;
pub(crate) use model::ServedModel;
use publisher::CatalogPublisher;
use state::{AdminOrder, FleetState, UpdateEvent};
pub(crate) use task::FleetTask;
pub(crate) use worker::Worker;

/// The most link events that wait for the fleet. Beyond this the links stop reading, so workers cannot fill
/// the router's memory.
const LINK_EVENTS: usize = 16;

/// What a call asks of the fleet.
enum Order {
    Submit(Box<NewJob>),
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
    /// Both lease orders name the revision of a base model.
    BeginLease(String),
    EndLease(String),
}

/// A job that awaits admission.
struct NewJob {
    job: TrackedJob,
    /// What the dispatcher needs to know of the job.
    request: baton_dispatch::Request,
    /// Admission puts the ticket here, so that the call can cancel the job.
    ticket_cell: TicketCell,
}

/// What a link tells the fleet.
enum LinkEvent {
    Discovered(BTreeSet<SocketAddr>),
    Dialling(SocketAddr, Option<DialState>),
    Linked(Box<Worker>, oneshot::Sender<WorkerId>),
    Updated(WorkerId, Box<Update>),
    Unlinked(WorkerId, LinkEnd),
}

/// A handle on the [`FleetTask`]. Once that task has stopped, calls fail and link events are dropped.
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
        let publisher = CatalogPublisher::new(catalog_sender, metrics, dispatcher.worker_wait());
        let state = FleetState::new(now, dispatcher, publisher);
        let task = FleetTask { orders: order_inbox, link_events: link_inbox, state };
        Ok((Self { orders, link_events, catalog }, task))
    }

    /// The current catalog, and its later changes.
    pub(crate) fn catalog(&self) -> &watch::Receiver<Catalog> {
        &self.catalog
    }

    /// Submits a job. A refusal comes through the handle, like any other failure.
    pub(crate) fn submit(&self, submission: Submission) -> JobHandle {
        let (handle, sender) =
            JobHandle::open(self.orders.clone(), submission.max_unread, &submission.record.account);
        let (job, request) = TrackedJob::new(submission, sender);
        let new_job = NewJob { job, request, ticket_cell: handle.ticket_cell() };
        self.orders.send(Order::Submit(Box::new(new_job))).ok();
        handle
    }

    /// For a request that runs several jobs one after another. While the lease lives, the last worker of the
    /// model's revision does not switch its weights between two of those jobs.
    pub(crate) fn lease(&self, model: &ServedModel) -> Lease {
        Lease::new(self.orders.clone(), model.card.revision.clone())
    }

    pub(crate) async fn list_workers(&self) -> Result<ListWorkersResponse> {
        let (reply, response) = oneshot::channel();
        self.orders.send(Order::ListWorkers(reply)).ok();
        response.await.map_err(|_| stopping())
    }

    /// Drains a worker or undoes that, and returns once the worker has confirmed.
    pub(crate) async fn drain(&self, address: String, draining: bool) -> Result<()> {
        let (done, response) = oneshot::channel();
        self.orders.send(Order::Drain { address, draining, done }).ok();
        response.await.map_err(|_| stopping())?
    }

    /// Returns once every ready worker that can hold the adapter has it. `unix_micros` is the current time.
    pub(crate) async fn add_adapter(
        &self,
        request: AddAdapterRequest,
        unix_micros: u64,
    ) -> Result<AddAdapterResponse> {
        let (reply, response) = oneshot::channel();
        self.send_admin(AdminOrder::AddAdapter(request, reply), unix_micros);
        response.await.map_err(|_| stopping())?
    }

    /// Returns once the workers know of the removal.
    pub(crate) async fn remove_adapter(&self, name: String, unix_micros: u64) -> Result<()> {
        let (reply, response) = oneshot::channel();
        self.send_admin(AdminOrder::RemoveAdapter(name, reply), unix_micros);
        response.await.map_err(|_| stopping())?
    }

    /// Starts an update of a model's weights, and streams its progress. Dropping the stream cancels the
    /// update.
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

    /// Reports the workers that were found at the router's start. The router is not ready until it has tried
    /// them all.
    pub(crate) async fn discovered(&self, addresses: BTreeSet<SocketAddr>) {
        self.send_link_event(LinkEvent::Discovered(addresses)).await;
    }

    /// Reports the state of an address that has no link. `None` removes the address from the list.
    pub(crate) async fn dialling(&self, address: SocketAddr, state: Option<DialState>) {
        self.send_link_event(LinkEvent::Dialling(address, state)).await;
    }

    /// Adds a worker whose link has opened. Returns `None` if the fleet already has the same process under
    /// another address.
    pub(crate) async fn linked(&self, worker: Worker) -> Option<WorkerId> {
        let (reply, response) = oneshot::channel();
        self.send_link_event(LinkEvent::Linked(Box::new(worker), reply)).await;
        response.await.ok()
    }

    pub(crate) async fn updated(&self, worker: WorkerId, update: Update) {
        self.send_link_event(LinkEvent::Updated(worker, Box::new(update))).await;
    }

    pub(crate) async fn unlinked(&self, worker: WorkerId, end: LinkEnd) {
        self.send_link_event(LinkEvent::Unlinked(worker, end)).await;
    }

    async fn send_link_event(&self, event: LinkEvent) {
        self.link_events.send(event).await.ok();
    }
}

pub(crate) fn stopping() -> Error {
    Error::new(Reason::Unavailable, format!("the router is stopping; on another router, {RETRY_ADVICE}"))
}
