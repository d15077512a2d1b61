use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{self, GenerateRequest};
use baton_router::TenantConfig;
use tonic::Code;

use crate::support::model::{encode, letters};
use crate::support::{
    FakeWorker, Reader, TestRouter, Transcript, check_error, config, message, request, until,
};

/// Breaks the stream after each number of steps, the last included, and resumes it on another router.
async fn check_every_break(worker: FakeWorker, request: GenerateRequest) {
    let first = TestRouter::start(&[&worker]).await;
    let second = TestRouter::start(&[&worker]).await;
    let whole = first.generate(request.clone()).await;
    let lengths = || whole.choices.iter().map(|choice| choice.tokens.len());
    for steps in 0..=lengths().max().unwrap() {
        worker.allow(steps);
        let mut reader = first.open(request.clone()).await.unwrap();
        reader.read(lengths().map(|length| length.min(steps)).sum()).await;
        drop(reader.stream);
        worker.run_freely();

        let resumed = second.resume(&request, reader.transcript).await.finish().await;
        assert_eq!(resumed.choices, whole.choices, "after {steps} steps");
        let counts = |summary: &v1::Summary| {
            (summary.completion_tokens, summary.reasoning_tokens, summary.fingerprint.clone())
        };
        assert_eq!(counts(resumed.summary()), counts(whole.summary()), "after {steps} steps");
        until(async || worker.jobs() == 0).await;
    }
}

#[tokio::test]
async fn choices_with_stops_and_logprobs_resume_at_any_token() {
    let stop = vec!["jk".into(), "defz".into(), "vwx".into()];
    check_every_break(
        FakeWorker::start(),
        GenerateRequest { n: Some(3), top_logprobs: 1, stop, ..request(9) },
    )
    .await;
}

#[tokio::test]
async fn processed_logprobs_under_a_penalty_resume_at_any_token() {
    let sampling = v1::Sampling { seed: Some(0), presence_penalty: Some(0.5), ..Default::default() };
    let request = GenerateRequest {
        n: Some(3),
        stop: vec!["jk".into()],
        min_tokens: 3,
        processed_logprobs: true,
        sampling: Some(sampling),
        ..request(6)
    };
    check_every_break(FakeWorker::start(), request).await;
}

#[tokio::test]
async fn reasoning_split_characters_and_tool_calls_resume_at_any_token() {
    let script = "<think>ÿ</think>Ω<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call>";
    let tools = vec![v1::Tool { name: "f".into(), ..Default::default() }];
    let chat = Some(v1::ChatOptions { tools, ..Default::default() });
    let request =
        GenerateRequest { prompt: None, messages: vec![message("user", "Go")], chat, ..request(99) };
    check_every_break(FakeWorker::with(|state| state.script = Some(script)), request).await;
}

#[tokio::test]
async fn reasoning_that_never_closes_resumes_at_any_token() {
    check_every_break(FakeWorker::with(|state| state.script = Some("<think>hm")), request(99)).await;
}

#[tokio::test]
async fn the_token_pins_the_seed_the_defaults_and_the_context_limit() {
    let mut worker = FakeWorker::with(|state| {
        state.steps = Some(3);
        state.pool_tokens = 32;
        state.card.defaults.top_k = Some(20);
    });
    let request = GenerateRequest { prompt: Some("Hello".into()), ..Default::default() };
    let first = TestRouter::with(changed!(config(&[&worker]), shutdown_grace_seconds: 0.0)).await;
    let mut reader = first.open(request.clone()).await.unwrap();
    reader.read(3).await;
    first.shutdown.cancel();
    check_error(&reader.read_all().await.unwrap_err(), Code::Unavailable, "UNAVAILABLE", "with resume");
    first.serving.await.unwrap().unwrap();

    worker.restart(|state| state.card.defaults.top_k = Some(50));
    let started = reader.transcript.started().clone();
    let resumed =
        TestRouter::start(&[&worker]).await.resume(&request, reader.transcript).await.finish().await;
    assert_eq!(resumed.started(), &started);
    assert_eq!(resumed.choices[0].tokens, letters(started.seed, 0, 32 - encode("Hello").len()));
    let baton_core::Task::Generate(generation) = worker.last_job().task else { panic!() };
    assert_eq!(generation.sampling.top_k, 20);
}

