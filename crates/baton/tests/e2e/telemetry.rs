//! Traces as a collector receives them, logs, and metrics.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use baton_proto::v1::{DrainWorkerRequest, GenerateRequest};
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use rustix::process::Signal;
use serde_json::Value as Json;
use tokio::net::TcpListener;
use tokio::process::Command;
use tonic::codegen::Service;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use crate::caller::{ask, continue_ids};
use crate::process::{Server, eventually, router_command, serve_command, tiny, worker_command};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER_SPAN: &str = "00f067aa0ba902b7";
const PRIVATE: &str = "a private thought";

/// Takes OTLP in both protocols, and keeps each span with its service's name.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<(String, Span)>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.keep(request.into_inner());
        Ok(Response::new(Default::default()))
    }
}

impl Collector {
    fn keep(&self, request: ExportTraceServiceRequest) {
        for batch in request.resource_spans {
            let service = attribute(&batch.resource.unwrap().attributes, "service.name");
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.0.lock().unwrap().extend(spans.map(|span| (service.clone(), span)));
        }
    }

    async fn receive_from(&self, command: &mut Command, protocol: &str) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        export(command, &listener, protocol);
        let collector = self.clone();
        if protocol == "grpc" {
            let service = TraceServiceServer::new(collector);
            tokio::spawn(
                tonic::transport::Server::builder().serve_with_incoming(service, TcpIncoming::from(listener)),
            );
        } else {
            let keep = move |body: Bytes| async move { collector.keep(Message::decode(body).unwrap()) };
            let routes = axum::Router::new().route("/v1/traces", axum::routing::post(keep));
            tokio::spawn(axum::serve(listener, routes).into_future());
        }
    }

    /// Each span of the caller's trace, as "service: parent > name".
    fn tree(&self) -> BTreeSet<String> {
        let spans = self.0.lock().unwrap();
        let ours = || spans.iter().filter(|(_, span)| hex(&span.trace_id) == TRACE);
        let name = |id: &[u8]| match ours().find(|(_, span)| span.span_id == id) {
            Some((_, parent)) => parent.name.clone(),
            None => hex(id).replace(CALLER_SPAN, "caller"),
        };
        ours()
            .map(|(service, span)| format!("{service}: {} > {}", name(&span.parent_span_id), span.name))
            .collect()
    }

    fn span(&self, name: &str) -> Span {
        self.0.lock().unwrap().iter().find(|(_, span)| span.name == name).unwrap().1.clone()
    }
}

