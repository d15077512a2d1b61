use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use baton_edge::{LinkDialler, LinkGuard, LinkSettings};
use opentelemetry_proto::tonic::collector::trace::v1 as guarded;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::{Code, Request, Response, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::pki::Authority;
use crate::{LOOPBACK, listener};
use guarded::trace_service_client::TraceServiceClient;
use guarded::trace_service_server::{TraceService, TraceServiceServer};

const SECRET: &str = "0123456789abcdef";
const NEXT_SECRET: &str = "fedcba9876543210";

/// Stands for the link: any service that is not health will do.
struct Guarded;

#[tonic::async_trait]
impl TraceService for Guarded {
    async fn export(
        &self,
        _: Request<guarded::ExportTraceServiceRequest>,
    ) -> Result<Response<guarded::ExportTraceServiceResponse>, Status> {
        Ok(Response::new(Default::default()))
    }
}

fn worker(settings: LinkSettings) -> SocketAddr {
    let guard = LinkGuard::new(settings, LOOPBACK, false).unwrap();
    let listener = listener().with_tls(guard.tls());
    let address = listener.address();
    let routes = Routes::new(TraceServiceServer::with_interceptor(Guarded, guard))
        .add_service(tonic_health::server::health_reporter().1);
    tokio::spawn(listener.serve_grpc(Server::builder(), routes, std::future::pending()));
    address
}

async fn dial(worker: SocketAddr, settings: LinkSettings<'_>, name: Option<&str>) -> Result<(), Status> {
    call(worker, LinkDialler::new(settings, name).unwrap()).await
}

async fn call(worker: SocketAddr, dialler: LinkDialler) -> Result<(), Status> {
    let channel = dialler.endpoint(worker).unwrap().connect_lazy();
    let request = guarded::ExportTraceServiceRequest::default();
    TraceServiceClient::with_interceptor(channel, dialler).export(request).await.map(drop)
}

async fn assert_health_is_open(worker: SocketAddr) {
    let open = LinkDialler::new(LinkSettings::default(), None).unwrap();
    let mut health = HealthClient::new(open.endpoint(worker).unwrap().connect_lazy());
    health.check(HealthCheckRequest::default()).await.unwrap();
}

fn secret(path: &Path) -> LinkSettings<'_> {
    LinkSettings { secret_file: Some(path), ..Default::default() }
}

fn mutual<'a>((cert, key): &'a (PathBuf, PathBuf), ca: &'a Path) -> LinkSettings<'a> {
    LinkSettings { secret_file: None, tls_cert: Some(cert), tls_key: Some(key), tls_ca: Some(ca) }
}

#[tokio::test]
async fn a_worker_takes_any_of_its_secrets_and_nothing_else() {
    let files = Authority::new();
    let address =
        worker(secret(&files.write("both", &format!("\u{feff}{SECRET} \r\n\r\n{NEXT_SECRET}\r\n"))));
    for sent in [SECRET, NEXT_SECRET] {
        dial(address, secret(&files.write("one", sent)), None).await.unwrap();
    }
    let wrong = files.write("wrong", &format!("{SECRET}0\n{SECRET}"));
    for (settings, fault) in [(secret(&wrong), "is wrong"), (LinkSettings::default(), "is missing")] {
        let refusal = dial(address, settings, None).await.unwrap_err();
        assert_eq!(refusal.code(), Code::Unauthenticated);
        assert!(refusal.message().contains(fault), "{refusal}");
    }
    assert_health_is_open(address).await;
}

#[tokio::test]
async fn mutual_tls_takes_only_what_its_authority_signed() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let ca = ours.ca();
    let name = Some("worker");
    let address = worker(mutual(&ours.issue("worker"), &ca));
    let router = ours.issue("router");
    dial(address, mutual(&router, &ca), name).await.unwrap();

    dial(address, mutual(&theirs.issue("router"), &ca), name).await.unwrap_err();
    dial(address, LinkSettings { tls_ca: Some(&ca), ..Default::default() }, name).await.unwrap_err();
    dial(address, mutual(&router, &theirs.ca()), name).await.unwrap_err();
    dial(address, mutual(&router, &ca), Some("another")).await.unwrap_err();
    let plain = dial(address, LinkSettings::default(), None).await.unwrap_err();
    assert!(plain.message().contains("needs TLS"), "{plain}");
    assert_health_is_open(address).await;
}

