//! The int8 cache, and sequences that are split among threads.

use baton_check::{Finding, Scenario, Trial, mixed_layers};
use baton_core::{PageId, TokenId};
use baton_engine::{Input, Row, Step};
use baton_fixtures::{open_fixture, random_checkpoint};
use baton_model::Window;
use baton_model::program::ProbeWidths;
use baton_quant::KvEncoding::{self, Bf16, Int8};

use super::*;
use crate::kernels::rows::Rows;
use crate::kernels::start_threads;
use crate::lanes::{Kernels, with_lanes};
use crate::tests::{best, every_set, kit};
use crate::{Cpu, CpuOptions};

const HEAD_SIZE: usize = 64;

/// One sequence in a layer with a single head.
struct OneHead {
    keys: Vec<f32>,
    values: Vec<f32>,
    space: AttentionSpace,
}

impl OneHead {
    fn new(tokens: usize) -> Self {
        let wave = |speed: f32| (0..tokens * HEAD_SIZE).map(|index| (speed * index as f32).sin()).collect();
        Self { keys: wave(0.37), values: wave(0.11), space: AttentionSpace::default() }
    }

    /// Writes all tokens to the cache, and gives the attention of those from `first` on.
    fn attend(&mut self, kernels: Kernels, threads: usize, encoding: KvEncoding, first: usize) -> Vec<f32> {
        let checkpoint = random_checkpoint(&[]).unwrap().with_encodings(None, encoding);
        let program = checkpoint.program();
        let tokens = self.keys.len() / HEAD_SIZE;
        let layer = program.cache.layers[0];
        let pages = tokens.div_ceil(PAGE_TOKENS);
        let step = Step {
            rows: vec![Row { position: 0, inputs: 0..tokens as u32, pages: 0..pages as u32, block: 1 }],
            inputs: vec![Input::Token(TokenId(0)); tokens],
            pages: (0..pages as u32).map(PageId).collect(),
            ..Step::default()
        };
        let mut threads = start_threads(threads, program).unwrap();
        let mut cache = KvCache::new(&program.cache, pages).unwrap();
        let mut batch = Batch::default();
        batch.begin(&step, 1, &[]);
        let write =
            KvWrite { batch: &batch, layer, keys: heads(&self.keys), values: heads(&self.values).rows };
        with_lanes!(kernels, |lanes| write.run(lanes, &mut threads, &mut cache));

        batch.live.drain(..first);
        let queries = vec![0.5; (tokens - first) * HEAD_SIZE];
        let attention = Attention {
            batch: &batch,
            cache: &cache,
            layer,
            queries: heads(&queries),
            sink_queries: heads(&queries),
            rotated_queries: None,
            score_divisor: 1.0,
            soft_cap: None,
            null_logits: Some(&[1.5]),
        };
        let mut output = vec![0.0; queries.len()];
        let to = Writer::store(&mut output, HEAD_SIZE);
        with_lanes!(kernels, |lanes| attention.run(lanes, &mut threads, &mut self.space, &to));
        output
    }
}

fn heads(values: &[f32]) -> Heads<'_> {
    let rows = Rows { values, count: values.len() / HEAD_SIZE, width: HEAD_SIZE, stride: HEAD_SIZE };
    Heads { rows, head_size: HEAD_SIZE, norm: None, angles: None, tokens: &[] }
}

#[test]
fn one_sequence_is_split_among_threads_and_keeps_its_bits() {
    let mut head = OneHead::new(3 * BLOCK_KEYS + 2);
    for encoding in [Bf16, Int8] {
        // Of the last four tokens, two see nothing of the last block.
        let first = 3 * BLOCK_KEYS - 2;
        let alone = head.attend(best(), 1, encoding, first);
        assert_eq!(head.space.schedule.tasks.len(), 1);
        assert_eq!(head.attend(best(), 3, encoding, first), alone);
        assert_eq!(head.space.schedule.tasks.len(), 4);
    }
}

