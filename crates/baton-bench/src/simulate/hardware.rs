//! Turns the flags for the model and the device into a worker's design.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use baton_core::{ModelKind, Window};
use baton_model::{Checkpoint, ModelOptions};
use baton_quant::KvEncoding;
use clap::value_parser;

use super::adapters::Adapters;
use super::copies::Storage;
use super::design::{Speed, WorkerDesign};
use super::workload::JobSettings;
use crate::planning::{
    Card, DeviceKind, ElementBits, MeasuredRates, ModelCosts, Quantize, gibibytes, open_config,
};
use crate::positive;

/// The worker that is simulated when no flag names a model or a device: round figures for an 8B model on an H100.
const DEFAULT_CARD: Card = Card::H100.with_step_sizes(256, 8192);
const DEFAULT_KV_TOKENS: u32 = 400_000;
const MOST_KV_TOKENS: u32 = 100_000_000;
/// With a named model or device, a page holds at most this many tokens. Pages as large as a trace's blocks would
/// overstate the memory of short requests, of sliding windows and of recurrent states.
const LARGEST_PAGE_TOKENS: u32 = 64;
/// A CPU worker's default pool holds at most this many tokens or one context, and this many recurrent states.
const CPU_POOL_TOKENS: usize = 128 << 10;
const CPU_POOL_STATES: u64 = 256;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Simulated model and device")]
pub(super) struct HardwareFlags {
    /// A hub id, a folder, a config.json or a GGUF file. No weights are downloaded. Default: Llama 3.1 8B.
    #[arg(long, conflicts_with_all = ["weight_bits", "sliding_window"])]
    pub(super) model: Option<String>,
    /// Quantizes the model's weights, as a worker would.
    #[arg(long, requires = "model")]
    pub(super) quantize: Option<Quantize>,
    /// The size of a cached key's or value's element. With --model it is 16 or 8.
    #[arg(long, value_name = "BITS", default_value_t = 16.0, value_parser = positive)]
    pub(super) kv_bits: f64,
    /// The cards of each worker. Default: 1, or with goals the best of 1, 2, 4 and 8.
    #[arg(long, value_name = "N", requires = "model")]
    tensor_parallel: Option<NonZeroUsize>,
    /// A GPU, simulated at an assumed share of its datasheet's figures. Default: h100.
    #[arg(long)]
    card: Option<Card>,
    /// Takes the device and its speed from this output of `baton doctor --thorough --json` instead.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["card", "bandwidth", "tflops"])]
    measured: Option<PathBuf>,
    /// Replaces the card's peak memory bandwidth, in GB/s.
    #[arg(long, value_parser = positive)]
    bandwidth: Option<f64>,
    /// Replaces the card's peak dense bf16 arithmetic, in TFLOP/s.
    #[arg(long, value_parser = positive)]
    tflops: Option<f64>,
    /// Tokens in each worker's KV pool. Default: 400000, or with --model, --card or --measured what a worker takes.
    #[arg(long, value_parser = value_parser!(u32).range(1..=i64::from(MOST_KV_TOKENS)))]
    pub(super) kv_tokens: Option<u32>,
    /// Gives three of every four layers of the default model a sliding window of this many tokens.
    #[arg(long, value_name = "TOKENS", value_parser = value_parser!(u32).range(1..))]
    sliding_window: Option<u32>,
    /// The size of the default model's weights with their scales, such as 4.25 for AWQ. Products stay in bf16.
    #[arg(long, value_name = "BITS", default_value_t = 16.0, value_parser = positive)]
    weight_bits: f64,
    #[command(flatten)]
    storage: Storage,
    #[command(flatten)]
    adapters: Adapters,
}

/// The flags, with the files that they name.
pub(super) struct Hardware {
    pub(super) flags: HardwareFlags,
    /// `None` for the default model.
    checkpoint: Option<Checkpoint>,
    speed: Speed,
    /// Where `speed` comes from, in words.
    speed_source: String,
    page_tokens: u32,
}

impl HardwareFlags {
    fn names_model_or_device(&self) -> bool {
        self.model.is_some() || self.card.is_some() || self.measured.is_some()
    }

