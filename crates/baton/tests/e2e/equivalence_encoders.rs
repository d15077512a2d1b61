//! The promise of the equivalence suite, for prompts with images and for models that embed or rerank.

use baton_check::mixed_jobs;
use baton_core::*;
use baton_fixtures::{
    ExpectedEmbedding, ExpectedWithImages, IMAGE_MODELS, TEXT_ENCODERS, expected, image_path,
};
use baton_model::{Checkpoint, ModelOptions};

use crate::cuda::emulator;
use crate::equivalence::Plain;
use crate::link::Link;
use crate::process::{Server, run, tiny, worker_command};
use crate::telemetry::total;

/// In the fixtures' conversation, the tiles of the second image start after this position.
const SECOND_TURN: u32 = 50;

fn open(model: &str) -> Checkpoint {
    Checkpoint::open(&ModelOptions::new(tiny(model))).unwrap()
}

/// The fixtures' conversation with these two files in it.
fn conversation(model: &str, files: [&str; 2], task: Task) -> JobSpec {
    let case: ExpectedWithImages = expected(model).unwrap().remove(0);
    let side = open(model).images().unwrap().token_pixels;
    let spans = case.tiles.iter().map(|tile| MediaSpan {
        start: tile.start,
        rows: tile.height as u32 / side,
        columns: tile.width as u32 / side,
    });
    let (first, second) = spans.partition(|span| span.start < SECOND_TURN);
    let image = |(file, spans)| {
        let bytes = std::fs::read(image_path(file)).unwrap();
        Media { kind: MediaKind::Image, digest: MediaDigest::of(&bytes), bytes: bytes.into(), spans }
    };
    JobSpec {
        prompt: case.text.tokens[..case.text.prompt_tokens].to_vec(),
        media: files.into_iter().zip([first, second]).map(image).collect(),
        task,
        ..mixed_jobs().remove(0)
    }
}

fn generate(choices: usize, max_tokens: u32) -> Task {
    let Task::Generate(mut generation) = mixed_jobs().remove(0).task else { panic!() };
    generation.choices = vec![Some(vec![]); choices];
    generation.stopping.max_tokens = Some(max_tokens);
    Task::Generate(generation)
}

#[tokio::test]
async fn it_holds_for_images_batched_cached_handed_off_in_chunks_in_a_small_pool_and_on_two_ranks() {
    let score = Task::Score(Scoring { top_logprobs: 2, raw_logits: true, ..Scoring::default() });
    for model in IMAGE_MODELS {
        let tasks = [generate(3, 100), score.clone(), Task::Embed(Pooling::Mean)];
        let mut jobs = tasks.map(|task| conversation(model, ["wide.png", "tall.png"], task)).to_vec();
        jobs.push(mixed_jobs().remove(3));
        let workers = |flags: &[&str]| worker_command(&tiny(model), flags);
        let plain = Plain::of_jobs(&workers, jobs).await;
        assert_eq!(plain.compare(workers(&["--kv-tokens=4096"])).await, Ok(0), "{model}");

        let pressed = ["--kv-tokens=272", "--prefill-tokens=7", "--image-cache-mib=0", "--tensor-parallel=2"];
        let worker = Server::start(&mut workers(&pressed)).await;
        let mut link = Link::dial(&worker).await;
        assert_eq!(plain.run_whole(&mut link).await, Ok(()), "{model}");
        // The pool holds the recurrent state of only one sequence.
        assert!(link.load.preemptions > 0 || model == "qwen3_5-images", "{model}: nothing was preempted");
    }
}

