//! What vLLM's callers and OpenAI's newer clients send.

use baton_core::{Constraint, Dry, Priority, TokenId, ToolChoice, ToolFormat};
use baton_proto::link::Version;
use baton_router::Router;
use serde_json::{Value, json};

use crate::openai::{
    CHAT, EMBED, Reply, TEXT_ROUTE, call, chat, joined, last_generation, merged, open, pieces,
};
use crate::support::model::{TEXT, encode, letters, logprob};
use crate::support::{FakeWorker, TestRouter, config};

fn ids(tokens: &[TokenId]) -> Vec<u32> {
    tokens.iter().map(|token| token.0).collect()
}

fn tool(name: &str, strict: bool) -> Value {
    let parameters = json!({ "properties": { "path": { "type": "string", "format": "path" } } });
    json!({ "type": "function", "function": { "name": name, "parameters": parameters, "strict": strict } })
}

#[tokio::test]
async fn the_extra_sampling_fields_reach_the_job() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let fields = json!({
        "max_tokens": 1.0, "top_p": 0, "stop": "", "bad_words": ["7"], "allowed_token_ids": [70, 71], "priority": -5,
        "dry_multiplier": 0.5, "dry_sequence_breakers": [], "lz_penalty": 0.25, "adaptive": true, "verbosity": "low",
    });
    call(&router, CHAT, chat(fields)).await.json(200);
    let sampling = last_generation(&worker).sampling;
    let stopping = last_generation(&worker).stopping;
    assert_eq!((sampling.temperature, stopping.strings.len()), (0.0, 0));
    assert_eq!(
        sampling.banned_runs.iter().map(|run| ids(run)).collect::<Vec<_>>(),
        [encode("7"), encode(" 7")]
    );
    assert_eq!(
        (ids(&sampling.allowed_tokens), sampling.lz_penalty, sampling.adaptive),
        (vec![70, 71], 0.25, true)
    );
    assert_eq!(sampling.dry, Some(Dry { multiplier: 0.5, sequence_breakers: Vec::new(), ..Dry::default() }));
    let (start, job) = worker.state().starts[0].clone();
    assert_eq!((job.priority, start.version), (Priority::Interactive, Version::RESTRICTIONS.0));
}