fn export(command: &mut Command, to: &TcpListener, protocol: &str) {
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", to.local_addr().unwrap()));
    command
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        .env("no_proxy", "127.0.0.1")
        .env("NO_PROXY", "127.0.0.1");
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn attribute(attributes: &[KeyValue], key: &str) -> String {
    match attributes.iter().rfind(|pair| pair.key == key).and_then(|pair| pair.value.clone()?.value) {
        Some(Value::StringValue(text)) => text,
        other => format!("{other:?}"),
    }
}

fn traced(request: GenerateRequest) -> Request<GenerateRequest> {
    let mut request =
        Request::new(GenerateRequest { request_id: "first".into(), ignore_eos: true, ..request });
    request.metadata_mut().insert("traceparent", format!("00-{TRACE}-{CALLER_SPAN}-01").parse().unwrap());
    request
}

const ONE_TRACE: [&str; 7] = [
    "baton-router: caller > chat llama",
    "baton-router: chat llama > placement",
    "baton-router: chat llama > queue",
    "baton-worker: chat llama > job",
    "baton-worker: job > decode",
    "baton-worker: job > prefill",
    "baton-worker: job > wait",
];

#[tokio::test]
async fn one_trace_spans_the_caller_the_router_and_both_workers_of_a_hand_off() {
    let collector = Collector::default();
    let start = async |mut command: Command, protocol| {
        collector.receive_from(command.env("OTEL_BSP_SCHEDULE_DELAY", "20"), protocol).await;
        Server::start(&mut command).await
    };
    let first = start(worker_command(&tiny("llama"), &[]), "grpc").await;
    let second = start(worker_command(&tiny("llama"), &[]), "grpc").await;
    let router = start(router_command(&[&first, &second], &[]), "http/protobuf").await;
    router.await_ready_workers(2).await;
    let mut admin = router.admin().await;
    let mut events =
        router.inference().await.generate(traced(ask(PRIVATE, 3000))).await.unwrap().into_inner();
    events.message().await.unwrap();
    events.message().await.unwrap();
    let busy = router.workers().await.into_iter().find(|worker| worker.running == 1).unwrap();
    admin.drain_worker(DrainWorkerRequest { address: busy.address, undo: false }).await.unwrap();
    while events.message().await.unwrap().is_some() {}

    eventually("the router's span", async || collector.tree().contains(ONE_TRACE[0]).then_some(())).await;
    let jobs = || collector.0.lock().unwrap().iter().filter(|(_, span)| span.name == "job").count();
    eventually("both workers' spans", async || (jobs() == 2).then_some(())).await;
    let expected = ONE_TRACE.into_iter().chain(["baton-router: chat llama > hand-off"]);
    assert_eq!(collector.tree(), expected.map(String::from).collect());
    let root = collector.span("chat llama").attributes;
    assert_eq!(attribute(&root, "gen_ai.operation.name"), "chat");
    assert_eq!(attribute(&root, "gen_ai.usage.output_tokens"), "Some(IntValue(3000))");
    let reasons = attribute(&root, "gen_ai.response.finish_reasons");
    assert!(reasons.starts_with("Some(ArrayValue(") && reasons.contains("max_tokens"), "{reasons}");
    assert_eq!(attribute(&collector.span("job").attributes, "baton.request.id"), "first");
    assert!(!format!("{:?}", collector.0.lock().unwrap()).contains(PRIVATE));
}

#[tokio::test]
async fn serve_sends_its_last_spans_at_exit_and_logs_ids_but_no_prompt_or_key() {
    const KEY: &str = "key-that-must-not-be-logged";
    let collector = Collector::default();
    let folder = tempfile::tempdir().unwrap();
    let keys = folder.path().join("keys.toml");
    let log = folder.path().join("log");
    std::fs::write(&keys, format!("[[key]]\nkey = '{KEY}'\ntenant = 'a'")).unwrap();
    let mut command = serve_command(&["--model", &tiny("llama"), "--log-format=json"]);
    command
        .arg("--api-keys-file")
        .arg(keys)
        .env("RUST_LOG", "trace")
        .env("OTEL_BSP_SCHEDULE_DELAY", "3600000");
    command.stderr(Stdio::from(std::fs::File::options().create(true).append(true).open(&log).unwrap()));
    collector.receive_from(&mut command, "http/protobuf").await;
    let mut server = Server::start(&mut command).await;
    let mut request = traced(ask(PRIVATE, 5));
    request.metadata_mut().insert("authorization", format!("Bearer {KEY}").parse().unwrap());
    server.inference().await.complete(request).await.unwrap();
    assert_eq!(collector.tree().len(), 0);

    server.signal(Signal::TERM);
    assert!(server.exit().await.success());
    eventually("the last spans", async || {
        (collector.tree() == ONE_TRACE.map(String::from).into()).then_some(())
    })
    .await;
    let log = std::fs::read_to_string(log).unwrap();
    assert!(!log.contains(KEY) && !log.contains("private"), "{log}");
    let lines = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let ours: Vec<_> =
        lines.filter(|line| line["request_id"] == "first" && line["trace_id"] == TRACE).collect();
    for source in ["baton_router", "baton_worker"] {
        assert!(ours.iter().any(|line| line["target"].as_str().unwrap().starts_with(source)), "{log}");
    }
}

/// The `request ended` line of a request, once the router has written it.
async fn log_line(log: &Path, request_id: &str) -> Json {
    eventually("the request's log line", async || {
        let text = std::fs::read_to_string(log).unwrap();
        let lines = text.lines().filter_map(|line| serde_json::from_str::<Json>(line).ok());
        lines.into_iter().find(|line| line["message"] == "request ended" && line["request_id"] == request_id)
    })
    .await
}

#[tokio::test]
async fn one_log_line_explains_each_request_and_each_refusal() {
    const KEY: &str = "key-that-must-not-be-logged";
    const CHAT: &str = "/v1/chat/completions";
    let folder = tempfile::tempdir().unwrap();
    let keys = folder.path().join("keys.toml");
    let log = folder.path().join("log");
    std::fs::write(&keys, format!("[[key]]\nkey = '{KEY}'\ntenant = 'acme'")).unwrap();
    let mut command = serve_command(&["--model", &tiny("llama"), "--log-format=json", "--api-keys-file"]);
    command.arg(keys).env("RUST_LOG", "baton=info");
    command.stderr(std::fs::File::options().create(true).append(true).open(&log).unwrap());
    let mut server = Server::start(&mut command).await;
    let base = format!("http://{}", server.line("HTTP on ").await);
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let post = async |path: &str, key: &str, body: String| {
        let response = client.post(format!("{base}{path}")).bearer_auth(key).body(body).send().await.unwrap();
        let id = response.headers()["x-request-id"].to_str().unwrap().to_owned();
        response.bytes().await.unwrap();
        log_line(&log, &id).await
    };
    let chat =
        |more: &str| format!(r#"{{"messages": [{{"role": "user", "content": "{PRIVATE}"}}], {more}}}"#);

    let served = post(CHAT, KEY, chat(r#""max_tokens": 2, "priority": 1"#)).await;
    assert_eq!([&served["model"], &served["tenant"], &served["class"]], ["llama", "acme", "batch"]);
    assert_eq!([&served["cached_tokens"], &served["handoffs"]], [0, 0]);
    assert!(served["worker"].is_string() && served["revision"].is_string(), "{served}");
    let times = ["queue", "first_token", "seconds"].map(|name| served[name].as_f64().unwrap());
    assert!(times.is_sorted(), "{served}");

    for (path, key, body, cause, field) in [
        (CHAT, KEY, chat(r#""max_tokns": 2"#), "unknown_field", Some("max_tokns")),
        (CHAT, KEY, chat(&format!(r#""{PRIVATE}": 2"#)), "unknown_field", None),
        (CHAT, KEY, chat(&format!(r#""top_p": "{PRIVATE}""#)), "bad_value", Some("top_p")),
        (CHAT, KEY, chat(r#""top_p": 7"#), "bad_value", Some("top_p")),
        (CHAT, KEY, chat("}"), "bad_json", None),
        (CHAT, KEY, "[],".repeat(1 << 19), "too_large", None),
        (CHAT, KEY, chat(r#""model": "other""#), "model_not_found", None),
        (CHAT, "wrong-key-that-must-not-be-logged", String::new(), "unauthenticated", None),
        ("/v1/audio", KEY, String::new(), "unknown_route", None),
        (&"/x".repeat(5000), KEY, String::new(), "unknown_route", None),
    ] {
        let line = post(path, key, body).await;
        assert_eq!([&line["outcome"], &line["cause"]], ["refused", cause], "{line}");
        assert_eq!(line["field"].as_str(), field, "{line}");
        assert!(line.to_string().len() < 1000, "{line}");
    }

    let mut channel = server.channel().await;
    for (method, cause) in [("Embed", "undecodable"), ("Guess", "unknown_route")] {
        // One message of one byte, which is no protobuf.
        let body = tonic::body::Body::new(axum::body::Body::from(vec![0, 0, 0, 0, 1, 0xff]));
        let request = axum::http::Request::post(format!("/baton.v1.Inference/{method}"))
            .header("authorization", format!("Bearer {KEY}"))
            .header("content-type", "application/grpc");
        std::future::poll_fn(|cx| channel.poll_ready(cx)).await.unwrap();
        let response = channel.call(request.body(body).unwrap()).await.unwrap();
        let id = response.headers()["x-request-id"].to_str().unwrap();
        assert_eq!(log_line(&log, id).await["cause"], cause);
    }

    let metrics = client.get(format!("{base}/metrics")).send().await.unwrap().text().await.unwrap();
    assert_eq!(total(&metrics, "baton_router_refusals_total"), 12.0);
    assert_eq!(total(&metrics, r#"baton_router_invalid_requests_total{cause="unknown_route"}"#), 3.0);
    let log = std::fs::read_to_string(log).unwrap();
    assert!(!log.contains(KEY) && !log.contains("private"), "{log}");
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_neither_requests_nor_the_exit() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    for protocol in ["grpc", "http/protobuf"] {
        let mut command = serve_command(&["--model", &tiny("llama")]);
        export(&mut command, &silent, protocol);
        // Whatever waited for an export would wait for a day, and the queue overflows at once.
        command.env("OTEL_EXPORTER_OTLP_TIMEOUT", "86400000").env("OTEL_BSP_SCHEDULE_DELAY", "1");
        let mut server = Server::start(command.env("OTEL_BSP_MAX_QUEUE_SIZE", "4")).await;
        for _ in 0..20 {
            server.complete(ask("Hi", 2)).await.unwrap();
        }
        server.signal(Signal::TERM);
        assert!(server.exit().await.success());
    }
}

#[tokio::test]
async fn a_wrong_otel_variable_is_a_warning_and_an_unknown_protocol_falls_back_to_protobuf() {
    let collector = Collector::default();
    let log = tempfile::NamedTempFile::new().unwrap();
    for (endpoint, warning) in [(None, "using http/protobuf"), (Some("no-scheme"), "exporting no traces")] {
        let mut command = serve_command(&["--model", &tiny("llama")]);
        collector.receive_from(&mut command, "http/json").await;
        command.envs(endpoint.map(|endpoint| ("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)));
        command.env("RUST_LOG", "warn").env("OTEL_BSP_SCHEDULE_DELAY", "20").stderr(log.reopen().unwrap());
        let server = Server::start(&mut command).await;
        server.inference().await.complete(traced(ask("Hi", 5))).await.unwrap();
        eventually("the first server's spans", async || (!collector.tree().is_empty()).then_some(())).await;
        assert!(std::fs::read_to_string(log.path()).unwrap().contains(warning));
    }
}

impl Server {
    pub(crate) async fn metrics(&mut self) -> String {
        let url = format!("http://{}/metrics", self.line("HTTP on ").await);
        reqwest::Client::builder()
            .no_proxy()
            .build()
            .unwrap()
            .get(url)
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap()
    }
}

/// The sum of the series that start with `prefix`.
pub(crate) fn total(metrics: &str, prefix: &str) -> f64 {
    let series = metrics.lines().filter(|line| line.starts_with(prefix));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[tokio::test]
async fn metrics_agree_with_what_callers_got_and_callers_add_no_series() {
    let mut worker = Server::worker(&tiny("llama"), &["--http-listen=127.0.0.1:0"]).await;
    let mut router = Server::router(&[&worker], &[]).await;
    let mut cached = 0;
    for _ in 0..2 {
        cached += router.complete(continue_ids(10..110, 7)).await.unwrap().summary.unwrap().cached_tokens;
    }
    assert_eq!(cached, 96);
    router.await_idle().await;
    let of_router = router.metrics().await;
    let of_worker = worker.metrics().await;
    for (metrics, process) in [(&of_router, "router"), (&of_worker, "worker")] {
        let tokens = ["prompt", "cached", "output"]
            .map(|kind| total(metrics, &format!("baton_{process}_{kind}_tokens_total")));
        assert_eq!(tokens, [200.0, 96.0, 14.0], "{metrics}");
    }
    assert_eq!(total(&of_router, "baton_router_time_to_first_token_seconds_count"), 2.0);
    assert_eq!(total(&of_router, "baton_router_backlog_requests"), 0.0);
    assert_eq!(total(&of_worker, r#"baton_worker_kv_pages{model="llama",state="cached"}"#), 6.0);
    assert!(total(&of_worker, "baton_worker_step_seconds_count") > 0.0);

    for model in ["llama", "chosen-by-a-caller"] {
        let name = || "chosen-by-a-caller".to_owned();
        let request =
            GenerateRequest { model: model.into(), tenant: name(), request_id: name(), ..ask("Hi", 1) };
        assert_eq!(router.complete(request).await.is_ok(), model == "llama");
    }
    let after = router.metrics().await + &worker.metrics().await;
    assert!(!after.contains("chosen"), "{after}");
    assert_eq!(total(&after, r#"baton_router_refusals_total{reason="MODEL_NOT_FOUND"}"#), 1.0);
}
