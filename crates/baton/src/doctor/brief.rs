//! `baton doctor` without flags: the devices and libraries, and the checks that a worker runs at start-up.

use anyhow::{Result, ensure};
use baton_check::Finding;
use baton_cpu::{Cpu, CpuOptions, KernelSet};

use super::device::Device;
use crate::run::say;

pub(super) fn run() -> Result<()> {
    say(format_args!("baton {}", env!("CARGO_PKG_VERSION")));
    say(format_args!("CPU: {} threads", CpuOptions::default().threads));
    let mut is_sound = print(kernel_sets());
    say(format_args!("  measured: {}", Device::Cpu(KernelSet::best()).measure_limits(1)?));

    say("CUDA:");
    if baton_cuda::sees_a_card() || baton_cuda::driver_present() {
        is_sound &= print(baton_cuda::survey());
        is_sound &= print(baton_cuda::nccl_check());
        is_sound &= print(baton_cuda::self_checks());
        is_sound &= print(baton_cuda::link_check());
    } else {
        say("  NVIDIA driver: not found, so workers use the CPU");
    }
    ensure!(is_sound, "a check failed; a worker on that device would refuse to start");
    Ok(())
}

/// The start-up check of every kernel set that the processor supports.
pub(super) fn kernel_sets() -> Vec<Finding> {
    let check = |kernels: KernelSet| {
        let default = if kernels == KernelSet::best() { " (the default)" } else { "" };
        let checked = Cpu::new(CpuOptions { kernels, ..CpuOptions::default() });
        let outcome =
            checked.map(|cpu| cpu.warning().map_or("ok".into(), |warning| format!("ok, but {warning}")));
        Finding::new(format!("kernels {kernels}{default}"), outcome)
    };
    KernelSet::supported().map(check).collect()
}

/// Prints the findings, and returns whether all of them passed.
fn print(findings: impl IntoIterator<Item = Finding>) -> bool {
    let mut is_sound = true;
    for Finding { subject, outcome } in findings {
        is_sound &= outcome.is_ok();
        say(format_args!("  {subject}: {}", outcome.unwrap_or_else(|error| format!("FAILED: {error}"))));
    }
    is_sound
}
