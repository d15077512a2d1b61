//! The whole device, with quantized weights.

use baton_check::{Finding, Trial, mixed_layers};
use baton_fixtures::{open_fixture, random_checkpoint, tiny_model_path};
use baton_model::program::ProbeWidths;
use baton_model::{Checkpoint, ModelOptions};
use baton_quant::{Encoding, KvEncoding, Scheme};

use crate::tests::{best, kit, start, unfused_kit};
use crate::{Cpu, CpuOptions};

const SCHEMES: [Scheme; 3] = [Scheme::Int8, Scheme::Int4, Scheme::Fp8];

fn encoded(checkpoint: &Checkpoint, encoding: Encoding) -> Checkpoint {
    checkpoint.with_encodings(Some(encoding), KvEncoding::Bf16)
}

fn quantized(model: &str, scheme: Scheme) -> Checkpoint {
    let options = ModelOptions::new(tiny_model_path(model).to_string_lossy());
    Checkpoint::open(&ModelOptions { quantize: Some(scheme), ..options }).unwrap()
}

/// A dense model whose widths are odd multiples of 16, and one with experts, each in every encoding.
/// Then both kinds under every scheme.
fn cases() -> Vec<(String, Checkpoint)> {
    let odd = [("hidden_size", 80.into()), ("intermediate_size", 272.into()), ("vocab_size", 521.into())];
    let mut cases = Vec::new();
    for (name, model) in [("odd", random_checkpoint(&odd)), ("experts", open_fixture("glm4_moe"))] {
        let model = model.unwrap();
        cases.extend(
            Encoding::SAMPLES.map(|encoding| (format!("{name}, {encoding}"), encoded(&model, encoding))),
        );
    }
    for model in ["qwen3", "gemma4-moe", "qwen3_next", "deepseek_v3"] {
        cases.extend(SCHEMES.map(|scheme| (format!("{model}, {scheme:?}"), quantized(model, scheme))));
    }
    cases
}

/// The golden bits show that all kernel sets agree, so one set is enough here.
#[test]
fn each_kernel_agrees_with_plain_arithmetic() {
    for (name, checkpoint) in cases() {
        for probe in checkpoint.program().probes(ProbeWidths::Narrow) {
            let cpu = Cpu::with_kernels(CpuOptions::default(), best()).unwrap();
            let findings = Trial::new(&probe, |probe| cpu.device(probe)).unwrap().check_kernels();
            let failure = findings.iter().find(|Finding { outcome, .. }| outcome.is_err());
            assert!(findings.len() > 12 && failure.is_none(), "{name}: {failure:#?}");
        }
    }
}

#[test]
fn bits_depend_on_neither_the_batch_nor_fusion_nor_ranks() {
    let fused = kit(best(), 2, 1);
    let others = [kit(best(), 1, 2), unfused_kit(best(), 1)];
    for (name, checkpoint) in cases() {
        println!("{name}");
        fused.is_invariant_on(&checkpoint, 32, 1).unwrap();
        for other in &others {
            other.has_the_bits_of(&fused, &checkpoint, 20).unwrap();
        }
    }
}

#[test]
fn padded_shards_and_tied_heads_keep_their_bits() {
    let tied =
        random_checkpoint(&[("tie_word_embeddings", true.into()), ("vocab_size", 385.into())]).unwrap();
    for (model, ranks) in [(mixed_layers().unwrap(), 3), (tied, 4)] {
        for encoding in Encoding::SAMPLES {
            let outcome =
                kit(best(), 1, ranks).has_the_bits_of(&kit(best(), 1, 1), &encoded(&model, encoding), 8);
            assert!(outcome.is_ok(), "{encoding}, {ranks} ranks: {outcome:?}");
        }
    }
}

#[test]
fn the_memory_check_counts_packed_bytes() {
    let plain =
        random_checkpoint(&[("hidden_size", 256.into()), ("intermediate_size", 2048.into())]).unwrap();
    let packed = encoded(&plain, Scheme::Int4.encoding());
    let bytes: usize = packed.program().matrices.iter().map(|matrix| matrix.bytes()).sum();
    let loads = |checkpoint, memory| {
        let cpu = Cpu::with_kernels(CpuOptions { memory, ..CpuOptions::default() }, best()).unwrap();
        // There is never room for a pool as well.
        !start(cpu, checkpoint, 1, None).err().unwrap().0.contains("the weights read so far")
    };
    assert!(loads(&packed, bytes) && !loads(&packed, bytes - 1) && !loads(&plain, 2 * bytes));
}
