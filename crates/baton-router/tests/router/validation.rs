use baton_proto::v1::{self, GenerateRequest};
use tonic::Code;

use crate::support::{FakeWorker, TestRouter, check_error, message, request};

type Edit = fn(&mut GenerateRequest);

fn sampling(request: &mut GenerateRequest) -> &mut v1::Sampling {
    request.sampling.get_or_insert_default()
}

/// Makes it a conversation.
fn chat(request: &mut GenerateRequest) -> &mut v1::ChatOptions {
    request.prompt = None;
    request.messages = vec![message("user", "Hi")];
    request.chat.get_or_insert_default()
}

fn tool(name: &str) -> v1::Tool {
    v1::Tool { name: name.into(), ..Default::default() }
}

async fn check_refusals(reason: &str, cases: &[(Edit, &str)]) {
    let worker = FakeWorker::with(|state| state.pool_tokens = 1024);
    let router = TestRouter::start(&[&worker]).await;
    for (edit, words) in cases {
        let mut request = request(3);
        edit(&mut request);
        check_error(&router.refusal(request).await, Code::InvalidArgument, reason, words);
    }
    assert_eq!(worker.state().starts.len(), 0);
    assert_eq!(router.generate(request(3)).await.choices[0].text, "abc");
}

#[tokio::test]
async fn a_wrong_field_is_named_with_its_value() {
    let cases: &[(Edit, &str)] = &[
        (|r| r.prompt = None, "no input; set one of prompt, messages and prompt_token_ids"),
        (|r| r.prompt_token_ids = vec![1], "several inputs"),
        (|r| r.prompt = Some(String::new()), "the prompt is empty"),
        (|r| (r.prompt, r.prompt_token_ids) = (None, vec![448]), "prompt_token_ids holds the token id 448"),
        (|r| r.max_tokens = Some(0), "max_tokens is 0"),
        (|r| r.min_tokens = 4, "min_tokens is 4"),
        (|r| r.truncate_prompt_tokens = Some(0), "truncate_prompt_tokens is 0"),
        (|r| chat(r).allowed_tools = vec!["f".into()], "chat.allowed_tools holds \"f\""),
        (|r| r.stop_token_ids = vec![448], "stop_token_ids holds the token id 448"),
        (|r| r.n = Some(0), "n is 0"),
        (|r| r.n = Some(u32::MAX), "n is 4294967295; it must be from 1 to 128"),
        (|r| r.best_of = Some(2), "best_of is set"),
        (
            |r| {
                let tools = vec![v1::Tool { name: "f".into(), ..Default::default() }];
                r.chat = Some(v1::ChatOptions { tools, single_tool_call: true, ..Default::default() });
                r.min_tokens = 1;
            },
            "min_tokens cannot hold with chat.single_tool_call",
        ),
        (|r| r.top_logprobs = 21, "top_logprobs is 21"),
        (|r| r.priority = 9, "priority is 9"),
        (|r| r.diffusion = Some(Default::default()), "diffusion is set"),
        (|r| sampling(r).top_p = Some(1.5), "top_p is 1.5; it must be from 0 to 1"),
        (|r| sampling(r).temperature = Some(f32::NAN), "temperature is NaN"),
        (|r| sampling(r).logit_bias = [(448, 1.0)].into(), "logit_bias holds the token id 448"),
        (|r| r.chat.get_or_insert_default().truncate_history = true, "chat.truncate_history is set"),
        (
            |r| r.chat.get_or_insert_default().template_variables = "{}".into(),
            "chat.template_variables is set",
        ),
        (|r| r.omit_bos = chat(r).tools.is_empty(), "omit_bos is set"),
        (|r| chat(r).template_variables = "[".into(), "chat.template_variables must be a JSON object"),
        (|r| chat(r).tool_choice = 7, "chat.tool_choice is 7"),
        (|r| chat(r).set_tool_choice(v1::ToolChoice::Required), "chat.tools is empty"),
        (|r| (chat(r).tools, chat(r).tool_name) = (vec![tool("f")], "g".into()), "chat.tool_name is \"g\""),
        (|r| (chat(r).tool_choice, chat(r).tool_name) = (1, "f".into()), "chat.tool_choice is NONE"),
        (|r| r.resume = Some(Default::default()), "resume.resume_token is not a resume token"),
    ];
    check_refusals("INVALID_REQUEST", cases).await;
}

#[tokio::test]
async fn a_field_past_its_limit_is_named_with_both_numbers() {
    let cases: &[(Edit, &str)] = &[
        (|r| r.model = "m".repeat(257), "model has 257 bytes; the limit is 256"),
        (|r| r.tenant = "t".repeat(257), "tenant has 257 bytes"),
        (|r| r.cache_salt = "s".repeat(257), "cache_salt has 257 bytes"),
        (|r| r.request_id = "r".repeat(257), "request_id has 257 bytes"),
        (|r| r.stop = vec!["s".into(); 65], "stop has 65 entries; the limit is 64"),
        (|r| r.stop = vec!["s".into(), "s".repeat(1025)], "stop[1] has 1025 bytes; the limit is 1024"),
        (|r| r.stop_token_ids = vec![1; 1025], "stop_token_ids has 1025 entries"),
        (
            |r| sampling(r).logit_bias = (0..16_385).map(|id| (id, 0.0)).collect(),
            "logit_bias has 16385 entries",
        ),
        (
            |r| sampling(r).dry.get_or_insert_default().sequence_breakers = vec![String::new(); 65],
            "breakers has 65",
        ),
        (|r| r.messages = vec![Default::default(); 16_385], "messages has 16385 entries"),
        (|r| chat(r).tools = vec![tool("f"); 513], "chat.tools has 513 entries"),
        (|r| chat(r).tools = vec![tool(&"f".repeat(257))], "chat.tools[].name has 257 bytes"),
        (|r| chat(r).template_variables = " ".repeat(1 << 21), "template_variables has 2097152 bytes"),
        (
            |r| {
                r.constraint =
                    Some(v1::Constraint { kind: Some(v1::constraint::Kind::Lark(" ".repeat(1 << 21))) })
            },
            "constraint.lark has 2097152 bytes; the limit is 262144",
        ),
        (
            |r| {
                chat(r).tools = vec![v1::Tool { parameters: " ".repeat(1 << 19), ..tool("f") }];
                chat(r).tool_name = "f".into();
            },
            "where they are enforced, has 524288 bytes; the limit is 262144",
        ),
        (
            |r| {
                let call = v1::ToolCall { arguments: "[0".repeat(1 << 19), ..Default::default() };
                chat(r);
                r.messages[0].tool_calls = vec![call; 2];
            },
            "arguments has 1048578 JSON values; the limit is 1048576",
        ),
    ];
    check_refusals("INVALID_REQUEST", cases).await;
}