    fn open_model(&self, model: &str) -> Result<Checkpoint> {
        let kv_encoding = match self.kv_bits {
            16.0 => KvEncoding::Bf16,
            8.0 => KvEncoding::Int8,
            bits => bail!("--kv-bits is {bits}; with --model it must be 16 or 8"),
        };
        let quantize = self.quantize.map(Into::into);
        let checkpoint = open_config(ModelOptions { quantize, kv_encoding, ..ModelOptions::new(model) })?;
        ensure!(
            checkpoint.kind() == ModelKind::Generator,
            "{model} embeds or reranks, and the simulator replays only generation; measure it on a real worker"
        );
        ensure!(
            checkpoint.diffusion().is_none(),
            "{model} decodes by block diffusion, whose number of steps depends on its weights; measure it with \
             `baton bench`"
        );
        Ok(checkpoint)
    }

    fn speed(&self) -> Result<(Speed, String)> {
        if let Some(path) = &self.measured {
            let (timed_model, rates) = MeasuredRates::read(path, self.model.as_deref())?;
            ensure!(
                self.tensor_parallel.is_none_or(|ranks| ranks.get() == rates.ranks),
                "{} was measured with --tensor-parallel {}; give the same here, or measure again",
                path.display(),
                rates.ranks
            );
            ensure!(
                self.model.is_some() || rates.ranks == 1,
                "{} was measured on several ranks, which the default model cannot be split among; give --model",
                path.display()
            );
            let device = if rates.device == DeviceKind::Cpu { "a CPU" } else { "a GPU" };
            let source = format!("{device} at the rates that the doctor measured with {timed_model}");
            return Ok((Speed::Measured(rates), source));
        }
        let mut card = self.card.unwrap_or(if self.model.is_some() { Card::H100 } else { DEFAULT_CARD });
        card.gigabytes_per_second = self.bandwidth.unwrap_or(card.gigabytes_per_second);
        card.tflops = self.tflops.unwrap_or(card.tflops);
        let name = if self.bandwidth.is_some() || self.tflops.is_some() {
            "a card at an assumed share of".to_owned()
        } else {
            format!("{} at an assumed share of its datasheet's", card.name)
        };
        let source = format!("{name} {} GB/s and {} TFLOP/s", card.gigabytes_per_second, card.tflops);
        Ok((Speed::Datasheet(card), source))
    }

    /// The model and its encodings, in words.
    fn describe_model(&self) -> String {
        let mut details = Vec::new();
        if let Some(quantize) = self.quantize {
            details.push(format!("{quantize} weights"));
        }
        if self.weight_bits != 16.0 {
            details.push(format!("{}-bit weights", self.weight_bits));
        }
        if self.kv_bits != 16.0 {
            details.push(format!("{}-bit KV", self.kv_bits));
        }
        if let Some(span) = self.sliding_window {
            details.push(format!("a window of {span} on three layers in four"));
        }
        let name = self.model.as_deref().unwrap_or("Llama 3.1 8B");
        if details.is_empty() { name.to_owned() } else { format!("{name} ({})", details.join(", ")) }
    }
}

impl Hardware {
    /// `block_tokens` is the size of the trace's blocks.
    pub(super) fn open(flags: &HardwareFlags, block_tokens: u32) -> Result<Self> {
        let (speed, speed_source) = flags.speed()?;
        let checkpoint = flags.model.as_deref().map(|model| flags.open_model(model)).transpose()?;
        let page_tokens =
            if flags.names_model_or_device() { block_tokens.min(LARGEST_PAGE_TOKENS) } else { block_tokens };
        Ok(Self { flags: flags.clone(), checkpoint, speed, speed_source, page_tokens })
    }

    pub(super) fn job_settings(&self) -> JobSettings {
        JobSettings {
            page_tokens: self.page_tokens,
            context: self.checkpoint.as_ref().map_or(usize::MAX, |checkpoint| checkpoint.program().context),
            adapters: self.flags.adapters,
        }
    }

    /// The ranks of each worker, or `None` if the flags leave the number open.
    pub(super) fn ranks(&self) -> Option<usize> {
        match (&self.speed, &self.checkpoint) {
            (Speed::Measured(rates), _) => Some(rates.ranks),
            (_, None) => Some(1),
            (_, Some(_)) => self.flags.tensor_parallel.map(NonZeroUsize::get),
        }
    }

