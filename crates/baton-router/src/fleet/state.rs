//! Drives the dispatcher and carries out its decisions. Nothing here waits or reads a clock.

use std::collections::BTreeSet;

use baton_core::{Reason, Result};
use baton_dispatch::{
    Counts, Decision, Dispatcher, LinkEnd, Prefetch, Request, Start, Ticket, WorkerId, spilled,
};
use baton_proto::link::wire::link_request::Command;
use baton_proto::link::{self, Update};
use baton_proto::v1::ListWorkersResponse;
use hashbrown::HashMap;
use tokio::time::Instant;

use super::admin::Admin;
use super::registry::Registry;
use super::run::TicketCell;
use super::workers::Workers;
use super::{Flight, LinkEvent, Order, Publisher, Worker};
use crate::time::deadline_passed;

/// Tell it of orders and link events, then let it [decide](Self::decide). Dropping it fails every job.
pub(super) struct FleetState {
    pub(super) publisher: Publisher,
    pub(super) dispatcher: Dispatcher,
    /// Where the dispatcher's clock starts.
    pub(super) epoch: Instant,
    pub(super) workers: Workers,
    pub(super) registry: Registry,
    pub(super) admin: Admin,
    /// The earliest time at which to look again for revisions that are full.
    pub(super) next_spill: Instant,
    flights: HashMap<Ticket, Flight>,
    /// Kept here because nothing polls the stream of a caller that has stopped reading.
    deadlines: BTreeSet<(Instant, Ticket)>,
}

impl FleetState {
    pub(super) fn new(epoch: Instant, dispatcher: Dispatcher, publisher: Publisher) -> Self {
        let (workers, registry, admin, flights, deadlines) = Default::default();
        Self { publisher, dispatcher, epoch, workers, registry, admin, next_spill: epoch, flights, deadlines }
    }

    /// When to decide again if nothing happens before. `None` while the router is idle.
    pub(super) fn next_wakeup(&self) -> Option<Instant> {
        let planned = self.dispatcher.next_wakeup().map(|at| self.epoch + at);
        let deadline = self.deadlines.first().map(|&(at, _)| at);
        [planned, deadline, self.publisher.next_change, self.admin.next_wakeup()].into_iter().flatten().min()
    }

    pub(super) fn obey(&mut self, now: Instant, order: Order) {
        match order {
            Order::Submit(submitted, cell) => self.admit(now, submitted.0, submitted.1, &cell),
            Order::Cancel(cell) => cell.get().into_iter().for_each(|&ticket| self.abort(ticket, Ok(()))),
            Order::ListWorkers(reply) => {
                let queued = self.dispatcher.counts().queued.iter().sum::<usize>() as u32;
                let workers = self.workers.statuses(|id| self.dispatcher.adapter_counts(id));
                let models = self.publisher.catalog().statuses(now);
                reply.send(ListWorkersResponse { workers, queued, models }).ok();
            }
            Order::Drain { address, draining, done } => self.workers.drain(&address, draining, done),
            Order::Admin { order, unix_micros } => self.begin_admin(now, *order, unix_micros),
            Order::BeginLease(revision) => self.admin.holds.begin_lease(revision),
            Order::EndLease(revision) => self.admin.holds.end_lease(&revision),
        }
    }

    pub(super) fn hear(&mut self, now: Instant, event: LinkEvent) {
        match event {
            LinkEvent::Discovered(addresses) => {
                self.workers.addresses.discovered(&addresses);
                self.publish_catalog(now);
            }
            LinkEvent::Dialling(address, state) => {
                self.workers.addresses.set(address, state);
                self.publish_catalog(now);
            }
            LinkEvent::Linked(worker, reply) => {
                if self.workers.linked.values().all(|known| known.hello.instance != worker.hello.instance) {
                    reply.send(self.add_worker(now, *worker)).ok();
                }
            }
            LinkEvent::Updated(worker, update) => self.update_worker(now, worker, *update),
            LinkEvent::Unlinked(worker, end) => self.remove_worker(now, worker, end),
        }
    }

