use baton_core::{Draw, LogitEdit, LogitEdits, NoiseKey, TokenId};
use baton_model::testing::{
    Expected, Prediction, Reference, TINY_MODELS, expected, open_fixture, random_checkpoint,
};
use serde::Deserialize;

use super::accuracy::{mean, relative_distance};
use super::plain_device::{self, Fault};
use super::*;
use crate::plain_draw;
use crate::plain_sampler::{arg_max, cool, edit, filter, log_softmax};

fn kit(ranks: usize, fault: Option<Fault>) -> Conformance<'static> {
    Conformance::new(move |checkpoint, kv_tokens| plain_device::start(checkpoint, ranks, kv_tokens, fault))
}

const SHORT: Scenario = Scenario { tokens: 48, ..Scenario::of("llama3") };

fn short_masks() -> [Scenario; 5] {
    Scenario::masks(SHORT.model).map(|scenario| Scenario { tokens: SHORT.tokens, ..scenario })
}

#[test]
fn the_reference_gives_what_transformers_gives_for_every_published_form() {
    for model in TINY_MODELS {
        let reference = Reference::new(&open_fixture(model).unwrap()).unwrap();
        for case in expected::<Expected>(model).unwrap() {
            let Prediction { logits, hidden } = reference.predict(&case.tokens, 1).unwrap();
            let scored =
                logits.iter().zip(&case.tokens[1..]).map(|(logits, next)| log_softmax(logits)[next.index()]);
            let error =
                mean(scored.zip(&case.logprobs).map(|(got, &wanted)| (got - f64::from(wanted)).abs()));
            assert!(error < 2e-5, "{model}: {error}");
            assert!(relative_distance(hidden.last().unwrap(), &case.last_hidden) < 1e-4, "{model}");
            let greedy = logits.iter().map(|logits| TokenId(arg_max(logits).unwrap() as u32));
            assert!(greedy.zip(&case.greedy).all(|(got, &wanted)| got == wanted), "{model}");
        }
    }
}

#[test]
fn shards_together_compute_what_transformers_does() {
    for (model, ranks) in
        [("llama", 4), ("llama2", 2), ("llama3", 1), ("mistral", 1), ("qwen2", 2), ("qwen3", 2)]
    {
        assert_eq!(kit(ranks, None).matches_transformers(model, None).unwrap().tokens, 149);
    }
}

#[test]
fn random_weights_are_one_model_on_every_rank_count() {
    let sizes = [
        ("num_attention_heads", 6),
        ("num_key_value_heads", 3),
        ("intermediate_size", 96),
        ("vocab_size", 701),
    ];
    let mut changes = sizes.map(|(key, size)| (key, size.into())).to_vec();
    changes.push(("model_type", "qwen2".into()));
    let checkpoint = random_checkpoint(&changes).unwrap();
    for ranks in [1, 3, 6] {
        kit(ranks, None).matches_reference_on(&checkpoint, 12, 1).unwrap();
    }
}

#[test]
fn a_correct_device_matches_the_reference_under_every_mask() {
    short_masks().into_iter().for_each(|scenario| kit(1, None).matches_reference(scenario).unwrap());
}

#[test]
fn a_correct_device_is_invariant() {
    let [_, sinks, _, blocks, _] = short_masks();
    [sinks, blocks].into_iter().for_each(|scenario| kit(1, None).is_invariant(scenario).unwrap());
    kit(2, None).feeds_tokens_through_slots(SHORT.model).unwrap();
    kit(2, None).copies_pages_and_keeps_logits(SHORT.model).unwrap();
}

#[test]
fn a_correct_device_passes_the_samplers_checks() {
    kit(1, None).samples_as_the_plain_sampler(333, 200).unwrap();
    kit(2, None).samples_ties_and_failures().unwrap();
}

#[test]
fn every_planted_fault_is_caught() {
    let [window, sinks, _, blocks, _] = short_masks();
    let with = |fault| kit(1, Some(fault));
    let caught = |outcome: Outcome, symptom: &str| {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(symptom), "{message}");
    };
    caught(kit(2, Some(Fault::SkipsAllReduce)).matches_reference(SHORT), "position 0");
    caught(with(Fault::WidensWindow).matches_reference(window), "position 2");
    caught(with(Fault::RotatesSinksInPlace).matches_reference(sinks), "position 2");
    caught(with(Fault::IgnoresBlocks).matches_reference(blocks), "position 0");
    caught(with(Fault::MasksByMultiplying).is_invariant(SHORT), "stale");
    caught(with(Fault::DependsOnBatch).is_invariant(SHORT), "among others");
    caught(with(Fault::ForgetsSlots).feeds_tokens_through_slots(SHORT.model), "through its slot");
    caught(with(Fault::CopiesOneLayer).copies_pages_and_keeps_logits(SHORT.model), "a copied page");
    caught(with(Fault::KeepsOneMoreThanTopK).samples_as_the_plain_sampler(333, 300), "plain sampler");
    caught(with(Fault::IgnoresMinP).samples_as_the_plain_sampler(333, 300), "plain sampler");
    caught(with(Fault::SamplesNan).samples_ties_and_failures(), "output 0");
}