    /// Designs a worker of `ranks` ranks. It fails if the worker cannot hold a request of `longest_request` tokens.
    pub(super) fn worker(&self, ranks: usize, longest_request: usize) -> Result<WorkerDesign> {
        let flags = &self.flags;
        let costs = match &self.checkpoint {
            Some(checkpoint) => ModelCosts::new(checkpoint, ranks)?,
            None => {
                let window = flags.sliding_window.map(|span| Window { size: span as usize, sinks: 0 });
                ModelCosts::llama_8b(ElementBits { weight: flags.weight_bits, kv: flags.kv_bits }, window)
            }
        };
        let kv_tokens = if flags.names_model_or_device() {
            self.kv_tokens_in_memory(&costs)?
        } else {
            flags.kv_tokens.unwrap_or(DEFAULT_KV_TOKENS)
        };
        let mut storage = flags.storage;
        let (device, slots, step_tokens) = match &self.speed {
            Speed::Measured(rates) => (rates.device, rates.slots, rates.step_tokens),
            Speed::Datasheet(card) => {
                storage.host_bandwidth.get_or_insert(card.host_gigabytes_per_second);
                (DeviceKind::Cuda, card.slots, card.step_tokens)
            }
        };
        let split = if ranks > 1 { format!("{ranks} ranks of ") } else { String::new() };
        let design = WorkerDesign {
            description: format!(
                "{} with {kv_tokens} tokens of KV, on {split}{}",
                flags.describe_model(),
                self.speed_source
            ),
            device,
            costs,
            speed: self.speed.clone(),
            page_tokens: self.page_tokens,
            kv_tokens,
            slots,
            step_tokens,
            storage,
            adapters: flags.adapters,
        };
        let fits = design.paging().longest_sequence(design.capacity().pages);
        let is_sized_by_card =
            flags.kv_tokens.is_none() && flags.names_model_or_device() && device == DeviceKind::Cuda;
        ensure!(
            longest_request <= fits,
            "the trace has a request of {longest_request} tokens, and a worker's pool holds {fits}; {}",
            if is_sized_by_card {
                "raise --tensor-parallel, or choose a larger card"
            } else {
                "raise --kv-tokens"
            }
        );
        Ok(design)
    }

    /// The pool that a real worker would take, or --kv-tokens if the device has room for it.
    fn kv_tokens_in_memory(&self, costs: &ModelCosts) -> Result<u32> {
        let (rank_bytes, is_cpu) = match &self.speed {
            Speed::Datasheet(card) => (card.bytes(), false),
            Speed::Measured(rates) if rates.device == DeviceKind::Cuda => (rates.memory_bytes, false),
            Speed::Measured(rates) => (rates.memory_bytes / costs.ranks as u64, true),
        };
        let adapters = self.flags.adapters;
        let adapter_bytes = u64::from(adapters.slots()) * adapters.bytes() / costs.ranks as u64;
        let room = costs.pool_bytes_on_card(rank_bytes).saturating_sub(adapter_bytes);
        let most_tokens = costs.kv_tokens_in(room).min(MOST_KV_TOKENS as usize);
        ensure!(
            most_tokens >= self.page_tokens as usize,
            "{} needs about {:.1} GiB on each rank before any KV, and the device has {:.1} GiB; raise \
             --tensor-parallel, give --quantize, or choose a larger card",
            self.flags.describe_model(),
            gibibytes(costs.rank_fixed_bytes() + adapter_bytes),
            gibibytes(rank_bytes)
        );
        if let Some(tokens) = self.flags.kv_tokens {
            ensure!(
                tokens as usize <= most_tokens,
                "--kv-tokens is {tokens}, but the device has room for about {most_tokens} beside the model; lower it"
            );
            return Ok(tokens);
        }
        if !is_cpu {
            return Ok(most_tokens as u32);
        }
        let state_bytes = costs.rank_pool_bytes(0) / baton_core::STATES_PER_SEQUENCE as u64;
        let context = self.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.program().context);
        let largest_pool =
            costs.rank_pool_bytes(CPU_POOL_TOKENS.max(context)) + CPU_POOL_STATES * state_bytes;
        Ok(costs.kv_tokens_in(largest_pool.min(room / 2)).min(most_tokens) as u32)
    }
}
