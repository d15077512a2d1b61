use baton_core::{Draw, LogitEdit, LogitEdits, NoiseKey, TokenId};
use baton_fixtures::{
    ADAPTERS, Expected, FAMILIES, GGUF_MODELS, HYBRIDS, IMAGE_MODELS, LATENT_MODELS, QUANTIZED,
    TEXT_ENCODERS, TINY_MODELS, expected, open_fixture, random_checkpoint,
};
use baton_model::program::ProbeWidths;
use serde::Deserialize;

use super::accuracy::relative_distance;
use super::faults::{Fault, FaultyDevice};
use super::*;
use crate::interpreter::device::{self, InterpreterDevice};
use crate::plain_sampler::filter;
use crate::{AdapterCheck, Trial, plain_draw};

fn kit(ranks: usize, fault: Option<Fault>) -> Conformance<'static> {
    Conformance::new(move |checkpoint, kv_tokens| {
        device::start(checkpoint, ranks, kv_tokens, move |plain| FaultyDevice::new(plain, fault))
    })
}

const SHORT: Scenario = Scenario { tokens: 48, ..Scenario::of("llama3") };
const MIXED: Scenario = Scenario { tokens: 80, ..Scenario::of("qwen2-mixed") };

fn short_masks() -> [Scenario; 5] {
    Scenario::masks(SHORT.model).map(|scenario| Scenario { tokens: SHORT.tokens, ..scenario })
}

#[test]
fn every_program_and_its_shards_compute_what_transformers_does() {
    for model in TINY_MODELS.into_iter().chain(FAMILIES).chain(HYBRIDS).chain(LATENT_MODELS) {
        // These are stored in f16 and f32, and so are rounded as they load.
        let is_rounded = ["llama2", "qwen2"].contains(&model);
        let most_ranks =
            if [&["llama", "qwen3"], &HYBRIDS[..], &LATENT_MODELS].concat().contains(&model) { 4 } else { 2 };
        for ranks in [1, most_ranks] {
            let agreement = kit(ranks, None).matches_transformers(model, None).unwrap();
            assert_eq!(agreement.tokens, 149);
            let is_exact = agreement.near_ties == 0 && agreement.mean_error < 2e-5;
            assert!(is_exact || is_rounded, "{model} on {ranks}: {agreement:?}");
        }
        if is_rounded {
            continue;
        }
        let case = expected::<Expected>(model).unwrap().remove(0);
        let mut driver = kit(1, None).driver(&open_fixture(model).unwrap(), case.tokens.len()).unwrap();
        let rows = driver.scorable_rows(case.tokens.len(), 1);
        let sequence = driver.sequence(case.tokens, 1);
        let last = driver.run_alone(&sequence, rows).unwrap().pop().unwrap();
        assert!(relative_distance(&last.hidden, &case.last_hidden) < 1e-4, "{model}");
    }
}

