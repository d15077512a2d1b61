//! The checks that every device must pass.

use baton_check::{GoldenFile, Scenario, plain_draw};
use baton_core::{Draw, Drawn, LogitEdit, NoiseKey, PageId, SlotId, TokenId};
use baton_cpu::{Cpu, CpuOptions};
use baton_engine::{Executor, Input, Pick, Readback, Row, Step};
use baton_fixtures::{REAL_MODEL, TINY_MODELS, open_fixture, random_checkpoint};
use baton_model::{ModelExecutor, Window};

use crate::{kit, on_emulator, options, start};

#[test]
fn tiny_models_match_transformers() {
    on_emulator(&[], || {
        for model in TINY_MODELS {
            kit(options(1, true)).matches_transformers(model, Some(300)).unwrap();
        }
    });
}

/// The emulator's bits are not a card's, but they move whenever the host's code would move a card's.
#[test]
fn bits_move_only_with_the_version_in_the_fingerprint() {
    on_emulator(&[], || {
        let (cuda, _) = start(options(1, true), &random_checkpoint(&[]).unwrap(), 64).unwrap();
        let fingerprint = cuda.fingerprint().unwrap();
        let version = fingerprint.split(' ').skip_while(|&word| word != "numerics").nth(1).unwrap();
        let mut scenarios = Scenario::golden();
        scenarios
            .extend(["awq", "nvfp4"].map(|model| Scenario { tokens: 24, ..Scenario::of(model).in_int8() }));
        let mut found = kit(options(1, true)).golden_bits(&scenarios).unwrap();
        found.extend(kit(options(1, true)).golden_bits_of_adapters().unwrap());
        found.extend(kit(options(1, true)).golden_bits_of_encoders(&kit(options(1, true))).unwrap());
        GoldenFile::new("cuda-emulator", version.parse().unwrap()).check(&found).unwrap();
    });
}

#[test]
fn windows_sinks_and_blocks_match_the_reference_and_are_invariant() {
    on_emulator(&[], || {
        for scenario in Scenario::masks("llama") {
            kit(options(1, true)).matches_reference(scenario).unwrap();
            kit(options(1, true)).is_invariant(scenario).unwrap();
        }
    });
}

#[test]
fn contexts_of_several_splits_match_the_reference_and_are_invariant() {
    on_emulator(&[], || {
        for window in [None, Some(Window { size: 290, sinks: 4 })] {
            let scenario = Scenario { tokens: 530, window, ..Scenario::of("llama") };
            kit(options(1, true)).matches_reference(scenario).unwrap();
            kit(options(1, true)).is_invariant(scenario).unwrap();
        }
    });
}

#[test]
fn a_card_as_large_as_an_h100_cuts_attention_finer_and_gives_the_same_bits() {
    on_emulator(&[("MULTIPROCESSORS", "132")], || {
        let scenario =
            Scenario { tokens: 530, window: Some(Window { size: 290, sinks: 4 }), ..Scenario::of("llama") };
        kit(options(1, true)).matches_reference(scenario).unwrap();
        kit(options(1, true)).is_invariant(scenario).unwrap();
    });
}

#[test]
fn groups_of_any_size_match_the_reference() {
    on_emulator(&[], || {
        for (heads, kv_heads) in [(3, 3), (7, 1), (20, 1)] {
            let changes = [("num_attention_heads", heads.into()), ("num_key_value_heads", kv_heads.into())];
            kit(options(1, true)).matches_reference_on(&random_checkpoint(&changes).unwrap(), 67, 1).unwrap();
        }
    });
}

fn conforms(ranks: usize, graphs: bool, model: &'static str) {
    on_emulator(&[], || {
        let kit = kit(options(ranks, graphs));
        let scenario = Scenario::of(model);
        kit.matches_reference(scenario).unwrap();
        kit.is_invariant(scenario).unwrap();
        kit.feeds_tokens_through_slots(model).unwrap();
        kit.copies_pages_and_keeps_logits(model).unwrap();
        if ranks > 1 {
            kit.samples_ties_and_failures().unwrap();
        }
    });
}

