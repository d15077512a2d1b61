//! The router's settings.
//!
//! Each field is a flag, a `BATON_*` variable and a key of the settings file. Its doc comment is the flag's help.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use baton_dispatch::TenantConfig;
use baton_edge::{LinkDialler, LinkSettings, ServerTls, TlsFiles};
use clap::{Args, Command, FromArgMatches};
use serde::{Deserialize, Serialize};

use crate::limits::MESSAGE_BYTES;
use crate::link::check_target;

/// A router's settings. Start from the default, since later releases add fields.
#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[command(next_help_heading = "Router")]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct RouterConfig {
    /// Where gRPC is served. Port 0 takes a free port.
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:50051")]
    pub listen: SocketAddr,
    /// Where HTTP is served. Port 0 takes a free port.
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:8000")]
    pub http_listen: SocketAddr,
    /// A worker's address, or a DNS name that stands for many workers. May be repeated.
    #[arg(id = "worker", long, value_name = "HOST:PORT", value_delimiter = ',')]
    #[serde(rename = "worker")]
    pub workers: Vec<String>,
    /// The most requests that may wait for one model.
    #[arg(long, value_name = "N", default_value_t = baton_dispatch::Config::default().max_queued_requests)]
    pub max_queued_requests: usize,
    /// The most prompt tokens that may wait for one model.
    #[arg(long, value_name = "N", default_value_t = baton_dispatch::Config::default().max_queued_tokens)]
    pub max_queued_tokens: u64,
    /// How long higher classes may overtake a request before it rises by one priority class.
    #[arg(long, value_name = "SECONDS", default_value_t = baton_dispatch::Config::default().ageing_seconds)]
    pub ageing_seconds: f64,
    /// How long a request or a hand-off waits while no worker can serve it.
    #[arg(long, value_name = "SECONDS", default_value_t = baton_dispatch::Config::default().worker_wait_seconds)]
    pub worker_wait_seconds: f64,
    /// How long open calls may go on after the router is told to stop.
    #[arg(long, value_name = "SECONDS", default_value_t = 300.0)]
    pub shutdown_grace_seconds: f64,
    /// The most connections on each port. A low limit on open files lowers it.
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    pub max_connections: usize,
    /// The memory for requests and replies: half to hold them, and half to parse and tokenize.
    #[arg(long, value_name = "MIB", default_value_t = 256)]
    pub caller_memory_mib: usize,
    /// The most tokens that may wait for a slow caller to read them.
    #[arg(long, value_name = "N", default_value_t = 16_384)]
    pub max_backlog_tokens: usize,
    /// The age at which a gRPC or HTTP connection is asked to reconnect, so that callers spread over new routers.
    /// Open calls go on. 0 means never.
    #[arg(long, value_name = "SECONDS", default_value_t = 600.0)]
    pub max_connection_age_seconds: f64,
    /// A TOML file of API keys, which is read again when it changes. Without it, no key is needed.
    #[arg(long, value_name = "FILE")]
    pub api_keys_file: Option<PathBuf>,
    /// A web origin whose pages may call the HTTP routes, or `*` for any. May be repeated.
    #[arg(long = "cors-origin", value_name = "ORIGIN", value_delimiter = ',')]
    #[serde(rename = "cors-origin")]
    pub cors_origins: Vec<String>,
    /// A host that image URLs may be fetched from. May be repeated.
    #[arg(long = "image-host", value_name = "HOST[:PORT]", value_delimiter = ',')]
    #[serde(rename = "image-host")]
    pub image_hosts: Vec<String>,
    /// How long fetching all the images of one request may take.
    #[arg(long, value_name = "SECONDS", default_value_t = 10.0)]
    pub image_fetch_seconds: f64,
    /// The most images in one request.
    #[arg(long, value_name = "N", default_value_t = 64)]
    pub max_images: usize,
    /// The largest total size of one request's image files.
    #[arg(long, value_name = "MIB", default_value_t = 24)]
    pub max_image_mib: usize,
    /// The most pixels of one image.
    #[arg(long, value_name = "N", default_value_t = 64_000_000)]
    pub max_image_pixels: u64,
    /// The certificate chain of both ports, in PEM.
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The private key of `--tls-cert`.
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// The authority that must have signed a caller's certificate.
    #[arg(long, value_name = "FILE")]
    pub tls_client_ca: Option<PathBuf>,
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
    /// The share and quotas of each tenant that `tenants` does not name. It has no flag.
    #[arg(skip)]
    pub default_tenant: TenantConfig,
    /// Shares and quotas, by tenant name. It has no flag.
    #[arg(skip)]
    pub tenants: BTreeMap<String, TenantConfig>,
}

