//! A step-time model in place of a GPU: Llama 3.1 8B, by default in bf16 on one H100 SXM.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use baton_core::{AttentionWork, CacheKind, Capacity, Drawn, Paging, Window};
use baton_engine::{CacheGroup, DeviceError, Executor, ModelSize, Pick, Readback, Step, Transfer};

use super::adapters::Adapters;

/// 32 layers of width 4,096, with 8 KV heads of 128, an MLP of 14,336, and 128,256 logits, in bf16.
const MODEL: ModelSize = ModelSize {
    weight_bytes: 15.0e9,
    other_experts: None,
    flops_per_token: 13.96e9,
    flops_per_output: 1.05e9,
};
/// Over all layers, in bf16.
const KV_BYTES_PER_TOKEN: f64 = 131_072.0;
const FLOPS_PER_PAIR: f64 = 524_288.0;
const BF16_BITS: f64 = 16.0;
/// With a window, one layer in this many still attends to everything.
const LAYERS_PER_FULL: usize = 4;
/// The shares of a card's peak figures that its kernels are assumed to reach.
const BANDWIDTH_SHARE: f64 = 0.8;
const MATMUL_SHARE: f64 = 0.6;
const ATTENTION_SHARE: f64 = 0.5;
/// Launches, norms and sampling.
const STEP_OVERHEAD_SECONDS: f64 = 0.0005;
const SLOTS: u32 = 256;
const STEP_TOKENS: u32 = 8192;

/// The card that each worker has.
#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Simulated card")]
pub(super) struct Card {
    /// Tokens in each worker's KV pool.
    #[arg(long, default_value_t = 400_000, value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
    pub(super) kv_tokens: u32,
    /// Gives three of every four layers a sliding window of this many tokens.
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u32).range(1..))]
    sliding_window: Option<u32>,
    /// The size of a weight with its scales, such as 4.25 for AWQ. Products stay in bf16.
    #[arg(long, value_name = "BITS", default_value_t = BF16_BITS, value_parser = super::positive)]
    weight_bits: f64,
    /// The size of a cached key's or value's element. --kv-tokens is left as it is.
    #[arg(long, value_name = "BITS", default_value_t = BF16_BITS, value_parser = super::positive)]
    kv_bits: f64,
    /// Peak memory bandwidth, in GB/s.
    #[arg(long, default_value_t = 3350.0, value_parser = super::positive)]
    pub(super) bandwidth: f64,
    /// Peak dense bf16 arithmetic, in TFLOP/s.
    #[arg(long, default_value_t = 989.0, value_parser = super::positive)]
    pub(super) tflops: f64,
}

impl Card {
    pub(super) fn capacity(&self, page_tokens: u32) -> Capacity {
        let pages = self.kv_tokens / page_tokens * self.cache_kinds().len() as u32;
        Capacity { page_tokens, pages, slots: SLOTS, step_tokens: STEP_TOKENS }
    }

    pub(super) fn paging(&self, page_tokens: u32) -> Paging {
        Paging::new(page_tokens, &self.cache_kinds())
    }

    /// The bytes of one cache group's page.
    pub(super) fn page_bytes(&self, page_tokens: u32) -> u64 {
        (self.cache_groups()[0].kv_bytes_per_token * f64::from(page_tokens)) as u64
    }

    fn model_size(&self) -> ModelSize {
        ModelSize { weight_bytes: MODEL.weight_bytes * self.weight_bits / BF16_BITS, ..MODEL }
    }

    fn cache_kinds(&self) -> Vec<CacheKind> {
        let mut kinds = vec![CacheKind::Full];
        if let Some(span) = self.sliding_window {
            kinds.resize(LAYERS_PER_FULL, CacheKind::Sliding(Window { span: span as usize, sinks: 0 }));
        }
        kinds
    }

    fn cache_groups(&self) -> Vec<CacheGroup> {
        let kinds = self.cache_kinds();
        let share = 1.0 / kinds.len() as f64;
        let group = |kind| CacheGroup {
            kind,
            kv_bytes_per_token: share * KV_BYTES_PER_TOKEN * self.kv_bits / BF16_BITS,
            flops_per_pair: share * FLOPS_PER_PAIR,
        };
        kinds.into_iter().map(group).collect()
    }