    fn admit(&mut self, now: Instant, mut flight: Flight, mut request: Request, cell: &TicketCell) {
        request.deadline = flight.deadline.map(|deadline| deadline - self.epoch);
        let can_spill = request.may_spill && self.publisher.has_alternative(&request.revision);
        match self.dispatcher.submit(now - self.epoch, request) {
            Ok(ticket) => {
                cell.get_or_init(|| ticket);
                self.mark_retired(now);
                flight.stages.admitted();
                self.deadlines.extend(flight.deadline.map(|deadline| (deadline, ticket)));
                self.flights.insert(ticket, flight);
            }
            Err(refusal) if can_spill && refusal.reason == Reason::Overloaded => flight.end(Err(spilled())),
            Err(refusal) => flight.end(Err(refusal)),
        }
    }

    fn add_worker(&mut self, now: Instant, mut worker: Worker) -> WorkerId {
        let hello = &mut worker.hello;
        let pages = [&mut hello.pages, &mut hello.host_pages, &mut hello.disk_pages].map(std::mem::take);
        let id =
            self.dispatcher.add_worker(now - self.epoch, worker.spec(), pages.each_ref().map(Vec::as_slice));
        let (model, device) = (&worker.hello.card.name, &worker.hello.device);
        tracing::info!(%model, %device, "linked to the worker at {}", worker.address);
        self.merge_adapters(id, &mut worker);
        worker.hold_switch(true);
        self.admin.holds.set_draining(id, worker.hello.draining);
        self.admin.note_switch(&worker.hello);
        self.admin.needs_review = true;
        self.publisher.linked(&worker);
        self.workers.add(id, worker);
        self.publish_catalog(now);
        id
    }

    /// Takes the adapters of a new worker's hello. It and the model's other workers get the entries that they lack.
    fn merge_adapters(&mut self, id: WorkerId, worker: &mut Worker) {
        let news = self.registry.linked(worker.address, &worker.hello);
        self.workers.of_model(&worker.hello.card.name).for_each(|(_, other)| other.register(&news));
        worker.register(&self.registry.lacked_by(&worker.hello));
        worker.hello.adapters = Vec::new();
        for held in std::mem::take(&mut worker.hello.residences) {
            self.dispatcher.set_residence(id, held.digest, held.residence);
        }
    }

    fn remove_worker(&mut self, now: Instant, id: WorkerId, end: LinkEnd) {
        let Some(worker) = self.workers.linked.get(&id) else { return };
        self.publisher.unlinked(now, worker);
        self.dispatcher.remove_worker(now - self.epoch, id, end);
        self.workers.remove(id);
        self.admin.holds.set_draining(id, false);
        self.admin.needs_review = true;
        self.flights.values_mut().filter(|flight| flight.worker == Some(id)).for_each(Flight::come_back);
        self.publish_catalog(now);
    }

    fn update_worker(&mut self, now: Instant, id: WorkerId, update: Update) {
        let Some(worker) = self.workers.linked.get_mut(&id) else { return };
        let clock = now - self.epoch;
        let mut over = Vec::new();
        for (job, report) in update.reports {
            let Some(ticket) = self.dispatcher.report(clock, id, job, &report) else { continue };
            let Some(flight) = self.flights.get_mut(&ticket) else { continue };
            let result = match flight.take(now, report, &worker.hello.fingerprint) {
                Ok(false) => continue,
                result => result.map(drop),
            };
            if result.is_err() {
                worker.send(Command::Cancel(job));
            }
            // At once, so that no later report of this update gets past one that was not passed on.
            self.dispatcher.finish(ticket);
            over.push((ticket, result));
        }
        self.dispatcher.update_worker(clock, id, &update.pages, update.load, update.draining);
        for prefetch in update.prefetched {
            self.dispatcher.prefetched(clock, id, prefetch);
        }
        for moved in update.residences {
            self.dispatcher.set_residence(id, moved.digest, moved.residence);
        }
        update.answers.into_iter().for_each(|answer| worker.answered(answer));
        if worker.update(update.load, update.draining) {
            worker.hold_switch(true);
            self.admin.holds.set_draining(id, update.draining);
            self.publish_catalog(now);
        }
        if !update.adapters.is_empty() {
            self.take_entries(now, id, &update.adapters);
        }
        over.into_iter().for_each(|(ticket, result)| self.land(ticket, result));
    }

