//! Placement: which waiting requests start now, and where.
//!
//! A plan goes through the queue in order and finds each request's cheapest worker. If that worker is busy, the request
//! is *held back*: it stays in the queue, and the plan counts it against the worker, so that the requests behind it
//! look elsewhere. The request is not tied to that worker, as the next plan starts afresh.

use std::time::Duration;

use baton_core::Priority;

use super::entry::{Move, PlacedJob, RequestEntry};
use super::moves::PrefetchRoute;
use super::{REPLAN_INTERVAL, RevisionState};
use crate::cost::{Claim, Estimate};
use crate::decision::duration;
use crate::queue::Turn;
use crate::search::PrefixSearch;
use crate::worker::Worker;
use crate::{Candidate, Decision, Peer, Start};

/// How long a search of the index may be reused for holding a request back. A start always gets an up-to-date search.
const SEARCH_LIFE: Duration = Duration::from_millis(200);
/// The most requests that a plan holds back before it fills open workers whatever they cost.
const MAX_HELD: usize = 512;
/// A large fleet holds back fewer requests, so that a plan makes at most this many estimates for them.
const MAX_ESTIMATES: usize = 65_536;
/// The most workers that `explain` lists.
const MAX_CANDIDATES: usize = 8;

/// A worker that a request could go to, and the estimate for it there.
#[derive(Clone, Copy, Debug)]
struct Placement {
    worker_number: u16,
    estimate: Estimate,
}

impl RevisionState {
    /// Starts every waiting request that should start now. `last_id` is the id of the latest job on any link.
    pub(crate) fn plan(
        &mut self,
        now: Duration,
        ageing: Duration,
        last_id: &mut u64,
        decisions: &mut Vec<Decision>,
    ) {
        let mut workers = 0;
        for worker in self.workers.iter_mut().flatten() {
            worker.reserved = Claim::default();
            worker.first_held = None;
            workers += 1;
        }
        self.streams = self.count_streams();
        let most_held = MAX_HELD.min(MAX_ESTIMATES / usize::max(workers, 1));

        // Requests that do not start are taken out of the queue, so that the next one comes up, and put back at the
        // end.
        let mut set_aside = Vec::new();
        let mut held = 0;
        let mut promotions = self.queue.promotions(now, ageing);
        while let Some(turn) = promotions.pop().or_else(|| self.queue.next()) {
            if !self.has_open_worker(turn.priority) {
                // If a request that ageing has promoted finds no room, try the next one. But if the highest waiting
                // class finds no room, no lower class can.
                if turn.priority == turn.class { break } else { continue }
            }
            let placement = self.cheapest_placement(now, turn, held >= most_held);
            if let Some(placement) = placement.filter(|placement| placement.estimate.ready) {
                *last_id += 1;
                match self.prefetch_route(turn, placement) {
                    Some(route) => {
                        let prefetch = self.begin_prefetch(now, turn, route, &placement.estimate, *last_id);
                        decisions.extend(prefetch.map(Decision::Prefetch));
                    }
                    None => self.start(now, turn, placement, *last_id, decisions),
                }
                promotions = self.queue.promotions(now, ageing);
                promotions.retain(|turn| set_aside.iter().all(|(class, _)| *class != turn.class));
                continue;
            }
            set_aside.extend(self.queue[turn.class].remove(turn.serial).map(|place| (turn.class, place)));
            match placement {
                _ if held >= most_held => break,
                Some(placement) => {
                    self.hold(now, turn, placement);
                    held += 1;
                }
                None => {}
            }
        }
        for (class, place) in set_aside {
            self.queue[class].insert(place);
        }
        self.plan_at = (self.queue.len() > 0).then_some(now + REPLAN_INTERVAL);
    }

    fn has_open_worker(&self, priority: Priority) -> bool {
        let may_start = |worker: &&Worker| !worker.draining || !self.has_ready_worker;
        self.workers().filter(may_start).any(|worker| worker.is_open(priority))
    }

