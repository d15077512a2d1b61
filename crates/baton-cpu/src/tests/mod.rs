//! The whole device, through the executor, on every kernel set.

mod adapters;
mod encoders;
mod golden;
mod hybrids;
mod packed;
mod pages;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use baton_check::{Conformance, Finding, Inspect, Scenario, Trial, mixed_layers};
use baton_core::{AdapterSlot, CacheKind, Draw, NoiseKey, PageId, SlotId, TokenId};
use baton_engine::{DeviceError, Executor, Input, Pick, Readback, Row, RowState, StateWrite, Step};
use baton_fixtures::{
    FAMILIES, HYBRIDS, LATENT_MODELS, REAL_MODEL, TINY_MODELS, open_fixture, random_checkpoint,
};
use baton_model::program::{AdapterSlots, ProbeWidths};
use baton_model::{Adapter, Checkpoint, Device, ModelExecutor, Program, Window};
use baton_quant::{Encoding, KvEncoding};
use half::bf16;

use crate::lanes::Kernels;
use crate::plan::Fusion;
use crate::{Cpu, CpuOptions, KernelSet};

pub(crate) fn start(
    cpu: Cpu,
    checkpoint: &Checkpoint,
    ranks: usize,
    kv_tokens: Option<usize>,
) -> Result<ModelExecutor, DeviceError> {
    ModelExecutor::start(checkpoint, ranks, kv_tokens, move |program| cpu.device(program))
}

pub(crate) fn kit(kernels: Kernels, threads: usize, ranks: usize) -> Conformance<'static> {
    // Shown with a failure, to say where it happened.
    println!("{kernels:?}, {threads} threads, {ranks} ranks");
    Conformance::new(move |checkpoint, kv_tokens| {
        let cpu = Cpu::with_kernels(CpuOptions { threads, ranks, ..CpuOptions::default() }, kernels)?;
        start(cpu, checkpoint, ranks, Some(kv_tokens))
    })
}

pub(crate) fn unfused_kit(kernels: Kernels, ranks: usize) -> Conformance<'static> {
    Conformance::new(move |checkpoint, kv_tokens| {
        let mut cpu = Cpu::with_kernels(CpuOptions { ranks, ..CpuOptions::default() }, kernels)?;
        cpu.fusion = Fusion::Off;
        start(cpu, checkpoint, ranks, Some(kv_tokens))
    })
}

pub(crate) fn every_set() -> impl Iterator<Item = Conformance<'static>> {
    Kernels::under_test().into_iter().map(|kernels| kit(kernels, 2, 1))
}

pub(crate) fn best() -> Kernels {
    KernelSet::best().kernels().unwrap()
}

#[test]
fn each_kernel_of_every_set_agrees_with_plain_arithmetic() {
    let probes = open_fixture("qwen3").unwrap().program().probes(ProbeWidths::Real);
    for kernels in Kernels::under_test() {
        let cpu = Cpu::with_kernels(CpuOptions::default(), kernels).unwrap();
        let findings = Trial::new(&probes[0], |probe| cpu.device(probe)).unwrap().check_kernels();
        assert!(
            findings.len() > 12 && findings.iter().all(|finding| finding.outcome.is_ok()),
            "{kernels:?}: {findings:#?}"
        );
    }
}

#[test]
fn fusion_changes_no_bit() {
    let mut checkpoints = Vec::from(TINY_MODELS.map(|model| open_fixture(model).unwrap()));
    checkpoints.push(mixed_layers().unwrap());
    for kernels in Kernels::under_test() {
        for ranks in [1, 2] {
            for checkpoint in &checkpoints {
                unfused_kit(kernels, ranks).has_the_bits_of(&kit(kernels, 2, 1), checkpoint, 48).unwrap();
            }
        }
    }
}

