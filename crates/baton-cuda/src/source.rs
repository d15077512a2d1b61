//! The kernels' source, and its compilation.

use baton_core::MAX_TOP_LOGPROBS;
use baton_model::PAGE_TOKENS;
use baton_quant::KvEncoding;

use crate::Result;
use crate::attention::{HeadKind, SPLIT_KEYS};
use crate::cache::Entry;
use crate::driver::{compile, nvrtc_version};
use crate::packed::Layout;

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

const FILES: [(&str, &str); 23] = files![
    "ptx.cuh",
    "common.cuh",
    "candidates.cuh",
    "codes.cuh",
    "experts.cuh",
    "pages.cuh",
    "products.cuh",
    "records.cuh",
    "rows.cuh",
    "softmax.cuh",
    "tasks.cuh",
    "tiles.cuh",
    "layers.cu",
    "heads.cu",
    "attention.cu",
    "merge.cu",
    "route.cu",
    "experts.cu",
    "packed.cu",
    "packed_rows.cu",
    "sample.cu",
    "ranks.cu",
    "probes.cu"
];

/// Some of the kernels, for one compute capability.
pub(crate) struct Source {
    /// The files that hold them.
    units: &'static [&'static str],
    options: Vec<String>,
}

impl Source {
    /// The kernels that every model needs.
    pub(crate) fn general(capability: u32) -> Self {
        let options = vec![
            format!("--gpu-architecture=sm_{capability}"),
            "--std=c++17".to_owned(),
            "--fmad=false".to_owned(),
            format!("-DPAGE_TOKENS={PAGE_TOKENS}"),
            format!("-DSPLIT_KEYS={SPLIT_KEYS}"),
            format!("-DMAX_TOP_LOGPROBS={MAX_TOP_LOGPROBS}"),
        ];
        Self { units: &["layers.cu", "sample.cu", "ranks.cu", "probes.cu"], options }
    }

    /// The kernels for one kind of head.
    pub(crate) fn for_heads(capability: u32, kind: HeadKind) -> Self {
        let mut options = Self::general(capability).options;
        options.push(format!("-DHEAD_SIZE={}", kind.size));
        options.extend(kind.has_soft_cap.then(|| "-DSOFT_CAP".to_owned()));
        options.extend(kind.has_null_logits.then(|| "-DNULL_LOGITS".to_owned()));
        options.extend((kind.kv == KvEncoding::Int8).then(|| "-DINT8_KV".to_owned()));
        Self { units: &["heads.cu", "attention.cu", "merge.cu"], options }
    }

    pub(crate) fn for_experts(capability: u32) -> Self {
        Self { units: &["route.cu", "experts.cu"], ..Self::general(capability) }
    }

    /// The kernels for one layout of quantized weights.
    pub(crate) fn for_packed(capability: u32, layout: Layout) -> Self {
        let mut options = Self::general(capability).options;
        options.extend(layout.defines());
        Self { units: &["packed.cu", "packed_rows.cu"], options }
    }

    /// Covers the compiler, its options and every file, compiled here or not.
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

    use baton_quant::Encoding;

    use super::*;

    fn kernels_with_stack_frames(log: &str) -> Vec<&str> {
        let reports = log.split("Function properties for ").skip(1);
        let framed = reports.filter(|report| !report.contains(" 0 bytes stack frame"));
        framed.filter_map(|report| report.split_whitespace().next()).collect()
    }

    fn assert_compiles_cleanly(mut source: Source) -> usize {
        source.options.push("--ptxas-options=-v".to_owned());
        let (cubin, log) = source.compile().unwrap();
        let (options, kernels) = (&source.options, log.matches("Function properties for ").count());
        let unspilled = log.matches(" 0 bytes spill stores, 0 bytes spill loads").count();
        assert_eq!(unspilled, kernels, "{options:?}:\n{log}");
        // The sine of a huge angle needs an array, which lies in local memory on some architectures.
        let mut framed = kernels_with_stack_frames(&log);
        framed.retain(|kernel| !["rope", "rotate"].contains(kernel));
        assert!(framed.is_empty(), "{options:?}: {framed:?} in\n{log}");
        assert!(!log.contains("warning"), "{log}");
        assert!(cubin.starts_with(b"\x7fELF"));
        kernels
    }

    #[test]
    #[ignore = "needs NVIDIA's NVRTC on the library path"]
    fn real_nvrtc_compiles_every_kernel_without_spills() {
        let kernels: usize = FILES.iter().map(|(_, text)| text.matches("\nKERNEL(").count()).sum();
        let plain =
            |size| HeadKind { size, has_soft_cap: false, has_null_logits: false, kv: KvEncoding::Bf16 };
        let kinds = [
            plain(64),
            plain(128),
            plain(256),
            plain(512),
            HeadKind { has_null_logits: true, ..plain(64) },
            HeadKind { has_soft_cap: true, ..plain(128) },
            HeadKind { has_soft_cap: true, ..plain(256) },
        ];
        let layouts: BTreeSet<Layout> = Encoding::SAMPLES.into_iter().map(Layout::of).collect();
        let capabilities = [80, 90, 100];
        // To save time, the architectures take turns at the quantized variants.
        let stride = if std::env::var_os("ALL_VARIANTS").is_some() { 1 } else { capabilities.len() };
        let compile_all = |turn: usize, capability: u32| {
            let general = assert_compiles_cleanly(Source::general(capability));
            let for_experts = assert_compiles_cleanly(Source::for_experts(capability));
            let mut for_packed = 0;
            for &layout in layouts.iter().skip(turn % stride).step_by(stride) {
                for_packed = assert_compiles_cleanly(Source::for_packed(capability, layout));
            }
            let with_int8 = kinds.map(|kind| HeadKind { kv: KvEncoding::Int8, ..kind });
            for kind in kinds.into_iter().chain(with_int8.into_iter().skip(turn % stride).step_by(stride)) {
                let for_heads = assert_compiles_cleanly(Source::for_heads(capability, kind));
                assert_eq!(general + for_experts + for_packed + for_heads, kernels);
            }
        };
        std::thread::scope(|scope| {
            for (turn, capability) in capabilities.into_iter().enumerate() {
                scope.spawn(move || compile_all(turn, capability));
            }
        });
    }
}
