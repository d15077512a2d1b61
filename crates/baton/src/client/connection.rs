//! How the client commands reach a router.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use baton_client::{Client, ErrorKind, Options};
use baton_edge::{ClientTls, TlsFiles};
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{ListModelsRequest, Model};
use clap::Args;
use serde::{Deserialize, Serialize};
use tonic::transport::Endpoint;

const DEFAULT_GRPC_PORT: u16 = 50051;
/// A connection on loopback is accepted or refused at once, unless a firewall drops it.
const LOOPBACK_TIMEOUT: Duration = Duration::from_millis(200);

/// The settings of the commands that call a router.
#[derive(Default, Args, Serialize, Deserialize)]
#[command(next_help_heading = "Connection")]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct ClientConfig {
    /// A router's gRPC address, or several with commas. https:// before an address turns TLS on
    /// [default: 127.0.0.1:50051, or `[::1]:50051` if a router listens only there]
    #[arg(long, value_name = "HOST:PORT")]
    router: Option<String>,
    /// The API key. BATON_API_KEY keeps it out of the list of processes
    #[arg(long, value_name = "KEY")]
    pub(super) api_key: Option<String>,
    /// The authority that signs the router's certificate [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub(super) tls_ca: Option<PathBuf>,
    /// A certificate chain for mutual TLS, in PEM
    #[arg(long, value_name = "FILE")]
    pub(super) tls_client_cert: Option<PathBuf>,
    /// The private key of --tls-client-cert
    #[arg(long, value_name = "FILE")]
    pub(super) tls_client_key: Option<PathBuf>,
}

impl ClientConfig {
    pub(super) fn client(&self) -> Result<Client> {
        let routers = self.routers();
        let endpoints =
            routers.split(',').map(|router| self.endpoint(router.trim())).collect::<Result<_>>()?;
        let mut options = Options::default();
        options.api_key.clone_from(&self.api_key);
        // A person wants to hear of a refusal at once, and a benchmark counts refusals.
        options.retry_refusals = false;
        Ok(Client::with_endpoints(endpoints, options)?)
    }

    pub(super) async fn list_models(&self, client: &Client) -> Result<Vec<Model>> {
        let listing = client
            .call(|router| async { InferenceClient::new(router).list_models(ListModelsRequest {}).await });
        Ok(listing.await.map_err(|error| self.explain(error))?.models)
    }

    /// Turns a failed call into a message for the user: the router's own, or advice on how to reach a router.
    pub(super) fn explain(&self, error: baton_client::Error) -> anyhow::Error {
        match error.kind {
            ErrorKind::Unreachable => anyhow!(
                "cannot reach a router at {}: {error}; start one with `baton serve`, or name it with --router",
                self.routers()
            ),
            kind => anyhow!("{error} ({kind:?})"),
        }
    }

    /// The routers' addresses, separated by commas.
    fn routers(&self) -> String {
        self.router.clone().unwrap_or_else(|| loopback_server(DEFAULT_GRPC_PORT).to_string())
    }

    fn endpoint(&self, router: &str) -> Result<Endpoint> {
        let files = TlsFiles::caller(
            self.tls_client_cert.as_deref(),
            self.tls_client_key.as_deref(),
            self.tls_ca.as_deref(),
        );
        let scheme = if files.any() { "https" } else { "http" };
        let uri = if router.contains("://") { router.to_owned() } else { format!("{scheme}://{router}") };
        let endpoint = Endpoint::from_shared(uri).ok().with_context(|| {
            format!("router is {router:?}; it must be HOST:PORT, with an IPv6 address in brackets")
        })?;
        if endpoint.uri().scheme_str() == Some("https") {
            return Ok(ClientTls::load(files, None)?.secure(endpoint)?);
        }
        if files.any() {
            bail!("router is {router:?}, but TLS files are set; write https://, or leave the scheme out");
        }
        Ok(endpoint)
    }
}

/// The address of a server on this machine: `127.0.0.1:port`, unless only `[::1]:port` takes connections.
///
/// The name `localhost` would not do, because a certificate for `127.0.0.1` need not hold it.
pub(super) fn loopback_server(port: u16) -> SocketAddr {
    let ipv4 = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let ipv6 = SocketAddr::from((Ipv6Addr::LOCALHOST, port));
    let is_listening = |address| TcpStream::connect_timeout(address, LOOPBACK_TIMEOUT).is_ok();
    if !is_listening(&ipv4) && is_listening(&ipv6) { ipv6 } else { ipv4 }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn the_default_address_is_the_loopback_address_that_has_a_server() {
        let ipv4_server = TcpListener::bind("127.0.0.1:0").unwrap();
        let ipv4 = ipv4_server.local_addr().unwrap();
        assert_eq!(loopback_server(ipv4.port()), ipv4);

        // This socket holds an IPv4 port without listening on it, so that no other process can answer there.
        let reserved = tokio::net::TcpSocket::new_v4().unwrap();
        reserved.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let ipv6 = SocketAddr::from((Ipv6Addr::LOCALHOST, reserved.local_addr().unwrap().port()));
        let Ok(_ipv6_server) = TcpListener::bind(ipv6) else { return eprintln!("skipped: no IPv6 loopback") };
        assert_eq!(loopback_server(ipv6.port()), ipv6);
    }
}
