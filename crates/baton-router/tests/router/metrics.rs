use baton_core::{Error, Reason};
use baton_proto::v1::GenerateRequest;

use crate::support::{FakeWorker, TestRouter, request, until};

/// Waits for each of `series`, which is written without its prefix and its model label.
pub(crate) async fn check_metrics(router: &TestRouter, series: &[&str]) {
    for series in series {
        until(async || {
            let text =
                router.get("/metrics").await.1.replace("model=\"tiny\",", "").replace("{model=\"tiny\"}", "");
            text.lines().any(|line| line.strip_prefix("baton_router_") == Some(series))
        })
        .await;
    }
}

#[tokio::test]
async fn metrics_follow_requests_through_the_queue_a_hand_off_and_every_outcome() {
    let mut worker = FakeWorker::with(|state| (state.steps, state.full) = (Some(0), true));
    let router = TestRouter::start(&[&worker]).await;
    check_metrics(&router, &["ready_workers 1", "handoffs_total 0", r#"refusals_total{reason="QUOTA"} 0"#])
        .await;
    let long = || GenerateRequest { prompt: Some("q".repeat(20)), ..request(4) };
    let kept = tokio::spawn(router.open(long()));
    let dropped = tokio::spawn(router.open(long()));
    check_metrics(&router, &[r#"queued_requests{priority="standard"} 2"#, "backlog_requests 2"]).await;

    let model = router.fleet().await.models.remove(0);
    assert_eq!((&*model.name, model.queued_standard, model.running, model.first_token), ("tiny", 2, 0, None));

    worker.state().full = false;
    let mut kept = kept.await.unwrap().unwrap();
    let dropped = dropped.await.unwrap().unwrap();
    check_metrics(&router, &[r#"queued_requests{priority="standard"} 0"#, "backlog_requests 2"]).await;
    drop(dropped);
    until(async || worker.jobs() == 1).await;
    worker.allow(1);
    kept.read(1).await;
    worker.crash();
    check_metrics(&router, &["ready_workers 0", r#"queued_requests{priority="standard"} 1"#]).await;
    worker.restart(|_| {});
    kept.finish().await;

    for reason in [Reason::InvalidRequest, Reason::ContextTooLong, Reason::Internal] {
        worker.state().failure = Some(Error::new(reason, "no"));
        router.refusal(request(1)).await;
    }
    router.refusal(GenerateRequest { model: "made up".into(), ..request(1) }).await;
    let totals = [
        r#"requests_total{outcome="ok"} 1"#,
        r#"requests_total{outcome="cancelled"} 1"#,
        r#"requests_total{outcome="caller_error"} 2"#,
        r#"requests_total{outcome="error"} 1"#,
        r#"refusals_total{reason="MODEL_NOT_FOUND"} 1"#,
        r#"refusals_total{reason="INVALID_REQUEST"} 0"#,
        "handoffs_total 1",
        "prompt_tokens_total 40",
        "cached_tokens_total 16",
        "output_tokens_total 4",
        r#"time_to_first_token_seconds_count{priority="standard"} 1"#,
        "time_between_tokens_seconds_count 3",
        r#"queue_seconds_count{priority="standard"} 2"#,
        r#"queued_requests{priority="standard"} 0"#,
        "backlog_requests 0",
        "caller_memory_bytes 0",
    ];
    check_metrics(&router, &totals).await;
    assert!(!router.get("/metrics").await.1.contains("made up"));
    let model = router.fleet().await.models.remove(0);
    let samples = [model.first_token, model.per_token, model.queue].map(|latency| latency.unwrap().samples);
    assert_eq!((samples, model.output_tokens), ([1, 3, 2], 4));
}
