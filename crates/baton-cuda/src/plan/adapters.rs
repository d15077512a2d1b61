//! The launches that add adapters' updates to products. Only the plan for steps with adapters has them.

use baton_model::program::{BufferId, MAX_ADAPTER_RANK, Route};

use super::draft::Draft;
use super::{AdaptedOutput, AdapterProduct, Launch};
use crate::adapters::{MOST_OUTPUTS, splits};
use crate::arguments::AdapterTile;

/// The buffers of one product, or of several that share a launch.
pub(super) struct Operands<'a> {
    pub(super) input: BufferId,
    pub(super) outputs: &'a [BufferId],
    /// The router's choices, if the product has experts.
    pub(super) choices: Option<BufferId>,
    /// 1 unless each head has a matrix of its own.
    pub(super) heads: usize,
}

/// Sorts a router's choices a second time, by adapter and then by expert, for all the products that follow.
pub(super) fn sort_choices(draft: &mut Draft<'_>, route: &Route) {
    if !draft.applies_adapters() {
        return;
    }
    let sorted = draft.allocate_sorted::<AdapterTile>(route);
    draft.adapted_choices.insert(route.choices, sorted);
    let choices = draft.exact(route.choices);
    draft.push(Launch::SortAdaptedChoices { choices, sorted });
}

/// Adds the adapters' updates to `product`, a launch that has not been pushed yet. Returns the last launch, which
/// the caller must push; without adapters, that is `product` itself. A bias with a launch of its own thus comes
/// after the updates, as a bias that `rotate` adds does.
pub(super) fn update(draft: &mut Draft<'_>, product: Launch, operands: Operands<'_>) -> Launch {
    if !draft.applies_adapters() {
        return product;
    }
    let Operands { input, outputs, choices, heads } = operands;
    let inputs = draft.program[input].width / heads;
    let rows_per_token = draft.program[outputs[0]].rows_per_token;
    let sorted = choices.map(|choices| draft.adapted_choices[&choices]);
    let mut last_launch = product;
    for outputs in outputs.chunks(MOST_OUTPUTS) {
        draft.push(last_launch);
        let partial_values = rows_per_token * heads * outputs.len() * splits(inputs) * MAX_ADAPTER_RANK;
        let launch = AdapterProduct {
            input: draft.rounded(input),
            inputs,
            heads,
            sorted,
            choices_per_input: rows_per_token / draft.program[input].rows_per_token,
            partials: draft.allocate::<f32>(partial_values),
            outputs: outputs.iter().map(|&output| adapted_output(draft, output)).collect(),
        };
        draft.push(Launch::AdapterShrink(launch.clone()));

        draft.read(launch.partials);
        for output in &launch.outputs {
            draft.read(output.results.block);
        }
        if let Some(sorted) = sorted {
            draft.read(sorted.list);
            draft.read(sorted.tiles);
        }
        last_launch = Launch::AdapterExpand(launch);
    }
    last_launch
}

fn adapted_output(draft: &mut Draft<'_>, output: BufferId) -> AdaptedOutput {
    AdaptedOutput {
        results: draft.exact(output),
        width: draft.program[output].width,
        first_target: draft.first_target(output),
    }
}