#[derive(Deserialize)]
struct Warped {
    logits: Vec<f32>,
    repeated: Vec<TokenId>,
    repetition_penalty: f32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    probabilities: Vec<f64>,
}

impl Warped {
    fn draw(&self) -> Draw {
        let Self { temperature, top_k, top_p, min_p, repetition_penalty: repetition, .. } = *self;
        let sparse = self.repeated.iter().map(|&token| LogitEdit { repetition, ..LogitEdit::neutral(token) });
        let edits = LogitEdits { sparse: sparse.collect(), ..LogitEdits::default() };
        Draw { edits, temperature, top_k, top_p, min_p, ..Draw::default() }
    }
}

#[test]
fn the_plain_sampler_leaves_the_distribution_that_transformers_warpers_leave() {
    let cases = expected::<Warped>("sampler").unwrap();
    assert_eq!(cases.len(), 36);
    for case in cases {
        let draw = case.draw();
        let logprobs = log_softmax(&filter(cool(&edit(&case.logits, &draw.edits), &draw), &draw));
        for (logprob, wanted) in logprobs.iter().zip(&case.probabilities) {
            assert!(
                (logprob.exp() - wanted).abs() <= 1e-4 * wanted,
                "{draw:?}: {} is not {wanted}",
                logprob.exp()
            );
        }
    }
}

/// Pearson's statistic over its value at p = 0.001, by the Wilson-Hilferty approximation.
fn chi_square_share(counts: &[f64], probabilities: &[f64]) -> f64 {
    let total: f64 = counts.iter().sum();
    let cells = counts.iter().zip(probabilities).filter(|(_, probability)| **probability > 0.0);
    let terms: Vec<f64> = cells.map(|(count, p)| (count - total * p).powi(2) / (total * p)).collect();
    let freedom = (terms.len() - 1) as f64;
    let spread = 2.0 / (9.0 * freedom);
    terms.iter().sum::<f64>() / (freedom * (1.0 - spread + 3.09 * spread.sqrt()).powi(3))
}

#[test]
fn seeded_draws_follow_the_filtered_distribution() {
    let cases = expected::<Warped>("sampler").unwrap();
    let warm = cases.iter().filter(|case| case.temperature > 1.0 && case.top_k != 1 && case.top_p > 0.5);
    // Callers vary the seed, the choice or the position, and each must give independent noise.
    let keys: [fn(u32) -> NoiseKey; 3] =
        [|n| NoiseKey::new(n.into(), 0, 9), |n| NoiseKey::new(7, n, 9), |n| NoiseKey::new(7, 0, n)];
    for (case, key) in warm.zip(keys.iter().cycle()) {
        let share = |mut draw: Draw| {
            let mut counts = vec![0.0; case.logits.len()];
            for n in 0..4000 {
                draw.noise = key(n);
                let token = plain_draw(&case.logits, &draw).unwrap().token.index();
                counts[token] += 1.0;
            }
            let strays = counts.iter().zip(&case.probabilities).any(|(&count, &p)| count > 0.0 && p == 0.0);
            if strays { f64::INFINITY } else { chi_square_share(&counts, &case.probabilities) }
        };
        assert!(share(case.draw()) < 1.0, "{:?}", case.draw());
        if (case.top_k, case.top_p, case.min_p) == (0, 1.0, 0.0) {
            assert!(
                share(Draw { temperature: 1.2, ..case.draw() }) > 1.0,
                "the test cannot see a wrong temperature"
            );
        }
    }
}

#[test]
fn the_plain_sampler_keeps_ties_together_and_reports_raw_logprobs() {
    let logits = [0.0, 2.0_f32.ln(), 2.0_f32.ln(), 3.0_f32.ln()];
    let kept =
        |draw: Draw| filter(logits.to_vec(), &draw).iter().map(|score| score.is_finite()).collect::<Vec<_>>();
    assert_eq!(kept(Draw { top_k: 2, ..Draw::default() }), [false, true, true, true]);
    assert_eq!(kept(Draw { top_p: 0.5, ..Draw::default() }), [false, true, true, true]);
    assert_eq!(kept(Draw { min_p: 1.0, ..Draw::default() }), [false, false, false, true]);

    let edits = LogitEdits { first_masked: Some(TokenId(3)), ..LogitEdits::default() };
    let drawn =
        plain_draw(&logits, &Draw { edits, logprobs: Some(3), certainty: true, ..Draw::default() }).unwrap();
    let certainty = drawn.certainty.unwrap();
    assert_eq!(drawn.token, TokenId(1));
    assert_eq!(drawn.top.iter().map(|entry| entry.token.0).collect::<Vec<_>>(), [3, 1, 2]);
    assert!((drawn.logprob.unwrap() - 0.25_f32.ln()).abs() < 1e-6);
    assert!((certainty.confidence - 0.4).abs() < 1e-6 && (certainty.entropy - 1.054_92).abs() < 1e-5);
}
