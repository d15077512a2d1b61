//! Embed on models that were trained for it.

use baton_core::{Pooling, Task};
use baton_proto::v1::{self, EmbedRequest};
use serde_json::{Value, json};
use tonic::Code;

use crate::openai::{CHAT, EMBED, TEXT_ROUTE, call, chat};
use crate::support::encoders::{expected, ids, serving};
use crate::support::{FakeWorker, TestRouter, adapter, check_error, message, request, soon, until};

fn of(text: &str) -> EmbedRequest {
    EmbedRequest { inputs: vec![text.into()], ..Default::default() }
}

#[tokio::test]
async fn inputs_have_the_tokens_and_the_pooling_of_sentence_transformers() {
    for (model, pooling) in
        [("bert", Pooling::Mean), ("xlm-roberta", Pooling::First), ("qwen3-embedder", Pooling::Last)]
    {
        let (worker, router) = serving(model).await;
        let mut client = router.client();
        for case in expected(model) {
            let text = case["texts"][0].as_str().unwrap();
            client.embed(EmbedRequest { truncate_tokens: Some(u32::MAX), ..of(text) }).await.unwrap();
            let job = worker.last_job();
            assert_eq!(
                (&Value::from(ids(&job)), &job.task),
                (&case["tokens"], &Task::Embed(pooling)),
                "{model}"
            );
            assert_eq!(worker.state().starts.last().unwrap().0.version, 6);

            let tokenize = v1::TokenizeRequest { prompt: Some(text.into()), ..Default::default() };
            let token_ids = client.tokenize(tokenize).await.unwrap().into_inner().token_ids;
            let fits = token_ids.len() <= 48;
            assert_eq!(token_ids == ids(&job), fits, "{model}");
            let as_tokens =
                EmbedRequest { token_inputs: vec![v1::TokenIds { token_ids }], ..Default::default() };
            for request in [of(text), as_tokens.clone()] {
                match client.embed(request).await {
                    Ok(_) => assert!(fits),
                    Err(refusal) => {
                        check_error(&refusal, Code::InvalidArgument, "CONTEXT_TOO_LONG", "at most 48");
                        assert!(!fits && refusal.message().contains("truncate_tokens"), "{refusal:?}");
                    }
                }
            }
            client
                .embed(EmbedRequest { truncate_tokens: Some(99), mean_pooling: true, ..as_tokens })
                .await
                .unwrap();
            assert_eq!(
                (worker.last_job().prompt, worker.last_job().task),
                (job.prompt, Task::Embed(Pooling::Mean))
            );
        }
    }
}

#[tokio::test]
async fn a_model_with_no_card_gets_the_closing_token_once_and_keeps_it_through_a_cut() {
    let worker = FakeWorker::with(|state| {
        state.serve("qwen3-embedder");
        state.card.embedding = None;
    });
    let router = TestRouter::start(&[&worker]).await;
    for (text, truncate_tokens, tokens) in [
        ("Hello", None, &[344, 81, 0][..]),
        ("Hello<|endoftext|>", None, &[344, 81, 0]),
        ("Hello", Some(2), &[344, 0]),
    ] {
        router.client().embed(EmbedRequest { truncate_tokens, ..of(text) }).await.unwrap();
        assert_eq!(ids(&worker.last_job()), tokens, "{text}");
    }
}

#[tokio::test]
async fn the_route_cuts_shortens_and_adapts_as_the_call_does() {
    // A fake worker's vector starts with the input's length.
    for (model, shortened) in [("bert", 1.0), ("xlm-roberta", 48.0)] {
        let (worker, router) = serving(model).await;
        router.add_adapter("tuned", "/tuned").await.unwrap();
        let long = "the ".repeat(60);
        let refusal = call(&router, EMBED, json!({ "input": ["a", long] })).await.json(400)["error"].take();
        assert_eq!([&refusal["code"], &refusal["param"]], ["context_length_exceeded", "input[1]"]);
        assert!(refusal["message"].as_str().unwrap().contains("truncate_prompt_tokens cuts it"), "{refusal}");

        let body = json!({ "model": "tuned", "input": long, "truncate_prompt_tokens": -1, "dimensions": 1 });
        let reply = call(&router, EMBED, body).await.json(200);
        assert_eq!(reply["data"][0]["embedding"], json!([shortened]));
        assert_eq!(worker.last_job().adapter, Some(adapter("/tuned")));
        let listed = call(&router, "GET /v1/models/tuned", "").await.json(200);
        assert_eq!((&listed["kind"], &listed["max_model_len"]), (&json!("embedder"), &json!(48)));
    }
}

#[tokio::test]
async fn a_call_of_the_wrong_kind_is_told_that_before_anything_else() {
    for (model, advice) in [("bert", "call Embed"), ("bert-reranker", "call Rerank")] {
        let (_worker, router) = serving(model).await;
        let mut client = router.client();
        let messages = vec![message("user", "Hi")];
        let wrong =
            v1::GenerateRequest { prompt: None, messages: messages.clone(), n: Some(0), ..request(0) };
        let other_kind = match model {
            "bert" => client.rerank(v1::RerankRequest::default()).await.unwrap_err(),
            _ => client.embed(EmbedRequest::default()).await.unwrap_err(),
        };
        for refusal in [
            other_kind,
            router.refusal(wrong).await,
            client.score(v1::ScoreRequest::default()).await.unwrap_err(),
            client.tokenize(v1::TokenizeRequest { messages, ..Default::default() }).await.unwrap_err(),
        ] {
            check_error(&refusal, Code::InvalidArgument, "INVALID_REQUEST", advice);
        }
        for (route, body) in [
            (CHAT, chat(json!({}))),
            (TEXT_ROUTE, json!({ "prompt": "Hi", "echo": true, "max_tokens": 0 })),
            ("POST /v1/responses", json!({ "input": "Hi" })),
            ("POST /v1/messages", chat(json!({ "max_tokens": 1 }))),
        ] {
            let error = call(&router, route, body).await.json(400)["error"]["message"].take();
            assert!(error.as_str().unwrap().contains(advice), "{route}: {error}");
        }
    }
}

#[tokio::test]
async fn many_inputs_fill_four_steps_and_come_back_in_order() {
    let worker = FakeWorker::with(|state| {
        state.serve("bert");
        state.steps = Some(0);
    });
    let router = TestRouter::start(&[&worker]).await;
    let words = |index: usize| 34 + index % 9;
    let mut inputs: Vec<_> = (0..900).map(|index| "the ".repeat(words(index))).collect();
    let mut client = router.client();
    let request = EmbedRequest { inputs: inputs.clone(), ..Default::default() };
    let embedding = tokio::spawn(async move { client.embed(request).await });
    // A step holds 4,096 tokens, and an input has 40 on average.
    until(async || worker.jobs() == 4 * 4096 / 40).await;
    worker.run_freely();
    let embeddings = soon(embedding).await.unwrap().unwrap().into_inner().embeddings;
    let lengths = embeddings.iter().map(|embedding| embedding.values[0] as usize);
    assert!(lengths.eq((0..900).map(|index| words(index) + 2)));

    inputs[899] = "the ".repeat(99);
    let refusal = router.client().embed(EmbedRequest { inputs, ..Default::default() }).await.unwrap_err();
    check_error(&refusal, Code::InvalidArgument, "CONTEXT_TOO_LONG", "inputs[899]: the input has 101 tokens");
    assert_eq!(worker.state().starts.len(), 900);
}
