//! LoRA adapters, and new weights in the place of the old.

use std::sync::Arc;

use baton_check::{Conformance, require_same_bits};
use baton_core::{AdapterSlot, Draw, PageId, TokenId};
use baton_cuda::{Cuda, Options};
use baton_engine::{Executor, Input, Pick, Readback, Row, Step};
use baton_fixtures::{open_fixture, random_checkpoint};
use baton_model::program::AdapterSlots;
use baton_model::{Adapter, Checkpoint, ModelExecutor};
use baton_quant::KvEncoding;

use crate::quantized::reordered;
use crate::{assert_steady_after, kit, on_emulator, options, start, try_on_emulator};

const SLOT: AdapterSlot = AdapterSlot(0);

fn first_layer_of(model: &str) -> Checkpoint {
    open_fixture(model).unwrap().first_layers(1)
}

/// Each expert has biases, and its own order of columns.
fn quantized_experts() -> Checkpoint {
    first_layer_of("gpt_oss").with_encodings(Some(reordered()), KvEncoding::Bf16)
}

fn two_unfused_ranks_without_graphs() -> Conformance<'static> {
    Conformance::new(|checkpoint, kv_tokens| {
        let cuda = Cuda::open(options(2, false))?.without_fusion();
        ModelExecutor::start(checkpoint, 2, Some(kv_tokens), move |shard| cuda.device(shard))
    })
}

fn assert_adapters_conform(checkpoint: &Checkpoint) {
    let plain = kit(options(1, true));
    plain.applies_adapters(checkpoint).unwrap();
    two_unfused_ranks_without_graphs().adapters_have_the_bits_of(&plain, checkpoint).unwrap();
}

/// `rotate` adds its bias. The MLP's rows have two splits, and its outputs end within a block.
#[test]
fn adapters_of_a_dense_model_conform() {
    on_emulator(&[], || {
        let changes = [("model_type", "qwen2".into()), ("intermediate_size", 1056.into())];
        assert_adapters_conform(&random_checkpoint(&changes).unwrap());
    });
}

#[test]
fn adapters_of_quantized_experts_conform() {
    on_emulator(&[], || assert_adapters_conform(&quantized_experts()));
}

#[test]
fn adapters_of_latent_attention_conform() {
    on_emulator(&[], || assert_adapters_conform(&first_layer_of("deepseek_v3")));
}

/// The first has a LoRA rank of 256, and the last both experts and recurrent layers.
#[test]
fn adapters_match_peft() {
    on_emulator(&[], || {
        for adapter in ["lora-llama+rs", "lora-gptq-desc-act", "lora-qwen3_next"] {
            kit(options(1, true)).matches_peft(adapter).unwrap_or_else(|error| panic!("{adapter}: {error}"));
        }
    });
}

#[test]
fn new_weights_give_the_bits_of_a_fresh_start_through_the_old_graphs() {
    on_emulator(&[], || {
        for (model, ranks) in [("mixtral", 2), ("gptq-desc-act", 1)] {
            let outcome = kit(options(ranks, true)).loads_new_weights(&open_fixture(model).unwrap());
            outcome.unwrap_or_else(|error| panic!("{model}: {error}"));
        }
    });
}

/// An executor whose slots are empty, and two adapters that fit them.
fn start_with_slots(count: usize, options: Options) -> (ModelExecutor, [Arc<Adapter>; 2]) {
    // An adapter of the higher LoRA rank takes several copies.
    let checkpoint = random_checkpoint(&[("intermediate_size", 1024.into())]).unwrap();
    let adapters = [256, 16].map(|rank| Arc::new(Adapter::random(checkpoint.program(), 1, |_| rank)));
    let slots = AdapterSlots { count, bytes: adapters[0].spec().bytes as usize };
    (start(options, &checkpoint.with_adapter_slots(slots), 64).unwrap().1, adapters)
}

/// The first token of one sequence for each of the `adapters`.
fn decode(adapters: &[Option<AdapterSlot>]) -> Step {
    let rows = 0..adapters.len() as u32;
    let row = |index| Row { position: 0, inputs: index..index + 1, pages: index..index + 1, block: 1 };
    Step {
        rows: rows.clone().map(row).collect(),
        inputs: vec![Input::Token(TokenId(7)); adapters.len()],
        pages: rows.clone().map(PageId).collect(),
        adapters: adapters.to_vec(),
        outputs: rows.collect(),
        ..Step::default()
    }
}