#[test]
fn every_quantized_format_unpacks_to_the_weights_that_its_own_library_reads() {
    let mut failures = Vec::new();
    for (model, ranks) in QUANTIZED.into_iter().flat_map(|model| [(model, 1), (model, 4)]) {
        let agreement = kit(ranks, None).matches_transformers(model, None);
        if !agreement.as_ref().is_ok_and(|found| found.near_ties == 0 && found.mean_error < 2e-5) {
            failures.push(format!("{model} on {ranks}: {agreement:?}"));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn every_gguf_model_and_its_shards_compute_what_llama_cpp_does() {
    for model in GGUF_MODELS {
        let most_ranks = if ["gguf-llama", "gguf-granitemoe"].contains(&model) { 4 } else { 2 };
        // llama.cpp takes GELU from a table in f16.
        let tolerance = if model.contains("gemma") { 1e-3 } else { 2e-5 };
        for ranks in [1, most_ranks] {
            let agreement = kit(ranks, None).matches_transformers(model, None).unwrap();
            assert!(agreement.mean_error < tolerance, "{model} on {ranks}: {agreement:?}");
        }
    }
}

#[test]
fn every_adapter_and_its_shards_compute_what_peft_does() {
    let on_four = ["lora-llama", "lora-qwen3_next", "lora-nemotron_h", "lora-deepseek_v3", "lora-awq"];
    let mut failures = Vec::new();
    for adapter in ADAPTERS {
        for ranks in [1, if on_four.contains(&adapter) { 4 } else { 2 }] {
            let agreement = kit(ranks, None).matches_peft(adapter);
            if !agreement.as_ref().is_ok_and(|found| found.near_ties == 0 && found.mean_error < 2e-5) {
                failures.push(format!("{adapter} on {ranks}: {agreement:?}"));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn a_correct_device_mixes_adapters_and_loads_new_weights() {
    let model = open_fixture("kimi_k2").unwrap();
    kit(2, None).applies_adapters(&model).unwrap();
    kit(2, None).loads_new_weights(&model).unwrap();
}

#[test]
fn every_encoder_and_its_shards_compute_what_transformers_does() {
    let mut errors = Vec::new();
    for ranks in [1, 2] {
        let one_rank = kit(1, None);
        let kit = kit(ranks, None);
        errors.extend(TEXT_ENCODERS.map(|model| (model, kit.matches_sentence_transformers(model))));
        errors
            .extend(IMAGE_MODELS.map(|model| (model, kit.matches_transformers_on_images(model, &one_rank))));
    }
    errors.retain(|(_, error)| !error.as_ref().is_ok_and(|&error| error < 1e-4));
    assert!(errors.is_empty(), "{errors:#?}");
}

#[test]
fn the_probes_of_every_encoder_run() {
    for model in TEXT_ENCODERS.into_iter().chain(IMAGE_MODELS) {
        let checkpoint = open_fixture(model).unwrap();
        let mut programs = vec![checkpoint.program().shards(2).unwrap().remove(1)];
        programs.extend(
            checkpoint.image_encoder().unwrap().map(|encoder| encoder.checkpoint().program().clone()),
        );
        for probe in programs.iter().flat_map(|program| program.probes(ProbeWidths::Narrow)) {
            let make = |probe: &_| Ok(FaultyDevice::new(InterpreterDevice::alone(probe), None));
            let last = Trial::new(&probe, make).unwrap().check_kernels().pop().unwrap();
            assert!(last.subject == "Embed (from slots)" && last.outcome.is_ok(), "{model}: {last:?}");
        }
    }
}

#[test]
fn random_weights_are_one_model_on_every_rank_count() {
    let changes = [
        ("model_type", "qwen2".into()),
        ("num_attention_heads", 6.into()),
        ("num_key_value_heads", 3.into()),
        ("intermediate_size", 96.into()),
        ("vocab_size", 701.into()),
    ];
    let biased = random_checkpoint(&changes).unwrap();
    let mixed = mixed_layers().unwrap();
    assert_eq!(mixed.program().cache.groups.len(), 4);
    for (checkpoint, ranks) in [(&biased, 3), (&biased, 6), (&mixed, 3), (&mixed, 4)] {
        kit(ranks, None).matches_reference_on(checkpoint, 12, 1).unwrap();
    }
}

#[test]
fn the_probes_of_every_family_and_shard_run() {
    let on_four = HYBRIDS.into_iter().chain(LATENT_MODELS).map(|model| (model, 4));
    for (model, ranks) in FAMILIES.into_iter().map(|model| (model, 2)).chain(on_four) {
        let shard = open_fixture(model).unwrap().program().shards(ranks).unwrap().remove(ranks - 1);
        for probe in shard.probes(ProbeWidths::Narrow) {
            let make = |probe: &_| Ok(FaultyDevice::new(InterpreterDevice::alone(probe), None));
            let last = Trial::new(&probe, make).unwrap().check_kernels().pop().unwrap();
            assert!(last.subject == "Embed (from slots)" && last.outcome.is_ok(), "{model}: {last:?}");
        }
    }
}

#[test]
fn a_trial_names_the_kernel_that_is_wrong() {
    let probes = mixed_layers().unwrap().program().probes(ProbeWidths::Narrow);
    let last_finding = |fault| {
        let make = |probe: &_| Ok(FaultyDevice::new(InterpreterDevice::alone(probe), fault));
        let finding = Trial::new(&probes[2], make).unwrap().check_kernels().pop().unwrap();
        (finding.subject, finding.outcome.is_ok())
    };
    assert_eq!(last_finding(None), ("Embed (from slots)".into(), true));
    for (fault, subject) in [
        (Fault::SwapsGateAndUp, "Activate (activated)"),
        (Fault::RotatesSinksInPlace, "Rope (q_proj_for_sinks)"),
        (Fault::WidensWindow, "WriteKv and KeepWanted and Attend (attended, windowed)"),
        (Fault::ForgetsSlots, "Embed (from slots)"),
    ] {
        assert_eq!(last_finding(Some(fault)), (subject.into(), false));
    }
}

#[test]
fn a_model_with_slots_has_a_trial_that_finds_a_lost_adapter() {
    let model = AdapterCheck::new(&random_checkpoint(&[]).unwrap()).checkpoint;
    let outcomes = |fault| {
        let make = |probe: &_| Ok(FaultyDevice::new(InterpreterDevice::alone(probe), fault));
        let passes = |probe| Trial::new(probe, make).unwrap().check_kernels().pop().unwrap().outcome.is_ok();
        model.program().probes(ProbeWidths::Narrow).iter().map(passes).collect::<Vec<_>>()
    };
    assert_eq!(outcomes(None), [true, true]);
    assert_eq!(outcomes(Some(Fault::IgnoresAdapters)), [true, false]);
}

#[test]
fn a_correct_device_is_invariant() {
    let [_, sinks, _, blocks, _] = short_masks();
    [sinks, blocks, MIXED].into_iter().for_each(|scenario| kit(1, None).is_invariant(scenario).unwrap());
    kit(2, None).feeds_tokens_through_slots(SHORT.model).unwrap();
    kit(2, None).copies_pages_and_keeps_logits(MIXED.model).unwrap();
}

#[test]
fn a_correct_device_keeps_a_state_exact() {
    for model in ["qwen3_next", "nemotron_h"] {
        kit(1, None).is_invariant_on(&open_fixture(model).unwrap(), 48, 1).unwrap();
        kit(2, None).reads_and_writes_states(model).unwrap();
        kit(2, None).feeds_tokens_through_slots(model).unwrap();
        kit(2, None).copies_pages_and_keeps_logits(model).unwrap();
    }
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
        let message = outcome.expect_err(symptom).to_string();
        assert!(message.contains(symptom), "{message}");
    };
    caught(with(Fault::SwapsGateAndUp).matches_reference(SHORT), "position 0");
    caught(with(Fault::UsesOnePageTable).matches_reference(MIXED), "position 64");
    caught(
        with(Fault::WidensWindow).has_the_bits_of(&kit(1, None), &mixed_layers().unwrap(), 24),
        "position 20",
    );
    caught(with(Fault::WidensWindow).matches_reference(window), "position 2");
    caught(with(Fault::RotatesSinksInPlace).matches_reference(sinks), "position 2");
    caught(with(Fault::IgnoresBlocks).matches_reference(blocks), "position 0");
    caught(with(Fault::ReadsFreedPages).is_invariant(MIXED), "stale");
    caught(with(Fault::DependsOnBatch).is_invariant(SHORT), "among others");
    caught(with(Fault::ForgetsSlots).feeds_tokens_through_slots(SHORT.model), "through its slot");
    caught(with(Fault::SkipsPageCopies).copies_pages_and_keeps_logits(SHORT.model), "a copied page");
    caught(with(Fault::WritesStatesLate).reads_and_writes_states("qwen3_5"), "after a snapshot inside a row");
    caught(with(Fault::AdvancesTheStateThatItReads).reads_and_writes_states("qwen3_5"), "wrote no state");
    caught(with(Fault::KeepsOneMoreThanTopK).samples_as_the_plain_sampler(333, 300), "plain sampler");
    caught(with(Fault::IgnoresMinP).samples_as_the_plain_sampler(333, 300), "plain sampler");
    caught(
        with(Fault::ReportsRawLogprobs).samples_as_the_plain_sampler(333, 100),
        "processed_logprobs: true",
    );
    let small = random_checkpoint(&[]).unwrap();
    caught(with(Fault::IgnoresAdapters).applies_adapters(&small), "has no effect");
    caught(with(Fault::IgnoresAdapters).matches_peft("lora-llama").map(drop), "lora-llama, prompt");
    caught(with(Fault::UsesTheFirstRowsAdapter).applies_adapters(&small), "among other adapters");
    caught(with(Fault::IgnoresSpans).matches_sentence_transformers("bert").map(drop), "is off by");
    for (fault, model) in
        [(Fault::IgnoresSpans, "gemma3-images"), (Fault::IgnoresRotaryPositions, "qwen3_vl")]
    {
        caught(
            with(fault).matches_transformers_on_images(model, &kit(1, None)).map(drop),
            "mean log-prob error",
        );
    }
    caught(with(Fault::DrawsFromNan).samples_ties_and_failures(), "plain sampler None");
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
        for (token, wanted) in (0..).map(TokenId).zip(&case.probabilities) {
            let scoring =
                Draw { given: Some(token), logprobs: Some(0), processed_logprobs: true, ..draw.clone() };
            let logprob = f64::from(plain_draw(&case.logits, &scoring).unwrap().logprob.unwrap());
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
