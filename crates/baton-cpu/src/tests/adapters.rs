//! The whole device, with adapters and with new weights.

use std::sync::Arc;

use baton_check::{AdapterCheck, Finding, Outcome, Trial, Workload, mixed_layers};
use baton_core::{AdapterSlot, PageId, TokenId};
use baton_engine::{Executor, Input, Readback, Row, Step};
use baton_fixtures::{ADAPTERS, open_fixture};
use baton_model::program::{AdapterShard, AdapterSlots, ProbeWidths};
use baton_model::{Adapter, Checkpoint, Device, Receipt};
use baton_quant::{Encoding, KvEncoding};
use half::bf16;

use crate::lanes::Kernels;
use crate::tests::{best, kit, start, unfused_kit};
use crate::{Cpu, CpuOptions};

/// Dense, with biases, with experts, recurrent, and latent.
const MODELS: [&str; 6] = ["llama", "qwen2", "gemma4-moe", "gpt_oss", "granitemoehybrid", "deepseek_v3"];
/// These tiny models magnify rounding beyond what `applies_adapters` allows. PEFT's results and the check of each
/// kernel show that they are right.
const SENSITIVE_MODELS: [&str; 2] = ["qwen3_next", "nemotron_h"];
const QUANTIZED_MODELS: [&str; 3] = ["awq", "fp8-blocks", "gptq-desc-act"];

fn cpu(threads: usize) -> Cpu {
    Cpu::with_kernels(CpuOptions { threads, ..CpuOptions::default() }, best()).unwrap()
}

