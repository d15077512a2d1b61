//! Every kernel set gives the bits that `tests/fixtures/golden/cpu.txt` records.

use baton_check::{Conformance, GoldenFile, Scenario};
use baton_fixtures::{FAMILIES, HYBRIDS, LATENT_MODELS};
use baton_model::ModelExecutor;

use crate::cpu::NUMERICS_VERSION;
use crate::lanes::Kernels;
use crate::{Cpu, CpuOptions};

#[test]
fn every_kernel_set_gives_the_golden_bits() {
    let mut scenarios = Scenario::golden();
    let families = FAMILIES.into_iter().chain(HYBRIDS).chain(LATENT_MODELS);
    scenarios.extend(families.map(|model| Scenario { tokens: 48, ..Scenario::of(model) }));
    scenarios.extend(Scenario::golden_int8());
    for kernels in Kernels::under_test() {
        let kit = Conformance::new(move |checkpoint, kv_tokens| {
            let cpu = Cpu::with_kernels(CpuOptions { threads: 1, ..CpuOptions::default() }, kernels)?;
            ModelExecutor::start(checkpoint, 1, Some(kv_tokens), move |program| cpu.device(program))
        });
        let mut found = kit.golden_bits(&scenarios).unwrap();
        found.extend(kit.golden_bits_of_encodings().unwrap());
        found.extend(kit.golden_bits_of_adapters().unwrap());
        found.extend(kit.golden_bits_of_encoders(&kit).unwrap());
        if let Err(error) = GoldenFile::new("cpu", NUMERICS_VERSION).check(&found) {
            panic!("{kernels:?}: {error}");
        }
    }
}
