//! Everything about a simulated fleet that is fixed before a run.

use std::fmt;

use baton_core::{Capacity, Paging, Role, STATES_PER_SEQUENCE};

use super::adapters::Adapters;
use super::copies::Storage;
use crate::planning::{Card, DeviceKind, MeasuredRates, ModelCosts};

/// One worker. All workers of a fleet are alike but for their roles.
#[derive(Clone, Debug)]
pub(super) struct WorkerDesign {
    /// The model and the device, in words.
    pub(super) description: String,
    pub(super) device: DeviceKind,
    pub(super) costs: ModelCosts,
    pub(super) speed: Speed,
    /// The tokens in a page. Real pages have 16, and larger ones make a simulation quicker.
    pub(super) page_tokens: u32,
    /// The size of the KV pool, as a real worker's --kv-tokens gives it.
    pub(super) kv_tokens: u32,
    pub(super) slots: u32,
    pub(super) step_tokens: u32,
    pub(super) storage: Storage,
    pub(super) adapters: Adapters,
}

/// Where the times of a worker's steps come from.
#[derive(Clone, Debug)]
pub(super) enum Speed {
    Datasheet(Card),
    Measured(MeasuredRates),
}

#[derive(Clone, Debug)]
pub(super) struct FleetDesign {
    pub(super) worker: WorkerDesign,
    pub(super) workers: u16,
    /// How many of the workers prefill while the others decode. With 0, all do both.
    pub(super) prefill_workers: u16,
}

impl WorkerDesign {
    pub(super) fn paging(&self) -> Paging {
        self.costs.paging(self.page_tokens)
    }

    pub(super) fn capacity(&self) -> Capacity {
        let paging = self.paging();
        let kv_pages = self.kv_tokens / self.page_tokens * paging.kv_groups().len() as u32;
        let pages = kv_pages + (STATES_PER_SEQUENCE * paging.state_pages()) as u32;
        Capacity { page_tokens: self.page_tokens, pages, slots: self.slots, step_tokens: self.step_tokens }
    }

    /// The tokens in the whole pages of the pool.
    pub(super) fn pool_tokens(&self) -> u64 {
        self.whole_pages(self.kv_tokens.into())
    }

    /// The tokens in the whole pages of the pool and of the tiers below it.
    pub(super) fn cache_tokens(&self) -> u64 {
        self.pool_tokens() + self.whole_pages(self.storage.tokens())
    }

    fn whole_pages(&self, tokens: u64) -> u64 {
        tokens - tokens % u64::from(self.page_tokens)
    }
}

impl FleetDesign {
    pub(super) fn role(&self, worker: u16) -> Role {
        match self.prefill_workers {
            0 => Role::Both,
            prefill_workers if worker < prefill_workers => Role::Prefill,
            _ => Role::Decode,
        }
    }

    /// The ranks of all workers together. On GPUs, this is the number of cards.
    pub(super) fn devices(&self) -> usize {
        usize::from(self.workers) * self.worker.costs.ranks
    }
}

impl fmt::Display for FleetDesign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let device = match &self.worker.speed {
            Speed::Measured(rates) if rates.device == DeviceKind::Cpu => count(rates.threads, "CPU thread"),
            _ => count(self.worker.costs.ranks, "GPU"),
        };
        write!(f, "{} of {device}", count(self.workers.into(), "worker"))?;
        if self.prefill_workers > 0 {
            write!(f, " ({} prefill, {} decode)", self.prefill_workers, self.workers - self.prefill_workers)?;
        }
        Ok(())
    }
}
