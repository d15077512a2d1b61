//! The router's budget for what it holds for callers.

use baton_proto::v1::generate_response::Event;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::session_request::Action;
use baton_proto::v1::session_response::Outcome;
use baton_proto::v1::{self, GenerateRequest};
use futures::{StreamExt, TryStreamExt, stream};
use h2::SendStream;
use h2::client::{ResponseFuture, SendRequest};
use prost::Message;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tonic::codegen::{Bytes, http};
use tonic::{Code, Status};

use crate::openai::{CHAT, Reply, TEXT_ROUTE, call, chat, open, send};
use crate::support::model::letters;
use crate::support::{FakeWorker, TestRouter, check_error, config, extremes, message, request, soon, until};

const MIB: usize = 1 << 20;
/// What the smallest setting lets a router hold.
const BUDGET: usize = 16 * MIB;

async fn small_router(worker: &FakeWorker) -> TestRouter {
    TestRouter::with(changed!(config(&[worker]), caller_memory_mib: 2 * BUDGET / MIB)).await
}

async fn metric(router: &TestRouter, series: &str) -> usize {
    let text = router.get("/metrics").await.1;
    let value = text.lines().find_map(|line| line.strip_prefix("baton_router_")?.strip_prefix(series));
    value.unwrap().trim().parse().unwrap()
}

pub(crate) async fn held(router: &TestRouter) -> usize {
    metric(router, "caller_memory_bytes").await
}

