use std::path::PathBuf;

use baton_core::{PageHash, Priority};
use baton_edge::{ClientTls, TlsFiles};
use baton_proto::v1::admin_client::AdminClient;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{self, GenerateRequest};
use baton_router::{Router, RouterConfig};
use futures::StreamExt;
use tempfile::TempDir;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Endpoint;
use tonic::{Code, Request};

use crate::support::{FakeWorker, TestRouter, check_error, config, request, until};

const KEYS: &str = r#"
[[key]]
key = "night-night-night"
tenant = "night"
max-priority = "batch"

[[key]]
key = "admin-admin-admin"
tenant = "ops"
max-priority = "interactive"
admin = true
"#;
const NIGHT: &str = "night-night-night";
const ADMIN: &str = "admin-admin-admin";

fn file(folder: &TempDir, name: &str, text: &str) -> Option<PathBuf> {
    let path = folder.path().join(name);
    std::fs::write(&path, text).unwrap();
    Some(path)
}

fn with_key<T>(key: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {key}").parse().unwrap());
    request
}

async fn ready(config: RouterConfig) -> TestRouter {
    let router = TestRouter::unlinked(config).await;
    until(async || router.get("/readyz").await.0 == 200).await;
    router
}

#[tokio::test]
async fn a_key_decides_the_tenant_the_highest_priority_and_the_admin_right() {
    let worker = FakeWorker::start();
    let folder = TempDir::new().unwrap();
    let api_keys_file = file(&folder, "clés d'accès.toml", &format!("\u{feff}{KEYS}"));
    let router = ready(changed!(config(&[&worker]), api_keys_file)).await;
    let unknown = |status, words| check_error(&status, Code::Unauthenticated, "UNAUTHENTICATED", words);
    let denied = |status, words| check_error(&status, Code::PermissionDenied, "PERMISSION_DENIED", words);
    let mut admin = AdminClient::new(router.channel.clone());

    unknown(router.refusal(request(1)).await, "the API key is missing");
    unknown(router.refusal(with_key("wrong-wrong-wrong", request(1))).await, "the API key is unknown");
    unknown(router.client().list_models(v1::ListModelsRequest {}).await.unwrap_err(), "missing");
    denied(admin.list_workers(with_key(NIGHT, v1::ListWorkersRequest {})).await.unwrap_err(), "admin key");
    denied(admin.drain_worker(with_key(NIGHT, Default::default())).await.unwrap_err(), "admin key");
    denied(router.refusal(with_key(NIGHT, GenerateRequest { explain: true, ..request(1) })).await, "explain");
    let standard = GenerateRequest { priority: v1::Priority::Standard.into(), ..request(1) };
    denied(
        router.refusal(with_key(NIGHT, standard)).await,
        "priority is standard; this API key allows batch",
    );
    assert_eq!((router.get("/metrics").await.0, router.get("/v1/models").await.0), (200, 401));
    assert_eq!(worker.state().starts.len(), 0);

    admin.list_workers(with_key(ADMIN, v1::ListWorkersRequest {})).await.unwrap();
    for (key, tenant, priority) in [(ADMIN, "ops", Priority::Standard), (NIGHT, "night", Priority::Batch)] {
        let request = GenerateRequest { tenant: "ops".into(), explain: key == ADMIN, ..request(1) };
        router.open(with_key(key, request)).await.unwrap().finish().await;
        let job = worker.last_job();
        assert_eq!((job.cache_root, job.priority), (PageHash::root(tenant, ""), priority));
    }
}

#[tokio::test]
async fn a_key_that_leaves_the_file_stops_working_in_an_open_session_too() {
    let worker = FakeWorker::start();
    let folder = TempDir::new().unwrap();
    let router = ready(changed!(config(&[&worker]), api_keys_file: file(&folder, "keys", KEYS))).await;
    let (requests, sent) = tokio::sync::mpsc::unbounded_channel();
    let session = router.client().session(with_key(NIGHT, UnboundedReceiverStream::new(sent))).await;

    file(&folder, "keys", &KEYS.replace(NIGHT, "other-other-other"));
    until(async || router.open(with_key("other-other-other", request(1))).await.is_ok()).await;
    let action = Some(v1::session_request::Action::Generate(request(1)));
    requests.send(v1::SessionRequest { id: "a".into(), action }).unwrap();
    let outcome = session.unwrap().into_inner().next().await.unwrap().unwrap().outcome;
    assert!(
        matches!(outcome, Some(v1::session_response::Outcome::Error(error)) if error.reason == "UNAUTHENTICATED")
    );
}

#[tokio::test]
async fn a_broken_keys_file_keeps_the_router_from_starting() {
    let worker = FakeWorker::start();
    let folder = TempDir::new().unwrap();
    let config = changed!(config(&[&worker]), api_keys_file: file(&folder, "keys", "key = 1"));
    let error = Router::bind(config).await.err().unwrap().to_string();
    assert!(error.contains("(from --api-keys-file) is wrong on line 1"), "{error}");
}

#[tokio::test]
async fn with_tls_a_plain_caller_gets_health_alone() {
    let worker = FakeWorker::start();
    let folder = TempDir::new().unwrap();
    let own = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let tls_cert = file(&folder, "cert", &own.cert.pem());
    let tls_key = file(&folder, "key", &own.signing_key.serialize_pem());
    let router = ready(changed!(config(&[&worker]), tls_cert: tls_cert.clone(), tls_key)).await;
    assert!(router.refusal(request(1)).await.message().contains("needs TLS"));

    let tls = ClientTls::load(TlsFiles::caller(None, None, tls_cert.as_deref()), Some("localhost")).unwrap();
    let endpoint =
        Endpoint::from_shared(format!("https://{}", router.endpoint.uri().authority().unwrap())).unwrap();
    let mut client = InferenceClient::connect(tls.secure(endpoint).unwrap()).await.unwrap();
    assert_eq!(client.complete(request(3)).await.unwrap().into_inner().choices[0].text, "abc");
}

#[tokio::test]
async fn the_link_carries_its_secret() {
    let worker = FakeWorker::start();
    let folder = TempDir::new().unwrap();
    let link_secret_file = file(&folder, "secret", "0123456789abcdef\n");
    TestRouter::with(changed!(config(&[&worker]), link_secret_file)).await;
    assert_eq!(worker.state().authorization.as_deref(), Some("Bearer 0123456789abcdef"));
}