#[tokio::test]
async fn a_resume_that_does_not_match_says_what_differs() {
    let mut worker = FakeWorker::start();
    let router = TestRouter::start(&[&worker]).await;
    let (again, _) = router.generate(request(3)).await.resumed(&request(3));
    fn received(request: &mut GenerateRequest) -> &mut Vec<v1::Received> {
        &mut request.resume.as_mut().unwrap().choices
    }
    let mismatch = (Code::FailedPrecondition, "RESUME_MISMATCH");
    let invalid = (Code::InvalidArgument, "INVALID_REQUEST");
    type Edit = fn(&mut GenerateRequest);
    let cases: [(Edit, _, _); 7] = [
        (|r| r.prompt = Some("Bye".into()), mismatch, "the prompt is not"),
        (|r| r.max_tokens = Some(9), mismatch, "the settings are not"),
        (|r| r.sampling.as_mut().unwrap().seed = Some(1), mismatch, "sampling.seed is 1"),
        (|r| received(r).push(Default::default()), mismatch, "resume.choices has 2 entries, and n is 1"),
        (|r| received(r)[0].token_ids.push(9), mismatch, "resume.choices[0] has 4 tokens"),
        (|r| received(r)[0].token_ids[0] = 448, invalid, "resume holds the token id 448"),
        (|r| received(r)[0].unmask_steps.push(1), invalid, "resume.choices[0].unmask_steps is set"),
    ];
    for (edit, (code, reason), words) in cases {
        let mut request = again.clone();
        edit(&mut request);
        check_error(&router.refusal(request).await, code, reason, words);
    }

    let other_terms =
        GenerateRequest { model: "tiny".into(), priority: 3, explain: true, sampling: None, ..again.clone() };
    assert_eq!(router.generate(other_terms).await.summary().completion_tokens, 3);

    worker.restart(|state| state.card.revision = "two".into());
    until(async || worker.state().fetches == 1).await;
    router.until_linked(1).await;
    check_error(&router.refusal(again).await, mismatch.0, mismatch.1, "revision \"one\"");
}

#[tokio::test]
async fn a_caller_that_stops_reading_is_dropped_and_can_resume() {
    // It stops short of the end, so its job goes only once the router has dropped the caller.
    let worker = FakeWorker::with(|state| state.steps = Some(499));
    let router = TestRouter::with(changed!(config(&[&worker]), max_backlog_tokens: 128)).await;
    let narrow = router.endpoint.clone().initial_stream_window_size(512).connect().await.unwrap();
    let request = GenerateRequest { n: Some(4), ..request(500) };
    let stream = InferenceClient::new(narrow).generate(request.clone()).await.unwrap().into_inner();
    until(async || worker.jobs() == 0).await;
    worker.run_freely();

    let mut reader = Reader { stream, transcript: Transcript::default() };
    check_error(&reader.read_all().await.unwrap_err(), Code::Unavailable, "SLOW_CALLER", "128 tokens behind");
    let resumed =
        TestRouter::start(&[&worker]).await.resume(&request, reader.transcript).await.finish().await;
    for (index, choice) in (0..).zip(resumed.choices) {
        assert_eq!(choice.tokens, letters(0, index, 500));
    }
}

#[tokio::test]
async fn a_resume_is_not_refused_for_the_quota_that_its_own_log_probs_took() {
    let worker = FakeWorker::start();
    let mut asked = GenerateRequest { prompt: None, prompt_token_ids: vec![9; 3010], ..Default::default() };
    asked.max_tokens = Some(4);
    asked.logprobs = true;
    let first = TestRouter::start(&[&worker]).await;
    worker.allow(2);
    let mut reader = first.open(asked.clone()).await.unwrap();
    reader.read(2).await;
    drop(reader.stream);
    worker.run_freely();

    let default_tenant = TenantConfig::default().with_tokens_per_minute(6000);
    let second = TestRouter::with(changed!(config(&[&worker]), default_tenant)).await;
    assert_eq!(second.resume(&asked, reader.transcript).await.finish().await.choices[0].tokens.len(), 4);
}