#[tokio::test]
async fn the_same_image_is_a_prefix_hit_that_skips_the_encoder_and_another_shares_no_page() {
    // Every image has the same tokens in this model.
    let model = "gemma3-images";
    let ask = |files| {
        let mut job = conversation(model, files, generate(1, 2));
        // With this much text after the images, whole pages cover them.
        job.prompt.extend((40..56).map(TokenId));
        [job]
    };
    let flags = ["--http-listen=127.0.0.1:0", "--image-cache-mib=0", "--kv-tokens=2048"];
    let mut worker = Server::worker(&tiny(model), &flags).await;
    let mut link = Link::dial(&worker).await;
    let first = link.run(&ask(["wide.png", "tall.png"])).await.remove(0);
    let again = link.run(&ask(["wide.png", "tall.png"])).await.remove(0);
    assert!(again.cached_tokens >= 96 && again.results == first.results, "{again:?}");
    let metrics = worker.metrics().await;
    let work = ["baton_worker_image_decodings", "baton_worker_image_tiles"].map(|name| total(&metrics, name));
    assert_eq!(work, [2.0, 2.0]);

    for (files, cached_tokens) in [(["tall.png", "tall.png"], 0), (["wide.png", "wide.png"], 64)] {
        let other = link.run(&ask(files)).await.remove(0);
        assert_eq!(other.cached_tokens, cached_tokens);
        assert_ne!(other.results, first.results);
    }
}

/// The fixtures' inputs, and shorter ones.
fn inputs(model: &str) -> Vec<JobSpec> {
    let checkpoint = open(model);
    let mut jobs = Vec::new();
    for ExpectedEmbedding { tokens, second_segment, .. } in expected(model).unwrap() {
        for length in [tokens.len(), tokens.len().div_ceil(2), 1] {
            let task = match checkpoint.kind() {
                ModelKind::Reranker => {
                    Task::Rerank { second_segment: second_segment.unwrap_or(length).min(length) as u32 }
                }
                _ => Task::Embed(checkpoint.embedding().unwrap().pooling),
            };
            jobs.push(JobSpec { prompt: tokens[..length].to_vec(), task, ..mixed_jobs().remove(0) });
        }
    }
    jobs
}

#[tokio::test]
async fn it_holds_for_embeddings_and_scores_however_their_inputs_are_packed() {
    for model in TEXT_ENCODERS {
        let workers = |flags: &[&str]| worker_command(&tiny(model), flags);
        let plain = Plain::of_jobs(&workers, inputs(model)).await;
        let pressed = ["--kv-tokens=128", "--prefill-tokens=7", "--tensor-parallel=2"];
        for flags in [&["--kv-tokens=2048"][..], &pressed] {
            let worker = Server::start(&mut workers(flags)).await;
            let mut link = Link::dial(&worker).await;
            assert_eq!(plain.run_whole(&mut link).await, Ok(()), "{model} {flags:?}");
            assert_eq!(link.load.cached_pages == 0, link.hello.card.is_encoder, "{model}");
        }
    }
}

#[tokio::test]
async fn it_holds_on_the_cuda_emulator() {
    let environment = emulator::environment(&emulator::LIBRARIES, &[]);
    let orders = [["wide.png", "tall.png"], ["wide.png", "wide.png"]];
    let with_images = orders.map(|files| conversation("gemma3-images", files, generate(2, 4)));
    for (model, jobs) in [("gemma3-images", with_images.to_vec()), ("bert", inputs("bert"))] {
        let workers = |flags: &[&str]| {
            let mut command = worker_command(&tiny(model), flags);
            command.arg("--device=cuda").envs(environment.clone());
            command
        };
        let plain = Plain::of_jobs(&workers, jobs).await;
        let worker = Server::start(&mut workers(&["--kv-tokens=2048", "--prefill-tokens=29"])).await;
        assert_eq!(plain.run_whole(&mut Link::dial(&worker).await).await, Ok(()), "{model}");
    }
}

#[tokio::test]
async fn an_embedding_model_refuses_an_old_router_a_role_and_a_draft_model() {
    let worker = Server::worker(&tiny("qwen3-embedder"), &["--kv-tokens=128"]).await;
    let mut link = Link::dial(&worker).await;
    link.knows_embedders = false;
    let outcome = link.run(&inputs("qwen3-embedder")[..1]).await.remove(0);
    assert!(
        matches!(&outcome.results[..], [Report::Failed(error)] if error.message.contains("upgrade the routers"))
    );

    for flags in [["--role", "decode"], ["--speculate", &tiny("llama")]] {
        let (succeeded, _, errors) = run(worker_command(&tiny("bert"), &flags), "").await;
        assert!(!succeeded && errors.contains("the model does not generate"), "{errors}");
    }
}
