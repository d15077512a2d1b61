//! Images on the HTTP routes.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use baton_core::Task;
use baton_proto::v1;
use serde_json::{Value, json};

use crate::openai::{CHAT, EMBED, Reply, call, merged, open};
use crate::support::encoders::{asking, data_url, files, ids, image, padded, picture, serving, text, turn};
use crate::support::message;

const RESPONSES: &str = "POST /v1/responses";
const MESSAGES: &str = "POST /v1/messages";

fn chat_image(file: &[u8]) -> Value {
    json!({ "type": "image_url", "image_url": { "url": data_url(file), "detail": "high" } })
}

fn input_image(file: &[u8]) -> Value {
    json!({ "type": "input_image", "image_url": data_url(file), "detail": "auto" })
}

fn image_block(file: &[u8]) -> Value {
    let source =
        json!({ "type": "base64", "media_type": "image/jpeg", "data": BASE64_STANDARD.encode(file) });
    json!({ "type": "image", "source": source })
}

fn user(content: impl Into<Value>) -> Value {
    json!({ "role": "user", "content": content.into() })
}

/// The body of one turn of a user's, on each route that generates.
fn body(route: &str, parts: Vec<Value>) -> Value {
    match route {
        RESPONSES => json!({ "instructions": "Look.", "input": [user(parts)], "max_output_tokens": 2 }),
        MESSAGES => json!({ "system": "Look.", "messages": [user(parts)], "max_tokens": 2 }),
        _ => json!({ "messages": [user(parts)], "max_tokens": 2 }),
    }
}

#[tokio::test]
async fn every_route_makes_the_job_that_grpc_does_and_counts_its_tokens() {
    let (worker, router) = serving("idefics3").await;
    let wide = picture("wide.png");
    let tall = picture("tall.png");
    let messages = vec![
        turn("user", [text("See"), image(&wide)]),
        message("assistant", "A"),
        turn("tool", [image(&tall), text("B")]),
        turn("user", [image(&wide)]),
    ];
    router.generate(v1::GenerateRequest { messages, ..asking([]) }).await;
    let expected = worker.last_job();

    let words = |text| json!({ "type": "text", "text": text });
    let assistant = json!({ "role": "assistant", "content": "A" });
    let chat = json!({ "messages": [
        user([words("See"), chat_image(&wide)]),
        assistant,
        { "role": "tool", "tool_call_id": "c", "content": [chat_image(&tall), words("B")] },
        user([json!({ "type": "image_url", "image_url": data_url(&wide) })]),
    ] });
    let responses = json!({ "max_output_tokens": 2, "input": [
        user([json!({ "type": "input_text", "text": "See" }), input_image(&wide)]),
        assistant,
        { "type": "function_call_output", "call_id": "c", "output": [input_image(&tall), words("B")] },
        user([input_image(&wide)]),
    ] });
    let result =
        json!({ "type": "tool_result", "tool_use_id": "c", "content": [image_block(&tall), words("B")] });
    let by_url = json!({ "type": "image", "source": { "type": "url", "url": data_url(&wide) } });
    let anthropic =
        json!({ "messages": [user("See"), user([image_block(&wide)]), assistant, user([by_url, result])] });

    let short = |body: &Value| merged(body.clone(), json!({ "max_tokens": 2 }));
    for (route, body, count) in [
        (CHAT, short(&chat), "/usage/prompt_tokens"),
        (RESPONSES, responses, "/usage/input_tokens"),
        // Its input_tokens leave the cached ones out.
        (MESSAGES, merged(short(&anthropic), json!({ "cache_salt": "new" })), "/usage/input_tokens"),
        ("POST /v1/messages/count_tokens", anthropic, "/input_tokens"),
        ("POST /tokenize", chat, "/count"),
    ] {
        let reply = call(&router, route, body).await.json(200);
        assert_eq!(reply.pointer(count), Some(&expected.prompt.len().into()), "{route}");
        let job = worker.last_job();
        assert_eq!((ids(&job), &job.media), (ids(&expected), &expected.media), "{route}");
    }
    assert_eq!(call(&router, "GET /v1/models/tiny", "").await.json(200)["takes_images"], true);
}

