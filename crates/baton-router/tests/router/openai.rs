use base64::Engine;
use baton_core::{Constraint, Error, Generation, Priority, Reason, Task, TokenId, ToolChoice};
use baton_router::TenantConfig;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::model::{TEXT, encode, letters, logprob};
use crate::support::{FakeWorker, TestRouter, config, soon, until};

pub(crate) const CHAT: &str = "POST /v1/chat/completions";
pub(crate) const TEXT_ROUTE: &str = "POST /v1/completions";
pub(crate) const EMBED: &str = "POST /v1/embeddings";

pub(crate) struct Reply {
    pub(crate) status: u16,
    /// In lower case.
    pub(crate) head: String,
    pub(crate) body: String,
}

impl Reply {
    /// HTTP/1.0 has no chunks: the body runs to the end of the connection.
    pub(crate) async fn read(mut connection: TcpStream) -> Self {
        let mut text = String::new();
        soon(connection.read_to_string(&mut text)).await.unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() }
    }

    #[track_caller]
    pub(crate) fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub(crate) fn chunks(&self) -> Vec<Value> {
        assert!(self.head.contains("content-type: text/event-stream"), "{}", self.body);
        let frames = self.body.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        frames.map(|frame| serde_json::from_str(frame.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// Events that each have a name, which is also their `type`.
    #[track_caller]
    pub(crate) fn events(&self) -> Vec<Value> {
        assert!(self.head.contains("content-type: text/event-stream"), "{}", self.body);
        let event = |frame: &str| {
            let (name, data) = frame.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
            let event: Value = serde_json::from_str(data).unwrap();
            assert_eq!(event["type"], name);
            event
        };
        self.body.split_terminator("\n\n").map(event).collect()
    }
}

pub(crate) async fn open(router: &TestRouter, route: &str, header: &str, body: &str) -> TcpStream {
    let mut connection = TcpStream::connect(router.http_address).await.unwrap();
    connection.write_all(format!("{route} HTTP/1.0\r\n{header}\r\n\r\n{body}").as_bytes()).await.unwrap();
    connection
}

pub(crate) async fn send(router: &TestRouter, route: &str, body: impl ToString) -> TcpStream {
    let body = body.to_string();
    open(router, route, &format!("x-request-id: abc\r\ncontent-length: {}", body.len()), &body).await
}

pub(crate) async fn call(router: &TestRouter, route: &str, body: impl ToString) -> Reply {
    Reply::read(send(router, route, body).await).await
}

/// A question with seed 0, and these fields too.
pub(crate) fn chat(fields: Value) -> Value {
    merged(json!({ "messages": [{ "role": "user", "content": "Hi" }], "seed": 0 }), fields)
}

pub(crate) fn merged(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().cloned().unwrap());
    body
}

/// What one choice's chunks have at a JSON pointer.
pub(crate) fn pieces<'a>(
    chunks: &'a [Value],
    index: usize,
    pointer: &'a str,
) -> impl Iterator<Item = &'a Value> {
    let choices =
        chunks.iter().map(|chunk| &chunk["choices"][0]).filter(move |choice| choice["index"] == index);
    choices.filter_map(|choice| choice.pointer(pointer)).filter(|piece| !piece.is_null())
}

pub(crate) fn joined(chunks: &[Value], index: usize, pointer: &str) -> String {
    pieces(chunks, index, pointer).map(|piece| piece.as_str().unwrap()).collect()
}

pub(crate) fn last_generation(worker: &FakeWorker) -> Generation {
    let Task::Generate(generation) = worker.last_job().task else { panic!("the job is no generation") };
    *generation
}

