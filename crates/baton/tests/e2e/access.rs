//! Keys, TLS and the link's credentials, set up as docs/security.md says.

#[path = "../../../baton-edge/tests/edge/pki.rs"]
pub(crate) mod pki;

use std::path::Path;

use baton_proto::link::wire::worker_client::WorkerClient;
use baton_proto::link::wire::{FetchTextRequest, LinkRequest};
use baton_proto::v1::{GenerateRequest, ListWorkersRequest, Priority};
use tokio::process::Command;
use tonic::{Code, Request};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use self::pki::Authority;
use crate::caller::{ask, continue_ids};
use crate::process::{Server, baton, eventually, router_command, run, serve_command, tiny, worker_command};

const ALICE: &str = "alice-0123456789abcdef";
const BOB: &str = "bob-0123456789abcdef";
const ADMIN: &str = "admin-0123456789abcdef";
const SECRET: &str = "link-0123456789abcdef";

fn keys() -> String {
    format!(
        "[[key]]\nkey = '{ALICE}'\ntenant = 'alice'\n\n[[key]]\nkey = '{BOB}'\ntenant = 'bob'\n\n\
         [[key]]\nkey = '{ADMIN}'\ntenant = 'operators'\nmax-priority = 'interactive'\nadmin = true\n"
    )
}

fn with_key<T>(key: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {key}").parse().unwrap());
    request
}

fn with_files(mut command: Command, files: &[(&str, &Path)]) -> Command {
    for (flag, path) in files {
        command.arg(flag).arg(path);
    }
    command
}

async fn serve(files: &[(&str, &Path)]) -> Server {
    Server::start(&mut with_files(serve_command(&["--model", &tiny("llama")]), files)).await
}

/// Checks health as Kubernetes does: with no key and no TLS.
async fn health(server: &Server) -> ServingStatus {
    let mut health = HealthClient::new(server.channel().await);
    health.check(HealthCheckRequest::default()).await.unwrap().into_inner().status()
}

#[tokio::test]
async fn a_key_may_do_what_its_entry_says_for_as_long_as_the_file_lists_it() {
    let files = Authority::new();
    let mut server = serve(&[("--api-keys-file", &files.write("keys.toml", &keys()))]).await;
    let inference = server.inference().await;
    let mut admin = server.admin().await;
    let refusal = async |request| inference.clone().complete(request).await.err().map(|status| status.code());
    let urgent = || GenerateRequest { priority: Priority::Interactive.into(), ..ask("Hi", 1) };
    let explained = || GenerateRequest { explain: true, ..ask("Hi", 1) };
    for (request, expected) in [
        (Request::new(ask("Hi", 1)), Some(Code::Unauthenticated)),
        (with_key(&ALICE[1..], ask("Hi", 1)), Some(Code::Unauthenticated)),
        (with_key(ALICE, ask("Hi", 1)), None),
        (with_key(ALICE, urgent()), Some(Code::PermissionDenied)),
        (with_key(ALICE, explained()), Some(Code::PermissionDenied)),
        (with_key(ADMIN, urgent()), None),
        (with_key(ADMIN, explained()), None),
    ] {
        let described = format!("{request:?}");
        assert_eq!(refusal(request).await, expected, "{described}");
    }
    let denied = admin.list_workers(with_key(ALICE, ListWorkersRequest {})).await.unwrap_err();
    assert_eq!(denied.code(), Code::PermissionDenied);
    admin.list_workers(with_key(ADMIN, ListWorkersRequest {})).await.unwrap();
    assert_eq!(health(&server).await, ServingStatus::Serving);

    let http = server.line("HTTP on ").await;
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    for (path, key, status) in
        [("v1/models", "", 401), ("v1/models", SECRET, 401), ("readyz", "", 200), ("metrics", "", 200)]
    {
        let request = client.get(format!("http://{http}/{path}"));
        let request = if key.is_empty() { request } else { request.bearer_auth(key) };
        assert_eq!(request.send().await.unwrap().status(), status, "{path} with {key:?}");
    }

    for (arguments, key, allowed) in [
        ("generate Hi --max-tokens=1", BOB, true),
        ("status", BOB, false),
        ("status", ADMIN, true),
        ("adapter list", BOB, true),
    ] {
        let mut command = baton(&arguments.split(' ').collect::<Vec<_>>());
        command.env("BATON_ROUTER", &server.address).env("BATON_API_KEY", key);
        assert_eq!(run(command, "").await.0, allowed, "{arguments} with {key}");
    }

    for arguments in ["adapter add tuned /none", "adapter remove tuned", "update /none"] {
        let mut command = baton(&arguments.split(' ').collect::<Vec<_>>());
        command.args(["--router", &server.address, "--api-key", BOB]);
        let error = run(command, "").await.2;
        assert!(error.contains("(PermissionDenied)"), "{arguments}: {error}");
    }

    files.write("keys.toml", &format!("\u{feff}{}", keys().replace(ALICE, SECRET).replace('\n', "\r\n")));
    let revoked = eventually("the reload", async || refusal(with_key(ALICE, ask("Hi", 1))).await).await;
    assert_eq!((revoked, refusal(with_key(SECRET, ask("Hi", 1))).await), (Code::Unauthenticated, None));
}

