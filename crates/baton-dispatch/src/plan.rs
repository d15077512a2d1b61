//! Placement: which waiting requests start now, and where.
//!
//! A plan goes through the queue in order and gives each request its cheapest worker. If that
//! worker is busy, the request stays in the queue and the plan counts it against the worker, so
//! that the requests behind it look elsewhere. Nothing is bound: the next plan starts afresh.

use std::time::Duration;

use baton_core::Priority;

use crate::cost::{Claim, Estimate};
use crate::decision::duration;
use crate::entry::{Entry, Run};
use crate::moves::{Move, Route};
use crate::pool::Pool;
use crate::queue::Turn;
use crate::search::Search;
use crate::worker::Worker;
use crate::{Candidate, Decision, Peer, Start};

/// How long a plan that left requests waiting stands, unless a worker opens first.
pub(crate) const REPLAN: Duration = Duration::from_millis(50);
/// How long a search of the index serves for holding a request back. A start always has a fresh one.
const SEARCH_LIFE: Duration = Duration::from_millis(200);
/// The most requests that a plan holds back before it fills open workers whatever they cost.
const MAX_HELD: usize = 512;
/// A large fleet holds fewer, so that a plan makes no more than this many estimates for them.
const MAX_ESTIMATES: usize = 65_536;
/// The most workers that `explain` lists.
const MAX_CANDIDATES: usize = 8;

/// A request's cheapest worker.
#[derive(Clone, Copy, Debug)]
struct Choice {
    slot: u16,
    estimate: Estimate,
}

impl Pool {
    /// Starts what can start. `last_id` is the id of the latest job on any link.
    pub(crate) fn plan(
        &mut self,
        now: Duration,
        ageing: Duration,
        last_id: &mut u64,
        decisions: &mut Vec<Decision>,
    ) {
        let mut workers = 0;
        for worker in self.workers.iter_mut().flatten() {
            (worker.reserved, worker.awaited) = (Claim::default(), None);
            workers += 1;
        }
        self.streams = self.count_streams();
        let most_held = MAX_HELD.min(MAX_ESTIMATES / usize::max(workers, 1));

        let mut passed_over = Vec::new();
        let mut held = 0;
        let mut promotions = self.queue.promotions(now, ageing);
        while let Some(turn) = promotions.pop().or_else(|| self.queue.next()) {
            if !self.has_open_worker(turn.priority) {
                if turn.priority == turn.class { break } else { continue }
            }
            let choice = self.choose(now, turn, held >= most_held);
            if let Some(choice) = choice.filter(|choice| choice.estimate.ready) {
                *last_id += 1;
                match self.prefetch_route(turn, choice) {
                    Some(route) => {
                        let prefetch = self.begin_prefetch(now, turn, route, &choice.estimate, *last_id);
                        decisions.extend(prefetch.map(Decision::Prefetch));
                    }
                    None => self.start(now, turn, choice, *last_id, decisions),
                }
                promotions = self.queue.promotions(now, ageing);
                promotions.retain(|turn| passed_over.iter().all(|(class, _)| *class != turn.class));
                continue;
            }
            passed_over.extend(self.queue[turn.class].remove(turn.serial).map(|place| (turn.class, place)));
            match choice {
                _ if held >= most_held => break,
                Some(choice) => {
                    self.hold(now, turn, choice);
                    held += 1;
                }
                None => {}
            }
        }
        for (class, place) in passed_over {
            self.queue[class].insert(place);
        }
        self.plan_at = (self.queue.len() > 0).then_some(now + REPLAN);
    }

    fn has_open_worker(&self, priority: Priority) -> bool {
        let may_start = |worker: &&Worker| !worker.draining || !self.has_ready_worker;
        self.workers().filter(may_start).any(|worker| worker.is_open(priority))
    }

