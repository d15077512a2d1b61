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

fn executor(checkpoint: &Checkpoint, kernels: Kernels, ranks: usize) -> ModelExecutor {
    let cpu =
        Cpu::with_kernels(CpuOptions { threads: ranks, ranks, ..CpuOptions::default() }, kernels).unwrap();
    start(cpu, checkpoint, ranks, Some(ExportedPages::KV_TOKENS)).unwrap()
}

#[test]
fn pages_travel_between_any_rank_counts() {
    for encoding in [KvEncoding::Bf16, KvEncoding::Int8] {
        for (model, most_ranks) in [(mixed_layers().unwrap(), 4), (open_fixture("gemma4").unwrap(), 2)] {
            let model = model.with_encodings(None, encoding);
            let mut executors: Vec<_> =
                (1..=most_ranks).map(|ranks| executor(&model, best(), ranks)).collect();
            for from in 0..executors.len() {
                let pages = ExportedPages::record(&mut executors[from], model.program()).unwrap();
                for (to, executor) in executors.iter_mut().enumerate() {
                    let outcome = pages.check_import(executor);
                    assert!(
                        outcome.is_ok(),
                        "{encoding:?}, from rank count {} to {}: {outcome:?}",
                        from + 1,
                        to + 1
                    );
                }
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
        let outcome = GoldenFile::new("cpu-pages", PageLayout::VERSION + NUMERICS_VERSION).check(&found);
        assert!(outcome.is_ok(), "{kernels:?}: {outcome:?}");
    }
}