    pub(super) fn decide(&mut self, now: Instant) {
        while let Some(&(_, ticket)) = self.deadlines.first().filter(|&&(deadline, _)| deadline <= now) {
            self.abort(ticket, Err(deadline_passed()));
        }
        if self.publisher.next_change.is_some_and(|at| at <= now) {
            self.publish_catalog(now);
        }
        self.advance_admin(now);
        self.review_spills(now);
        for decision in self.dispatcher.poll(now - self.epoch) {
            match decision {
                Decision::Start(start) => self.start(now, start),
                Decision::Prefetch(prefetch) => self.prefetch(prefetch),
                Decision::Cancel { worker, id } => self.send(worker, Command::Cancel(id)),
                Decision::Fail { ticket, error } => self.land(ticket, Err(error)),
            }
        }
        self.review_holds(now);
        debug_assert!(!self.flights.is_empty() || self.holds_nothing(), "{:?}", self.dispatcher.counts());
    }

    fn start(&mut self, now: Instant, start: Start) {
        let Some(flight) = self.flights.get_mut(&start.ticket) else { return };
        let Some(worker) = self.workers.linked.get(&start.worker) else { return };
        let candidates = start.candidates.iter().filter_map(|candidate| self.workers.explain(candidate));
        if let Some(left) = flight.worker.and_then(|left| self.workers.linked.get(&left)) {
            flight.leave(if left.hello.draining { "drain" } else { "prefill" });
        }
        let mut message = flight.start(now, &start, worker.address, candidates.collect());
        if let Some(peer) = start.peer.and_then(|peer| self.workers.locate(peer)) {
            flight.stages.fetching();
            message = message.fetching_from(peer);
        }
        worker.send(Command::Start(message));
    }

    fn prefetch(&mut self, prefetch: Prefetch) {
        let Prefetch { worker, id, peer, mut pages, ticket } = prefetch;
        let (Some(worker), Some(peer)) = (self.workers.linked.get(&worker), self.workers.locate(peer)) else {
            return;
        };
        let page_tokens = worker.hello.capacity.page_tokens as usize;
        if let Some(flight) = ticket.and_then(|ticket| self.flights.get(&ticket)) {
            flight.stages.prefetching();
            flight.add_output_pages(&mut pages, page_tokens);
        }
        pages.truncate(peer.tokens as usize / page_tokens);
        worker.send(Command::Prefetch(link::Prefetch { id, peer, pages }.into()));
    }

    /// Ends a job that a worker may still hold.
    fn abort(&mut self, ticket: Ticket, result: Result<()>) {
        if let Some((worker, job)) = self.dispatcher.finish(ticket) {
            self.send(worker, Command::Cancel(job));
        }
        self.land(ticket, result);
    }

    /// Ends a job that the dispatcher has forgotten.
    fn land(&mut self, ticket: Ticket, result: Result<()>) {
        let Some(flight) = self.flights.remove(&ticket) else { return };
        if let Some(deadline) = flight.deadline {
            self.deadlines.remove(&(deadline, ticket));
        }
        flight.end(result);
    }

    fn send(&self, worker: WorkerId, command: Command) {
        if let Some(worker) = self.workers.linked.get(&worker) {
            worker.send(command);
        }
    }

    pub(super) fn publish_catalog(&mut self, now: Instant) {
        self.publisher.publish(now, &self.workers, &mut self.registry);
        // A new catalog takes no revision to be full.
        self.next_spill = now;
        self.mark_retired(now);
    }

    fn mark_retired(&mut self, now: Instant) {
        self.dispatcher.mark_retired(now - self.epoch, |revision| self.publisher.is_retired(revision));
    }

    /// A tenant's record may outlast its requests, until its rate has caught up.
    pub(super) fn holds_nothing(&self) -> bool {
        self.flights.is_empty()
            && self.deadlines.is_empty()
            && Counts { tenant_records: 0, ..self.dispatcher.counts() } == Counts::default()
    }
}
