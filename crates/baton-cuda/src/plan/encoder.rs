//! The launches that bring features in, and that keep an encoder's results.

use baton_model::program::{self, FeedBase};

use super::builder::PlanBuilder;
use super::{Feed, Launch, Output};

/// Adds the launch for a `Feed`. It overwrites its base in place where it can, so that the launch can be skipped in
/// a step without images.
pub(super) fn feed(builder: &mut PlanBuilder<'_>, op: &program::Feed) {
    let base = match op.base {
        FeedBase::None => None,
        FeedBase::Replaced(base) | FeedBase::Added(base) => Some(base),
    };
    let source = base.map(|base| builder.exact(base));
    let in_place = base.and_then(|base| builder.target_over(base, op.output));
    let output = in_place.unwrap_or_else(|| builder.target(op.output));
    let is_added = matches!(op.base, FeedBase::Added(_));
    builder.push(Launch::Feed(Feed { base: source, is_added, start: op.start, output }));
}

pub(super) fn output(builder: &mut PlanBuilder<'_>, op: &program::Output) {
    let input = builder.exact(op.input);
    let width = builder.program[op.input].width;
    builder.push(Launch::Copy { input, output: Output::Hidden { width } });
}
