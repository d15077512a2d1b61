//! The grpcurl command that `baton serve` suggests once it is ready.

use std::net::{Ipv4Addr, SocketAddr};

use baton_client::{Client, Options};
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{ListModelsRequest, ModelKind};
use baton_router::RouterConfig;

use crate::run::say;

/// How a caller on this machine reaches the router.
pub(super) struct ExampleCall {
    /// `HOST:PORT`.
    target: String,
    grpcurl_flags: String,
    /// Whether a call needs neither TLS nor an API key.
    is_open: bool,
}

impl ExampleCall {
    pub(super) fn new(config: &RouterConfig, address: SocketAddr) -> Self {
        let mut flags = vec![if config.tls_cert.is_some() { "-cacert CA_FILE" } else { "-plaintext" }];
        if config.tls_client_ca.is_some() {
            flags.push("-cert CERT_FILE -key KEY_FILE");
        }
        if config.api_keys_file.is_some() {
            flags.push(r#"-H "authorization: Bearer $BATON_API_KEY""#);
        }
        let is_localhost = address.ip().is_unspecified() || address.ip() == Ipv4Addr::LOCALHOST;
        Self {
            target: if is_localhost { format!("localhost:{}", address.port()) } else { address.to_string() },
            grpcurl_flags: flags.join(" "),
            is_open: config.tls_cert.is_none() && config.api_keys_file.is_none(),
        }
    }

    /// Prints a call that the model can answer. Every router answers `ListModels`, so that is the call for a model
    /// whose kind is not known.
    pub(super) async fn print(self) {
        let (method, request) = match self.model_kind().await {
            Some(ModelKind::Generator) => ("Generate", r#"{"messages":[{"role":"user","content":"Hi"}]}"#),
            Some(ModelKind::Embedder) => ("Embed", r#"{"inputs":["Hi"]}"#),
            Some(ModelKind::Reranker) => ("Rerank", r#"{"query":"A greeting","documents":["Hi","Goodbye"]}"#),
            Some(ModelKind::Unspecified) | None => ("ListModels", "{}"),
        };
        let Self { mut target, grpcurl_flags, .. } = self;
        // A shell would take the brackets of an IPv6 address for a pattern.
        if target.starts_with('[') {
            target = format!("'{target}'");
        }
        say(format_args!(
            "Try:\n  grpcurl {grpcurl_flags} -d '{request}' {target} baton.v1.Inference/{method}"
        ));
    }

    /// Asks the router as a caller would. This process has no caller's credentials, so only an open router is asked.
    async fn model_kind(&self) -> Option<ModelKind> {
        if !self.is_open {
            return None;
        }
        let mut options = Options::default();
        options.retry_refusals = false;
        let client = Client::new([&self.target], options).ok()?;
        let listing = client
            .call(|router| async { InferenceClient::new(router).list_models(ListModelsRequest {}).await });
        let models = listing.await.ok()?.models;
        models.iter().find(|model| model.base_model.is_empty()).map(|model| model.kind())
    }
}
