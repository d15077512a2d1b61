//! Turns the operations of recurrent layers into launches.

use baton_model::program::{self, Rule};

use super::builder::PlanBuilder;
use super::{Conv, Launch, Scan};

/// Adds one launch for all convolutions of `run`. None may read another's output.
pub(super) fn convs(builder: &mut PlanBuilder<'_>, run: &[&program::Conv]) {
    let conv = |&op: &&program::Conv| Conv {
        op: op.clone(),
        input: builder.exact(op.input),
        output: builder.target(op.output),
    };
    let launch = Launch::Convolve(run.iter().map(conv).collect());
    builder.push(launch);
}

pub(super) fn scan(builder: &mut PlanBuilder<'_>, op: &program::Scan) {
    let launch = Scan {
        op: op.clone(),
        queries: builder.exact(op.queries),
        keys: builder.exact(op.keys),
        values: builder.exact(op.values),
        time_steps: builder.exact(op.time_steps),
        strengths: match op.rule {
            Rule::Delta { strengths } => Some(builder.exact(strengths)),
            Rule::Mamba { .. } => None,
        },
        output: builder.target(op.output),
    };
    builder.push(Launch::Scan(launch));
}
