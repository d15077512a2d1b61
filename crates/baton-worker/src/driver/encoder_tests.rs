//! A real driver gives what the models' own libraries do, for images and for models that embed or rerank.

use baton_core::{JobSpec, Media, MediaDigest, MediaKind, MediaSpan, ModelKind, Pooling, Report, Task};
use baton_fixtures::{
    ExpectedEmbedding, ExpectedWithImages, IMAGE_MODELS, TEXT_ENCODERS, expected, image_path,
};

use crate::WorkerConfig;
use crate::testing::{Running, job, tiny_config};

impl Running {
    /// The bound leaves room for the rounding of bf16.
    async fn check_vector(&mut self, spec: JobSpec, expected: &[f32]) {
        let name = self.link.hello.card.name.clone();
        let result = self.run(spec).await.result;
        let Report::Embedded(found) = result else { panic!("{name}: {result:?}") };
        let errors: Vec<f32> = found.iter().zip(expected).map(|(a, b)| a - b).collect();
        assert!(
            found.len() == expected.len() && length(&errors) < 0.02 * length(expected).max(1.0),
            "{name}"
        );
    }
}

fn length(vector: &[f32]) -> f32 {
    vector.iter().map(|value| value * value).sum::<f32>().sqrt()
}

#[tokio::test]
async fn inputs_get_the_vectors_and_scores_of_sentence_transformers() {
    for model in TEXT_ENCODERS {
        let mut worker = Running::start(&tiny_config(model)).await;
        let card = worker.link.hello.card.clone();
        for ExpectedEmbedding { tokens, second_segment, values, .. } in expected(model).unwrap() {
            let task = match card.kind {
                ModelKind::Reranker => {
                    Task::Rerank { second_segment: second_segment.unwrap_or(tokens.len()) as u32 }
                }
                _ => Task::Embed(card.embedding.as_ref().unwrap().pooling),
            };
            worker.check_vector(JobSpec { prompt: tokens, ..job(task) }, &values).await;
        }
        worker.stop().await;
    }
}

#[tokio::test]
async fn files_in_a_chunked_prompt_give_the_last_hidden_state_of_transformers() {
    for model in IMAGE_MODELS {
        let config = WorkerConfig { prefill_tokens: 7.try_into().ok(), ..tiny_config(model) };
        let mut worker = Running::start(&config).await;
        let preprocessor = worker.served.borrow().preparer.model.preprocessor.clone().unwrap();
        let ExpectedWithImages { text, tiles, .. } = expected(model).unwrap().remove(0);
        let mut tiles = tiles.iter();
        let media = ["wide.png", "tall.png"].map(|name| {
            let file = std::fs::read(image_path(name)).unwrap();
            let grids = preprocessor.lay_out(&file, u64::MAX).unwrap().grids.into_iter();
            let spans =
                grids.zip(&mut tiles).map(|(grid, tile)| MediaSpan { start: tile.start, ..grid }).collect();
            Media { kind: MediaKind::Image, digest: MediaDigest::of(&file), bytes: file.into(), spans }
        });
        let unit: Vec<f32> = text.last_hidden.iter().map(|value| value / length(&text.last_hidden)).collect();
        let spec = JobSpec { prompt: text.tokens, media: media.into(), ..job(Task::Embed(Pooling::Last)) };
        worker.check_vector(spec, &unit).await;
        worker.stop().await;
    }
}
