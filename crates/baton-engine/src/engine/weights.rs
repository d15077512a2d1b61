//! How the weights on an engine's device change: an adapter enters a slot, or the model gets new ones.

use std::collections::BTreeMap;

use baton_core::{
    AdapterSlot, Job, JobSpec, ModelCard, PageHash, Pooling, Priority, Report, Scoring, Task, TokenId,
};

use super::Engine;
use crate::page_pool::PagePool;
use crate::{DeviceError, Executor, JobKey};

/// The key of the job that [`Engine::gives_finite_results`] runs.
const PROBE: JobKey = JobKey { link: u64::MAX, id: u64::MAX };
/// The longest prompt of the [`PROBE`] job.
const PROBE_TOKENS: u32 = 8;

impl<E: Executor> Engine<E> {
    /// The executor. Use this only to load weights, and leave steps and copies of pages to the engine.
    pub fn executor_mut(&mut self) -> &mut E {
        &mut self.executor
    }

    /// Says that an [`AdapterLoad`](crate::AdapterLoad) has ended.
    pub fn finish_adapter_load(&mut self, slot: AdapterSlot) {
        self.scheduler.finish_adapter_load(slot);
    }

    /// Runs a few tokens through an idle engine, and says whether all logits were finite. For a model without logits
    /// it checks the hidden states. The tokens fill no page, so the cache is neither read nor changed.
    pub fn gives_finite_results(&mut self) -> Result<bool, DeviceError> {
        let tokens = PROBE_TOKENS.min(self.capacity().page_tokens - 1);
        let has_logits = self.executor.model_size().has_logits();
        let spec = JobSpec {
            prompt: (0..tokens).map(TokenId).collect(),
            media: Vec::new(),
            cache_root: PageHash::root("", ""),
            adapter: None,
            priority: Priority::Standard,
            task: if has_logits { Task::Score(Scoring::default()) } else { Task::Embed(Pooling::Mean) },
        };
        let is_encoder = self.executor.is_encoder();
        let card =
            ModelCard { context_length: tokens, vocab_size: tokens, is_encoder, ..ModelCard::default() };
        let job = Job::new(spec, &card).map_err(|error| DeviceError(error.message))?;
        self.add_scoring(PROBE, &job, BTreeMap::new());
        while !self.is_idle() {
            self.step()?;
        }
        let reports: Vec<_> = self.scheduler.reports.extract_if(.., |(key, _)| *key == PROBE).collect();
        Ok(!reports.iter().any(|(_, report)| matches!(report, Report::Failed(_))))
    }

    /// Empties an idle engine's prefix cache and image features, and drops its tiers. Call it once the model has new
    /// weights. It emits no page events, and adapters stay in their slots.
    pub fn forget_pages(&mut self) {
        assert!(self.is_idle(), "pages are forgotten only while no sequence holds any");
        self.scheduler.pool = PagePool::new(self.capacity().pages as usize, &self.paging);
        self.scheduler.tiers = None;
        self.tiers = None;
        if let Some(queue) = &mut self.scheduler.tile_queue {
            queue.forget_features();
        }
    }
}
