//! A trace as jobs for engines and requests for routers. A page is one block of the trace.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use baton_core::{
    AdapterSpec, Draw, Ending, Generation, Job, JobSpec, ModelCard, PageHash, Rules, Stopping, Task, TokenId,
};
use baton_dispatch::Request;
use hashbrown::HashMap;

use super::fleet::Hardware;
use crate::trace::{Record, Trace};

pub(super) struct Workload {
    pub(super) trace: Trace,
    /// One for each record.
    pub(super) requests: Vec<Request>,
    /// Likewise.
    adapters: Vec<Option<AdapterSpec>>,
}

impl Workload {
    pub(super) fn new(trace: Trace, hardware: &Hardware) -> Result<Self> {
        let card = hardware.card;
        let length = |record: &Record| record.prompt_tokens as usize + record.output_tokens as usize;
        let longest = trace.records.iter().map(length).max().unwrap_or(0);
        let fits = card.paging(trace.block_tokens).longest_sequence(card.capacity(trace.block_tokens).pages);
        ensure!(
            longest <= fits,
            "the trace has a request of {longest} tokens, and a worker's pool holds {fits}; raise --kv-tokens"
        );
        let adapters = hardware.adapters.assign(&trace.records);
        let mut workload = Self { trace, requests: Vec::new(), adapters };
        for index in 0..workload.trace.records.len() {
            let (job, _) = workload.job(index, 0)?;
            workload.requests.push(Request::new(&job, "", workload.trace.block_tokens));
        }
        Ok(workload)
    }

    /// The job of a request that has `given` tokens of output so far.
    pub(super) fn job(&self, index: usize, given: u32) -> Result<(Job, Box<dyn Rules>)> {
        let record = &self.trace.records[index];
        let job = job(record, self.adapters[index].clone(), self.trace.block_tokens, given)?;
        Ok((job, Box::new(Countdown(record.output_tokens - given))))
    }

    /// Continues the whole `pages` of a request's prompt through `given` tokens of output.
    pub(super) fn add_output_pages(&self, index: usize, given: u32, pages: &mut Vec<PageHash>) -> Result<()> {
        let page_tokens = self.trace.block_tokens as usize;
        let (job, _) = self.job(index, 0)?;
        let rest = [&job.prompt[pages.len() * page_tokens..], &output(given)].concat();
        job.page_namer().extend(pages, &rest, page_tokens);
        Ok(())
    }

    /// The share of prompt tokens that one least-recently-used cache of this many pages would serve.
    pub(super) fn pooled_hit_rate(&self, pages: usize) -> f64 {
        let (mut last_use, mut by_use) = (HashMap::new(), BTreeMap::new());
        let (mut clock, mut hit_tokens) = (0u64, 0);
        for request in &self.requests {
            let cacheable = &request.pages[..(request.cacheable_tokens / self.trace.block_tokens) as usize];
            let hits = cacheable.iter().take_while(|page| last_use.contains_key(*page)).count();
            hit_tokens += hits as u64 * u64::from(self.trace.block_tokens);
            // Deepest first, so that a prefix outlives what follows it.
            for &page in request.pages.iter().rev() {
                clock += 1;
                if let Some(earlier) = last_use.insert(page, clock) {
                    by_use.remove(&earlier);
                }
                by_use.insert(clock, page);
            }
            while by_use.len() > pages {
                by_use.pop_first().and_then(|(_, page)| last_use.remove(&page));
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

/// Each block's tokens spell its id. None is 0, so output never matches a prompt.
fn job(record: &Record, adapter: Option<AdapterSpec>, block_tokens: u32, given: u32) -> Result<Job> {
    let mut prompt = vec![TokenId(1); record.prompt_tokens as usize];
    for (block, id) in prompt.chunks_mut(block_tokens as usize).zip(&record.blocks) {
        for (token, byte) in block.iter_mut().zip(id.to_le_bytes()) {
            *token = TokenId(u32::from(byte) + 1);
        }
    }
    let stopping =
        Stopping { max_tokens: Some(record.output_tokens), context_limit: u32::MAX, ..Stopping::default() };
    let spec = JobSpec {
        prompt,
        media: Vec::new(),
        cache_root: PageHash::root("", &record.copy.to_string()),
        adapter,
        priority: Default::default(),
        task: Task::Generate(Box::new(Generation {
            choices: vec![Some(output(given))],
            stopping,
            ..Generation::default()
        })),
    };
    Ok(Job::new(spec, &ModelCard { context_length: u32::MAX, vocab_size: 257, ..ModelCard::default() })?)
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
