//! A trace as jobs for engines and as requests for routers.

use anyhow::{Result, ensure};
use baton_core::{
    AdapterSpec, Draw, Ending, Generation, Job, JobSpec, ModelCard, PageHash, Rules, Stopping, Task, TokenId,
};
use baton_dispatch::Request;
use lru::LruCache;

use super::adapters::Adapters;
use crate::trace::{Record, Trace};

/// A prompt's tokens are held in memory, so a mistaken length must not pass.
const LONGEST_REQUEST: usize = 100_000_000;

/// What the model and the flags decide about every job.
#[derive(Clone, Copy)]
pub(super) struct JobSettings {
    pub(super) page_tokens: u32,
    /// The most tokens of a prompt and its output.
    pub(super) context: usize,
    pub(super) adapters: Adapters,
}

pub(super) struct Workload {
    pub(super) trace: Trace,
    pub(super) page_tokens: u32,
    /// How many of the trace's requests were dropped because a router would refuse their length.
    pub(super) too_long: usize,
    /// What a router knows of each record of the trace.
    pub(super) requests: Vec<Request>,
    /// The adapter of each record of the trace.
    adapters: Vec<Option<AdapterSpec>>,
}

impl Workload {
    pub(super) fn new(mut trace: Trace, settings: JobSettings) -> Result<Self> {
        let JobSettings { page_tokens, context, adapters } = settings;
        let all_records = trace.records.len();
        trace.records.retain(|record| record.tokens() <= context);
        ensure!(
            !trace.records.is_empty(),
            "every request of the trace is longer than the model's context, which is {context} tokens"
        );
        let too_long = all_records - trace.records.len();
        let adapters = adapters.assign(&trace.records);
        let mut workload = Self { trace, page_tokens, too_long, requests: Vec::new(), adapters };
        ensure!(
            workload.longest_request() <= LONGEST_REQUEST,
            "the trace has a request of {} tokens; the most that can be simulated is {LONGEST_REQUEST}",
            workload.longest_request()
        );
        for index in 0..workload.trace.records.len() {
            let (job, _) = workload.job(index, 0)?;
            workload.requests.push(Request::new(&job, "", page_tokens));
        }
        Ok(workload)
    }

    /// The tokens of the longest prompt with its output.
    pub(super) fn longest_request(&self) -> usize {
        self.trace.records.iter().map(Record::tokens).max().unwrap_or(0)
    }

    /// The trace's own mean rate. It is infinite if all requests come at one time.
    pub(super) fn requests_per_second(&self) -> f64 {
        self.requests.len() as f64 / self.trace.seconds()
    }

    /// The job of the request at `index`, once it has had `given` tokens of output.
    pub(super) fn job(&self, index: usize, given: u32) -> Result<(Job, Box<dyn Rules>)> {
        let record = &self.trace.records[index];
        let stopping = Stopping {
            max_tokens: Some(record.output_tokens),
            context_limit: u32::MAX,
            ..Stopping::default()
        };
        let generation = Generation { choices: vec![Some(output(given))], stopping, ..Generation::default() };
        let spec = JobSpec {
            prompt: self.prompt(index),
            media: Vec::new(),
            cache_root: PageHash::root("", &record.copy.to_string()),
            adapter: self.adapters[index].clone(),
            priority: Default::default(),
            task: Task::Generate(Box::new(generation)),
        };
        let model = ModelCard { context_length: u32::MAX, vocab_size: 257, ..ModelCard::default() };
        Ok((Job::new(spec, &model)?, Box::new(Countdown(record.output_tokens - given))))
    }

    /// Makes up a prompt in which each block starts with the bytes of its id. No token is 0, which all output is,
    /// so output never matches a prompt.
    fn prompt(&self, index: usize) -> Vec<TokenId> {
        let record = &self.trace.records[index];
        let mut prompt = vec![TokenId(1); record.prompt_tokens as usize];
        for (block, id) in prompt.chunks_mut(self.trace.block_tokens as usize).zip(record.block_ids(index)) {
            for (token, byte) in block.iter_mut().zip(id.to_le_bytes()) {
                *token = TokenId(u32::from(byte) + 1);
            }
        }
        prompt
    }

    /// Extends `pages`, the hashes of a request's prompt, with the whole pages that `given` tokens of output add.
    pub(super) fn add_output_pages(&self, index: usize, given: u32, pages: &mut Vec<PageHash>) -> Result<()> {
        let page_tokens = self.page_tokens as usize;
        let (job, _) = self.job(index, 0)?;
        let rest = [&job.prompt[pages.len() * page_tokens..], &output(given)].concat();
        job.page_namer().extend(pages, &rest, page_tokens);
        Ok(())
    }

    /// The share of prompt tokens that one least-recently-used cache of `cache_tokens` would serve.
    pub(super) fn pooled_hit_rate(&self, cache_tokens: u64) -> f64 {
        let pages = (cache_tokens / u64::from(self.page_tokens)) as usize;
        let mut cache = LruCache::unbounded();
        let mut hit_tokens = 0;
        for request in &self.requests {
            let cacheable = &request.pages[..(request.cacheable_tokens / self.page_tokens) as usize];
            let hits = cacheable.iter().take_while(|page| cache.contains(*page)).count();
            hit_tokens += hits as u64 * u64::from(self.page_tokens);
            // The end of a prompt goes in first, so that a prefix outlives what follows it.
            for &page in request.pages.iter().rev() {
                cache.put(page, ());
            }
            while cache.len() > pages {
                cache.pop_lru();
            }
        }
        hit_tokens as f64 / self.prompt_tokens() as f64
    }

    pub(super) fn prompt_tokens(&self) -> u64 {
        self.requests.iter().map(|request| u64::from(request.prompt_tokens)).sum()
    }
}

fn output(tokens: u32) -> Vec<TokenId> {
    vec![TokenId(0); tokens as usize]
}

/// Ends a choice after the trace's number of tokens.
struct Countdown(u32);

impl Rules for Countdown {
    fn prepare(&mut self, _: &mut Draw, _: Option<&[f32]>) -> baton_core::Result<()> {
        Ok(())
    }

    fn accept(&mut self, _: TokenId) -> baton_core::Result<Option<Ending>> {
        self.0 -= 1;
        Ok((self.0 == 0).then_some(Ending::MaxTokens))
    }
}