fn first_logits(executor: &mut ModelExecutor) -> Vec<f32> {
    let mut logits = Vec::new();
    executor.read_logits(0, &mut logits).unwrap();
    executor.sample(&[]).and_then(|()| executor.wait(&mut Readback::default())).unwrap();
    logits
}

/// The emulator runs nothing until someone waits, so the step is still queued when the copy is.
#[test]
fn a_queued_step_keeps_the_adapter_whose_slot_is_being_filled() {
    let try_with = |settings| {
        try_on_emulator(settings, || {
            let (mut executor, [old, new]) = start_with_slots(1, options(2, false));
            executor.load_adapter_now(SLOT, old).unwrap();
            executor.forward(&decode(&[Some(SLOT)])).unwrap();
            let expected = first_logits(&mut executor);
            executor.forward(&decode(&[Some(SLOT)])).unwrap();
            executor.load_adapter_now(SLOT, new).unwrap();
            require_same_bits(&first_logits(&mut executor), &expected, 512)
                .expect("the step keeps its adapter");
        })
    };
    try_with(&[]).unwrap_or_else(|output| panic!("{output}"));
    let output = try_with(&[("FAULT", "dropped-stream-wait")]).expect_err("the fault went unnoticed");
    assert!(output.contains("the step keeps its adapter"), "{output}");
}

#[test]
fn any_mix_of_adapters_replays_a_graph_and_filling_a_slot_neither_allocates_nor_waits_for_a_stream() {
    // The self-check launches two graphs, so the emulator turns strict only if each of four steps launches one.
    assert_steady_after("6", || {
        let (mut executor, [large, small]) = start_with_slots(2, options(1, true));
        let (first, second) = (Some(AdapterSlot(0)), Some(AdapterSlot(1)));
        let run = |executor: &mut ModelExecutor, adapters: &[Option<AdapterSlot>]| {
            executor.forward(&decode(adapters)).unwrap();
            let pick = Pick { output: 0, slot: None, draw: Draw::default() };
            let mut readback = Readback::default();
            executor.sample(&[pick]).and_then(|()| executor.wait(&mut readback)).unwrap();
            // A part of a slot that no copy reached would hold NaNs.
            assert!(readback.drawn[0].is_some(), "the logits are not finite for {adapters:?}");
        };
        executor.load_adapter_now(AdapterSlot(0), large.clone()).unwrap();
        executor.load_adapter_now(AdapterSlot(1), small).unwrap();
        for adapters in [&[None][..], &[first], &[second, None, first], &[second, second]] {
            run(&mut executor, adapters);
        }
        executor.load_adapter_now(AdapterSlot(1), large).unwrap();
        run(&mut executor, &[first, second]);
        executor
    });
}

#[test]
fn slots_take_their_memory_from_the_pool_and_too_many_are_refused() {
    on_emulator(&[("MEMORY_MIB", "96")], || {
        let checkpoint = random_checkpoint(&[]).unwrap();
        let pool_bytes = |count| {
            let checkpoint = checkpoint.with_adapter_slots(AdapterSlots { count, bytes: 4 << 20 });
            let cuda = Cuda::open(options(1, false)).unwrap();
            let executor = ModelExecutor::start(&checkpoint, 1, None, move |shard| cuda.device(shard));
            executor
                .map(|executor| executor.capacity().pages as usize * checkpoint.program().cache.page_bytes)
        };
        let taken = pool_bytes(1).unwrap() - pool_bytes(3).unwrap();
        assert!(taken.abs_diff(8 << 20) < 64 << 10, "{taken}");
        let error = pool_bytes(40).unwrap_err().0;
        assert!(
            error.contains("40 adapter slots need 0.16 GiB") && error.contains("--adapter-mib"),
            "{error}"
        );
    });
}

/// The fault needs more splits than a narrow probe has.
#[test]
fn a_fault_on_long_rows_fails_the_self_check() {
    let bug = [("REPLACE", "split < args.splits"), ("WITH", "split < 1")];
    let output = try_on_emulator(&bug, || drop(start_with_slots(1, options(1, false))))
        .expect_err("the fault went unnoticed");
    assert!(output.contains("failed its self-check in adapter_shrink and adapter_expand: row 0"), "{output}");
}
