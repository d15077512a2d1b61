//! Checks a device's encoders against transformers and sentence-transformers.

use baton_core::{MediaSpan, Pooling, Tile};
use baton_engine::{Executor, Step};
use baton_fixtures::{self as fixtures, ExpectedEmbedding, ExpectedWithImages};
use baton_model::Checkpoint;

use super::accuracy::{BF16_MULTIPLE, mean, relative_distance};
use super::{Conformance, GoldenCases};
use crate::batches::{compare, same_bits};
use crate::driver::TokenResult;
use crate::encoders::{EncoderInput, encode_tile};
use crate::images::Images;
use crate::plain_sampler::log_softmax;
use crate::{Outcome, check_slices, digest_bits, ensure};

/// The limit on an embedding's distance from the expected one, relative to its length. It equals a cosine of 0.9995.
const EMBEDDING_TOLERANCE: f64 = 0.031;
/// The same limit for a cross-encoder's scores, taken together as one vector.
const SCORE_TOLERANCE: f64 = 0.05;

impl Conformance<'_> {
    /// For one of the [`TEXT_ENCODERS`](fixtures::TEXT_ENCODERS), embeddings or scores are those of sentence-transformers
    /// in f32, and do not depend on the batch. Returns the largest relative error.
    pub fn matches_sentence_transformers(&self, model: &str) -> Outcome<f64> {
        let (found, cases) = self.embeddings(model)?;
        let wanted: Vec<Vec<f32>> = cases.into_iter().map(|case| case.values).collect();
        let (error, tolerance) = if wanted[0].len() == 1 {
            (relative_distance(&found.concat(), &wanted.concat()), SCORE_TOLERANCE)
        } else {
            let errors = found.iter().zip(&wanted).map(|(found, wanted)| relative_distance(found, wanted));
            (errors.max_by(f64::total_cmp).unwrap_or(f64::NAN), EMBEDDING_TOLERANCE)
        };
        ensure!(error < tolerance, "{model} is off by {error}");
        Ok(error)
    }

    /// For one of the [`IMAGE_MODELS`](fixtures::IMAGE_MODELS), log-probs of a prompt with images are those of
    /// transformers in f32. No bit depends on the encoder's slices or on the prompt's rows. The encoder runs on
    /// `one_rank`. Returns the mean error.
    pub fn matches_transformers_on_images(&self, model: &str, one_rank: &Conformance<'_>) -> Outcome<f64> {
        let (results, case) = self.results_with_images(model, one_rank)?;
        let error = |(position, wanted): (usize, &f32)| {
            let logprobs = log_softmax(results[position].logits.as_deref().unwrap_or_default());
            (logprobs[case.text.tokens[position + 1].index()] - f64::from(*wanted)).abs()
        };
        let error = mean(case.text.logprobs.iter().enumerate().map(error));
        let tolerance = BF16_MULTIPLE * case.text.bf16_error.ok_or("the case has no error of bf16")?;
        ensure!(error < tolerance, "{model}: the mean log-prob error is {error}, over {tolerance}");
        Ok(error)
    }

    /// Digests of the results of some encoders of text, and of models with images.
    pub fn golden_bits_of_encoders(&self, one_rank: &Conformance<'_>) -> Outcome<GoldenCases> {
        let mut cases = GoldenCases::new();
        cases.insert("bert, embeddings".into(), digest_bits(&self.embeddings("bert")?.0.concat()));
        for model in ["gemma3-images", "qwen3_vl"] {
            let results = self.results_with_images(model, one_rank)?.0;
            let logits: Vec<f32> = results.into_iter().filter_map(|result| result.logits).flatten().collect();
            cases.insert(format!("{model}, with images"), digest_bits(&logits));
        }
        Ok(cases)
    }

    fn embeddings(&self, model: &str) -> Outcome<(Vec<Vec<f32>>, Vec<ExpectedEmbedding>)> {
        let checkpoint = fixtures::open_fixture(model)?;
        let cases = fixtures::expected::<ExpectedEmbedding>(model)?;
        let mut driver = self.driver(&checkpoint, 64)?;
        if checkpoint.is_encoder() {
            driver.check_packed_inputs()?;
        }
        let mut found = Vec::new();
        for case in &cases {
            let tokens = case.tokens.clone();
            let results = if checkpoint.is_encoder() {
                driver.encode(&[EncoderInput {
                    second_segment: case.second_segment.unwrap_or(tokens.len()),
                    tokens,
                }])?
            } else {
                let sequence = driver.sequence(tokens, 1);
                driver.run_alone(&sequence, driver.scorable_rows(case.tokens.len(), 1))?
            };
            let pooled = match checkpoint.embedding().map_or(Pooling::First, |card| card.pooling) {
                Pooling::First => &results[..1],
                Pooling::Last => &results[results.len() - 1..],
                Pooling::Mean => &results[..],
            };
            let column_sum =
                |column: usize| pooled.iter().map(|result| f64::from(result.hidden[column])).sum();
            let sum: Vec<f64> = (0..pooled[0].hidden.len()).map(column_sum).collect();
            found.push(driver.executor.pooled_head().apply(&sum, pooled.len())?);
        }
        Ok((found, cases))
    }

    fn results_with_images(
        &self,
        model: &str,
        one_rank: &Conformance<'_>,
    ) -> Outcome<(Vec<TokenResult>, ExpectedWithImages)> {
        let checkpoint = fixtures::open_fixture(model)?;
        let case = fixtures::expected::<ExpectedWithImages>(model)?.remove(0);
        let images = one_rank.encode_images(&checkpoint, &case)?;
        let tokens = &case.text.tokens;
        let mut driver = self.driver(&checkpoint, tokens.len())?;
        let rows_of = |size: usize| {
            let mut rows: Vec<std::ops::Range<usize>> = Vec::new();
            for end in (1..=tokens.len()).filter(|&end| images.allow_end_at(end)) {
                let start = rows.last().map_or(0, |row| row.end);
                if end - start >= size || end == tokens.len() {
                    rows.push(start..end);
                }
            }
            rows
        };
        let sequence = driver.sequence(tokens.clone(), 1).with_images(images.clone());
        let results = driver.run_alone(&sequence, rows_of(32))?;

        // In short rows, each after a row of text.
        let sequence = driver.sequence(tokens.clone(), 1).with_images(images.clone());
        let text = driver.neighbour(tokens[..2].into());
        let mut crowded = Vec::new();
        for positions in rows_of(7) {
            let mut step = Step::default();
            text.add_row(&mut step, 0..2);
            let inputs = sequence.add_row(&mut step, positions);
            crowded.extend(driver.run_step(step, inputs)?);
        }
        compare(0, &crowded, &results, same_bits)
            .map_err(|error| format!("{model}, in short rows, {error}"))?;
        Ok((results, case))
    }

    fn encode_images(&self, checkpoint: &Checkpoint, case: &ExpectedWithImages) -> Outcome<Images> {
        let encoder = checkpoint.image_encoder()?.ok_or("the model takes no images")?;
        let mut executor = (self.start)(encoder.checkpoint(), encoder.checkpoint().program().context)?;
        check_slices(&encoder, &mut executor)?;
        let side = encoder.card().token_pixels as usize;
        let mut spans = Vec::new();
        let mut features = Vec::new();
        for tile in &case.tiles {
            let width = tile.width;
            let height = tile.height;
            let pixels = tile.pixels();
            spans.push(MediaSpan {
                start: tile.start,
                rows: (height / side) as u32,
                columns: (width / side) as u32,
            });
            let tile = Tile { width, height, pixels, scale: case.scale, offset: case.offset };
            features.push(encode_tile(&encoder, &mut executor, &tile, f64::INFINITY)?);
        }
        Ok(Images::new(checkpoint.program(), spans, features))
    }
}
