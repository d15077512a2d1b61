//! Every kernel against plain arithmetic at the model's widths, and two layers from end to end.

use baton_check::{Baseline, Driver, Outcome};
use baton_cpu::KernelSet;
use baton_model::Checkpoint;

use crate::doctor::device::Device;
use crate::doctor::models::Model;
use crate::doctor::report::Log;

const DRAWS: usize = 300;

/// Returns `None` after a failure that leaves nothing to check, as every stage does.
pub(super) fn run(device: Device, model: &Model, log: &mut Log<'_>) -> Option<()> {
    let layers = model.two_layers();
    let findings = log.prepare("one layer, kernel by kernel", || device.check_kernels(layers.shape()))?;
    log.found(findings);

    let mut driver = log.prepare("loading two layers", || device.driver(&layers, 1))?;
    check_draws_and_copies(&mut driver, log);
    let other =
        Device::Cpu(if let Device::Cpu(_) = device { KernelSet::Portable } else { KernelSet::best() });
    if other == device {
        log.skip("two layers", "this processor has no second kernel set to compare with");
    } else {
        log.check("two layers", || agrees(&mut driver, other, &layers));
    }
    Some(())
}

/// The checks of what follows a forward pass, which several ranks do in ways of their own.
pub(super) fn check_draws_and_copies(driver: &mut Driver, log: &mut Log<'_>) {
    log.check("sample (every setting)", || {
        driver.check_sampler(DRAWS).map(|()| format!("{DRAWS} random draws, as the plain sampler"))
    });
    log.check("step-ahead", || {
        driver.check_slots().map(|()| "tokens reach the next step through their slots".into())
    });
    log.check("copy_runs", || {
        driver.check_transfers().map(|()| "copied pages and kept logits are exact".into())
    });
}

fn agrees(driver: &mut Driver, cpu: Device, layers: &Checkpoint) -> Outcome<String> {
    let found = Baseline::record(driver)?;
    let error = found.require_close_to(&Baseline::record(&mut cpu.driver(layers, 1)?)?)?;
    let Device::Cpu(kernels) = cpu else { unreachable!("the reference is a CPU") };
    Ok(format!("within {:.2}% of the CPU's {kernels} kernels", 100.0 * error))
}
