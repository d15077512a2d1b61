//! OpenAI's Responses API.

use baton_core::{Constraint, Error, Reason, ToolChoice};
use serde_json::{Value, json};

use crate::openai::{Reply, call, last_generation, merged, send};
use crate::support::model::TEXT;
use crate::support::{FakeWorker, TestRouter, soon};

const ROUTE: &str = "POST /v1/responses";
pub(crate) const SCRIPT: &str = "<think>Hm.</think>\n\nSo.<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call><|im_end|>";

/// The types of the events, with each run of one type named once.
pub(crate) fn outline(events: &[Value]) -> String {
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    types.join(" ")
}

#[tokio::test]
async fn items_come_whole_or_as_events_and_go_back_in() {
    let worker = FakeWorker::with(|state| state.script = Some(SCRIPT));
    let router = TestRouter::start(&[&worker]).await;
    let request = json!({ "input": "Hi", "seed": 0, "tools": [{ "type": "function", "name": "add" }] });
    let whole = call(&router, ROUTE, &request).await.json(200);
    let [reasoning, message, made] = &whole["output"].as_array().unwrap()[..] else { panic!("{whole}") };
    assert_eq!([&reasoning["content"][0]["text"], &message["content"][0]["text"]], ["Hm.", "\n\nSo."]);
    assert_eq!([&made["name"], &made["arguments"], &whole["status"]], ["add", "{\"a\": 1}", "completed"]);
    assert_eq!(whole["tools"], request["tools"]);

    let events = call(&router, ROUTE, merged(request, json!({ "stream": true }))).await.events();
    assert_eq!(
        outline(&events).replace("response.", ""),
        "created in_progress \
         output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done \
         output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done \
         output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed"
    );
    assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));
    assert_eq!(events[events.len() - 1]["response"]["output"], whole["output"]);
    let deltas: String = events.iter().filter_map(|event| event["delta"].as_str()).collect();
    assert_eq!(deltas, "Hm.\n\nSo.{\"a\": 1}");

    let question = json!({ "role": "user", "content": [{ "type": "input_text", "text": "Hi" }] });
    let result = json!({ "type": "function_call_output", "call_id": made["call_id"], "output": "2" });
    let request =
        json!({ "instructions": "Be brief.", "input": [question, reasoning, message, made, result] });
    call(&router, ROUTE, request).await.json(200);
    assert_eq!(
        TEXT.tokenizer().decode(&worker.last_job().prompt, false),
        "system\nBe brief.\nuser\nHi\nassistant\n<think>\nHm.\n</think>\n\n\n\nSo.\n<tool_call>\n{\"name\": \"add\", \
         \"arguments\": {\"a\": 1}}\n</tool_call>\nuser\n<tool_response>\n2\n</tool_response>\nassistant\n"
    );
}

#[tokio::test]
async fn settings_reach_the_job_and_a_cut_off_response_is_incomplete() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let format = json!({ "type": "json_schema", "name": "n", "schema": { "type": "null" } });
    let request = json!({
        "input": "Hi", "max_output_tokens": 2, "text": { "format": format }, "reasoning": { "effort": "none" },
        "include": ["message.output_text.logprobs"], "store": true, "stream": true,
    });
    let last = call(&router, ROUTE, request).await.events().pop().unwrap();
    let response = &last["response"];
    let item = &last["response"]["output"][0];
    assert_eq!([&last["type"], &item["status"]], ["response.incomplete", "incomplete"]);
    assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
    assert_eq!(
        (item["content"][0]["logprobs"].as_array().unwrap().len(), &response["usage"]["output_tokens"]),
        (2, &json!(2))
    );
    assert_eq!(
        last_generation(&worker).constraint,
        Some(Constraint::JsonSchema(r#"{"type":"null"}"#.into()))
    );
    assert!(TEXT.tokenizer().decode(&worker.last_job().prompt, false).ends_with("</think>\n\n"));

    let tools = json!([{ "type": "function", "name": "f" }]);
    let request = json!({ "input": "Hi", "max_output_tokens": 1, "tools": tools, "tool_choice": tools[0] });
    call(&router, ROUTE, request).await.json(200);
    assert_eq!(last_generation(&worker).tools.unwrap().choice, ToolChoice::Named("f".into()));
}

#[tokio::test]
async fn what_needs_stored_state_or_built_in_tools_is_refused_with_what_to_send() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let image = json!([{ "role": "user", "content": [{ "type": "input_image" }] }]);
    for (fields, param, words) in [
        (json!({ "previous_response_id": "resp_1" }), "previous_response_id", "whole conversation in input"),
        (json!({ "background": true }), "background", "use stream"),
        (json!({ "input": [{ "type": "item_reference", "id": "1" }] }), "input[0].type", "the item itself"),
        (json!({ "input": image }), "input[0].content[0].image_url", "is missing"),
        (json!({ "input": [] }), "input", "is missing"),
        (json!({ "tools": [{ "type": "web_search" }] }), "tools[0].type", "function"),
        (json!({ "max_output_tokens": 0 }), "max_output_tokens", "at least 1"),
        (json!({ "n": 2 }), "n", "not supported"),
    ] {
        let error =
            call(&router, ROUTE, merged(json!({ "input": "Hi" }), fields)).await.json(400)["error"].take();
        assert!(error["param"] == param && error["message"].as_str().unwrap().contains(words), "{error}");
    }
}

/// The events of a stream whose worker fails after it has begun.
pub(crate) async fn broken_stream(route: &str, request: Value) -> Vec<Value> {
    let mut worker = FakeWorker::paused();
    let router = TestRouter::start(&[&worker]).await;
    let connection = send(&router, route, merged(request, json!({ "stream": true }))).await;
    soon(connection.peek(&mut [0])).await.unwrap();
    worker.restart(|state| state.failure = Some(Error::new(Reason::Internal, "NaN")));
    Reply::read(connection).await.events()
}

#[tokio::test]
async fn a_stream_that_breaks_ends_with_a_failed_response() {
    let events = broken_stream(ROUTE, json!({ "input": "Hi" })).await;
    assert_eq!(outline(&events), "response.created response.in_progress response.failed");
    assert_eq!(events[2]["response"]["error"], json!({ "code": "server_error", "message": "NaN" }));
}
