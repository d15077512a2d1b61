//! Turns the operations of a mixture of experts into launches.

use baton_model::program::{self, Combine, Route};

use super::draft::Draft;
use super::{ExpertMatMul, Launch, SortedChoices};
use crate::arguments::ExpertTile;

/// The choices are sorted at once, for all the matmuls that follow.
pub(super) fn route(draft: &mut Draft<'_>, route: &Route) {
    let (logits, choices) = (draft.exact(route.logits), draft.target(route.choices));
    draft.push(Launch::Route { route: route.clone(), logits, choices });

    // Whole eights keep the blocks aligned.
    let room = route.per_token.next_multiple_of(8);
    let (list, tiles) = (draft.allocate::<u32>(room), draft.allocate::<ExpertTile>(room));
    let sorted = SortedChoices { list, tiles, experts: route.experts, per_token: route.per_token };
    draft.sorted_choices.insert(route.choices, sorted);
    let choices = draft.exact(route.choices);
    draft.push(Launch::SortChoices { choices, sorted });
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
    draft.push_product(Launch::ExpertMatMul(launch), &op.outputs);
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
