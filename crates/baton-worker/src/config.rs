//! The worker's settings.
//!
//! Each field is a flag, a `BATON_*` variable and a key of the settings file. Its doc comment is the flag's help.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use baton_core::{ReasoningFormat, Role, ToolFormat, Window};
use baton_edge::{LinkDialler, LinkGuard, LinkSettings};
use baton_model::ModelOptions;
use baton_quant::{KvEncoding, Scheme};
use clap::{ArgAction, Args, Command, FromArgMatches};
use serde::de::{DeserializeOwned, IntoDeserializer};
use serde::{Deserialize, Serialize};

/// A worker's settings. Start from the default, since later releases add fields.
#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[command(next_help_heading = "Worker")]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct WorkerConfig {
    /// A Hugging Face model id, a folder, a GGUF file, `OWNER/REPO:Q4_K_M`, or an s3://, gs:// or az:// URL.
    #[arg(long, value_name = "ID_OR_FOLDER", default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    pub model: String,
    /// A branch, tag or commit of a hub model.
    #[arg(long, value_name = "REF")]
    pub revision: Option<String>,
    /// The name that callers use for the model. By default, the hub id, or the name of the folder or file.
    #[arg(long, value_name = "NAME")]
    pub model_name: Option<String>,
    /// A LoRA adapter from a PEFT folder, a hub id, or an s3://, gs:// or az:// URL. May be repeated.
    #[arg(long, value_name = "NAME=SOURCE", value_delimiter = ',')]
    pub adapter: Vec<String>,
    /// A folder, a hub owner, or an s3://, gs:// or az:// bucket or prefix that admin calls may load adapters and
    /// weights from. May be repeated.
    #[arg(long, value_name = "FOLDER|OWNER|URL", value_delimiter = ',')]
    pub allow_source: Vec<String>,
    /// How many adapters the device holds at once. By default 8 with `--adapter` or `--allow-source`, and
    /// otherwise 0.
    #[arg(long, value_name = "N")]
    pub adapter_slots: Option<usize>,
    /// The size of one adapter slot on each rank. By default, enough for LoRA rank 64 on every linear layer except
    /// the experts, or for the largest `--adapter`.
    #[arg(long, value_name = "MIB")]
    pub adapter_mib: Option<NonZeroUsize>,
    /// The host memory for all adapters. By default, an eighth of the worker's memory.
    #[arg(long, value_name = "MIB")]
    pub adapter_host_mib: Option<NonZeroUsize>,
    /// Where routers and other workers connect. Port 0 takes a free port.
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:50061")]
    pub listen: SocketAddr,
    /// Where `/metrics` is served. By default, nowhere.
    #[arg(long, value_name = "IP:PORT")]
    pub http_listen: Option<SocketAddr>,
    /// A file with the secret that routers and workers share.
    #[arg(long, value_name = "FILE")]
    pub link_secret_file: Option<PathBuf>,
    /// This process's certificate chain for the link between routers and workers, in PEM.
    #[arg(long, value_name = "FILE")]
    pub link_tls_cert: Option<PathBuf>,
    /// The private key of `--link-tls-cert`.
    #[arg(long, value_name = "FILE")]
    pub link_tls_key: Option<PathBuf>,
    /// The authority that signs the certificate at the other end of the link.
    #[arg(long, value_name = "FILE")]
    pub link_tls_ca: Option<PathBuf>,
    /// The name that the workers' certificates must hold. By default, their IP addresses.
    #[arg(long, value_name = "NAME")]
    pub link_tls_server_name: Option<String>,
    /// Listen beyond loopback with neither a secret nor mutual TLS.
    #[arg(long, value_name = "true|false", default_value_t = false)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub allow_open_link: bool,
    /// Which part of each request routers should send to this worker.
    #[arg(long, value_name = "prefill|decode|both", default_value = "both", value_parser = by_name::<Role>)]
    pub(crate) role: Role,
    /// The device that runs the model.
    #[arg(long, value_name = "auto|cpu|cuda", default_value = "auto", value_parser = by_name::<DeviceKind>)]
    pub device: DeviceKind,
    /// The number of ranks that compute the model together. A rank is a GPU, or a group of CPU threads.
    #[arg(long, value_name = "N", default_value = "1")]
    pub tensor_parallel: NonZeroUsize,
    /// The CPU threads of all ranks together. By default, the cores that the container may use.
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Force a set of CPU kernels. `baton doctor` lists the sets.
    #[arg(long, value_name = "SET")]
    pub cpu_kernels: Option<String>,
    /// Replay decode steps as CUDA graphs.
    #[arg(long, value_name = "true|false", default_value_t = true)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub cuda_graphs: bool,
    /// Quantize a bf16 checkpoint as it loads.
    #[arg(long, value_name = "int8|int4|fp8", value_parser = by_name::<Quantize>)]
    pub quantize: Option<Quantize>,
    /// The bits of each element of the KV cache. 8 about doubles the tokens that fit.
    #[arg(long, value_name = "16|8", default_value_t = 16)]
    pub kv_bits: u8,
    /// The size of the device's KV cache. By default, as much as the free memory holds.
    #[arg(long, value_name = "N")]
    pub kv_tokens: Option<NonZeroUsize>,
    /// The most tokens of a prompt and its output together. By default, the model's context length.
    #[arg(long, value_name = "N")]
    pub max_model_len: Option<NonZeroUsize>,
    /// How much evicted KV is kept in host memory. By default none on the CPU, and with GPUs twice `--kv-tokens`,
    /// up to a quarter of the memory.
    #[arg(long, value_name = "N")]
    pub kv_host_tokens: Option<usize>,
    /// A folder in which KV is kept across restarts. Needs `--kv-disk-tokens`.
    #[arg(long, value_name = "DIR")]
    pub kv_disk: Option<PathBuf>,
    /// The most KV that this worker keeps in `--kv-disk`.
    #[arg(long, value_name = "N")]
    pub kv_disk_tokens: Option<NonZeroUsize>,
    /// Scale images down to this many tokens, where the model allows it. 0 serves only text. By default, the
    /// model's own limit.
    #[arg(long, value_name = "N")]
    pub max_image_tokens: Option<usize>,
    /// The host memory for encoded images. By default, a sixteenth of the worker's memory, up to 2048.
    #[arg(long, value_name = "MIB")]
    pub image_cache_mib: Option<usize>,
    /// The most prompt tokens in one step. By default, chosen from measured step times.
    #[arg(long, value_name = "N")]
    pub prefill_tokens: Option<NonZeroUsize>,
    /// Queue each step before the previous step's tokens have come back.
    #[arg(long, value_name = "true|false", default_value_t = true)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub step_ahead: bool,
    /// How tokens are guessed for speculative decoding, which never changes the output. A draft model is named as
    /// in `--model`, and is used together with n-grams.
    #[arg(long, value_name = "off|ngram|DRAFT_MODEL", default_value = "ngram")]
    pub speculate: String,
    /// Let a token attend only to the last N positions and the attention sinks.
    #[arg(long, value_name = "N")]
    pub sliding_window: Option<NonZeroUsize>,
    /// How many of the first positions stay visible outside `--sliding-window`.
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub attention_sinks: usize,
    /// A Jinja file that replaces the model's chat template.
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// How the model marks its reasoning. By default, detected.
    #[arg(long, value_name = "none|think-tags|harmony|mistral|gemma4")]
    #[arg(value_parser = by_name::<ReasoningFormat>)]
    pub(crate) reasoning_format: Option<ReasoningFormat>,
    /// How the model writes tool calls, such as `none`, `hermes` or `qwen3-coder`. By default, detected.
    #[arg(long, value_name = "FORMAT", value_parser = by_name::<ToolFormat>)]
    pub(crate) tool_format: Option<ToolFormat>,
    /// Use random weights, to benchmark a model from its config.json alone.
    #[arg(long, value_name = "true|false", default_value_t = false)]
    #[arg(action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub random_weights: bool,
    /// How long a worker that is told to stop goes on with generations that no other worker takes over.
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    pub drain_seconds: u32,
    /// The worker exits if one step takes longer than this.
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    pub stuck_seconds: u32,
    /// The host memory for requests. Those that do not fit wait. By default, 192 on the CPU and 1024 with GPUs.
    #[arg(long, value_name = "MIB")]
    pub caller_memory_mib: Option<NonZeroUsize>,
    /// The part of the machine that this worker may use.
    #[doc(hidden)]
    #[arg(skip)]
    #[serde(skip)]
    pub share: Share,
}