    /// The matmuls, and each row's attention in each group, take the longer of their bytes and their arithmetic.
    /// Each adapter in the step is read once.
    fn seconds(&self, step: &Step, groups: &[CacheGroup], adapter_bytes: f64) -> f64 {
        let (bytes_per_second, flops) = (self.bandwidth * 1e9 * BANDWIDTH_SHARE, self.tflops * 1e12);
        let matmul_flops = MODEL.flops_per_token * step.inputs.len() as f64
            + MODEL.flops_per_output * step.outputs.len() as f64;
        let matmuls =
            (self.model_size().weight_bytes / bytes_per_second).max(matmul_flops / (flops * MATMUL_SHARE));
        let mut attention = 0.0;
        for row in &step.rows {
            for group in groups {
                let mut work = AttentionWork::default();
                work.add_row(group.kind.reach(), row.position as usize, row.inputs.len());
                let reading = group.kv_bytes_per_token * work.context as f64 / bytes_per_second;
                attention +=
                    reading.max(group.flops_per_pair * work.pairs as f64 / (flops * ATTENTION_SHARE));
            }
        }
        let adapters = step.adapters.iter().flatten().collect::<BTreeSet<_>>().len() as f64;
        STEP_OVERHEAD_SECONDS + matmuls + attention + adapters * adapter_bytes / bytes_per_second
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kv_tokens, sliding_window, weight_bits, kv_bits, bandwidth, tflops } = *self;
        let encoding = match [weight_bits, kv_bits] {
            [BF16_BITS, BF16_BITS] => "in bf16".to_owned(),
            _ => format!("with {weight_bits}-bit weights and {kv_bits}-bit KV"),
        };
        let window = sliding_window
            .map(|span| format!(", with a window of {span} on three layers in four,"))
            .unwrap_or_default();
        write!(
            f,
            "an 8B model {encoding}{window} on a card with {bandwidth} GB/s, {tflops} TFLOP/s and {kv_tokens} tokens of KV"
        )
    }
}

/// Computes nothing. Every draw is token 0, and each readback says how long its step would have taken.
pub(super) struct Device {
    card: Card,
    adapters: Adapters,
    capacity: Capacity,
    groups: Vec<CacheGroup>,
    /// The time of the forward pass that has not been sampled yet.
    queued_seconds: f64,
    sampled_seconds: f64,
    picks: usize,
}

impl Device {
    pub(super) fn new(card: Card, adapters: Adapters, page_tokens: u32) -> Self {
        Self {
            card,
            adapters,
            capacity: card.capacity(page_tokens),
            groups: card.cache_groups(),
            queued_seconds: 0.0,
            sampled_seconds: 0.0,
            picks: 0,
        }
    }
}

impl Executor for Device {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn model_size(&self) -> ModelSize {
        self.card.model_size()
    }

    fn cache_groups(&self) -> &[CacheGroup] {
        &self.groups
    }

    fn adapter_slots(&self) -> usize {
        self.adapters.slots() as usize
    }

    fn forward(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.queued_seconds = self.card.seconds(step, &self.groups, self.adapters.bytes() as f64);
        Ok(())
    }

    fn transfer(&mut self, _: &[Transfer]) -> Result<(), DeviceError> {
        Ok(())
    }

    fn read_logits(&mut self, _: u32, _: &mut Vec<f32>) -> Result<(), DeviceError> {
        Err(DeviceError("a simulated device has no logits".into()))
    }

    fn sample(&mut self, picks: &[Pick]) -> Result<(), DeviceError> {
        (self.sampled_seconds, self.picks) = (std::mem::take(&mut self.queued_seconds), picks.len());
        Ok(())
    }

    fn wait(&mut self, readback: &mut Readback) -> Result<(), DeviceError> {
        readback.drawn.clear();
        readback.drawn.resize_with(self.picks, || Some(Drawn::default()));
        readback.busy = Duration::from_secs_f64(self.sampled_seconds);
        Ok(())
    }
}