impl Default for RouterConfig {
    /// The settings that an empty command line gives.
    fn default() -> Self {
        let no_flags = Self::augment_args(Command::new("router")).get_matches_from(["router"]);
        Self::from_arg_matches(&no_flags).expect("every setting is optional or has a default")
    }
}

impl RouterConfig {
    /// Checks the settings that the dispatcher does not check itself.
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.workers.is_empty() {
            return Err("the router has no workers; name one with --worker HOST:PORT".into());
        }
        self.workers.iter().try_for_each(|target| check_target(target))?;
        check_range("shutdown-grace-seconds", self.shutdown_grace_seconds, 0.0..=86_400.0)?;
        check_range("max-connection-age-seconds", self.max_connection_age_seconds, 0.0..=86_400.0)?;
        check_range("max-connections", self.max_connections, 1..=100_000_000)?;
        check_range("image-fetch-seconds", self.image_fetch_seconds, 0.1..=3600.0)?;
        // The images must fit the message that starts a job on a worker, which may have 256 MiB.
        check_range("max-image-mib", self.max_image_mib, 0..=200)?;
        // The largest request without images must fit.
        check_range("caller-memory-mib", self.caller_memory_mib, 32..=1_000_000)?;
        // A single step can bring one token for each choice of a request.
        let most_choices = baton_core::MAX_CHOICES as usize;
        check_range("max-backlog-tokens", self.max_backlog_tokens, most_choices..=100_000_000)
    }

    /// Each half of `caller_memory_mib`, in bytes.
    pub(crate) fn half_caller_memory(&self) -> usize {
        (self.caller_memory_mib << 20) / 2
    }

    /// The largest request message or body that may hold images. Base64 takes four bytes for every three.
    pub(crate) fn message_bytes_with_images(&self) -> usize {
        MESSAGE_BYTES + (self.max_image_mib << 20).div_ceil(3) * 4
    }

    pub(crate) fn tls(&self) -> baton_edge::Result<Option<ServerTls>> {
        ServerTls::load(TlsFiles::router(
            self.tls_cert.as_deref(),
            self.tls_key.as_deref(),
            self.tls_client_ca.as_deref(),
        ))
    }

    pub(crate) fn link_dialler(&self) -> baton_edge::Result<LinkDialler> {
        let settings = LinkSettings {
            secret_file: self.link_secret_file.as_deref(),
            tls_cert: self.link_tls_cert.as_deref(),
            tls_key: self.link_tls_key.as_deref(),
            tls_ca: self.link_tls_ca.as_deref(),
        };
        LinkDialler::new(settings, self.link_tls_server_name.as_deref())
    }

    pub(crate) fn dispatch(&self) -> baton_dispatch::Config {
        baton_dispatch::Config {
            max_queued_requests: self.max_queued_requests,
            max_queued_tokens: self.max_queued_tokens,
            ageing_seconds: self.ageing_seconds,
            worker_wait_seconds: self.worker_wait_seconds,
            default_tenant: self.default_tenant,
            tenants: self.tenants.clone(),
        }
    }
}

fn check_range<T: PartialOrd + Display>(key: &str, value: T, range: RangeInclusive<T>) -> Result<(), String> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(format!("{key} is {value}; it must be from {} to {}", range.start(), range.end()))
}