fn require_all(names: impl IntoIterator<Item = &'static str>, check: impl Fn(&str) -> Outcome) {
    let failure = |name| check(name).err().map(|error| format!("{name}: {error}"));
    let failures: Vec<String> = names.into_iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn every_adapter_matches_peft() {
    require_all(ADAPTERS, |name| kit(best(), 2, 1).matches_peft(name).map(drop));
}

#[test]
fn adapters_are_right_and_keep_their_bits_whatever_the_batch_fusion_threads_and_ranks() {
    let fused = kit(best(), 1, 1);
    require_all(MODELS.into_iter().chain(SENSITIVE_MODELS).chain(QUANTIZED_MODELS), |model| {
        let checkpoint = open_fixture(model)?;
        if !SENSITIVE_MODELS.contains(&model) {
            fused.applies_adapters(&checkpoint)?;
        }
        unfused_kit(best(), 1).adapters_have_the_bits_of(&fused, &checkpoint)?;
        kit(best(), 3, 2).adapters_have_the_bits_of(&fused, &checkpoint)
    });
    kit(best(), 3, 3).adapters_have_the_bits_of(&fused, &mixed_layers().unwrap()).unwrap();
}

#[test]
fn every_set_gives_adapters_the_same_bits() {
    let reordered = Encoding::SAMPLES.into_iter().find(|encoding| encoding.reordered);
    let quantized_experts = open_fixture("glm4_moe").unwrap().with_encodings(reordered, KvEncoding::Bf16);
    for checkpoint in [open_fixture("deepseek_v3").unwrap(), quantized_experts] {
        for kernels in Kernels::under_test() {
            kit(kernels, 1, 1).adapters_have_the_bits_of(&kit(best(), 1, 1), &checkpoint).unwrap();
        }
    }
}

#[test]
fn each_kernel_agrees_with_plain_arithmetic() {
    require_all(["llama", "qwen3_next", "nemotron_h", "deepseek_v3", "gptq-desc-act"], |model| {
        let checkpoint = AdapterCheck::new(&open_fixture(model)?).checkpoint;
        let mut probes = checkpoint.program().probes(ProbeWidths::Narrow);
        probes.retain(|probe| probe.adapter_slots.count > 0);
        assert!(!probes.is_empty());
        for probe in probes {
            for Finding { subject, outcome } in
                Trial::new(&probe, |probe| cpu(2).device(probe))?.check_kernels()
            {
                outcome.map_err(|error| format!("{subject}: {error}"))?;
            }
        }
        Ok(())
    });
}

#[test]
fn new_weights_give_the_bits_of_a_fresh_start() {
    require_all(["llama", "qwen3_next", "deepseek_v3", "gptq-desc-act", "gguf-deepseek2-early"], |model| {
        let checkpoint = open_fixture(model)?;
        [1, 2].into_iter().try_for_each(|ranks| kit(best(), 2, ranks).loads_new_weights(&checkpoint))
    });
}

/// A step of sequences of one page each. It wants the hidden states of the inputs that `is_wanted` picks.
fn step_of(checkpoint: &Checkpoint, slots: &[Option<AdapterSlot>], is_wanted: impl Fn(u32) -> bool) -> Step {
    let mut step = Step::default();
    let groups = checkpoint.program().cache.groups.len() as u32;
    for (index, &slot) in (0..).zip(slots) {
        let pages = index * groups..index * groups + 1;
        step.rows.push(Row { position: 0, inputs: 16 * index..16 * (index + 1), pages, block: 1 });
        step.set_adapter(slot);
        step.inputs.extend((0..16).map(|token| Input::Token(TokenId(3 * token))));
    }
    step.pages.extend((0..slots.len() as u32 * groups).map(PageId));
    step.hidden.extend((0..step.inputs.len() as u32).filter(|&input| is_wanted(input)));
    step
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn adapters_keep_their_bits_over_several_bands_of_rows_and_when_tokens_are_dropped() {
    require_all(["llama", "awq", "deepseek_v3"], |model| {
        let checkpoint = AdapterCheck::new(&open_fixture(model)?).checkpoint;
        let mut executor = start(cpu(3), &checkpoint, 1, Some(512))?;
        for slot in 0..2 {
            let adapter = Adapter::random(checkpoint.program(), slot.into(), |place| [16, 0, 33][place % 3]);
            executor.load_adapter_now(AdapterSlot(slot), Arc::new(adapter))?;
        }
        let mut last_states = |slots: &[Option<AdapterSlot>], wants_all: bool| -> Outcome<Vec<u32>> {
            let mut readback = Readback::default();
            let width = checkpoint.program().hidden;
            executor.forward(&step_of(&checkpoint, slots, |input| wants_all || input % 16 == 15))?;
            executor.sample(&[])?;
            executor.wait(&mut readback)?;
            let sequences = readback.hidden.chunks(readback.hidden.len() / slots.len());
            Ok(sequences.flat_map(|states| bits(&states[states.len() - width..])).collect())
        };
        let kinds = [Some(AdapterSlot(1)), None, Some(AdapterSlot(0))];
        let alone = kinds.iter().map(|&slot| last_states(&[slot], true)).collect::<Outcome<Vec<_>>>()?;
        assert!(alone[0] != alone[1] && alone[0] != alone[2]);
        for wants_all in [true, false] {
            assert!(last_states(&kinds.repeat(9), wants_all)? == alone.concat().repeat(9), "{model}");
        }
        Ok(())
    });
}

#[test]
fn an_adapter_that_overflows_harms_no_other_row() {
    for model in ["llama", "deepseek_v3"] {
        let checkpoint = AdapterCheck::new(&open_fixture(model).unwrap()).checkpoint;
        let program = checkpoint.program();
        let mut device = cpu(2).device(program).unwrap();
        checkpoint.load(program, &mut device, || Ok(())).unwrap();
        let capacity = device.propose_capacity(Some(64)).unwrap();
        device.reserve(capacity).unwrap();
        let sound = Adapter::random(program, 1, |_| 16).shard(program).into_owned();
        let huge = AdapterShard { values: vec![bf16::MAX; sound.values.len()], ..sound.clone() };
        let slots = [Some(AdapterSlot(0)), Some(AdapterSlot(1)), None];
        let step = step_of(&checkpoint, &slots, |_| true);
        assert!(device.run(&step).unwrap_err().0.ends_with("an adapter slot that is empty"));

        device.adapter_writer(AdapterSlot(0)).unwrap()(&sound).unwrap();
        let [before, after] = [&sound, &huge].map(|shard| {
            device.adapter_writer(AdapterSlot(1)).unwrap()(shard).unwrap();
            device.run(&step).unwrap();
            let mut hidden = Vec::new();
            device.sample(&[]).unwrap().wait(&mut Vec::new(), &mut hidden).unwrap();
            hidden
        });
        let [before, after] = [&before, &after].map(|all| all.chunks(all.len() / 3).collect::<Vec<_>>());
        assert!(after[1].iter().any(|value| value.is_nan()), "{model}");
        assert!([0, 2].iter().all(|&row| bits(before[row]) == bits(after[row])), "{model}");
    }
}

#[test]
fn a_workload_spreads_its_streams_over_the_slots_that_it_is_given() {
    let checkpoint = AdapterCheck::new(&open_fixture("llama").unwrap()).checkpoint;
    let mut executor = start(cpu(1), &checkpoint, 1, Some(64)).unwrap();
    let adapter = Adapter::random(checkpoint.program(), 1, |_| 16);
    executor.load_adapter_now(AdapterSlot(0), Arc::new(adapter)).unwrap();
    let workload = Workload { prompts: vec![5, 9, 2], steps: 3 };
    assert_eq!(workload.measure_with_adapters(&mut executor, &[AdapterSlot(0)]).unwrap().tokens, 9);
    let error = workload.measure_with_adapters(&mut executor, &[0, 0, 1].map(AdapterSlot)).unwrap_err();
    assert!(error.to_string().contains("adapter has not been loaded"), "{error}");
}

#[test]
fn slots_take_memory_from_the_pool_or_the_error_names_their_flags() {
    let checkpoint = open_fixture("llama").unwrap();
    let pages = |count, kv_tokens| {
        let cpu =
            Cpu::with_kernels(CpuOptions { memory: 32 << 20, ..CpuOptions::default() }, best()).unwrap();
        let checkpoint = checkpoint.with_adapter_slots(AdapterSlots { count, bytes: 4 << 20 });
        start(cpu, &checkpoint, 1, kv_tokens)
            .map(|executor| executor.capacity().pages)
            .map_err(|error| error.0)
    };
    let (with_one, with_three) = (pages(1, None).unwrap(), pages(3, None).unwrap());
    // The pool takes half of what is left.
    let lost = (with_one - with_three) as usize * checkpoint.program().cache.page_bytes;
    assert!((3 << 20..5 << 20).contains(&lost), "{lost}");
    let error = pages(8, None).unwrap_err();
    assert!(
        error.starts_with("the model, 32 MiB of adapter slots and a KV pool of 16 tokens need"),
        "{error}"
    );
    assert!(error.ends_with("; lower --adapter-slots or --adapter-mib"), "{error}");
    let error = pages(5, Some(16 * with_one as usize)).unwrap_err();
    assert!(error.ends_with("; lower --kv-tokens, --adapter-slots or --adapter-mib"), "{error}");
}
