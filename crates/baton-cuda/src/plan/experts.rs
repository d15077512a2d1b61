//! Turns the operations of a mixture of experts into launches.

use baton_model::program::{self, Combine, Route};

use super::adapters::{self, Operands};
use super::draft::Draft;
use super::{ExpertMatMul, Launch};
use crate::arguments::ExpertTile;

/// Adds the routing launch, and one that sorts its choices by expert for all the matmuls that follow.
pub(super) fn route(draft: &mut Draft<'_>, route: &Route) {
    let (logits, choices) = (draft.exact(route.logits), draft.target(route.choices));
    draft.push(Launch::Route { route: route.clone(), logits, choices });

    let sorted = draft.allocate_sorted::<ExpertTile>(route);
    draft.sorted_choices.insert(route.choices, sorted);
    let choices = draft.exact(route.choices);
    draft.push(Launch::SortChoices { choices, sorted });
    adapters::sort_choices(draft, route);
}

pub(super) fn matmul(draft: &mut Draft<'_>, op: &program::ExpertMatMul) {
    let sorted = draft.sorted_choices[&op.choices];
    draft.read(sorted.list);
    draft.read(sorted.tiles);
    let launch = ExpertMatMul {
        input: draft.rounded(op.input),
        choices_per_input: sorted.per_token / draft.program[op.input].rows_per_token,
        sorted,
        first_matrix: op.matrices[0],
        first_bias: op.biases.first().copied(),
        product: draft.allocate_side_by_side(&op.outputs),
    };
    let operands = Operands { input: op.input, outputs: &op.outputs, choices: Some(op.choices), heads: 1 };
    let last_launch = adapters::update(draft, Launch::ExpertMatMul(launch), operands);
    draft.push_product(last_launch, &op.outputs);
}

pub(super) fn combine(draft: &mut Draft<'_>, op: &Combine) {
    let launch = Launch::Combine {
        input: draft.exact(op.input),
        choices: draft.exact(op.choices),
        per_token: draft.program[op.input].rows_per_token,
        output: draft.target(op.output),
    };
    draft.push(launch);
}