#[test]
fn a_nan_in_a_key_or_a_value_reaches_just_the_tokens_that_see_it() {
    for kernels in Kernels::under_test() {
        for (encoding, is_key) in [(Bf16, true), (Bf16, false), (Int8, true), (Int8, false)] {
            let mut head = OneHead::new(5);
            let poisoned = if is_key { &mut head.keys } else { &mut head.values };
            poisoned[3 * HEAD_SIZE + 20] = f32::NAN;
            let output = head.attend(kernels, 1, encoding, 0);
            let has_nan: Vec<bool> =
                output.chunks(HEAD_SIZE).map(|row| row.iter().any(|value| value.is_nan())).collect();
            assert_eq!(has_nan, [false, false, false, true, true], "{kernels:?}, {encoding:?}, {is_key}");
        }
    }
}

#[test]
fn int8_gives_what_bf16_gives_for_numbers_that_both_hold_exactly() {
    let mut head = OneHead::new(40);
    for numbers in [&mut head.keys, &mut head.values] {
        for (token, row) in numbers.chunks_mut(HEAD_SIZE).enumerate() {
            // The scale is zero or a power of two, and differs between neighbours.
            let scale = (token % 3) as f32 / 128.0;
            row[token] = -1.0;
            row.iter_mut().for_each(|value| *value = (*value * 127.0).round() * scale);
        }
    }
    for kernels in Kernels::under_test() {
        assert_eq!(head.attend(kernels, 1, Int8, 0), head.attend(kernels, 1, Bf16, 0), "{kernels:?}");
    }
}

/// The golden bits show that all kernel sets agree on these, so one set is enough.
#[test]
fn int8_works_with_soft_caps_null_logits_and_shared_layers() {
    for model in ["gemma2", "gpt_oss", "gemma4"] {
        let checkpoint = open_fixture(model).unwrap().with_encodings(None, Int8);
        for probe in checkpoint.program().probes(ProbeWidths::Narrow) {
            let cpu = Cpu::with_kernels(CpuOptions::default(), best()).unwrap();
            for Finding { subject, outcome } in
                Trial::new(&probe, |probe| cpu.device(probe)).unwrap().check_kernels()
            {
                assert!(outcome.is_ok(), "{model}, {subject}: {outcome:?}");
            }
        }
        kit(best(), 2, 1).is_invariant_on(&checkpoint, 64, 1).unwrap();
    }
}

#[test]
fn int8_is_right_and_invariant_under_every_mask() {
    let long =
        Scenario { tokens: 560, window: Some(Window { size: 263, sinks: 3 }), ..Scenario::of("llama") };
    let threaded = kit(best(), 5, 1);
    threaded.works_with_an_int8_cache("llama").unwrap();
    threaded.matches_reference(long.in_int8()).unwrap();
    threaded.is_invariant(long.in_int8()).unwrap();
    let with_sinks = Scenario { tokens: 64, ..Scenario::masks("llama")[1] };
    for kit in every_set() {
        kit.is_invariant(with_sinks.in_int8()).unwrap();
    }
}

#[test]
fn int8_takes_any_head_size_and_group() {
    for (head_size, heads) in [(16, 1), (32, 7), (80, 3), (112, 5), (272, 2), (512, 1)] {
        let sizes = [("head_dim", head_size.into()), ("num_attention_heads", heads.into())];
        let checkpoint = random_checkpoint(&sizes).unwrap().with_encodings(None, Int8);
        let first = kit(best(), 2, 1);
        first.matches_reference_on(&checkpoint, 40, 1).unwrap();
        for kit in every_set() {
            kit.has_the_bits_of(&first, &checkpoint, 40).unwrap();
        }
    }
}

#[test]
fn int8_keeps_its_bits_on_several_ranks() {
    let checkpoint = mixed_layers().unwrap().with_encodings(None, Int8);
    kit(best(), 4, 3).has_the_bits_of(&kit(best(), 1, 1), &checkpoint, 70).unwrap();
}
