//! Every kernel against the interpreter at the model's widths, and two layers from end to end.

use std::collections::HashSet;

use baton_check::{Baseline, Driver, Outcome};
use baton_cpu::KernelSet;
use baton_model::program::{AdapterSlots, ProbeWidths};
use baton_model::{AttentionShape, Checkpoint, Program, Window};
use baton_quant::{Encoding, KvEncoding};

use crate::doctor::device::Device;
use crate::doctor::models::{FOUR_BITS, SMALL, Storage, TestModel, WITH_EXPERTS};
use crate::doctor::report::Log;

const DRAWS: usize = 300;

pub(super) fn run(device: Device, model: &TestModel, log: &mut Log<'_>) -> Option<()> {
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
    if !layers.program().has_logits() {
        return Some(());
    }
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

/// The one-layer programs whose kernels are checked:
///
/// - each kind of layer in the model at its real widths, with and without an adapter;
/// - a layer of its image encoder, or else a narrow layer with a sliding window and sinks;
/// - for the `small` shape, a narrow layer of experts and a quantized one, since the large shapes that have those
///   fit few machines;
/// - for the 4-bit shape, a narrow layer in each kind of encoding.
fn probes(model: &TestModel) -> anyhow::Result<Vec<Program>> {
    let checkpoint = &model.checkpoint;
    let with_slot = checkpoint.with_adapter_slots(AdapterSlots { count: 1, bytes: 0 });
    let mut probes = with_slot.program().probes(ProbeWidths::Real);
    if let Some(encoder) = checkpoint.image_encoder()? {
        probes.extend(encoder.checkpoint().program().probes(ProbeWidths::Real));
    } else if !checkpoint.is_encoder() {
        let shape = AttentionShape {
            window: Some(Window { size: 37, sinks: 3 }),
            ..checkpoint.attention_shapes()[0]
        };
        probes.extend(checkpoint.with_layers(&[shape]).program().probes(ProbeWidths::Narrow));
    }
    if model.name == SMALL {
        probes.extend(
            TestModel::open(WITH_EXPERTS, Storage::default())?
                .two_layers()
                .program()
                .probes(ProbeWidths::Narrow),
        );
    }
    // An encoding with reordered columns uses every kernel for packed weights, so it stands for the others.
    let is_added =
        |encoding: &Encoding| model.name == FOUR_BITS || (model.name == SMALL && encoding.reordered);
    for encoding in Encoding::SAMPLES.into_iter().filter(is_added) {
        let quantized = checkpoint.first_layers(1).with_encodings(Some(encoding), KvEncoding::Int8);
        probes.extend(quantized.program().probes(ProbeWidths::Narrow));
    }
    Ok(probes)
}

/// Checks what follows a forward pass. The stage `ranks` repeats this, since several ranks run other code for it.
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

/// Compares the results of `layers` on the driver's device with their results on `cpu`.
fn agrees(driver: &mut Driver, cpu: Device, layers: &Checkpoint) -> Outcome<String> {
    let found = Baseline::record(driver)?;
    let error = found.require_close_to(&Baseline::record(&mut cpu.driver(layers, 1)?)?)?;
    let Device::Cpu(kernels) = cpu else { unreachable!("the reference is a CPU") };
    Ok(format!("within {:.2}% of the CPU's {kernels} kernels", 100.0 * error))
}
