//! Drives the dispatcher and carries out its decisions. Nothing here waits or reads a clock.

mod admin;
mod spills;

use std::collections::BTreeSet;

use baton_core::{Reason, Result};
use baton_dispatch::{Counts, Decision, Dispatcher, LinkEnd, Prefetch, Start, Ticket, WorkerId, spilled};
use baton_proto::link::wire::link_request::Command;
use baton_proto::link::{self, Update};
use baton_proto::v1::ListWorkersResponse;
use hashbrown::HashMap;
use tokio::time::Instant;

use super::registry::AdapterRegistry;
use super::workers::Workers;
use super::{CatalogPublisher, LinkEvent, NewJob, Order, TrackedJob, Worker};
use crate::time::deadline_passed;
use admin::Admin;
pub(super) use admin::{AdminOrder, UpdateEvent};

/// Feed it orders and link events, and then call [`Self::decide`]. Dropping it fails every job.
pub(super) struct FleetState {
    pub(super) publisher: CatalogPublisher,
    pub(super) dispatcher: Dispatcher,
    /// The instant that the dispatcher's clock counts from.
    pub(super) epoch: Instant,
    pub(super) workers: Workers,
    pub(super) registry: AdapterRegistry,
    admin: Admin,
    /// The earliest time at which to look again for revisions that are full.
    next_spill: Instant,
    jobs: HashMap<Ticket, TrackedJob>,
    /// The fleet enforces deadlines itself, because nothing polls the stream of a caller that has stopped
    /// reading.
    deadlines: BTreeSet<(Instant, Ticket)>,
}

impl FleetState {
    pub(super) fn new(epoch: Instant, dispatcher: Dispatcher, publisher: CatalogPublisher) -> Self {
        Self {
            publisher,
            dispatcher,
            epoch,
            workers: Workers::default(),
            registry: AdapterRegistry::default(),
            admin: Admin::default(),
            next_spill: epoch,
            jobs: HashMap::new(),
            deadlines: BTreeSet::new(),
        }
    }

    /// When to decide again if nothing happens before. `None` while the router is idle.
    pub(super) fn next_wakeup(&self) -> Option<Instant> {
        let planned = self.dispatcher.next_wakeup().map(|at| self.epoch + at);
        let deadline = self.deadlines.first().map(|&(at, _)| at);
        [planned, deadline, self.publisher.next_change, self.admin.next_wakeup()].into_iter().flatten().min()
    }