/// Parses a flag's value as the enum variant that has this name in the settings file.
fn by_name<T: DeserializeOwned>(name: &str) -> Result<T, serde::de::value::Error> {
    T::deserialize(name.into_deserializer())
}

/// The kind of device that runs the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum DeviceKind {
    /// CUDA when the driver sees a GPU, and otherwise the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// NVIDIA GPUs.
    Cuda,
}

/// What the weights of a bf16 checkpoint become as they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Quantize {
    /// 8-bit integers, with a scale for every 32 weights.
    Int8,
    /// 4-bit integers, with a scale for every 32 weights.
    Int4,
    /// 8-bit floats, with a scale for each output channel.
    Fp8,
}

/// One of several equal parts of a machine's cores, memory and GPUs. Only `baton serve` sets it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// Which part, from 0.
    pub index: usize,
    /// How many parts there are.
    pub count: NonZeroUsize,
}

impl Default for Share {
    fn default() -> Self {
        Self { index: 0, count: NonZeroUsize::MIN }
    }
}

impl Default for WorkerConfig {
    /// The settings that an empty command line gives.
    fn default() -> Self {
        let no_flags = Self::augment_args(Command::new("worker")).get_matches_from(["worker"]);
        Self::from_arg_matches(&no_flags).expect("every setting is optional or has a default")
    }
}

