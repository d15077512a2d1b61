//! Log-probs after the temperature and the filters.

use baton_core::{Filters, ModelDefaults, Task};
use baton_proto::link::Version;
use baton_proto::v1::{self, GenerateRequest, Sampling, ScoreRequest};
use futures::TryStreamExt;
use serde_json::json;
use tonic::{Code, Status};

use crate::openai::{CHAT, TEXT_ROUTE, call, chat, last_generation};
use crate::support::model::{letters, processed_logprob};
use crate::support::{FakeWorker, TestRouter, check_error, request, until};

/// Tokens that are no letters, which the fake model's `top_k` rules out.
const PROMPT: [u32; 3] = [9, 10, 11];

fn rollout(sampling: Sampling) -> GenerateRequest {
    GenerateRequest {
        prompt_token_ids: PROMPT.into(),
        max_tokens: Some(4),
        sampling: Some(sampling),
        processed_logprobs: true,
        ..Default::default()
    }
}

fn scoring(output: &[u32], sampling: Sampling) -> ScoreRequest {
    ScoreRequest {
        prompt_token_ids: [&PROMPT, output].concat(),
        sampling: Some(sampling),
        processed_logprobs: true,
        ..Default::default()
    }
}

async fn score(router: &TestRouter, request: ScoreRequest) -> Result<Vec<f32>, Status> {
    let scores: Vec<_> = router.client().score(request).await?.into_inner().try_collect().await?;
    Ok(scores.into_iter().filter_map(|score| Some(score.token?.logprob)).collect())
}

#[tokio::test]
async fn score_resolves_its_filters_as_generate_does() {
    let defaults =
        ModelDefaults { temperature: Some(0.6), top_k: Some(20), top_p: Some(0.95), ..Default::default() };
    let worker = FakeWorker::with(|state| state.card.defaults = defaults);
    let router = TestRouter::start(&[&worker]).await;
    let filters = |temperature, top_k, top_p, min_p| Filters { temperature, top_k, top_p, min_p };
    let unset = Sampling::default;
    for (sampling, expected) in [
        (unset(), filters(0.6, 20, 0.95, 0.0)),
        (
            Sampling { temperature: Some(1.5), min_p: Some(0.1), seed: Some(7), ..unset() },
            filters(1.5, 20, 0.95, 0.1),
        ),
        (Sampling { ignore_model_defaults: true, ..unset() }, filters(1.0, 0, 1.0, 0.0)),
        (Sampling { top_p: Some(0.0), ..unset() }, filters(0.0, 20, 1.0, 0.0)),
    ] {
        let choice = router.generate(rollout(sampling.clone())).await.choices.remove(0);
        assert_eq!(last_generation(&worker).sampling.filters(), expected);
        let drawn: Vec<_> = choice.logprobs.iter().map(|token| token.logprob).collect();
        assert_eq!(drawn[0], processed_logprob(choice.tokens[0], PROMPT.len(), expected));

        let scored = score(&router, scoring(&choice.tokens, sampling)).await.unwrap();
        assert!(
            matches!(worker.last_job().task, Task::Score(scoring) if scoring.processed == Some(expected))
        );
        assert_eq!(scored[PROMPT.len() - 1..], drawn);
        assert_eq!(scored[0] == f32::NEG_INFINITY, expected.top_k > 0);
    }
}

#[tokio::test]
async fn what_cannot_be_processed_is_refused_by_name() {
    let worker = FakeWorker::with(|state| state.card.defaults.repetition_penalty = Some(1.1));
    let router = TestRouter::start(&[&worker]).await;
    let plain = || Sampling { repetition_penalty: Some(1.0), ..Default::default() };
    let with = |sampling| scoring(&[], sampling);
    score(&router, with(plain())).await.unwrap();
    for (request, words) in [
        (with(Sampling::default()), "sampling.repetition_penalty is 1.1 by the model's default"),
        (with(Sampling { frequency_penalty: Some(1.0), ..plain() }), "sampling.frequency_penalty is set"),
        (with(Sampling { logit_bias: [(9, 1.0)].into(), ..plain() }), "sampling.logit_bias is set"),
        (with(Sampling { allowed_token_ids: vec![9], ..plain() }), "sampling.allowed_token_ids is set"),
        (with(Sampling { temperature: Some(f32::NAN), ..plain() }), "temperature is NaN"),
        (with(Sampling { top_p: Some(1.5), ..plain() }), "top_p is 1.5"),
        (ScoreRequest { processed_logprobs: false, ..with(plain()) }, "applies to processed_logprobs only"),
    ] {
        check_error(
            &score(&router, request).await.unwrap_err(),
            Code::InvalidArgument,
            "INVALID_REQUEST",
            words,
        );
    }
    let refusal = router.refusal(rollout(Sampling { adaptive: true, ..plain() })).await;
    check_error(&refusal, Code::InvalidArgument, "INVALID_REQUEST", "adaptive");
}

