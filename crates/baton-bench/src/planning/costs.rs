//! The memory, memory traffic and arithmetic that a model needs on some number of ranks.

use anyhow::Result;
use baton_core::{CacheKind, Paging, STATES_PER_SEQUENCE, Window};
use baton_engine::{CacheGroup, ModelSize};
use baton_model::program::Op;
use baton_model::program::costs;
use baton_model::{Checkpoint, PAGE_TOKENS, Program};

/// A rank's buffers for steps are assumed to be as large as its weights, up to this size.
const MOST_WORKSPACE_BYTES: u64 = 4 << 30;
/// Ranks exchange their results in bf16.
const GATHERED_VALUE_BYTES: usize = 2;

/// What a worker of one model holds in memory, and the work in its steps.
#[derive(Clone, Debug)]
pub struct ModelCosts {
    /// The devices that compute the model together.
    pub ranks: usize,
    /// The weights on one rank, with the image encoder's if the model has one.
    pub rank_weight_bytes: u64,
    /// One cache group's page of [`PAGE_TOKENS`] tokens on one rank.
    rank_page_bytes: u64,
    /// The same page outside the devices, where it holds the heads of all ranks.
    whole_page_bytes: f64,
    pub(crate) size: ModelSize,
    /// A recurrent state is counted in pages of [`PAGE_TOKENS`] tokens here.
    groups: Vec<CacheGroup>,
    pub(crate) gathers: Gathers,
}

/// The exchanges of results between ranks in one step. A single rank has none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gathers {
    pub(crate) count: usize,
    /// What each rank receives for each token, over all exchanges.
    pub(crate) bytes_per_token: f64,
}

impl ModelCosts {
    /// Derives the costs from the model's program. It fails if the model cannot be split among `ranks`.
    pub fn new(checkpoint: &Checkpoint, ranks: usize) -> Result<Self> {
        let whole = checkpoint.program();
        let shards = whole.shards(ranks)?;
        let image_encoder = checkpoint.image_encoder()?;
        let encoder_bytes = image_encoder.map_or(0, |encoder| encoder.checkpoint().program().weight_bytes());
        Ok(Self {
            ranks,
            rank_weight_bytes: (shards[0].weight_bytes() + encoder_bytes) as u64,
            rank_page_bytes: shards[0].cache.page_bytes as u64,
            whole_page_bytes: whole.cache.page_bytes as f64,
            size: costs::model_size(&shards),
            groups: costs::cache_groups(&shards),
            gathers: Gathers::of(&shards[0]),
        })
    }

    /// The simulator's default model, which needs no config: 32 layers of width 4,096, with 8 KV heads of 128,
    /// an MLP of 14,336 and 128,256 logits. `window` applies to three of every four layers.
    pub(crate) fn llama_8b(bits: ElementBits, window: Option<Window>) -> Self {
        const BF16_BITS: f64 = 16.0;
        let mut kinds = vec![CacheKind::Full];
        if let Some(window) = window {
            kinds.resize(4, CacheKind::Sliding(window));
        }
        let share_of_layers = 1.0 / kinds.len() as f64;
        let bytes_per_entry = share_of_layers * 131_072.0 * bits.kv / BF16_BITS;
        let group = |kind| CacheGroup { kind, bytes_per_entry, flops_per_entry: share_of_layers * 524_288.0 };
        let page_bytes = bytes_per_entry * PAGE_TOKENS as f64;
        Self {
            ranks: 1,
            rank_weight_bytes: (16.06e9 * bits.weight / BF16_BITS) as u64,
            rank_page_bytes: page_bytes.ceil() as u64,
            whole_page_bytes: page_bytes,
            size: ModelSize {
                // A step reads only a few rows of the embeddings.
                weight_bytes: 15.0e9 * bits.weight / BF16_BITS,
                other_experts: None,
                flops_per_token: 13.96e9,
                flops_per_output: 1.05e9,
            },
            groups: kinds.into_iter().map(group).collect(),
            gathers: Gathers::default(),
        }
    }

