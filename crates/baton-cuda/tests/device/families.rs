//! Every family's tiny checkpoint, and the operations that only some families have.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use baton_cuda::Cuda;
use baton_fixtures::{FAMILIES, open_fixture, random_checkpoint};
use baton_model::Checkpoint;
use baton_model::program::{AdapterSlots, ProbeWidths};
use baton_quant::KvEncoding;

use crate::programs::kit_for;
use crate::quantized::reordered;
use crate::{kit, on_emulator, options};

/// Each of the `models` must match transformers, with the same bits in any batch and on unfused `ranks`. Each start
/// also compares every kernel with the interpreter, on the model's probes.
pub(crate) fn assert_families_conform(models: &[&str], ranks: usize) {
    let mut failures = Vec::new();
    for model in models {
        let checkpoint = open_fixture(model).unwrap();
        let plain = kit(options(1, true));
        let check = || {
            plain.matches_transformers(model, None)?;
            plain.is_invariant_on(&checkpoint, 33, 1)?;
            kit_for(checkpoint.program(), ranks, false).has_the_bits_of(&plain, &checkpoint, 33)
        };
        failures.extend(check().err().map(|error| format!("{model}: {error}")));
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Runs the doctor's checks on the first layer, at its real widths.
pub(crate) fn assert_kernels_are_right(checkpoint: &Checkpoint) {
    let probes = checkpoint.program().probes(ProbeWidths::Real);
    for finding in Cuda::open(options(1, true)).unwrap().check_kernels(&probes[0]).unwrap() {
        assert!(finding.outcome.is_ok(), "{finding:?}");
    }
}

#[test]
fn every_family_matches_transformers_with_the_same_bits_in_any_batch_and_on_two_unfused_ranks() {
    on_emulator(&[], || assert_families_conform(&FAMILIES, 2));
}

/// A card with little shared memory runs a prefill of the largest heads on the narrow kernel.
#[test]
fn heads_of_several_parts_match_the_reference_on_any_card() {
    for capability in ["90", "89"] {
        on_emulator(&[("CAPABILITY", capability)], || {
            let sizes = [("head_dim", 512.into()), ("num_attention_heads", 2.into())];
            kit(options(1, true)).matches_reference_on(&random_checkpoint(&sizes).unwrap(), 40, 1).unwrap();
        });
    }
}

/// More experts than a warp has lanes, and matrices of several chunks and blocks, the last of each in part.
#[test]
fn many_wide_experts_are_right_and_give_the_same_bits_in_any_batch() {
    on_emulator(&[], || {
        let checkpoint = random_checkpoint(&[
            ("model_type", "mixtral".into()),
            ("hidden_size", 144.into()),
            ("intermediate_size", 336.into()),
            ("num_local_experts", 40.into()),
            ("num_experts_per_tok", 9.into()),
        ])
        .unwrap();
        assert_kernels_are_right(&checkpoint);
        kit(options(1, true)).is_invariant_on(&checkpoint, 80, 1).unwrap();
    });
}

#[test]
fn the_doctor_checks_every_kernel_on_a_model_that_has_it() {
    on_emulator(&[], || {
        let cuda = Cuda::open(options(1, true)).unwrap();
        let mut names = BTreeSet::new();
        let [experts, scaled, hybrid, latent, encoder] =
            ["qwen3_moe", "granite", "qwen3_5", "kimi_k2", "bert"].map(|model| open_fixture(model).unwrap());
        let quantized = scaled.with_encodings(Some(reordered()), KvEncoding::Int8);
        let experts = experts.with_adapter_slots(AdapterSlots { count: 1, bytes: 0 });
        for checkpoint in [experts, scaled, hybrid, latent, encoder, quantized] {
            let model = checkpoint.architecture();
            let probes = checkpoint.program().probes(ProbeWidths::Narrow);
            for finding in probes.iter().flat_map(|probe| cuda.check_kernels(probe).unwrap()) {
                assert!(finding.outcome.is_ok(), "{model}: {finding:?}");
                names.extend(finding.subject.split([' ', ',']).map(str::to_owned));
            }
        }
        let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels")).unwrap().flatten();
        for file in files.filter(|file| file.file_name() != "probes.cu") {
            for declaration in fs::read_to_string(file.path()).unwrap().split("\nKERNEL(").skip(1) {
                let kernel = declaration.split(',').next().unwrap();
                assert!(names.contains(kernel), "the doctor does not check {kernel}");
            }
        }
    });
}
