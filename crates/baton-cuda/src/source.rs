//! The kernels' source, and its compilation.

use baton_core::MAX_TOP_LOGPROBS;
use baton_engine::MAX_STATE_WRITES;
use baton_model::PAGE_TOKENS;

use crate::Result;
use crate::arguments::SPLIT_KEYS;
use crate::disk_cache::Entry;
use crate::driver::{compile, nvrtc_version};

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

const FILES: [(&str, &str); 31] = files![
    "ptx.cuh",
    "common.cuh",
    "candidates.cuh",
    "codes.cuh",
    "experts.cuh",
    "fragments.cuh",
    "pages.cuh",
    "products.cuh",
    "records.cuh",
    "rows.cuh",
    "softmax.cuh",
    "sorting.cuh",
    "state.cuh",
    "tasks.cuh",
    "tiles.cuh",
    "layers.cu",
    "encoder.cu",
    "heads.cu",
    "attention.cu",
    "latent.cu",
    "merge.cu",
    "conv.cu",
    "scan.cu",
    "route.cu",
    "experts.cu",
    "packed.cu",
    "packed_rows.cu",
    "adapters.cu",
    "sample.cu",
    "ranks.cu",
    "probes.cu"
];

/// The source of one module: some of the kernel files, with the compiler's options.
pub(crate) struct KernelSource {
    /// The `.cu` files to compile.
    units: &'static [&'static str],
    options: Vec<String>,
}

impl KernelSource {
    /// The files `units`, compiled for one compute `capability` with the usual options and then `defines`.
    pub(crate) fn new(capability: u32, units: &'static [&'static str], defines: Vec<String>) -> Self {
        let mut options = vec![
            format!("--gpu-architecture=sm_{capability}"),
            "--std=c++17".to_owned(),
            "--fmad=false".to_owned(),
            format!("-DPAGE_TOKENS={PAGE_TOKENS}"),
            format!("-DSPLIT_KEYS={SPLIT_KEYS}"),
            format!("-DMAX_TOP_LOGPROBS={MAX_TOP_LOGPROBS}"),
            format!("-DMAX_STATE_WRITES={MAX_STATE_WRITES}"),
        ];
        options.extend(defines);
        Self { units, options }
    }

    /// The kernels that every model needs.
    pub(crate) fn general(capability: u32) -> Self {
        let units = &["layers.cu", "encoder.cu", "conv.cu", "sample.cu", "ranks.cu", "probes.cu"];
        Self::new(capability, units, Vec::new())
    }

    /// A hash of the compiler's version, its options, and the text of every kernel file, whether this module uses
    /// it or not. It is the key of the disk cache and part of the fingerprint, so even an edited comment changes
    /// both.
    pub(crate) fn digest(&self) -> Result<blake3::Hash> {
        let Self { units, options } = self;
        Ok(blake3::hash(format!("{} {units:?} {options:?} {FILES:?}", nvrtc_version()?.number).as_bytes()))
    }

    /// The cubin, from the cache if it is there.
    pub(crate) fn cubin(&self) -> Result<Vec<u8>> {
        let mut entry = Entry::open(&self.digest()?);
        if let Some(cubin) = entry.read() {
            return Ok(cubin);
        }
        tracing::info!("compiling the CUDA kernels");
        let (cubin, _) = self.compile()?;
        entry.write(&cubin);
        Ok(cubin)
    }

    fn compile(&self) -> Result<(Vec<u8>, String)> {
        let main: String = self.units.iter().flat_map(|name| ["#include \"", name, "\"\n"]).collect();
        compile(&main, &FILES, &self.options)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use baton_quant::{Encoding, KvEncoding};

    use super::*;
    use crate::adapters::AdapterKernels;
    use crate::attention::HeadKind;
    use crate::experts::ExpertKernels;
    use crate::packed::PackedLayout;
    use crate::recurrent::ScanKind;

    fn kernels_with_stack_frames(log: &str) -> Vec<&str> {
        let reports = log.split("Function properties for ").skip(1);
        let framed = reports.filter(|report| !report.contains(" 0 bytes stack frame"));
        framed.filter_map(|report| report.split_whitespace().next()).collect()
    }

    /// Returns the names of its kernels.
    fn assert_compiles_cleanly(mut source: KernelSource) -> Vec<String> {
        source.options.push("--ptxas-options=-v".to_owned());
        let (cubin, log) = source.compile().unwrap();
        let options = &source.options;
        let kernels = log.matches("Function properties for ").count();
        let unspilled = log.matches(" 0 bytes spill stores, 0 bytes spill loads").count();
        assert_eq!(unspilled, kernels, "{options:?}:\n{log}");
        // The sine of a huge angle needs an array, which lies in local memory on some architectures.
        let mut framed = kernels_with_stack_frames(&log);
        framed.retain(|kernel| !["rope", "rotate"].contains(kernel));
        assert!(framed.is_empty(), "{options:?}: {framed:?} in\n{log}");
        assert!(!log.contains("warning"), "{log}");
        assert!(cubin.starts_with(b"\x7fELF"));
        let reports = log.split("Function properties for ").skip(1);
        reports.filter_map(|report| report.split_whitespace().next()).map(str::to_owned).collect()
    }

    #[test]
    #[ignore = "needs NVIDIA's NVRTC on the library path"]
    fn real_nvrtc_compiles_every_kernel_without_spills() {
        let declarations = FILES.iter().flat_map(|(_, text)| text.split("\nKERNEL(").skip(1));
        let kernels: BTreeSet<String> =
            declarations.filter_map(|declaration| declaration.split(',').next()).map(str::to_owned).collect();
        let plain = HeadKind::plain;
        let kinds = [
            plain(64),
            plain(80),
            plain(128),
            plain(256),
            plain(512),
            HeadKind { has_null_logits: true, ..plain(64) },
            HeadKind { has_soft_cap: true, ..plain(128) },
            HeadKind { has_soft_cap: true, ..plain(256) },
        ];
        let layouts: BTreeSet<PackedLayout> = Encoding::SAMPLES.into_iter().map(PackedLayout::of).collect();
        let capabilities = [80, 90, 100];
        // To save time, the architectures take turns at the quantized variants.
        let stride = if std::env::var_os("ALL_VARIANTS").is_some() { 1 } else { capabilities.len() };
        let compile_all = |turn: usize, capability: u32| {
            let mut sources = vec![
                KernelSource::general(capability),
                ExpertKernels::source(capability),
                AdapterKernels::source(capability),
            ];
            let own_layouts = layouts.iter().skip(turn % stride).step_by(stride);
            sources.extend(own_layouts.map(|&layout| layout.source(capability)));
            let with_int8 = kinds.map(|kind| HeadKind { kv: KvEncoding::Int8, ..kind });
            let own_int8 = with_int8.into_iter().skip(turn % stride).step_by(stride);
            let latent = HeadKind { rotated_size: Some(64), ..plain(512) };
            let heads = kinds.into_iter().chain(own_int8).chain([latent]);
            sources.extend(heads.map(|kind| kind.source(capability)));
            for is_delta_rule in [false, true] {
                sources.push(ScanKind { key_size: 128, is_delta_rule }.source(capability));
            }
            let compiled: BTreeSet<String> = sources.into_iter().flat_map(assert_compiles_cleanly).collect();
            assert_eq!(compiled, kernels);
        };
        std::thread::scope(|scope| {
            for (turn, capability) in capabilities.into_iter().enumerate() {
                scope.spawn(move || compile_all(turn, capability));
            }
        });
    }
}