    /// What one rank needs beside its KV pool: its weights, and an estimate of its buffers for steps.
    pub fn rank_fixed_bytes(&self) -> u64 {
        self.rank_weight_bytes + self.rank_weight_bytes.min(MOST_WORKSPACE_BYTES)
    }

    /// The memory of one rank's KV pool, if the worker is given `--kv-tokens` with this value.
    pub fn rank_pool_bytes(&self, kv_tokens: usize) -> u64 {
        let paging = self.paging(PAGE_TOKENS as u32);
        let kv_pages = paging.pages_for(kv_tokens) * paging.kv_groups().len();
        (kv_pages + STATES_PER_SEQUENCE * paging.state_pages()) as u64 * self.rank_page_bytes
    }

    /// The part of one rank's KV pool that a single sequence of `tokens` holds. Sliding windows bound it.
    pub fn rank_sequence_bytes(&self, tokens: usize) -> u64 {
        self.paging(PAGE_TOKENS as u32).most_pages(tokens) as u64 * self.rank_page_bytes
    }

    /// The memory that is left for the KV pool on a GPU with `card_bytes`.
    pub fn pool_bytes_on_card(&self, card_bytes: u64) -> u64 {
        usable_card_bytes(card_bytes).saturating_sub(self.rank_fixed_bytes())
    }

    /// The largest `--kv-tokens` whose pool takes at most `bytes` on each rank.
    pub fn kv_tokens_in(&self, bytes: u64) -> usize {
        let state_bytes = self.rank_pool_bytes(0);
        let bytes_per_page = (self.rank_pool_bytes(PAGE_TOKENS) - state_bytes).max(1);
        (bytes.saturating_sub(state_bytes) / bytes_per_page) as usize * PAGE_TOKENS
    }

    /// The cache groups, if a page held `page_tokens` tokens. A recurrent state fills fewer of larger pages.
    pub(crate) fn cache_groups(&self, page_tokens: u32) -> Vec<CacheGroup> {
        let mut groups = self.groups.clone();
        for group in &mut groups {
            if let CacheKind::State { pages } = &mut group.kind {
                *pages = (*pages * PAGE_TOKENS).div_ceil(page_tokens as usize);
            }
        }
        groups
    }

    pub(crate) fn paging(&self, page_tokens: u32) -> Paging {
        let kinds: Vec<_> = self.cache_groups(page_tokens).iter().map(|group| group.kind).collect();
        Paging::new(page_tokens, &kinds)
    }

    /// The bytes of one cache group's page of `page_tokens` tokens, in host memory, on disk or on the network.
    pub(crate) fn page_bytes(&self, page_tokens: u32) -> u64 {
        (self.whole_page_bytes / PAGE_TOKENS as f64 * f64::from(page_tokens)) as u64
    }

    /// The memory of a host or disk tier that holds `tokens`.
    pub(crate) fn tier_bytes(&self, tokens: usize) -> u64 {
        self.paging(PAGE_TOKENS as u32).tier_pages(tokens) as u64 * self.page_bytes(PAGE_TOKENS as u32)
    }
}

/// The sizes of one weight and of one element of a cached key or value, with their scales.
#[derive(Clone, Copy)]
pub(crate) struct ElementBits {
    pub(crate) weight: f64,
    pub(crate) kv: f64,
}

impl Gathers {
    fn of(shard: &Program) -> Self {
        let mut gathers = Self::default();
        for op in &shard.ops {
            if let Op::Gather(gather) = op {
                let own_part = &shard[gather.input];
                let received_values = (shard.rank.count - 1) * own_part.width * own_part.rows_per_token;
                gathers.count += 1;
                gathers.bytes_per_token += (GATHERED_VALUE_BYTES * received_values) as f64;
            }
        }
        gathers
    }
}

/// The part of a GPU's memory that a worker uses. It leaves a twenty-fourth free for CUDA.
pub fn usable_card_bytes(card_bytes: u64) -> u64 {
    card_bytes - card_bytes / 24
}

/// Converts bytes to GiB.
pub fn gibibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}
