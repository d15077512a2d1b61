//! Encoders of text and of images, through the executor.

use baton_check::{Finding, Trial};
use baton_fixtures::{IMAGE_MODELS, TEXT_ENCODERS, open_fixture};
use baton_model::program::ProbeWidths;

use crate::tests::{best, kit, unfused_kit};
use crate::{Cpu, CpuOptions};

#[test]
fn embeddings_and_scores_are_those_of_sentence_transformers() {
    for model in TEXT_ENCODERS {
        kit(best(), 3, 1)
            .matches_sentence_transformers(model)
            .unwrap_or_else(|error| panic!("{model}: {error}"));
    }
}

#[test]
fn logprobs_after_images_are_those_of_transformers() {
    let kit = kit(best(), 3, 1);
    for model in IMAGE_MODELS {
        kit.matches_transformers_on_images(model, &kit).unwrap_or_else(|error| panic!("{model}: {error}"));
    }
}

#[test]
fn ranks_threads_and_fusion_change_no_bit_of_an_encoder() {
    let one_rank = kit(best(), 3, 1);
    let unfused = unfused_kit(best(), 1);
    let plain = unfused.golden_bits_of_encoders(&unfused).unwrap();
    assert_eq!(kit(best(), 2, 2).golden_bits_of_encoders(&one_rank).unwrap(), plain);
}

#[test]
fn each_kernel_of_an_encoder_agrees_with_plain_arithmetic() {
    for model in TEXT_ENCODERS.into_iter().chain(IMAGE_MODELS) {
        let checkpoint = open_fixture(model).unwrap();
        let encoder = checkpoint.image_encoder().unwrap();
        let tower = encoder.as_ref().map(|encoder| encoder.checkpoint().program());
        for program in [checkpoint.program()].into_iter().chain(tower) {
            for probe in program.probes(ProbeWidths::Narrow) {
                let cpu = Cpu::with_kernels(CpuOptions::default(), best()).unwrap();
                for Finding { subject, outcome } in
                    Trial::new(&probe, |probe| cpu.device(probe)).unwrap().check_kernels()
                {
                    outcome.unwrap_or_else(|error| panic!("{model}, {subject}: {error}"));
                }
            }
        }
    }
}