    fn choose(&mut self, now: Duration, turn: Turn, at_once: bool) -> Option<Choice> {
        let entry = self.entries.get_mut(&turn.serial)?;
        if entry.stranded.is_some() || entry.losses.fails_at.is_some() {
            return None;
        }
        let old = entry.search.take().filter(|search| now < search.at + SEARCH_LIFE);
        let entry = self.entries.get(&turn.serial)?;
        let mut search = old.unwrap_or_else(|| self.search_again(now, entry));
        let cheapest = |search: &Search| {
            let eligible = self
                .choices(now, entry, turn.priority, search)
                .filter(|choice| choice.estimate.ready || !at_once);
            let costs = eligible.map(|choice| (choice.estimate.cost, choice.slot));
            let (_, slot) =
                costs.reduce(|best, other| if other.0 < best.0 || best.0.is_nan() { other } else { best })?;
            let demand = self.demand(&entry.request, turn.priority, entry.output_tokens);
            Some(Choice {
                slot,
                estimate: self.workers[usize::from(slot)].as_ref()?.estimate(&demand, search),
            })
        };
        let mut choice = cheapest(&search);
        if search.version != self.index_version && choice.is_some_and(|choice| choice.estimate.ready) {
            search = self.search_again(now, entry);
            choice = cheapest(&search);
        }
        self.entries.get_mut(&turn.serial)?.search = Some(search);
        choice
    }

