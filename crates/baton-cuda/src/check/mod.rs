//! Checks a card's kernels against the interpreter.
//!
//! A *probe* is a program with one layer of a model and random weights. Start-up runs narrow probes, and
//! `baton doctor --thorough` runs probes of the model's real widths.

mod adapters;
mod packed;
mod ranks;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use baton_check::{Finding, Outcome, Trial};
use baton_engine::DeviceError;
use baton_model::Program;
use baton_model::program::ProbeWidths;
use half::bf16;

use crate::attention::AttentionKernel::{Narrow, Wide, Widest};
use crate::attention::{AttentionKernel, HeadKind, WidestUse};
use crate::driver::Gpu;
use crate::experts::ExpertKernel;
use crate::kernels::{Kernels, encodings, needs_expert_kernels};
use crate::packed::PackedKernel;
use crate::plan::Fusion;
use crate::{CudaDevice, Result};

/// What the checks found.
#[derive(Default)]
struct Checked {
    /// The findings for the kernels that a worker cannot do without.
    required: Vec<Finding>,
    /// The findings for the widest attention kernel, if it fits the card. The wide kernel can take its place.
    widest: Vec<Finding>,
}

impl Checked {
    fn has_failed(&self) -> bool {
        self.required.iter().any(|finding| finding.outcome.is_err())
    }
}

/// One card's kernels, and how its device will use them.
pub(crate) struct Checker {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) kernels: Rc<Kernels>,
    pub(crate) fusion: Fusion,
    pub(crate) graphs: bool,
}

impl Checker {
    /// Fails if a required kernel is wrong for the layers of `shard`. Otherwise it returns whether the widest
    /// attention kernel may be used.
    pub(crate) fn at_start_up(&self, shard: &Program) -> Result<WidestUse> {
        let Checked { required, widest } = self.check_probes(&shard.probes(ProbeWidths::Narrow))?;
        let complaint = |finding: &Finding| {
            let difference = finding.outcome.as_ref().err()?;
            let index = self.gpu.card.index;
            let name = &self.gpu.card.name;
            let kernel = &finding.subject;
            Some(format!("GPU {index} ({name}) failed its self-check in {kernel}: {difference}"))
        };
        let report = "report this with the output of `baton doctor --thorough`";
        if let Some(complaint) = required.iter().find_map(complaint) {
            return Err(DeviceError(format!("{complaint}; use another card or --device cpu, and {report}")));
        }
        let Some(complaint) = widest.iter().find_map(complaint) else { return Ok(WidestUse::WhenFull) };
        tracing::warn!("{complaint}; long prompts take the slower kernel, with the same results; {report}");
        Ok(WidestUse::Never)
    }

    /// Checks the kernels that `probe` needs, and then those that would run its operations one by one.
    pub(crate) fn thoroughly(&self, probe: &Program) -> Result<Vec<Finding>> {
        let mut checked = Checked::default();
        let mut trial = self.check_probe(probe, &mut checked)?;
        if !checked.has_failed() {
            checked.required.extend(check_unfused(&mut trial)?);
            checked.required.extend(self.check_beyond(std::slice::from_ref(probe))?);
        }
        Ok(checked.required.into_iter().chain(checked.widest).collect())
    }

    /// Checks the `probes` in order, and stops at the first that fails.
    fn check_probes(&self, probes: &[Program]) -> Result<Checked> {
        let mut checked = Checked::default();
        for probe in probes {
            self.check_probe(probe, &mut checked)?;
            if checked.has_failed() {
                return Ok(checked);
            }
        }
        checked.required.extend(self.check_beyond(probes)?);
        Ok(checked)
    }

    /// Checks the kernels and the sizes that running the `probes` does not reach.
    fn check_beyond(&self, probes: &[Program]) -> Result<Vec<Finding>> {
        let mut findings = ranks::check(&self.gpu, &self.kernels, &probes[0])?;
        for encoding in probes.iter().flat_map(encodings).collect::<BTreeSet<_>>() {
            findings.extend(packed::check(&self.gpu, &self.kernels, encoding)?);
        }
        if probes.iter().any(|probe| probe.adapter_slots.count > 0) {
            findings.push(adapters::check(&self.gpu, &self.kernels)?);
        }
        Ok(findings)
    }