#[tokio::test]
async fn a_chat_completion_has_openais_shape_whole_and_streamed() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let reply = call(&router, CHAT, chat(json!({ "max_tokens": 3, "n": 2, "model": "tiny" }))).await;
    let whole = reply.json(200);
    let prompt_tokens = worker.last_job().prompt.len();
    assert!(reply.head.contains("x-request-id: abc"));
    assert_eq!(
        [&whole["id"], &whole["object"], &whole["model"]],
        ["chatcmpl-abc", "chat.completion", "tiny"]
    );
    let message = json!({ "role": "assistant", "content": "hij", "refusal": null });
    assert_eq!(
        whole["choices"][1],
        json!({ "index": 1, "message": message, "logprobs": null, "finish_reason": "length" })
    );
    assert_eq!(whole["usage"]["total_tokens"], prompt_tokens + 6);

    let streamed =
        json!({ "max_tokens": 3, "n": 2, "stream": true, "stream_options": { "include_usage": true } });
    let chunks = call(&router, CHAT, chat(streamed)).await.chunks();
    for (index, text) in ["abc", "hij"].into_iter().enumerate() {
        let found = ["/delta/role", "/delta/content", "/finish_reason"].map(|at| joined(&chunks, index, at));
        assert_eq!(found, ["assistant", text, "length"]);
    }
    let (last, rest) = chunks.split_last().unwrap();
    assert_eq!(
        (&last["choices"], &last["usage"]["total_tokens"]),
        (&json!([]), &whole["usage"]["total_tokens"])
    );
    assert!(
        rest.iter()
            .all(|chunk| chunk["object"] == "chat.completion.chunk"
                && chunk.get("usage") == Some(&Value::Null))
    );

    let chunks = call(&router, CHAT, chat(json!({ "stop": "c", "stream": true }))).await.chunks();
    assert_eq!(chunks[chunks.len() - 1]["choices"][0]["finish_reason"], "stop");
}

