//! Calls that name an adapter as their model.

use baton_proto::v1::{self, GenerateRequest};
use futures::TryStreamExt;
use serde_json::json;
use tonic::Code;

use crate::openai::call;
use crate::pins::{calls_of_every_route, served_by};
use crate::support::{FakeWorker, TestRouter, adapter, check_error, request, until};

const SOURCE: &str = "/adapters/first";
const OTHER_SOURCE: &str = "/adapters/second";

fn of(model: &str) -> GenerateRequest {
    GenerateRequest { model: model.into(), ..request(6) }
}

/// A router whose fleet has the adapter `tuned`, and the revision of that.
async fn tuned(worker: &FakeWorker) -> (TestRouter, String) {
    let router = TestRouter::start(&[worker]).await;
    router.add_adapter("tuned", SOURCE).await.unwrap();
    (router, format!("one+{}", adapter(SOURCE).digest))
}

#[track_caller]
fn check_every_job_had(worker: &FakeWorker, source: &str) {
    let starts = std::mem::take(&mut worker.state().starts);
    assert!(!starts.is_empty());
    assert!(starts.iter().all(|(_, job)| job.adapter == Some(adapter(source))), "{starts:?}");
}

#[tokio::test]
async fn every_rpc_takes_an_adapter_and_names_its_revision() {
    let worker = FakeWorker::start();
    let (router, revision) = tuned(&worker).await;
    let mut client = router.client();
    let model = || "tuned".to_owned();
    let prompt = || Some("Hi".to_owned());

    let started = router.generate(of("tuned")).await.started.unwrap();
    assert_eq!((started.model, &started.revision), (model(), &revision));
    let best_of = GenerateRequest { best_of: Some(2), ..of("tuned") };
    assert_eq!(client.complete(best_of).await.unwrap().into_inner().started.unwrap().revision, revision);
    let score = v1::ScoreRequest { model: model(), prompt: prompt(), ..Default::default() };
    let scores: Vec<_> = client.score(score).await.unwrap().into_inner().try_collect().await.unwrap();
    assert!(!scores.is_empty() && scores.iter().all(|score| score.revision == revision));
    let embed = v1::EmbedRequest { model: model(), inputs: vec!["a".into(); 2], ..Default::default() };
    assert_eq!(client.embed(embed).await.unwrap().into_inner().revision, revision);
    check_every_job_had(&worker, SOURCE);

    let tokenize = v1::TokenizeRequest { model: model(), prompt: prompt(), ..Default::default() };
    assert_eq!(client.tokenize(tokenize).await.unwrap().into_inner().revision, revision);
    let detokenize = v1::DetokenizeRequest { model: model(), ..Default::default() };
    assert_eq!(client.detokenize(detokenize).await.unwrap().into_inner().revision, revision);

    let models = client.list_models(v1::ListModelsRequest {}).await.unwrap().into_inner().models;
    let listed: Vec<_> =
        models.iter().map(|model| [&model.name, &model.base_model, &model.revision]).collect();
    assert_eq!(listed, [["tiny", "", "one"], ["tuned", "tiny", revision.as_str()]]);

    assert_eq!(router.generate(of("")).await.started().model, "tiny");
    assert_eq!(worker.last_job().adapter, None);
    let metrics = router.get("/metrics").await.1;
    assert!(metrics.contains("model=\"tiny\"") && !metrics.contains("tuned"));
}

#[tokio::test]
async fn each_generation_of_a_session_has_its_own_model() {
    let worker = FakeWorker::start();
    let (router, revision) = tuned(&worker).await;
    let (sender, requests) = futures::channel::mpsc::unbounded();
    let mut responses = router.client().session(requests).await.unwrap().into_inner();
    for (model, revision) in [("tuned", revision.as_str()), ("tiny", "one")] {
        let action = Some(v1::session_request::Action::Generate(of(model)));
        sender.unbounded_send(v1::SessionRequest { id: model.into(), action }).unwrap();
        let started = loop {
            if let Some(v1::session_response::Outcome::Response(response)) =
                responses.message().await.unwrap().unwrap().outcome
                && let Some(v1::generate_response::Event::Started(started)) = response.event
            {
                break started;
            }
        };
        assert_eq!([started.model, started.revision], [model, revision]);
    }
}

