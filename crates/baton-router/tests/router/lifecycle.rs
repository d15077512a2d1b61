use baton_proto::v1;
use baton_proto::v1::inference_client::InferenceClient;
use baton_router::{Router, RouterConfig};
use futures::stream;
use tokio_util::sync::CancellationToken;
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus::{self, NotServing, Serving};
use tonic_health::pb::health_client::HealthClient;

use crate::support::{FakeWorker, Reader, TestRouter, check_error, config, request, soon, until};

async fn health(router: &TestRouter, service: &str) -> ServingStatus {
    let request = HealthCheckRequest { service: service.into() };
    HealthClient::new(router.channel.clone()).check(request).await.unwrap().into_inner().status()
}

async fn check_health(router: &TestRouter, ready: ServingStatus, readyz: u16) {
    until(async || health(router, "").await == ready && health(router, "baton.v1.Inference").await == ready)
        .await;
    assert_eq!(health(router, "liveness").await, Serving);
    assert_eq!((router.get("/healthz").await.0, router.get("/readyz").await.0), (200, readyz));
}

#[tokio::test]
async fn the_router_is_ready_only_while_a_worker_is() {
    let mut worker = FakeWorker::with(|state| state.frozen = true);
    let router = TestRouter::unlinked(config(&[&worker])).await;
    check_health(&router, NotServing, 503).await;
    check_error(&router.refusal(request(1)).await, Code::Unavailable, "UNAVAILABLE", "no worker is ready");
    worker.restart(|_| {});
    check_health(&router, Serving, 200).await;
    router.drain(worker.address, false).await.unwrap();
    check_health(&router, NotServing, 503).await;
    router.drain(worker.address, true).await.unwrap();
    check_health(&router, Serving, 200).await;
    worker.crash();
    check_health(&router, NotServing, 503).await;
}

#[tokio::test]
async fn a_stopping_router_turns_unready_and_finishes_its_streams() {
    let worker = FakeWorker::paused();
    let router = TestRouter::start(&[&worker]).await;
    check_health(&router, Serving, 200).await;
    let watch = HealthClient::new(router.channel.clone()).watch(HealthCheckRequest::default()).await;
    let mut watch = watch.unwrap().into_inner();
    let reader = router.open(request(5)).await.unwrap();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), Serving);

    router.shutdown.cancel();
    assert_eq!(soon(watch.message()).await.unwrap().unwrap().status(), NotServing);
    assert_eq!((router.get("/healthz").await.0, router.get("/readyz").await.0), (200, 503));
    worker.run_freely();
    assert_eq!(reader.finish().await.choices[0].text, "abcde");
    soon(router.serving).await.unwrap().unwrap();
}

#[tokio::test]
async fn an_old_connection_keeps_its_open_streams() {
    let worker = FakeWorker::paused();
    let router = TestRouter::unlinked(changed!(config(&[&worker]), max_connection_age_seconds: 0.5)).await;
    // Over HTTP, since a gRPC call that is sent just as its connection grows old may fail.
    until(async || router.get("/readyz").await.0 == 200).await;
    let channel = router.endpoint.connect().await.unwrap();
    let stream = InferenceClient::new(channel).generate(request(5)).await.unwrap().into_inner();
    tokio::time::sleep(std::time::Duration::from_millis(700)).await;
    worker.run_freely();
    assert_eq!(Reader { stream, transcript: Default::default() }.finish().await.choices[0].text, "abcde");
}

#[tokio::test]
async fn ready_says_whether_a_worker_came_before_the_router_stopped() {
    for frozen in [false, true] {
        let worker = FakeWorker::with(|state| state.frozen = frozen);
        let router = Router::bind(config(&[&worker])).await.unwrap();
        let shutdown = CancellationToken::new();
        let ready = router.ready();
        tokio::spawn(router.serve(shutdown.clone()));
        if frozen {
            shutdown.cancel();
        }
        assert_eq!(soon(ready).await, !frozen);
    }
}

#[tokio::test]
async fn a_router_that_cannot_start_says_why_in_one_sentence() {
    let worker = FakeWorker::start();
    let good = config(&[&worker]);
    let taken = worker.address;
    let in_use = format!(
        "cannot listen on {taken}: the port is already in use; choose another address with --http-listen"
    );
    for (config, words) in [
        (changed!(good.clone(), http_listen: taken), &*in_use),
        (changed!(good.clone(), workers: Vec::new()), "--worker HOST:PORT"),
        (changed!(good.clone(), workers: vec!["50052".into()]), "worker is \"50052\""),
        (changed!(good.clone(), shutdown_grace_seconds: f64::NAN), "shutdown-grace-seconds is NaN"),
        (changed!(good.clone(), max_queued_requests: 0), "max-queued-requests is 0"),
    ] {
        let error = Router::bind(config).await.err().unwrap().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn settings_have_kebab_case_keys_and_an_unknown_one_is_an_error() {
    let read = serde_json::from_str::<RouterConfig>;
    let config =
        read(r#"{"worker": ["a:1"], "http-listen": "[::1]:80", "tenants": {"t": {"max-concurrent": 2}}}"#)
            .unwrap();
    assert_eq!((config.workers.len(), config.http_listen.port(), config.listen.port()), (1, 80, 50051));
    assert_eq!(config.tenants["t"].max_concurrent, Some(2));
    assert!(read(r#"{"http_listen": "[::1]:80"}"#).unwrap_err().to_string().contains("http_listen"));
}

#[tokio::test]
async fn a_connection_beyond_the_limit_is_closed_until_another_ends() {
    let worker = FakeWorker::start();
    let router = TestRouter::with(changed!(config(&[&worker]), max_connections: 1)).await;
    let is_served = async || match InferenceClient::connect(router.endpoint.clone()).await {
        Ok(mut client) => client.list_models(v1::ListModelsRequest {}).await.is_ok(),
        Err(_) => false,
    };
    assert!(!is_served().await);
    drop(router.channel);
    until(is_served).await;
}

#[tokio::test]
async fn reflection_lists_the_public_services_in_both_versions() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    macro_rules! services {
        ($version:ident) => {{
            use tonic_reflection::pb::$version::server_reflection_request::MessageRequest;
            use tonic_reflection::pb::$version::server_reflection_response::MessageResponse;
            use tonic_reflection::pb::$version::*;
            let message_request = Some(MessageRequest::ListServices(String::new()));
            let requests = stream::iter([ServerReflectionRequest { message_request, ..Default::default() }]);
            let mut client = server_reflection_client::ServerReflectionClient::new(router.channel.clone());
            let response =
                client.server_reflection_info(requests).await.unwrap().into_inner().message().await;
            match response.unwrap().unwrap().message_response.unwrap() {
                MessageResponse::ListServicesResponse(list) => {
                    list.service.into_iter().map(|one| one.name).collect()
                }
                other => panic!("{other:?}"),
            }
        }};
    }
    let lists: [Vec<String>; 2] = [services!(v1), services!(v1alpha)];
    for mut names in lists {
        names.retain(|name| !name.starts_with("grpc.reflection"));
        names.sort();
        assert_eq!(names, ["baton.v1.Admin", "baton.v1.Inference", "grpc.health.v1.Health"]);
    }
}