#[tokio::test]
async fn every_setting_reaches_the_job_and_null_is_unset() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let schema = json!({ "properties": { "z": {}, "a": {} } });
    let settings = json!({
        "max_tokens": 9, "max_completion_tokens": 2, "min_tokens": 1, "stop": ["x", "y"], "stop_token_ids": [5],
        "ignore_eos": true, "temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.25, "seed": -100,
        "repetition_penalty": 1.5, "frequency_penalty": -1, "presence_penalty": 2, "logit_bias": { "30": -100 },
        "response_format": { "type": "json_schema", "json_schema": { "name": "n", "strict": true, "schema": schema } },
        "logprobs": true, "top_logprobs": 2, "thinking_budget": 4, "skip_special_tokens": false,
        "service_tier": "flex", "user": "someone",
    });
    let reply = call(&router, CHAT, chat(settings.clone())).await.json(200);
    let Generation { sampling, stopping, constraint, logprobs, thinking_budget, keep_special_tokens, .. } =
        last_generation(&worker);
    assert_eq!([sampling.temperature, sampling.top_p, sampling.min_p], [0.5, 0.75, 0.25]);
    assert_eq!(
        [sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty],
        [1.5, -1.0, 2.0]
    );
    assert_eq!(
        (sampling.top_k, sampling.seed, sampling.logit_bias),
        (7, u64::MAX - 99, vec![(TokenId(30), -100.0)])
    );
    assert_eq!((stopping.max_tokens, stopping.min_tokens, stopping.ignore_eos), (Some(2), 1, true));
    assert_eq!((stopping.strings.join(""), stopping.tokens), ("xy".into(), vec![TokenId(5)]));
    assert_eq!(constraint, Some(Constraint::JsonSchema(r#"{"properties":{"z":{},"a":{}}}"#.into())));
    assert_eq!((logprobs, thinking_budget, keep_special_tokens), (Some(2), Some(4), true));
    assert_eq!(worker.last_job().priority, Priority::Batch);
    let top = &reply["choices"][0]["logprobs"]["content"][1]["top_logprobs"];
    assert_eq!(top[1], json!({ "token": "b", "logprob": -2.0, "bytes": [98] }));

    let mut nulls: Value =
        settings.as_object().unwrap().keys().map(|key| (key.clone(), Value::Null)).collect();
    nulls["max_tokens"] = 1.into();
    nulls["seed"] = 0.into();
    nulls["top_k"] = (-1).into();
    nulls["unheard_of"] = Value::Null;
    call(&router, CHAT, chat(nulls)).await.json(200);
    assert_eq!(last_generation(&worker).sampling, Default::default());
}

#[tokio::test]
async fn the_template_sees_an_empty_description_but_not_a_missing_one() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let mut lengths = Vec::new();
    for description in [Value::Null, "".into(), "Adds.".into()] {
        let tool = json!({ "type": "function", "function": { "name": "add", "description": description } });
        call(&router, CHAT, chat(json!({ "tools": [tool], "max_tokens": 1 }))).await.json(200);
        lengths.push(worker.last_job().prompt.len());
    }
    assert!(lengths.is_sorted_by(|shorter, longer| shorter < longer), "{lengths:?}");
}

#[tokio::test]
async fn reasoning_and_calls_go_both_ways() {
    let script = "<think>Hm.</think><tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call><|im_end|>";
    let worker = FakeWorker::with(|state| state.script = Some(script));
    let router = TestRouter::start(&[&worker]).await;
    let mut request = chat(json!({
        "tools": [{ "type": "function", "function": { "name": "add", "parameters": { "type": "object" } } }],
        "tool_choice": { "type": "function", "function": { "name": "add" } },
        "parallel_tool_calls": false,
    }));
    let choice = call(&router, CHAT, &request).await.json(200)["choices"][0].take();
    let message = &choice["message"];
    let made = &choice["message"]["tool_calls"][0];
    assert_eq!((&message["content"], &message["reasoning_content"]), (&Value::Null, &json!("Hm.")));
    assert_eq!(
        (&made["function"], &choice["finish_reason"]),
        (&json!({ "name": "add", "arguments": "{\"a\": 1}" }), &json!("tool_calls"))
    );
    let tools = last_generation(&worker).tools.unwrap();
    assert_eq!((tools.choice, tools.single_call), (ToolChoice::Named("add".into()), true));

    request["stream"] = true.into();
    let chunks = call(&router, CHAT, &request).await.chunks();
    assert_eq!(joined(&chunks, 0, "/delta/reasoning_content"), "Hm.");
    for field in ["/id", "/type", "/function/name", "/function/arguments"] {
        assert_eq!(made.pointer(field).unwrap(), &joined(&chunks, 0, &format!("/delta/tool_calls/0{field}")));
    }

    let parts = json!([{ "type": "text", "text": "Be" }, { "type": "text", "text": "brief." }]);
    let result = json!({ "role": "tool", "tool_call_id": made["id"], "content": "2" });
    let messages =
        json!([{ "role": "developer", "content": parts }, request["messages"][0], message, result]);
    let variables = json!({ "enable_thinking": false });
    call(&router, CHAT, json!({ "messages": messages, "chat_template_kwargs": variables })).await.json(200);
    assert_eq!(
        TEXT.tokenizer().decode(&worker.last_job().prompt, false),
        "system\nBe\nbrief.\nuser\nHi\nassistant\n<think>\nHm.\n</think>\n\n<tool_call>\n{\"name\": \"add\", \"arguments\": \
         {\"a\": 1}}\n</tool_call>\nuser\n<tool_response>\n2\n</tool_response>\nassistant\n<think>\n\n</think>\n\n"
    );
}

#[tokio::test]
async fn a_prompt_is_text_or_ids_or_a_list_of_either() {
    let worker = FakeWorker::start();
    // The later prompts of a list wait for the quota.
    let default_tenant = TenantConfig::default().with_max_concurrent(1);
    let router = TestRouter::with(changed!(config(&[&worker]), default_tenant)).await;
    for (prompt, expected) in [
        (json!("7"), vec!["7ab", "7hi"]),
        (json!(encode("7")), vec!["7ab", "7hi"]),
        (json!(["7", "89"]), vec!["7ab", "7hi", "89ab", "89hi"]),
        (json!([encode("7"), encode("89")]), vec!["7ab", "7hi", "89ab", "89hi"]),
    ] {
        let mut request =
            json!({ "prompt": prompt, "seed": 0, "n": 2, "best_of": 2, "max_tokens": 2, "echo": true });
        let whole = call(&router, TEXT_ROUTE, &request).await.json(200);
        request["stream"] = true.into();
        let chunks = call(&router, TEXT_ROUTE, &request).await.chunks();
        assert_eq!(whole["usage"]["completion_tokens"], 2 * expected.len());
        for (index, text) in expected.into_iter().enumerate() {
            assert_eq!(
                (&whole["choices"][index]["text"], joined(&chunks, index, "/text").as_str()),
                (&json!(text), text)
            );
        }
    }
    let usual = call(&router, TEXT_ROUTE, json!({ "prompt": "7", "seed": 0 })).await.json(200);
    assert_eq!([&usual["object"], &usual["choices"][0]["text"]], ["text_completion", "abcdefghijklmnop"]);
}

#[tokio::test]
async fn a_prompt_is_read_while_a_later_one_waits_for_the_quota() {
    let worker = FakeWorker::start();
    let default_tenant = TenantConfig::default().with_max_concurrent(1);
    let router =
        TestRouter::with(changed!(config(&[&worker]), default_tenant, max_backlog_tokens: 128)).await;
    let mut request = json!({ "prompt": ["7", "8"], "max_tokens": 200 });
    assert_eq!(call(&router, TEXT_ROUTE, &request).await.json(200)["usage"]["completion_tokens"], 400);
    request["stream"] = true.into();
    let chunks = call(&router, TEXT_ROUTE, &request).await.chunks();
    assert_eq!([0, 1].map(|index| joined(&chunks, index, "/text").len()), [200, 200]);
}

#[tokio::test]
async fn echo_scores_the_prompt_even_with_nothing_to_generate() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let nine = logprob(encode("9")[0], 1);
    let a = logprob(letters(0, 0, 1)[0], 2);
    let mut request = json!({ "prompt": "89", "seed": 0, "echo": true, "logprobs": 1, "max_tokens": 1 });
    let expected = json!({
        "tokens": ["8", "9", "a"],
        "token_logprobs": [null, nine, a],
        "top_logprobs": [null, { "a": -1.0, "9": nine }, { "a": -1.0 }],
        "text_offset": [0, 1, 2],
    });
    // Both sides pass through text, since parsing may round a float's last digit.
    let expected: Value = serde_json::from_str(&expected.to_string()).unwrap();
    assert_eq!(call(&router, TEXT_ROUTE, &request).await.json(200)["choices"][0]["logprobs"], expected);

    request["max_tokens"] = 0.into();
    let reply = call(&router, TEXT_ROUTE, &request).await.json(200);
    let choice = &reply["choices"][0];
    assert_eq!(
        (&choice["text"], &choice["logprobs"]["token_logprobs"][1]),
        (&json!("89"), &expected["token_logprobs"][1])
    );
    assert_eq!([&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]], [2, 0]);
}

