//! The flag of each setting. Its type and its default are those of the section's field.

use baton_router::RouterConfig;
use baton_worker::WorkerConfig;

use super::{LogConfig, Section};
use crate::client::ClientConfig;
use crate::serve::ServeConfig;

/// The key, the name of its value, and its help.
pub(crate) type Flag = (&'static str, &'static str, &'static str);

impl Section for LogConfig {
    const HEADING: &str = "General";
    const FLAGS: &[Flag] = &[("log-format", "text|json", "The form of the log on standard error")];
    const GLOBAL: bool = true;
}

/// These mean the same on both ends of the link.
const LINK_SECRET_FILE: Flag = ("link-secret-file", "FILE", "The secret that routers and workers share");
const LINK_TLS_CERT: Flag = ("link-tls-cert", "FILE", "This end's certificate chain for the link, in PEM");
const LINK_TLS_KEY: Flag = ("link-tls-key", "FILE", "That certificate's key");
const LINK_TLS_CA: Flag = ("link-tls-ca", "FILE", "The authority that signs the other end's certificate");
const LINK_TLS_SERVER_NAME: Flag =
    ("link-tls-server-name", "NAME", "The name in the workers' certificates [default: their IP addresses]");

impl Section for ServeConfig {
    const HEADING: &str = "General";
    const FLAGS: &[Flag] = &[("workers", "N", "Worker processes, which divide the cores, memory and cards")];
}

impl Section for RouterConfig {
    const HEADING: &str = "Router";
    const FLAGS: &[Flag] = &[
        ("listen", "IP:PORT", "Where gRPC is served"),
        ("http-listen", "IP:PORT", "Where HTTP is served"),
        ("worker", "HOST:PORT", "A worker, or a DNS name for many; may be repeated"),
        ("max-queued-requests", "N", "The most requests that wait for one model"),
        ("max-queued-tokens", "N", "The most prompt tokens that wait for one model"),
        ("ageing-seconds", "SECONDS", "The wait that lifts a request by one priority class"),
        (
            "worker-wait-seconds",
            "SECONDS",
            "How long a request or a hand-off waits while no worker can serve it",
        ),
        ("shutdown-grace-seconds", "SECONDS", "How long calls may go on after SIGTERM"),
        ("max-connections", "N", "The most connections on each port"),
        ("caller-memory-mib", "MIB", "The memory for what callers send and have yet to read"),
        ("max-backlog-tokens", "N", "The most tokens that wait for a slow caller"),
        ("max-connection-age-seconds", "SECONDS", "When callers are told to dial again; 0 is never"),
        ("api-keys-file", "FILE", "The API keys, in TOML [default: no key is needed]"),
        ("cors-origin", "ORIGIN", "A web origin whose pages may call HTTP, or * for any; may be repeated"),
        ("image-host", "HOST[:PORT]", "A host that images' URLs may be fetched from; may be repeated"),
        ("image-fetch-seconds", "SECONDS", "How long fetching a request's images may take"),
        ("max-images", "N", "The most images in one request"),
        ("max-image-mib", "MIB", "The size of one request's image files together"),
        ("max-image-pixels", "N", "The most pixels of one image"),
        ("tls-cert", "FILE", "The certificate chain of both ports, in PEM"),
        ("tls-key", "FILE", "That certificate's key"),
        ("tls-client-ca", "FILE", "The authority that must have signed a caller's certificate"),
        LINK_SECRET_FILE,
        LINK_TLS_CERT,
        LINK_TLS_KEY,
        LINK_TLS_CA,
        LINK_TLS_SERVER_NAME,
    ];
}

impl Section for WorkerConfig {
    const HEADING: &str = "Worker";
    const FLAGS: &[Flag] = &[
        ("model", "ID_OR_FOLDER", "A Hugging Face model id, a folder, a GGUF file, or OWNER/REPO:Q4_K_M"),
        ("revision", "REF", "A branch, tag or commit of a hub model"),
        (
            "model-name",
            "NAME",
            "What callers call the model [default: the id, or the folder's or file's name]",
        ),
        ("adapter", "NAME=SOURCE", "A LoRA adapter from a PEFT folder or a hub id; may be repeated"),
        (
            "allow-source",
            "FOLDER|OWNER",
            "A folder or a hub owner that admin calls may load weights from; may be repeated",
        ),
        ("adapter-slots", "N", "Adapters on the device at once [default: 8 with either of those, else 0]"),
        ("adapter-mib", "MIB", "One slot on each rank [default: LoRA rank 64, or the largest --adapter]"),
        ("adapter-host-mib", "MIB", "The host memory for adapters [default: an eighth of the memory]"),
        ("listen", "IP:PORT", "Where routers dial"),
        ("http-listen", "IP:PORT", "Where /metrics is served [default: nowhere]"),
        LINK_SECRET_FILE,
        LINK_TLS_CERT,
        LINK_TLS_KEY,
        LINK_TLS_CA,
        LINK_TLS_SERVER_NAME,
        ("allow-open-link", "true|false", "Listen beyond loopback with neither a secret nor mutual TLS"),
        ("role", "prefill|decode|both", "Which part of requests routers should send it"),
        ("device", "auto|cpu|cuda", "What computes"),
        ("tensor-parallel", "N", "Cards, or groups of CPU threads, that compute the model together"),
        ("threads", "N", "CPU threads [default: the cores that the container may use]"),
        ("cpu-kernels", "SET", "Force a set of CPU kernels; `baton doctor` lists them"),
        ("cuda-graphs", "true|false", "Replay decode steps as CUDA graphs"),
        ("quantize", "int8|int4|fp8", "Quantize a bf16 checkpoint as it loads"),
        ("kv-bits", "16|8", "The size of cached keys and values; 8 about doubles the pool"),
        ("kv-tokens", "N", "The size of the KV pool [default: from the memory]"),
        ("max-model-len", "N", "The most tokens of a prompt and its output [default: the model's context]"),
        ("kv-host-tokens", "N", "Evicted KV kept in host memory [default: 0, or twice the pool with GPUs]"),
        ("kv-disk", "DIR", "Keep KV in this folder too, across restarts; needs --kv-disk-tokens"),
        ("kv-disk-tokens", "N", "The most KV that the worker keeps in that folder"),
        ("max-image-tokens", "N", "Scale images down to N tokens; 0 serves only text [default: the model's]"),
        ("image-cache-mib", "MIB", "Host memory for encoded images [default: 1/16 of it, within 2048]"),
        ("prefill-tokens", "N", "Prompt tokens in a step [default: from measured step times]"),
        ("step-ahead", "true|false", "Queue each step before the last one's tokens are back"),
        ("speculate", "off|ngram|DRAFT_MODEL", "Check guessed tokens in one step; the output stays the same"),
        ("sliding-window", "N", "Let a token see only the last N positions and the sinks"),
        ("attention-sinks", "N", "First positions that stay in view of the window"),
        ("chat-template", "FILE", "A Jinja file that replaces the model's chat template"),
        (
            "reasoning-format",
            "none|think-tags|harmony|mistral|gemma4",
            "How the model marks reasoning [default: detected]",
        ),
        (
            "tool-format",
            "FORMAT",
            "How it writes tool calls: none, hermes, qwen3-coder, … [default: detected]",
        ),
        ("random-weights", "true|false", "Make the weights up, to benchmark from a config.json alone"),
        ("drain-seconds", "SECONDS", "How long generations that cannot move may go on after SIGTERM"),
        ("stuck-seconds", "SECONDS", "A step that takes longer ends the worker"),
        ("caller-memory-mib", "MIB", "The host memory held for requests [default: 192, or 1024 with GPUs]"),
    ];
}

impl Section for ClientConfig {
    const HEADING: &str = "Connection";
    const FLAGS: &[Flag] = &[
        (
            "router",
            "HOST:PORT",
            "A router's gRPC address, or several with commas; https:// before one turns TLS on",
        ),
        ("api-key", "KEY", "The API key; BATON_API_KEY keeps it out of the list of processes"),
        ("tls-ca", "FILE", "The authority that signs the router's certificate [default: the system's]"),
        ("tls-client-cert", "FILE", "A certificate chain for mutual TLS, in PEM"),
        ("tls-client-key", "FILE", "That certificate's key"),
    ];
}

/// The keys of every section. One file or environment may serve several commands.
pub(super) fn all_keys() -> Vec<String> {
    let sections = [
        LogConfig::defaults(),
        ServeConfig::defaults(),
        RouterConfig::defaults(),
        WorkerConfig::defaults(),
        ClientConfig::defaults(),
    ];
    sections.into_iter().flat_map(|defaults| defaults.into_keys()).collect()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use figment::value::Value;

    use super::*;

    fn check<S: Section>() {
        let scalars = S::defaults().into_iter().filter(|(_, value)| !matches!(value, Value::Dict(..)));
        let mut flags: Vec<_> = S::FLAGS.iter().map(|flag| flag.0).collect();
        flags.sort();
        assert_eq!(flags, scalars.map(|(key, _)| key).collect::<Vec<_>>());
    }

    #[test]
    fn every_setting_but_the_tables_has_a_flag() {
        check::<LogConfig>();
        check::<ServeConfig>();
        check::<RouterConfig>();
        check::<WorkerConfig>();
        check::<ClientConfig>();
        crate::Cli::command().debug_assert();
    }
}
