//! What an operator can set.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use baton_dispatch::TenantConfig;
use baton_edge::{LinkDialler, LinkSettings, ServerTls, TlsFiles};
use serde::{Deserialize, Serialize};

use crate::limits::MESSAGE_BYTES;
use crate::link::check_target;

/// A router's settings. Start from the default, since later releases add fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct RouterConfig {
    /// Where gRPC is served. Port 0 takes a free one.
    pub listen: SocketAddr,
    /// Where HTTP is served. Port 0 takes a free one.
    pub http_listen: SocketAddr,
    /// Each is `HOST:PORT`. A DNS name stands for all its addresses, as they come and go.
    #[serde(rename = "worker")]
    pub workers: Vec<String>,
    /// The most requests that wait for one model.
    pub max_queued_requests: usize,
    /// The most prompt tokens that wait for one model.
    pub max_queued_tokens: u64,
    /// The wait that lifts a request by one class, when higher classes keep passing it.
    pub ageing_seconds: f64,
    /// How long a request or a hand-off waits while no worker can serve it.
    pub worker_wait_seconds: f64,
    /// How long calls may go on once the router is told to stop.
    pub shutdown_grace_seconds: f64,
    /// The most connections on each port. Fewer are taken if the limit on open files needs it.
    pub max_connections: usize,
    /// The memory for requests and replies, in MiB. Half is for holding them, and half for parsing and tokenizing.
    pub caller_memory_mib: usize,
    /// The age at which a gRPC caller is asked to connect again, so that callers spread over new
    /// routers. Its open calls go on. 0 is never.
    pub max_connection_age_seconds: f64,
    /// The most tokens that wait for a caller to read them, beyond its HTTP/2 window.
    pub max_backlog_tokens: usize,
    /// The API keys, as TOML. It is read again when it changes. With none, every caller may do everything.
    pub api_keys_file: Option<PathBuf>,
    /// The web origins whose pages may call the HTTP routes, such as `https://chat.example.com`, or `*` for any.
    #[serde(rename = "cors-origin")]
    pub cors_origins: Vec<String>,
    /// The hosts that images' URLs may be fetched from. Each is `HOST` for any port, or `HOST:PORT`.
    #[serde(rename = "image-host")]
    pub image_hosts: Vec<String>,
    /// How long fetching all the images of a request may take.
    pub image_fetch_seconds: f64,
    /// The most images in one request.
    pub max_images: usize,
    /// The size of one request's image files together, in MiB.
    pub max_image_mib: usize,
    /// The most pixels of one image.
    pub max_image_pixels: u64,
    /// The certificate of both ports, in PEM.
    pub tls_cert: Option<PathBuf>,
    /// Its key.
    pub tls_key: Option<PathBuf>,
    /// The authority that must have signed a caller's certificate.
    pub tls_client_ca: Option<PathBuf>,
    /// The secret that workers ask for.
    pub link_secret_file: Option<PathBuf>,
    /// The certificate that is shown to workers.
    pub link_tls_cert: Option<PathBuf>,
    /// Its key.
    pub link_tls_key: Option<PathBuf>,
    /// The authority that signs the workers' certificates.
    pub link_tls_ca: Option<PathBuf>,
    /// The name that a worker's certificate must hold, in place of its IP address.
    pub link_tls_server_name: Option<String>,
    /// What applies to each tenant that `tenants` does not name.
    pub default_tenant: TenantConfig,
    /// Shares and quotas, by tenant name.
    pub tenants: BTreeMap<String, TenantConfig>,
}

impl Default for RouterConfig {
    fn default() -> Self {
        let dispatch = baton_dispatch::Config::default();
        Self {
            listen: ([127, 0, 0, 1], 50051).into(),
            http_listen: ([127, 0, 0, 1], 8000).into(),
            workers: Vec::new(),
            max_queued_requests: dispatch.max_queued_requests,
            max_queued_tokens: dispatch.max_queued_tokens,
            ageing_seconds: dispatch.ageing_seconds,
            worker_wait_seconds: dispatch.worker_wait_seconds,
            shutdown_grace_seconds: 300.0,
            max_connections: 10_000,
            caller_memory_mib: 256,
            max_connection_age_seconds: 600.0,
            max_backlog_tokens: 16_384,
            api_keys_file: None,
            cors_origins: Vec::new(),
            image_hosts: Vec::new(),
            image_fetch_seconds: 10.0,
            max_images: 64,
            max_image_mib: 24,
            max_image_pixels: 64_000_000,
            tls_cert: None,
            tls_key: None,
            tls_client_ca: None,
            link_secret_file: None,
            link_tls_cert: None,
            link_tls_key: None,
            link_tls_ca: None,
            link_tls_server_name: None,
            default_tenant: dispatch.default_tenant,
            tenants: dispatch.tenants,
        }
    }
}

impl RouterConfig {
    /// Checks the settings that the dispatcher does not check itself.
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.workers.is_empty() {
            return Err("the router has no workers; name one with --worker HOST:PORT".into());
        }
        self.workers.iter().try_for_each(|target| check_target(target))?;
        for (key, value, least, most) in [
            ("shutdown-grace-seconds", self.shutdown_grace_seconds, 0.0, 86_400.0),
            ("max-connection-age-seconds", self.max_connection_age_seconds, 0.0, 86_400.0),
            ("max-connections", self.max_connections as f64, 1.0, 1e8),
            ("image-fetch-seconds", self.image_fetch_seconds, 0.1, 3600.0),
            // A worker takes no more than 256 MiB for one start.
            ("max-image-mib", self.max_image_mib as f64, 0.0, 200.0),
            // The largest message of text must fit.
            ("caller-memory-mib", self.caller_memory_mib as f64, 32.0, 1e6),
            // One step can bring a token for each choice.
            ("max-backlog-tokens", self.max_backlog_tokens as f64, baton_core::MAX_CHOICES.into(), 1e8),
        ] {
            if !(least..=most).contains(&value) {
                return Err(format!("{key} is {value}; it must be from {least} to {most}"));
            }
        }
        Ok(())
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
        let [cert, key, client_ca] =
            [&self.tls_cert, &self.tls_key, &self.tls_client_ca].map(Option::as_deref);
        ServerTls::load(TlsFiles::router(cert, key, client_ca))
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