#[tokio::test]
async fn a_worker_without_an_authority_trusts_the_peers_that_its_own_chain_signed() {
    fn one_way((cert, key): &(PathBuf, PathBuf)) -> LinkSettings<'_> {
        LinkSettings { tls_cert: Some(cert), tls_key: Some(key), ..Default::default() }
    }
    let (ours, theirs) = (Authority::new(), Authority::new());
    let (leaf, key) = ours.issue("own");
    let chain = [leaf, ours.ca()].map(|path| std::fs::read_to_string(path).unwrap()).concat();
    let dialler = LinkDialler::for_peers(one_way(&(ours.write("chain", &chain), key)), Some("peer")).unwrap();
    call(worker(one_way(&ours.issue("peer"))), dialler.clone()).await.unwrap();
    call(worker(one_way(&theirs.issue("peer"))), dialler).await.unwrap_err();

    // A router's server name in a shared config file does not turn a worker's TLS on.
    let plain = LinkDialler::for_peers(LinkSettings::default(), Some("peer")).unwrap();
    call(worker(LinkSettings::default()), plain).await.unwrap();
}

#[test]
fn a_worker_beyond_loopback_needs_a_secret_or_mutual_tls_or_a_waiver() {
    let files = Authority::new();
    let secret_file = files.write("secret", SECRET);
    let own = files.issue("worker");
    let ca = files.ca();
    let starts =
        |settings, listen: &str, waived| LinkGuard::new(settings, listen.parse().unwrap(), waived).is_ok();
    let open = LinkSettings::default();
    for listen in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
        assert!(!starts(open, listen, false));
        assert!(!starts(LinkSettings { tls_ca: None, ..mutual(&own, &ca) }, listen, false));
        assert!(starts(open, listen, true));
        assert!(starts(secret(&secret_file), listen, false));
        assert!(starts(mutual(&own, &ca), listen, false));
    }
    assert!(starts(open, "127.0.0.2:1", false) && starts(open, "[::1]:1", false));
}

#[test]
fn a_bad_file_is_named_with_its_flag_and_not_quoted() {
    let files = Authority::new();
    let (cert, key) = files.issue("a");
    let (_, other_key) = files.issue("b");
    let ca = files.ca();
    let (short, empty) = (files.write("short", "\nhunter2"), files.write("empty", "\n"));
    let tls = |cert, key, ca| LinkSettings { secret_file: None, tls_cert: cert, tls_key: key, tls_ca: ca };
    for (settings, expected) in [
        (secret(&short), "short (from --link-secret-file) has a bad secret on line 2"),
        (secret(&empty), "holds no secret"),
        (secret(&ca.with_file_name("absent")), "absent (from --link-secret-file) cannot be read"),
        (tls(Some(&cert), None, None), "only one of --link-tls-cert and --link-tls-key"),
        (tls(None, None, Some(&ca)), "--link-tls-ca needs --link-tls-cert and --link-tls-key"),
        (tls(Some(&key), Some(&key), None), "a.key (from --link-tls-cert) holds no whole certificate"),
        (tls(Some(&cert), Some(&cert), None), "a.crt (from --link-tls-key) holds no private key"),
        (tls(Some(&cert), Some(&other_key), None), "b.key (from --link-tls-key) is not the key of"),
        (tls(Some(&cert), Some(&key), Some(&empty)), "empty (from --link-tls-ca) holds no whole certificate"),
    ] {
        let error = LinkGuard::new(settings, LOOPBACK, false).err().unwrap().0;
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}