#[tokio::test]
async fn every_route_takes_an_adapter_and_names_it_back() {
    let worker = FakeWorker::start();
    let (router, revision) = tuned(&worker).await;
    for (route, body) in calls_of_every_route(json!({ "model": "tuned" })) {
        let reply = call(&router, route, &body).await;
        let served = served_by(&reply);
        assert_eq!(served["revision"], revision, "{route} {body}");
        assert!(served.get("model").is_none_or(|model| model == "tuned"), "{route} {body}");
    }
    check_every_job_had(&worker, SOURCE);

    let listed = call(&router, "GET /v1/models", "").await.json(200);
    let family = |model: &serde_json::Value| json!([model["id"], model["parent"], model["root"]]);
    let families: Vec<_> = listed["data"].as_array().unwrap().iter().map(family).collect();
    assert_eq!(families, [json!(["tiny", null, "tiny"]), json!(["tuned", "tiny", "tiny"])]);
    assert!(!listed.to_string().contains(SOURCE));
    assert_eq!(call(&router, "GET /v1/models/tuned", "").await.json(200)["revision"], revision);
}

#[tokio::test]
async fn the_fingerprint_changes_with_the_adapter_unless_it_is_empty() {
    let fingerprints = async |of_worker: &str| {
        let worker = FakeWorker::with(|state| state.fingerprint = of_worker.into());
        let (router, _) = tuned(&worker).await;
        router.add_adapter("alias", SOURCE).await.unwrap();
        router.add_adapter("other", OTHER_SOURCE).await.unwrap();
        let mut shown = Vec::new();
        for model in ["tiny", "tuned", "alias", "other"] {
            let transcript = router.generate(of(model)).await;
            assert_eq!(transcript.started().fingerprint, transcript.summary().fingerprint);
            shown.push(transcript.summary().fingerprint.clone());
        }
        <[String; 4]>::try_from(shown).unwrap()
    };
    let [base, tuned, alias, other] = fingerprints("same").await;
    assert_eq!((base.as_str(), &alias), ("same", &tuned));
    assert!(!tuned.is_empty() && tuned != base && tuned != other);
    assert_ne!(fingerprints("different").await[1], tuned);
    assert_eq!(fingerprints("").await, [""; 4]);
}

#[tokio::test]
async fn a_stream_resumes_on_its_own_adapter_after_the_name_is_replaced_and_removed() {
    let worker = FakeWorker::start();
    let (router, revision) = tuned(&worker).await;
    let asked = GenerateRequest { logprobs: true, ..of("tuned") };
    let whole = router.generate(asked.clone()).await;
    worker.allow(3);
    let mut reader = router.open(asked.clone()).await.unwrap();
    reader.read(3).await;
    drop(reader.stream);
    until(async || worker.jobs() == 0).await;
    worker.run_freely();

    let check_resume = async || {
        let resumed = router.resume(&asked, reader.transcript.clone()).await.finish().await;
        assert_eq!([&resumed.started().model, &resumed.started().revision], ["tuned", revision.as_str()]);
        assert_eq!(resumed.choices, whole.choices);
        assert_eq!(resumed.summary().fingerprint, whole.summary().fingerprint);
        check_every_job_had(&worker, SOURCE);
    };
    router.add_adapter("tuned", OTHER_SOURCE).await.unwrap();
    check_resume().await;
    router.remove_adapter("tuned").await.unwrap();
    check_resume().await;
    check_error(&router.refusal(of("tuned")).await, Code::NotFound, "MODEL_NOT_FOUND", "tuned");
}

#[tokio::test]
async fn a_stream_does_not_resume_on_other_weights_than_its_own() {
    let worker = FakeWorker::start();
    let (router, _) = tuned(&worker).await;
    let again = async |model: &str| router.generate(of(model)).await.resumed(&of(model)).0;
    let of_base = again("tiny").await;
    let of_adapter = again("tuned").await;

    let elsewhere = FakeWorker::start();
    let other_router = TestRouter::start(&[&elsewhere]).await;
    other_router.add_adapter("tuned", OTHER_SOURCE).await.unwrap();
    for (router, request) in [
        (&router, GenerateRequest { model: "tuned".into(), ..of_base }),
        (&router, GenerateRequest { model: "tiny".into(), ..of_adapter.clone() }),
        (&other_router, of_adapter),
    ] {
        check_error(&router.refusal(request).await, Code::FailedPrecondition, "RESUME_MISMATCH", "revision");
    }
}

#[tokio::test]
async fn an_adapter_that_no_worker_can_read_is_not_worth_a_retry() {
    let mut worker = FakeWorker::start();
    let (router, _) = tuned(&worker).await;
    worker.restart(|state| state.unreadable = vec![SOURCE]);
    until(async || worker.state().adapters.contains_key("tuned")).await;
    let status = router.refusal(of("tuned")).await;
    check_error(&status, Code::FailedPrecondition, "BAD_SOURCE", "the router's log has the cause");
    assert!(!status.message().contains(SOURCE), "{status}");
    let refusal = call(&router, "POST /v1/completions", json!({ "model": "tuned", "prompt": "Hi" })).await;
    assert_eq!(refusal.json(424)["error"]["code"], "bad_source");
    assert!(!refusal.body.contains(SOURCE), "{}", refusal.body);
}
