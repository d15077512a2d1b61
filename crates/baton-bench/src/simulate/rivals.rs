//! Other routers' placement rules. Each sends a request at once, and has Baton's exact index of every tier.

use std::time::Duration;

use anyhow::Result;
use baton_core::{Paging, Report};
use baton_dispatch::{Matches, PrefixIndex, Request, WorkerSpec};
use baton_engine::JobKey;
use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use rand::prelude::*;

use super::router::{Command, Router, Update};

/// SGLang balances by load once workers differ by more than both of these,
const SGLANG_GAP: usize = 64;
const SGLANG_FACTOR: f64 = 1.5;
/// and otherwise follows a prefix that covers more than this share of the prompt.
const SGLANG_COVER: f64 = 0.3;

#[derive(Clone, Copy, Debug)]
pub(super) enum Rule {
    RoundRobin,
    LeastLoaded,
    Sglang,
    Dynamo,
}

/// What the router has sent to one worker and not yet seen end.
#[derive(Default)]
struct Books {
    requests: usize,
    /// The uncached tokens of those that have had no token yet.
    prefill_tokens: u64,
    /// How many of them hold each whole page.
    pages: HashMap<u64, u32>,
}

pub(super) struct Rival {
    rule: Rule,
    page_tokens: u32,
    index: PrefixIndex,
    workers: Vec<Books>,
    /// By job id: the request, and its part of [`Books::prefill_tokens`].
    running: HashMap<u64, (Request, u64)>,
    starts: Vec<(usize, Command)>,
    random: StdRng,
}

impl Rival {
    pub(super) fn new(rule: Rule, specs: impl Iterator<Item = WorkerSpec>, paging: &Paging) -> Self {
        let mut index = PrefixIndex::default();
        let mut workers = Vec::new();
        for (worker, spec) in (0..).zip(specs) {
            index.add_worker(worker, paging, spec.slowest_tier());
            workers.push(Books::default());
        }
        Self {
            rule,
            page_tokens: paging.page_tokens() as u32,
            index,
            workers,
            running: HashMap::new(),
            starts: Vec::new(),
            random: StdRng::seed_from_u64(1),
        }
    }

    fn uncached(&self, request: &Request, matches: &Matches, worker: usize) -> u64 {
        u64::from(request.prompt_tokens - matches.pages(worker as u16) * self.page_tokens)
    }

    /// A score for each worker. The least wins, and ties are random.
    fn scores(&self, index: usize, request: &Request, matches: &Matches) -> Vec<(u64, usize)> {
        let workers = || self.workers.iter().enumerate();
        let loads = || self.workers.iter().map(|books| books.requests);
        let by_load = || loads().map(|load| (0, load)).collect();
        match self.rule {
            Rule::RoundRobin => {
                workers().map(|(worker, _)| (0, usize::from(worker != index % self.workers.len()))).collect()
            }
            Rule::LeastLoaded => by_load(),
            Rule::Sglang => {
                let (least, most) = (loads().min().unwrap_or(0), loads().max().unwrap_or(0));
                let unbalanced = most - least > SGLANG_GAP && most as f64 > SGLANG_FACTOR * least as f64;
                let by_prefix: Vec<_> = workers()
                    .map(|(worker, books)| (self.uncached(request, matches, worker), books.requests))
                    .collect();
                let covers = |&(uncached, _): &(u64, _)| {
                    1.0 - uncached as f64 / f64::from(request.prompt_tokens) > SGLANG_COVER
                };
                if !unbalanced && by_prefix.iter().any(covers) { by_prefix } else { by_load() }
            }
            Rule::Dynamo => workers()
                .map(|(worker, books)| {
                    let prefill = books.prefill_tokens + self.uncached(request, matches, worker);
                    let shared = request.pages.partition_point(|page| books.pages.contains_key(page));
                    // Each request also has a partial page of its own.
                    let held = books.pages.len() + books.requests + request.pages.len() - shared;
                    (prefill + held as u64 * u64::from(self.page_tokens), 0)
                })
                .collect(),
        }
    }
}

impl Router for Rival {
    fn keeps_queue(&self) -> bool {
        false
    }

    fn submit(&mut self, _: Duration, index: usize, request: Request) -> Result<()> {
        let matches = self.index.matches(&request.pages);
        let scores = self.scores(index, &request, &matches);
        let least = scores.iter().min();
        let worker = (0..scores.len())
            .filter(|&worker| Some(&scores[worker]) == least)
            .choose(&mut self.random)
            .unwrap_or(0);

        let (id, uncached) = (index as u64, self.uncached(&request, &matches, worker));
        let books = &mut self.workers[worker];
        books.requests += 1;
        books.prefill_tokens += uncached;
        request.pages.iter().for_each(|&page| *books.pages.entry(page).or_default() += 1);
        self.index.promise(id, worker as u16, &request.pages, &matches);
        self.running.insert(id, (request, uncached));
        self.starts.push((worker, Command::Start { job: JobKey { link: id, id }, peer: None }));
        Ok(())
    }

    fn update(&mut self, _: Duration, worker: usize, update: &mut Update) {
        update.pages.iter().for_each(|&event| self.index.apply(worker as u16, event));
        let books = &mut self.workers[worker];
        for (job, report) in &update.reports {
            let (Report::Token { ending, .. }, Entry::Occupied(mut running)) =
                (report, self.running.entry(job.id))
            else {
                continue;
            };
            books.prefill_tokens -= std::mem::take(&mut running.get_mut().1);
            self.index.settle(job.id);
            if ending.is_some() {
                books.requests -= 1;
                for &page in running.remove().0.pages.iter() {
                    books
                        .pages
                        .entry(page)
                        .and_replace_entry_with(|_, holders| (holders > 1).then(|| holders - 1));
                }
            }
        }
    }

    fn poll(&mut self, _: Duration) -> Result<Vec<(usize, Command)>> {
        Ok(std::mem::take(&mut self.starts))
    }

    fn next_wakeup(&self) -> Option<Duration> {
        None
    }
}