#[tokio::test]
async fn embeddings_and_models_are_listed() {
    let worker = FakeWorker::with(|state| state.card.name = "org/tiny".into());
    let router = TestRouter::start(&[&worker]).await;
    let floats = call(&router, EMBED, json!({ "input": ["7", "89"] })).await.json(200);
    assert_eq!((&floats["model"], &floats["usage"]["prompt_tokens"]), (&json!("org/tiny"), &json!(3)));
    let packed = call(&router, EMBED, json!({ "input": "89", "encoding_format": "base64" })).await.json(200);
    let bytes =
        base64::prelude::BASE64_STANDARD.decode(packed["data"][0]["embedding"].as_str().unwrap()).unwrap();
    let values: Vec<f32> = bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect();
    assert_eq!(serde_json::from_value::<Vec<f32>>(floats["data"][1]["embedding"].clone()).unwrap(), values);

    assert_eq!(call(&router, "GET /v1/models", "").await.json(200)["data"][0]["id"], "org/tiny");
    assert_eq!(call(&router, "GET /v1/models/org%2Ftiny", "").await.json(200)["max_model_len"], 4096);
    assert_eq!(
        call(&router, "GET /v1/models/org/huge", "").await.json(404)["error"]["code"],
        "model_not_found"
    );
}

