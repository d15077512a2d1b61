//! The launches that add adapters' updates to products. Only the plan for steps with adapters has them.

use baton_model::program::{BufferId, MAX_ADAPTER_RANK, Route};

use super::builder::PlanBuilder;
use super::{AdaptedOutput, AdapterProduct, Launch};
use crate::adapters::splits;
use crate::arguments::{AdapterTile, MAX_OUTPUTS};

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
pub(super) fn sort_choices(builder: &mut PlanBuilder<'_>, route: &Route) {
    if !builder.applies_adapters() {
        return;
    }
    let sorted = builder.allocate_sorted::<AdapterTile>(route);
    builder.adapted_choices.insert(route.choices, sorted);
    let choices = builder.exact(route.choices);
    builder.push(Launch::SortAdaptedChoices { choices, sorted });
}

/// Adds the adapters' updates to `product`, a launch that has not been pushed yet. Returns the last launch, which
/// the caller must push; without adapters, that is `product` itself. A bias with a launch of its own thus comes
/// after the updates, as a bias that `rotate` adds does.
pub(super) fn update(builder: &mut PlanBuilder<'_>, product: Launch, operands: Operands<'_>) -> Launch {
    if !builder.applies_adapters() {
        return product;
    }
    let Operands { input, outputs, choices, heads } = operands;
    let inputs = builder.program[input].width / heads;
    let rows_per_token = builder.program[outputs[0]].rows_per_token;
    let sorted = choices.map(|choices| builder.adapted_choices[&choices]);
    let mut last_launch = product;
    for outputs in outputs.chunks(MAX_OUTPUTS) {
        builder.push(last_launch);
        let partial_values = rows_per_token * heads * outputs.len() * splits(inputs) * MAX_ADAPTER_RANK;
        let launch = AdapterProduct {
            input: builder.rounded(input),
            inputs,
            heads,
            sorted,
            choices_per_input: rows_per_token / builder.program[input].rows_per_token,
            partials: builder.allocate::<f32>(partial_values),
            outputs: outputs.iter().map(|&output| adapted_output(builder, output)).collect(),
        };
        builder.push(Launch::AdapterShrink(launch.clone()));

        builder.read(launch.partials);
        for output in &launch.outputs {
            builder.read(output.results.block);
        }
        if let Some(sorted) = sorted {
            builder.read(sorted.list);
            builder.read(sorted.tiles);
        }
        last_launch = Launch::AdapterExpand(launch);
    }
    last_launch
}

fn adapted_output(builder: &mut PlanBuilder<'_>, output: BufferId) -> AdaptedOutput {
    AdaptedOutput {
        results: builder.exact(output),
        width: builder.program[output].width,
        first_target: builder.first_target(output),
    }
}
