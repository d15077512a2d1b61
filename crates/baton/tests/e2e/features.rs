//! What a caller can ask of a generation, through a real worker.

use baton_proto::v1::constraint::Kind;
use baton_proto::v1::*;
use tempfile::TempDir;
use tonic::Code;

use crate::caller::{ask, continue_ids, seeded};
use crate::process::{Server, fixture, pair, tiny};

/// This allows so few values that a random model reaches the end of one.
const SCHEMA: &str = r#"{"type": "object", "required": ["unit"], "additionalProperties": false,
    "properties": {"unit": {"enum": ["Celsius", "kelvin"]}}}"#;

/// A tiny random model with one family's tokenizer and template.
fn speaking(family: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for source in [fixture("models/llama"), fixture("text").join(family)] {
        for entry in source.read_dir().unwrap().map(Result::unwrap) {
            std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
    }
    // It names a second end token, which is a tag in some families.
    std::fs::remove_file(folder.path().join("generation_config.json")).unwrap();
    folder
}

async fn pair_speaking(family: &str, flags: &[&str]) -> (Server, Server) {
    pair(speaking(family).path().to_str().unwrap(), flags).await
}

fn constrained(kind: Kind) -> GenerateRequest {
    GenerateRequest { constraint: Some(Constraint { kind: Some(kind) }), ..ask("Hi", 300) }
}

fn calling() -> GenerateRequest {
    let tool = |name: &str| Tool { name: name.into(), parameters: SCHEMA.into(), ..Tool::default() };
    let chat = ChatOptions {
        tools: vec![tool("measure"), tool("convert")],
        tool_name: "convert".into(),
        thinking_budget: Some(0),
        ..ChatOptions::default()
    };
    GenerateRequest { chat: Some(chat), ..ask("Hi", 300) }
}

async fn answer(router: &Server, request: GenerateRequest) -> Choice {
    router.complete(request).await.unwrap().choices.remove(0)
}

fn reason(choice: &Choice) -> FinishReason {
    choice.finished.as_ref().unwrap().reason()
}

/// Gives a request's answer, after checking that a stream gives the same one and can be resumed after any token.
async fn resumable_answer(router: &Server, request: GenerateRequest) -> Choice {
    let mut stream = router.open(request.clone()).await;
    stream.finish().await;
    let whole = stream.choices.remove(0);
    let parts = |choice: &Choice| {
        let calls =
            choice.tool_calls.iter().map(|call| format!("{}{}{}", call.id, call.name, call.arguments));
        [choice.text.clone(), choice.reasoning.clone(), calls.collect()]
    };

    let mut before = parts(&whole);
    for cut in 0..=whole.token_ids.len() {
        let (received, rest) = whole.token_ids.split_at(cut);
        let choices = vec![Received { token_ids: received.into(), ..Received::default() }];
        let resume = Some(Resume { resume_token: stream.started.resume_token.clone(), choices });
        let resumed = answer(router, GenerateRequest { resume, ..request.clone() }).await;
        assert_eq!((&resumed.token_ids[..], &resumed.finished), (rest, &whole.finished));
        let left = parts(&resumed);
        assert!(
            before.iter().zip(&left).all(|(before, left)| before.ends_with(left)),
            "{before:?}, then {left:?}"
        );
        assert!(cut > 0 || resumed == whole);
        before = left;
    }
    assert_eq!(before, ["", "", ""]);
    whole
}

#[track_caller]
fn check_call(choice: &Choice) {
    let [ToolCall { id, name, arguments }] = &choice.tool_calls[..] else { panic!("{choice:?}") };
    assert_eq!((id.len(), name.as_str(), choice.text.as_str()), (9, "convert", ""));
    let arguments: serde_json::Value = serde_json::from_str(arguments).unwrap();
    assert!(arguments["unit"] == "Celsius" || arguments["unit"] == "kelvin");
    assert_eq!(reason(choice), FinishReason::ToolCalls);
}

#[tokio::test]
async fn each_form_of_tool_call_streams_and_resumes() {
    for (family, form) in [
        ("qwen", "<tool_call>\n{\"name\": \"convert\", \"arguments\": {"),
        ("llama3", "{\"name\": \"convert\", \"parameters\": {"),
        ("mistral", "[{\"name\": \"convert\", \"arguments\": {"),
        ("sentencepiece", "[TOOL_CALLS]convert[ARGS]{"),
        ("harmony", "<|channel|>commentary to=functions.convert <|constrain|>json<|message|>{"),
    ] {
        let (router, _worker) = pair_speaking(family, &[]).await;
        let choice = resumable_answer(&router, calling()).await;
        check_call(&choice);
        let raw = DetokenizeRequest {
            token_ids: choice.token_ids,
            keep_special_tokens: true,
            ..Default::default()
        };
        let raw = router.inference().await.detokenize(raw).await.unwrap().into_inner().text;
        assert!(raw.contains(form), "{raw}");
    }
}

#[tokio::test]
async fn a_model_whose_form_the_first_release_misread_has_a_new_revision() {
    for (tags, keeps_revision) in [("<tool_call>", true), ("<tool_call><parameter=", false)] {
        let folder = speaking("qwen");
        std::fs::write(folder.path().join("chat_template.jinja"), tags).unwrap();
        let path = folder.path().to_str().unwrap();
        let (router, _worker) = pair(path, &[]).await;
        let listed = router.inference().await.list_models(ListModelsRequest {}).await.unwrap();
        let checkpoint = baton_model::Checkpoint::open(&baton_model::ModelOptions::new(path)).unwrap();
        assert_eq!(listed.into_inner().models[0].revision == checkpoint.revision().unwrap(), keeps_revision);
    }
}

#[tokio::test]
async fn calls_without_json_stream_and_resume() {
    for format in ["qwen3-coder", "gemma4", "olmo3"] {
        let (router, _worker) = pair_speaking("qwen", &["--tool-format", format]).await;
        check_call(&resumable_answer(&router, calling()).await);
    }
}

#[tokio::test]
async fn think_tags_go_to_reasoning_and_a_grammar_waits_for_them() {
    let (router, _worker) = pair_speaking("qwen", &[]).await;
    let spelled = resumable_answer(&router, constrained(Kind::Regex("<think>plan</think>done".into()))).await;
    assert_eq!([spelled.reasoning, spelled.text], ["plan", "done"]);

    let template_variables = r#"{"open_thinking": true}"#.into();
    let chat = Some(ChatOptions { template_variables, thinking_budget: Some(8), ..ChatOptions::default() });
    let request = GenerateRequest { chat, ..constrained(Kind::Regex("yes|no".into())) };
    let opened = resumable_answer(&router, request.clone()).await;
    assert!(!opened.reasoning.is_empty() && ["yes", "no"].contains(&opened.text.as_str()), "{opened:?}");
    assert!((8..8 + 64).contains(&router.complete(request).await.unwrap().summary.unwrap().reasoning_tokens));
}

#[tokio::test]
async fn harmonys_channels_go_to_reasoning_and_text() {
    let (router, _worker) = pair_speaking("harmony", &[]).await;
    let turn = r#"start: <|channel|> "analysis" <|message|> "plan" <|end|> <|start|> "assistant" answer
                  answer: <|channel|> "final" <|message|> "done""#;
    let choice = resumable_answer(&router, constrained(Kind::Lark(turn.into()))).await;
    assert_eq!([choice.reasoning, choice.text], ["plan", "done"]);
}

#[tokio::test]
async fn flags_override_the_template_and_the_format() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("my modèle.jinja");
    let template = "\u{feff}{% for tool in tools or [] %}\r\n{{ tool.function.name }}\r\n{% endfor %}\r\n{{ messages[0].content }}\r\n";
    std::fs::write(&path, template).unwrap();
    let flags =
        ["--chat-template", path.to_str().unwrap(), "--tool-format=mistral", "--reasoning-format=none"];
    let (router, _worker) = pair_speaking("qwen", &flags).await;

    let GenerateRequest { messages, chat, .. } = calling();
    let prompt =
        router.inference().await.tokenize(TokenizeRequest { messages, chat, ..Default::default() }).await;
    assert_eq!(prompt.unwrap().into_inner().text, "measure\nconvert\nHi");
    check_call(&answer(&router, calling()).await);
    assert_eq!(answer(&router, constrained(Kind::Regex("<think>a".into()))).await.text, "<think>a");

    let unsupported = constrained(Kind::JsonSchema(r#"{"uniqueItems": true}"#.into()));
    let status = router.complete(unsupported).await.unwrap_err();
    assert!(status.code() == Code::InvalidArgument && status.message().contains("uniqueItems"), "{status}");
}

#[tokio::test]
async fn best_of_returns_the_likeliest_of_the_same_choices() {
    let (router, _worker) = pair(&tiny("llama"), &[]).await;
    let request = GenerateRequest { logprobs: true, ..continue_ids(10..110, 12) };
    let all = router.complete(GenerateRequest { n: Some(6), ..request.clone() }).await.unwrap();
    let summary = all.summary.unwrap();
    assert_eq!((summary.prompt_tokens, summary.completion_tokens), (100, 6 * 12));
    assert_eq!(all.choices[0], answer(&router, request.clone()).await);

    let likelihood =
        |choice: &Choice| choice.logprobs.iter().map(|token| f64::from(token.logprob)).sum::<f64>();
    let mut ranked = all.choices;
    ranked.sort_by(|one, other| likelihood(other).total_cmp(&likelihood(one)));
    assert!(ranked.windows(2).all(|pair| pair[0].token_ids != pair[1].token_ids));
    let best = router.complete(GenerateRequest { n: Some(2), best_of: Some(6), ..request }).await.unwrap();
    assert_eq!(best.choices, ranked[..2]);
}

#[tokio::test]
async fn score_gives_generates_natural_log_probs_even_on_a_cached_prompt() {
    let (router, _worker) = pair(&tiny("llama"), &[]).await;
    let choice = answer(&router, GenerateRequest { logprobs: true, ..continue_ids(10..74, 20) }).await;
    let score = async |first_position| {
        let prompt_token_ids = (10..74).chain(choice.token_ids.clone()).collect();
        let request =
            ScoreRequest { prompt_token_ids, first_position, raw_logits: true, ..Default::default() };
        let mut stream = router.inference().await.score(request).await.unwrap().into_inner();
        let mut scores = Vec::new();
        while let Some(score) = stream.message().await.unwrap() {
            scores.push(score);
        }
        scores
    };
    let (all, tail) = (score(0).await, score(64).await);
    assert!(all.iter().map(|score| score.position).eq(1..=84));
    assert_eq!(all[63..], tail);
    for (score, generated) in tail.iter().zip(&choice.logprobs) {
        assert_eq!(score.token.as_ref(), Some(generated));
        let logits: Vec<f64> =
            score.logits.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into()).collect();
        let expected =
            logits[generated.token_id as usize] - logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        assert!((f64::from(generated.logprob) - expected).abs() < 1e-4);
    }
}

#[tokio::test]
async fn an_embedding_has_unit_length_whatever_is_batched_or_cached() {
    let (router, _worker) = pair(&tiny("llama"), &[]).await;
    let embed = async |inputs: &[&str], mean_pooling| {
        let inputs = inputs.iter().map(ToString::to_string).collect();
        let request = EmbedRequest { inputs, mean_pooling, ..Default::default() };
        router.inference().await.embed(request).await.unwrap().into_inner().embeddings
    };
    let long = "The quick brown fox. ".repeat(12);
    let alone = [embed(&[&long], false).await.remove(0), embed(&[&long], true).await.remove(0)];
    assert_ne!(alone[0], alone[1]);
    answer(&router, GenerateRequest { messages: vec![], prompt: Some(long.clone()), ..ask("", 4) }).await;
    for (alone, mean_pooling) in alone.iter().zip([false, true]) {
        assert!((alone.values.iter().map(|value| value * value).sum::<f32>() - 1.0).abs() < 1e-4);
        let batch = embed(&["Other text", &long], mean_pooling).await;
        assert!(batch[0] != *alone && batch[1] == *alone);
    }
}

#[tokio::test]
async fn a_truncated_history_fits_and_its_next_turn_hits_the_cache() {
    let (router, _worker) = pair_speaking("qwen", &[]).await;
    let models =
        router.inference().await.list_models(ListModelsRequest {}).await.unwrap().into_inner().models;
    let context = models[0].context_length;
    let conversation = |turns: u32, truncate_history| {
        let say = |at: u32| Message {
            role: ["user", "assistant"][at as usize % 2].into(),
            content: Some(format!("Message {at}")),
            ..Message::default()
        };
        let chat = Some(ChatOptions { truncate_history, ..ChatOptions::default() });
        GenerateRequest { messages: (0..=2 * turns).map(say).collect(), chat, ..ask("", 4) }
    };
    let turns = context / 20;
    assert_eq!(router.complete(conversation(turns, false)).await.unwrap_err().code(), Code::InvalidArgument);
    let first = router.complete(conversation(turns, true)).await.unwrap().summary.unwrap();
    let next = router.complete(conversation(turns + 1, true)).await.unwrap().summary.unwrap();
    assert!(first.dropped_messages > 0 && first.prompt_tokens <= context - 4);
    assert_eq!(next.dropped_messages, first.dropped_messages);
    assert!(next.cached_tokens + 16 > first.prompt_tokens, "{next:?}");
}

#[tokio::test]
async fn every_finish_reason_comes_about() {
    let (router, _worker) = pair_speaking("llama3", &[]).await;
    let models =
        router.inference().await.list_models(ListModelsRequest {}).await.unwrap().into_inner().models;
    let nearly_full = (10..400).cycle().take(models[0].context_length as usize - 3);
    let regex = |regex: &str| constrained(Kind::Regex(regex.into()));
    // The byte-level tokenizer has the digits from id 21 on, and no longer token that holds a 7.
    let seven = 21 + 7;
    for (request, expected, matched, text, tokens) in [
        (regex("77"), FinishReason::EndOfSequence, None, Some("77"), 3),
        (
            GenerateRequest { stop: vec!["78".into()], ..regex("7789") },
            FinishReason::Stop,
            Some(finished::Matched::Stop("78".into())),
            Some("7"),
            3,
        ),
        (
            GenerateRequest { stop_token_ids: vec![seven], ..regex("879") },
            FinishReason::Stop,
            Some(finished::Matched::StopTokenId(seven)),
            Some("8"),
            2,
        ),
        (
            GenerateRequest { max_tokens: Some(2), ..regex("777") },
            FinishReason::MaxTokens,
            None,
            Some("77"),
            2,
        ),
        (
            GenerateRequest { stop_on_repetition: true, ..regex("7{200}") },
            FinishReason::Repetition,
            None,
            None,
            90,
        ),
        (continue_ids(nearly_full, 50), FinishReason::ContextFull, None, None, 3),
    ] {
        let choice = answer(&router, request).await;
        assert_eq!((reason(&choice), choice.token_ids.len()), (expected, tokens));
        assert_eq!(choice.finished.unwrap().matched, matched);
        assert!(text.is_none_or(|text| text == choice.text), "{}", choice.text);
    }
}

#[tokio::test]
async fn a_session_cancels_one_generation() {
    // This generation would run for hours.
    let (router, _worker) = pair(&tiny("llama"), &["--sliding-window=2000"]).await;
    let (sender, receiver) = tokio::sync::mpsc::channel(2);
    let send =
        async |action| sender.send(SessionRequest { id: "a".into(), action: Some(action) }).await.unwrap();
    send(session_request::Action::Generate(continue_ids(10..20, 100_000))).await;
    let requests = tokio_stream::wrappers::ReceiverStream::new(receiver);
    let mut replies = router.inference().await.session(requests).await.unwrap().into_inner();
    let finished = loop {
        let outcome = replies.message().await.unwrap().unwrap().outcome;
        let Some(session_response::Outcome::Response(response)) = outcome else { panic!("{outcome:?}") };
        match response.event.unwrap() {
            generate_response::Event::Started(_) => send(session_request::Action::Cancel(true)).await,
            generate_response::Event::Finished(finished) => break finished,
            _ => {}
        }
    };
    assert_eq!(finished.reason(), FinishReason::Cancelled);
    router.await_idle().await;
}

#[tokio::test]
async fn choices_and_requests_that_outgrow_the_workers_memory_take_turns_and_give_the_same() {
    let request = |seed| GenerateRequest {
        n: Some(24),
        sampling: seeded(seed),
        ..constrained(Kind::JsonSchema(format!(r#"{{"type": "string", "maxLength": {}}}"#, 20 + seed)))
    };
    let mut answers = Vec::new();
    for flags in [&[][..], &["--caller-memory-mib=1"]] {
        let (router, _worker) = pair(&tiny("llama"), flags).await;
        let replies = futures::future::join_all((0..4).map(|seed| router.complete(request(seed)))).await;
        answers.push(replies.into_iter().map(|reply| reply.unwrap().choices).collect::<Vec<_>>());
    }
    assert!(answers[0] == answers[1] && answers[0].iter().all(|choices| choices.len() == 24));
}