#[test]
fn one_rank_conforms_with_graphs() {
    conforms(1, true, "qwen3");
}

#[test]
fn one_rank_conforms_without_graphs() {
    conforms(1, false, "llama");
}

#[test]
fn two_ranks_conform_with_graphs() {
    conforms(2, true, "qwen2");
}

#[test]
fn two_ranks_conform_without_graphs() {
    conforms(2, false, "llama");
}

#[test]
fn four_ranks_conform_with_graphs() {
    conforms(4, true, "llama");
}

#[test]
fn four_ranks_conform_without_graphs() {
    conforms(4, false, "llama");
}

#[test]
fn three_ranks_take_a_short_slice_of_the_vocabulary() {
    on_emulator(&[], || {
        let changes = [
            ("num_attention_heads", 3.into()),
            ("num_key_value_heads", 3.into()),
            ("intermediate_size", 192.into()),
            ("vocab_size", 300.into()),
        ];
        kit(options(3, true)).matches_reference_on(&random_checkpoint(&changes).unwrap(), 40, 1).unwrap();
    });
}

#[test]
fn the_sampler_draws_as_the_plain_one() {
    on_emulator(&[], || {
        let kit = kit(options(1, true));
        kit.samples_ties_and_failures().unwrap();
        for (vocab, draws) in [(257, 100), (5003, 200), (151_936, 16)] {
            kit.samples_as_the_plain_sampler(vocab, draws).unwrap();
        }
    });
}

/// One sequence in the pool's first pages.
pub(crate) fn row_of(position: u32, inputs: Vec<Input>, outputs: Vec<u32>) -> Step {
    let row = Row { position, inputs: 0..inputs.len() as u32, pages: 0..4, block: 1 };
    Step { rows: vec![row], inputs, pages: (0..4).map(PageId).collect(), outputs, ..Step::default() }
}

#[test]
fn picks_with_more_edits_than_one_upload_holds_are_all_drawn() {
    on_emulator(&[], || {
        let vocab = 9000;
        let checkpoint = random_checkpoint(&[("vocab_size", vocab.into())]).unwrap();
        let (_, mut executor) = start(options(1, true), &checkpoint, 64).unwrap();
        let inputs = (0..40).map(|token| Input::Token(TokenId(token))).collect();
        executor.forward(&row_of(0, inputs, (0..40).collect())).unwrap();
        let mut picks = Vec::new();
        let mut wanted = Vec::new();
        let mut logits = Vec::new();
        for output in 0..40 {
            let bias = |token| 9.0 * NoiseKey::new(0, 0, output).uniform(token);
            let mut draw = Draw::default();
            draw.edits.sparse.extend(
                (0..vocab)
                    .map(TokenId)
                    .map(|token| LogitEdit { bias: bias(token), ..LogitEdit::neutral(token) }),
            );
            executor.read_logits(output, &mut logits).unwrap();
            wanted.push(plain_draw(&logits, &draw));
            picks.push(Pick { output, slot: None, draw });
        }
        let mut readback = Readback::default();
        executor.sample(&picks).and_then(|()| executor.wait(&mut readback)).unwrap();
        assert_eq!(readback.drawn, wanted);
    });
}

