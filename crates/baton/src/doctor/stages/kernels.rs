//! Every kernel against the interpreter at the model's widths, and two layers from end to end.

use std::collections::HashSet;

use baton_check::{Baseline, Driver, Outcome};
use baton_cpu::KernelSet;
use baton_model::program::{AdapterSlots, ProbeWidths};
use baton_model::{AttentionShape, Checkpoint, Program, Window};
use baton_quant::{Encoding, KvEncoding};

use crate::doctor::device::Device;
use crate::doctor::models::{FOUR_BITS, Model, SMALL, Storage, WITH_EXPERTS};
use crate::doctor::report::Log;

const DRAWS: usize = 300;

/// Returns `None` after a failure that leaves nothing to check, as every stage does.
pub(super) fn run(device: Device, model: &Model, log: &mut Log<'_>) -> Option<()> {
    let mut findings = Vec::new();
    for probe in log.prepare("its probes", || probes(model))? {
        findings.extend(log.prepare("one layer, kernel by kernel", || device.check_kernels(&probe))?);
        if findings.iter().any(|finding| finding.outcome.is_err()) {
            break;
        }
    }
    // Most kernels come up in every probe, and one passed check of each says enough.
    let mut seen = HashSet::new();
    findings.retain(|finding| seen.insert(finding.subject.clone()) || finding.outcome.is_err());
    log.found(findings);

    let layers = model.two_layers();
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

/// Each kind of layer in the model at its real widths, with and without an adapter, and a narrow one under the window flags. The small
/// shape adds a narrow layer of experts and a quantized one, since the large shapes that have those fit few
/// machines. The 4-bit shape adds one in each kind of encoding.
fn probes(model: &Model) -> anyhow::Result<Vec<Program>> {
    let checkpoint = &model.checkpoint;
    let window = Some(Window { span: 37, sinks: 3 });
    let windowed = checkpoint.with_layers(&[AttentionShape { window, ..checkpoint.attention_shapes()[0] }]);
    let with_slot = checkpoint.with_adapter_slots(AdapterSlots { count: 1, bytes: 0 });
    let mut probes = with_slot.program().probes(ProbeWidths::Real);
    probes.extend(windowed.program().probes(ProbeWidths::Narrow));
    if model.name == SMALL {
        probes.extend(
            Model::open(WITH_EXPERTS, Storage::default())?.two_layers().program().probes(ProbeWidths::Narrow),
        );
    }
    // Reordered columns need every kernel of the family.
    let is_added =
        |encoding: &Encoding| model.name == FOUR_BITS || (model.name == SMALL && encoding.reordered);
    for encoding in Encoding::SAMPLES.into_iter().filter(is_added) {
        let quantized = checkpoint.first_layers(1).with_encodings(Some(encoding), KvEncoding::Int8);
        probes.extend(quantized.program().probes(ProbeWidths::Narrow));
    }
    Ok(probes)
}

/// The checks of what follows a forward pass, which several ranks do in ways of their own.
pub(super) fn check_draws_and_copies(driver: &mut Driver, log: &mut Log<'_>) {
    log.check("sample (every setting)", || {
        driver.check_sampler(DRAWS).map(|()| format!("{DRAWS} random draws, as the plain sampler"))
    });
    log.check("step-ahead", || {
        driver.check_slots().map(|()| "tokens reach the next step through their slots".into())
    });
    log.check("copies", || {
        driver.check_transfers().map(|()| "copied pages and kept logits are exact".into())
    });
    if driver.is_recurrent() {
        log.check("recurrent states", || {
            driver.check_states().map(|()| "snapshots, forks and rejected drafts are exact".into())
        });
    }
}

fn agrees(driver: &mut Driver, cpu: Device, layers: &Checkpoint) -> Outcome<String> {
    let found = Baseline::record(driver)?;
    let error = found.require_close_to(&Baseline::record(&mut cpu.driver(layers, 1)?)?)?;
    let Device::Cpu(kernels) = cpu else { unreachable!("the reference is a CPU") };
    Ok(format!("within {:.2}% of the CPU's {kernels} kernels", 100.0 * error))
}
