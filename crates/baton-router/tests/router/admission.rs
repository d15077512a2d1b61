use std::time::Duration;

use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{GenerateRequest, Priority};
use baton_router::TenantConfig;
use futures::StreamExt;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tonic::{Code, Request};
use tonic_types::StatusExt;

use crate::support::model::letters;
use crate::support::{FakeWorker, Reader, TestRouter, Transcript, check_error, config, request, soon, until};

fn within(seconds: u64, request: GenerateRequest) -> Request<GenerateRequest> {
    let mut request = Request::new(request);
    request.set_timeout(Duration::from_secs(seconds));
    request
}

#[tokio::test]
async fn a_full_queue_sheds_the_lowest_class_and_says_when_to_retry() {
    let worker = FakeWorker::with(|state| state.full = true);
    let router = TestRouter::with(changed!(config(&[&worker]), max_queued_requests: 1)).await;
    let class = |priority: Priority| GenerateRequest { priority: priority.into(), ..request(3) };
    let batch = tokio::spawn(router.open(class(Priority::Batch)));
    until(async || router.fleet().await.queued == 1).await;
    let interactive = tokio::spawn(router.open(class(Priority::Interactive)));

    for status in [batch.await.unwrap().err().unwrap(), router.refusal(class(Priority::Standard)).await] {
        check_error(&status, Code::ResourceExhausted, "OVERLOADED", "the queue is full");
        let wait = status.get_details_retry_info().unwrap().retry_delay.unwrap();
        assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), &wait.as_millis().to_string());
    }
    assert!(!interactive.is_finished(), "no headers come before placement");
    worker.state().full = false;
    assert_eq!(interactive.await.unwrap().unwrap().finish().await.choices[0].text, "abc");
}

#[tokio::test]
async fn a_first_token_that_would_come_after_the_deadline_is_refused_at_once() {
    let worker = FakeWorker::with(|state| state.cost.per_token = 100.0);
    let router = TestRouter::start(&[&worker]).await;
    check_error(
        &router.refusal(within(50, request(3))).await,
        Code::ResourceExhausted,
        "OVERLOADED",
        "deadline",
    );
}

#[tokio::test]
async fn a_stream_ends_at_its_deadline_even_while_its_caller_is_not_reading() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let narrow = router.endpoint.clone().initial_stream_window_size(64).connect().await.unwrap();
    worker.allow(100);
    let stream = InferenceClient::new(narrow).generate(within(2, request(999))).await.unwrap().into_inner();
    until(async || worker.jobs() == 0).await;
    let mut reader = Reader { stream, transcript: Transcript::default() };
    check_error(
        &reader.read_all().await.unwrap_err(),
        Code::DeadlineExceeded,
        "DEADLINE_EXCEEDED",
        "deadline",
    );
}

#[tokio::test]
async fn a_deadline_that_passes_in_the_queue_is_reported_as_such() {
    let worker = FakeWorker::with(|state| state.full = true);
    let router = TestRouter::start(&[&worker]).await;
    // Without tonic's channel, whose own timer would race the router's answer.
    let socket =
        tokio::net::TcpStream::connect(router.endpoint.uri().authority().unwrap().as_str()).await.unwrap();
    let (client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let head =
        tonic::codegen::http::Request::post(format!("{}baton.v1.Inference/Generate", router.endpoint.uri()))
            .header("content-type", "application/grpc")
            .header("grpc-timeout", "300m");
    let (response, mut body) =
        client.ready().await.unwrap().send_request(head.body(()).unwrap(), false).unwrap();
    let message = prost::Message::encode_to_vec(&request(3));
    body.send_data([&[0, 0, 0, 0, message.len() as u8], &*message].concat().into(), true).unwrap();
    let status = tonic::Status::from_header_map(soon(response).await.unwrap().headers()).unwrap();
    check_error(&status, Code::DeadlineExceeded, "DEADLINE_EXCEEDED", "deadline");
    until(async || router.fleet().await.queued == 0).await;
}

/// In a debug build, the router also checks its own counts whenever it holds no request.
#[tokio::test]
async fn random_cancels_disconnects_and_drains_leave_every_count_at_zero() {
    const AT_ONCE: usize = 64;
    let workers = [FakeWorker::start(), FakeWorker::start()];
    let default_tenant = TenantConfig::default().with_max_concurrent(8 * AT_ONCE as u32);
    let router = TestRouter::with(changed!(config(&workers.each_ref()), default_tenant)).await;
    let call = async |seed: u64| {
        let mut random = StdRng::seed_from_u64(seed);
        let mut asked = GenerateRequest { n: Some(random.random_range(1..3)), ..request(6) };
        asked.priority = random.random_range(0..4);
        asked.sampling.as_mut().unwrap().seed = Some(seed);
        workers[0].state().refusals += usize::from(random.random_ratio(1, 200));
        if seed.is_multiple_of(100) {
            workers[1].state().draining = random.random();
        }
        match random.random_range(0..10) {
            0 => {
                let transcript = router.generate(asked).await;
                assert_eq!(transcript.choices[0].tokens, letters(seed, 0, 6));
            }
            1 => {
                let own = router.endpoint.connect().await.unwrap();
                InferenceClient::new(own).generate(asked).await.unwrap();
            }
            2..5 => {
                _ = tokio::time::timeout(
                    Duration::from_millis(random.random_range(0..20)),
                    router.open(asked),
                )
                .await
            }
            _ => router.open(asked).await.unwrap().read(random.random_range(0..6)).await,
        }
    };
    futures::stream::iter(0..10_000).for_each_concurrent(AT_ONCE, call).await;

    until(async || {
        let fleet = router.fleet().await;
        fleet.queued == 0 && fleet.workers.iter().all(|worker| (worker.running, worker.used_pages) == (0, 0))
    })
    .await;
    assert_eq!(workers.each_ref().map(|worker| worker.state().links), [1, 1]);
    // The tenant has its whole concurrency back, and no more.
    workers.iter().for_each(|worker| worker.allow(0));
    let open =
        futures::future::try_join_all((0..8 * AT_ONCE).map(|_| router.open(request(6)))).await.unwrap();
    check_error(&router.refusal(request(6)).await, Code::ResourceExhausted, "QUOTA", "512 requests at once");
    drop(open);
}
