//! Pages that leave one device and enter another.

use baton_check::{ExportedPages, GoldenCases, GoldenFile, mixed_layers};
use baton_fixtures::open_fixture;
use baton_model::program::PageLayout;
use baton_model::{Checkpoint, ModelExecutor};
use baton_quant::KvEncoding;

use crate::cpu::NUMERICS_VERSION;
use crate::lanes::Kernels;
use crate::tests::{best, start};
use crate::{Cpu, CpuOptions};

/// One for each rule of a scan, and one with latent attention.
const STATES_AND_LATENTS: [&str; 3] = ["qwen3_5", "nemotron_h", "deepseek_v3"];

fn executor(checkpoint: &Checkpoint, kernels: Kernels, ranks: usize) -> ModelExecutor {
    let cpu =
        Cpu::with_kernels(CpuOptions { threads: ranks, ranks, ..CpuOptions::default() }, kernels).unwrap();
    start(cpu, checkpoint, ranks, Some(ExportedPages::KV_TOKENS)).unwrap()
}

#[test]
fn pages_travel_between_any_rank_counts() {
    let mut cases: Vec<(Checkpoint, &[usize])> = Vec::new();
    for encoding in [KvEncoding::Bf16, KvEncoding::Int8] {
        cases.push((mixed_layers().unwrap().with_encodings(None, encoding), &[1, 2, 3, 4]));
        cases.push((open_fixture("gemma4").unwrap().with_encodings(None, encoding), &[1, 2]));
    }
    for model in STATES_AND_LATENTS {
        cases.push((open_fixture(model).unwrap(), &[1, 2, 4]));
    }
    for (case, (model, counts)) in cases.into_iter().enumerate() {
        let mut executors: Vec<_> = counts.iter().map(|&ranks| executor(&model, best(), ranks)).collect();
        for (index, from) in counts.iter().enumerate() {
            let pages = ExportedPages::record(&mut executors[index], model.program()).unwrap();
            for (to, executor) in counts.iter().zip(&mut executors) {
                let outcome = pages.check_import(executor);
                assert!(outcome.is_ok(), "case {case}, from rank count {from} to {to}: {outcome:?}");
            }
        }
    }
}

/// A new layout within a head moves no logit, so only this shows that it needs a new [`PageLayout::VERSION`].
#[test]
fn every_kernel_set_exports_the_golden_bytes() {
    for kernels in Kernels::under_test() {
        let mut found = GoldenCases::new();
        for encoding in [KvEncoding::Bf16, KvEncoding::Int8] {
            let model = mixed_layers().unwrap().with_encodings(None, encoding);
            let pages = ExportedPages::record(&mut executor(&model, kernels, 1), model.program()).unwrap();
            found.insert(format!("mixed layers, {} KV", encoding.name()), pages.digest());
        }
        for name in STATES_AND_LATENTS {
            let model = open_fixture(name).unwrap();
            let pages = ExportedPages::record(&mut executor(&model, kernels, 1), model.program()).unwrap();
            found.insert(name.to_owned(), pages.digest());
        }
        let outcome = GoldenFile::new("cpu-pages", PageLayout::VERSION + NUMERICS_VERSION).check(&found);
        assert!(outcome.is_ok(), "{kernels:?}: {outcome:?}");
    }
}