#[tokio::test]
async fn a_bad_request_names_its_field_in_openais_shape() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let image = json!([{ "role": "user", "content": [{ "type": "image_url" }] }]);
    for (route, body, param) in [
        (CHAT, json!({}), "messages"),
        (CHAT, json!({ "messages": [{ "content": "Hi" }] }), "messages[0].role"),
        (CHAT, json!({ "messages": image }), "messages[0].content[0].image_url"),
        (CHAT, chat(json!({ "max_tokens": -1 })), "max_tokens"),
        (CHAT, chat(json!({ "logit_bias": { "a": 1 } })), "logit_bias"),
        (CHAT, chat(json!({ "use_beam_search": true })), "use_beam_search"),
        (CHAT, chat(json!({ "tools": [{ "type": "web_search" }] })), "tools[0].type"),
        (CHAT, chat(json!({ "tool_choice": "any" })), "tool_choice"),
        (
            CHAT,
            chat(json!({ "response_format": { "type": "json_schema" } })),
            "response_format.json_schema.schema",
        ),
        (
            CHAT,
            chat(json!({ "add_generation_prompt": true, "continue_final_message": true })),
            "add_generation_prompt",
        ),
        (TEXT_ROUTE, json!({ "prompt": [] }), "prompt"),
        (TEXT_ROUTE, json!({ "prompt": ["a", 1] }), "prompt"),
        (TEXT_ROUTE, json!({ "prompt": ["a", "b"], "n": 65 }), "n"),
        (TEXT_ROUTE, json!({ "prompt": "a", "suffix": "b" }), "suffix"),
        (TEXT_ROUTE, json!({ "prompt": vec!["a"; 100], "stop": "b".repeat(100_000) }), "prompt"),
        (EMBED, json!({ "input": [] }), "input"),
        // The gRPC API finds these, under other names.
        (EMBED, json!({ "input": [[1], [9999]] }), "input[1]"),
        (EMBED, json!({ "input": "a", "dimensions": 0 }), "dimensions"),
        (EMBED, json!({ "input": "a", "truncate_prompt_tokens": 0 }), "truncate_prompt_tokens"),
        (TEXT_ROUTE, json!({ "prompt": [9999] }), "prompt"),
        (TEXT_ROUTE, json!({ "prompt": "a", "logprobs": 21 }), "logprobs"),
        (CHAT, chat(json!({ "max_completion_tokens": 0 })), "max_completion_tokens"),
        (CHAT, chat(json!({ "dry_base": 0.5 })), "dry_base"),
        (CHAT, chat(json!({ "bad_words": vec!["a"; 2000] })), "bad_words"),
        (CHAT, chat(json!({ "chat_template_kwargs": { "tools": 1 } })), "chat_template_kwargs"),
        (CHAT, chat(json!({ "tools": [], "tool_choice": "required" })), "tools"),
        (CHAT, chat(json!({ "guided_regex": "a".repeat(300_000) })), "guided_regex"),
        (CHAT, chat(json!({ "guided_regex": "a", "allowed_token_ids": [5] })), "allowed_token_ids"),
        (CHAT, chat(json!({ "guided_regex": "a", "guided_choice": ["a"] })), "guided_choice"),
        (
            CHAT,
            chat(json!({ "structured_outputs": { "structural_tag": "a" } })),
            "structured_outputs.structural_tag",
        ),
        (
            CHAT,
            chat(json!({ "structured_outputs": { "grammar": "root ::= gone" } })),
            "structured_outputs.grammar",
        ),
        (CHAT, chat(json!({ "prompt_logprobs": 1, "stream": true })), "prompt_logprobs"),
    ] {
        let reply = call(&router, route, body).await;
        let error = reply.json(400)["error"].take();
        assert!(reply.head.contains("x-request-id: abc"));
        assert_eq!([&error["type"], &error["param"]], ["invalid_request_error", param], "{error}");
        assert!(error["message"].as_str().unwrap().starts_with(param));
    }

    let code = async |route, body: String, status| {
        call(&router, route, body).await.json(status)["error"]["code"].take()
    };
    assert_eq!(code(CHAT, "{".into(), 400).await, "invalid_request");
    assert_eq!(
        code(CHAT, chat(json!({ "top_p": 2, "stream": true })).to_string(), 400).await,
        "invalid_request"
    );
    assert_eq!(code(CHAT, chat(json!({ "model": "other" })).to_string(), 404).await, "model_not_found");
    assert_eq!(
        code(TEXT_ROUTE, json!({ "prompt": vec![9; 5000] }).to_string(), 400).await,
        "context_length_exceeded"
    );
    assert_eq!(code("POST /v1/audio/speech", String::new(), 404).await, "invalid_request");
    let dense = call(&router, CHAT, chat(json!({ "stop": vec![0; 1 << 20] }))).await.json(400);
    assert!(dense["error"]["message"].as_str().unwrap().contains("JSON values; the limit is 1048576"));
    Reply::read(open(&router, CHAT, "content-length: 99000000", "").await).await.json(413);
    assert!(worker.state().starts.is_empty());
}

