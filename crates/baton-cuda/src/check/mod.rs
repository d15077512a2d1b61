//! Checks a card's kernels against the host: on a narrow layer at start-up, and at a model's own widths
//! for `baton doctor --thorough`.

mod ranks;

use std::rc::Rc;
use std::sync::Arc;

use baton_check::{Finding, Outcome, Trial};
use baton_engine::DeviceError;
use baton_model::Shape;

use crate::attention::{AttentionKernel, WidestUse};
use crate::driver::Gpu;
use crate::kernels::Kernels;
use crate::{CudaDevice, Result};

/// What a check found.
pub(crate) struct Checked {
    /// Of the kernels that a worker cannot do without.
    pub(crate) required: Vec<Finding>,
    /// Of the widest attention kernel, if it fits the card. The wide one can stand in for it.
    pub(crate) widest: Option<Finding>,
}

/// Refuses a card whose kernels are wrong for the heads of `shard`. Returns how to use the widest one.
pub(crate) fn at_start_up(
    gpu: &Arc<Gpu>,
    kernels: &Rc<Kernels>,
    shard: &Shape,
    graphs: bool,
) -> Result<WidestUse> {
    let Checked { required, widest } = kernels_of(gpu, kernels, &narrowed(shard), graphs)?;
    let complaint = |finding: &Finding| {
        let difference = finding.outcome.as_ref().err()?;
        let (index, name, kernel) = (gpu.card.index, &gpu.card.name, &finding.subject);
        Some(format!("GPU {index} ({name}) failed its self-check in {kernel}: {difference}"))
    };
    let report = "report this with the output of `baton doctor --thorough`";
    if let Some(complaint) = required.iter().find_map(complaint) {
        return Err(DeviceError(format!("{complaint}; use another card or --device cpu, and {report}")));
    }
    let Some(widest) = widest else { return Ok(WidestUse::Never) };
    let Some(complaint) = complaint(&widest) else { return Ok(WidestUse::WhenFull) };
    tracing::warn!("{complaint}; long prompts take the slower kernel, with the same results; {report}");
    Ok(WidestUse::Never)
}

/// The heads of `shard` in a layer that is narrow enough to check in a moment.
fn narrowed(shard: &Shape) -> Shape {
    let kv_heads = shard.kv_heads.min(2);
    let heads = shard.heads / shard.kv_heads * kv_heads;
    Shape { hidden: 64, heads, kv_heads, intermediate: 48, vocab: 301, ..shard.clone() }
}

/// Checks every kernel of a step, on a random layer with the widths of `shape`.
pub(crate) fn kernels_of(
    gpu: &Arc<Gpu>,
    kernels: &Rc<Kernels>,
    shape: &Shape,
    graphs: bool,
) -> Result<Checked> {
    let mut trial = Trial::new(shape, |shape| CudaDevice::new(gpu, kernels, shape))?;
    let mut required = trial.check_kernels();
    if required.iter().any(|finding| finding.outcome.is_err()) {
        return Ok(Checked { required, widest: None });
    }
    required.push(Finding::new(
        "attend_wide and attend_narrow (all splits in one block)",
        unsplit_agrees(&mut trial),
    ));
    let widest = kernels.attention(AttentionKernel::Widest).name();
    let widest = kernels.widest_fits().then(|| Finding::new(widest, widest_agrees(&mut trial)));
    required.extend(ranks::check(gpu, kernels, shape)?);
    if graphs {
        required.push(Finding::new("graph replay", graph_agrees(&mut trial)));
    }
    Ok(Checked { required, widest })
}

/// A large card gives each split of so small a step its own block, which a full step does not.
fn unsplit_agrees(trial: &mut Trial<CudaDevice>) -> Outcome<String> {
    trial.device.attention.splits = false;
    let outcome = trial.check_attention_again();
    trial.device.attention.splits = true;
    outcome.map(|()| "the bits of merged splits".into())
}

fn widest_agrees(trial: &mut Trial<CudaDevice>) -> Outcome<String> {
    trial.device.attention.widest = WidestUse::Always;
    trial.check_attention_again()?;
    Ok("the bits of attend_wide".into())
}

fn graph_agrees(trial: &mut Trial<CudaDevice>) -> Outcome<String> {
    trial.check_decode_across(|device| device.wants_graphs = true)?;
    Ok("the bits of plain launches".into())
}
