//! The libraries and the cards, or the processor's kernel sets.

use crate::doctor::brief;
use crate::doctor::device::Device;
use crate::doctor::report::Log;

pub(super) fn run(device: Device, ranks: usize, log: &mut Log<'_>) {
    if let Device::Cpu(_) = device {
        log.begin("the kernel sets");
        return log.found(brief::kernel_sets());
    }
    log.begin("loading the libraries");
    let findings = baton_cuda::survey();
    let is_sound = findings.iter().all(|finding| finding.outcome.is_ok());
    log.found(findings);
    if is_sound {
        log.prepare("a worker's cards", || device.require(ranks));
    }
    log.begin("NCCL");
    match baton_cuda::nccl_check() {
        Ok(finding) => log.found([finding]),
        Err(reason) => log.skip("NCCL", reason),
    }
    log.begin("the cards' self-checks");
    log.found(baton_cuda::self_checks());
}
