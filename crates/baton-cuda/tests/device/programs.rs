//! The same bits from every way of running a program: fused or not, and on any number of ranks.

use baton_check::{Conformance, Scenario, mixed_layers};
use baton_cuda::Cuda;
use baton_engine::Executor;
use baton_fixtures::{TINY_MODELS, open_folder, random_checkpoint, tiny_model_path};
use baton_model::program::{Activate, Activation, BufferId, Op};
use baton_model::{AttentionShape, Checkpoint, ModelExecutor, Program, Window};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::{kit, on_emulator, options, start};

const SINKS: Option<Window> = Some(Window { size: 21, sinks: 4 });

/// Runs `program` in place of each checkpoint's own. It must have the same weights.
pub(crate) fn kit_for(program: &Program, ranks: usize, fuses: bool) -> Conformance<'_> {
    Conformance::new(move |checkpoint, kv_tokens| {
        let cuda = Cuda::open(options(ranks, true))?;
        let cuda = if fuses { cuda } else { cuda.without_fusion() };
        let shards = program.shards(ranks)?;
        ModelExecutor::start(checkpoint, ranks, Some(kv_tokens), move |own| {
            cuda.device(&shards[own.rank.index])
        })
    })
}

#[test]
fn fusing_changes_no_bit() {
    on_emulator(&[], || {
        for (model, window) in TINY_MODELS.into_iter().zip([SINKS, None].into_iter().cycle()) {
            let checkpoint = open_folder(&tiny_model_path(model), window).unwrap();
            let [fused, unfused] = [true, false].map(|fuses| kit_for(checkpoint.program(), 1, fuses));
            unfused
                .has_the_bits_of(&fused, &checkpoint, 70)
                .unwrap_or_else(|error| panic!("{model}: {error}"));
        }
    });
}

fn assert_ranks_change_no_bit(checkpoint: &Checkpoint, counts: &[usize], tokens: usize) {
    for &ranks in counts {
        let outcome = kit(options(ranks, true)).has_the_bits_of(&kit(options(1, true)), checkpoint, tokens);
        outcome.unwrap_or_else(|error| panic!("{ranks} ranks: {error}"));
    }
}

/// The last step is one token, which replays graphs.
#[test]
fn uneven_and_padded_shards_give_the_bits_of_one_rank() {
    on_emulator(&[], || assert_ranks_change_no_bit(&mixed_layers().unwrap(), &[2, 3, 4], 65));
}

/// A rank's number of heads decides how its attention is cut into tasks, over more than one split of keys.
#[test]
fn the_fixtures_give_the_bits_of_one_rank() {
    on_emulator(&[("MULTIPROCESSORS", "8")], || {
        for (model, counts, tokens) in
            [("llama", &[2, 4][..], 321), ("qwen2-mixed", &[2], 65), ("qwen3", &[4], 65)]
        {
            assert_ranks_change_no_bit(&open_folder(&tiny_model_path(model), None).unwrap(), counts, tokens);
        }
    });
}

#[test]
fn layers_may_differ_in_their_heads_and_windows() {
    on_emulator(&[], || {
        let checkpoint = mixed_layers().unwrap();
        kit(options(1, true)).matches_reference_on(&checkpoint, 70, 1).unwrap();
        kit(options(1, true)).is_invariant_on(&checkpoint, 70, 1).unwrap();
        kit(options(1, true)).is_invariant(Scenario::of("qwen2-mixed")).unwrap();
        kit(options(1, true)).copies_pages_and_keeps_logits("qwen2-mixed").unwrap();
        let (_, executor) = start(options(1, true), &checkpoint, 160).unwrap();
        assert_eq!(executor.capacity().pages as usize, 10 * checkpoint.program().cache.groups.len());
    });
}

#[test]
fn a_page_may_hold_heads_whose_sizes_do_not_divide_it() {
    on_emulator(&[], || {
        let layers =
            [64, 16].map(|head_size| AttentionShape { heads: 2, kv_heads: 1, head_size, window: None });
        let checkpoint = random_checkpoint(&[]).unwrap().with_layers(&layers);
        kit(options(1, true)).matches_reference_on(&checkpoint, 70, 1).unwrap();
    });
}

fn inputs_of(op: &mut Op) -> Vec<&mut BufferId> {
    match op {
        Op::Norm(op) => vec![&mut op.input],
        Op::MatMul(op) => vec![&mut op.input],
        Op::Activate(op) => vec![&mut op.gate, &mut op.up],
        Op::Add(op) => vec![&mut op.residual, &mut op.update],
        Op::Rope(op) => vec![&mut op.input],
        Op::WriteKv(op) => vec![&mut op.keys, &mut op.values],
        Op::Attend(op) => vec![&mut op.queries],
        Op::Logits(op) => vec![&mut op.input],
        _ => Vec::new(),
    }
}

/// Multiplies attention's result by a gate, so that it is needed in f32.
fn gate_attention(program: &mut Program) {
    let at = program.ops.iter().position(|op| matches!(op, Op::Attend(_))).unwrap();
    let (gate, up) = (program.ops[at].inputs()[0], program.ops[at].outputs()[0]);
    let output = BufferId(program.buffers.len());
    program.buffers.push(program[up].clone());
    *inputs_of(&mut program.ops[at + 1])[0] = output;
    program.ops.insert(at + 1, Op::Activate(Activate { function: Activation::Silu, gate, up, output }));
}

/// Makes some operations read another earlier buffer. All buffers have one width.
fn rewire(program: &mut Program, random: &mut StdRng) {
    let mut earlier: Vec<BufferId> = Vec::new();
    for op in &mut program.ops {
        let takes_any = matches!(op, Op::MatMul(_));
        for input in inputs_of(op) {
            let head_size = program.buffers[input.0].head_size;
            let mut choices = earlier.clone();
            choices.retain(|other| takes_any || program.buffers[other.0].head_size == head_size);
            if random.random_bool(0.3) {
                *input = *choices.choose(random).unwrap();
            }
        }
        earlier.extend(op.outputs());
    }
}

/// Each device compares every kernel with the interpreter when it starts.
#[test]
fn operations_run_in_any_arrangement() {
    on_emulator(&[], || {
        for seed in 0..12 {
            let family = [("model_type", ["qwen2", "qwen3"][seed % 2].into())];
            let layer = AttentionShape { heads: 2, kv_heads: 2, head_size: 32, window: SINKS };
            let checkpoint = random_checkpoint(&family).unwrap().with_layers(&[layer]);
            let mut program = checkpoint.program().clone();
            if seed % 3 == 0 {
                gate_attention(&mut program);
            }
            rewire(&mut program, &mut StdRng::seed_from_u64(seed as u64));
            for (ranks, fuses) in [(1, false), (2, true)] {
                let outcome = kit_for(&program, ranks, fuses).has_the_bits_of(
                    &kit_for(&program, 1, true),
                    &checkpoint,
                    30,
                );
                outcome.unwrap_or_else(|error| panic!("seed {seed} on {ranks} rank(s): {error}\n{program}"));
            }
        }
    });
}
