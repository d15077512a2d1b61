//! Turns the operations of recurrent layers into launches.

use baton_model::program::{self, Rule};

use super::draft::Draft;
use super::{Conv, Launch, Scan};

/// Adds one launch for all convolutions of `run`. None may read another's output.
pub(super) fn convs(draft: &mut Draft<'_>, run: &[&program::Conv]) {
    let conv = |&op: &&program::Conv| Conv {
        op: op.clone(),
        input: draft.exact(op.input),
        output: draft.target(op.output),
    };
    let launch = Launch::Convolve(run.iter().map(conv).collect());
    draft.push(launch);
}

pub(super) fn scan(draft: &mut Draft<'_>, op: &program::Scan) {
    let launch = Scan {
        op: op.clone(),
        queries: draft.exact(op.queries),
        keys: draft.exact(op.keys),
        values: draft.exact(op.values),
        time_steps: draft.exact(op.time_steps),
        strengths: match op.rule {
            Rule::Delta { strengths } => Some(draft.exact(strengths)),
            Rule::Mamba { .. } => None,
        },
        output: draft.target(op.output),
    };
    draft.push(Launch::Scan(launch));
}
