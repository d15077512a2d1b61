//! The kernels' source, and its compilation.

use baton_core::MAX_TOP_LOGPROBS;
use baton_model::PAGE_TOKENS;

use crate::Result;
use crate::attention::SPLIT_KEYS;
use crate::cache::Entry;
use crate::driver::{compile, nvrtc_version};

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

const FILES: [(&str, &str); 13] = files![
    "ptx.cuh",
    "common.cuh",
    "candidates.cuh",
    "softmax.cuh",
    "tasks.cuh",
    "tiles.cuh",
    "layers.cu",
    "rotate.cu",
    "attention.cu",
    "merge.cu",
    "sample.cu",
    "ranks.cu",
    "probes.cu"
];

/// The kernels for one compute capability and head size.
pub(crate) struct Source {
    options: Vec<String>,
}

impl Source {
    pub(crate) fn new(capability: u32, head_size: usize) -> Self {
        let options = vec![
            format!("--gpu-architecture=sm_{capability}"),
            "--std=c++17".to_owned(),
            "--fmad=false".to_owned(),
            format!("-DHEAD_SIZE={head_size}"),
            format!("-DPAGE_TOKENS={PAGE_TOKENS}"),
            format!("-DSPLIT_KEYS={SPLIT_KEYS}"),
            format!("-DMAX_TOP_LOGPROBS={MAX_TOP_LOGPROBS}"),
        ];
        Self { options }
    }

    /// Covers all that decides the machine code.
    pub(crate) fn digest(&self) -> Result<blake3::Hash> {
        Ok(blake3::hash(format!("{} {:?} {FILES:?}", nvrtc_version()?.number, self.options).as_bytes()))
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
        let units = FILES.iter().filter(|(name, _)| name.ends_with(".cu"));
        let main: String = units.flat_map(|(name, _)| ["#include \"", name, "\"\n"]).collect();
        compile(&main, &FILES, &self.options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kernels_with_stack_frames(log: &str) -> Vec<&str> {
        let reports = log.split("Function properties for ").skip(1);
        let framed = reports.filter(|report| !report.contains(" 0 bytes stack frame"));
        framed.filter_map(|report| report.split_whitespace().next()).collect()
    }

    #[test]
    #[ignore = "needs NVIDIA's NVRTC on the library path"]
    fn real_nvrtc_compiles_every_kernel_without_spills() {
        let kernels: usize = FILES.iter().map(|(_, text)| text.matches("\nKERNEL(").count()).sum();
        for (capability, head_size) in [(80, 64), (80, 128), (90, 64), (90, 128), (100, 64), (100, 128)] {
            let mut source = Source::new(capability, head_size);
            source.options.push("--ptxas-options=-v".to_owned());
            let (cubin, log) = source.compile().unwrap();
            let clean = log.matches(" 0 bytes spill stores, 0 bytes spill loads").count();
            assert_eq!(clean, kernels, "sm_{capability}, head size {head_size}:\n{log}");
            // The sine of a huge angle needs an array, which lies in local memory on some architectures.
            let mut framed = kernels_with_stack_frames(&log);
            framed.retain(|&kernel| kernel != "rotate");
            assert!(framed.is_empty(), "sm_{capability}, head size {head_size}: {framed:?} in\n{log}");
            assert_eq!(log.matches("Function properties for ").count(), kernels, "{log}");
            assert!(!log.contains("warning"), "{log}");
            assert!(cubin.starts_with(b"\x7fELF"));
        }
    }
}