#[tokio::test]
async fn each_field_for_a_grammar_gives_its_constraint() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let schema = |text: &str| Constraint::JsonSchema(text.into());
    let lark = |text: &str| Constraint::Lark(text.into());
    let gbnf = "\u{feff}# A list.\r\nroot ::= \"[\" item-1 (\",\" root)? |\r\nitem-1 ::= [^a-c\\]-]{1,2} .";
    for (name, value, expected) in [
        ("json", json!({ "type": "null" }), schema(r#"{"type":"null"}"#)),
        ("json", json!("{ }"), schema("{ }")),
        ("json", json!({ "format": "path", "uniqueItems": false }), schema("{}")),
        ("regex", json!("a+"), Constraint::Regex("a+".into())),
        ("choice", json!(["a", "\"b"]), lark("start: OPTION\nOPTION: \"a\" | \"\\\"b\"")),
        ("grammar", json!("start: \"::=\""), lark("start: \"::=\"")),
        (
            "grammar",
            json!(gbnf),
            lark(
                "start: rule0\nrule0: \"[\" RULE1 ( \",\" rule0 ) ? | \"\"\n\
                 RULE1: /[^\\x{61}-\\x{63}\\x{5d}\\x{2d}]/ {1,2 } /(?s:.)/\n",
            ),
        ),
    ] {
        for fields in
            [json!({ "structured_outputs": { name: value } }), json!({ format!("guided_{name}"): value })]
        {
            call(&router, CHAT, merged(chat(fields), json!({ "max_tokens": 1 }))).await.json(200);
            assert_eq!(last_generation(&worker).constraint.as_ref(), Some(&expected));
        }
    }
}

#[tokio::test]
async fn a_grammar_holds_the_tools_that_are_strict_allowed_or_beside_a_format() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let run = async |fields: Value| {
        call(&router, CHAT, merged(chat(json!({ "max_tokens": 1 })), fields)).await.json(200);
        let generation = last_generation(&worker);
        let tools = generation.tools.unwrap();
        let schemas: Vec<_> =
            tools.in_grammar().map(|tool| format!("{}{}", tool.name, tool.parameters)).collect();
        (tools.choice, schemas.join(" "), generation.constraint.is_some())
    };
    let loose = json!([tool("f", false), tool("g", false)]);
    let simple = r#"{"properties":{"path":{"type":"string"}}}"#;
    let format = json!({ "type": "json_object" });
    assert_eq!(run(json!({ "tools": loose })).await, (ToolChoice::Auto, String::new(), false));
    let shown = worker.last_job().prompt;
    let strict = json!({ "tools": [tool("f", false), tool("g", true)] });
    assert_eq!(run(strict).await, (ToolChoice::Auto, format!("f g{simple}"), false));
    assert_eq!(
        run(json!({ "tools": loose, "response_format": format })).await,
        (ToolChoice::Auto, "f g".into(), true)
    );
    let required = json!({ "tools": loose, "response_format": format, "tool_choice": "required" });
    assert_eq!(run(required).await, (ToolChoice::Required, format!("f{simple} g{simple}"), false));
    let allowed = json!({ "mode": "auto", "tools": [{ "type": "function", "function": { "name": "g" } }] });
    let choice = json!({ "type": "allowed_tools", "allowed_tools": allowed });
    assert_eq!(
        run(json!({ "tools": loose, "tool_choice": choice })).await,
        (ToolChoice::Auto, "g".into(), false)
    );
    assert_eq!(worker.last_job().prompt, shown);

    let worker = FakeWorker::with(|state| state.card.format.tools = ToolFormat::Qwen3Coder);
    let router = TestRouter::start(&[&worker]).await;
    call(&router, CHAT, chat(json!({ "tools": loose, "response_format": format, "max_tokens": 1 })))
        .await
        .json(200);
    let outline = &last_generation(&worker).tools.unwrap().tools[0].parameters;
    assert_eq!(outline, r#"{"properties":{"path":{"type":["string"]}}}"#);
}

#[tokio::test]
async fn workers_of_the_first_release_serve_what_they_did_and_nothing_that_they_would_ignore() {
    let worker = FakeWorker::with(|state| state.version = Version::FIRST);
    let router = TestRouter::with(changed!(config(&[&worker]), worker_wait_seconds: 0.1)).await;
    call(&router, CHAT, chat(json!({ "tools": [tool("f", true)], "max_tokens": 1 }))).await.json(200);
    call(&router, CHAT, chat(json!({ "bad_words": ["a"], "max_tokens": 1 }))).await.json(503);
}

#[tokio::test]
async fn a_cut_off_call_and_a_refusal_can_be_sent_back() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let made = json!({ "id": "1", "type": "function", "function": { "name": "f", "arguments": "{\n   " } });
    let messages = json!([
        { "role": "assistant", "content": [{ "type": "refusal", "refusal": "No." }], "tool_calls": [made] },
        { "role": "assistant", "content": null, "refusal": "Never." },
    ]);
    call(&router, CHAT, json!({ "messages": messages, "max_tokens": 1 })).await.json(200);
    let prompt = TEXT.tokenizer().decode(&worker.last_job().prompt, false);
    assert!(
        ["No.", r#"{"name": "f", "arguments": {}}"#, "Never."].iter().all(|part| prompt.contains(part)),
        "{prompt}"
    );
}

#[tokio::test]
async fn token_ids_and_prompt_logprobs_stand_where_vllm_puts_them() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let fields = json!({ "max_tokens": 3, "return_token_ids": true, "seed": 0 });
    let whole =
        call(&router, CHAT, merged(chat(fields.clone()), json!({ "prompt_logprobs": 0 }))).await.json(200);
    let prompt = ids(&worker.last_job().prompt);
    assert_eq!(
        [&whole["prompt_token_ids"], &whole["choices"][0]["token_ids"]],
        [&json!(prompt), &json!(letters(0, 0, 3))]
    );
    assert_eq!(whole["prompt_logprobs"].as_array().unwrap().len(), prompt.len());

    let chunks = call(&router, CHAT, merged(chat(fields.clone()), json!({ "stream": true }))).await.chunks();
    let streamed: Vec<_> = pieces(&chunks, 0, "/token_ids").flat_map(|ids| ids.as_array().unwrap()).collect();
    assert_eq!(
        [&chunks[0]["prompt_token_ids"], &json!(streamed)],
        [&json!(prompt), &json!(letters(0, 0, 3))]
    );
    assert!(chunks.iter().all(|chunk| chunk["system_fingerprint"] == "same"));

    let request = merged(fields, json!({ "prompt": ["7", "89"], "prompt_logprobs": 1 }));
    let choice = call(&router, TEXT_ROUTE, request).await.json(200)["choices"][1].take();
    let nine = encode("9")[0];
    let a = letters(0, 0, 1)[0];
    let scores = json!({
        nine.to_string(): { "logprob": logprob(nine, 1), "rank": null, "decoded_token": "9" },
        a.to_string(): { "logprob": -1.0, "rank": 1, "decoded_token": "a" },
    });
    let expected: Value = serde_json::from_str(&json!([null, scores]).to_string()).unwrap();
    assert_eq!([&choice["prompt_token_ids"], &choice["prompt_logprobs"]], [&json!(encode("89")), &expected]);
}