impl WorkerConfig {
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(!self.model.is_empty(), "model is empty; give a hub id or a folder");
        ensure!(self.model_name.as_deref() != Some(""), "model-name is empty; give a name or leave it out");
        ensure!(self.stuck_seconds > 0, "stuck-seconds is 0; it must be at least 1");
        ensure!(matches!(self.kv_bits, 8 | 16), "kv-bits is {}; it must be 16 or 8", self.kv_bits);
        if self.attention_sinks > 0 && self.sliding_window.is_none() {
            bail!(
                "attention-sinks is {}, but there is no window; set sliding-window too",
                self.attention_sinks
            );
        }
        match (&self.kv_disk, self.kv_disk_tokens) {
            (Some(folder), _) if folder.as_os_str().is_empty() => bail!("kv-disk is empty; give a folder"),
            (Some(folder), None) => {
                bail!("kv-disk is {}, but it has no size; set kv-disk-tokens too", folder.display())
            }
            (None, Some(tokens)) => {
                bail!("kv-disk-tokens is {tokens}, but there is no folder; set kv-disk too")
            }
            _ => {}
        }
        ensure!(!self.speculate.is_empty(), "speculate is empty; it must be off, ngram or a draft model");
        Ok(())
    }

    pub(crate) fn link_guard(&self) -> Result<LinkGuard> {
        Ok(LinkGuard::new(self.link_settings(), self.listen, self.allow_open_link)?)
    }

    pub(crate) fn peer_dialler(&self) -> Result<LinkDialler> {
        Ok(LinkDialler::for_peers(self.link_settings(), self.link_tls_server_name.as_deref())?)
    }

    fn link_settings(&self) -> LinkSettings<'_> {
        LinkSettings {
            secret_file: self.link_secret_file.as_deref(),
            tls_cert: self.link_tls_cert.as_deref(),
            tls_key: self.link_tls_key.as_deref(),
            tls_ca: self.link_tls_ca.as_deref(),
        }
    }

    pub(crate) fn model_options(&self) -> ModelOptions {
        ModelOptions {
            model: self.model.clone(),
            revision: self.revision.clone(),
            random_weights: self.random_weights,
            window: self.sliding_window.map(|span| Window { size: span.get(), sinks: self.attention_sinks }),
            chat_template: self.chat_template.clone(),
            quantize: self.quantize.map(|quantize| match quantize {
                Quantize::Int8 => Scheme::Int8,
                Quantize::Int4 => Scheme::Int4,
                Quantize::Fp8 => Scheme::Fp8,
            }),
            kv_encoding: self.kv_encoding(),
            max_image_tokens: self.max_image_tokens,
        }
    }

    pub(crate) fn kv_encoding(&self) -> KvEncoding {
        if self.kv_bits == 8 { KvEncoding::Int8 } else { KvEncoding::Bf16 }
    }

    /// The folder or hub id of the draft model, if there is one.
    pub(crate) fn draft_model(&self) -> Option<&str> {
        Some(self.speculate.as_str()).filter(|name| !matches!(*name, "off" | "ngram"))
    }

    pub(crate) fn served_name(&self) -> String {
        self.model_name.clone().unwrap_or_else(|| self.model_options().short_name())
    }
}
