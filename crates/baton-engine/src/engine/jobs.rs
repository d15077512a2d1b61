//! Checks a job against the engine's sizes, and turns it into sequences.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_core::{Capacity, Draw, Error, Job, Reason, Report, Rules, SequenceId, Task};

use super::Engine;
use crate::adapters::Adapter;
use crate::denoising::Denoising;
use crate::drafts::Guesses;
use crate::images::PromptImages;
use crate::sequence::{Choice, Layout, Sequence, Tokens, Work};
use crate::{Executor, JobKey};

impl<E: Executor> Engine<E> {
    /// Takes a job. A generation runs the choices in `rules`, each with its index, and with rules that
    /// have accepted the tokens that the job gives it. Other jobs take no rules.
    pub fn add(&mut self, key: JobKey, job: &Job, rules: impl IntoIterator<Item = (u32, Box<dyn Rules>)>) {
        self.add_job(key, job, rules, BTreeMap::new());
    }

    /// Takes a Score job. Each of `draws` says how the log-probs are taken from its position on, and without any
    /// they are those of the raw logits.
    pub fn add_scoring(&mut self, key: JobKey, job: &Job, draws: BTreeMap<usize, Draw>) {
        self.add_job(key, job, [], draws);
    }

    /// Gives the layout of a job that this engine can run.
    fn check(&self, job: &Job) -> Result<Layout, Error> {
        let (max_length, longest) = (job.max_length(), self.paging.longest_sequence(self.capacity().pages));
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
        self.scheduler.check_spans(job, &layout)?;
        Ok(layout)
    }

    fn layout(&self, job: &Job) -> Result<Layout, Error> {
        if job.is_for_encoder() {
            let second_segment = match job.task {
                Task::Rerank { second_segment } => second_segment as usize,
                _ => job.prompt.len(),
            };
            return Ok(Layout::Whole { length: job.prompt.len(), second_segment });
        }
        match &self.scheduler.tile_queue {
            _ if job.media.is_empty() => Ok(Layout::Text),
            _ if job.diffusion().is_some() => Err(Error::invalid("block diffusion takes no images")),
            None => Err(Error::invalid("the request has an image, but this worker has no image encoder")),
            Some(queue) => {
                queue.check(job)?;
                Ok(Layout::Images(Arc::new(PromptImages::new(job, queue.encoder.card().family))))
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
            let (id, priority, prompt_tokens) =
                (SequenceId(self.next_sequence), job.priority, job.prompt.len());
            self.scheduler.add(Sequence {
                id,
                job: key,
                priority,
                adapter: job.adapter.as_ref().map(Adapter::from),
                prompt_tokens,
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
                    let choice = Denoising::new(generation, diffusion, (index, rules), &mut text);
                    add(text, Work::Denoise(choice));
                    continue;
                }
                text.extend(generation.choices[index as usize].as_deref().unwrap_or_default());
                let (seed, guesses) = (generation.sampling.seed, Guesses::default());
                add(text, Work::Generate(Choice { index, seed, rules, max_length, guesses }));
            }
        } else if let Some(work) = Work::of_prompt(job, score_draws) {
            add(prompt, work);
        }
        self.scheduler.admit();
        self.scheduler.suspend_waiters(key);
    }

    /// A choice that copies the end of the prompt starts a step later, so together they must save a page's work.
    fn common_tokens(&self, job: &Job) -> usize {
        let Task::Generate(generation) = &job.task else { return 0 };
        let (common, page_tokens) = (job.cacheable_tokens(), self.paging.page_tokens());
        let copies = generation.running_choices().count().saturating_sub(1);
        if copies * (common % page_tokens) >= page_tokens { common } else { 0 }
    }
}