/// The golden bits show that all kernel sets agree on these, so one set is enough.
#[test]
fn every_family_is_right_and_keeps_its_bits() {
    let (fused, unfused) = (kit(best(), 2, 1), unfused_kit(best(), 1));
    let check = |model: &str, ranks: usize| -> baton_check::Outcome {
        let checkpoint = open_fixture(model)?;
        for probe in checkpoint.program().probes(ProbeWidths::Narrow) {
            let cpu = Cpu::with_kernels(CpuOptions::default(), best())?;
            for Finding { subject, outcome } in Trial::new(&probe, |probe| cpu.device(probe))?.check_kernels()
            {
                outcome.map_err(|error| format!("{subject}: {error}"))?;
            }
        }
        fused.matches_transformers(model, None)?;
        fused.is_invariant_on(&checkpoint, 64, 1)?;
        kit(best(), ranks, ranks).has_the_bits_of(&fused, &checkpoint, 48)?;
        unfused.has_the_bits_of(&fused, &checkpoint, 48)
    };
    let failure = |model, ranks| check(model, ranks).err().map(|error| format!("{model}: {error}"));
    let mut failures: Vec<String> = FAMILIES.into_iter().filter_map(|model| failure(model, 2)).collect();
    failures.extend(HYBRIDS.into_iter().chain(LATENT_MODELS).filter_map(|model| failure(model, 4)));
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn layers_of_different_shapes_are_right_and_invariant() {
    let checkpoint = mixed_layers().unwrap();
    for kit in every_set().chain([kit(best(), 3, 3)]) {
        kit.matches_reference_on(&checkpoint, 64, 1).unwrap();
        kit.is_invariant_on(&checkpoint, 64, 1).unwrap();
    }
    // This model is poisoned, so each cache group gets pages that the other has filled with NaN.
    kit(best(), 2, 1).is_invariant(Scenario::of("qwen2-mixed")).unwrap();
}

#[test]
fn every_architecture_matches_transformers() {
    for kit in every_set() {
        for model in TINY_MODELS {
            kit.matches_transformers(model, None).unwrap();
        }
    }
}

#[test]
fn the_real_model_matches_transformers_on_one_rank_and_on_three() {
    for ranks in [1, 3] {
        let agreement =
            kit(best(), 2, ranks).matches_transformers(REAL_MODEL, (ranks > 1).then_some(256)).unwrap();
        println!("{agreement:?}");
    }
}

#[test]
fn windows_sinks_and_blocks_match_the_dense_reference() {
    for kit in every_set() {
        for scenario in Scenario::masks("llama") {
            kit.matches_reference(Scenario { tokens: 64, ..scenario }).unwrap();
        }
    }
}

#[test]
fn bits_do_not_depend_on_rows_neighbours_or_pages() {
    for kit in every_set() {
        for scenario in Scenario::masks("llama").into_iter().chain(["llama2", "qwen3"].map(Scenario::of)) {
            kit.is_invariant(Scenario { tokens: 64, ..scenario }).unwrap();
        }
    }
}

#[test]
fn several_blocks_of_keys_are_right_and_invariant() {
    let long = Scenario { tokens: 288, ..Scenario::of("llama") };
    for kit in every_set() {
        kit.is_invariant(long).unwrap();
    }
    let kit = kit(best(), 2, 1);
    for window in [None, Some(Window { size: 263, sinks: 3 }), Some(Window { size: 9, sinks: 259 })] {
        let scenario = Scenario { tokens: 560, window, ..long };
        kit.matches_reference(scenario).unwrap();
        kit.is_invariant(scenario).unwrap();
    }
}

#[test]
fn any_head_size_and_group_matches_the_reference() {
    for (head_size, heads) in [(16, 1), (32, 7), (80, 3), (112, 5), (272, 2), (512, 1), (16, 100)] {
        let sizes = [
            ("head_dim", head_size),
            ("num_attention_heads", heads),
            ("vocab_size", 277),
            ("hidden_size", 48),
        ];
        let checkpoint = random_checkpoint(&sizes.map(|(key, size)| (key, size.into()))).unwrap();
        for kit in every_set() {
            kit.matches_reference_on(&checkpoint, 40, 1).unwrap();
        }
    }
}

#[test]
fn ranks_match_transformers_and_keep_their_bits() {
    for (model, threads, ranks) in [("llama", 4, 2), ("qwen2", 1, 2), ("qwen3", 4, 4)] {
        let kit = kit(best(), threads, ranks);
        kit.matches_transformers(model, None).unwrap();
        kit.is_invariant(Scenario::of(model)).unwrap();
        kit.feeds_tokens_through_slots(model).unwrap();
        kit.copies_pages_and_keeps_logits(model).unwrap();
    }
}

#[test]
fn any_number_of_ranks_gives_the_same_bits() {
    // The last rank's columns of this model's residual and MLP are nothing but padding.
    let narrow = random_checkpoint(&[("hidden_size", 48.into()), ("intermediate_size", 16.into())]).unwrap();
    let cases = [
        (mixed_layers().unwrap(), &[2, 3, 4][..]),
        (narrow, &[4]),
        (open_fixture("qwen2").unwrap(), &[2]),
        (open_fixture("qwen3").unwrap(), &[2, 4]),
    ];
    for kernels in Kernels::under_test() {
        for (checkpoint, counts) in &cases {
            for &ranks in *counts {
                kit(kernels, 4, ranks).has_the_bits_of(&kit(kernels, 2, 1), checkpoint, 70).unwrap();
            }
        }
    }
    kit(best(), 3, 3).has_the_bits_of(&kit(best(), 2, 1), &open_fixture(REAL_MODEL).unwrap(), 24).unwrap();
}

#[test]
fn every_rank_gets_an_embeddings_negative_zeros() {
    let checkpoint = random_checkpoint(&[]).unwrap();
    let cpu = Cpu::with_kernels(CpuOptions { ranks: 2, ..CpuOptions::default() }, best()).unwrap();
    let step = Step {
        rows: vec![Row { position: 0, inputs: 0..2, pages: 0..1, block: 1 }],
        inputs: vec![Input::Token(TokenId(0)), Input::Token(TokenId(511))],
        pages: vec![PageId(0)],
        hidden: vec![0, 1],
        ..Step::default()
    };
    let embed = |shard: &Program| {
        let mut device = cpu.device(shard).unwrap();
        checkpoint.load(shard, &mut device, || Ok(())).unwrap();
        let table = shard.vocab_matrices()[0];
        device.load_matrix(table, &vec![bf16::NEG_ZERO; shard[table].size()]).unwrap();
        let capacity = device.propose_capacity(Some(16)).unwrap();
        device.reserve(capacity).unwrap();
        let (_, embedded) = &device.trace(&step).unwrap()[0].results[0];
        let bits: Vec<u32> = embedded.iter().map(|value| value.to_bits()).collect();
        assert_eq!(bits, vec![(-0.0f32).to_bits(); 2 * shard.hidden]);
    };
    std::thread::scope(|scope| {
        for shard in checkpoint.program().shards(2).unwrap() {
            scope.spawn(move || embed(&shard));
        }
    });
}

#[test]
fn the_last_rank_may_hold_a_single_token() {
    let kit = kit(best(), 4, 4);
    kit.matches_reference_on(&random_checkpoint(&[("vocab_size", 385.into())]).unwrap(), 20, 1).unwrap();
    kit.samples_as_the_plain_sampler(385, 16).unwrap();
}

#[test]
fn tokens_feed_back_through_slots() {
    kit(best(), 2, 1).feeds_tokens_through_slots("llama").unwrap();
}

#[test]
fn draws_are_those_of_the_plain_sampler() {
    for kit in every_set() {
        kit.samples_as_the_plain_sampler(1003, 150).unwrap();
        kit.samples_ties_and_failures().unwrap();
    }
    kit(best(), 2, 1).samples_as_the_plain_sampler(20_011, 24).unwrap();
}

#[test]
fn the_pool_fits_the_memory_or_the_error_says_what_to_do() {
    let checkpoint = open_fixture("llama").unwrap();
    let capacity = |memory, kv_tokens| {
        let cpu = Cpu::with_kernels(CpuOptions { memory, ..CpuOptions::default() }, best()).unwrap();
        start(cpu, &checkpoint, 1, kv_tokens).map(|executor| executor.capacity()).map_err(|error| error.0)
    };
    assert_eq!(capacity(usize::MAX, Some(100)).unwrap().tokens(), 112);
    assert_eq!(capacity(usize::MAX, None).unwrap().tokens(), 128 << 10);
    let pool = capacity(16 << 20, None).unwrap().pages as usize * checkpoint.program().cache.page_bytes;
    assert!((4 << 20..8 << 20).contains(&pool), "{pool}");
    assert!(
        capacity(16 << 20, Some(1 << 20))
            .unwrap_err()
            .ends_with("16 MiB of memory is available; lower --kv-tokens")
    );
    assert!(capacity(1000, None).unwrap_err().ends_with("use a smaller model or more memory"));
}

#[test]
fn the_pool_holds_its_tokens_in_every_cache_group() {
    let checkpoint = mixed_layers().unwrap();
    let groups = checkpoint.program().cache.groups.len() as u32;
    let cpu = Cpu::with_kernels(CpuOptions::default(), best()).unwrap();
    assert!(groups > 1);
    assert_eq!(start(cpu, &checkpoint, 1, Some(100)).unwrap().capacity().pages, 7 * groups);
}

#[test]
fn the_fingerprint_names_neither_threads_nor_ranks_nor_the_kernel_set() {
    let cpu = |threads, ranks| {
        Cpu::new(CpuOptions { threads, ranks, kernels: KernelSet::Portable, memory: 1 << 30 })
    };
    let [one, two, split] = [(1, 1), (2, 1), (8, 2)].map(|(threads, ranks)| cpu(threads, ranks).unwrap());
    let best = Cpu::new(CpuOptions::default()).unwrap();
    for other in [&two, &split, &best] {
        assert_eq!(other.fingerprint(), one.fingerprint());
    }
    assert_eq!([two.description(), split.description()], ["cpu portable x2", "cpu portable x8, 2 ranks"]);
    assert_eq!(cpu(0, 1).err().unwrap().to_string(), "the number of threads is 0; it must be at least 1");
}

/// Prefills two prompts, decodes them, and returns the bits of every draw's token and log-prob. The second
/// has an adapter if the executor has a slot.
fn generate(executor: &mut ModelExecutor, readback: &mut Readback, prompt: u32) -> Vec<(TokenId, u32)> {
    let state_pages = match executor.cache_groups().last().unwrap().kind {
        CacheKind::State { pages } => pages as u32,
        _ => 0,
    };
    let groups = executor.cache_groups().len() as u32 - u32::from(state_pages > 0);
    let mut drawn = Vec::new();
    let pool_pages = executor.capacity().pages;
    for (position, count) in [(0, prompt)].into_iter().chain((prompt..prompt + 8).map(|at| (at, 1))) {
        let mut step = Step::default();
        let mut picks = Vec::new();
        let pages = (position + count).div_ceil(16);
        step.state_pages.extend((pool_pages - 2 * state_pages..pool_pages).map(PageId));
        for sequence in 0..2 {
            let slot = SlotId(sequence);
            let input = |index| {
                if position == 0 { Input::Token(TokenId(index + sequence)) } else { Input::Slot(slot) }
            };
            step.inputs.extend((0..count).map(input));
            let first_page = step.pages.len() as u32;
            for group in 0..groups {
                step.pages.extend((0..pages).map(|page| PageId(2 * (page * groups + group) + sequence)));
            }
            let part = |length: u32| sequence * length..(sequence + 1) * length;
            step.rows.push(Row {
                position,
                inputs: part(count),
                pages: first_page..first_page + pages,
                block: 1,
            });
            step.set_adapter((sequence == 1 && executor.adapter_slots() > 0).then_some(AdapterSlot(0)));
            if state_pages > 0 {
                let state = sequence * state_pages;
                step.state_writes.push(StateWrite { tokens: count, state });
                step.states.push(RowState { read: (position > 0).then_some(state), writes: part(1) });
            }
            step.outputs.push(part(count).end - 1);
            let noise = NoiseKey::new(1, sequence, position);
            let draw = Draw { temperature: 0.9, top_p: 0.9, logprobs: Some(2), noise, ..Draw::default() };
            picks.push(Pick { output: sequence, slot: Some(slot), draw });
        }
        executor.forward(&step).unwrap();
        executor.sample(&picks).unwrap();
        executor.wait(readback).unwrap();
        drawn.extend(
            readback.drawn.iter().flatten().map(|drawn| (drawn.token, drawn.logprob.unwrap().to_bits())),
        );
    }
    drawn
}

#[test]
fn bits_do_not_depend_on_the_number_of_threads() {
    let checkpoint = open_fixture("qwen3").unwrap();
    for kernels in Kernels::under_test() {
        let [one, two, seven] = [1, 2, 7].map(|threads| {
            let cpu = Cpu::with_kernels(CpuOptions { threads, ..CpuOptions::default() }, kernels).unwrap();
            generate(&mut start(cpu, &checkpoint, 1, Some(256)).unwrap(), &mut Readback::default(), 50)
        });
        assert_eq!(one.len(), 18);
        assert!(one == two && one == seven, "{kernels:?}");
    }
}

thread_local! {
    /// Where this thread's allocations are counted, if anywhere.
    static ALLOCATIONS: Cell<Option<&'static AtomicUsize>> = const { Cell::new(None) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.get().map(|count| count.fetch_add(1, Ordering::Relaxed));
        // SAFETY: guaranteed by the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: guaranteed by the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn steady_steps_allocate_nothing() {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let reordered = Encoding::SAMPLES.into_iter().find(|encoding| encoding.reordered);
    for (model, encoding) in [
        ("qwen3", None),
        ("gemma4-moe", None),
        ("glm4_moe", None),
        ("glm4_moe", reordered),
        ("qwen3_next", None),
        ("nemotron_h", None),
        ("deepseek_v3", None),
    ] {
        let mut checkpoint = open_fixture(model).unwrap();
        if encoding.is_some() {
            checkpoint = checkpoint.with_encodings(encoding, KvEncoding::Bf16);
        }
        let cpu = Cpu::with_kernels(CpuOptions { threads: 1, ..CpuOptions::default() }, best()).unwrap();
        let make_device = move |program: &_| {
            ALLOCATIONS.set(Some(&COUNT));
            cpu.device(program)
        };
        let adapter = Arc::new(Adapter::random(checkpoint.program(), 1, |_| 8));
        let slots = AdapterSlots { count: 1, bytes: adapter.spec().bytes as usize };
        let mut executor =
            ModelExecutor::start(&checkpoint.with_adapter_slots(slots), 1, Some(256), make_device).unwrap();
        executor.load_adapter_now(AdapterSlot(0), adapter).unwrap();
        let mut readback = Readback::default();
        let mut allocations = || {
            generate(&mut executor, &mut readback, 50);
            COUNT.swap(0, Ordering::Relaxed)
        };
        assert!(allocations() > 0);
        // The executor's channel allocates once, whenever its thread first has to sleep.
        assert!((0..4).any(|_| allocations() == 0), "{model}");
    }
}
