//! Turns the operations of a mixture of experts into launches.

use baton_model::program::{self, Combine, Route};

use super::adapters::{self, Operands};
use super::builder::PlanBuilder;
use super::{ExpertMatMul, Launch};
use crate::arguments::ExpertTile;

/// Adds the routing launch, and one that sorts its choices by expert for all the matmuls that follow.
pub(super) fn route(builder: &mut PlanBuilder<'_>, route: &Route) {
    let logits = builder.exact(route.logits);
    let choices = builder.target(route.choices);
    builder.push(Launch::Route { route: route.clone(), logits, choices });

    let sorted = builder.allocate_sorted::<ExpertTile>(route);
    builder.sorted_choices.insert(route.choices, sorted);
    let choices = builder.exact(route.choices);
    builder.push(Launch::SortChoices { choices, sorted });
    adapters::sort_choices(builder, route);
}

pub(super) fn matmul(builder: &mut PlanBuilder<'_>, op: &program::ExpertMatMul) {
    let sorted = builder.sorted_choices[&op.choices];
    builder.read(sorted.list);
    builder.read(sorted.tiles);
    let launch = ExpertMatMul {
        input: builder.rounded(op.input),
        choices_per_input: sorted.per_token / builder.program[op.input].rows_per_token,
        sorted,
        first_matrix: op.matrices[0],
        first_bias: op.biases.first().copied(),
        product: builder.allocate_side_by_side(&op.outputs),
    };
    let operands = Operands { input: op.input, outputs: &op.outputs, choices: Some(op.choices), heads: 1 };
    let last_launch = adapters::update(builder, Launch::ExpertMatMul(launch), operands);
    builder.push_product(last_launch, &op.outputs);
}

pub(super) fn combine(builder: &mut PlanBuilder<'_>, op: &Combine) {
    let launch = Launch::Combine {
        input: builder.exact(op.input),
        choices: builder.exact(op.choices),
        per_token: builder.program[op.input].rows_per_token,
        output: builder.target(op.output),
    };
    builder.push(launch);
}
