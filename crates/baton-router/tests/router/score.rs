use baton_core::Task;
use baton_proto::v1;
use baton_proto::v1::inference_client::InferenceClient;
use baton_router::TenantConfig;
use futures::TryStreamExt;
use tonic::Code;

use crate::support::model::{encode, logits, logprob};
use crate::support::{FakeWorker, TestRouter, check_error, config, request, soon, until};

#[tokio::test]
async fn score_reports_each_position_from_the_first_that_is_asked_for() {
    let worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let text = "Hello, world";
    let tokens = encode("Hello, world");
    for first_position in [0, 1, 5, tokens.len() as u32] {
        let request = v1::ScoreRequest {
            prompt: Some(text.into()),
            first_position,
            top_logprobs: 2,
            ..Default::default()
        };
        let scores: Vec<_> =
            router.client().score(request).await.unwrap().into_inner().try_collect().await.unwrap();
        let own = |at: usize| tokens.get(at).map(|&token| (token, logprob(token, at)));
        let expected: Vec<_> =
            (first_position.max(1) as usize..=tokens.len()).map(|at| (at, own(at), 2, 0)).collect();
        let parts = |score: v1::ScoreResponse| {
            let own = score.token.map(|token| (token.token_id, token.logprob));
            (score.position as usize, own, score.top.len(), score.logits.len())
        };
        assert_eq!(scores.into_iter().map(parts).collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn raw_logits_are_computed_in_windows_as_the_caller_reads() {
    // The router sizes a window by the vocabulary, which here makes it 255 positions.
    const POSITIONS: u32 = 257;
    // The connection takes two frames, or some 40 positions, ahead of its caller. So the check comes while far more
    // than that is left of the first window.
    const CHECKED_AT: u32 = 128;
    let worker = FakeWorker::with(|state| state.card.vocab_size = 1 << 14);
    // Enough for the prompt once, and not for both windows' prefixes.
    let default_tenant = TenantConfig::default().with_tokens_per_minute(u64::from(POSITIONS) + 1);
    let router = TestRouter::with(changed!(config(&[&worker]), default_tenant)).await;
    let windows =
        || worker.state().starts.iter().filter(|(_, job)| matches!(job.task, Task::Score(_))).count();

    let narrow = router.endpoint.clone().initial_stream_window_size(4096).connect().await.unwrap();
    let prompt_token_ids = vec![9; POSITIONS as usize];
    let scoring = v1::ScoreRequest { prompt_token_ids, raw_logits: true, ..Default::default() };
    let mut scores = InferenceClient::new(narrow).score(scoring).await.unwrap().into_inner();
    for position in 1..=POSITIONS {
        let score = soon(scores.message()).await.unwrap().unwrap();
        assert_eq!((score.position, score.token.is_some()), (position, position < POSITIONS));
        assert_eq!(score.logits, logits(position).flat_map(f32::to_le_bytes).collect::<Vec<_>>());
        if position == CHECKED_AT {
            // The link keeps its order, so once a later job is through it, the router has had the whole first window.
            until(async || worker.jobs() == 0).await;
            router.generate(v1::GenerateRequest { tenant: "other".into(), ..request(3) }).await;
            assert_eq!(windows(), 1);
        }
    }
    assert_eq!((scores.message().await.unwrap(), windows()), (None, 2));
}

#[tokio::test]
async fn embeddings_come_in_the_order_of_their_inputs_within_the_tenants_concurrency() {
    let worker = FakeWorker::start();
    let tenants = [("small".to_owned(), TenantConfig::default().with_max_concurrent(2))].into();
    let router = TestRouter::with(changed!(config(&[&worker]), tenants)).await;
    let embed = |tenant: &str, mean_pooling| v1::EmbedRequest {
        inputs: (1..=100).map(|length| "q".repeat(length)).collect(),
        tenant: tenant.into(),
        mean_pooling,
        ..Default::default()
    };
    for (tenant, mean) in [("", false), ("small", true)] {
        let reply = soon(router.client().embed(embed(tenant, mean))).await.unwrap().into_inner();
        let expected = (1..=100u8).map(|length| v1::Embedding { values: vec![length.into(), mean.into()] });
        assert_eq!((reply.embeddings, reply.prompt_tokens), (expected.collect(), 5050));
    }

    worker.allow(0);
    let generation = || router.open(v1::GenerateRequest { tenant: "small".into(), ..request(9) });
    let _open = (generation().await.unwrap(), generation().await.unwrap());
    let refusal = router.client().embed(embed("small", false)).await.unwrap_err();
    check_error(&refusal, Code::ResourceExhausted, "QUOTA", "\"small\"");
}