#[tokio::test]
async fn older_workers_are_named_as_the_cause_at_once() {
    let worker = FakeWorker::with(|state| state.version = Version::PEER_FETCH);
    let router = TestRouter::start(&[&worker]).await;
    let of_score = score(&router, scoring(&[], Sampling::default())).await.unwrap_err();
    for refusal in [router.refusal(rollout(Sampling::default())).await, of_score] {
        check_error(&refusal, Code::Unavailable, "UNAVAILABLE", "processed_logprobs needs version 5");
    }
    router.generate(GenerateRequest { logprobs: true, ..request(1) }).await;
}

#[tokio::test]
async fn best_of_keeps_the_choices_that_were_likeliest_to_be_drawn() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let complete = async |n, best_of| {
        let request =
            GenerateRequest { n, best_of, ..rollout(Sampling { seed: Some(0), ..Default::default() }) };
        router.client().complete(request).await.unwrap().into_inner().choices
    };
    let sum = |choice: &v1::Choice| choice.logprobs.iter().map(|token| f64::from(token.logprob)).sum::<f64>();
    let mut all = complete(Some(5), None).await;
    all.sort_by(|one, other| sum(other).total_cmp(&sum(one)));
    assert_eq!(complete(Some(2), Some(5)).await, all[..2]);
}

#[tokio::test]
async fn a_resumed_choice_has_no_sum_if_its_tokens_do_not_come_again() {
    let worker = FakeWorker::with(|state| state.steps = Some(2));
    let router = TestRouter::start(&[&worker]).await;
    let asked = rollout(Sampling { seed: Some(0), ..Default::default() });
    let mut reader = router.open(asked.clone()).await.unwrap();
    reader.read(2).await;
    drop(reader.stream);
    until(async || worker.jobs() == 0).await;

    // Only the replay follows this script.
    worker.state().script = Some("axe");
    let end_script = async {
        until(async || worker.jobs() == 1).await;
        worker.state().script = None;
        worker.run_freely();
    };
    let (resumed, ()) = tokio::join!(router.resume(&asked, reader.transcript), end_script);
    let choice = resumed.finish().await.choices.remove(0);
    assert_eq!((choice.tokens, choice.finished.unwrap().logprob), (letters(0, 0, 4), None));
}

#[tokio::test]
async fn http_takes_vllms_mode_and_writes_minus_infinity_as_a_number() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let text = async |prompt: Vec<u32>, max_tokens: u32| {
        let body = json!({
            "prompt": prompt, "max_tokens": max_tokens, "echo": max_tokens == 0,
            "logprobs_mode": "processed_logprobs", "temperature": 0.5, "top_k": 5, "seed": 0,
        });
        let reply = call(&router, TEXT_ROUTE, body).await.json(200);
        reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().clone()
    };
    let drawn = text(PROMPT.into(), 4).await;
    let scored = text([PROMPT.into(), letters(0, 0, 4)].concat(), 0).await;
    assert_eq!(scored[..3], [json!(null), json!(-9999.0), json!(-9999.0)]);
    assert_eq!((drawn.len(), &scored[3..]), (4, &drawn[..]));

    let mode = |mode: &str| chat(json!({ "logprobs_mode": mode, "max_tokens": 1 }));
    let reply = call(&router, CHAT, mode("processed_logprobs")).await.json(200);
    assert!(last_generation(&worker).processed_logprobs);
    assert!(reply["choices"][0]["logprobs"]["content"][0]["logprob"].is_number());
    call(&router, CHAT, mode("raw_logprobs")).await.json(200);
    assert!(!last_generation(&worker).processed_logprobs);
    assert_eq!(call(&router, CHAT, mode("raw_logits")).await.json(400)["error"]["param"], "logprobs_mode");

    let body = json!({ "input": "Hi", "max_output_tokens": 1, "logprobs_mode": "processed_logprobs" });
    let reply = call(&router, "POST /v1/responses", body).await.json(200);
    assert!(last_generation(&worker).processed_logprobs);
    assert!(reply["output"][0]["content"][0]["logprobs"][0]["logprob"].is_number());
}