#[tokio::test]
async fn an_error_names_the_part_as_its_own_api_does() {
    let (_worker, router) = serving("qwen3_vl").await;
    let good = picture("tall.png");
    let bad = b"BM a bitmap";
    let of_type = |kind| json!({ "type": kind });
    let result = |block| json!({ "type": "tool_result", "tool_use_id": "c", "content": [block] });
    let stored = json!({ "type": "image", "source": { "type": "file", "file_id": "f" } });
    for (route, parts, start) in [
        (CHAT, vec![chat_image(&good), chat_image(bad)], "messages[0].content[1]: the image is a BMP"),
        (CHAT, vec![of_type("input_audio")], "messages[0].content[0].type is \"input_audio\""),
        (CHAT, vec![of_type("video_url")], "messages[0].content[0].type is \"video_url\""),
        (CHAT, vec![of_type("file")], "messages[0].content[0].type is \"file\""),
        (RESPONSES, vec![input_image(&good), input_image(bad)], "input[0].content[1]: the image is a BMP"),
        (RESPONSES, vec![of_type("input_file")], "input[0].content[0].type is \"input_file\""),
        (
            RESPONSES,
            vec![json!({ "type": "input_image", "file_id": "f" })],
            "input[0].content[0].file_id is set",
        ),
        (MESSAGES, vec![image_block(bad), result(image_block(&good))], "messages[0].content[0]: the image"),
        (
            MESSAGES,
            vec![image_block(&good), result(image_block(bad))],
            "messages[0].content[1].content[0]: the",
        ),
        (
            MESSAGES,
            vec![result(of_type("document"))],
            "messages[0].content[0].content[0].type is \"document\"",
        ),
        (MESSAGES, vec![stored], "messages[0].content[0].source.type is \"file\""),
    ] {
        let error = call(&router, route, body(route, parts)).await.json(400)["error"].take();
        assert!(error["message"].as_str().unwrap().starts_with(start), "{error}");
        assert!(route == MESSAGES || error["param"] == start.split([' ', ':']).next().unwrap(), "{error}");
    }
}

#[tokio::test]
async fn a_phones_photo_fits_as_base64_and_text_keeps_its_limit() {
    let (worker, router) = serving("qwen3_vl").await;
    let photo = padded(7 << 20);
    call(&router, CHAT, body(CHAT, vec![chat_image(&photo)])).await.json(200);
    assert!(files(&worker.last_job()) == [photo]);

    let wordy = format!(r#"{{"messages": [{}], "user": "{}"}}"#, user("Hi"), "q".repeat(8 << 20));
    let error = call(&router, CHAT, wordy).await.json(413)["error"]["message"].take();
    assert!(error.as_str().unwrap().contains("8388608 bytes apart from any images"), "{error}");
    for (route, limit) in [(EMBED, 8 << 20), (MESSAGES, 40 << 20)] {
        let announced = open(&router, route, &format!("content-length: {}", limit + 1), "").await;
        assert!(Reply::read(announced).await.json(413).to_string().contains(&limit.to_string()));
    }
}

#[tokio::test]
async fn prompt_logprobs_are_scored_with_the_images() {
    let (worker, router) = serving("gemma3-images").await;
    let scored =
        merged(body(CHAT, vec![chat_image(&picture("tall.png")); 2]), json!({ "prompt_logprobs": 0 }));
    let reply = call(&router, CHAT, scored).await.json(200);
    let jobs: Vec<_> = worker.state().starts.drain(..).map(|(_, job)| job).collect();
    assert_eq!(reply["prompt_logprobs"].as_array().unwrap().len(), jobs[0].prompt.len());
    assert!(matches!(jobs[1].task, Task::Score(_)) && jobs[1].media == jobs[0].media);
}
