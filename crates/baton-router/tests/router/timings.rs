//! The timings in HTTP replies, and the age of HTTP connections.

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::openai::{CHAT, EMBED, Reply, TEXT_ROUTE, call, chat, merged, send};
use crate::support::{FakeWorker, TestRouter, config, soon, until};

const MESSAGES: &str = "POST /v1/messages";
const RESPONSES: &str = "POST /v1/responses";

#[track_caller]
fn check_timings(timings: &Value) {
    let [queue, first_token, total] =
        ["queue", "first_token", "total"].map(|name| timings[name].as_f64().expect(name));
    assert!(queue <= first_token && first_token <= total, "{timings}");
    assert!(timings["cached_tokens"].is_u64() && timings["handoffs"] == 0, "{timings}");
}

#[tokio::test]
async fn every_route_that_generates_gives_its_timings_whole_and_streamed() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let short_chat = chat(json!({ "max_tokens": 3 }));
    for (route, body) in [
        (CHAT, short_chat.clone()),
        (CHAT, merged(short_chat.clone(), json!({ "stream_options": { "include_usage": true } }))),
        (TEXT_ROUTE, json!({ "prompt": ["One", "Two"], "max_tokens": 3 })),
        (MESSAGES, short_chat),
        (RESPONSES, json!({ "input": "Hi", "max_output_tokens": 3 })),
    ] {
        let whole = call(&router, route, &body).await;
        check_timings(&whole.json(200)["timings"]);
        assert!(whole.head.contains("server-timing: queue;dur="), "{}", whole.head);

        let streamed = call(&router, route, merged(body, json!({ "stream": true }))).await;
        assert!(!streamed.head.contains("server-timing"));
        let holder = match route {
            MESSAGES => streamed.events().into_iter().find(|event| event["type"] == "message_delta").unwrap(),
            RESPONSES => streamed.events().pop().unwrap()["response"].take(),
            _ => streamed.chunks().pop().unwrap(),
        };
        check_timings(&holder["timings"]);
    }
    let embedded = call(&router, EMBED, json!({ "input": "Hi" })).await.json(200);
    assert!(embedded["timings"]["queue"].is_f64() && embedded["timings"]["first_token"].is_null());
}

#[tokio::test]
async fn timings_count_hand_offs_and_cached_tokens() {
    let mut worker = FakeWorker::paused();
    let router = TestRouter::start(&[&worker]).await;
    let body = json!({ "prompt": "q".repeat(40), "max_tokens": 3 });
    let connection = send(&router, TEXT_ROUTE, &body).await;
    until(async || router.fleet().await.models[0].queue.is_some()).await;
    worker.restart(|_| {});
    let moved = Reply::read(connection).await;
    assert_eq!(moved.json(200)["timings"]["handoffs"], 1);
    assert!(moved.head.contains("handoffs;desc=1"), "{}", moved.head);

    assert_eq!(call(&router, TEXT_ROUTE, &body).await.json(200)["timings"]["cached_tokens"], 32);
}

#[tokio::test]
async fn a_connection_past_its_age_finishes_its_stream_and_closes_only_as_announced() {
    let worker = FakeWorker::start();
    let body = json!({ "prompt": "Hi", "max_tokens": 3, "stream": true }).to_string();
    let first = format!("{TEXT_ROUTE} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let second = "GET /healthz HTTP/1.1\r\nconnection: close\r\n\r\n";
    for (max_connection_age_seconds, responses) in [(1e-9, 1), (0.0, 2), (600.0, 2)] {
        let router = TestRouter::with(changed!(config(&[&worker]), max_connection_age_seconds)).await;
        let mut connection = TcpStream::connect(router.http_address).await.unwrap();
        connection.write_all([&first, second].concat().as_bytes()).await.unwrap();
        let mut text = String::new();
        soon(connection.read_to_string(&mut text)).await.unwrap();
        assert_eq!(text.matches("HTTP/1.1 200").count(), responses, "{text}");
        assert!(text.contains("data: [DONE]") && text.contains("connection: close"), "{text}");
    }
}