    /// A request's cheapest worker. With `at_once`, only workers that can start it now are considered.
    fn cheapest_placement(&mut self, now: Duration, turn: Turn, at_once: bool) -> Option<Placement> {
        let entry = self.entries.get_mut(&turn.serial)?;
        if entry.stranded_since.is_some() || entry.losses.fails_at.is_some() {
            return None;
        }
        let old = entry.search.take().filter(|search| now < search.at + SEARCH_LIFE);
        let entry = self.entries.get(&turn.serial)?;
        let mut search = old.unwrap_or_else(|| self.search_again(now, entry));
        let cheapest = |search: &PrefixSearch| {
            let eligible = self
                .placements(now, entry, turn.priority, search)
                .filter(|placement| placement.estimate.ready || !at_once);
            // Only the costs are compared, as whole estimates are too large to copy for every worker.
            let costs = eligible.map(|placement| (placement.estimate.cost, placement.worker_number));
            let (_, worker_number) = costs.reduce(|best, other| {
                let (best_cost, _) = best;
                let (cost, _) = other;
                if cost < best_cost || best_cost.is_nan() { other } else { best }
            })?;
            let demand = self.demand(&entry.request, turn.priority, entry.output_tokens);
            Some(Placement {
                worker_number,
                estimate: self.worker_at(worker_number)?.estimate(&demand, search),
            })
        };
        let mut placement = cheapest(&search);
        if search.version != self.index_version && placement.is_some_and(|placement| placement.estimate.ready)
        {
            search = self.search_again(now, entry);
            placement = cheapest(&search);
        }
        self.entries.get_mut(&turn.serial)?.search = Some(search);
        placement
    }