    fn check_probe(&self, probe: &Program, checked: &mut Checked) -> Result<Trial<CudaDevice>> {
        let mut trial =
            Trial::new(probe, |probe| CudaDevice::new(&self.gpu, &self.kernels, probe, self.fusion))?;
        checked.required.extend(trial.check_kernels());
        if checked.has_failed() {
            return Ok(trial);
        }
        // A probe with an adapter slot is a copy of one without, for which these kernels have been compared
        // already.
        if probe.adapter_slots.count == 0 {
            self.compare_alternatives(probe, &mut trial, checked);
        }
        if self.graphs {
            checked.required.push(Finding::new("graph replay", graph_agrees(&mut trial)));
        }
        Ok(trial)
    }

    /// Checks that kernels give the same bits wherever the size of a step chooses among them.
    fn compare_alternatives(&self, probe: &Program, trial: &mut Trial<CudaDevice>, checked: &mut Checked) {
        // A probe is one layer, which may have no attention.
        if let Some(head) = HeadKind::all_in(probe).pop_first() {
            let name = |kernel: AttentionKernel| kernel.name(head).to_string_lossy();
            let unsplit = format!("{} and {} (all splits in one block)", name(Wide), name(Narrow));
            checked.required.push(Finding::new(unsplit, unsplit_agrees(trial)));
            if self.kernels.for_attention(head).widest_fits() {
                checked.widest.push(Finding::new(name(Widest), widest_agrees(trial)));
            }
        }
        if needs_expert_kernels(probe) {
            checked
                .required
                .push(Finding::new("experts_narrow and experts_wide", expert_kernels_agree(trial)));
        }
        if !encodings(probe).is_empty() {
            let subject = "packed_narrow, packed_medium, packed_wide and packed_widest";
            checked.required.push(Finding::new(subject, packed_kernels_agree(trial)));
        }
    }
}

/// Each of the `rows` times each row of `weights`. All have this many `inputs`.
fn products_on_host(weights: &[f32], rows: &[bf16], inputs: usize) -> Vec<f32> {
    let dot = |row: &[bf16], weights: &[f32]| -> f32 {
        row.iter().zip(weights).map(|(input, weight)| input.to_f32() * weight).sum()
    };
    rows.chunks(inputs).flat_map(|row| weights.chunks(inputs).map(move |weights| dot(row, weights))).collect()
}

/// Checks that fusing changes no bit, and each kernel that runs an operation alone.
fn check_unfused(trial: &mut Trial<CudaDevice>) -> Result<Vec<Finding>> {
    let mut stopped = Ok(());
    let same_bits = trial.check_decode_across(|device| stopped = device.stop_fusing());
    stopped?;
    let mut findings = trial.check_kernels();
    for finding in &mut findings {
        finding.subject.insert_str(0, "unfused ");
    }
    findings.push(Finding::new("fusion", same_bits.map(|()| "the bits of unfused launches".into())));
    Ok(findings)
}

/// Checks that the narrow and the wide expert kernel give the same bits.
fn expert_kernels_agree(trial: &mut Trial<CudaDevice>) -> Outcome<String> {
    trial.device.forced.expert = Some(ExpertKernel::Narrow);
    let outcome = trial.check_decode_across(|device| device.forced.expert = Some(ExpertKernel::Wide));
    trial.device.forced.expert = None;
    outcome.map(|()| "the same bits".into())
}

/// Checks that all kernels for quantized weights give the bits of the narrow one.
fn packed_kernels_agree(trial: &mut Trial<CudaDevice>) -> Outcome<String> {
    let outcome = PackedKernel::ALL[1..].iter().try_for_each(|&kernel| {
        trial.device.forced.packed = Some(PackedKernel::Narrow);
        trial.check_decode_across(|device| device.forced.packed = Some(kernel))
    });
    trial.device.forced.packed = None;
    outcome.map(|()| "the same bits".into())
}

/// Checks attention with all splits in one block, as a full step runs it. A probe's step is so small that a large
/// card would otherwise give each split its own block.
fn unsplit_agrees(trial: &mut Trial<CudaDevice>) -> Outcome<String> {
    trial.device.attention.splits = false;
    let outcome = trial.check_attention_again();
    trial.device.attention.splits = true;
    outcome.map(|()| "the bits of merged splits".into())
}

fn widest_agrees(trial: &mut Trial<CudaDevice>) -> Outcome<String> {
    trial.device.attention.widest = WidestUse::Always;
    let outcome = trial.check_attention_again();
    trial.device.attention.widest = WidestUse::Never;
    outcome.map(|()| "the bits of attend_wide".into())
}

fn graph_agrees(trial: &mut Trial<CudaDevice>) -> Outcome<String> {
    trial.check_decode_across(|device| device.wants_graphs = true)?;
    Ok("the bits of plain launches".into())
}