#[tokio::test]
async fn a_stop_can_be_kept_and_a_prompt_cut() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    for stop in [json!({ "stop": "cd" }), json!({ "stop_token_ids": encode("d") })] {
        let request = merged(chat(json!({ "include_stop_str_in_output": true, "stream": true })), stop);
        assert_eq!(joined(&call(&router, CHAT, request).await.chunks(), 0, "/delta/content"), "abcd");
    }
    let request =
        json!({ "prompt": "6789", "truncate_prompt_tokens": 2, "max_tokens": 1, "echo": true, "seed": 0 });
    assert_eq!(call(&router, TEXT_ROUTE, request).await.json(200)["choices"][0]["text"], "89a");
    let request = json!({ "prompt": "7".repeat(70_000), "truncate_prompt_tokens": -1, "max_tokens": 6 });
    assert_eq!(call(&router, TEXT_ROUTE, request).await.json(200)["usage"]["total_tokens"], 4096);
}

#[tokio::test]
async fn offsets_count_characters_that_span_tokens_once() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let request = json!({ "prompt": "𝔸鱻7", "echo": true, "logprobs": 0, "max_tokens": 2 });
    let reply = call(&router, TEXT_ROUTE, request).await.json(200);
    assert_eq!(reply["choices"][0]["logprobs"]["text_offset"], json!([0, 0, 0, 0, 1, 1, 1, 2, 3, 4]));
}

#[tokio::test]
async fn embeddings_take_token_ids_and_are_shortened_to_unit_length() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    // The fake worker's vector starts with the prompt's length.
    let first = async |request| call(&router, EMBED, request).await.json(200)["data"][0]["embedding"].take();
    assert_eq!(first(json!({ "input": [5, 6, 7] })).await, json!([3.0, 0.0]));
    assert_eq!(first(json!({ "input": [[5, 6, 7]], "truncate_prompt_tokens": 2 })).await, json!([2.0, 0.0]));
    assert_eq!(ids(&worker.last_job().prompt), [5, 6]);
    assert_eq!(first(json!({ "input": "789", "dimensions": 1 })).await, json!([1.0]));
    let error =
        call(&router, EMBED, json!({ "input": "7", "dimensions": 3 })).await.json(400)["error"].take();
    assert_eq!(error["message"], "dimensions is 3; this model's vectors have 2");
}

#[tokio::test]
async fn text_and_messages_are_tokenized_and_come_back() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let reply = call(&router, "POST /tokenize", json!({ "prompt": "7 8", "return_token_strs": true }))
        .await
        .json(200);
    let expected =
        json!({ "count": 3, "max_model_len": 4096, "token_strs": ["7", "Ġ", "8"], "tokens": encode("7 8") });
    assert_eq!(reply, merged(expected, json!({ "revision": "one" })));
    let request =
        json!({ "messages": [{ "role": "user", "content": "Hi" }], "add_generation_prompt": false });
    let tokens = call(&router, "POST /tokenize", request).await.json(200)["tokens"].take();
    let text = call(&router, "POST /detokenize", json!({ "tokens": tokens })).await.json(200);
    assert_eq!(text, json!({ "prompt": "<|im_start|>user\nHi<|im_end|>\n", "revision": "one" }));
}

#[tokio::test]
async fn only_listed_origins_may_read_replies_and_their_preflight_needs_no_key() {
    let worker = FakeWorker::start();
    let keys = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(keys.path(), "[[key]]\nkey = \"night-night-night\"\ntenant = \"night\"").unwrap();
    let preflight = async |router: &TestRouter, origin: &str| {
        let headers = format!("origin: {origin}\r\naccess-control-request-method: POST");
        let reply = Reply::read(open(router, "OPTIONS /v1/chat/completions", &headers, "").await).await;
        reply.status == 200 && reply.head.contains(&format!("access-control-allow-origin: {origin}"))
    };
    assert!(!preflight(&TestRouter::start(&[&worker]).await, "https://a.test").await);

    let cors_origins = vec!["https://A.test:443/".to_owned()];
    let api_keys_file = Some(keys.path().to_owned());
    let router = TestRouter::unlinked(changed!(config(&[&worker]), cors_origins, api_keys_file)).await;
    assert!(preflight(&router, "https://a.test").await && !preflight(&router, "https://b.test").await);
    let refusal = Reply::read(open(&router, "POST /v1/messages", "origin: https://a.test", "").await).await;
    assert_eq!(refusal.json(401)["error"]["type"], "authentication_error");
    assert!(
        ["access-control-allow-origin: https://a.test", "\nx-request-id: "]
            .iter()
            .all(|line| refusal.head.contains(line))
    );
    assert!(refusal.head.contains("access-control-expose-headers: baton-revision"));
    Reply::read(open(&router, "GET /v1/models", "x-api-key: night-night-night", "").await).await.json(200);

    for wrong in ["a.test", "https://a.test/chat", "https://*.test"] {
        let error =
            Router::bind(changed!(config(&[&worker]), cors_origins: vec![wrong.into()])).await.err().unwrap();
        assert!(error.to_string().starts_with("cors-origin is"), "{error}");
    }
}