#[tokio::test]
async fn one_tenant_cannot_hit_the_cache_of_another() {
    let files = Authority::new();
    let server = serve(&[("--api-keys-file", &files.write("keys.toml", &keys()))]).await;
    let mut inference = server.inference().await;
    let mut cached = async |key, tenant: &str, salt: &str| {
        let request =
            GenerateRequest { tenant: tenant.into(), cache_salt: salt.into(), ..continue_ids(10..110, 1) };
        inference.complete(with_key(key, request)).await.unwrap().into_inner().summary.unwrap().cached_tokens
    };
    assert_eq!((cached(ALICE, "", "").await, cached(ALICE, "", "").await), (0, 96));
    assert_eq!(cached(BOB, "alice", "").await, 0, "a request's own tenant must not count");
    assert_eq!(cached(ADMIN, "", "alice").await, 0);
    assert_eq!(cached(BOB, "", "").await, 96);
}

#[tokio::test]
async fn a_worker_links_only_to_a_router_that_has_its_secret() {
    let files = Authority::new();
    let (secret, wrong) = (files.write("secret", SECRET), files.write("wrong", ALICE));
    let mut command = with_files(worker_command(&tiny("llama"), &[]), &[("--link-secret-file", &secret)]);
    let worker = Server::start(&mut command).await;
    let mut open = WorkerClient::new(worker.channel().await);
    let link = open.link(tokio_stream::pending::<LinkRequest>()).await.unwrap_err();
    let text = open.fetch_text(FetchTextRequest::default()).await.unwrap_err();
    assert_eq!((link.code(), text.code()), (Code::Unauthenticated, Code::Unauthenticated));
    assert_eq!(health(&worker).await, ServingStatus::Serving);

    let log = files.write("log", "");
    let mut command = with_files(router_command(&[&worker], &[]), &[("--link-secret-file", &wrong)]);
    command.env("RUST_LOG", "warn").stderr(std::fs::File::create(&log).unwrap());
    let mut router = Server::spawn(&mut command).await;
    let is_told = || std::fs::read_to_string(&log).unwrap().contains("the link secret is wrong");
    eventually("a warning", async || is_told().then_some(())).await;
    assert_eq!(health(&router).await, ServingStatus::NotServing);

    files.write("wrong", SECRET);
    router.line("ready").await;
    router.complete(ask("Hi", 1)).await.unwrap();
}

#[tokio::test]
async fn a_worker_beyond_loopback_does_not_start_with_an_open_link() {
    // The check comes before the port is taken.
    let (success, _, error) = run(worker_command(&tiny("llama"), &["--listen=0.0.0.0:0"]), "").await;
    assert!(
        !success && error.contains("--link-secret-file") && error.contains("--allow-open-link"),
        "{error}"
    );
}

#[tokio::test]
async fn serve_works_with_mutual_tls_on_its_ports_and_on_its_link() {
    let (callers, fleet) = (Authority::new(), Authority::new());
    let (cert, key) = callers.issue("127.0.0.1");
    let (link_cert, link_key) = fleet.issue("127.0.0.1");
    let server = serve(&[
        ("--tls-cert", &cert),
        ("--tls-key", &key),
        ("--tls-client-ca", &callers.ca()),
        ("--link-tls-cert", &link_cert),
        ("--link-tls-key", &link_key),
        ("--link-tls-ca", &fleet.ca()),
        ("--link-secret-file", &fleet.write("secret", SECRET)),
    ])
    .await;
    let call = async |arguments: &[&str], trusted: &Authority, signer: Option<&Authority>| {
        let mut command = with_files(baton(arguments), &[("--tls-ca", &trusted.ca())]);
        if let Some((cert, key)) = signer.map(|signer| signer.issue("caller")) {
            command = with_files(command, &[("--tls-client-cert", &cert), ("--tls-client-key", &key)]);
        }
        command.env("BATON_ROUTER", &server.address);
        run(command, "").await
    };
    let generate = ["generate", "Hi", "--max-tokens=2"];
    let (success, _, error) = call(&generate, &callers, Some(&callers)).await;
    assert!(success, "{error}");
    for (trusted, signer) in [(&callers, None), (&callers, Some(&fleet)), (&fleet, Some(&callers))] {
        assert!(!call(&generate, trusted, signer).await.0);
    }
    assert!(server.complete(ask("Hi", 1)).await.unwrap_err().message().contains("needs TLS"));
    assert_eq!(health(&server).await, ServingStatus::Serving);

    let table = call(&["status"], &callers, Some(&callers)).await.1;
    let worker = table.lines().nth(1).unwrap().split_whitespace().next().unwrap();
    let mut plain = WorkerClient::connect(format!("http://{worker}")).await.unwrap();
    let refusal = plain.fetch_text(with_key(SECRET, FetchTextRequest::default())).await.unwrap_err();
    assert!(refusal.message().contains("needs TLS"), "{refusal}");
}