async fn refusals(router: &TestRouter) -> usize {
    metric(router, r#"refusals_total{reason="OVERLOADED"}"#).await
}

/// HTTP/2 without gRPC's library, which sends and reads only whole messages.
async fn connect(router: &TestRouter) -> SendRequest<Bytes> {
    let socket = TcpStream::connect(router.endpoint.uri().authority().unwrap().as_str()).await.unwrap();
    let (client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    client
}

/// Opens a call, and sends the prefix of a message of this length.
async fn announce(
    router: &TestRouter,
    client: &SendRequest<Bytes>,
    method: &str,
    length: usize,
) -> (ResponseFuture, SendStream<Bytes>) {
    let head = http::Request::post(format!("{}baton.v1.Inference/{method}", router.endpoint.uri()));
    let head = head.header("content-type", "application/grpc").body(()).unwrap();
    let (response, mut body) = client.clone().ready().await.unwrap().send_request(head, false).unwrap();
    body.send_data([&[0], &(length as u32).to_be_bytes()[..]].concat().into(), false).unwrap();
    (response, body)
}

async fn check_innocents_are_served(router: &TestRouter) {
    assert_eq!(router.generate(request(3)).await.choices[0].text, "abc");
    let padded = chat(json!({ "max_tokens": 3, "user": "u".repeat(MIB) }));
    assert_eq!(call(router, CHAT, padded).await.json(200)["choices"][0]["message"]["content"], "abc");
}

#[tokio::test]
async fn unfinished_uploads_give_way_to_smaller_requests_on_both_ports() {
    // Four of these fill the budget to the last block.
    const ANNOUNCED: usize = BUDGET / 4 - (12 << 10);
    let worker = FakeWorker::start();
    let router = small_router(&worker).await;

    let mut uploads = Vec::new();
    for _ in 0..20 {
        uploads.push(open(&router, CHAT, &format!("content-length: {ANNOUNCED}"), "").await);
    }
    until(async || refusals(&router).await == 16).await;
    assert_eq!(held(&router).await, BUDGET);
    check_innocents_are_served(&router).await;
    let mut replies: stream::FuturesUnordered<_> = uploads.into_iter().map(Reply::read).collect();
    for _ in 0..17 {
        assert_eq!(replies.next().await.unwrap().json(429)["error"]["code"], "overloaded");
    }
    drop(replies);
    until(async || held(&router).await == 0).await;

    let client = connect(&router).await;
    let mut bodies = Vec::new();
    let mut responses = stream::FuturesUnordered::new();
    for _ in 0..20 {
        let (response, body) = announce(&router, &client, "Tokenize", ANNOUNCED).await;
        bodies.push(body);
        responses.push(response);
    }
    until(async || refusals(&router).await == 17 + 16).await;
    assert_eq!(held(&router).await, BUDGET);
    check_innocents_are_served(&router).await;
    for _ in 0..17 {
        let status = Status::from_header_map(soon(responses.next()).await.unwrap().unwrap().headers());
        check_error(&status.unwrap(), Code::ResourceExhausted, "OVERLOADED", "memory for requests is full");
    }
    drop((bodies, responses));
    until(async || held(&router).await == 0).await;
}

/// Takes all of the budget but what is kept for smaller requests, and so displaces any larger one that is waiting.
async fn crowd(router: &TestRouter) -> Vec<TcpStream> {
    let mut uploads = Vec::new();
    for _ in 0..BUDGET / (256 << 10) {
        uploads.push(open(router, CHAT, &format!("content-length: {}", 256 << 10), "").await);
    }
    uploads
}

#[tokio::test]
async fn a_reply_that_is_not_read_is_dropped_when_its_memory_is_needed_and_a_running_one_is_not() {
    let worker = FakeWorker::paused();
    let router = small_router(&worker).await;
    let narrow = router.endpoint.clone().initial_stream_window_size(64).connect().await.unwrap();
    let mut narrow = InferenceClient::new(narrow).max_decoding_message_size(usize::MAX);
    let wide = GenerateRequest { n: Some(128), top_logprobs: 20, ..request(61) };
    let unread = narrow.generate(wide.clone()).await.unwrap().into_inner();
    let mut client = router.client().max_decoding_message_size(usize::MAX);
    let running = tokio::spawn(async move { client.complete(wide).await });
    until(async || worker.jobs() == 2).await;
    worker.allow(60);
    until(async || metric(&router, r#"output_tokens_total{model="tiny"}"#).await == 2 * 128 * 60).await;
    assert!(held(&router).await > 4 * MIB);

    let mut uploads = Vec::new();
    until(async || {
        uploads.clear();
        stall().await;
        uploads = crowd(&router).await;
        worker.jobs() == 1
    })
    .await;
    let status = soon(unread.try_collect::<Vec<_>>()).await.unwrap_err();
    check_error(&status, Code::Unavailable, "SLOW_CALLER", "stopped reading");
    assert_eq!(metric(&router, r#"requests_total{model="tiny",outcome="caller_error"}"#).await, 1);
    worker.run_freely();
    let reply = soon(running).await.unwrap().unwrap().into_inner();
    assert_eq!(reply.choices[127].token_ids, letters(0, 127, 61));
    assert_eq!(reply.choices[127].logprobs.iter().map(|one| one.top.len()).sum::<usize>(), 61 * 20);
    drop(uploads);
    until(async || held(&router).await == 0).await;
}

#[tokio::test]
async fn a_message_that_is_dropped_half_sent_is_reset_with_a_code_that_allows_a_retry() {
    let worker = FakeWorker::start();
    let router = small_router(&worker).await;
    let request =
        v1::DetokenizeRequest { token_ids: vec![70; 1 << 20], ..Default::default() }.encode_to_vec();
    let (response, mut body) = announce(&router, &connect(&router).await, "Detokenize", request.len()).await;
    body.send_data(request.into(), true).unwrap();
    let mut reply = soon(response).await.unwrap().into_body();
    let _uploads = crowd(&router).await;
    until(async || refusals(&router).await > 0).await;
    let error = loop {
        match soon(reply.data()).await.unwrap() {
            Ok(data) => reply.flow_control().release_capacity(data.len()).unwrap(),
            Err(error) => break error,
        }
    };
    assert_eq!(Status::from(error).code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn a_sessions_largest_generation_gives_way_alone() {
    let worker = FakeWorker::with(|state| state.full = true);
    let router = small_router(&worker).await;
    let stop = (0..64).map(|index| format!("{index:z<1024}")).collect();
    let generations =
        [("small", request(3)), ("large", GenerateRequest { stop, n: Some(128), ..request(3) })];
    let requests = generations
        .map(|(id, request)| v1::SessionRequest { id: id.into(), action: Some(Action::Generate(request)) });
    let mut responses = router.client().session(stream::iter(requests)).await.unwrap().into_inner();
    until(async || router.fleet().await.queued == 2).await;
    assert!(held(&router).await < MIB);

    let _uploads = crowd(&router).await;
    let first = soon(responses.message()).await.unwrap().unwrap();
    assert!(
        first.id == "large"
            && matches!(&first.outcome, Some(Outcome::Error(error)) if error.reason == "OVERLOADED"),
        "{first:?}"
    );
    worker.state().full = false;
    let rest: Vec<_> = soon(responses.try_collect()).await.unwrap();
    let is_served = |response: &v1::SessionResponse| matches!(response.outcome, Some(Outcome::Response(_)));
    assert!(rest.len() > 3 && rest.iter().all(is_served), "{rest:?}");
}

/// Long enough for a caller that does nothing to count as stalled.
async fn stall() {
    tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
}

#[tokio::test]
async fn idle_sessions_and_slow_uploads_give_way_to_requests_of_any_size() {
    let worker = FakeWorker::start();
    let router = small_router(&worker).await;
    let mut sessions = Vec::new();
    while held(&router).await < BUDGET - (12 << 10) {
        for _ in 0..105 {
            sessions.push(router.client().session(stream::pending()).await);
        }
    }
    stall().await;
    check_innocents_are_served(&router).await;
    let status = soon(sessions[0].as_mut().unwrap().get_mut().message()).await.unwrap_err();
    check_error(&status, Code::ResourceExhausted, "OVERLOADED", "memory for requests is full");

    let router = small_router(&worker).await;
    let _uploads = crowd(&router).await;
    until(async || refusals(&router).await > 0).await;
    stall().await;
    check_innocents_are_served(&router).await;
}

#[tokio::test]
async fn a_session_that_sent_a_large_message_gives_way_only_once_it_is_idle() {
    let worker = FakeWorker::paused();
    let router = small_router(&worker).await;
    let chat = Some(v1::ChatOptions {
        template_variables: json!({ "unused": "u".repeat(600 << 10) }).to_string(),
        ..Default::default()
    });
    let large = GenerateRequest { prompt: None, messages: vec![message("user", "Hi")], chat, ..request(3) };
    let first = v1::SessionRequest { id: "large".into(), action: Some(Action::Generate(large)) };
    let requests = stream::iter([first]).chain(stream::pending());
    let mut responses = router.client().session(requests).await.unwrap().into_inner();
    let mut next_event = async || match soon(responses.message()).await?.unwrap().outcome.unwrap() {
        Outcome::Response(response) => Ok::<_, Status>(response.event.unwrap()),
        Outcome::Error(error) => panic!("{error:?}"),
    };
    next_event().await.unwrap();

    let uploads = crowd(&router).await;
    until(async || refusals(&router).await > 0).await;
    worker.run_freely();
    while !matches!(next_event().await.unwrap(), Event::Summary(_)) {}
    drop(uploads);
    stall().await;
    let _uploads = crowd(&router).await;
    check_error(&next_event().await.unwrap_err(), Code::ResourceExhausted, "OVERLOADED", "is full");
}

#[tokio::test]
async fn streams_with_large_jobs_are_not_ended_for_newcomers() {
    let worker = FakeWorker::paused();
    let router = small_router(&worker).await;
    let stop = (0..64).map(|index| format!("{index:z<1024}")).collect();
    let large = GenerateRequest { stop, n: Some(64), ..request(1) };
    let mut streams = Vec::new();
    while held(&router).await < BUDGET / 8 * 7 {
        streams.push(router.client().generate(large.clone()).await.unwrap().into_inner());
    }
    assert!(held(&router).await / streams.len() > MIB / 2);
    let _uploads = crowd(&router).await;
    until(async || refusals(&router).await > 40).await;
    worker.run_freely();
    for stream in streams {
        soon(stream.try_collect::<Vec<_>>()).await.unwrap();
    }
}

#[tokio::test]
async fn choices_share_an_echoed_prompt_and_the_reply_is_written_as_it_is_read() {
    let worker = FakeWorker::start();
    let router = small_router(&worker).await;
    let echo =
        |n: u32| json!({ "prompt": vec![70; 2000], "echo": true, "logprobs": 20, "max_tokens": 0, "n": n });
    let one = call(&router, TEXT_ROUTE, echo(1)).await;
    let two = call(&router, TEXT_ROUTE, echo(2)).await.json(200);
    assert_eq!(two["choices"][1]["logprobs"], one.json(200)["choices"][0]["logprobs"]);
    assert_eq!(two["choices"][1]["logprobs"]["text_offset"][1999], 1999);

    let mut all = send(&router, TEXT_ROUTE, echo(128)).await;
    soon(all.read_exact(&mut [0; 1000])).await.unwrap();
    let held = held(&router).await;
    assert!((one.body.len()..2 * one.body.len()).contains(&held), "{held}");
    let rest = soon(tokio::io::copy(&mut all, &mut tokio::io::sink())).await.unwrap();
    assert!(rest as usize > 127 * one.body.len() && rest as usize > 2 * BUDGET);
}

#[tokio::test]
async fn what_would_multiply_past_a_requests_budget_is_refused_by_name() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    for prompt in [json!("a1 ".repeat(600_000)), json!("q".repeat(4097)), json!(vec![70; 4097])] {
        let echo = json!({ "prompt": prompt, "echo": true, "max_tokens": 0, "n": 128 });
        assert_eq!(
            call(&router, TEXT_ROUTE, echo).await.json(400)["error"]["code"],
            "context_length_exceeded"
        );
    }

    let lists = format!("[{}0]", "[[[0]]],".repeat(100_000));
    let reply = call(&router, CHAT, format!(r#"{{"metadata": {lists}}}"#)).await.json(400);
    assert!(reply["error"]["message"].as_str().unwrap().contains("bytes once parsed"), "{reply}");
    let chat =
        Some(v1::ChatOptions { template_variables: format!(r#"{{"a": {lists}}}"#), ..Default::default() });
    let nested = GenerateRequest { prompt: None, messages: vec![message("user", "Hi")], chat, ..request(1) };
    check_error(&router.refusal(nested).await, Code::InvalidArgument, "INVALID_REQUEST", "bytes once parsed");
    assert!(worker.state().starts.is_empty());
}

#[tokio::test]
async fn a_request_that_alone_needs_most_of_the_budget_is_not_told_to_retry() {
    let worker = FakeWorker::start();
    let router = small_router(&worker).await;
    let stop: Vec<_> = (0..60).map(|index| format!("{index:z<1024}")).collect();
    let reply =
        call(&router, TEXT_ROUTE, json!({ "prompt": vec!["7"; 128], "stop": stop, "max_tokens": 4000 }))
            .await;
    assert!(reply.json(400)["error"]["message"].as_str().unwrap().contains("the limit for one"));
    until(async || worker.jobs() == 0 && held(&router).await == 0).await;
}

#[tokio::test]
async fn the_prompts_of_a_request_share_one_backlog() {
    let worker = FakeWorker::start();
    let router = TestRouter::with(changed!(config(&[&worker]), max_backlog_tokens: 512)).await;
    let body = json!({ "prompt": ["7", "8"], "n": 64, "logprobs": 20, "max_tokens": 4000, "stream": true });
    let unread = send(&router, TEXT_ROUTE, body).await;
    until(async || worker.state().starts.len() == 2 && worker.jobs() == 0).await;
    let body = Reply::read(unread).await.body;
    assert!(body[body.len() - 300..].contains("fell over 256 tokens behind"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn calls_at_several_limits_at_once_harm_no_innocent_one() {
    let worker = FakeWorker::start();
    let router = small_router(&worker).await;
    let storm = async {
        let with_room = soon(extremes::call_all(&router.channel, 0..8)).await;
        let _uploads = crowd(&router).await;
        until(async || refusals(&router).await > 8 - with_room).await;
        let refused = refusals(&router).await;
        soon(extremes::call_all(&router.channel, 8..16)).await;
        assert!(refusals(&router).await > refused, "the budget was not full");
        with_room
    };
    let innocents = async {
        loop {
            assert_eq!(router.generate(request(26)).await.choices[0].tokens, letters(0, 0, 26));
            assert_eq!(router.get("/healthz").await.0, 200);
        }
    };
    let with_room = tokio::select! {
        served = storm => served,
        never = innocents => never,
    };
    assert!(with_room >= 6, "{with_room} of 8 were served");
    until(async || worker.jobs() == 0 && held(&router).await == 0).await;
}
