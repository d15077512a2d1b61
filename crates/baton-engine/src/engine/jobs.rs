//! Checks a job against the engine's sizes, and turns it into sequences.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_core::{Capacity, Draw, Error, Job, Reason, Report, Rules, SequenceId, Task};

use super::Engine;
use crate::adapters::Adapter;
use crate::denoising::Denoising;
use crate::images::PromptImages;
use crate::lookup::LookupDrafts;
use crate::sequence::{Choice, PromptLayout, Sequence, Work};
use crate::tokens::Tokens;
use crate::{Executor, JobKey};

impl<E: Executor> Engine<E> {
    /// Adds a job. For a generation, `rules` has the index and the rules of each choice that is to run, and those
    /// rules must already have accepted the tokens that the choice resumes from. For other jobs `rules` is empty.
    pub fn add(&mut self, key: JobKey, job: &Job, rules: impl IntoIterator<Item = (u32, Box<dyn Rules>)>) {
        self.add_job(key, job, rules, BTreeMap::new());
    }

    /// Adds a Score job. `draws` maps a position to the settings for the log-probs from there on. If it is empty, the
    /// log-probs are those of the raw logits.
    pub fn add_scoring(&mut self, key: JobKey, job: &Job, draws: BTreeMap<usize, Draw>) {
        self.add_job(key, job, [], draws);
    }

    /// Checks that this engine can run the job, and returns the layout of its prompt.
    fn check(&self, job: &Job) -> Result<PromptLayout, Error> {
        let max_length = job.max_length();
        let longest = self.paging.longest_sequence(self.capacity().pages);
        if max_length > longest {
            let message =
                format!("the request may come to {max_length} tokens; this KV pool holds {longest}");
            return Err(Error::new(Reason::ContextTooLong, message));
        }
        if job.adapter.is_some() && self.executor.adapter_slots() == 0 {
            return Err(Error::new(Reason::BadSource, "this worker has no slots for adapters"));
        }
        let Capacity { slots, page_tokens, .. } = self.capacity();
        let lengths = job.diffusion().map(|diffusion| diffusion.block_length);
        if let Some(length) = lengths.filter(|&length| length > slots || !page_tokens.is_multiple_of(length))
        {
            let message = format!(
                "diffusion.block_length is {length}; on this worker it must divide {page_tokens} and be at most {slots}"
            );
            return Err(Error::invalid(message));
        }
        let layout = self.layout(job)?;
        self.scheduler.check_bidirectional(job, &layout)?;
        Ok(layout)
    }

    fn layout(&self, job: &Job) -> Result<PromptLayout, Error> {
        if job.is_for_encoder() {
            let second_segment = match job.task {
                Task::Rerank { second_segment } => second_segment as usize,
                _ => job.prompt.len(),
            };
            return Ok(PromptLayout::Whole { length: job.prompt.len(), second_segment });
        }
        match &self.scheduler.tile_queue {
            _ if job.media.is_empty() => Ok(PromptLayout::Text),
            _ if job.diffusion().is_some() => Err(Error::invalid("block diffusion takes no images")),
            None => Err(Error::invalid("the request has an image, but this worker has no image encoder")),
            Some(queue) => {
                queue.check(job)?;
                Ok(PromptLayout::Images(Arc::new(PromptImages::new(job, queue.encoder.card().family))))
            }
        }
    }

    fn add_job(
        &mut self,
        key: JobKey,
        job: &Job,
        rules: impl IntoIterator<Item = (u32, Box<dyn Rules>)>,
        score_draws: BTreeMap<usize, Draw>,
    ) {
        let layout = match self.check(job) {
            Ok(layout) => layout,
            Err(error) => return self.scheduler.reports.push((key, Report::Failed(error))),
        };
        let max_length = job.max_length();
        let prompt = Tokens::new(job, self.paging.page_tokens());
        let common_tokens = self.common_tokens(job);
        let mut add = |text, work| {
            self.next_sequence += 1;
            self.scheduler.add(Sequence {
                id: SequenceId(self.next_sequence),
                job: key,
                priority: job.priority,
                adapter: job.adapter.as_ref().map(Adapter::from),
                prompt_tokens: job.prompt.len(),
                common_tokens,
                failed_loads: 0,
                text,
                layout: layout.clone(),
                work,
            });
        };
        if let Task::Generate(generation) = &job.task {
            for (index, rules) in rules {
                let mut text = prompt.clone();
                if let Some(diffusion) = &generation.diffusion {
                    let choice = Denoising::new(generation, diffusion, index, rules, &mut text);
                    add(text, Work::Denoise(choice));
                    continue;
                }
                text.extend(generation.choices[index as usize].as_deref().unwrap_or_default());
                let seed = generation.sampling.seed;
                let lookups = LookupDrafts::default();
                add(text, Work::Generate(Choice { index, seed, rules, max_length, lookups }));
            }
        } else if let Some(work) = Work::of_prompt(job, score_draws) {
            add(prompt, work);
        }
        self.scheduler.admit();
        self.scheduler.suspend_waiters(key);
    }

    /// The prompt tokens that a job's later choices copy from the first, or 0 if copying is not worthwhile. A choice
    /// that copies the prompt's partial last page starts a step later, so together the copies must save a page of
    /// work.
    fn common_tokens(&self, job: &Job) -> usize {
        let Task::Generate(generation) = &job.task else { return 0 };
        let common = job.cacheable_tokens();
        let page_tokens = self.paging.page_tokens();
        let copies = generation.running_choices().count().saturating_sub(1);
        if copies * (common % page_tokens) >= page_tokens { common } else { 0 }
    }
}
