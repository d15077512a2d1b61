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

/// SGLang ignores prefixes once its workers' request counts differ by more than both this gap and this factor.
const SGLANG_GAP: usize = 64;
const SGLANG_FACTOR: f64 = 1.5;
/// SGLang follows a cached prefix only if it covers more than this share of the prompt.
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
struct WorkerLoad {
    requests: usize,
    /// The uncached prompt tokens of the requests that have had no output yet.
    prefill_tokens: u64,
    /// For each whole page, how many of the requests hold it.
    pages: HashMap<u64, u32>,
}

/// A request that has been sent to a worker.
struct Running {
    request: Request,
    /// Its part of [`WorkerLoad::prefill_tokens`], which is 0 once it has had a token.
    prefill_tokens: u64,
}

/// How a rule ranks one worker for a request. Lower is better, and `requests` only breaks ties.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    cost: u64,
    requests: usize,
}

pub(super) struct Rival {
    rule: Rule,
    page_tokens: u32,
    index: PrefixIndex,
    workers: Vec<WorkerLoad>,
    /// By job id.
    running: HashMap<u64, Running>,
    starts: Vec<(usize, Command)>,
    random: StdRng,
}

impl Rival {
    pub(super) fn new(rule: Rule, specs: impl Iterator<Item = WorkerSpec>, paging: &Paging) -> Self {
        let mut index = PrefixIndex::default();
        let mut workers = Vec::new();
        for (worker, spec) in (0..).zip(specs) {
            index.add_worker(worker, paging, spec.slowest_tier());
            workers.push(WorkerLoad::default());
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

    /// Scores each worker for the request at `index` of the trace.
    fn scores(&self, index: usize, request: &Request, matches: &Matches) -> Vec<Score> {
        let workers = self.workers.iter().enumerate();
        match self.rule {
            Rule::RoundRobin => {
                let turn = index % self.workers.len();
                workers.map(|(worker, _)| Score { cost: u64::from(worker != turn), requests: 0 }).collect()
            }
            Rule::LeastLoaded => self.scores_by_load(),
            Rule::Sglang => self.sglang_scores(request, matches),
            Rule::Dynamo => workers
                .map(|(worker, load)| {
                    let prefill = load.prefill_tokens + self.uncached(request, matches, worker);
                    let shared = request.pages.partition_point(|page| load.pages.contains_key(page));
                    // Each request also has a partial page of its own.
                    let held = load.pages.len() + load.requests + request.pages.len() - shared;
                    Score { cost: prefill + held as u64 * u64::from(self.page_tokens), requests: 0 }
                })
                .collect(),
        }
    }

    fn scores_by_load(&self) -> Vec<Score> {
        self.workers.iter().map(|load| Score { cost: 0, requests: load.requests }).collect()
    }

    fn sglang_scores(&self, request: &Request, matches: &Matches) -> Vec<Score> {
        let request_counts = || self.workers.iter().map(|load| load.requests);
        let least = request_counts().min().unwrap_or(0);
        let most = request_counts().max().unwrap_or(0);
        let is_unbalanced = most - least > SGLANG_GAP && most as f64 > SGLANG_FACTOR * least as f64;
        let by_prefix: Vec<_> = request_counts()
            .enumerate()
            .map(|(worker, requests)| Score { cost: self.uncached(request, matches, worker), requests })
            .collect();
        let covers =
            |score: &Score| 1.0 - score.cost as f64 / f64::from(request.prompt_tokens) > SGLANG_COVER;
        if !is_unbalanced && by_prefix.iter().any(covers) { by_prefix } else { self.scores_by_load() }
    }
}

impl Router for Rival {
    fn keeps_queue(&self) -> bool {
        false
    }

    fn submit(&mut self, _: Duration, index: usize, request: Request) -> Result<()> {
        let matches = self.index.matches(&request.pages);
        let scores = self.scores(index, &request, &matches);
        // Ties are broken at random.
        let least = scores.iter().min();
        let worker = (0..scores.len())
            .filter(|&worker| Some(&scores[worker]) == least)
            .choose(&mut self.random)
            .unwrap_or(0);

        let id = index as u64;
        let uncached = self.uncached(&request, &matches, worker);
        let load = &mut self.workers[worker];
        load.requests += 1;
        load.prefill_tokens += uncached;
        for &page in request.pages.iter() {
            *load.pages.entry(page).or_default() += 1;
        }
        self.index.credit(id, worker as u16, &request.pages, &matches);
        self.running.insert(id, Running { request, prefill_tokens: uncached });
        self.starts.push((worker, Command::Start { job: JobKey { link: id, id }, peer: None }));
        Ok(())
    }

    fn update(&mut self, _: Duration, worker: usize, update: &mut Update) {
        for &event in &update.pages {
            self.index.apply(worker as u16, event);
        }
        let load = &mut self.workers[worker];
        for (job, report) in &update.reports {
            let Report::Token { ending, .. } = report else { continue };
            let Entry::Occupied(mut running) = self.running.entry(job.id) else { continue };
            load.prefill_tokens -= std::mem::take(&mut running.get_mut().prefill_tokens);
            self.index.end_credit(job.id);
            if ending.is_some() {
                load.requests -= 1;
                for &page in running.remove().request.pages.iter() {
                    load.pages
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