    pub(super) fn handle_order(&mut self, now: Instant, order: Order) {
        match order {
            Order::Submit(new_job) => self.admit(now, *new_job),
            Order::Cancel(cell) => {
                if let Some(&ticket) = cell.get() {
                    self.abort(ticket, Ok(()));
                }
            }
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

    pub(super) fn handle_link_event(&mut self, now: Instant, event: LinkEvent) {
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

    fn admit(&mut self, now: Instant, new_job: NewJob) {
        let NewJob { mut job, mut request, ticket_cell } = new_job;
        request.deadline = job.deadline.map(|deadline| deadline - self.epoch);
        let can_spill = request.may_spill && self.publisher.has_alternative(&request.revision);
        match self.dispatcher.submit(now - self.epoch, request) {
            Ok(ticket) => {
                ticket_cell.get_or_init(|| ticket);
                self.mark_retired(now);
                job.telemetry.admitted(now);
                self.deadlines.extend(job.deadline.map(|deadline| (deadline, ticket)));
                self.jobs.insert(ticket, job);
            }
            Err(refusal) if can_spill && refusal.reason == Reason::Overloaded => job.end(Err(spilled())),
            Err(refusal) => job.end(Err(refusal)),
        }
    }

    fn add_worker(&mut self, now: Instant, mut worker: Worker) -> WorkerId {
        let hello = &mut worker.hello;
        let pages = [&mut hello.pages, &mut hello.host_pages, &mut hello.disk_pages].map(std::mem::take);
        let id =
            self.dispatcher.add_worker(now - self.epoch, worker.spec(), pages.each_ref().map(Vec::as_slice));
        let model = &worker.hello.card.name;
        let device = &worker.hello.device;
        tracing::info!(%model, %device, "linked to the worker at {}", worker.address);
        self.merge_adapters(id, &mut worker);
        // The worker must not switch to new weights while this router may still need its old ones.
        worker.hold_switch(true);
        self.admin.holds.set_draining(id, worker.hello.draining);
        self.admin.note_switch(&worker.hello);
        self.admin.needs_review = true;
        self.publisher.linked(&worker);
        self.workers.add(id, worker);
        self.publish_catalog(now);
        id
    }

    /// Merges the adapters of a new worker's hello. The new worker and the model's other workers each get the
    /// entries that they lack.
    fn merge_adapters(&mut self, id: WorkerId, worker: &mut Worker) {
        let new_entries = self.registry.linked(worker.address, &worker.hello);
        for (_, other) in self.workers.of_model(&worker.hello.card.name) {
            other.register(&new_entries);
        }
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
        for job in self.jobs.values_mut().filter(|job| job.worker == Some(id)) {
            job.requeue();
        }
        self.publish_catalog(now);
    }

    fn update_worker(&mut self, now: Instant, id: WorkerId, update: Update) {
        let Some(worker) = self.workers.linked.get_mut(&id) else { return };
        let clock = now - self.epoch;
        let mut ended = Vec::new();
        for (job_id, report) in update.reports {
            let Some(ticket) = self.dispatcher.report(clock, id, job_id, &report) else { continue };
            let Some(job) = self.jobs.get_mut(&ticket) else { continue };
            let result = match job.handle_report(now, report, &worker.hello.fingerprint) {
                // The job is not complete yet.
                Ok(false) => continue,
                Ok(true) => Ok(()),
                Err(error) => Err(error),
            };
            if result.is_err() {
                worker.send(Command::Cancel(job_id));
            }
            // The dispatcher forgets the job at once. Otherwise a later token of this update could reach the
            // caller after one that was dropped.
            self.dispatcher.finish(ticket);
            ended.push((ticket, result));
        }
        self.dispatcher.update_worker(clock, id, &update.pages, update.load, update.draining);
        for prefetch in update.prefetched {
            self.dispatcher.prefetched(clock, id, prefetch);
        }
        for moved in update.residences {
            self.dispatcher.set_residence(id, moved.digest, moved.residence);
        }
        for answer in update.answers {
            worker.answered(answer);
        }
        if worker.update(update.load, update.draining) {
            worker.hold_switch(true);
            self.admin.holds.set_draining(id, update.draining);
            self.publish_catalog(now);
        }
        if !update.adapters.is_empty() {
            self.take_entries(now, id, &update.adapters);
        }
        for (ticket, result) in ended {
            self.finish_job(ticket, result);
        }
    }

    pub(super) fn decide(&mut self, now: Instant) {
        while let Some(&(_, ticket)) = self.deadlines.first().filter(|&&(deadline, _)| deadline <= now) {
            self.abort(ticket, Err(deadline_passed()));
        }
        if self.publisher.next_change.is_some_and(|at| at <= now) {
            self.publish_catalog(now);
        }
        self.advance_admin(now);
        self.carry_out_decisions(now);
        // New requests have been placed by now, so those that are still queued really have to wait.
        self.review_spills(now);
        self.review_holds(now);
        debug_assert!(!self.jobs.is_empty() || self.holds_nothing(), "{:?}", self.dispatcher.counts());
    }

    fn carry_out_decisions(&mut self, now: Instant) {
        for decision in self.dispatcher.poll(now - self.epoch) {
            match decision {
                Decision::Start(start) => self.start(now, start),
                Decision::Prefetch(prefetch) => self.prefetch(prefetch),
                Decision::Cancel { worker, id } => self.send(worker, Command::Cancel(id)),
                Decision::Fail { ticket, error } => self.finish_job(ticket, Err(error)),
            }
        }
    }

    fn start(&mut self, now: Instant, start: Start) {
        let Some(job) = self.jobs.get_mut(&start.ticket) else { return };
        let Some(worker) = self.workers.linked.get(&start.worker) else { return };
        let candidates = start.candidates.iter().filter_map(|candidate| self.workers.explain(candidate));
        if let Some(previous) = job.worker.and_then(|previous| self.workers.linked.get(&previous)) {
            job.record_hand_off(if previous.hello.draining { "drain" } else { "prefill" });
        }
        let mut message = job.start(now, &start, worker.address, candidates.collect());
        if let Some(peer) = start.peer.and_then(|peer| self.workers.locate(peer)) {
            job.telemetry.fetching();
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
        if let Some(job) = ticket.and_then(|ticket| self.jobs.get(&ticket)) {
            job.telemetry.prefetching();
            job.add_output_pages(&mut pages, page_tokens);
        }
        pages.truncate(peer.tokens as usize / page_tokens);
        worker.send(Command::Prefetch(link::Prefetch { id, peer, pages }.into()));
    }

    /// Ends a job that a worker may still hold.
    fn abort(&mut self, ticket: Ticket, result: Result<()>) {
        if let Some((worker, job_id)) = self.dispatcher.finish(ticket) {
            self.send(worker, Command::Cancel(job_id));
        }
        self.finish_job(ticket, result);
    }

    /// Ends a job that the dispatcher has forgotten.
    fn finish_job(&mut self, ticket: Ticket, result: Result<()>) {
        let Some(job) = self.jobs.remove(&ticket) else { return };
        if let Some(deadline) = job.deadline {
            self.deadlines.remove(&(deadline, ticket));
        }
        job.end(result);
    }

    fn send(&self, worker: WorkerId, command: Command) {
        if let Some(worker) = self.workers.linked.get(&worker) {
            worker.send(command);
        }
    }

    pub(super) fn publish_catalog(&mut self, now: Instant) {
        self.publisher.publish(now, &self.workers, &mut self.registry);
        // A new catalog marks no revision as full, so that must be worked out again at once.
        self.next_spill = now;
        self.mark_retired(now);
    }

    fn mark_retired(&mut self, now: Instant) {
        self.dispatcher.mark_retired(now - self.epoch, |revision| self.publisher.is_retired(revision));
    }

    /// Whether nothing is left of any job. Tenants' records are not counted, since one stays until the
    /// tenant's token rate has recovered.
    pub(super) fn holds_nothing(&self) -> bool {
        self.jobs.is_empty()
            && self.deadlines.is_empty()
            && Counts { tenant_records: 0, ..self.dispatcher.counts() } == Counts::default()
    }
}