    /// The workers that may serve a request, each with its cost.
    fn choices<'a>(
        &'a self,
        now: Duration,
        entry: &'a Entry,
        priority: Priority,
        search: &'a Search,
    ) -> impl Iterator<Item = Choice> + 'a {
        let request = &entry.request;
        // A request that runs on a ready worker is leaving it only because that one prefills.
        let prefiller = entry
            .run
            .and_then(|run| self.workers[usize::from(run.slot)].as_ref())
            .filter(|worker| !worker.draining);
        let any_is_ready = self.has_ready_worker_for(entry);
        let is_able = move |worker: &&Worker| {
            entry.may_go_to(worker, any_is_ready)
                && prefiller.is_none_or(|prefiller| worker.decodes_for(prefiller))
        };
        let bound_to = entry.run.and_then(|run| run.moving.bound_to(now));
        let bound_to = bound_to.filter(|&id| self.workers().filter(is_able).any(|worker| worker.id == id));
        let able = move || {
            self.workers().filter(is_able).filter(move |worker| bound_to.is_none_or(|id| worker.id == id))
        };
        let alike = |worker: &Worker| worker.books.spec.fingerprint == request.fingerprint;
        let only_alike = !request.fingerprint.is_empty() && able().any(alike);
        let demand = self.demand(request, priority, entry.output_tokens);
        // A wait that has already outlasted its estimate is likely to go on, so no request is held forever.
        let held = entry.held_since.map_or(0.0, |since| now.saturating_sub(since).as_secs_f64());
        let is_suspect = entry.losses.is_suspect();
        let allowed =
            able().filter(move |worker| (!only_alike || alike(worker)) && entry.refusals.allow(now, worker));
        allowed.filter(move |worker| !(is_suspect && self.holds_suspect(worker))).map(move |worker| {
            let mut estimate = worker.estimate(&demand, search);
            if !estimate.ready {
                estimate.cost += held;
            }
            Choice { slot: worker.id.slot, estimate }
        })
    }

    fn hold(&mut self, now: Duration, turn: Turn, choice: Choice) {
        if let Some(worker) = &mut self.workers[usize::from(choice.slot)] {
            worker.reserved.add(choice.estimate.claim);
            worker.awaited.get_or_insert((turn.priority, choice.estimate.claim));
        }
        if let Some(entry) = self.entries.get_mut(&turn.serial) {
            entry.held_since.get_or_insert(now);
        }
    }

    /// The worker that a choice fetches from, by the request's latest search.
    fn peer(&self, entry: &Entry, choice: Choice) -> Option<Peer> {
        if choice.estimate.copy.reuse.peer == 0 {
            return None;
        }
        let source = entry.search.as_ref()?.source_for(self.workers[usize::from(choice.slot)].as_ref()?)?;
        // A source counts the output of all choices together, and a worker asks about one.
        let output =
            entry.request.resumed_tokens.saturating_add(entry.output_tokens) / entry.request.sequences.max(1);
        let tokens = source.tokens.min(entry.request.prompt_tokens.saturating_add(output));
        Some(Peer { worker: self.workers[usize::from(source.slot)].as_ref()?.id, tokens })
    }

    /// Set if the request still runs elsewhere, and can go on there while its pages are copied.
    fn prefetch_route(&self, turn: Turn, choice: Choice) -> Option<Route> {
        let entry = self.entries.get(&turn.serial)?;
        let to = self.workers[usize::from(choice.slot)].as_ref()?.id;
        entry.run.filter(|run| run.moving.wants_prefetch_to(to))?;
        Some(Route { peer: self.peer(entry, choice)?, to })
    }

    fn start(&mut self, now: Duration, turn: Turn, choice: Choice, id: u64, decisions: &mut Vec<Decision>) {
        let Turn { serial, class, priority } = turn;
        let candidates = self.candidates(now, turn, choice).unwrap_or_default();
        let peer = self.entries.get(&serial).and_then(|entry| self.peer(entry, choice));
        let search = self.entries.get_mut(&serial).and_then(|entry| entry.search.take());
        let mut left = None;
        if let Some(run) = self.end_run(serial)
            && let Some(worker) = &self.workers[usize::from(run.slot)]
        {
            left = Some(worker.id);
            decisions.push(Decision::Cancel { worker: worker.id, id: run.id });
        }
        self.dequeue(serial);
        let ticket = self.ticket(serial);
        let (Some(entry), Some(worker)) =
            (self.entries.get_mut(&serial), &mut self.workers[usize::from(choice.slot)])
        else {
            return;
        };
        // Computing a prompt again after a hand-off is no service to its tenant.
        let uncached = entry.request.tokens() - u64::from(choice.estimate.cached_tokens);
        let charged = if entry.accepted { 0.0 } else { uncached as f64 };
        self.queue[class].serve(&entry.place.tenant, charged);
        self.queue.started(turn);
        entry.left = entry.left.or(left);
        entry.run = Some(Run {
            slot: choice.slot,
            id,
            priority,
            charged,
            fetches: peer.is_some(),
            has_begun: false,
            has_token: false,
            stays: false,
            moving: Move::default(),
        });

        worker.send(id, serial, priority, choice.estimate.claim);
        if let Some(need) = entry.request.adapter {
            worker.books.adapters.jobs.add(need.digest);
        }
        if let Some(search) = search {
            if !entry.accepted {
                self.hit_rate.count(choice.estimate.cached_tokens, entry.request.prompt_tokens);
                let shared_pages = search.most_shared_tokens() / worker.page_tokens();
                self.hot_prefixes.count(&entry.request.hashes, shared_pages as usize);
            }
            self.index.promise(id, choice.slot, &entry.request.pages, &search.matches);
        }
        self.index_version += 1;
        let even_if_draining = worker.draining;
        let start = Start { ticket, worker: worker.id, id, priority, even_if_draining, peer, candidates };
        decisions.push(Decision::Start(start));
    }

    fn candidates(&self, now: Duration, turn: Turn, chosen: Choice) -> Option<Vec<Candidate>> {
        let entry = self.entries.get(&turn.serial).filter(|entry| entry.request.explain)?;
        let search = entry.search.as_ref()?;
        let choices = self.choices(now, entry, turn.priority, search);
        let mut others: Vec<_> = choices.filter(|choice| choice.slot != chosen.slot).collect();
        others.sort_by(|one, other| one.estimate.cost.total_cmp(&other.estimate.cost));
        let candidate = |choice: Choice| {
            let Choice { slot, estimate } = choice;
            Some(Candidate {
                worker: self.workers[usize::from(slot)].as_ref()?.id,
                cached_tokens: estimate.cached_tokens,
                reuse: estimate.copy.reuse,
                peer: self.peer(entry, choice).map(|peer| peer.worker),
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
