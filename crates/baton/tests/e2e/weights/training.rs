//! The loop of `examples/train.py`, with made-up weights in place of its gradient.

use baton_proto::v1::*;
use tonic::Code;

use super::{Sources, request};
use crate::caller::seeded;
use crate::process::{Server, serve_command, tiny};

#[tokio::test]
async fn score_repeats_the_processed_logprobs_of_each_steps_rollouts() {
    let sources = Sources::new();
    let server =
        Server::start(&mut serve_command(&["--model", &tiny("llama"), "--workers=2", &sources.allow()]))
            .await;
    let sampling =
        Sampling { temperature: Some(0.7), top_k: Some(40), top_p: Some(0.9), ..seeded(5).unwrap() };
    let rollout = |model, revision: &str| GenerateRequest {
        revision: revision.into(),
        sampling: Some(sampling.clone()),
        n: Some(3),
        processed_logprobs: true,
        ..request(model, 20)
    };
    let mut last_revision = None::<String>;
    let mut last_choices = Vec::new();
    for (step, model) in ["policy", "policy", "llama", "llama"].into_iter().enumerate() {
        let revision = match model {
            "llama" => server.update(&sources.checkpoint(step)).await.unwrap().revision,
            _ => server.add_adapter(model, &sources.adapter(step)).await.unwrap().revision,
        };
        let answer = server.answer(rollout(model, &revision)).await;
        assert_eq!(answer.revision, revision);
        assert_ne!(answer.choices, last_choices);

        let prompt = rollout(model, "").prompt_token_ids;
        for choice in &answer.choices {
            let scoring = ScoreRequest {
                model: model.into(),
                revision: revision.clone(),
                prompt_token_ids: [&prompt[..], &choice.token_ids].concat(),
                first_position: prompt.len() as u32,
                ..ScoreRequest::default()
            };
            let processed = ScoreRequest {
                processed_logprobs: true,
                sampling: Some(sampling.clone()),
                ..scoring.clone()
            };
            let logprobs = async |request| -> Vec<f32> {
                server
                    .score(request)
                    .await
                    .into_iter()
                    .filter_map(|score| Some(score.token?.logprob))
                    .collect()
            };
            let drawn: Vec<f32> = choice.logprobs.iter().map(|token| token.logprob).collect();
            assert_eq!(logprobs(processed).await, drawn, "step {step}");
            assert_ne!(logprobs(scoring).await, drawn, "step {step}");
        }

        if let Some(stale) = last_revision.replace(revision) {
            let refusal = server.complete(rollout(model, &stale)).await.unwrap_err();
            assert_eq!(refusal.code(), Code::FailedPrecondition, "step {step}");
        }
        last_choices = answer.choices;
    }
}
