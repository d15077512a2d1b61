//! Sends a batch's requests over HTTP, and retries while the router is overloaded or away.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Certificate, Client, Identity, StatusCode, Url};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::input::Request;
use crate::client::ClientConfig;

/// How long a router may be away before the batch stops. There is no such limit for a full queue.
const PATIENCE: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_secs(1);
/// Every router takes a body of this size. A larger body may pass the router's limit for images, and the router may
/// then close the connection before its refusal can be read.
const SAFE_BODY_BYTES: usize = 8 << 20;
/// A body over [`SAFE_BODY_BYTES`] counts as refused once the router has closed this many connections during it.
const MOST_CUT_OFFS: u32 = 3;

pub(super) struct HttpRouter {
    client: Client,
    /// The router's URL, with no `/v1` and no slash at its end.
    base: String,
    api_key: Option<String>,
    /// Until the router has answered once, a failure to reach it means a wrong address, and is not retried.
    has_answered: std::cell::Cell<bool>,
}

pub(super) struct Reply {
    pub(super) status: StatusCode,
    pub(super) request_id: Option<String>,
    pub(super) body: Value,
    /// How long the router asks the caller to wait before it tries again.
    retry_after: Option<Duration>,
}

impl Reply {
    fn too_large(bytes: usize) -> Self {
        let message = format!(
            "the router keeps closing the connection on this body of {bytes} bytes; a body may have \
             {SAFE_BODY_BYTES} bytes apart from its images, and those must fit its --max-image-mib"
        );
        let body = json!({ "error": { "message": message, "code": "invalid_request" } });
        Self { status: StatusCode::PAYLOAD_TOO_LARGE, request_id: None, body, retry_after: None }
    }
}

impl HttpRouter {
    pub(super) fn new(url: &str, config: &ClientConfig) -> Result<Self> {
        let parsed = Url::parse(url).ok().filter(|parsed| ["http", "https"].contains(&parsed.scheme()));
        let parsed =
            parsed.with_context(|| format!("--url is {url:?}; it must be like http://localhost:8000"))?;
        let read = |path: &Path| {
            baton_core::read_text(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let mut client = Client::builder().connect_timeout(Duration::from_secs(10)).no_proxy();
        if let Some(path) = &config.tls_ca {
            let authorities = Certificate::from_pem_bundle(read(path)?.as_bytes());
            for authority in authorities.context("tls-ca must be PEM")? {
                client = client.add_root_certificate(authority);
            }
        }
        match (&config.tls_client_cert, &config.tls_client_key) {
            (Some(cert), Some(key)) => {
                let pem = format!("{}\n{}", read(cert)?, read(key)?);
                client = client.identity(
                    Identity::from_pem(pem.as_bytes())
                        .context("tls-client-cert and tls-client-key must be PEM")?,
                );
            }
            (None, None) => {}
            _ => bail!("tls-client-cert and tls-client-key go together; set both"),
        }
        Ok(Self {
            client: client.build()?,
            base: parsed.as_str().trim_end_matches('/').trim_end_matches("/v1").to_owned(),
            api_key: config.api_key.as_ref().map(|key| key.trim().to_owned()),
            has_answered: false.into(),
        })
    }

    /// Gives the router's final reply to a request, which may be a refusal. An error means that every other request
    /// would fail too, so the batch stops.
    pub(super) async fn send(&self, request: &Request) -> Result<Reply> {
        let base = &self.base;
        let mut away_since = None;
        let mut cut_offs = 0;
        loop {
            let cause = match self.try_once(request).await {
                Ok(Reply { status: StatusCode::TOO_MANY_REQUESTS, retry_after, .. }) => {
                    away_since = None;
                    sleep(retry_after.unwrap_or(PAUSE)).await;
                    continue;
                }
                Ok(reply) => {
                    let status = reply.status;
                    let message = reply.body["error"]["message"].as_str();
                    let cause = format!(
                        "it answered {status}: {}",
                        message.unwrap_or("this is not a router's reply")
                    );
                    match status.as_u16() {
                        502..=504 => cause,
                        401 | 403 => bail!("{base} refuses the API key; {cause}"),
                        200 if reply.body.is_object() => return Ok(reply),
                        _ if message.is_some() => return Ok(reply),
                        _ => bail!("{base} cannot run the batch; {cause}; check --url"),
                    }
                }
                Err(error) if request.body.len() > SAFE_BODY_BYTES && !error.is_connect() => {
                    cut_offs += 1;
                    if cut_offs == MOST_CUT_OFFS {
                        return Ok(Reply::too_large(request.body.len()));
                    }
                    sleep(PAUSE).await;
                    continue;
                }
                Err(error) => anyhow::Error::from(error).root_cause().to_string(),
            };
            if !self.has_answered.get() || away_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                bail!(
                    "cannot reach a router at {base}: {cause}; run this again to go on, or name another with --url"
                );
            }
            sleep(PAUSE).await;
        }
    }

    async fn try_once(&self, request: &Request) -> reqwest::Result<Reply> {
        let mut post = self
            .client
            .post(format!("{}{}", self.base, request.route))
            .header(CONTENT_TYPE, "application/json");
        if let Some(key) = &self.api_key {
            post = post.bearer_auth(key);
        }
        let response = post.body(request.body.clone()).send().await?;
        self.has_answered.set(true);
        let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        let retry_after =
            header("retry-after-ms").and_then(|text| text.parse().ok()).map(Duration::from_millis);
        let request_id = header("x-request-id").map(str::to_owned);
        let status = response.status();
        let body = serde_json::from_slice(&response.bytes().await?).unwrap_or_default();
        Ok(Reply { status, request_id, body, retry_after })
    }
}
