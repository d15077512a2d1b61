//! Images, embeddings and reranking, from a caller's file or text through a router to a worker.

use std::path::Path;

use baton_client::{Client, ErrorKind, Options, part};
use baton_fixtures::{
    ExpectedEmbedding, ExpectedWithImages, IMAGE_MODELS, TEXT_ENCODERS, expected, image_path,
};
use baton_proto::v1::*;
use serde_json::{Value, json};

use crate::caller::ask;
use crate::handoff::survive_every_loss;
use crate::process::{Server, baton, pair, run, serve_command, tiny};

fn picture(name: &str) -> ContentPart {
    part::image(std::fs::read(image_path(name)).unwrap())
}

fn conversation(case: &ExpectedWithImages) -> Vec<Message> {
    let part = |given: &Value| match given["file"].as_str() {
        Some(name) => picture(name),
        None => part::text(given["text"].as_str().unwrap()),
    };
    let message = |given: &Value| Message {
        role: given["role"].as_str().unwrap().into(),
        parts: given["content"].as_array().unwrap().iter().map(part).collect(),
        ..Message::default()
    };
    case.messages.as_array().unwrap().iter().map(message).collect()
}

#[tokio::test]
async fn a_conversation_with_images_has_the_tokens_and_log_probs_of_transformers() {
    for model in IMAGE_MODELS {
        let (router, _worker) = pair(&tiny(model), &["--kv-tokens=1024"]).await;
        let case: ExpectedWithImages = expected(model).unwrap().remove(0);
        let tokens: Vec<u32> = case.text.tokens.iter().map(|token| token.0).collect();

        // The answer to the first turn is made to start as the fixture's does.
        let first_turn = GenerateRequest { messages: conversation(&case)[..1].to_vec(), ..ask("", 1) };
        let length =
            router.complete(first_turn.clone()).await.unwrap().summary.unwrap().prompt_tokens as usize;
        let sampling = Sampling { logit_bias: [(tokens[length], 100.0)].into(), ..Sampling::default() };
        let forced = GenerateRequest { sampling: Some(sampling), logprobs: true, ..first_turn };
        let found = router.complete(forced).await.unwrap().choices[0].logprobs[0].logprob;
        let wanted = case.text.logprobs[length - 1];
        assert!((found - wanted).abs() < 0.03, "{model}: {found} against {wanted}");

        let whole =
            GenerateRequest { messages: conversation(&case), return_prompt_token_ids: true, ..ask("", 8) };
        let first = router.complete(whole.clone()).await.unwrap();
        assert_eq!(first.started.unwrap().prompt_token_ids, tokens, "{model}");
        let again = router.complete(whole).await.unwrap();
        assert_eq!(again.choices, first.choices, "{model}");
        assert!(again.summary.unwrap().cached_tokens as usize > length, "{model}");
    }
}

/// Copies a tiny model that takes images, and gives it room for a stream that outlasts a worker.
fn lengthen_context(model: &str, folder: &Path) {
    for entry in std::fs::read_dir(tiny(model)).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
    }
    let path = folder.join("config.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    config["text_config"]["max_position_embeddings"] = 4096.into();
    std::fs::write(path, config.to_string()).unwrap();
}

#[tokio::test]
async fn a_stream_about_images_is_the_same_through_kill_stop_term_drain_and_resume() {
    let model = "qwen3_vl";
    let folder = tempfile::tempdir().unwrap();
    lengthen_context(model, folder.path());
    let messages = conversation(&expected(model).unwrap().remove(0));
    let request = GenerateRequest { messages, ignore_eos: true, ..ask("", 1000) };
    survive_every_loss(folder.path().to_str().unwrap(), &["--kv-tokens=4096"], &[request]).await;
}