#[tokio::test]
async fn a_prompt_that_cannot_fit_is_refused_with_both_numbers() {
    let cases: &[(Edit, &str)] = &[
        (
            |r| r.prompt = Some("q".repeat(1024)),
            "has 1024 tokens; a worker's KV pool or --max-model-len holds 1024",
        ),
        (|r| r.prompt = Some("q".repeat(1 << 22)), "has 4194304 bytes, which make more tokens than"),
        (
            |r| (r.prompt, r.messages) = (None, vec![message("user", &"q".repeat(1 << 22))]),
            "the 1024 that the context holds",
        ),
        (
            |r| {
                chat(r).truncate_history = true;
                r.messages.push(message("assistant", &"q".repeat(1 << 22)));
            },
            "the 1024 that the context holds",
        ),
    ];
    check_refusals("CONTEXT_TOO_LONG", cases).await;
}

#[tokio::test]
async fn the_other_calls_name_their_wrong_fields_too() {
    let worker = FakeWorker::with(|state| state.pool_tokens = 64);
    let router = TestRouter::start(&[&worker]).await;
    let client = &mut router.client();
    let invalid = |status: Option<_>, words| {
        check_error(&status.unwrap(), Code::InvalidArgument, "INVALID_REQUEST", words)
    };
    let too_long = |status: Option<_>, words| {
        check_error(&status.unwrap(), Code::InvalidArgument, "CONTEXT_TOO_LONG", words)
    };
    let score = |length, first_position| v1::ScoreRequest {
        prompt_token_ids: vec![9; length],
        first_position,
        ..Default::default()
    };
    let embed = |inputs: &[&str]| v1::EmbedRequest {
        inputs: inputs.iter().map(|&input| input.into()).collect(),
        ..Default::default()
    };

    invalid(
        client.complete(GenerateRequest { n: Some(3), best_of: Some(2), ..request(1) }).await.err(),
        "best_of is 2",
    );
    invalid(client.score(score(0, 0)).await.err(), "set one of prompt and prompt_token_ids");
    invalid(client.score(score(3, 4)).await.err(), "first_position is 4");
    too_long(
        client.score(score(65, 0)).await.err(),
        "has 65 tokens; a worker's KV pool or --max-model-len holds 64",
    );
    invalid(client.embed(embed(&[])).await.err(), "inputs is empty");
    invalid(client.embed(embed(&["a", ""])).await.err(), "inputs[1]: the prompt is empty");
    invalid(client.embed(embed(&["a"; 2049])).await.err(), "inputs has 2049 entries");
    too_long(client.embed(embed(&[&"q".repeat(65)])).await.err(), "inputs[0]: the prompt has 65 tokens");
    invalid(client.tokenize(v1::TokenizeRequest::default()).await.err(), "set one of prompt and messages");
    let detokenize = v1::DetokenizeRequest { token_ids: vec![448], ..Default::default() };
    invalid(client.detokenize(detokenize).await.err(), "token_ids holds the token id 448");

    let huge = router.refusal(GenerateRequest { prompt: Some("q".repeat(8 << 20)), ..request(1) }).await;
    assert!(huge.code() == Code::OutOfRange && huge.message().contains("8388608"), "{huge:?}");
    let calls = v1::Message { tool_calls: vec![Default::default(); 1 << 20], ..Default::default() };
    let dense = router.refusal(GenerateRequest { messages: vec![calls], ..request(1) }).await;
    assert_eq!(dense.code(), Code::OutOfRange);
    assert!(dense.message().contains("tool_calls takes the request past 65536 entries"), "{dense:?}");

    let text = |bytes| v1::TokenizeRequest { prompt: Some("q".repeat(bytes)), ..Default::default() };
    assert_eq!(client.tokenize(text(100_000)).await.unwrap().into_inner().token_ids.len(), 100_000);
    too_long(client.tokenize(text(3 << 20)).await.err(), "the 64 that the context holds");
    assert_eq!(worker.state().starts.len(), 0);
}

#[tokio::test]
async fn a_long_error_message_keeps_both_its_ends() {
    let failure = baton_core::Error::invalid(format!("the schema {} is wrong; fix it", "é".repeat(50_000)));
    let worker = FakeWorker::with(|state| state.failure = Some(failure));
    let status = TestRouter::start(&[&worker]).await.refusal(request(1)).await;
    check_error(&status, Code::InvalidArgument, "INVALID_REQUEST", "é is wrong; fix it");
    assert!(status.message().starts_with("the schema é"));
}
