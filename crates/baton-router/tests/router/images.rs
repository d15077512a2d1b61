//! Images in the prompts of gRPC calls.

use baton_core::{JobSpec, Task};
use baton_proto::v1::content_part::Kind;
use baton_proto::v1::session_request::Action;
use baton_proto::v1::{self, GenerateRequest};
use futures::{TryStreamExt, stream};
use serde_json::Value;
use tonic::Code;

use crate::memory::held;
use crate::support::encoders::{
    asking, data_url, expected, files, ids, image, image_at, padded, picture, serving, text, turn,
};
use crate::support::{FakeWorker, TestRouter, check_error, config, message, until};

const MIB: usize = 1 << 20;

fn starts(job: &JobSpec) -> Vec<u32> {
    job.media.iter().flat_map(|item| &item.spans).map(|span| span.start).collect()
}

fn two_pictures() -> GenerateRequest {
    asking([
        text("One"),
        image(&picture("wide.png")),
        text("and two"),
        image(&picture("tall.png")),
        text("?"),
    ])
}

#[tokio::test]
async fn every_call_gives_images_the_tokens_and_spans_that_transformers_does() {
    for model in ["idefics3", "gemma3-images", "qwen3_vl"] {
        let (worker, router) = serving(model).await;
        let case = expected(model).remove(0);
        let part = |part: &Value| match part["file"].as_str() {
            Some(name @ "wide.png") => image(&picture(name)),
            Some(name) => image_at(data_url(&picture(name))),
            None => text(part["text"].as_str().unwrap()),
        };
        let message = |one: &Value| {
            turn(
                one["role"].as_str().unwrap(),
                Vec::from_iter(one["content"].as_array().unwrap().iter().map(part)),
            )
        };
        let messages: Vec<_> = case["messages"].as_array().unwrap().iter().map(message).collect();
        let request = GenerateRequest { messages: messages.clone(), ..asking([]) };
        let mut client = router.client();

        let summary = router.generate(request.clone()).await.summary.unwrap();
        assert_eq!(case["prompt_tokens"], summary.prompt_tokens, "{model}");
        client.complete(request.clone()).await.unwrap();
        let start = v1::SessionRequest { id: "a".into(), action: Some(Action::Generate(request)) };
        let session = client.session(stream::iter([start])).await.unwrap().into_inner();
        session.try_collect::<Vec<_>>().await.unwrap();
        let tokenized =
            client.tokenize(v1::TokenizeRequest { messages, ..Default::default() }).await.unwrap();
        assert_eq!(case["tokens"], Value::from(tokenized.into_inner().token_ids), "{model}");
        let listed = client.list_models(v1::ListModelsRequest {}).await.unwrap().into_inner().models;
        assert!(listed[0].takes_images);

        let tiles =
            case["tiles"].as_array().unwrap().iter().map(|tile| tile["start"].as_u64().unwrap() as u32);
        let tiles: Vec<_> = tiles.collect();
        assert_eq!(worker.state().starts.len(), 3);
        for (_, job) in &worker.state().starts {
            assert_eq!((&Value::from(ids(job)), &starts(job)), (&case["tokens"], &tiles), "{model}");
            assert_eq!(files(job), [picture("wide.png"), picture("tall.png")]);
        }
    }
}

#[tokio::test]
async fn the_same_image_is_a_hit_on_its_worker_and_another_is_not() {
    let workers = [(); 2].map(|()| {
        FakeWorker::with(|state| {
            state.serve("gemma3-images");
            state.cost.per_token = 1e-3;
        })
    });
    let router = TestRouter::start(&workers.each_ref()).await;
    let ask = async |name| {
        let request = GenerateRequest { explain: true, ..asking([image(&picture(name))]) };
        let transcript = router.generate(request).await;
        let chosen = transcript.started().candidates[0].clone();
        assert_eq!(chosen.cached_tokens, transcript.summary().cached_tokens);
        (chosen.worker, chosen.cached_tokens)
    };
    let (first, _) = ask("wide.png").await;
    assert_eq!(ask("wide.png").await, (first, 32));
    assert_eq!(ask("tall.png").await.1, 0);
    let prompts = workers.iter().flat_map(|worker| worker.state().starts.clone()).map(|(_, job)| job.prompt);
    assert!(prompts.collect::<Vec<_>>().is_sorted_by(|one, other| one == other), "only the pictures differ");
}

