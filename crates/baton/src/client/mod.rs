//! The commands that call a router.

mod adapter;
mod batch;
mod source;
mod status;
mod talk;
mod update;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use baton_client::{Client, ErrorKind, Options};
use baton_edge::{ClientTls, TlsFiles};
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{ListModelsRequest, Model};
use serde::{Deserialize, Serialize};
use tonic::transport::Endpoint;

pub(crate) use self::adapter::{AdapterCommand, adapter};
pub(crate) use self::batch::{BatchArgs, batch};
pub(crate) use self::status::status;
pub(crate) use self::talk::{GenerateArgs, RequestArgs, chat, generate};
pub(crate) use self::update::{UpdateArgs, update};

#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct ClientConfig {
    router: String,
    api_key: Option<String>,
    tls_ca: Option<PathBuf>,
    tls_client_cert: Option<PathBuf>,
    tls_client_key: Option<PathBuf>,
}

impl Default for ClientConfig {
    fn default() -> Self {
        Self {
            router: "127.0.0.1:50051".into(),
            api_key: None,
            tls_ca: None,
            tls_client_cert: None,
            tls_client_key: None,
        }
    }
}

pub(crate) async fn bench(config: &ClientConfig, args: &baton_bench::bench::Args) -> Result<()> {
    let outcome = baton_bench::bench::run(args, || config.client()).await;
    outcome.map_err(|error| match error.downcast_ref::<baton_client::Error>() {
        Some(cause) if cause.kind == ErrorKind::Unreachable => config.explain(cause.clone()),
        _ => error,
    })
}

impl ClientConfig {
    fn client(&self) -> Result<Client> {
        let endpoints =
            self.router.split(',').map(|router| self.endpoint(router.trim())).collect::<Result<_>>()?;
        let mut options = Options::default();
        options.api_key.clone_from(&self.api_key);
        // A person wants to hear of a refusal at once, and a benchmark counts it.
        options.retry_refusals = false;
        Ok(Client::with_endpoints(endpoints, options)?)
    }

    async fn list_models(&self, client: &Client) -> Result<Vec<Model>> {
        let listing = client
            .call(|router| async { InferenceClient::new(router).list_models(ListModelsRequest {}).await });
        Ok(listing.await.map_err(|error| self.explain(error))?.models)
    }

    fn tls_files(&self) -> TlsFiles<'_> {
        TlsFiles::caller(
            self.tls_client_cert.as_deref(),
            self.tls_client_key.as_deref(),
            self.tls_ca.as_deref(),
        )
    }

    fn endpoint(&self, router: &str) -> Result<Endpoint> {
        let files = self.tls_files();
        let scheme = if files.any() { "https" } else { "http" };
        let uri = if router.contains("://") { router.to_owned() } else { format!("{scheme}://{router}") };
        let endpoint = Endpoint::from_shared(uri)
            .ok()
            .with_context(|| format!("router is {router:?}; it must be HOST:PORT"))?;
        if endpoint.uri().scheme_str() == Some("https") {
            return Ok(ClientTls::load(files, None)?.secure(endpoint)?);
        }
        if files.any() {
            bail!("router is {router:?}, but TLS files are set; write https://, or leave the scheme out");
        }
        Ok(endpoint)
    }

    /// The router's own sentence, or else how to reach one.
    fn explain(&self, error: baton_client::Error) -> anyhow::Error {
        match error.kind {
            ErrorKind::Unreachable => anyhow!(
                "cannot reach a router at {}: {error}; start one with `baton serve`, or name it with --router",
                self.router
            ),
            kind => anyhow!("{error} ({kind:?})"),
        }
    }
}