    /// The workers that may serve a request, each with its cost.
    fn placements<'a>(
        &'a self,
        now: Duration,
        entry: &'a RequestEntry,
        priority: Priority,
        search: &'a PrefixSearch,
    ) -> impl Iterator<Item = Placement> + 'a {
        let request = &entry.request;
        // If a request runs on a worker that is not draining, it is leaving only because that worker just prefills.
        let prefiller =
            entry.job.and_then(|job| self.worker_at(job.worker_number)).filter(|worker| !worker.draining);
        let any_is_ready = self.has_ready_worker_for(entry);
        let is_able = move |worker: &&Worker| {
            entry.may_go_to(worker, any_is_ready)
                && prefiller.is_none_or(|prefiller| worker.decodes_for(prefiller))
        };
        let bound_to = entry.job.and_then(|job| job.moving.bound_to(now));
        let bound_to = bound_to.filter(|&id| self.workers().filter(is_able).any(|worker| worker.id == id));
        let able = move || {
            self.workers().filter(is_able).filter(move |worker| bound_to.is_none_or(|id| worker.id == id))
        };
        let has_same_fingerprint = |worker: &Worker| worker.details.spec.fingerprint == request.fingerprint;
        let needs_same_fingerprint = !request.fingerprint.is_empty() && able().any(has_same_fingerprint);
        let demand = self.demand(request, priority, entry.output_tokens);
        // A wait that has outlasted its estimate is likely to go on. Adding it to the cost of busy workers means that
        // no request is held back for ever.
        let held = entry.held_since.map_or(0.0, |since| now.saturating_sub(since).as_secs_f64());
        let is_suspect = entry.losses.is_suspect();
        let allowed = able().filter(move |worker| {
            (!needs_same_fingerprint || has_same_fingerprint(worker)) && entry.refusals.allow(now, worker)
        });
        allowed.filter(move |worker| !(is_suspect && self.holds_suspect(worker))).map(move |worker| {
            let mut estimate = worker.estimate(&demand, search);
            if !estimate.ready {
                estimate.cost += held;
            }
            Placement { worker_number: worker.id.number, estimate }
        })
    }

    /// Counts a request that stays in the queue against the busy worker that it waits for.
    fn hold(&mut self, now: Duration, turn: Turn, placement: Placement) {
        if let Some(worker) = &mut self.workers[usize::from(placement.worker_number)] {
            worker.reserved.add(placement.estimate.claim);
            worker.first_held.get_or_insert((turn.priority, placement.estimate.claim));
        }
        if let Some(entry) = self.entries.get_mut(&turn.serial) {
            entry.held_since.get_or_insert(now);
        }
    }

    /// The peer that a placement would fetch from, according to the request's latest search.
    fn peer(&self, entry: &RequestEntry, placement: Placement) -> Option<Peer> {
        if placement.estimate.copy.reuse.peer == 0 {
            return None;
        }
        let source = self.worker_at(placement.worker_number)?.fetch_source(entry.search.as_ref()?)?;
        // `source.tokens` may count the output of all choices together, but the peer's tokens are those of one
        // sequence. So the output is divided among the choices.
        let output =
            entry.request.resumed_tokens.saturating_add(entry.output_tokens) / entry.request.sequences.max(1);
        let tokens = source.tokens.min(entry.request.prompt_tokens.saturating_add(output));
        Some(Peer { worker: self.worker_at(source.worker_number)?.id, tokens })
    }

    /// The ends of a prefetch, if the request still runs elsewhere and can go on there while its pages are copied.
    fn prefetch_route(&self, turn: Turn, placement: Placement) -> Option<PrefetchRoute> {
        let entry = self.entries.get(&turn.serial)?;
        let to = self.worker_at(placement.worker_number)?.id;
        entry.job.filter(|job| job.moving.wants_prefetch_to(to))?;
        Some(PrefetchRoute { peer: self.peer(entry, placement)?, to })
    }

    /// Sends a request to a worker as the job `id`, after cancelling any job that it still has elsewhere.
    fn start(
        &mut self,
        now: Duration,
        turn: Turn,
        placement: Placement,
        id: u64,
        decisions: &mut Vec<Decision>,
    ) {
        let Turn { serial, class, priority } = turn;
        let candidates = self.candidates(now, turn, placement).unwrap_or_default();
        let peer = self.entries.get(&serial).and_then(|entry| self.peer(entry, placement));
        let search = self.entries.get_mut(&serial).and_then(|entry| entry.search.take());
        let mut left = None;
        if let Some(job) = self.end_job(serial)
            && let Some(worker) = &self.workers[usize::from(job.worker_number)]
        {
            left = Some(worker.id);
            decisions.push(Decision::Cancel { worker: worker.id, id: job.id });
        }
        self.dequeue(serial);
        let ticket = self.ticket(serial);
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        let Some(worker) = &mut self.workers[usize::from(placement.worker_number)] else { return };
        // The tenant's fair share is not charged for computing a prompt again after a hand-off.
        let uncached = entry.request.tokens() - u64::from(placement.estimate.cached_tokens);
        let charged = if entry.accepted { 0.0 } else { uncached as f64 };
        self.queue[class].serve(&entry.place.tenant, charged);
        self.queue.started(turn);
        entry.left = entry.left.or(left);
        entry.job = Some(PlacedJob {
            worker_number: placement.worker_number,
            id,
            priority,
            charged,
            fetches: peer.is_some(),
            has_begun: false,
            has_token: false,
            stays: false,
            moving: Move::default(),
        });

        worker.send(id, serial, priority, placement.estimate.claim);
        if let Some(need) = entry.request.adapter {
            worker.details.adapters.jobs.add(need.digest);
        }
        if let Some(search) = search {
            if !entry.accepted {
                self.hit_rate.count(placement.estimate.cached_tokens, entry.request.prompt_tokens);
                let shared_pages = search.most_shared_tokens() / worker.page_tokens();
                self.hot_prefixes.count(&entry.request.hashes, shared_pages as usize);
            }
            self.index.credit(id, placement.worker_number, &entry.request.pages, &search.matches);
        }
        self.index_version += 1;
        let even_if_draining = worker.draining;
        let start = Start { ticket, worker: worker.id, id, priority, even_if_draining, peer, candidates };
        decisions.push(Decision::Start(start));
    }

    /// For a request that asked for `explain`, the chosen worker and the next cheapest.
    fn candidates(&self, now: Duration, turn: Turn, chosen: Placement) -> Option<Vec<Candidate>> {
        let entry = self.entries.get(&turn.serial).filter(|entry| entry.request.explain)?;
        let search = entry.search.as_ref()?;
        let placements = self.placements(now, entry, turn.priority, search);
        let mut others: Vec<_> =
            placements.filter(|placement| placement.worker_number != chosen.worker_number).collect();
        others.sort_by(|one, other| one.estimate.cost.total_cmp(&other.estimate.cost));
        let candidate = |placement: Placement| {
            let Placement { worker_number, estimate } = placement;
            Some(Candidate {
                worker: self.worker_at(worker_number)?.id,
                cached_tokens: estimate.cached_tokens,
                reuse: estimate.copy.reuse,
                peer: self.peer(entry, placement).map(|peer| peer.worker),
                copying: duration(estimate.copy.seconds),
                adapter_load: duration(estimate.adapter_load),
                hands_off: estimate.hands_off,
                first_token: duration(estimate.first_token),
                cost: duration(estimate.cost),
            })
        };
        [chosen].into_iter().chain(others).take(MAX_CANDIDATES).map(candidate).collect()
    }
}
