//! Authenticates the link between a router and a worker, with a shared secret, mutual TLS, or both.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::transport::Endpoint;
use tonic::{Request, Status};

use crate::{ClientTls, Error, Result, ServerTls, TlsFiles, Watched};

const HEADER: &str = "authorization";
const SHORTEST_SECRET: usize = 16;

/// The link's settings, which mean the same on a router and on a worker.
#[derive(Clone, Copy, Debug, Default)]
pub struct LinkSettings<'a> {
    /// `--link-secret-file`: one secret a line. A router sends the first, and a worker accepts any of them.
    pub secret_file: Option<&'a Path>,
    /// `--link-tls-cert`: this side's certificate.
    pub tls_cert: Option<&'a Path>,
    /// `--link-tls-key`: this side's key.
    pub tls_key: Option<&'a Path>,
    /// `--link-tls-ca`: the authority that signs the other side's certificate.
    pub tls_ca: Option<&'a Path>,
}

impl<'a> LinkSettings<'a> {
    fn tls(&self) -> TlsFiles<'a> {
        TlsFiles::link(self.tls_cert, self.tls_key, self.tls_ca)
    }

    fn secrets(&self) -> Result<Option<Arc<Watched<Secrets>>>> {
        let watch = |path| Watched::file("--link-secret-file", path, Secrets::parse).map(Arc::new);
        self.secret_file.map(watch).transpose()
    }
}

/// The secrets of `--link-secret-file`, each as the value of an `authorization` header.
struct Secrets {
    /// The first secret, which this process sends when it dials.
    sent: AsciiMetadataValue,
    /// All the secrets, as hashes, because those compare in constant time.
    accepted: Vec<blake3::Hash>,
}

impl Secrets {
    fn parse(text: &str) -> Result<Self, String> {
        const ADVICE: &str = "make one with `openssl rand -hex 32`";
        let mut headers = Vec::new();
        for (number, secret) in (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty()) {
            let is_valid =
                secret.len() >= SHORTEST_SECRET && secret.bytes().all(|byte| byte.is_ascii_graphic());
            let header = AsciiMetadataValue::try_from(format!("Bearer {secret}")).ok().filter(|_| is_valid);
            headers.push(header.ok_or_else(|| {
                format!(
                    "has a bad secret on line {number}; it must be {SHORTEST_SECRET} or more ASCII \
                     characters with no space: {ADVICE}"
                )
            })?);
        }
        let mut sent = headers.first().cloned().ok_or_else(|| format!("holds no secret; {ADVICE}"))?;
        sent.set_sensitive(true);
        Ok(Self { sent, accepted: headers.iter().map(|header| blake3::hash(header.as_bytes())).collect() })
    }
}

/// The side of the link that connects: a router, or a worker that fetches pages from another worker. As an
/// interceptor, it adds the secret to each call.
#[derive(Clone)]
pub struct LinkDialler {
    secrets: Option<Arc<Watched<Secrets>>>,
    tls: Option<Arc<ClientTls>>,
}

impl LinkDialler {
    /// A worker's certificate must hold `tls_server_name`, or without that the worker's IP address.
    pub fn new(settings: LinkSettings, tls_server_name: Option<&str>) -> Result<Self> {
        let uses_tls = settings.tls().any() || tls_server_name.is_some();
        if uses_tls && settings.tls_ca.is_none() {
            return Err(Error(
                "TLS to the workers needs --link-tls-ca, the authority that signs them".into(),
            ));
        }
        let tls = uses_tls.then(|| ClientTls::load(settings.tls(), tls_server_name)).transpose()?;
        Ok(Self { secrets: settings.secrets()?, tls: tls.map(Arc::new) })
    }

    /// For a worker that dials other workers. A worker with one-way TLS has no `--link-tls-ca`, so it trusts the
    /// certificates of its own chain instead.
    pub fn for_peers(settings: LinkSettings, tls_server_name: Option<&str>) -> Result<Self> {
        let tls_ca = settings.tls_ca.or(settings.tls_cert);
        Self::new(LinkSettings { tls_ca, ..settings }, tls_ca.and(tls_server_name))
    }

    /// Where to connect. Ask again for each dial, so that renewed certificates are used.
    pub fn endpoint(&self, worker: SocketAddr) -> Result<Endpoint> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let endpoint = Endpoint::from_shared(format!("{scheme}://{worker}"))
            .map_err(|_| Error(format!("{worker} cannot be dialled")))?;
        match &self.tls {
            Some(tls) => tls.secure(endpoint),
            None => Ok(endpoint),
        }
    }
}

impl Interceptor for LinkDialler {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(secrets) = &self.secrets {
            request.metadata_mut().insert(HEADER, secrets.current().sent.clone());
        }
        Ok(request)
    }
}

/// The side of the link that listens, which is a worker. As an interceptor, it refuses a call that lacks the secret.
#[derive(Clone)]
pub struct LinkGuard {
    secrets: Option<Arc<Watched<Secrets>>>,
    tls: Option<ServerTls>,
}

impl LinkGuard {
    /// Fails if anyone on another machine could use the link, unless `allow_open` is set.
    pub fn new(settings: LinkSettings, listen: SocketAddr, allow_open: bool) -> Result<Self> {
        let guard = Self { secrets: settings.secrets()?, tls: ServerTls::load(settings.tls())? };
        let is_guarded = guard.secrets.is_some() || guard.tls.as_ref().is_some_and(ServerTls::is_mutual);
        if is_guarded || allow_open || listen.ip().to_canonical().is_loopback() {
            return Ok(guard);
        }
        Err(Error(format!(
            "anyone who can reach {listen} could use this worker; set --link-secret-file, or mutual TLS with \
             --link-tls-cert, --link-tls-key and --link-tls-ca, or waive this with --allow-open-link"
        )))
    }

    /// For [`Listener::with_tls`](crate::Listener::with_tls).
    pub fn tls(&self) -> Option<ServerTls> {
        self.tls.clone()
    }
}

impl Interceptor for LinkGuard {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let Some(secrets) = &self.secrets else { return Ok(request) };
        let problem = match request.metadata().get(HEADER) {
            Some(sent) if secrets.current().accepted.contains(&blake3::hash(sent.as_bytes())) => {
                return Ok(request);
            }
            Some(_) => "the link secret is wrong",
            None => "the link secret is missing",
        };
        Err(Status::unauthenticated(format!("{problem}; give the router this worker's --link-secret-file")))
    }
}