#[tokio::test]
async fn a_bad_image_is_refused_by_its_place_and_its_cause() {
    let worker = FakeWorker::with(|state| state.serve("qwen3_vl"));
    let limits = changed!(config(&[&worker]), max_images: 3, max_image_mib: 1, max_image_pixels: 10_000);
    let router = TestRouter::with(limits).await;
    let good = picture("tall.png");
    let half = padded(MIB / 2 + 1);
    let mut vast = picture("formats/transparent.gif");
    vast[6..10].copy_from_slice(&[101, 0, 100, 0]);
    let sourceless = v1::ContentPart { kind: Some(Kind::Image(v1::Image::default())) };
    for (parts, words) in [
        (vec![text("a"), image(b"%PDF-1.7")], "messages[1].parts[1]: the image is a PDF document"),
        (
            vec![image(&good), image(&good[..99])],
            "messages[1].parts[1]: the image is a PNG file that is cut off",
        ),
        (vec![image(b"")], "messages[1].parts[0]: the image is empty"),
        (vec![image(&vast)], "messages[1].parts[0]: the image has 101x100 pixels"),
        (vec![image_at("data:image/png;base64,!")], "messages[1].parts[0]: the image is not valid base64"),
        (vec![image_at("iVBORw0KGgo")], "messages[1].parts[0]: the image's URL is neither"),
        (vec![sourceless], "messages[1].parts[0] is an image with no data or url"),
        (vec![v1::ContentPart::default()], "messages[1].parts[0] is neither text nor an image"),
        (vec![image(&good); 4], "the request has 4 images; the router's --max-images allows 3"),
        (
            vec![image(&half), image_at(data_url(&half))],
            "messages[1].parts[1]: the image takes the request's",
        ),
    ] {
        let request =
            GenerateRequest { messages: vec![message("system", "Hi"), turn("user", parts)], ..asking([]) };
        check_error(&router.refusal(request).await, Code::InvalidArgument, "INVALID_REQUEST", words);
    }
    assert!(worker.state().starts.is_empty());
    router.generate(asking([image(&good), image(&half), image(&good)])).await;
    until(async || held(&router).await == 0).await;

    let text_only = FakeWorker::start();
    let router = TestRouter::start(&[&text_only]).await;
    let refusal = router.refusal(asking([image(&good)])).await;
    check_error(&refusal, Code::InvalidArgument, "INVALID_REQUEST", "tiny takes only text");
    router.generate(asking([text("a"), text("b")])).await;
    let of_parts = text_only.last_job().prompt;
    router.generate(GenerateRequest { messages: vec![message("user", "a\nb")], ..asking([]) }).await;
    assert_eq!(of_parts, text_only.last_job().prompt);
}

#[tokio::test]
async fn a_phones_photo_is_counted_once_while_it_runs_and_goes_with_a_hand_off() {
    let mut worker = FakeWorker::with(|state| {
        state.serve("qwen3_vl");
        state.steps = Some(2);
    });
    let router = TestRouter::start(&[&worker]).await;
    let photo = padded(10 * MIB);
    let mut reader = router.open(asking([image(&photo), text("What is this?")])).await.unwrap();
    reader.read(2).await;
    assert_eq!(held(&router).await / MIB, 10);
    worker.restart(|state| state.serve("qwen3_vl"));
    let transcript = reader.finish().await;
    assert_eq!((transcript.choices[0].text.as_str(), transcript.summary().handoffs), ("abcdef", 1));
    assert!(files(&worker.last_job()) == [photo]);
    until(async || held(&router).await == 0).await;

    let wordy = router.refusal(asking([image(&picture("tall.png")), text(&"q".repeat(8 * MIB))])).await;
    assert!(
        wordy.code() == Code::OutOfRange && wordy.message().contains("apart from any images"),
        "{wordy:?}"
    );
}

#[tokio::test]
async fn a_resume_needs_the_same_images_and_scores_its_tokens_with_them() {
    let (worker, router) = serving("gemma3-images").await;
    let wide = picture("wide.png");
    let tall = picture("tall.png");
    for processed_logprobs in [false, true] {
        let of = |part| GenerateRequest { logprobs: true, processed_logprobs, ..asking([part]) };
        let whole = router.generate(of(image(&wide))).await;
        let mut broken = whole.clone();
        broken.choices[0].tokens.truncate(2);

        let (other, _) = broken.clone().resumed(&of(image(&tall)));
        let refusal = router.refusal(other).await;
        check_error(&refusal, Code::FailedPrecondition, "RESUME_MISMATCH", "the images are not the first");

        worker.state().starts.clear();
        let resumed = router.resume(&of(image_at(data_url(&wide))), broken).await.finish().await;
        assert_eq!(resumed.choices[0].finished, whole.choices[0].finished);
        let jobs: Vec<_> = worker.state().starts.drain(..).map(|(_, job)| job).collect();
        assert_eq!((jobs.len(), matches!(jobs[0].task, Task::Score(_))), (2, !processed_logprobs));
        assert!(jobs.iter().all(|job| files(job) == [wide.clone()]));
    }
}

#[tokio::test]
async fn a_truncated_prompt_keeps_an_image_whole_or_not_at_all() {
    let (worker, router) = serving("idefics3").await;
    router.generate(two_pictures()).await;
    let whole = worker.last_job();
    let length = whole.prompt.len();
    for cut in 0..length {
        let truncate_prompt_tokens = Some((length - cut) as u32);
        router
            .generate(GenerateRequest { truncate_prompt_tokens, max_tokens: Some(1), ..two_pictures() })
            .await;
        let job = worker.last_job();
        let (dropped, mut kept): (Vec<_>, Vec<_>) =
            whole.media.iter().cloned().partition(|item| (item.spans[0].start as usize) < cut);
        let cut = dropped.last().map_or(cut, |item| cut.max(item.spans.last().unwrap().positions().end));
        kept.iter_mut().flat_map(|item| &mut item.spans).for_each(|span| span.start -= cut as u32);
        assert_eq!((&job.prompt[..], &job.media), (&whole.prompt[cut..], &kept));
    }
}

#[tokio::test]
async fn truncating_the_history_drops_the_images_of_dropped_turns() {
    let worker = FakeWorker::with(|state| {
        state.serve("gemma3-images");
        state.card.context_length = 64;
    });
    let router = TestRouter::start(&[&worker]).await;
    let wide = picture("wide.png");
    let tall = picture("tall.png");
    let messages =
        vec![turn("user", [image(&wide)]), message("assistant", "A"), turn("user", [image(&tall)])];
    let request = GenerateRequest { messages, ..asking([]) };
    check_error(&router.refusal(request.clone()).await, Code::InvalidArgument, "CONTEXT_TOO_LONG", "64");
    let chat = Some(v1::ChatOptions { truncate_history: true, ..Default::default() });
    assert_eq!(router.generate(GenerateRequest { chat, ..request }).await.summary().dropped_messages, 2);
    assert_eq!(files(&worker.last_job()), [tall]);
}
