//! Anthropic's Messages API.

use baton_core::ToolChoice;
use serde_json::{Value, json};

use crate::openai::{call, last_generation, merged};
use crate::responses::{SCRIPT, broken_stream, outline};
use crate::support::model::TEXT;
use crate::support::{FakeWorker, TestRouter};

const ROUTE: &str = "POST /v1/messages";

fn ask(fields: Value) -> Value {
    merged(json!({ "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 200, "seed": 0 }), fields)
}

#[tokio::test]
async fn blocks_come_whole_or_as_events_and_go_back_in() {
    let worker = FakeWorker::with(|state| state.script = Some(SCRIPT));
    let router = TestRouter::start(&[&worker]).await;
    let thinking = json!({ "type": "enabled", "budget_tokens": 9 });
    let request = ask(json!({
        "tools": [{ "name": "add", "input_schema": { "type": "object" } }],
        "tool_choice": { "type": "any", "disable_parallel_tool_use": true },
        "thinking": thinking,
    }));
    let whole = call(&router, ROUTE, &request).await.json(200);
    let id = &whole["content"][2]["id"];
    let content = json!([
        { "type": "thinking", "thinking": "Hm.", "signature": "" },
        { "type": "text", "text": "\n\nSo." },
        { "type": "tool_use", "id": id, "name": "add", "input": { "a": 1 } },
    ]);
    assert_eq!([&whole["content"], &whole["stop_reason"]], [&content, &json!("tool_use")]);
    let generation = last_generation(&worker);
    let tools = generation.tools.unwrap();
    assert_eq!(
        (tools.choice, tools.single_call, generation.thinking_budget),
        (ToolChoice::Required, true, Some(9))
    );

    let events = call(&router, ROUTE, merged(request, json!({ "stream": true }))).await.events();
    let block = "content_block_start content_block_delta content_block_stop";
    assert_eq!(outline(&events), format!("message_start {block} {block} {block} message_delta message_stop"));
    for (index, field, text) in
        [(0, "thinking", "Hm."), (1, "text", "\n\nSo."), (2, "partial_json", "{\"a\": 1}")]
    {
        let deltas = events.iter().filter(|event| event["index"] == index);
        assert_eq!(deltas.filter_map(|event| event["delta"][field].as_str()).collect::<String>(), text);
    }
    let first = &events[0]["message"]["usage"];
    let last = &events[events.len() - 2]["usage"];
    let [fresh, cached] =
        ["input_tokens", "cache_read_input_tokens"].map(|name| last[name].as_u64().unwrap());
    assert!(cached > 0 && first["input_tokens"] == fresh + cached, "{first} {last}");

    let result =
        json!({ "type": "tool_result", "tool_use_id": id, "content": [{ "type": "text", "text": "2" }] });
    let history = json!({
        "system": [{ "type": "text", "text": "Be brief.", "cache_control": { "type": "ephemeral" } }],
        "messages": [
            { "role": "user", "content": "Hi" },
            { "role": "assistant", "content": content },
            { "role": "user", "content": [result] },
        ],
        "thinking": thinking,
    });
    call(&router, ROUTE, ask(history.clone())).await.json(200);
    let prompt = worker.last_job().prompt;
    assert_eq!(
        TEXT.tokenizer().decode(&prompt, false),
        "system\nBe brief.\nuser\nHi\nassistant\n<think>\nHm.\n</think>\n\n\n\nSo.\n<tool_call>\n{\"name\": \"add\", \
         \"arguments\": {\"a\": 1}}\n</tool_call>\nuser\n<tool_response>\n2\n</tool_response>\nassistant\n"
    );
    let count = call(&router, "POST /v1/messages/count_tokens", history).await.json(200);
    assert_eq!(count, json!({ "input_tokens": prompt.len(), "revision": "one" }));
}

#[tokio::test]
async fn a_last_message_of_the_assistants_is_continued_up_to_a_stop_sequence() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let messages = json!([{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": "Well," }]);
    let reply =
        call(&router, ROUTE, ask(json!({ "messages": messages, "stop_sequences": ["c"] }))).await.json(200);
    assert_eq!(
        [&reply["content"][0]["text"], &reply["stop_reason"], &reply["stop_sequence"]],
        ["ab", "stop_sequence", "c"]
    );
    assert!(TEXT.tokenizer().decode(&worker.last_job().prompt, false).ends_with("Well,"));
}

#[tokio::test]
async fn errors_have_anthropics_shape_and_names() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let image = json!([{ "role": "user", "content": [{ "type": "image" }] }]);
    let long = json!([{ "role": "user", "content": "7".repeat(5000) }]);
    for (fields, status, kind, start) in [
        (json!({ "max_tokens": null }), 400, "invalid_request_error", "max_tokens is missing"),
        (json!({ "messages": image }), 400, "invalid_request_error", "messages[0].content[0].source"),
        (json!({ "stop_sequences": vec!["a"; 99] }), 400, "invalid_request_error", "stop_sequences has 99"),
        (json!({ "messages": long }), 400, "invalid_request_error", "prompt is too long"),
        (json!({ "model": "other" }), 404, "not_found_error", "model is"),
    ] {
        let reply = call(&router, ROUTE, ask(fields)).await;
        let body = reply.json(status);
        assert_eq!([&body["type"], &body["error"]["type"]], ["error", kind]);
        assert!(body["error"]["message"].as_str().unwrap().starts_with(start), "{body}");
        assert!(reply.head.contains("\nrequest-id: abc"));
    }
    let events = broken_stream(ROUTE, ask(json!({}))).await;
    assert_eq!(
        (outline(&events), &events[1]["error"]["type"]),
        ("message_start error".into(), &json!("api_error"))
    );
}