#[tokio::test]
async fn an_overload_is_a_429_with_retry_after_even_for_a_stream() {
    let worker = FakeWorker::with(|state| state.full = true);
    let config = changed!(crate::support::config(&[&worker]), max_queued_requests: 1);
    let router = TestRouter::with(config).await;
    let waiting = send(&router, CHAT, chat(json!({}))).await;
    until(async || router.fleet().await.queued == 1).await;

    let reply = call(&router, CHAT, chat(json!({ "stream": true }))).await;
    assert_eq!(reply.json(429)["error"]["type"], "rate_limit_error");
    let seconds = reply.head.lines().find_map(|line| line.strip_prefix("retry-after: ")).unwrap();
    assert!(seconds.parse::<u32>().unwrap() >= 1);
    drop(waiting);
    until(async || router.fleet().await.queued == 0).await;
}

#[tokio::test]
async fn a_caller_that_hangs_up_cancels_its_generation() {
    let worker = FakeWorker::paused();
    let router = TestRouter::start(&[&worker]).await;
    for stream in [false, true] {
        let connection = send(&router, CHAT, chat(json!({ "stream": stream }))).await;
        until(async || worker.jobs() == 1).await;
        drop(connection);
        until(async || worker.jobs() == 0).await;
    }
}

#[tokio::test]
async fn a_stream_that_breaks_ends_with_an_error_event() {
    let mut worker = FakeWorker::paused();
    let router = TestRouter::start(&[&worker]).await;
    let connection = send(&router, CHAT, chat(json!({ "stream": true }))).await;
    // The headers have come once there is something to read.
    soon(connection.peek(&mut [0])).await.unwrap();
    worker.restart(|state| state.failure = Some(Error::new(Reason::Internal, "NaN")));
    let chunks = Reply::read(connection).await.chunks();
    assert_eq!([&chunks[0]["error"]["type"], &chunks[0]["error"]["message"]], ["server_error", "NaN"]);
}

#[tokio::test]
async fn only_a_request_that_broke_its_workers_is_not_to_be_sent_again() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    for (reason, status, stream) in
        [(Reason::Internal, 500, false), (Reason::Internal, 500, true), (Reason::Unavailable, 503, false)]
    {
        worker.state().failure = Some(Error::new(reason, "no"));
        let reply = call(&router, CHAT, chat(json!({ "stream": stream }))).await;
        assert_eq!((reply.status, reply.head.contains("x-should-retry: false")), (status, status == 500));
    }
}
