//! What an operator can set.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use baton_core::{ReasoningFormat, Role, ToolFormat, Window};
use baton_edge::{LinkDialler, LinkGuard, LinkSettings};
use baton_model::ModelOptions;
use baton_quant::{KvEncoding, Scheme};
use serde::{Deserialize, Serialize};

/// A worker's settings. Start from the default, since later releases add fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct WorkerConfig {
    /// A folder, or a hub id.
    pub model: String,
    /// A branch, tag or commit of a hub model.
    pub revision: Option<String>,
    /// What callers call the model. By default, the hub id, or the name of the folder or the file.
    pub model_name: Option<String>,
    /// LoRA adapters, each as `NAME=SOURCE`. A source is a folder that PEFT saved, or a hub id.
    pub adapter: Vec<String>,
    /// The folders and the hub owners from which routers may have it read adapters and checkpoints.
    pub allow_source: Vec<String>,
    /// How many adapters the device holds at once. By default 8 if `adapter` or `allow_source` is set, and otherwise 0.
    pub adapter_slots: Option<usize>,
    /// The size of one of those slots on each rank, in MiB. By default, that of LoRA rank 64 on every linear layer but
    /// the experts, or that of the largest `adapter`.
    pub adapter_mib: Option<NonZeroUsize>,
    /// The host memory for all adapters, in MiB. By default, an eighth of the worker's memory.
    pub adapter_host_mib: Option<NonZeroUsize>,
    /// Where routers dial. Port 0 takes a free one.
    pub listen: SocketAddr,
    /// Where `/metrics` is served, if anywhere. Port 0 takes a free one.
    pub http_listen: Option<SocketAddr>,
    /// The secrets, one a line, of which a router must send one.
    pub link_secret_file: Option<PathBuf>,
    /// The worker's certificate chain, which turns TLS on.
    pub link_tls_cert: Option<PathBuf>,
    /// That certificate's key.
    pub link_tls_key: Option<PathBuf>,
    /// The authority that must have signed the certificate of a router, or of another worker.
    pub link_tls_ca: Option<PathBuf>,
    /// The name in the certificates of the workers that it fetches pages from. By default, their IP addresses.
    pub link_tls_server_name: Option<String>,
    /// Lets the link listen beyond loopback with neither a secret nor mutual TLS.
    pub allow_open_link: bool,
    /// Which part of requests routers should send it.
    pub(crate) role: Role,
    /// What computes.
    pub device: DeviceKind,
    /// The CPU threads of all ranks together. By default, the cores that the container may use.
    pub threads: Option<NonZeroUsize>,
    /// Forces a set of CPU kernels, by name.
    pub cpu_kernels: Option<String>,
    /// Replays decode steps as CUDA graphs.
    pub cuda_graphs: bool,
    /// The number of ranks that compute the model together.
    pub tensor_parallel: NonZeroUsize,
    /// Quantizes a bf16 checkpoint as it loads.
    pub quantize: Option<Quantize>,
    /// The bits of a cached key's or value's element: 16 or 8.
    pub kv_bits: u8,
    /// The size of the KV pool. By default, what the free memory holds.
    pub kv_tokens: Option<NonZeroUsize>,
    /// The most tokens of a prompt and its output together. By default, the model's context.
    pub max_model_len: Option<NonZeroUsize>,
    /// The evicted KV that is kept in host memory. By default none on the CPU, and with GPUs twice the pool,
    /// within a quarter of the memory.
    pub kv_host_tokens: Option<usize>,
    /// A folder in which KV is kept across restarts.
    pub kv_disk: Option<PathBuf>,
    /// The most KV that this worker keeps there.
    pub kv_disk_tokens: Option<NonZeroUsize>,
    /// The most tokens of an image, in a model that scales images freely. With 0, the worker serves only text.
    pub max_image_tokens: Option<usize>,
    /// The host memory for the cached features of images, in MiB. By default, a sixteenth of the worker's memory,
    /// within 2,048.
    pub image_cache_mib: Option<usize>,
    /// The prompt tokens in a step. By default, as many as the measured step times allow.
    pub prefill_tokens: Option<NonZeroUsize>,
    /// Queues each step before the tokens of the one before have come back.
    pub step_ahead: bool,
    /// `off`, `ngram`, or the folder or hub id of a draft model, whose guesses join the n-grams'.
    pub speculate: String,
    /// Lets a token see only this many of the last positions, and the sinks.
    pub sliding_window: Option<NonZeroUsize>,
    /// The first positions, which stay in view of a sliding window.
    pub attention_sinks: usize,
    /// A Jinja file that replaces the model's chat template.
    pub chat_template: Option<PathBuf>,
    /// Overrides how the model is taken to mark reasoning.
    pub(crate) reasoning_format: Option<ReasoningFormat>,
    /// Overrides how the model is taken to write tool calls.
    pub(crate) tool_format: Option<ToolFormat>,
    /// Makes the weights up, so that only a config.json is needed.
    pub random_weights: bool,
    /// How long a worker that is told to stop goes on with the generations that no other takes over.
    pub drain_seconds: u32,
    /// A step that takes longer ends the worker.
    pub stuck_seconds: u32,
    /// The host memory for callers' jobs and their running choices, in MiB. Beyond it, they wait. By default,
    /// 192 on the CPU and 1,024 with GPUs.
    pub caller_memory_mib: Option<NonZeroUsize>,
    /// The part of the machine that is this worker's.
    #[doc(hidden)]
    #[serde(skip)]
    pub share: Share,
}

/// What computes.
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
    /// 8-bit integers, with a scale for each 32.
    Int8,
    /// 4-bit integers, with a scale for each 32.
    Int4,
    /// 8-bit floats, with a scale for each output.
    Fp8,
}

/// One of several equal parts of a machine's cores, memory and cards. It is for `baton serve` alone.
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
    fn default() -> Self {
        Self {
            model: "HuggingFaceTB/SmolLM2-360M-Instruct".into(),
            revision: None,
            model_name: None,
            adapter: Vec::new(),
            allow_source: Vec::new(),
            adapter_slots: None,
            adapter_mib: None,
            adapter_host_mib: None,
            listen: ([127, 0, 0, 1], 50061).into(),
            http_listen: None,
            link_secret_file: None,
            link_tls_cert: None,
            link_tls_key: None,
            link_tls_ca: None,
            link_tls_server_name: None,
            allow_open_link: false,
            role: Role::Both,
            device: DeviceKind::Auto,
            threads: None,
            cpu_kernels: None,
            cuda_graphs: true,
            tensor_parallel: NonZeroUsize::MIN,
            quantize: None,
            kv_bits: 16,
            kv_tokens: None,
            max_model_len: None,
            kv_host_tokens: None,
            kv_disk: None,
            kv_disk_tokens: None,
            max_image_tokens: None,
            image_cache_mib: None,
            prefill_tokens: None,
            step_ahead: true,
            speculate: "ngram".into(),
            sliding_window: None,
            attention_sinks: 0,
            chat_template: None,
            reasoning_format: None,
            tool_format: None,
            random_weights: false,
            drain_seconds: 600,
            stuck_seconds: 30,
            caller_memory_mib: None,
            share: Share::default(),
        }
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
            window: self.sliding_window.map(|span| Window { span: span.get(), sinks: self.attention_sinks }),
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
