//! Quantized models behind a router.

use baton_fixtures::{Expected, QUANTIZED, expected};
use baton_proto::v1::*;
use futures::TryStreamExt;

use crate::caller::ask;
use crate::link::Link;
use crate::process::{Server, pair, tiny};

/// The mean distance of the log-probs from those of transformers or llama.cpp on the unpacked weights.
async fn score_error(router: &Server, model: &str) -> f32 {
    let case = expected::<Expected>(model).unwrap().remove(0);
    let prompt_token_ids = case.tokens.iter().map(|token| token.0).collect();
    let request = ScoreRequest { prompt_token_ids, ..ScoreRequest::default() };
    let stream = router.inference().await.score(request).await.unwrap().into_inner();
    let scores: Vec<ScoreResponse> = stream.try_collect().await.unwrap();
    let error = |(at, wanted): (usize, &f32)| (scores[at].token.as_ref().unwrap().logprob - wanted).abs();
    case.logprobs.iter().enumerate().map(error).sum::<f32>() / case.logprobs.len() as f32
}

#[tokio::test]
async fn a_gguf_file_is_served_with_its_own_template_and_the_same_tokens_on_two_ranks() {
    for (model, name, ending) in [
        ("gguf-split", "split-Q8_0", "-00002-of-00003.gguf"),
        ("gguf-qwen3", "qwen3-Q5_K_M", ".gguf"),
        ("gguf-granitemoe", "granitemoe-Q4_K_M", ".gguf"),
        ("gguf-gpt-oss", "gpt-oss-MXFP4_MOE", ".gguf"),
        ("gguf-qwen3moe", "qwen3moe-IQ4_NL", ".gguf"),
    ] {
        let request = GenerateRequest { ignore_eos: true, ..ask("Hello there", 24) };
        let mut results = Vec::new();
        for ranks in ["1", "2"] {
            let (router, _worker) =
                pair(&tiny(&format!("{model}/{name}{ending}")), &["--tensor-parallel", ranks]).await;
            let mut client = router.inference().await;
            let models = client.list_models(ListModelsRequest {}).await.unwrap().into_inner().models;
            assert_eq!(models[0].name, name);
            let messages =
                TokenizeRequest { messages: request.messages.clone(), ..TokenizeRequest::default() };
            let prompt = client.tokenize(messages).await.unwrap().into_inner().text;
            assert_eq!(prompt, "<|im_start|>user\nHello there<|im_end|>\n<|im_start|>assistant\n");
            let tokens = router.complete(request.clone()).await.unwrap().choices.remove(0).token_ids;
            results.push((tokens, score_error(&router, model).await));
        }
        let (tokens, error) = &results[0];
        assert!(tokens.len() == 24 && *error < 0.08, "{name}: {results:?}");
        assert_eq!(results[0], results[1], "{name}");
    }
}

#[tokio::test]
async fn every_published_format_is_scored_as_transformers_scores_its_unpacked_weights() {
    let mut errors = Vec::new();
    for model in QUANTIZED {
        let (router, _worker) = pair(&tiny(model), &[]).await;
        errors.push((model, score_error(&router, model).await));
    }
    assert!(errors.iter().all(|&(_, error)| error < 0.04), "{errors:?}");
}

#[tokio::test]
async fn the_weights_encoding_is_in_the_revision_and_that_of_kv_only_in_the_fingerprint() {
    let identity = async |flags: &[&str]| {
        let hello = Link::dial(&Server::worker(&tiny("llama"), flags).await).await.hello;
        (hello.card.revision, hello.fingerprint)
    };
    let plain = identity(&[]).await;
    let (weights, kv) = (identity(&["--quantize=int8"]).await, identity(&["--kv-bits=8"]).await);
    assert!(weights.0 != plain.0 && weights.1 != plain.1);
    assert!(kv.0 == plain.0 && kv.1 != plain.1);
}