/// The last filter keeps more tokens than a shortlist holds. With two ranks, each draws half of the picks.
#[test]
fn a_processed_logprob_has_the_same_bits_drawn_or_given_with_any_alternatives_on_any_rank() {
    on_emulator(&[], || {
        let checkpoint = random_checkpoint(&[("vocab_size", 5003.into())]).unwrap();
        let plain = Draw { temperature: 0.7, logprobs: Some(5), processed_logprobs: true, ..Draw::default() };
        let mut draws = vec![
            Draw { temperature: 0.0, top_k: 2, ..plain.clone() },
            Draw { top_k: 3, ..plain.clone() },
            Draw { top_k: 300, top_p: 0.9, ..plain.clone() },
            Draw { min_p: 0.2, ..plain.clone() },
            Draw { temperature: 30.0, top_p: 0.95, ..plain.clone() },
        ];
        draws[2].edits.first_masked = Some(TokenId(4000));
        let [mut one, mut two] = [1, 2].map(|ranks| start(options(ranks, false), &checkpoint, 64).unwrap().1);
        let drawn = draw_each(&mut one, draws.clone());
        assert_eq!(drawn.iter().map(|drawn| drawn.top.len()).collect::<Vec<_>>()[..3], [5, 3, 5]);

        let raw = draws.iter().map(|draw| Draw { processed_logprobs: false, ..draw.clone() });
        let tokens = |drawn: &[Drawn]| drawn.iter().map(|drawn| drawn.token).collect::<Vec<_>>();
        assert_eq!(tokens(&draw_each(&mut one, raw.collect())), tokens(&drawn));

        let bits =
            |drawn: &[Drawn]| drawn.iter().map(|drawn| drawn.logprob.unwrap().to_bits()).collect::<Vec<_>>();
        for (executor, alternatives) in [(&mut one, 0), (&mut two, 20)] {
            let give = |(draw, drawn): (&Draw, &Drawn)| Draw {
                given: Some(drawn.token),
                logprobs: Some(alternatives),
                ..draw.clone()
            };
            assert_eq!(
                bits(&draw_each(executor, draws.iter().zip(&drawn).map(give).collect())),
                bits(&drawn)
            );
        }
    });
}

/// Each draw takes the logits of another token of one prompt.
fn draw_each(executor: &mut impl Executor, draws: Vec<Draw>) -> Vec<Drawn> {
    let outputs = 0..draws.len() as u32;
    let inputs = outputs.clone().map(|token| Input::Token(TokenId(token))).collect();
    executor.forward(&row_of(0, inputs, outputs.clone().collect())).unwrap();
    let picks: Vec<Pick> =
        outputs.zip(draws).map(|(output, draw)| Pick { output, slot: None, draw }).collect();
    let mut readback = Readback::default();
    executor.sample(&picks).and_then(|()| executor.wait(&mut readback)).unwrap();
    readback.drawn.into_iter().map(Option::unwrap).collect()
}

fn greedy_tokens(mut executor: impl Executor, prompt: &[u32], count: u32) -> Vec<TokenId> {
    let length = prompt.len() as u32;
    let mut step = row_of(0, prompt.iter().map(|&id| Input::Token(TokenId(id))).collect(), vec![length - 1]);
    let mut readback = Readback::default();
    let next = |position| {
        executor.forward(&step).unwrap();
        executor.sample(&[Pick { output: 0, slot: Some(SlotId(0)), draw: Draw::default() }]).unwrap();
        executor.wait(&mut readback).unwrap();
        step = row_of(position, vec![Input::Slot(SlotId(0))], vec![0]);
        readback.drawn[0].as_ref().unwrap().token
    };
    (length..length + count).map(next).collect()
}

#[test]
fn the_real_model_gives_the_cpus_first_greedy_tokens() {
    on_emulator(&[], || {
        // "The capital of France is"
        let prompt = [504, 3575, 282, 4649, 314];
        let checkpoint = open_fixture(REAL_MODEL).unwrap();
        let cpu = Cpu::new(CpuOptions::default()).unwrap();
        let on_cpu = ModelExecutor::start(&checkpoint, 1, Some(64), move |shard| cpu.device(shard)).unwrap();
        let (cuda, on_card) = start(options(1, true), &checkpoint, 64).unwrap();
        assert_eq!(greedy_tokens(on_card, &prompt, 8), greedy_tokens(on_cpu, &prompt, 8));
        assert!(cuda.fingerprint().is_some(), "no matmul algorithm is batch-invariant on this card");
    });
}
