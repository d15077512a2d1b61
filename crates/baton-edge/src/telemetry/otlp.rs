//! Sends spans to the collector that the standard `OTEL_*` variables name.
//!
//! A separate thread exports the spans from a bounded queue. While the queue is full, new spans are dropped.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry::{Key, KeyValue};
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tokio::runtime::Handle;
use tonic::transport::{Channel, Endpoint};

use crate::{ClientTls, Error, Result, TlsFiles, root_cause};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// As OpenTelemetry specifies, a wrong variable does not stop the process. The problem is added to `warnings`,
/// since the log has not started yet.
pub(super) fn provider(service: &'static str, warnings: &mut Vec<String>) -> SdkTracerProvider {
    let provider = SdkTracerProvider::builder().with_resource(resource(service));
    let is_set_to = |name, value: &str| variable(name).is_some_and(|found| found.eq_ignore_ascii_case(value));
    let is_off = is_set_to("OTEL_SDK_DISABLED", "true") || is_set_to("OTEL_TRACES_EXPORTER", "none");
    let Some(endpoint) = otlp_variable("ENDPOINT").filter(|_| !is_off) else { return provider.build() };
    match Exporter::new(&endpoint, protocol(warnings)) {
        Ok(exporter) => provider.with_batch_exporter(exporter).build(),
        Err(error) => {
            warnings.push(format!("exporting no traces: {error}"));
            provider.build()
        }
    }
}

fn protocol(warnings: &mut Vec<String>) -> Protocol {
    match otlp_variable("PROTOCOL").map(|name| name.to_lowercase()).as_deref() {
        Some("grpc") => Protocol::Grpc,
        Some("http/protobuf") | None => Protocol::HttpBinary,
        Some(other) => {
            warnings.push(format!(
                "OTEL_EXPORTER_OTLP_PROTOCOL is {other:?}, not http/protobuf or grpc; using http/protobuf"
            ));
            Protocol::HttpBinary
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The exporter's variable for traces, or else the one for all signals.
fn otlp_variable(suffix: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{suffix}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{suffix}")))
}

/// Describes this process. `service` is its name, unless the environment gives one.
fn resource(service: &'static str) -> Resource {
    let builder =
        || Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let detected = builder().build();
    match detected.get(&Key::new("service.name")) {
        Some(name) if !name.as_str().starts_with("unknown_service") => detected,
        _ => builder().with_service_name(service).build(),
    }
}

fn cannot_export(error: impl std::error::Error) -> Error {
    Error(format!("{}; check the OTEL_* variables", root_cause(&error)))
}

/// The OTLP exporter on a runtime of its own, so that it works in any process and up to its exit.
#[derive(Debug)]
struct Exporter {
    otlp: opentelemetry_otlp::SpanExporter,
    runtime: Handle,
    /// Whether the last export failed, so that the log reports each change only once.
    failing: AtomicBool,
}

impl Exporter {
    fn new(endpoint: &str, protocol: Protocol) -> Result<Self> {
        let runtime = background_runtime().map_err(cannot_export)?;
        let _inside = runtime.enter();
        let timeout = otlp_variable("TIMEOUT").and_then(|millis| millis.parse().ok());
        let timeout = timeout.map_or(DEFAULT_TIMEOUT, Duration::from_millis);
        let builder = opentelemetry_otlp::SpanExporter::builder();
        let otlp = if protocol == Protocol::Grpc {
            builder.with_tonic().with_channel(channel(endpoint, timeout)?).build()
        } else {
            let client = HttpTransport::new(endpoint, timeout)?;
            builder.with_http().with_protocol(protocol).with_http_client(client).build()
        };
        Ok(Self { otlp: otlp.map_err(cannot_export)?, runtime: runtime.clone(), failing: false.into() })
    }
}

fn background_runtime() -> std::io::Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("otlp".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.runtime.block_on(self.otlp.export(batch));
        let was_failing = self.failing.swap(result.is_err(), Ordering::Relaxed);
        match (&result, was_failing) {
            (Err(error), false) => tracing::warn!("dropping spans until the collector takes them: {error}"),
            (Ok(()), true) => tracing::info!("the collector takes spans again"),
            _ => {}
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

fn channel(endpoint: &str, timeout: Duration) -> Result<Channel> {
    let is_insecure = otlp_variable("INSECURE").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let url = match (endpoint.contains("://"), is_insecure) {
        (true, _) => endpoint.to_owned(),
        (false, true) => format!("http://{endpoint}"),
        (false, false) => format!("https://{endpoint}"),
    };
    let mut endpoint =
        Endpoint::from_shared(url).map_err(cannot_export)?.timeout(timeout).connect_timeout(timeout);
    if endpoint.uri().scheme_str() == Some("https") {
        let paths = TLS_VARIABLES.map(otlp_variable);
        let [cert, key, ca] = paths.each_ref().map(|path| path.as_deref().map(AsRef::as_ref));
        endpoint = ClientTls::load(TlsFiles::collector(cert, key, ca), None)?.secure(endpoint)?;
    }
    Ok(endpoint.connect_lazy())
}

const TLS_VARIABLES: [&str; 3] = ["CLIENT_CERTIFICATE", "CLIENT_KEY", "CERTIFICATE"];

/// Lets the exporter use the workspace's reqwest. Its built-in transport would add a second release of that crate.
#[derive(Debug)]
struct HttpTransport(reqwest::Client);

impl HttpTransport {
    fn new(endpoint: &str, timeout: Duration) -> Result<Self> {
        if !["http://", "https://"].iter().any(|scheme| endpoint.starts_with(scheme)) {
            return Err(Error("OTEL_EXPORTER_OTLP_ENDPOINT must start with http:// or https://".into()));
        }
        let read = |path: String| {
            baton_core::read_text(path.as_ref())
                .map_err(|error| Error(format!("{path} (from OTEL_*) cannot be read: {error}")))
        };
        let [cert, key, ca] = TLS_VARIABLES.map(|name| otlp_variable(name).map(read).transpose());
        let mut client = reqwest::Client::builder().timeout(timeout);
        let authorities = ca?.unwrap_or_default();
        for root in reqwest::Certificate::from_pem_bundle(authorities.as_bytes()).map_err(cannot_export)? {
            client = client.add_root_certificate(root);
        }
        if let Some((cert, key)) = cert?.zip(key?) {
            let identity = reqwest::Identity::from_pem(format!("{cert}\n{key}").as_bytes());
            client = client.identity(identity.map_err(cannot_export)?);
        }
        client.build().map(Self).map_err(cannot_export)
    }
}

#[async_trait::async_trait]
impl HttpClient for HttpTransport {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        // The URL may hold a password, so errors go without it.
        let answer =
            self.0.execute(request.try_into()?).await.map_err(|error| root_cause(&error.without_url()))?;
        let mut response = Response::new(Bytes::new());
        *response.status_mut() = answer.status();
        *response.headers_mut() = answer.headers().clone();
        *response.body_mut() = answer.bytes().await?;
        Ok(response)
    }
}