#[tokio::test]
async fn generate_and_batch_send_images() {
    let flags = ["--model", &tiny("qwen3_vl"), "--max-images=2", "--max-image-mib=1", "--max-image-tokens=4"];
    let mut server = Server::start(&mut serve_command(&flags)).await;
    let generate = async |files: &[&str]| {
        let mut command = baton(&["generate", "Hi", "--seed=1", "--temperature=1", "--max-tokens=20"]);
        for file in files {
            command.arg("--image").arg(image_path(file));
        }
        command.env("BATON_ROUTER", &server.address);
        run(command, "").await
    };
    let mut request = GenerateRequest { return_prompt_token_ids: true, ..ask("", 20) };
    request.messages[0].content = None;
    request.messages[0].parts = vec![picture("wide.png"), picture("tall.png"), part::text("Hi")];
    let reply = server.complete(request).await.unwrap();
    assert_eq!(generate(&["wide.png", "tall.png"]).await.1, format!("{}\n", reply.choices[0].text));
    let placeholder = baton_fixtures::open_fixture("qwen3_vl").unwrap().images().unwrap().token.0;
    let prompt = reply.started.unwrap().prompt_token_ids;
    assert!((2..=8).contains(&prompt.iter().filter(|&&token| token == placeholder).count()), "{prompt:?}");
    for (files, words) in [
        (&["missing.png"][..], "cannot read"),
        (&["layouts.json"], "messages[0].parts[0]"),
        (&["wide.png"; 3], "--max-images"),
    ] {
        let (success, _, error) = generate(files).await;
        assert!(!success && error.contains(words), "{error:?} lacks {words:?}");
    }

    // A body over the router's limit fails alone, whether or not its refusal can be read.
    let line = |id: &str, content: Value| {
        let body = json!({ "messages": [{ "role": "user", "content": content }], "max_tokens": 1 });
        json!({ "custom_id": id, "url": "/v1/chat/completions", "body": body }).to_string()
    };
    let url = format!("data:image/png;base64,{}", "A".repeat(10 << 20));
    let lines =
        [line("large", json!([{ "type": "image_url", "image_url": url }])), line("small", json!("Hi"))];
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("in.jsonl"), folder.path().join("out.jsonl"));
    std::fs::write(&input, lines.join("\n")).unwrap();
    let mut batch = baton(&["batch", "--url", &format!("http://{}", server.line("HTTP on ").await)]);
    batch.arg(&input).arg(&output);
    assert_eq!(run(batch, "").await, (true, String::new(), "1 answered, 1 failed, 0 done before\n".into()));
    assert!(std::fs::read_to_string(output).unwrap().contains(r#""status_code":413"#));
}

/// The distance between two vectors, as a share of the second's length.
fn relative_distance(found: &[f32], wanted: &[f32]) -> f32 {
    assert_eq!(found.len(), wanted.len());
    let squares: f32 = found.iter().zip(wanted).map(|(found, wanted)| (found - wanted).powi(2)).sum();
    (squares / wanted.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

async fn check_embeddings(client: &Client, model: &str, cases: &[ExpectedEmbedding]) {
    let inputs = cases.iter().map(|case| case.texts[0].clone()).collect();
    let request = EmbedRequest { inputs, ..EmbedRequest::default() };
    assert_eq!(client.embed(request.clone()).await.unwrap_err().kind, ErrorKind::ContextTooLong, "{model}");
    let reply = client.embed(EmbedRequest { truncate_tokens: Some(999), ..request }).await.unwrap();
    assert_eq!(reply.embeddings.len(), cases.len());
    for (embedding, case) in reply.embeddings.iter().zip(cases) {
        assert!(relative_distance(&embedding.values, &case.values) < 0.031, "{model}: {:?}", case.texts);
    }
}

async fn check_scores(client: &Client, model: &str, cases: &[ExpectedEmbedding]) {
    let documents = cases.iter().map(|case| case.texts[1].clone()).collect();
    let request = RerankRequest { query: cases[0].texts[0].clone(), documents, ..RerankRequest::default() };
    assert_eq!(client.rerank(request.clone()).await.unwrap_err().kind, ErrorKind::ContextTooLong, "{model}");
    let results =
        client.rerank(RerankRequest { truncate_tokens: Some(999), ..request }).await.unwrap().results;
    assert_eq!(results.len(), cases.len());
    let found: Vec<f32> = results.iter().map(|result| result.relevance_score).collect();
    let wanted: Vec<f32> = results.iter().map(|result| cases[result.index as usize].values[0]).collect();
    assert!(found.is_sorted_by(|earlier, later| earlier >= later), "{model}: {found:?}");
    assert!(relative_distance(&found, &wanted) < 0.05, "{model}: {found:?} against {wanted:?}");
}

#[tokio::test]
async fn embeddings_and_scores_are_those_of_sentence_transformers() {
    for model in TEXT_ENCODERS {
        let (router, _worker) = pair(&tiny(model), &["--kv-tokens=1024"]).await;
        let client = Client::new([&router.address], Options::default()).unwrap();
        let cases = expected(model).unwrap();
        if model.ends_with("reranker") {
            check_scores(&client, model, &cases).await;
        } else {
            check_embeddings(&client, model, &cases).await;
        }
        let refusal = router.complete(ask("Hi", 1)).await.unwrap_err();
        assert_eq!(refusal.code(), tonic::Code::InvalidArgument, "{model}: {refusal}");
    }
}
